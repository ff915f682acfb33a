"""Lets layers of f32 multiply in bf16, and holds the tensors between such layers in bf16."""

from dataclasses import replace
from functools import partial

import numpy as np

from tilestep.passes.graph.access import GraphTensor, constant_access
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution, Node, Pointwise
from tilestep.schedules.conv.problem import WEIGHT_AXES, Problem
from tilestep.schedules.elements import dtype_of
from tilestep.schedules.formula import Formula, FormulaBuilder, Step, identity, inputs_of

# With fewer, as in a network's first layer, half of the words would be empty.
_LEAST_CHANNELS = 8
_WIDENED = Step("input", "bf16", literal="0"), Step("arith.extf", "f32", (0,))
_ROUNDED = *identity("f32"), Step("arith.truncf", "bf16", (0,)), Step("arith.extf", "f32", (1,))


def multiply_in_bf16(graph: Graph, *, is_asked: bool) -> Graph:
    """Unless it `is_asked`, only layers whose weights are in bf16 already."""
    nodes = list(graph.with_layers(partial(_with_rounded_operands, is_asked)).nodes)
    for number, readers in enumerate(graph.readers):
        node, tensor = nodes[number], nodes[number].result.value
        layers = {i: each for i in readers if isinstance(each := nodes[i], Convolution)}
        is_private = len(layers) == len(readers) and not tensor.is_seen
        if node.result.type == "f32" and is_private and _may_hold(node, [*layers.values()]):
            nodes[number] = _writing_bf16(node)
            for i, reader in layers.items():
                nodes[i] = _reading_bf16(reader, tensor)
    return replace(graph, nodes=tuple(nodes))


def _with_rounded_operands(is_asked: bool, node: Convolution) -> Convolution:
    problem, given = node.problem, node.weights
    is_dense = problem.constant_weights and problem.channels >= _LEAST_CHANNELS
    is_dense &= problem.kind == Problem.kind
    is_allowed = given and (is_asked or given.type == "bf16")
    if not (given and is_allowed and is_dense and problem.widen_image == identity("f32")):
        return node
    weights = constant_access(given.value.astype(dtype_of("bf16")), "bf16", WEIGHT_AXES)
    rounded = replace(node, weights=weights, problem=replace(problem, widen_image=_ROUNDED))
    return rounded if np.isfinite(weights.value).all() else node


def _may_hold(node: Node, readers: list[Convolution]) -> bool:
    """Some reader would round it anyway, and the others only add it to their sums."""
    value = node.result.value
    as_image = [each for each in readers if each.image.reaches(value)]
    is_factor = any(each.weights and each.weights.reaches(value) for each in readers)
    is_zero_point = any(len(inputs_of(each.problem.widen_image)) > 1 for each in readers)
    is_rounded = {each.problem.widen_image for each in as_image} == {_ROUNDED}
    is_plain = all(len(inputs_of(each.problem.widen_weights)) == 1 for each in readers)
    can_round = isinstance(node, Convolution | Pointwise)
    return can_round and is_rounded and is_plain and not (is_factor or is_zero_point)


def _writing_bf16(node: Node) -> Node:
    node = replace(node, result=replace(node.result, type="bf16"))
    if isinstance(node, Pointwise):
        return replace(node, formula=_narrowed(node.formula))
    assert isinstance(node, Convolution)
    return replace(node, problem=replace(node.problem, epilogue=_narrowed(node.problem.epilogue)))


def _reading_bf16(reader: Convolution, tensor: GraphTensor) -> Convolution:
    reader = reader.with_reads(lambda x: replace(x, type="bf16") if x.reaches(tensor) else x)
    problem = reader.problem
    steps, types = FormulaBuilder(), [problem.compute, *(x.type for x in reader.extras)]
    wanted = {int(s.literal): s.type for s in problem.epilogue if s.op == "input"}
    inputs = [steps.cast(steps.input(t, i), wanted.get(i, t)) for i, t in enumerate(types)]
    epilogue = steps.finish(steps.inline(problem.epilogue, inputs))
    widen = _WIDENED if reader.image.reaches(tensor) else problem.widen_image
    return replace(reader, problem=replace(problem, widen_image=widen, epilogue=epilogue))


def _narrowed(formula: Formula) -> Formula:
    return *formula, Step("arith.truncf", "bf16", (len(formula) - 1,))
