"""A model past a limit is refused before any of its nodes is imported."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import tilestep
from tilestep.schedules.limits import MOST_GRAPH_NESTING, MOST_ONNX_NODES

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("own", 1)]


def value(name, shape=(2,), kind=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def model_of(nodes, functions=(), **weights):
    graph = helper.make_graph(nodes, "main", [value("x")], [value("y", None)], **weights)
    return helper.make_model(graph, ir_version=10, opset_imports=OPSETS, functions=functions)


def refusal(nodes, functions=(), **weights):
    """The first node would be refused itself, if the importer got that far."""
    first = helper.make_node("Unknown", [], ["x"])
    with pytest.raises(tilestep.InputError) as caught:
        tilestep.apply(model_of([first, *nodes], functions, **weights))
    return str(caught.value)


def call(name, source="x", result="y", **attributes):
    return helper.make_node(name, [source], [result], domain="own", **attributes)


def function(name, nodes, attributes=()):
    return helper.make_function("own", name, ["x"], ["y"], nodes, OPSETS, attributes)


def doubling(levels):
    calls = ([call(f"f{i}", "x", "t"), call(f"f{i}", "t")] for i in range(levels))
    bodies = [[helper.make_node("Neg", ["x"], ["y"])], *calls]
    return [call(f"f{levels}")], [function(f"f{i}", body) for i, body in enumerate(bodies)]


def test_too_many_nodes():
    assert "limit of 200,000" in refusal([helper.make_node("Neg", ["x"], ["y"])] * MOST_ONNX_NODES)


def test_functions_that_double_at_each_level():
    assert "limit of 200,000" in refusal(*doubling(MOST_GRAPH_NESTING - 1))
    assert "Unknown" in refusal(*doubling(15))


def test_a_function_that_runs_a_given_graph_twice():
    choice = helper.make_node("If", ["x"], ["y"])
    for name in ("then_branch", "else_branch"):
        choice.attribute.add(name=name, ref_attr_name="given", type=AttributeProto.GRAPH)
    nodes = [helper.make_node("Neg", ["x"], ["y"])]
    for _ in range(20):
        nodes = [call("twice", given=helper.make_graph(nodes, "inner", [], [value("y")]))]
    assert "limit of 200,000" in refusal(nodes, [function("twice", [choice], ["given"])])


def test_functions_that_nest_too_deeply():
    chain = [function(f"f{i}", [call(f"f{i + 1}")]) for i in range(5000)]
    assert "limit of 32" in refusal([call("f0")], chain)


def nested_loops(levels):
    """Each level runs once, and stacks the result of the one inside it."""
    model = model_of([], initializer=[numpy_helper.from_array(np.array(1), "one")])
    graph, result = model.graph, "y"
    for level in range(levels):
        node = graph.node.add(op_type="Loop", input=["one", ""], output=[f"rows{level}"])
        graph.node.append(helper.make_node("ReduceSum", node.output, [result], keepdims=0))
        graph, result = node.attribute.add(name="body", type=AttributeProto.GRAPH).g, f"y{level}"
        goes_on = value(f"on{level}", (), TensorProto.BOOL)
        graph.input.extend([value(f"i{level}", (), TensorProto.INT64), goes_on])
        graph.output.extend([goes_on, value(result, None)])
    graph.node.append(helper.make_node("Neg", ["x"], [result]))
    return model


def test_subgraphs_that_nest_too_deeply():
    with pytest.raises(tilestep.InputError, match="limit of 32"):
        tilestep.apply(nested_loops(40))


def test_nested_loops_are_each_imported_once():
    assert tilestep.apply(nested_loops(24)).ir.count("scf.while") == 24


def test_weights_that_are_sparse_or_lie_in_a_function():
    few = numpy_helper.from_array(np.ones(1, "f"), "w"), numpy_helper.from_array(np.zeros(1, "i8"))
    sparse = helper.make_sparse_tensor(*few, [1 << 16, 1 << 16])
    assert "limit of 8 GiB" in refusal([call("f")], sparse_initializer=[sparse])
    stated = onnx.TensorProto(data_type=TensorProto.FLOAT, dims=sparse.dims)
    holder = function("f", [helper.make_node("Constant", [], ["y"], value=stated)])
    assert "limit of 8 GiB" in refusal([call("f")], [holder])


@pytest.mark.parametrize("kind", ["Expand", "Tile"])
def test_a_huge_tensor_of_a_small_constant_is_never_made(kind):
    weights = [
        numpy_helper.from_array(np.float32([[1, 2]]), "w"),
        numpy_helper.from_array(np.array([1 << 36, 2]), "sizes"),
    ]
    with pytest.raises(tilestep.InputError, match="limit of 64 GiB"):
        tilestep.apply(
            model_of([helper.make_node(kind, ["w", "sizes"], ["y"])], initializer=weights)
        )
