"""Writes linalg ops, alike on tensors and on memrefs. A `Frame` must be current."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mlir import ir
from mlir.dialects import linalg, memref, tensor

from tilestep.passes.graph.access import Linear
from tilestep.passes.mlir.kernels.builder import Index, Ix, op, value_of
from tilestep.passes.mlir.reader.access import DYNAMIC, is_structured, producer
from tilestep.passes.mlir.reader.structured import Structured

MANUAL = "bufferization.manual_deallocation"
Maker = Callable[[Sequence[Ix], ir.Type], ir.Value]  # of an array of these sizes and elements


class Indexed(NamedTuple):
    """An operand, and the index into each of its dimensions."""

    value: ir.Value
    dims: Sequence[Linear]


def along(value: ir.Value, axes: Sequence[str]) -> Indexed:
    return Indexed(value, [Linear.of(axis) for axis in axes])


def operands_of(structured: Structured) -> list[Indexed]:
    return list(map(Indexed, structured.operands, structured.maps))


def is_memref(value: ir.Value) -> bool:
    return isinstance(value.type, ir.MemRefType)


def sizes_of(value: ir.Value) -> list[Ix]:
    """A result is asked through its init, so that the question does not keep its op alive."""
    if (maker := producer(value)) is not None and is_structured(maker):
        return sizes_of(maker.operands[value.result_number - len(maker.results)])
    dialect = memref if is_memref(value) else tensor
    return [
        Index(dialect.dim(value, value_of(dim))) if size == DYNAMIC else size
        for dim, size in enumerate(value.type.shape)
    ]


def loop_sizes(structured: Structured) -> dict[str, Ix]:
    """A static one where an operand has it."""
    sizes: dict[str, Ix] = {}
    for value, dims in operands_of(structured):
        for dim, size in zip(dims, sizes_of(value) if dims else (), strict=True):
            if dim.axis and not isinstance(sizes.get(dim.axis), int):
                sizes[dim.axis] = size
    return sizes


def as_static(sizes: Sequence[Ix]) -> list[int]:
    return [size if isinstance(size, int) else DYNAMIC for size in sizes]


def static_and_dynamic(sizes: Sequence[Ix]) -> tuple[list[int], list[ir.Value]]:
    return as_static(sizes), [value_of(size) for size in sizes if not isinstance(size, int)]


def empty(sizes: Sequence[Ix], element: ir.Type) -> ir.Value:
    shape, dynamic = static_and_dynamic(sizes)
    return op("tensor.empty", ir.RankedTensorType.get(shape, element), *dynamic)


@contextmanager
def temporaries(like: ir.Value) -> Iterator[Maker]:
    """Makes tensors or memrefs, as `like` is one. Memrefs are freed when it ends."""
    buffers: list[ir.Value] = []

    def allocate(sizes: Sequence[Ix], element: ir.Type) -> ir.Value:
        shape, dynamic = static_and_dynamic(sizes)
        buffers.append(memref.alloc(ir.MemRefType.get(shape, element), dynamic, [], alignment=64))
        return buffers[-1]

    yield allocate if is_memref(like) else empty
    for buffer in buffers:
        for each in (buffer.owner, memref.DeallocOp(buffer)):
            each.attributes[MANUAL] = ir.UnitAttr.get()


def written(by: ir.Operation) -> ir.Value:
    return by.results[0] if by.results else by.operands[len(by.operands) - 1]


def copied(source: ir.Value, into: ir.Value, order: Sequence[int] = ()) -> ir.Operation:
    """Dimension `i` of `into` is dimension `order[i]` of the source."""
    if list(order) == sorted(order):
        linalg.copy(source, outs=[into])
    else:
        linalg.transpose(source, outs=[into], permutation=list(order))
    return last_emitted()


def filled(value: ir.Value, scalar: ir.Value) -> ir.Value:
    linalg.fill(scalar, outs=[value])
    return written(last_emitted())


def last_emitted() -> ir.Operation:
    point = ir.InsertionPoint.current
    ops = [each.operation for each in point.block.operations]
    return ops[-1 if point.ref_operation is None else ops.index(point.ref_operation.operation) - 1]


def generic(
    axes: Sequence[str], operands: Sequence[Indexed], body: Callable[..., ir.Value]
) -> ir.Operation:
    """The last operand is the result. `body` takes an element of each, and gives its new one."""

    def expression(dim: Linear) -> ir.AffineExpr:
        terms = (ir.AffineDimExpr.get(axes.index(axis)) * n for axis, n in dim.terms.items())
        return sum(terms, ir.AffineConstantExpr.get(0)) + dim.offset

    *inputs, output = values = [each.value for each in operands]
    kept = {axis for dim in operands[-1].dims for axis in dim.terms}
    maps = (ir.AffineMap.get(len(axes), 0, list(map(expression, x.dims))) for x in operands)
    kinds = (f"#linalg.iterator_type<{'parallel' if a in kept else 'reduction'}>" for a in axes)
    made = linalg.GenericOp(
        [] if is_memref(output) else [output.type],
        inputs,
        [output],
        ir.ArrayAttr.get(list(map(ir.AffineMapAttr.get, maps))),
        ir.ArrayAttr.get(list(map(ir.Attribute.parse, kinds))),
    )
    block = made.regions[0].blocks.append(
        *(getattr(v.type, "element_type", v.type) for v in values)
    )
    with ir.InsertionPoint(block):
        linalg.YieldOp([body(*block.arguments)])
    return made.operation


def places(axes: Sequence[str]) -> dict[str, Ix]:
    """In the body of a generic: where each of its loops stands."""
    return {axis: Index(linalg.IndexOp(i).result) for i, axis in enumerate(axes)}


def element_at(array: ir.Value, indices: Sequence[Ix]) -> ir.Value:
    name = "memref.load" if is_memref(array) else "tensor.extract"
    return op(name, array.type.element_type, array, *map(value_of, indices))


def depends_on(value: ir.Value, argument: ir.Value) -> bool:
    """Inside the argument's block."""
    reached = {argument}
    for step in argument.owner.operations:
        reached.update(() if reached.isdisjoint(step.operands) else step.results)
    return value in reached


