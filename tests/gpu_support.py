"""The devices and tools of the GPU tests. Where one is missing a test is skipped, except in CI."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import emulated_cuda
import pytest

from tilestep.passes.gpu.discovery import discovered


def lacking(reason):
    (pytest.fail if "CI" in os.environ else pytest.skip)(reason)


def tool(name):
    wheels = Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/bin/{name}")
    return shutil.which(name) or next(wheels, None) or lacking(f"needs {name}")


@pytest.fixture(scope="session")
def cuda_variables(tmp_path_factory):
    """A real card is used if there is one."""
    if not isinstance(discovered("cuda"), str):
        return {}
    return emulated_cuda.install(tmp_path_factory.mktemp("cuda"))


@pytest.fixture(params=["vulkan", "opencl", "cuda"])
def api(request, monkeypatch):
    if request.param == "cuda":
        for name, value in request.getfixturevalue("cuda_variables").items():
            monkeypatch.setenv(name, value)
        discovered.cache_clear()
        request.addfinalizer(discovered.cache_clear)
    if isinstance(reason := discovered(request.param), str):
        lacking(f"needs {request.param}: {reason}")
    return request.param


def only(*apis):
    return pytest.mark.parametrize("api", apis, indirect=True)


def spilled_bytes(ptx, folder, chip="sm_90"):
    (folder / "kernel.ptx").write_bytes(ptx)
    command = [tool("ptxas"), f"-arch={chip}", "-v", "kernel.ptx"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", done.stderr)))
