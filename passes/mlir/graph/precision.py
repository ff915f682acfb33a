"""Lets layers of f32 multiply in bf16, and holds the tensors between such layers in bf16."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from tilestep.passes.mlir.graph.access import Access, constant_access
from tilestep.passes.mlir.graph.nodes import Convolution, Node, Pointwise
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.elements import dtype_of
from tilestep.schedules.formula import Formula, FormulaBuilder, Step, identity, inputs_of

# With fewer, as in a network's first layer, half of the words would be empty.
_LEAST_CHANNELS = 8
_WIDENED = Step("input", "bf16", literal="0"), Step("arith.extf", "f32", (0,))
_ROUNDED = *identity("f32"), Step("arith.truncf", "bf16", (0,)), Step("arith.extf", "f32", (1,))


def multiply_in_bf16(
    nodes: Iterable[Node],
    may_round: Callable[[Convolution], bool],
    readers_of: Callable[[Node], list[Node]],
) -> None:
    """`readers_of` gives none for a result that anything but a kernel sees."""
    for node in (nodes := list(nodes)):
        if isinstance(node, Convolution) and may_round(node):
            _round_operands(node)
    for node in nodes:
        readers = readers_of(node)
        layers = [each for each in readers if isinstance(each, Convolution)]
        if node.result.type == "f32" and len(layers) == len(readers) and _may_hold(node, layers):
            _hold_in_bf16(node, layers)


def _round_operands(node: Convolution) -> None:
    problem = node.problem
    is_dense = problem.constant_weights and problem.channels >= _LEAST_CHANNELS
    if node.weights and is_dense and problem.widen_image == identity("f32"):
        weights = node.weights.value.astype(dtype_of("bf16"))
        if np.isfinite(weights).all():
            node.weights = constant_access(weights, "bf16", WEIGHT_AXES)
            node.problem = replace(problem, widen_image=_ROUNDED)


def _may_hold(node: Node, readers: list[Convolution]) -> bool:
    """Some reader would round it anyway, and the others only add it to their sums."""
    value = node.result.value
    as_image = [each for each in readers if _reads(each.image, value)]
    is_factor = any(each.weights and _reads(each.weights, value) for each in readers)
    is_zero_point = any(len(inputs_of(each.problem.widen_image)) > 1 for each in readers)
    is_rounded = {each.problem.widen_image for each in as_image} == {_ROUNDED}
    is_plain = all(len(inputs_of(each.problem.widen_weights)) == 1 for each in readers)
    can_round = isinstance(node, Convolution | Pointwise)
    return can_round and is_rounded and is_plain and not (is_factor or is_zero_point)


def _hold_in_bf16(node: Node, readers: list[Convolution]) -> None:
    value = node.result.value
    node.result = replace(node.result, type="bf16")
    if isinstance(node, Convolution):
        node.problem = replace(node.problem, epilogue=_narrowed(node.problem.epilogue))
    elif isinstance(node, Pointwise):
        node.formula = _narrowed(node.formula)
    for reader in readers:
        problem = reader.problem
        if _reads(reader.image, value):
            reader.image = replace(reader.image, type="bf16")
            problem = replace(problem, widen_image=_WIDENED)
        reader.extras = [replace(x, type="bf16") if _reads(x, value) else x for x in reader.extras]
        steps, types = FormulaBuilder(), [problem.compute, *(x.type for x in reader.extras)]
        wanted = {int(s.literal): s.type for s in problem.epilogue if s.op == "input"}
        inputs = [steps.cast(steps.input(t, i), wanted.get(i, t)) for i, t in enumerate(types)]
        epilogue = steps.finish(steps.inline(problem.epilogue, inputs))
        reader.problem = replace(problem, epilogue=epilogue)


def _narrowed(formula: Formula) -> Formula:
    return *formula, Step("arith.truncf", "bf16", (len(formula) - 1,))


def _reads(access: Access, value: Any) -> bool:
    return not access.is_constant and bool(access.value == value)
