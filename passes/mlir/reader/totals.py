"""Finds the reductions that are no layer and no part of a norm."""

from dataclasses import replace

from mlir import ir

from tilestep.passes.graph.nodes import Fused, drop_unused
from tilestep.passes.mlir.kernels.row_formula import NEUTRALS
from tilestep.passes.mlir.kernels.totals import Totals
from tilestep.passes.mlir.reader.access import is_structured
from tilestep.passes.mlir.reader.fusion import Arithmetic, Claim
from tilestep.passes.mlir.reader.recognise import is_product
from tilestep.passes.mlir.reader.rows import reduction_of
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.passes.mlir.reader.views import Tracer
from tilestep.schedules.formula import inputs_of
from tilestep.schedules.sizes import typical


def whole_total(tracer: Tracer, op: ir.Operation) -> Claim | None:
    """One of a whole tensor. As a pooling it would have one channel, and so no vectors."""
    structured = Structured(op)
    return None if structured.access(-1).axes or is_product(structured) else totals(tracer, op)


def totals(tracer: Tracer, op: ir.Operation) -> Claim | None:
    if not is_structured(op) or (structured := Structured(op)).is_elementwise:
        return None
    extents = {axis: n for axis, n in structured.extents.items() if n != 1}
    result = replace(structured.access(-1), value=op.result)
    reduced = tuple(axis for axis in extents if axis not in result.axes)
    is_plain = all(dim.axis or not dim.terms for dim in result.dims) and result.type == "f32"
    if not (is_plain and reduced) or min(map(typical, extents.values())) < 1:
        return None
    kind, term, read = reduction_of(structured, tracer)
    used = inputs_of(term)
    if kind not in NEUTRALS:  # a maximum that skips NaNs
        return None
    if any(read[i].tables or (read[i].is_constant and read[i].is_open(extents)) for i in used):
        return None
    arithmetic = Arithmetic(tracer, extents, first=0)
    inputs = [arithmetic.read(each) if i in used else -1 for i, each in enumerate(read)]
    term = arithmetic.steps.finish(arithmetic.steps.inline(term, inputs))
    (term,), sources = drop_unused([term], arithmetic.sources, 0)
    if not any(source.axes == set(extents) for source in sources):
        return None
    return Claim([op], Fused(extents, result, Totals(kind, term, reduced), sources))
