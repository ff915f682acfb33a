"""Finds the reductions that are no layer and no part of a norm."""

from dataclasses import replace

from tilestep.passes.graph.nodes import Fused, drop_unused
from tilestep.passes.graph.ops import Loops
from tilestep.passes.graph.reductions import MAX, NEUTRALS
from tilestep.passes.rewrites.fusion.consumers import Arithmetic
from tilestep.passes.rewrites.fusion.rows import reduction_of
from tilestep.passes.rewrites.fusion.tracing import Claim, FusedKernels, Tracer
from tilestep.schedules.formula import inputs_of
from tilestep.schedules.sizes import typical

_SHORTEST_ROW = 32
_REACH = ["input", "input", "arith.mulf", "const", "arith.maximumf"]


def early_total_node(kernels: FusedKernels, op: Loops, tracer: Tracer) -> Claim | None:
    """One that a pooling would do badly, since its vectors lie across what it reduces."""
    if op.is_product or not op.reduces:
        return None
    if found := _reach_node(kernels, op, tracer):
        return found
    is_wanted = not op.access(-1).axes or _reduces_contiguous_rows(op, tracer)
    return totals_node(kernels, op, tracer) if is_wanted else None


def global_pool_node(kernels: FusedKernels, op: Loops, tracer: Tracer) -> Claim | None:
    is_global = op.reduces and all(len(x.terms) <= 1 for i in op.factors for x in op.access(i).dims)
    is_wanted = is_global and _reduces_contiguous_rows(op, tracer)
    return totals_node(kernels, op, tracer) if is_wanted else None


def _reduces_contiguous_rows(op: Loops, tracer: Tracer) -> bool:
    if len(op.factors) != 1 or op.origin.decided:
        return False
    read = tracer.trace(op.access(op.factors[0]), op.extents)
    inner = next((dim.axis for dim in reversed(read.dims) if dim.terms), None)
    if inner is None or inner in op.axes_of(-1) or typical(op.extents[inner]) < _SHORTEST_ROW:
        return False
    # What comes of a layer may have its channels last, wherever its shape has them.
    pending, seen = [read.value], set()
    while pending:
        if (maker := tracer.flow.producer(pending.pop())) is None or maker in seen:
            continue
        if isinstance(maker, Loops) and any(len(x.terms) > 1 for dims in maker.maps for x in dims):
            return False
        seen.add(maker)
        pending += [*maker.operands, *maker.captured]
    return True


def _reach_node(kernels: FusedKernels, op: Loops, tracer: Tracer) -> Claim | None:
    """The greatest of `max(x × sign, 0)` for both signs, by which a tensor is quantised."""
    extents = {axis: n for axis, n in op.extents.items() if n != 1}
    result = replace(op.access(-1), value=op.result)
    if [extents[axis] for axis in result.axes] != [2] or len(op.factors) != 1:
        return None
    (side,), (kind, term, read) = result.axes, reduction_of(op, tracer)
    if kind != MAX or [step.op for step in term] != _REACH or term[3].number != 0:
        return None
    x, signs = (read[int(step.literal)] for step in term[:2])
    if not signs.is_constant or signs.axes != {side} or side in x.axes or x.tables:
        return None
    if (term[2].args, term[4].args) != ((0, 1), (2, 3)) or list(signs.value.flat) != [1, -1]:
        return None
    return Claim([op], Fused(extents, result, kernels.reach(side), [tracer.trace(x, extents)]))


def totals_node(kernels: FusedKernels, op: Loops, tracer: Tracer) -> Claim | None:
    if op.is_elementwise:
        return None
    extents = {axis: n for axis, n in op.extents.items() if n != 1}
    result = replace(op.access(-1), value=op.result)
    reduced = tuple(axis for axis in extents if axis not in result.axes)
    is_plain = all(dim.axis or not dim.terms for dim in result.dims)
    is_plain = is_plain and result.type in ("f32", "f64")
    if not (is_plain and reduced) or min(map(typical, extents.values())) < 1:
        return None
    kind, term, read = reduction_of(op, tracer, result.type)
    used = inputs_of(term)
    if kind not in NEUTRALS:  # a maximum that skips NaNs
        return None
    if any(read[i].tables or (read[i].is_constant and read[i].is_open(extents)) for i in used):
        return None
    arithmetic = Arithmetic(tracer, extents, first=0)
    term = arithmetic.steps.finish(arithmetic.inline(term, read))
    (term,), sources = drop_unused([term], arithmetic.sources, 0)
    if not any(source.axes == set(extents) for source in sources):
        return None
    return Claim([op], Fused(extents, result, kernels.totals(kind, term, reduced), sources))
