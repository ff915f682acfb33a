"""What linking needs of this machine, and what a library needs of another."""

import os
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
from onnx_support import parse_model, with_constants
from support import cli, run_c

import tilestep
from tilestep.passes.mlir import host
from tilestep.passes.mlir.library import link, runtime, zig
from tilestep.schedules.cpu.target import EXTENSIONS, INSTRUCTION_SETS

ARCHITECTURE = platform.machine()
LEAST = {"x86_64": "sse2", "aarch64": "neon"}
# Without instructions for them, these call the compiler's helpers and the maths library.
MODEL = with_constants(
    parse_model("""g (float[64] x, float[64] w) => (half, whole, wave) {
        sum = Add(x, w)  half = Cast<to=10>(sum)  whole = Round(sum)  wave = Tan(sum)}"""),
    w=np.arange(64, dtype="f"),
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    store = tmp_path_factory.mktemp("linking") / "none"
    return tilestep.apply(MODEL, target=LEAST[ARCHITECTURE], db=store).program


def assert_right(library):
    total = 0.5 + np.arange(64, dtype="f")
    half, whole, wave = tilestep.load(library)(np.full(64, 0.5, "f"))
    assert np.array_equal(half, total) and np.array_equal(whole, np.rint(total))
    np.testing.assert_allclose(wave, np.tan(total), 1e-5)


def readelf(*arguments):
    return subprocess.check_output(["readelf", "--wide", *arguments], text=True)


def test_a_library_needs_no_program_of_the_system(tmp_path):
    bare = {name: value for name, value in os.environ.items() if name != "CC"} | {"PATH": ""}
    done = cli("apply", "mb1ic8ih8oc8kh1", "-o", tmp_path / "net.so", env=bare)
    assert done.returncode == 0, done.stderr
    assert tilestep.load(tmp_path / "net.so")(np.ones((1, 8, 8, 8), "f")).any()
    assert "RANDOM" in (tmp_path / "net.h").read_text()


@pytest.mark.filterwarnings("ignore:.*not checked")
@pytest.mark.parametrize("target", LEAST.values())
def test_a_library_needs_only_glibc_2_17_and_uses_its_functions(target, tmp_path, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    tilestep.apply(MODEL, target=target, threads=2).save(library := tmp_path / "net.so")
    needed = re.findall(r"NEEDED.*\[(.*)\]", readelf("--dynamic", library))
    assert set(needed) <= {"libc.so.6", "libm.so.6", "libpthread.so.0"}
    imported = dict(re.findall(r"UND (\w+)(?:@GLIBC_2\.(\d+))?", readelf("--dyn-syms", library)))
    assert {"tanf", "memcpy"} <= set(imported)
    assert all(version and int(version) <= 17 for version in imported.values()), imported
    assert re.search(r"GNU_STACK.* RW ", readelf("--segments", library))
    assert "RANDOM" not in (tmp_path / "net.h").read_text()
    if target == LEAST[ARCHITECTURE]:
        assert_right(library)


def test_cc_names_the_compiler(program, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "cc -Wl,-rpath,/chosen")
    library, _ = link.link(program, "net", tmp_path)
    assert "/chosen" in readelf("--dynamic", library)
    assert_right(library)
    monkeypatch.setenv("CC", "absent-cc")
    with pytest.raises(tilestep.TilestepError, match="'absent-cc', which was not found"):
        link.link(program, "net", tmp_path)


@pytest.mark.parametrize("compiler", ["", "cc"])
def test_weights_may_lie_beyond_the_reach_of_32_bits(compiler, program, tmp_path, monkeypatch):
    """A gap before them stands for 8 GiB of others. `large_weights.py` has real ones."""
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(link, "_LARGE_WEIGHTS", 0)
    monkeypatch.setattr(
        link, "_WEIGHTS_LAST", link._WEIGHTS_LAST.replace("ALIGN", "0x200000000 + ALIGN")
    )
    library, _ = link.link(program, "net", tmp_path)
    places = dict(re.findall(r"\] (\.\S+) +\w+ +([0-9a-f]{16})", readelf("--sections", library)))
    assert [name for name, place in places.items() if int(place, 16) >> 32] == [".weights"]
    assert_right(library)


def test_a_part_is_built_once_unless_its_copy_is_damaged_or_cannot_be_kept(tmp_path, monkeypatch):
    builds = []

    def build(folder):
        builds.append(folder / "part")
        builds[-1].write_bytes(b"code")
        return builds[-1]

    def builds_for(*recipes):
        builds.clear()
        assert {zig.built_once(recipe, build) for recipe in recipes} == {b"code"}
        return len(builds)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert builds_for("a", "a", "b", "a") == 2
    for kept in (tmp_path / "tilestep" / "runtime").iterdir():
        kept.write_bytes(kept.read_bytes()[:-1])
    assert builds_for("a", "a") == 1
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))
    assert builds_for("a", "a") == 2
    assert runtime.part.__wrapped__("profile", ARCHITECTURE).startswith(b"\x7fELF")


