"""Finds the op by which the ONNX importer appends to a cache."""

from mlir import ir

from tilestep.passes.graph.access import Access, Linear
from tilestep.passes.graph.nodes import Fused
from tilestep.passes.mlir.kernels.append import CHANNEL, HEAD, NEW, PAST, ROW, SAMPLE, Append
from tilestep.passes.mlir.reader.access import element_of, operations_in
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.fusion import Claim
from tilestep.passes.mlir.reader.views import Tracer

APPEND = "tilestep.append"  # the body of such an op reads the starts, the past and the new rows


def append_node(op: ir.Operation, tracer: Tracer) -> Claim | None:
    if APPEND not in op.attributes:
        return None
    starts, past, new = (x.operands[0] for x in operations_in(op) if x.name == "tensor.extract")
    extents = dict(zip((SAMPLE, HEAD, ROW, CHANNEL), shape_of(op.result), strict=True))
    extents |= {PAST: shape_of(past)[2], NEW: shape_of(new)[2]}

    def access(value: ir.Value, *axes: str) -> Access:
        dims = (Linear() if extents[axis] == 1 else Linear.of(axis) for axis in axes)
        return Access(value, element_of(value), tuple(dims))

    rows = (access(x, SAMPLE, HEAD, axis, CHANNEL) for x, axis in ((past, PAST), (new, NEW)))
    sources = [tracer.trace(each, extents) for each in (access(starts, SAMPLE), *rows)]
    result = access(op.result, SAMPLE, HEAD, ROW, CHANNEL)
    return Claim([op], Fused(extents, result, Append(), sources))
