"""Generated kernels against the f64 reference, and their machine code."""

import re
from dataclasses import replace

import numpy as np
import open_differential
import pytest
from differential import mismatches
from support import dense_task

from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir.build import build_kernel, is_vectorised, tile_assemblies
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.llvm import compile_ir
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.problem import Window
from tilestep.schedules.conv.reference import Reference
from tilestep.schedules.cpu.target import INSTRUCTION_SETS, Target
from tilestep.schedules.formula import FormulaBuilder
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space

TARGETS = {
    "avx512": (
        Target("icelake-server", INSTRUCTION_SETS["avx512"]),
        r"vfmadd\d+ps.*%zmm",
        "%[re][sb]p",
    ),
    "avx2": (Target("znver3", INSTRUCTION_SETS["avx2"]), r"vfmadd\d+ps.*%ymm", "%[re][sb]p"),
    "neon": (Target("neoverse-n1", INSTRUCTION_SETS["neon"]), r"fmla\s+v\d+\.4s", r"\[sp"),
}


@pytest.mark.parametrize("first", range(0, 160, 20))
def test_random_problems_under_random_schedules(first):
    assert list(mismatches(range(first, first + 20))) == []


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_random_sizes_at_run_time_between_unreadable_pages(first):
    assert list(open_differential.mismatches(range(first, first + 20))) == []


@pytest.mark.parametrize("tile", ["2,2", "4,4", "6,6", "3,5"])
def test_winograd_keeps_the_error_bound_on_a_deep_layer(tile):
    task = dense_task(512, 64, 17, 3)
    error = ConvBench(task).check(build_kernel(task, Schedule.parse(f"winograd({tile})")))
    assert 0 < error < 1e-4


def test_the_space_offers_no_tile_that_comes_near_the_bound():
    task = dense_task(512, 16, 28, 3, 2)
    largest = max(Space(task, ["winograd"]).algorithms, key=lambda tile: tile.height * tile.width)
    assert ConvBench(task).check(build_kernel(task, Schedule((largest,)))) < 6e-5


@pytest.mark.parametrize(("filters", "size"), [(32, 1), (77, 5), (128, 6)])
def test_strassen_on_odd_and_even_halves(filters, size):
    task = dense_task(64, filters, size, 1, threads=2)
    assert 0 < ConvBench(task).check(build_kernel(task, Schedule.parse("strassen"))) < 1e-5


@pytest.mark.parametrize("damage", [np.nan, np.inf, 0.0])
def test_the_reference_refuses_a_wrong_value_under_an_epilogue(damage):
    steps = FormulaBuilder()
    squashed = steps.finish(steps.add("math.tanh", "f32", steps.input("f32", 0)))
    problem = replace(dense_task(1, 1, 4, 1).problem, epilogue=squashed)
    image = np.ones((1, 1, 1, 1, 4, 4), np.float32)
    reference = Reference(problem, image, image[..., :1, :1], [])
    actual = np.tanh(image)
    assert reference.error_of(actual) < 1e-6
    actual[..., 2, 3] = damage
    assert reference.error_of(actual) > 0.5


def test_tiles_are_composed_to_cover_an_extent_exactly():
    assert Cover.even(34, 6).parts == [(6, 4), (5, 2)]
    assert Cover.blocks(28269, 64).parts == [(64, 441), (45, 1)]


def innermost_loops(code):
    """The instructions of each block that jumps back to its own label."""
    blocks = re.findall(r"^(\.LBB\w+):((?:(?!^\.LBB).)*)", code, re.MULTILINE | re.DOTALL)
    loops = (re.match(rf"(.*?\s{re.escape(label)}\b)", body, re.DOTALL) for label, body in blocks)
    return [loop[1] for loop in loops if loop]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(
    ("family", "channels"), [("direct", 64), ("winograd", 64), ("winograd", 300)]
)
def test_the_inner_loop_is_vector_fmas_without_spills(name, family, channels):
    target, fma, stack = TARGETS[name]
    task = dense_task(channels, 64, 28, 3, target=target)
    assert_no_spills(task, Space(task, [family]).first_guess().schedule, fma, stack)


@pytest.mark.parametrize(
    ("name", "tile"), [("avx2", "k=16,w=6"), ("avx512", "k=16,w=24"), ("avx512", "k=64,w=6")]
)
def test_the_phases_of_a_transposed_filter_do_not_spill(name, tile):
    target, fma, stack = TARGETS[name]
    task, window = dense_task(64, 64, 48, 2, target=target), Window(24, 48, 2, pad=1, spread=2)
    task = replace(task, problem=replace(task.problem, windows=(Window(), window, window)))
    text = f"direct vectorize(k,{target.lanes('f32')}) registers({tile}) unroll(c,4)"
    assert_no_spills(task, Schedule.parse(text), fma, stack)


@pytest.mark.parametrize(
    ("steps", "is_glue", "is_folded"),
    [(21_000, True, False), (21_000, False, True), (900, True, True)],
)
def test_only_a_huge_block_of_glue_is_left_unoptimised(steps, is_glue, is_folded):
    sums = "".join(f"  %v{i + 1} = add i64 %v{i}, 3\n" for i in range(steps))
    text = f"define i64 @f(i64 %v0) {{\n{sums}  ret i64 %v{steps}\n}}"
    target = host_target()
    assembly = compile_ir(text, target, "default<O2>", assembly=True, is_glue=is_glue).decode()
    assert (str(3 * steps) in assembly) == is_folded


def assert_no_spills(task, schedule, fma, stack):
    tiles = tile_assemblies(task, schedule)
    loops = [loop for code in tiles for loop in innermost_loops(code) if re.search(fma, loop)]
    assert max(len(re.findall(fma, loop)) for loop in loops) >= 12
    vector_spill = rf"^.*(mm\d.*\({stack}\)|\({stack}\).*mm\d|q\d+, {stack}).*$"
    assert [line for loop in loops for line in re.findall(vector_spill, loop, re.MULTILINE)] == []


def test_scalar_machine_code_is_noticed():
    task = dense_task(8, 8, 6, 3)
    assert is_vectorised(task, Schedule())
    assert not is_vectorised(task, Schedule.parse("vectorize(k,1) registers(w=1)"))