def replayed(block: ir.Block, given: Mapping[ir.Value, ir.Value], wanted: ir.Value) -> ir.Value:
    """Emit what the block computes `wanted` by, with these values in the place of its own."""
    copies = dict(given)

    def copy_of(value: ir.Value) -> ir.Value:
        if value not in copies and (step := producer(value)) is not None and step.block == block:
            operands = list(map(copy_of, step.operands))
            copy = step.clone(ir.InsertionPoint.current).operation
            for position, operand in enumerate(operands):
                copy.operands[position] = operand
            copies.update(zip(step.results, copy.results, strict=True))
        return copies.get(value, value)

    return copy_of(wanted)


def rebuilt(old: Structured, axes: Sequence[str], operands: Sequence[Indexed]) -> ir.Operation:
    """A generic with the body of `old`, on other operands."""
    made = generic(axes, operands, lambda *elements: elements[-1])
    block = made.regions[0].blocks[0]
    block.operations[0].erase()
    clone_into(ir.InsertionPoint(block), old.block, list(block.arguments))
    return made


def clone_into(point: ir.InsertionPoint, block: ir.Block, arguments: Sequence[ir.Value]) -> None:
    """All its ops, with the last one that ends it."""
    copies = dict(zip(block.arguments, arguments, strict=True))

    def rewire(user: ir.Operation) -> ir.WalkResult:
        for position, operand in enumerate(user.operands):
            user.operands[position] = copies.get(operand, operand)
        return ir.WalkResult.ADVANCE

    for each in block.operations:
        copy = each.operation.clone(point).operation
        copy.walk(rewire)
        copies.update(zip(each.results, copy.results, strict=True))
