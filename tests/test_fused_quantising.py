"""The range of a dynamic quantisation comes from its maker, and its reader rounds."""

import numpy as np
import pytest
from onnx_support import parse_model, session_of, with_constants
from quantising_differential import assert_identical, built, kernels_of, model_of
from small_networks import network_for

from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.quantising import with_fused_quantising
from tilestep.schedules.cpu.dots import dot_instruction
from tilestep.schedules.schedule import Schedule

RNG = np.random.default_rng(0)
_BYTES = dot_instruction(host_target(), 4, is_small=True)
needs_unsigned_bytes = pytest.mark.skipif(
    not _BYTES or _BYTES.is_signed, reason="this CPU cannot multiply unsigned bytes where they lie"
)


def planned(model, schedule="", threads=1):
    plan = network_for(model, threads).launch_plan(
        lambda site: Schedule.parse(schedule * (site.task.problem.image.type == "i8"))
    )
    return " | ".join(group.op.kernel for group in with_fused_quantising(plan).groups)


def assert_range(compiled, t, x):
    """The scale, against NumPy on the floats that the maker gives."""
    width = np.maximum(t.max(), 0) - np.minimum(t.min(), 0)
    np.testing.assert_allclose(compiled(x)[1], width / 255, 1e-5)


@pytest.mark.parametrize("maker", ["map", "softmax", "attention"])
def test_a_fused_kernel_notes_what_it_leaves(maker):
    """A softmax first stores powers, which are larger than its results."""
    model = model_of(maker, "product", (2, 3, 21, 70))
    model.graph.output.add(name="t")
    x = RNG.standard_normal((2, 3, 21, 70), "f")
    t = session_of(model).run(["t"], {"x": x})[0]
    compiled = network_for(model, 2).compile(lambda _: Schedule()).load()
    assert "noted range" in kernels_of(compiled, x)
    assert_range(compiled, t, x)
    for x.flat[-1] in (np.nan, -np.nan):
        assert np.isnan(compiled(x)[1])


@pytest.mark.parametrize("schedule", ["registers(k=1,w=4)", "registers(k=1,w=1) tile(c,1)"])
def test_a_layer_notes_neither_partial_sums_nor_outputs_past_the_edge(schedule):
    """Either would be 100, where all true outputs are 1."""
    text = "g (float[1,2,W] x) => (y, s, z) { t = Conv(x, w)  y, s, z = DynamicQuantizeLinear(t) }"
    model = with_constants(parse_model(text), w=np.float32([[[1, 0], [0, -1]]]))
    chosen = Schedule.parse(f"direct vectorize(k) {schedule}")
    compiled = network_for(model).compile(lambda _: chosen).load()
    x = np.float32([[[100, 100, 100, 100, 100, 199], [0, 99, 99, 99, 99, 99]]])
    assert "noted range" in kernels_of(compiled, x)
    assert_range(compiled, np.ones(1), x)


def test_a_part_of_a_result_is_searched():
    text = """g (float[4,8] x) => (y, s, z) <int64[1] a = {0}, int64[1] b = {3}> {
        t = Tanh(x)  u = Slice(t, a, b)  y, s, z = DynamicQuantizeLinear(u) }"""
    assert "range of 24" in planned(parse_model(text))


@pytest.mark.parametrize("target", [None, host_target().isa.name])
def test_results_are_those_of_the_separate_passes_at_any_size_and_on_any_threads(target):
    """Without VNNI a layer rounds into its packed copy."""
    model = model_of("norm", "product", (1, 2, "H", 64))
    fused, apart = built(model, target=target, threads=1, shapes=(1, 2, 200, 64))
    for fused.threads, rows in ((1, 1), (1, 29), (3, 300)):
        assert_identical(fused, apart, x := RNG.standard_normal((1, 2, rows, 64), "f"))
    if host_target().isa.architecture != "x86_64":
        pytest.skip("the results are right, but only x86 is sure to have dot products")
    assert sum("rounding" in kernel for kernel in kernels_of(fused, x)) == 1


@needs_unsigned_bytes
@pytest.mark.parametrize(
    ("reader", "schedule", "count"),
    [
        ("two products", "dot(4) parallel(w=2)", 1),
        ("two products", "dot(4) pack(image)", 0),
        ("product", "dot(4) pack(image) parallel(k=2)", 1),
        ("product", "dot(4) vectorize(k) registers(k=16,w=4) parallel(k=2)", 0),
        ("padded", "dot(4)", 0),
    ],
)
def test_the_rule_for_rounding_in_a_layer(reader, schedule, count):
    assert planned(model_of("map", reader, (1, 4, 9, 32)), schedule, 2).count("rounding") == count
