"""Finds ops that reduce rows and then apply the totals to them: softmax and the norms.

No spelling is matched. From a reduction on, every op is taken that computes either a value for each
row or one for each element, until a single tensor of the second kind is all that is needed.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from math import prod

from mlir import ir

from tilestep.passes.graph.access import Access, Linear
from tilestep.passes.graph.nodes import Fused, drop_unused
from tilestep.passes.mlir.kernels.row_formula import MAX, MIN, NEUTRALS, SUM
from tilestep.passes.mlir.kernels.rows import Rows
from tilestep.passes.mlir.reader.access import Unsupported, is_structured
from tilestep.passes.mlir.reader.fusion import Arithmetic, Claim, first_user, users_outside
from tilestep.passes.mlir.reader.inlining import Inliner
from tilestep.passes.mlir.reader.merged import merged_sizes
from tilestep.passes.mlir.reader.structured import Body, Structured
from tilestep.passes.mlir.reader.views import RESHAPES, Tracer, reshaped
from tilestep.schedules.formula import Formula, inputs_of
from tilestep.schedules.sizes import typical

_REDUCTIONS = {"arith.addf": SUM, "arith.maximumf": MAX, "arith.minimumf": MIN}
_MOST_STEPS = 96


@dataclass(frozen=True)
class RowOps:
    """Ops that one formula over the rows computes."""

    ops: list[ir.Operation]
    extents: dict[str, int]
    reduced: tuple[str, ...]
    formula: Formula
    sources: list[Access]
    result: Access

    def inlined(self, inliner: Inliner) -> int:
        return inliner.formula(self.formula, self.sources, set(self.extents))


def rows_node(found: RowOps, tracer: Tracer, read: Container[ir.Value]) -> Claim:
    inliner = Inliner(tracer, found.extents, found.ops, read, first=0)
    (formula,), sources = drop_unused(
        [inliner.steps.finish(found.inlined(inliner))], inliner.sources, 0
    )
    node = Fused(found.extents, found.result, Rows(formula, found.reduced), sources)
    return Claim(found.ops, node)


def row_ops(op: ir.Operation, tracer: Tracer, read: Container[ir.Value]) -> RowOps | None:
    """The longest such run that starts with this op."""
    structured = Structured(op)
    is_plain = all(dim.axis or not dim.terms for dims in structured.maps for dim in dims)
    if (
        structured.is_elementwise
        or not is_plain
        or min(map(typical, structured.extents.values())) < 1
    ):
        return None
    run, best = _Run(structured, tracer), None
    while len(run.arithmetic.steps.steps) < _MOST_STEPS:
        *earlier, last = run.values
        step, result = run.values[last]
        is_closed = not users_outside(earlier, run.ops) and not any(v in read for v in earlier)
        if is_closed and result.axes == set(run.extents) and result.type not in ("i1", "index"):
            formula, sources = run.arithmetic.steps.finish(step), list(run.arithmetic.sources)
            best = RowOps(list(run.ops), run.extents, run.reduced, formula, sources, result)
        user = first_user(run.values, run.ops)
        if user is None or user in tracer.owned or len(user.results) != 1:
            break
        try:
            run.take(user)
        except Unsupported:
            break
    return best if best and any(step.op in NEUTRALS for step in best.formula) else None


class _Run:
    def __init__(self, first: Structured, tracer: Tracer) -> None:
        live = {axis: n for axis, n in first.extents.items() if n != 1}
        loops = {axis: Linear.of(axis) for axis in live}
        summed = [axis for axis in live if axis not in first.axes_of(-1)]
        self.extents = dict(live)
        if sizes := merged_sizes(first):
            del self.extents[summed[0]]
            self.extents |= (parts := {f"{summed[0]}.{i}": n for i, n in enumerate(sizes)})
            loops[summed[0]] = Linear({a: prod(sizes[i + 1 :]) for i, a in enumerate(parts)})
        self.reduced = tuple(a for axis in summed for a in loops[axis].terms)
        self._spans = [(live[axis], loops[axis]) for axis in summed]
        self.arithmetic = Arithmetic(tracer, self.extents, first=0)
        self.values: dict[ir.Value, tuple[int, Access]] = {}
        self.ops: list[ir.Operation] = []
        self._compute(first, loops)

    def take(self, op: ir.Operation) -> None:
        if op.name in (*RESHAPES, "tensor.cast") and op.operands[0] in self.values:
            step, access = self.values[op.operands[0]]
            is_cast = op.name == "tensor.cast"
            moved = (
                replace(access, value=op.result)
                if is_cast
                else reshaped(op, access, op.result, self.extents)
            )
            if moved is None:
                raise Unsupported("it cuts through an axis")
            self._note(op, step, moved)
        elif is_structured(op):
            structured = Structured(op)
            self._compute(structured, self._loops_of(structured))
        else:
            raise Unsupported("it is no arithmetic")

    def _note(self, op: ir.Operation, step: int, result: Access) -> None:
        self.ops.append(op)
        self.values[op.result] = step, result

    def _loops_of(self, structured: Structured) -> dict[str, Linear]:
        """From the operand that says most. If that has one value a row, the others run along it."""
        known = [i for i, value in enumerate(structured.operands) if value in self.values]
        if not known:
            raise Unsupported("it reads the rows by index")
        operand = max(known, key=lambda i: len(self.values[structured.operands[i]][1].axes))
        access, loops = self.values[structured.operands[operand]][1], {}
        for own, dim in zip(structured.access(operand).dims, access.dims, strict=True):
            if own.axis and own.axis not in loops:
                loops[own.axis] = dim
            elif own != Linear() or dim != Linear():
                raise Unsupported("it reads a part of the rows")
        others = {a: n for a, n in structured.extents.items() if n != 1 and a not in loops}
        if others:
            fits = list(others.values()) == [extent for extent, _ in self._spans]
            if not fits or access.axes.intersection(self.reduced):
                raise Unsupported("it has further loops")
            loops |= {axis: span for axis, (_, span) in zip(others, self._spans, strict=True)}
        return loops

    def _compute(self, structured: Structured, loops: dict[str, Linear]) -> None:
        result = replace(structured.access(-1).substitute(loops), value=structured.op.result)
        constants = self.arithmetic.tracer.constants
        if structured.is_elementwise:
            body = Body(structured, constants)
            self._note(structured.op, self._inline(body.formula, body.sources, loops), result)
            return
        kind, term, sources = reduction_of(structured, self.arithmetic.tracer)
        indexed = structured.access(-1).dims
        is_plain = all(dim.axis or dim == Linear() for dim in indexed)
        is_whole = {a for dim in loops.values() for a in dim.terms} == set(self.extents)
        summed = {
            a
            for axis, dim in loops.items()
            if axis not in structured.axes_of(-1)
            for a in dim.terms
        }
        if not (is_plain and is_whole and summed == set(self.reduced)):
            raise Unsupported("it reduces along other axes")
        step = self.arithmetic.steps.add(kind, "f32", self._inline(term, sources, loops))
        self._note(structured.op, step, result)

    def _inline(self, formula: Formula, sources: list[Access], loops: dict[str, Linear]) -> int:
        inputs = [-1] * len(sources)
        for position in inputs_of(formula):
            access = sources[position].substitute(loops)
            if access.tables or (access.is_constant and access.is_open(self.extents)):
                raise Unsupported("it looks elements up")
            if access.is_constant or access.value not in self.values:
                inputs[position] = self.arithmetic.read(access)
            elif access.dims == self.values[access.value][1].dims:
                inputs[position] = self.values[access.value][0]
            else:
                raise Unsupported("it mixes the rows")
        return self.arithmetic.steps.inline(formula, inputs)


def reduction_of(structured: Structured, tracer: Tracer) -> tuple[str, Formula, list[Access]]:
    """Its kind, its term and what that reads, if it is in f32 and starts from nothing."""
    body = Body(structured, tracer.constants, kept=(len(structured.operands) - 1,))
    last = body.steps.steps[body.result_step] if body.constant is None else None
    if last is None or last.op not in _REDUCTIONS or last.type != "f32" or last.args.count(0) != 1:
        raise Unsupported("it is no sum or extreme in f32")
    kind, term = _REDUCTIONS[last.op], body.steps.finish(max(last.args))
    start = tracer.scalar(structured.operands[-1])
    if 0 in inputs_of(term) or start is None or start.item() != NEUTRALS[kind]:
        raise Unsupported("it starts from other values")
    return kind, term, body.sources
