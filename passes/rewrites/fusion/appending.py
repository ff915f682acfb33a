"""Finds the op by which the ONNX importer appends to a cache."""

from tilestep.passes.graph.access import Access, GraphTensor, Linear, access_to
from tilestep.passes.graph.nodes import Fused
from tilestep.passes.graph.ops import Loops
from tilestep.passes.rewrites.fusion.pointwise import concatenation
from tilestep.passes.rewrites.fusion.tracing import Claim, FusedKernels, Tracer

# The result, the past and the new rows each count their rows along an axis of their own.
SAMPLE, HEAD, ROW, PAST, NEW, CHANNEL = "sample", "head", "row", "past", "new", "channel"


def joined_node(op: Loops, tracer: Tracer) -> Claim | None:
    """For a device without that kernel: a cache that only grows is a concatenation."""
    if op.append != "before zeros":
        return None
    starts, past, new = (value for value in op.captured if value.shape)
    start, rows = tracer.scalar(starts), past.shape[2]
    if start is None or (start.item(), op.result.shape[2]) != (rows, rows + new.shape[2]):
        return None
    return concatenation(op, [past, new], 2, tracer)


def append_node(kernels: FusedKernels, op: Loops, tracer: Tracer) -> Claim | None:
    if op.append is None:
        return None
    starts, past, new = (value for value in op.captured if value.shape)
    extents = dict(zip((SAMPLE, HEAD, ROW, CHANNEL), op.result.shape, strict=True))
    extents |= {PAST: past.shape[2], NEW: new.shape[2]}

    def access(value: GraphTensor, *axes: str) -> Access:
        return access_to(value, [Linear() if extents[x] == 1 else Linear.of(x) for x in axes])

    rows = (access(x, SAMPLE, HEAD, axis, CHANNEL) for x, axis in ((past, PAST), (new, NEW)))
    sources = [tracer.trace(each, extents) for each in (access(starts, SAMPLE), *rows)]
    result = access(op.result, SAMPLE, HEAD, ROW, CHANNEL)
    return Claim([op], Fused(extents, result, kernels.append(op.append == "over"), sources))
