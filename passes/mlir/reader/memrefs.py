"""Memref operands: their layouts, and whether they may overlap."""

from mlir import ir
from mlir.dialects import func, memref

from tilestep.passes.graph.access import row_major
from tilestep.passes.mlir.kernels.builder import Condition, Index, Ix, both, is_less, op, type_of
from tilestep.passes.mlir.objects import run_passes
from tilestep.passes.mlir.reader.access import (
    DYNAMIC,
    Unsupported,
    element_of,
    has_plain_layout,
    producer,
)
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.outline import outlined
from tilestep.schedules.elements import size_of

_VIEWS = ("subview", "cast", "reinterpret_cast", "expand_shape", "collapse_shape", "transpose")
_ALLOCATIONS = ("memref.alloc", "memref.alloca")


def strides_of(value: ir.Value) -> tuple[list[int], int]:
    """The strides and the offset, which may be DYNAMIC."""
    if has_plain_layout(value.type) and value.type.memory_space is None:
        return list(row_major(shape_of(value))), 0
    try:
        strides, offset = value.type.get_strides_and_offset()
    except RuntimeError:
        raise Unsupported(f"{value.type} has no strided layout") from None
    if value.type.memory_space is not None or any(stride <= 0 for stride in strides):
        raise Unsupported(
            f"{value.type} has a memory space, or strides that are not static and positive"
        )
    return strides, offset


def check_memrefs(output: ir.Value, inputs: list[ir.Value]) -> None:
    strides, _ = strides_of(output)
    reach = 0
    for stride, size in sorted(zip(strides, shape_of(output), strict=True)):
        if size != 1 and not has_plain_layout(output.type) and stride <= reach:
            raise Unsupported("elements of its result share memory")
        reach += stride * (size - 1)
    for value in inputs:
        a, b = _static_range(value), _static_range(output)
        if _root(value) == _root(output) and a and b and a[0] < b[1] and b[0] < a[1]:
            raise Unsupported("its result overlaps an operand, so the order of its loops matters")


def _root(value: ir.Value) -> ir.Value:
    while (view := producer(value)) is not None and view.name.removeprefix("memref.") in _VIEWS:
        value = view.operands[0]
    return value


def _static_range(value: ir.Value) -> tuple[int, int] | None:
    strides, offset = strides_of(value)
    if DYNAMIC in (offset, *value.type.shape):
        return None
    return offset, offset + 1 + sum(
        s * (n - 1) for s, n in zip(strides, value.type.shape, strict=True)
    )


def may_overlap(output: ir.Value, value: ir.Value) -> bool:
    """Arguments may: a caller is free to pass two views of one buffer."""
    roots = [_root(output), _root(value)]
    if roots[0] == roots[1]:
        return not (_static_range(output) and _static_range(value))

    def is_local(root: ir.Value) -> bool:
        return (maker := producer(root)) is not None and maker.name in _ALLOCATIONS

    def is_known(root: ir.Value) -> bool:
        origin = producer(root) or root.owner.owner.operation
        return origin.name in (*_ALLOCATIONS, "memref.get_global", "func.func")

    return not (any(map(is_local, roots)) and all(map(is_known, roots)))


def base_and_offset(value: ir.Value) -> tuple[ir.Value, Ix, Ix]:
    """The underlying buffer, and where the view starts and ends in it."""
    metadata = memref.ExtractStridedMetadataOp(value)
    strides, offset = strides_of(value)
    start: Ix = Index(metadata.offset) if offset == DYNAMIC else offset
    end = start + 1
    for stride, size, dynamic in zip(strides, value.type.shape, metadata.sizes, strict=True):
        end = end + ((Index(dynamic) if size == DYNAMIC else size) - 1) * stride
    return metadata.base_buffer, start, end


def overlaps(output: ir.Value, inputs: list[ir.Value]) -> Condition:
    """Emit the test whether the output shares memory with one of the inputs."""

    def byte_range(value: ir.Value) -> tuple[Ix, Ix]:
        _, start, end = base_and_offset(value)
        address = Index(op("memref.extract_aligned_pointer_as_index", type_of("index"), value))
        size = size_of(element_of(value))
        return address + start * size, address + end * size

    first, last = byte_range(output)
    tests = [
        both(is_less(first, end), is_less(start, last)) for start, end in map(byte_range, inputs)
    ]
    return tests[0] if len(tests) == 1 else op("arith.ori", type_of("i1"), *tests)


def as_loops(source_op: ir.Operation, parent: ir.Operation) -> tuple[func.FuncOp, list[ir.Value]]:
    """Add to the module `parent` a function that runs the op as upstream lowers it."""
    module = ir.Module.create()
    _, arguments = outlined(source_op, "tilestep_overlapping", module.operation)
    run_passes(module, "convert-linalg-to-loops")
    end = ir.InsertionPoint(parent.regions[0].blocks[0])
    return module.body.operations[0].clone(end), arguments
