"""Building for another CPU."""

import json
import platform
import re
import shutil
import subprocess
from importlib.resources import files

import numpy as np
import pytest
from support import INPUTS, assert_close, cli, random_arguments, run_stock

import tilestep
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.cpu.target import KNOWN_CPUS, Target

CONV = INPUTS / "torch_conv2d_bias.mlir"
EMULATED = {
    "neoverse-v2": ("aarch64", ["-L", "/usr/aarch64-linux-gnu"]),
    "haswell": ("x86_64", ["-cpu", "max"]),
}
DRIVER = """
#include <stdio.h>
#include "net.h"
static float data[4][1 << 18] __attribute__((aligned(64)));
int main(void) {{
  {reads}
  if (net_run({arguments})) return 1;
  return fwrite(data[3], 4, {count}, stdout) != {count};
}}
"""


def machine_code(target, tmp_path):
    paths = []
    for number, code in enumerate(
        tilestep.apply("mb1ic32ih14oc64kh3ph1", target=target, weights="argument").program.objects
    ):
        paths.append(tmp_path / f"{number}.o")
        paths[-1].write_bytes(code)
    return subprocess.check_output(
        [files("llvm") / "bin" / "llvm-objdump", "-d", *paths], text=True
    )


@pytest.mark.filterwarnings("ignore:.*not checked")
@pytest.mark.parametrize(
    ("target", "wanted", "absent"),
    [
        ("sapphirerapids", r"vfmadd\w+ps.*%zmm", "fmla"),
        ("haswell", r"vfmadd\w+ps.*%ymm", "%zmm"),
        ("Neoverse-N1", r"fmla\s+v\d+\.4s", "vfmadd"),
    ],
)
def test_the_instructions_are_the_targets(target, wanted, absent, tmp_path):
    text = machine_code(target, tmp_path)
    assert (len(re.findall(wanted, text)) > 8, absent in text) == (True, False)


@pytest.mark.parametrize("target", EMULATED)
@pytest.mark.parametrize("source", ["torch_conv2d_bias", "torch_depthwise", "torch_conv2d_1x1"])
def test_the_library_is_right_under_emulation(target, source, tmp_path):
    architecture, flags = EMULATED[target]
    compiler = "cc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"
    if not (shutil.which(f"qemu-{architecture}") and shutil.which(compiler)):
        pytest.skip(f"needs qemu-{architecture} and {compiler}")
    path = INPUTS / f"{source}.mlir"
    done = cli("apply", path, "--target", target, "-o", tmp_path / "net.so")
    assert done.returncode == 0, done.stderr
    inputs = random_arguments(path.read_text())
    expected = run_stock(path.read_text(), *inputs)
    (tmp_path / "driver.c").write_text(
        DRIVER.format(
            reads="".join(f"fread(data[{i}], 4, {a.size}, stdin);" for i, a in enumerate(inputs)),
            arguments=", ".join(f"data[{i}]" for i in [*range(len(inputs)), 3]),
            count=expected.size,
        )
    )
    subprocess.run([compiler, "driver.c", "./net.so", "-o", "driver"], cwd=tmp_path, check=True)
    output = subprocess.check_output(
        [f"qemu-{architecture}", *flags, "./driver"],
        input=b"".join(a.tobytes() for a in inputs),
        cwd=tmp_path,
    )
    assert_close(np.frombuffer(output, "f").reshape(expected.shape), expected)


def test_imported_records_of_another_cpu_are_used_for_it_alone(tmp_path):
    (tuned,) = tilestep.tune(CONV, trials=2, db=tmp_path / "there.db").layers
    theirs = host_target().key.replace(host_target().model, "Other Model", 1)
    exported = cli("db", "export", "--db", tmp_path / "there.db").stdout
    assert (
        cli(
            "db",
            "import",
            input=exported.replace(json.dumps(host_target().key), json.dumps(theirs)),
        ).returncode
        == 0
    )
    (layer,) = tilestep.apply(CONV, target="other model").layers
    assert (layer.origin, layer.schedule) == ("measured", tuned.schedule)
    assert tilestep.apply(CONV).layers[0].origin == "guessed"


def test_what_cannot_be_done_for_another_cpu_is_refused():
    foreign = "neon" if platform.machine() == "x86_64" else "avx2"
    with pytest.raises(tilestep.InputError, match=r"no CPU 'z80'.*znver4"):
        tilestep.apply(CONV, target="z80")
    with pytest.raises(tilestep.InputError, match="cannot be measured"):
        tilestep.tune(CONV, target=foreign)
    with pytest.raises(tilestep.TilestepError, match="cannot run"):
        tilestep.apply(CONV, target=foreign).compile()


def test_a_key_gives_its_target_back():
    assert all(Target.from_key(t.key) == t for t in (host_target(), *KNOWN_CPUS.values()))
