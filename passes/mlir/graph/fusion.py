"""Pulls elementwise consumers into the node before them, and folds batch norm into weights."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from tilestep.passes.mlir.graph.access import (
    Access,
    Unsupported,
    constant_access,
)
from tilestep.passes.mlir.graph.merged import merged_sizes
from tilestep.passes.mlir.graph.nodes import Convolution, Node
from tilestep.passes.mlir.graph.requantising import shorten_epilogue
from tilestep.passes.mlir.graph.structured import Body, Structured, is_structured, literal_of
from tilestep.passes.mlir.graph.views import RESHAPES, Tracer, loops_of, reshaped
from tilestep.passes.mlir.graph.widening import is_widening, widening_at
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import Formula, FormulaBuilder, Step, inputs_of

# A longer epilogue would be emitted once for each register of each tile.
_MOST_STEPS = 32
_QUANTISING_STEPS = 80  # of which few remain when the epilogue has been shortened


class Arithmetic:
    """Formulas over one set of axes, and what they read. Input i is `sources[i - first]`."""

    def __init__(self, tracer: Tracer, extents: Mapping[str, int], first: int = 1) -> None:
        self.tracer, self.extents, self.first = tracer, extents, first
        self.steps = FormulaBuilder()
        self.sources: list[Access] = []

    def read(self, access: Access) -> int:
        access = self.tracer.trace(access, self.extents)
        if access.is_constant:
            values = access.along(self.extents)
            if values.size == 1:
                return self.steps.add("const", access.type, literal=literal_of(values, access.type))
        if (found := widening_at(access, self.tracer)) is not None:
            formula, sources = found
            used = inputs_of(formula)
            inputs = [self.read(source) if i in used else -1 for i, source in enumerate(sources)]
            return self.steps.inline(formula, inputs)
        if access.type in ("i1", "index"):
            raise Unsupported(f"it reads a tensor of {access.type}")
        self.sources.append(access)
        return self.steps.input(access.type, self.first + len(self.sources) - 1)


@dataclass(frozen=True)
class Run:
    ops: list[Any]
    step: int
    result: Access


def fuse_consumers(
    node: Node, arithmetic: Arithmetic, step: int, read: Container[Any], spare: int = 0
) -> Run:
    """The longest run of elementwise ops from which only the last result is seen outside.

    `read` holds the values that other nodes read, and which must therefore exist. `spare` counts
    the steps of `arithmetic` that belong to other formulas.
    """
    values = {node.result.value: (step, node.result)}
    ops = list(node.ops)
    best, is_bloated = Run(list(ops), step, node.result), False
    while len(arithmetic.steps.steps) < _MOST_STEPS + spare:
        if (user := first_user(values, ops)) is None:
            break
        try:
            absorbed = (
                None if user in arithmetic.tracer.owned else _absorb(user, values, arithmetic)
            )
        except Unsupported:
            absorbed = None
        if absorbed is None:
            break
        ops.append(user)
        is_closed = not users_outside(values, ops) and not any(value in read for value in values)
        # Bytes are stored as they are, and their readers widen them.
        is_bloated = is_widening(user, arithmetic.tracer) or (is_bloated and user.name in RESHAPES)
        if is_closed and not is_bloated and absorbed[1].type not in ("i1", "index"):
            best = Run(list(ops), *absorbed)
        values[user.result] = absorbed
    return best


def _is_reduced(value: Any) -> bool:
    """Whether a norm merges axes so. It reads through that, and the channels can stay last."""
    users = [use.owner.operation for use in value.uses]
    if len(users) == 1 and users[0].name in RESHAPES:
        return _is_reduced(users[0].result)
    readers = (Structured(op) for op in users if is_structured(op) and len(op.results) == 1)
    return len(users) > 1 and any(merged_sizes(each) for each in readers if not each.is_elementwise)


def first_user(values: Iterable[Any], ops: list[Any]) -> Any:
    """Of those outside `ops`. None if there is none, or if one lies in another block."""
    users = users_outside(values, ops)
    if not users or any(user.block != ops[0].block for user in users):
        return None
    return reduce(lambda a, b: a if a.is_before_in_block(b) else b, users)


def users_outside(values: Iterable[Any], ops: list[Any]) -> list[Any]:
    users = (use.owner.operation for value in values for use in value.uses)
    return [user for user in users if user not in ops]


def _absorb(
    op: Any, values: Mapping[Any, tuple[int, Access]], arithmetic: Arithmetic
) -> tuple[int, Access] | None:
    if op.name in RESHAPES and _is_reduced(op.result):
        return None
    if op.name in RESHAPES and op.operands[0] in values:
        step, access = values[op.operands[0]]
        moved = reshaped(op, access, op.result, arithmetic.extents)
        return None if moved is None else (step, moved)
    if op.name == "tensor.cast":
        step, access = values[op.operands[0]]
        return step, replace(access, value=op.result)
    if (
        not is_structured(op)
        or len(op.results) != 1
        or not (structured := Structured(op)).is_elementwise
    ):
        return None
    operand = next(i for i, value in enumerate(structured.operands) if value in values)
    loops = loops_of(structured, operand, values[structured.operands[operand]][1])
    if loops is None or set(loops) != structured.access(-1).axes:
        return None
    body = Body(structured, arithmetic.tracer.constants)
    formula, inputs = body.formula, []
    for position, source in enumerate(body.sources):
        access = source.substitute(loops)
        if position not in inputs_of(formula):
            inputs.append(-1)
        elif source.tables:
            return None
        elif access.is_constant or access.value not in values:
            inputs.append(arithmetic.read(access))
            traced = arithmetic.sources[-1:]
            if traced and not traced[0].is_constant and traced[0].value in values:
                return None
        elif access.dims == values[access.value][1].dims:
            inputs.append(values[access.value][0])
        else:
            return None
    result = replace(structured.access(-1).substitute(loops), value=op.result)
    return arithmetic.steps.inline(formula, inputs), result


def fuse_epilogue(node: Convolution, tracer: Tracer, read: Container[Any]) -> None:
    problem = node.problem
    arithmetic = Arithmetic(tracer, node.extents)
    arithmetic.sources = list(node.extras)
    steps = arithmetic.steps
    types = [problem.compute, *(extra.type for extra in node.extras)]
    total = steps.inline(problem.epilogue, [steps.input(t, i) for i, t in enumerate(types)])
    spare = _QUANTISING_STEPS if problem.compute == "i32" else 0
    fused = fuse_consumers(node, arithmetic, total, read, spare)
    node.ops, node.result, node.extras = fused.ops, fused.result, arithmetic.sources
    node.problem = replace(problem, epilogue=steps.finish(fused.step))
    is_wide = node.weights and node.weights.type in ("f32", "f64")
    if problem.constant_weights and is_wide:
        _fold_scale(node)
    if problem.compute == "i32":
        shorten_epilogue(node)
    problem = node.problem
    formulas, node.extras = drop_unused(
        [problem.widen_image, problem.widen_weights, problem.epilogue], node.extras, first=1
    )
    node.problem = replace(
        problem, widen_image=formulas[0], widen_weights=formulas[1], epilogue=formulas[2]
    )


def drop_unused(
    formulas: list[Formula], sources: list[Access], first: int
) -> tuple[list[Formula], list[Access]]:
    """Number the inputs that are read in order, so that equal layers become equal problems."""
    used = dict.fromkeys(i for formula in formulas for i in inputs_of(formula) if i >= first)
    numbers = {str(old): str(new) for new, old in enumerate(used, first)}

    def renumbered(step: Step) -> Step:
        is_input = step.op == "input"
        return replace(step, literal=numbers.get(step.literal, step.literal)) if is_input else step

    renamed = [tuple(map(renumbered, formula)) for formula in formulas]
    return renamed, [sources[i - first] for i in used]


def _fold_scale(node: Convolution) -> None:
    """Move constant scales and shifts of each filter from the epilogue to weights and bias."""
    assert node.weights is not None
    formula, compute = node.problem.epilogue, node.problem.compute
    filters = {axis: node.extents[axis] for axis in "gk"}

    def per_filter(step: Step) -> Array | None:
        if step.op == "const":
            return np.full((1, 1), step.number)
        extra = (
            node.extras[int(step.literal) - 1]
            if step.op == "input" and step.literal != "0"
            else None
        )
        if extra is None or not extra.is_constant:
            return None
        values = extra.along(filters | node.extents)
        is_per_filter = values.size == values.shape[0] * values.shape[1]
        return values.reshape(values.shape[:2]).astype(np.float64) if is_per_filter else None

    if 0 not in inputs_of(formula):
        return
    current = formula.index(Step("input", compute, literal="0"))
    scale, shift, folded = np.ones((1, 1)), np.zeros((1, 1)), 0
    while len(users := [i for i, step in enumerate(formula) if current in step.args]) == 1:
        step = formula[users[0]]
        is_first = step.args[0] == current
        other = per_filter(formula[step.args[is_first]]) if len(step.args) == 2 else None
        if other is None or not np.isfinite(other).all():
            break
        if step.op == "arith.addf" or (step.op == "arith.subf" and is_first):
            shift = shift + (other if step.op == "arith.addf" else -other)
        elif step.op == "arith.mulf" or (step.op == "arith.divf" and is_first and other.all()):
            factor = other if step.op == "arith.mulf" else 1 / other
            scale, shift = scale * factor, shift * factor
        else:
            break
        current, folded = users[0], folded + 1
    if not folded:
        return
    weights = node.weights.value
    if (scale != 1).any():
        with np.errstate(over="ignore"):
            weights = weights * scale.astype(weights.dtype)[:, :, None, None, None, None]
        if not np.isfinite(weights).all():
            return
    node.weights = constant_access(weights, compute, WEIGHT_AXES)
    bias = np.broadcast_to(shift, tuple(filters.values())).astype(weights.dtype)
    node.extras.append(constant_access(bias, compute, "gk"))
    steps = FormulaBuilder()
    sums = steps.input(compute, 0)
    biased = steps.add("arith.addf", compute, sums, steps.input(compute, len(node.extras)))
    placed: list[int] = []
    for position, step in enumerate(formula):
        args = (placed[arg] for arg in step.args)
        placed.append(
            biased
            if position == current
            else steps.add(step.op, step.type, *args, literal=step.literal)
        )
    node.problem = replace(node.problem, epilogue=steps.finish(placed[-1]))
