"""How the ONNX importer marks a tensor that is known only at load, and an append to a cache."""

from typing import Literal

from mlir import ir

from tilestep.passes.mlir.reader.access import producer

PLACEHOLDER, LATE = "builtin.unrealized_conversion_cast", "tilestep.late"
APPEND = "tilestep.append"  # the body of such an op reads the starts, the past and the new rows


def placeholder_text(number: int, kind: str) -> str:
    return f"{PLACEHOLDER} to {kind} {{{LATE} = {number}}}"


def number_of(value: ir.Value) -> int | None:
    """Its position among the source's late values, if it is one."""
    op = producer(value)
    return int(op.attributes[LATE].value) if op is not None and LATE in op.attributes else None


def is_late(value: ir.Value) -> bool:
    return number_of(value) is not None


def append_of(op: ir.Operation) -> Literal["before zeros", "over"] | None:
    if APPEND not in op.attributes:
        return None
    return "before zeros" if isinstance(op.attributes[APPEND], ir.UnitAttr) else "over"
