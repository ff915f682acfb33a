"""Finds the reductions that are no layer and no part of a norm."""

from dataclasses import replace

from tilestep.passes.graph.nodes import Fused, drop_unused
from tilestep.passes.graph.ops import Loops
from tilestep.passes.graph.reductions import NEUTRALS
from tilestep.passes.rewrites.fusion.consumers import Arithmetic
from tilestep.passes.rewrites.fusion.rows import reduction_of
from tilestep.passes.rewrites.fusion.tracing import Claim, FusedKernels, Tracer
from tilestep.schedules.formula import inputs_of
from tilestep.schedules.sizes import typical


def whole_total_node(kernels: FusedKernels, op: Loops, tracer: Tracer) -> Claim | None:
    """One of a whole tensor. As a pooling it would have one channel, and so no vectors."""
    return None if op.access(-1).axes or op.is_product else totals_node(kernels, op, tracer)


def totals_node(kernels: FusedKernels, op: Loops, tracer: Tracer) -> Claim | None:
    if op.is_elementwise:
        return None
    extents = {axis: n for axis, n in op.extents.items() if n != 1}
    result = replace(op.access(-1), value=op.result)
    reduced = tuple(axis for axis in extents if axis not in result.axes)
    is_plain = all(dim.axis or not dim.terms for dim in result.dims) and result.type == "f32"
    if not (is_plain and reduced) or min(map(typical, extents.values())) < 1:
        return None
    kind, term, read = reduction_of(op, tracer)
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
