"""Building for another CPU."""

import json
import platform
import re
import shutil
import subprocess
from importlib.resources import files

import numpy as np
import onnx
import pytest
from onnx_support import parse_model, with_constants
from support import INPUTS, RPATH, assert_close, cli, random_arguments, run_c, run_stock

import tilestep
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.options import Options
from tilestep.plugin.targets import exact_name, runs_here, target_for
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


def machine_code(result, tmp_path):
    paths = [tmp_path / f"{number}.o" for number in range(len(result.program.objects))]
    for path, code in zip(paths, result.program.objects, strict=True):
        path.write_bytes(code)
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
    result = tilestep.apply("mb1ic32ih14oc64kh3ph1", target=target, weights="argument")
    text = machine_code(result, tmp_path)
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
    subprocess.run(
        [compiler, "driver.c", "net.so", RPATH, "-o", "driver"], cwd=tmp_path, check=True
    )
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


@pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm has one instruction set")
def test_one_library_picks_its_code_and_holds_equal_weights_once(tmp_path):
    table = np.random.default_rng(0).random((1 << 18, 1), "f")
    model = parse_model("""g (int64[1] i, float[1,8,6,6] x) => (y) {
        row = Gather(table, i)  c = Conv(x, w)  y = Add(c, row)}""")
    onnx.save(with_constants(model, table=table, w=np.ones((8, 8, 3, 3), "f")), tmp_path / "m.onnx")
    targets = "--target", "sse2,avx512", "--target", "avx2"
    done = cli("apply", tmp_path / "m.onnx", *targets, "-o", tmp_path / "net.so")
    assert re.findall(r"^for (\w+)", done.stdout, re.M) == ["avx512", "avx2", "sse2"], done.stderr
    assert table.nbytes < (tmp_path / "net.so").stat().st_size < 1.5 * table.nbytes
    source = """#include "net.h"
        int main(void) {
          static float x[8 * 36], y[8 * 16];
          int64_t i = 5;
          for (int n = 0; n < 8 * 36; n++) x[n] = 1;
          CHECK(net_run(&i, x, y) == TILESTEP_OK);
          printf("%s %.2f", net_instruction_set(), y[77]);
        }"""
    runners = {host_target().isa.name: []}
    if shutil.which("qemu-x86_64"):
        runners |= {"avx2": ["qemu-x86_64", "-cpu", "max,-avx512f"]}
        runners |= {"sse2": ["qemu-x86_64", "-cpu", "core2duo"]}
    for name, runner in runners.items():
        assert run_c(source, tmp_path, "net.so", runner=runner) == f"{name} {72 + table[5, 0]:.2f}"


@pytest.mark.skipif(host_target().isa.name not in ("avx2", "avx512"), reason="needs AVX2")
def test_each_instruction_set_of_this_cpu_is_measured_and_then_applied():
    tuned = tilestep.tune(CONV, trials=2, target=["sse2", "avx2"])
    applied = tilestep.apply(CONV, target="avx2,sse2")
    for result in (tuned, applied):
        assert [
            (each.target.isa.name, each.target.model, each.layers[0].origin)
            for each in (result, *result.narrower)
        ] == [(name, host_target().model, "measured") for name in ("avx2", "sse2")]
    inputs = random_arguments(CONV.read_text())
    assert_close(applied.compile()(*inputs), run_stock(CONV.read_text(), *inputs))


def test_targets_that_cannot_share_an_output_are_refused(tmp_path):
    for target, cause in (
        ("avx2,neon", "both aarch64 and x86_64"),
        ("haswell,znver3", "both use avx2"),
        ("avx2,", "no CPU ''"),
    ):
        with pytest.raises(tilestep.InputError, match=cause):
            tilestep.apply(CONV, target=target)
    with pytest.raises(tilestep.InputError, match="only a library"):
        tilestep.apply(CONV, target="avx2,sse2").save(tmp_path / "out.mlir")


