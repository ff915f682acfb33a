"""Ops that only widen a tensor of bytes. Their readers do that themselves, and read the bytes."""

import numpy as np
from mlir import ir

from tilestep.passes.graph.access import Access, Linear
from tilestep.passes.mlir.reader.access import Unsupported, is_structured, producer
from tilestep.passes.mlir.reader.structured import Body, Structured
from tilestep.passes.mlir.reader.views import Tracer
from tilestep.schedules.evaluate import evaluate
from tilestep.schedules.formula import Formula, inputs_of

_OPS = {"input", "const"} | {
    f"arith.{name}" for name in ("extui", "extsi", "sitofp", "uitofp", "subi", "subf", "mulf")
}
_BYTES = np.arange(-128, 128, dtype=np.int8)


def widening_at(access: Access, tracer: Tracer) -> tuple[Formula, list[Access]] | None:
    """How the op that made this value did so. One source is the bytes, and the others scalars."""
    op = None if access.is_constant or access.tables else producer(access.value)
    if op is None or op in tracer.owned or (found := _widening(op, tracer)) is None:
        return None
    structured, formula, sources = found
    pairs = zip(structured.maps[-1], access.dims, strict=True)
    loops: dict[str, Linear] = {own.axis: dim for own, dim in pairs if own.axis}
    return formula, [source.substitute(loops) for source in sources]


def is_widening(op: ir.Operation, tracer: Tracer) -> bool:
    return _widening(op, tracer) is not None


def byte_that_gives(formula: Formula, wanted: str) -> str | None:
    """For a formula of one input."""
    results = evaluate(formula, [_BYTES] * (max(inputs_of(formula)) + 1))
    return next((str(byte) for byte in _BYTES[results == float(wanted)]), None)


def _widening(op: ir.Operation, tracer: Tracer) -> tuple[Structured, Formula, list[Access]] | None:
    kinds = [
        str(value.type.element_type)
        for value in (*op.operands[:1], *op.results)
        if isinstance(value.type, ir.RankedTensorType)
    ]
    if kinds not in (["i8", "i32"], ["i8", "f32"]) or not is_structured(op):
        return None
    try:
        structured = Structured(op)
        body = Body(structured, tracer.constants)
        formula = body.formula
    except Unsupported:
        return None
    read = [body.sources[i] for i in inputs_of(formula)]
    moving = [source for source in read if source.axes or source.tables]
    if len(moving) != 1 or not structured.is_elementwise or any(s.op not in _OPS for s in formula):
        return None
    (source,) = moving
    is_plain = source.dims == structured.access(-1).dims and not source.tables
    is_whole = is_plain and not source.is_constant and source.shape == structured.access(-1).shape
    return (structured, formula, body.sources) if is_whole and source.type == "i8" else None
