"""Old drivers, and a device that admits one process alone, on the emulated driver."""

import json
import os
import subprocess
import sys

import emulated_cuda
import pytest
from support import INPUTS, cli

LAYER = INPUTS / "torch_conv2d_bias.mlir"


@pytest.fixture(scope="module")
def emulated(tmp_path_factory):
    return emulated_cuda.build(tmp_path_factory.mktemp("cuda"))


@pytest.mark.parametrize(
    ("version", "is_usable"), [(11080, False), (12000, True), (12040, True), (13000, True)]
)
def test_a_driver_is_used_from_cuda_12_on(emulated, version, is_usable):
    variables = os.environ | emulated | {"EMULATED_CUDA_VERSION": str(version)}
    listed = json.loads(cli("devices", "--json", env=variables).stdout)["devices"]
    (cuda,) = (each for each in listed if each["device"].startswith("cuda"))
    assert cuda["is_usable"] == is_usable
    assert is_usable or ("CUDA 11.8" in cuda["description"] and "r525" in cuda["description"])


def test_an_exclusive_device_is_tuned_and_checked(emulated, tmp_path):
    script = f"""if True:
        import tilestep
        tuned = tilestep.tune({str(LAYER)!r}, device="cuda", trials=1)
        first = tuned.compile()
        again = tilestep.apply({str(LAYER)!r}, device="cuda")
        again.save("again.tsgpu")
        assert tuned.proof and again.proof"""
    variables = os.environ | emulated | {"EMULATED_CUDA_EXCLUSIVE": str(tmp_path / "lock")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)
