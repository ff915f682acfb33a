"""Fusion and the later rewrites, as functions from a graph to a graph."""

import numpy as np
import pytest
from onnx_support import check_model, parse_model, with_constants
from small_networks import chain, network_for
from support import network_of

import tilestep
from tilestep.passes.graph.nodes import Concat, Convolution, Pointwise
from tilestep.passes.mlir.fusions import scope_for
from tilestep.passes.mlir.host import host_target
from tilestep.passes.rewrites.fusion.pipeline import fused, one_layer
from tilestep.schedules.cpu.dots import dot_instruction
from tilestep.schedules.formula import bound_at
from tilestep.schedules.schedule import Schedule


def test_one_reading_can_be_fused_in_several_ways_once_its_module_is_gone():
    network = network_for(chain())
    plain = network.reading.reader.graph
    scope = scope_for(network.device.abilities, network.module, everything=True, fuses=True)
    network.module.regions[0].blocks[0].operations[0].erase()
    first = fused(plain, scope)
    alone = one_layer(plain, first.nodes[1].origin.ops[0])
    assert not plain.nodes and not plain.gone
    for graph in (first, fused(plain, scope)):
        assert [x.origin for x in graph.nodes] == [x.origin for x in network.graph.nodes]
    (node,) = alone.nodes
    assert isinstance(node, Convolution) and node.origin == first.nodes[1].origin
    assert node.result.value.is_seen and not first.nodes[1].result.value.is_seen


def test_rounding_under_a_zero_point_that_comes_at_run_time():
    model = parse_model("""g (float[1300] x, float s, uint8 z) => (uint8[1300] y) {
        y = QuantizeLinear(x, s, z) }""")
    (node,) = (x for x in network_for(model).graph.nodes if isinstance(x, Pointwise))
    assert any(bound_at(node.formula, i) for i in range(len(node.formula)))
    x = np.arange(-650, 650, dtype="f") / 4  # with ties on both sides of every step
    x[:5] = np.nan, np.inf, -np.inf, 3e38, -3e9
    compiled = tilestep.apply(model).compile()
    for zero in (0, 1, 128, 255):
        with np.errstate(over="ignore"):
            expected = np.nan_to_num(np.clip(np.rint(x / np.float32(0.5)) + zero, 0, 255))
        actual = compiled(x, np.array(0.5, "f"), np.array(zero, "u1"))
        np.testing.assert_array_equal(actual, expected.astype("u1"))


def test_bytes_are_rounded_straight_into_their_padded_image():
    text = """g (float[N,8,H,W] x) => (int32[N,16,?,?] y, int32[N,16,?,?] v) {
        q, s, z = DynamicQuantizeLinear(x)
        y = ConvInteger <pads = [1, 2, 0, 1]> (q, w, z)
        v = ConvInteger (q, u, z) }"""
    rng = np.random.default_rng(0)
    w, u = (rng.integers(-60, 60, (16, 8, n, n), "i1") for n in (3, 1))
    network = network_for(model := with_constants(parse_model(text), w=w, u=u))
    groups = zip(network.graph.nodes, network.launch_plan(lambda _: Schedule()).groups, strict=True)
    copies = [x for node, group in groups if isinstance(node, Concat) for x in group.launches]
    assert len(copies) == 3 and not any(x.arguments[1].strides for x in copies)
    check_model(model, [(1, 8, 5, 7)], [(3, 8, 9, 2)])


@pytest.mark.skipif(not dot_instruction(host_target(), 4), reason="no dot product of bytes")
def test_weights_with_a_zero_point_are_multiplied_as_bytes():
    text = """g (float[1,8,6,5] x) => (int32[1,96,3,3] y, int32[1,8,6,48] v) {
        q, s, z = DynamicQuantizeLinear(x)
        y = ConvInteger <pads = [1, 1, 1, 1], strides = [2, 2], group = 2> (q, w, z, one)
        v = MatMulInteger(q, u, z, each) }"""
    rng = np.random.default_rng(0)
    w, u, each = (rng.integers(0, 256, shape, "u1") for shape in ((96, 4, 3, 3), (5, 48), 48))
    w[0, 0, 0, :2] = 0, 255
    model = with_constants(parse_model(text), w=w, u=u, one=np.array(9, "u1"), each=each)
    problems = [site.task.problem for site in network_for(model).sites]
    assert [(x.filters, x.weights.type) for x in problems] == [(1, "i8"), (48, "i8")] * 2
    check_model(model)


def test_a_huge_constant_that_no_layer_needs_is_not_computed():
    kind = "tensor<20000x20000xi8>"
    network = network_of(
        f"""func.func @main() -> {kind} {{
          %empty = tensor.empty() : {kind}
          %y = linalg.generic {{indexing_maps = [affine_map<(i, j) -> (i, j)>],
              iterator_types = ["parallel", "parallel"]}} outs(%empty : {kind}) {{
          ^bb0(%old: i8):
            %i = linalg.index 0 : index
            %j = linalg.index 1 : index
            %row = arith.index_cast %i : index to i8
            %column = arith.index_cast %j : index to i8
            %sum = arith.addi %row, %column : i8
            linalg.yield %sum : i8
          }} -> {kind}
          return %y : {kind}
        }}""",
        is_whole=False,
    )
    assert not network.graph.flow.constants
