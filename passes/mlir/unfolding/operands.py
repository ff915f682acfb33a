"""Steps that give an op other operands. Each has `compute` finish it, and returns the output."""

from collections.abc import Callable, Collection, Sequence

from mlir import ir

from tilestep.passes.mlir import generics
from tilestep.passes.mlir.forms import grouping
from tilestep.passes.mlir.generics import Indexed, Maker
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.passes.mlir.unfolding.nest import LabelledOp

Compute = Callable[[LabelledOp], ir.Value]


def packed(
    nest: LabelledOp, names: Collection[str], vector: str, new: Maker, compute: Compute
) -> ir.Value:
    """On copies of these operands. Once the vectors have an axis, that lies innermost."""
    source, positions = Structured(nest.op), nest.positions
    operands, orders = generics.operands_of(source), {}
    for name in names:
        value, dims = operands[positions[name]]
        inner = str(nest.loops.get("c" if (name, vector) == ("image", "k") else vector))
        order = orders[name] = [
            i for _, i in sorted((inner in d.terms, i) for i, d in enumerate(dims))
        ]
        sizes = generics.sizes_of(value)
        room = new([sizes[i] for i in order], value.type.element_type)
        copy = generics.written(generics.copied(value, room, order))
        operands[positions[name]] = Indexed(copy, [dims[i] for i in order])
    if all(order == sorted(order) for order in orders.values()):
        op = nest.op.clone(ir.InsertionPoint.current).operation
        for position, operand in enumerate(operands):
            op.operands[position] = operand.value
        for result in op.results:
            result.set_type(operands[-1].value.type)
    else:
        op = generics.rebuilt(source, source.axes, operands)
    result = compute(LabelledOp(op, nest.loops))
    if "output" not in names:
        return result
    back = list(map(orders["output"].index, range(len(orders["output"]))))
    return generics.written(generics.copied(result, source.operands[-1], back))


def flattened(nest: LabelledOp, pixels: Sequence[str], new: Maker, compute: Compute) -> ir.Value:
    """With these loops as one, over a copy of the image that holds each pixel's window."""
    source, at = Structured(nest.op), nest.positions["image"]
    operands, sizes = generics.operands_of(source), generics.loop_sizes(source)
    if any(dim.terms and not dim.axis for dim in operands[at].dims):
        axes = [*pixels, *sorted(source.axes_of(at) - set(pixels))]
        room = new([sizes[axis] for axis in axes], operands[at].value.type.element_type)
        copy = generics.generic(axes, [operands[at], generics.along(room, axes)], lambda x, _: x)
        operands[at] = generics.along(generics.written(copy), axes)
    for position in (at, -1):
        value, dims = operands[position]
        held = grouping.joined(
            grouping.Grouped.of(value), grouping.groups_of(dims, [pixels]) or [], new
        )
        operands[position] = held.indexed(dims)
    kept = [axis for axis in source.axes if axis not in pixels[:-1]]
    loops = {a: kept.index(str(loop)) for a, loop in nest.loops.items() if str(loop) in kept}
    result = compute(LabelledOp(generics.rebuilt(source, kept, operands), loops))
    output = grouping.stored(held._replace(value=result), source.operands[-1])
    nest.op.erase()
    return output
