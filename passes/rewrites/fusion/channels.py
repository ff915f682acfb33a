"""Tells along which axis an op meets the channels of the layer before it, which lie last."""

from collections.abc import Mapping

from tilestep.passes.graph.access import Access
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.graph.ops import Loops
from tilestep.passes.rewrites.fusion.tracing import Tracer
from tilestep.schedules.sizes import typical

_FEWEST = 16  # fewer channels would leave lanes empty


def channel_axis(access: Access, extents: Mapping[str, int], tracer: Tracer) -> str | None:
    """It looks back through elementwise ops, whose results lie as their largest operands do."""
    access = tracer.trace(access, extents)
    while isinstance(op := tracer.maker(access.value), Loops) and op.is_elementwise and op.used:
        operand = max(map(op.access, op.used), key=lambda each: len(each.axes))
        access = tracer.trace(operand.substitute(op.loops_at(access)), extents)
    if access.is_constant or not isinstance(layer := tracer.node_of(access.value), Convolution):
        return None
    pairs = zip(layer.result.dims, access.dims, strict=True)
    axes = (dim.axis for own, dim in pairs if dim.axis and own.terms.keys() & {*"gk"})
    return next((axis for axis in axes if typical(extents[axis]) >= _FEWEST), None)