def byte_layer(tmp_path):
    """With an input, and the right result."""
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (16, 64), "u1"), rng.integers(-128, 128, (64, 32), "i1")
    model = parse_model("g (uint8[16,64] x) => (int32[16,32] y) {y = MatMulInteger(x, w)}")
    onnx.save(with_constants(model, w=w), tmp_path / "m.onnx")
    return tmp_path / "m.onnx", x, x.astype("i4") @ w


@pytest.mark.filterwarnings("ignore:.*not checked")
@pytest.mark.parametrize(
    ("plain", "extension", "wanted"),
    [
        ("avx2", "vnni", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("avx512", "BF16+vnni", r"vpdpbusd.*%zmm"),
        ("neon", "dotprod", r"sdot"),
    ],
)
def test_only_the_version_that_asks_for_an_extension_uses_it(plain, extension, wanted, tmp_path):
    result = tilestep.apply(byte_layer(tmp_path)[0], target=[plain, f"{plain}+{extension}"])
    texts = (machine_code(each, tmp_path) for each in (result, *result.narrower))
    assert [bool(re.search(wanted, text)) for text in texts] == [True, False]


@pytest.mark.skipif(not host_target().extensions, reason="this CPU has no extension")
def test_a_set_is_measured_with_and_without_its_extensions(tmp_path):
    (path, x, right), name = byte_layer(tmp_path), host_target().isa.name
    extended = f"{name}+{'dotprod' if name == 'neon' else 'vnni'}"
    if not runs_here(target_for(Options.of(target=extended))):
        pytest.skip(f"this CPU lacks {extended}")
    done = cli(
        "tune", path, "--trials", 1, "--target", f"{name},{extended}", "-o", tmp_path / "net.so"
    )
    assert re.findall(r"^for (\w+)(\+?)", done.stdout, re.M) == [(name, "+"), (name, "")], (
        done.stderr
    )
    np.testing.assert_array_equal(tilestep.load(tmp_path / "net.so")(x), right)
    (features,) = re.findall(rb'"features":\[(.*?)\]', (tmp_path / "net.so").read_bytes())
    assert not re.search(rb"vnni|dotprod", features)  # of the least version


@pytest.mark.skipif(host_target().isa.name not in ("avx2", "avx512"), reason="needs AVX2")
def test_a_cpu_without_the_extension_runs_the_plain_version(tmp_path):
    path, x, right = byte_layer(tmp_path)
    assert (
        cli("apply", path, "--target", "avx2+vnni,avx2", "-o", tmp_path / "net.so").returncode == 0
    )
    source = f"""#include "net.h"
        int main(void) {{
          static uint8_t x[] = {{{", ".join(map(str, x.flat))}}};
          static int32_t y[16 * 32];
          CHECK(net_run(x, y) == TILESTEP_OK);
          printf("%d", y[77]);
        }}"""
    emulated = [["qemu-x86_64", "-cpu", "Haswell"]] * bool(shutil.which("qemu-x86_64"))
    for runner in ([], *emulated):
        assert run_c(source, tmp_path, "net.so", runner=runner) == str(right.flat[77])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("avx2+bf16", "avx2 has no extension 'bf16'; choose from vnni"),
        ("sse2+", "sse2 has no extension ''"),
        ("haswell+vnni", "name an instruction set before the [+], such as avx2"),
        ("znver4,avx512+vnni", "both use avx512"),
    ],
)
def test_extensions_that_cannot_be_had_are_refused(target, cause):
    with pytest.raises(tilestep.InputError, match=cause):
        tilestep.apply(CONV, target=target)


def test_an_exact_name_keeps_the_extensions():
    key = "Xeon Platinum 8480+ sapphirerapids avx512 48K/2048K/32768K"
    for name, count in (key, 3), (f"{key}+none", 0), (f"{key}+bf16", 1), ("avx512+vnni+bf16", 2):
        target = target_for(Options.of(target=name))
        again = target_for(Options.of(target=exact_name(target)))
        assert (again, again.extensions, len(again.extensions)) == (
            target,
            target.extensions,
            count,
        )
