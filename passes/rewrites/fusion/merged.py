"""Sees through the reshape by which exporters turn a group norm into an instance norm."""

from tilestep.passes.graph.access import Linear
from tilestep.passes.graph.ops import Cast, Dataflow, Loops, Reshape
from tilestep.schedules.sizes import exact_quotient


def merged_sizes(reduction: Loops, flow: Dataflow) -> list[int]:
    """The sizes that a reshape has merged into its operand's last axis, if it reduces just that."""
    summed = [a for a, n in reduction.extents.items() if n != 1 and a not in reduction.axes_of(-1)]
    if len(summed) != 1 or len(reduction.operands) != 2:
        return []
    value = origin = reduction.operands[0]
    while isinstance(op := flow.producer(origin), Reshape | Cast):
        origin = op.operands[0]
    if origin == value or reduction.maps[0][-1:] != (Linear.of(summed[0]),):
        return []
    sizes, left = list[int](), reduction.extents[summed[0]]
    for size in reversed(origin.shape):
        quotient = exact_quotient(left, size)
        if quotient is None or quotient == 1:
            break
        sizes, left = [size] * (size != 1) + sizes, quotient
    return [left, *sizes] if sizes else []
