"""Ops that only widen a tensor of bytes. Their readers do that themselves, and read the bytes."""

import numpy as np

from tilestep.passes.graph.access import Access
from tilestep.passes.graph.ops import Loops, Op, Term, known
from tilestep.passes.rewrites.fusion.tracing import Tracer
from tilestep.schedules.evaluate import evaluate
from tilestep.schedules.formula import Formula, inputs_of

_OPS = {"input", "const"} | {
    f"arith.{name}" for name in ("extui", "extsi", "sitofp", "uitofp", "subi", "subf", "mulf")
}
_BYTES = np.arange(-128, 128, dtype=np.int8)


def widening_at(access: Access, tracer: Tracer) -> Term | None:
    """How the op that made this value did so. One source is the bytes, and the others scalars."""
    op = None if access.tables else tracer.maker(access.value)
    if not (isinstance(op, Loops) and is_widening(op)):
        return None
    (formula, sources), loops = known(op.mapping), op.loops_at(access)
    return Term(formula, [source.substitute(loops) for source in sources])


def is_widening(op: Op) -> bool:
    if not isinstance(op, Loops) or isinstance(op.mapping, str):
        return False
    if op.operands[0].element != "i8" or op.result.element not in ("i32", "f32"):
        return False
    formula, sources = op.mapping
    moving = [sources[i] for i in inputs_of(formula) if sources[i].axes or sources[i].tables]
    if len(moving) != 1 or any(step.op not in _OPS for step in formula):
        return False
    (source,), result = moving, op.access(-1)
    is_plain = source.dims == result.dims and not (source.tables or source.is_constant)
    return is_plain and source.shape == result.shape and source.type == "i8"


def byte_that_gives(formula: Formula, wanted: str) -> str | None:
    """For a formula of one input."""
    results = evaluate(formula, [_BYTES] * (max(inputs_of(formula)) + 1))
    return next((str(byte) for byte in _BYTES[results == float(wanted)]), None)
