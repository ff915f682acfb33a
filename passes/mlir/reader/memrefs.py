"""Memref operands: their layouts, and whether they may overlap."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from mlir import ir
from mlir.dialects import arith, func, memref, scf

from tilestep.passes.graph.access import Unsupported, row_major
from tilestep.passes.mlir import generics
from tilestep.passes.mlir.kernels import builder as b
from tilestep.passes.mlir.kernels.builder import Condition, Index, Ix
from tilestep.passes.mlir.objects import run_passes
from tilestep.passes.mlir.reader.access import DYNAMIC, element_of, has_plain_layout, producer
from tilestep.passes.mlir.reader.constants import enclosing_module
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.outline import outlined
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import is_at_most

_VIEWS = ("subview", "cast", "reinterpret_cast", "expand_shape", "collapse_shape", "transpose")
_ALLOCATIONS = ("memref.alloc", "memref.alloca")

Place = tuple[ir.Value, Ix, Ix]  # a buffer, and where a view starts and ends in it


def strides_of(value: ir.Value) -> list[int]:
    """Where the type leaves one open, a kernel counts on there being no gap."""
    shape, declared = shape_of(value), _declared(value)[0]
    if has_plain_layout(value.type):
        return list(row_major(shape))
    if DYNAMIC not in declared:
        return declared
    strides, reach = list(declared), 1
    for dim in sorted(range(len(shape)), key=lambda d: (declared[d] == DYNAMIC, declared[d], -d)):
        if declared[dim] == DYNAMIC or not is_at_most(reach, declared[dim]):
            strides[dim] = reach
        reach = strides[dim] * shape[dim]
    return strides


def _declared(value: ir.Value) -> tuple[list[int], int]:
    """The strides and the offset, which may be DYNAMIC."""
    try:
        strides, offset = value.type.get_strides_and_offset()
    except RuntimeError:
        raise Unsupported(f"{value.type} has no strided layout") from None
    is_backward = not has_plain_layout(value.type) and any(DYNAMIC < n <= 0 for n in strides)
    if value.type.memory_space is not None or is_backward:
        raise Unsupported(f"{value.type} has a memory space, or strides that are not positive")
    return strides, offset


def _has_open_strides(value: ir.Value) -> bool:
    return not has_plain_layout(value.type) and DYNAMIC in _declared(value)[0]


def check_memrefs(output: ir.Value, inputs: list[ir.Value]) -> None:
    reach = 0
    for stride, size in sorted(zip(strides_of(output), shape_of(output), strict=True)):
        is_declared = not has_plain_layout(output.type) and not _has_open_strides(output)
        if size != 1 and is_declared and stride <= reach:
            raise Unsupported("elements of its result share memory")
        reach += stride * (size - 1)
    for value in inputs:
        x, y = _static_range(value), _static_range(output)
        if root_of(value) == root_of(output) and x and y and x[0] < y[1] and y[0] < x[1]:
            raise Unsupported("its result overlaps an operand, so the order of its loops matters")


def root_of(value: ir.Value) -> ir.Value:
    while (view := producer(value)) is not None and view.name.removeprefix("memref.") in _VIEWS:
        value = view.operands[0]
    return value


def _static_range(value: ir.Value) -> tuple[int, int] | None:
    strides, offset = _declared(value)
    if DYNAMIC in (offset, *strides, *value.type.shape):
        return None
    return offset, offset + 1 + sum(
        s * (n - 1) for s, n in zip(strides, value.type.shape, strict=True)
    )


def _may_overlap(output: ir.Value, value: ir.Value) -> bool:
    """Arguments may: a caller is free to pass two views of one buffer."""
    roots = [root_of(output), root_of(value)]
    if roots[0] == roots[1]:
        return not (_static_range(output) and _static_range(value))

    def is_local(root: ir.Value) -> bool:
        return (maker := producer(root)) is not None and maker.name in _ALLOCATIONS

    def is_known(root: ir.Value) -> bool:
        origin = producer(root) or root.owner.owner.operation
        return origin.name in (*_ALLOCATIONS, "memref.get_global", "func.func")

    return not (any(map(is_local, roots)) and all(map(is_known, roots)))


class _Descriptor:
    """What a memref is at run time."""

    def __init__(self, value: ir.Value) -> None:
        def known(declared: Sequence[int], actual: Sequence[ir.Value]) -> list[Ix]:
            return [Index(x) if n == DYNAMIC else n for n, x in zip(declared, actual, strict=True)]

        metadata, (strides, offset) = memref.ExtractStridedMetadataOp(value), _declared(value)
        self.buffer, (self.offset,) = metadata.base_buffer, known([offset], [metadata.offset])
        self.sizes = known(value.type.shape, metadata.sizes)
        self.strides = known(strides, metadata.strides)

    def spans(self) -> list[Ix]:
        return [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]


def place_of(value: ir.Value) -> Place:
    own = _Descriptor(value)
    return own.buffer, own.offset, sum(own.spans(), own.offset + 1)


@contextmanager
def with_expected_strides(
    values: Sequence[ir.Value], output: ir.Value
) -> Iterator[dict[ir.Value, Place]]:
    """Where those with open strides lie as `strides_of` says: in place if they do, or in a copy."""
    places, copies = dict[ir.Value, Place](), {}
    with generics.temporaries(output) as new:
        for value in filter(_has_open_strides, dict.fromkeys(values)):
            own, strides = _Descriptor(value), strides_of(value)
            steps = list(zip(own.sizes, own.strides, strides, strict=True))
            suits = reduce(b.both, (n == 1 or b.is_equal(x, y) for n, x, y in steps))
            count = b.most(0, sum((n - 1) * b.run_time(stride) for n, _, stride in steps) + 1)
            room = new([b.choose(suits, 0, count)], value.type.element_type)
            copies[value] = suits, _view(room, value.type.shape, own.sizes, strides)
            for _ in b.when(b.negated(suits)):
                generics.copied(value, copies[value][1])
            pair = own.buffer, memref.ExtractStridedMetadataOp(room).base_buffer
            buffer = pair[not suits] if isinstance(suits, bool) else arith.select(suits, *pair)
            start = b.choose(suits, own.offset, 0)
            places[value] = buffer, start, start + count
        yield places
        if output in copies:
            for _ in b.when(b.negated(copies[output][0])):
                generics.copied(copies[output][1], output)


def _view(buffer: ir.Value, shape: list[int], sizes: list[Ix], strides: Sequence[Ix]) -> ir.Value:
    steps, (_, dynamic) = [DYNAMIC] * len(shape), generics.static_and_dynamic(sizes)
    kind = ir.MemRefType.get(shape, buffer.type.element_type, ir.StridedLayoutAttr.get(0, steps))
    values = list(map(b.value_of, strides))
    return memref.ReinterpretCastOp(kind, buffer, [], dynamic, values, [0], shape, steps).result


@contextmanager
def unless_overlapping(
    op: ir.Operation, read: Sequence[ir.Value], symbols: ir.SymbolTable
) -> Iterator[None]:
    """Memrefs that overlap at run time get the source's own loops, in the source's order."""
    *inputs, output = op.operands
    risky = [x for x in dict.fromkeys(inputs) if x in read and _may_overlap(output, x)]
    if not risky and not _has_open_strides(output):
        yield
        return
    module = ir.Module.create()
    _, arguments = outlined(op, "tilestep_overlapping", module.operation)
    run_passes(module, "convert-linalg-to-loops")
    end = ir.InsertionPoint(enclosing_module(op).regions[0].blocks[0])
    symbols.insert(loops := module.body.operations[0].clone(end))  # which makes its name unique
    first, last = _byte_range(output)
    tests = [b.both(b.is_less(first, y), b.is_less(x, last)) for x, y in map(_byte_range, risky)]
    tests += _overlaps_itself(output) if _has_open_strides(output) else []
    branch = scf.IfOp(reduce(arith.ori, tests), has_else=True)
    with ir.InsertionPoint(branch.then_block):
        func.CallOp(loops, list(map(_own_if_constant, arguments)))
        scf.YieldOp([])
    with ir.InsertionPoint(branch.else_block):
        yield
        scf.YieldOp([])


def _own_if_constant(value: ir.Value) -> ir.Value:
    """A kernel has its constants built in, so the ops that gave them are erased."""
    is_constant = getattr(producer(value), "name", "") in ("arith.constant", "memref.get_global")
    return value.owner.clone(ir.InsertionPoint.current).result if is_constant else value


def _byte_range(value: ir.Value) -> tuple[Ix, Ix]:
    own, size = _Descriptor(value), size_of(element_of(value))
    spans = own.spans()
    back = sum(b.least(0, span) for span in spans) if _has_open_strides(value) else 0
    address = Index(b.op("memref.extract_aligned_pointer_as_index", b.type_of("index"), value))
    start, end = own.offset + back, own.offset + sum(spans) - back + 1
    return address + start * size, address + end * size


def _overlaps_itself(value: ir.Value) -> list[Condition]:
    """It does not if each stride steps over all that the smaller ones reach."""
    own = _Descriptor(value)
    steps = [b.run_time(b.most(stride, 0 - stride)) for stride in own.strides]
    spans = [(size - 1) * step for size, step in zip(own.sizes, steps, strict=True)]
    tests: list[Condition] = []
    for dim, (size, step) in enumerate(zip(own.sizes, steps, strict=True)):
        others = (i for i in range(len(steps)) if i != dim)
        reach = sum(b.choose(b.is_less(step, steps[i]), 0, spans[i]) for i in others)
        tests.append(b.both(b.is_less(1, b.run_time(size)), b.is_less(step, reach + 1)))
    return tests
