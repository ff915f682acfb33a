"""Pulls elementwise consumers into the node before them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from tilestep.passes.graph.access import Access, GraphTensor, Unsupported, literal_of
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.graph.ops import Cast, Dataflow, Loops, Op, Reshape, known
from tilestep.passes.rewrites.fusion.merged import merged_sizes
from tilestep.passes.rewrites.fusion.tracing import Claim, Tracer, loops_of, reshaped
from tilestep.passes.rewrites.fusion.widening import is_widening, widening_at
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of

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
            return self.inline(*found)
        if access.type in ("i1", "index"):
            raise Unsupported(f"it reads a tensor of {access.type}")
        self.sources.append(access)
        return self.steps.input(access.type, self.first + len(self.sources) - 1)

    def inline(self, formula: Formula, sources: list[Access]) -> int:
        used = inputs_of(formula)
        inputs = [self.read(source) if i in used else -1 for i, source in enumerate(sources)]
        return self.steps.inline(formula, inputs)


@dataclass(frozen=True)
class FusedOps:
    ops: Sequence[Op]
    step: int
    result: Access


def fuse_consumers(start: FusedOps, arithmetic: Arithmetic, spare: int = 0) -> FusedOps:
    """The longest run of elementwise ops from which only the last result is seen outside.

    `spare` counts the steps of `arithmetic` that belong to other formulas.
    """
    values, ops = {start.result.value: (start.step, start.result)}, list(start.ops)
    best, is_bloated, tracer = start, False, arithmetic.tracer
    while len(arithmetic.steps.steps) < _MOST_STEPS + spare:
        if (user := first_user(values, ops, tracer)) is None:
            break
        try:
            absorbed = _absorb(user, values, arithmetic)
        except Unsupported:
            absorbed = None
        if absorbed is None:
            break
        ops.append(user)
        is_closed = is_private(values, ops, tracer)
        # Bytes are stored as they are, and their readers widen them.
        is_bloated = is_widening(user) or (is_bloated and isinstance(user, Reshape))
        if is_closed and not is_bloated and absorbed[1].type not in ("i1", "index"):
            best = FusedOps(list(ops), *absorbed)
        values[user.result] = absorbed
    return best


def _is_reduced(value: GraphTensor, flow: Dataflow) -> bool:
    """Whether a norm merges axes so. It reads through that, and the channels can stay last."""
    users = flow.users(value)
    if len(users) == 1 and isinstance(users[0], Reshape):
        return _is_reduced(users[0].result, flow)
    readers = (op for op in users if isinstance(op, Loops) and op.results and not op.is_elementwise)
    return len(users) > 1 and any(merged_sizes(op, flow) for op in readers)


def first_user(values: Collection[GraphTensor], ops: Sequence[Op], tracer: Tracer) -> Op | None:
    """Of those outside `ops`, if it may join them and all lie in their block."""
    users = [user for value in values for user in tracer.flow.users(value) if user not in ops]
    are_near = all(user.origin.block == ops[0].origin.block for user in users)
    if not (users and are_near and tracer.flow.captured.isdisjoint(values)):
        return None
    first = min(users, key=lambda user: user.number)
    return None if first in tracer.owned or len(first.results) != 1 else first


def is_private(values: Collection[GraphTensor], ops: Sequence[Op], tracer: Tracer) -> bool:
    """Whether only these ops need them, and as operands."""
    is_read = any(value in tracer.read or value in tracer.flow.captured for value in values)
    return not is_read and all(user in ops for value in values for user in tracer.flow.users(value))


def _absorb(
    op: Op, values: Mapping[GraphTensor, tuple[int, Access]], arithmetic: Arithmetic
) -> tuple[int, Access] | None:
    if isinstance(op, Reshape) and _is_reduced(op.result, arithmetic.tracer.flow):
        return None
    if isinstance(op, Reshape | Cast) and op.operands[0] in values:
        step, access = values[op.operands[0]]
        moved = reshaped(op, access, op.result, arithmetic.extents)
        return None if moved is None else (step, moved)
    if not (isinstance(op, Loops) and op.is_elementwise):
        return None
    operand = next(i for i, value in enumerate(op.operands) if value in values)
    loops = loops_of(op, operand, values[op.operands[operand]][1])
    if loops is None or set(loops) != op.access(-1).axes:
        return None
    (formula, sources), inputs = known(op.mapping), []
    for position, source in enumerate(sources):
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
    result = replace(op.access(-1).substitute(loops), value=op.result)
    return arithmetic.steps.inline(formula, inputs), result


def with_epilogue(op: Loops, node: Convolution, tracer: Tracer) -> Claim:
    problem = node.problem
    arithmetic = Arithmetic(tracer, node.extents)
    arithmetic.sources = list(node.extras)
    steps = arithmetic.steps
    types = [problem.compute, *(extra.type for extra in node.extras)]
    total = steps.inline(problem.epilogue, [steps.input(t, i) for i, t in enumerate(types)])
    spare = _QUANTISING_STEPS if problem.compute == "i32" else 0
    fused = fuse_consumers(FusedOps([op], total, node.result), arithmetic, spare)
    node = node.with_epilogue(steps.finish(fused.step), arithmetic.sources)
    return Claim(fused.ops, replace(node, result=fused.result))