def features_found(folder, architecture, runner=()):
    names = {name for isa in INSTRUCTION_SETS.values() for name in isa.features} | set(EXTENSIONS)
    (folder / "cpu.o").write_bytes(runtime.part("cpu", architecture))
    tests = "".join(f'if (tilestep_cpu_has("{name}")) puts("{name}");\n' for name in names)
    source = f"_Bool tilestep_cpu_has(const char *);\nint main(void) {{\n{tests}}}"
    compiler = "cc" if architecture == ARCHITECTURE else f"{architecture}-linux-gnu-gcc"
    if not all(map(shutil.which, [compiler, *runner[:1]])):
        pytest.skip(f"needs {compiler} and {runner[0]}")
    return set(run_c(source, folder, "cpu.o", compiler=compiler, runner=runner).split())


def test_a_library_finds_the_features_that_the_compiler_found(tmp_path):
    target = host.host_target()
    assert features_found(tmp_path, ARCHITECTURE) == {*target.isa.features, *target.extensions}


@pytest.mark.parametrize(
    ("architecture", "cpu", "features"),
    [
        ("x86_64", "core2duo", set()),
        ("x86_64", "Haswell", {"avx2", "fma", "bmi2"}),
        ("x86_64", "Dhyana", {"avx2", "fma", "bmi2"}),  # of Hygon
        ("x86_64", "Haswell,-xsave", {"bmi2"}),
        ("aarch64", "cortex-a72", set()),
        ("aarch64", "neoverse-n1", {"dotprod"}),
        ("aarch64", "max", {"dotprod", "bf16"}),
    ],
)
def test_a_library_finds_the_features_of_other_cpus(architecture, cpu, features, tmp_path):
    root = [] if architecture == ARCHITECTURE else ["-L", f"/usr/{architecture}-linux-gnu"]
    runner = [f"qemu-{architecture}", *root, "-cpu", cpu]
    assert features_found(tmp_path, architecture, runner) == features


@pytest.mark.parametrize(
    ("cpu", "found"),
    [("cortex-a72", ()), ("neoverse-n1", ("dotprod",)), ("max", ("bf16", "dotprod"))],
)
def test_an_arm_host_asks_the_kernel_for_its_features(cpu, found, tmp_path, monkeypatch):
    """LLVM names neither. The kernel's answers are qemu's."""
    tools = {
        "compiler": "aarch64-linux-gnu-gcc",
        "runner": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu],
    }
    if not (shutil.which("qemu-aarch64") and shutil.which(tools["compiler"])):
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    source = '#include <sys/auxv.h>\nint main(void) { for (int i = 0; i < 32; i++) printf("%lu ", getauxval(i)); }'
    words = list(map(int, run_c(source, tmp_path, **tools).split()))
    assert host._auxiliary(6) == os.sysconf("SC_PAGESIZE")
    monkeypatch.setattr(host, "_auxiliary", words.__getitem__)
    monkeypatch.setattr(host, "host_cpu", lambda: ("aarch64", "generic", {"neon"}))
    assert host.host_target.__wrapped__().extensions == found


def test_large_weights_can_be_mapped_by_huge_pages(tmp_path):
    """Layers that wait for their weights then miss the TLB less."""
    weights = np.arange(2 << 20, dtype="f")
    graph = f"g (float[{weights.size}] x, float[{weights.size}] w) => (y) {{y = Add(x, w)}}"
    tilestep.apply(with_constants(parse_model(graph), w=weights)).save(tmp_path / "net.so")
    loads = re.findall(r"LOAD +(\S+) (\S+) \S+ (\S+)", readelf("--segments", tmp_path / "net.so"))
    offset, address, size = max(([int(n, 16) for n in load] for load in loads), key=lambda x: x[2])
    assert size >= weights.nbytes
    assert (address - offset) % (2 << 20) == 0
    assert np.array_equal(tilestep.load(tmp_path / "net.so")(weights), 2 * weights)
