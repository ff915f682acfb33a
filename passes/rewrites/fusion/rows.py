"""Finds ops that reduce rows and then apply the totals to them: softmax and the norms.

No spelling is matched. From a reduction on, every op is taken that computes either a value for each
row or one for each element, until a single tensor of the second kind is all that is needed.
"""

from dataclasses import dataclass, replace
from math import inf, nan, prod

import numpy as np

from tilestep.passes.graph.access import Access, GraphTensor, Linear, Unsupported
from tilestep.passes.graph.nodes import Fused, drop_unused
from tilestep.passes.graph.ops import Cast, Loops, Op, Reshape, known
from tilestep.passes.graph.reductions import (
    MAX,
    MIN,
    NEUTRALS,
    SUM,
    added_step,
    part_of,
    softmax_logits,
)
from tilestep.passes.rewrites.fusion.consumers import Arithmetic, first_user, is_private
from tilestep.passes.rewrites.fusion.inlining import Inliner
from tilestep.passes.rewrites.fusion.merged import merged_sizes
from tilestep.passes.rewrites.fusion.tracing import Claim, FusedKernels, Tracer, reshaped
from tilestep.schedules.formula import Formula, inputs_of
from tilestep.schedules.sizes import typical

_MAX_OF_NUMBERS = "reduce.maxnum"  # as upstream spells out `linalg.softmax`
_REDUCTIONS = {
    "arith.addf": SUM,
    "arith.maximumf": MAX,
    "arith.minimumf": MIN,
    "arith.maxnumf": _MAX_OF_NUMBERS,
}
_LOWEST = float(np.finfo(np.float32).min)
_MOST_STEPS = 96


@dataclass(frozen=True)
class RowOps:
    """Ops that one formula over the rows computes."""

    ops: list[Op]
    extents: dict[str, int]
    reduced: tuple[str, ...]
    formula: Formula
    sources: list[Access]
    result: Access

    def inlined(self, inliner: Inliner) -> int:
        return inliner.formula(self.formula, self.sources, set(self.extents))


def rows_node(kernels: FusedKernels, found: RowOps, tracer: Tracer) -> Claim:
    inliner = Inliner(tracer, found.extents, found.ops, first=0)
    (formula,), sources = drop_unused(
        [inliner.steps.finish(found.inlined(inliner))], inliner.sources, 0
    )
    node = Fused(found.extents, found.result, kernels.rows(formula, found.reduced), sources)
    return Claim(found.ops, node)


def row_ops(op: Loops, tracer: Tracer) -> RowOps | None:
    """The longest such run that starts with this op."""
    is_plain = all(dim.axis or not dim.terms for dims in op.maps for dim in dims)
    if op.is_elementwise or not is_plain or min(map(typical, op.extents.values())) < 1:
        return None
    run, best = _Run(op, tracer), None
    while len(run.arithmetic.steps.steps) < _MOST_STEPS:
        *earlier, last = run.values
        step, result = run.values[last]
        is_closed = is_private(earlier, run.ops, tracer)
        if is_closed and result.axes == set(run.extents) and result.type not in ("i1", "index"):
            formula, sources = run.arithmetic.steps.finish(step), list(run.arithmetic.sources)
            if (exact := _with_exact_maxima(formula)) is not None:
                best = RowOps(list(run.ops), run.extents, run.reduced, exact, sources, result)
        if (user := first_user(run.values, run.ops, tracer)) is None:
            break
        try:
            run.take(user)
        except Unsupported:
            break
    return best if best and any(step.op in NEUTRALS for step in best.formula) else None


def _with_exact_maxima(formula: Formula) -> Formula | None:
    """A maximum that skips NaNs is as good as one that keeps them, if only a softmax needs it."""
    if all(step.op != _MAX_OF_NUMBERS for step in formula):
        return formula
    exact = tuple(replace(step, op=MAX) if step.op == _MAX_OF_NUMBERS else step for step in formula)
    softmaxes = {i: 0 for i in range(len(exact)) if softmax_logits(exact, i) is not None}
    logits = [softmax_logits(exact, i) or 0 for i in softmaxes]
    others = (part_of(formula, end, softmaxes) for end in (len(formula) - 1, *logits))
    return None if any(s.op == _MAX_OF_NUMBERS for each in others for s in each) else exact


