"""Pulls elementwise consumers into the node before them."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

from mlir import ir

from tilestep.passes.graph.access import Access
from tilestep.passes.graph.nodes import Convolution, Node
from tilestep.passes.mlir.reader.access import Unsupported, is_structured
from tilestep.passes.mlir.reader.merged import merged_sizes
from tilestep.passes.mlir.reader.structured import Body, Structured, literal_of
from tilestep.passes.mlir.reader.views import RESHAPES, Tracer, loops_of, reshaped
from tilestep.passes.mlir.reader.widening import is_widening, widening_at
from tilestep.schedules.formula import FormulaBuilder, inputs_of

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


class Claim(NamedTuple):
    """A node over MLIR's values. Its kernel will take the place of the last of its ops."""

    ops: list[ir.Operation]  # in program order
    node: Node


@dataclass(frozen=True)
class FusedOps:
    ops: list[ir.Operation]
    step: int
    result: Access


def fuse_consumers(
    start: FusedOps, arithmetic: Arithmetic, read: Container[ir.Value], spare: int = 0
) -> FusedOps:
    """The longest run of elementwise ops from which only the last result is seen outside.

    `read` holds the values that other nodes read, and which must therefore exist. `spare` counts
    the steps of `arithmetic` that belong to other formulas.
    """
    values, ops = {start.result.value: (start.step, start.result)}, list(start.ops)
    best, is_bloated = start, False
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
            best = FusedOps(list(ops), *absorbed)
        values[user.result] = absorbed
    return best


def _is_reduced(value: ir.Value) -> bool:
    """Whether a norm merges axes so. It reads through that, and the channels can stay last."""
    users = [use.owner.operation for use in value.uses]
    if len(users) == 1 and users[0].name in RESHAPES:
        return _is_reduced(users[0].result)
    readers = (Structured(op) for op in users if is_structured(op) and len(op.results) == 1)
    return len(users) > 1 and any(merged_sizes(each) for each in readers if not each.is_elementwise)


def first_user(values: Iterable[ir.Value], ops: list[ir.Operation]) -> ir.Operation | None:
    """Of those outside `ops`. None if there is none, or if one lies in another block."""
    users = users_outside(values, ops)
    if not users or any(user.block != ops[0].block for user in users):
        return None
    return reduce(lambda a, b: a if a.is_before_in_block(b) else b, users)


def users_outside(values: Iterable[ir.Value], ops: list[ir.Operation]) -> list[ir.Operation]:
    users = (use.owner.operation for value in values for use in value.uses)
    return [user for user in users if user not in ops]


def _absorb(
    op: ir.Operation, values: Mapping[ir.Value, tuple[int, Access]], arithmetic: Arithmetic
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


def with_epilogue(
    op: ir.Operation, node: Convolution, tracer: Tracer, read: Container[ir.Value]
) -> Claim:
    problem = node.problem
    arithmetic = Arithmetic(tracer, node.extents)
    arithmetic.sources = list(node.extras)
    steps = arithmetic.steps
    types = [problem.compute, *(extra.type for extra in node.extras)]
    total = steps.inline(problem.epilogue, [steps.input(t, i) for i, t in enumerate(types)])
    spare = _QUANTISING_STEPS if problem.compute == "i32" else 0
    fused = fuse_consumers(FusedOps([op], total, node.result), arithmetic, read, spare)
    node = node.with_epilogue(steps.finish(fused.step), arithmetic.sources)
    return Claim(fused.ops, replace(node, result=fused.result))