class _Run:
    def __init__(self, first: Loops, tracer: Tracer) -> None:
        live = {axis: n for axis, n in first.extents.items() if n != 1}
        loops = {axis: Linear.of(axis) for axis in live}
        summed = [axis for axis in live if axis not in first.axes_of(-1)]
        self.extents = dict(live)
        if sizes := merged_sizes(first, tracer.flow):
            del self.extents[summed[0]]
            self.extents |= (parts := {f"{summed[0]}.{i}": n for i, n in enumerate(sizes)})
            loops[summed[0]] = Linear({a: prod(sizes[i + 1 :]) for i, a in enumerate(parts)})
        self.reduced = tuple(a for axis in summed for a in loops[axis].terms)
        self._spans = [(live[axis], loops[axis]) for axis in summed]
        self.arithmetic = Arithmetic(tracer, self.extents, first=0)
        self.values: dict[GraphTensor, tuple[int, Access]] = {}
        self.ops: list[Op] = []
        self._reads: dict[tuple[GraphTensor, str], int] = {}
        self._compute(first, loops)

    def take(self, op: Op) -> None:
        if isinstance(op, Reshape | Cast) and op.operands[0] in self.values:
            step, access = self.values[op.operands[0]]
            if (moved := reshaped(op, access, op.result, self.extents)) is None:
                raise Unsupported("it cuts through an axis")
            self._note(op, step, moved)
        elif isinstance(op, Loops):
            self._compute(op, self._loops_of(op))
        else:
            raise Unsupported("it is no arithmetic")

    def _note(self, op: Op, step: int, result: Access) -> None:
        self.ops.append(op)
        self.values[op.result] = step, result

    def _loops_of(self, op: Loops) -> dict[str, Linear]:
        """From the operand that says most. If that has one value a row, the others run along it."""
        inside = [i for i, value in enumerate(op.operands) if value in self.values]
        if not inside:
            raise Unsupported("it reads the rows by index")
        operand = max(inside, key=lambda i: len(self.values[op.operands[i]][1].axes))
        access, loops = self.values[op.operands[operand]][1], {}
        for own, dim in zip(op.access(operand).dims, access.dims, strict=True):
            if own.axis and own.axis not in loops:
                loops[own.axis] = dim
            elif own != Linear() or dim != Linear():
                raise Unsupported("it reads a part of the rows")
        others = {a: n for a, n in op.extents.items() if n != 1 and a not in loops}
        if others:
            fits = list(others.values()) == [extent for extent, _ in self._spans]
            if not fits or access.axes.intersection(self.reduced):
                raise Unsupported("it has further loops")
            loops |= {axis: span for axis, (_, span) in zip(others, self._spans, strict=True)}
        return loops

    def _compute(self, op: Loops, loops: dict[str, Linear]) -> None:
        result = replace(op.access(-1).substitute(loops), value=op.result)
        if op.is_elementwise:
            self._note(op, self._inline(*known(op.mapping), loops), result)
            return
        kind, term, sources = reduction_of(op, self.arithmetic.tracer)
        indexed = op.access(-1).dims
        is_plain = all(dim.axis or dim == Linear() for dim in indexed)
        is_whole = {a for dim in loops.values() for a in dim.terms} == set(self.extents)
        summed = {a for axis, dim in loops.items() if axis not in op.axes_of(-1) for a in dim.terms}
        if not (is_plain and is_whole and summed == set(self.reduced)):
            raise Unsupported("it reduces along other axes")
        steps = self.arithmetic.steps
        step = steps.add(kind, "f32", self._inline(term, sources, loops))
        if kind == MAX and self.arithmetic.tracer.scalar(op.operands[-1]) == _LOWEST:
            step = steps.add(
                "arith.maximumf", "f32", step, steps.add("const", "f32", literal=_LOWEST)
            )
        self._note(op, step, result)

    def _inline(self, formula: Formula, sources: list[Access], loops: dict[str, Linear]) -> int:
        inputs = [-1] * len(sources)
        for position in inputs_of(formula):
            access = sources[position].substitute(loops)
            if access.tables or (access.is_constant and access.is_open(self.extents)):
                raise Unsupported("it looks elements up")
            if access.is_constant or access.value not in self.values:
                inputs[position] = self._read_once(access)
            elif access.dims == self.values[access.value][1].dims:
                inputs[position] = self.values[access.value][0]
            else:
                raise Unsupported("it mixes the rows")
        return self.arithmetic.steps.inline(formula, inputs)

    def _read_once(self, access: Access) -> int:
        if access.is_constant:
            return self.arithmetic.read(access)
        if (key := (access.value, repr(access.dims))) not in self._reads:
            self._reads[key] = self.arithmetic.read(access)
        return self._reads[key]


def reduction_of(op: Loops, tracer: Tracer, of: str = "f32") -> tuple[str, Formula, list[Access]]:
    """Its kind, its term and what that reads, if it is `of` that type and starts from nothing.

    A maximum may also start from the lowest finite number, as TOSA's does.
    """
    formula, sources = known(op.reduction)
    last, added = formula[-1], added_step(formula)
    if last.op not in _REDUCTIONS or last.type != of or added is None:
        raise Unsupported("it is no sum or extreme in f32")
    kind, term = _REDUCTIONS[last.op], part_of(formula, added, {})
    start = tracer.scalar(op.operands[-1])
    lowest = _LOWEST if of == "f32" else -inf
    starts = {MAX: (-inf, lowest), _MAX_OF_NUMBERS: (-inf, nan)}.get(kind) or (NEUTRALS[kind],)
    if (
        0 in inputs_of(term)
        or start is None
        or not np.isclose(start, starts, 0, 0, equal_nan=True).any()
    ):
        raise Unsupported("it starts from other values")
    return kind, term, sources
