"""Writes `gpu.func`s. A kernel takes a buffer as a parameter from when it first touches it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count

from mlir import ir

from tilestep.passes.gpu.program import GRID_WIDTH, KERNEL_NAME
from tilestep.passes.graph.access import GraphTensor
from tilestep.passes.mlir.kernels.builder import (
    Frame,
    Index,
    Ix,
    Value,
    emitting,
    is_less,
    op,
    type_of,
    when,
)
from tilestep.passes.mlir.kernels.pipelines import UPSTREAM
from tilestep.passes.mlir.objects import new_context, run_passes
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.target import Gpu

_WORKGROUP_SPACE = 3  # in the numbering of both NVVM and MLIR's SPIR-V
_KERNELS_A_CONTEXT = 64  # a context never frees a type or an attribute


@dataclass(eq=False)
class Storage:
    """A buffer on the device. It holds `data`, or a graph's `tensor`, or else is a temporary."""

    count: int
    element: str = "f32"
    data: Array | None = None
    tensor: GraphTensor | None = None


@dataclass(frozen=True)
class KernelCall:
    text: str  # of a module with one kernel
    threads: int
    workgroups: int
    shared_bytes: int
    storages: tuple[Storage, ...]  # one for each parameter
    written: frozenset[Storage]


@dataclass
class _Writing:
    block: ir.Block
    parameters: dict[tuple[Storage, int], Value] = field(default_factory=dict)
    written: set[Storage] = field(default_factory=set)
    shared_bytes: int = 0


_writing: ContextVar[_Writing] = ContextVar("kernel")
_serial = count()


class KernelCalls(list[KernelCall]):
    """The kernels that run one after another."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu

    @contextmanager
    def kernel(self, threads: int, workgroups: int) -> Iterator[tuple[Ix, Ix]]:
        """Adds the kernel that is emitted inside. It gets the numbers of workgroup and thread."""
        with _context(next(_serial) // _KERNELS_A_CONTEXT), ir.Location.unknown():
            module = ir.Module.parse(
                f"gpu.module @kernels {{ gpu.func @{KERNEL_NAME}() kernel attributes "
                f"{{known_block_size = array<i32: {threads}, 1, 1>}} {{ gpu.return }} }}"
            )
            function = function_in(module)
            own = _Writing(function.regions[0].blocks[0])
            token = _writing.set(own)
            try:
                with emitting(Frame(own.block, self.gpu.isa, UPSTREAM), own.block.operations[0]):
                    number: Ix = _id("block_id", "x") if workgroups > 1 else 0
                    is_folded = workgroups > GRID_WIDTH
                    if is_folded:
                        number += _id("block_id", "y") * GRID_WIDTH
                    for _ in when(is_less(number, workgroups) if is_folded else True):
                        yield number, _id("thread_id", "x") if threads > 1 else 0
            finally:
                _writing.reset(token)
            storages = _declare(function, own)
            run_passes(module, "cse")
            text = module.operation.get_asm(assume_verified=True)
        written = frozenset(own.written)
        self.append(KernelCall(text, threads, workgroups, own.shared_bytes, storages, written))


def function_in(module: ir.Module) -> ir.Operation:
    """The kernel of a call's module."""
    return module.body.operations[0].regions[0].blocks[0].operations[0].operation


def parameter(storage: Storage, width: int, *, is_written: bool = False) -> Value:
    """The storage as a memref of vectors, since Vulkan cannot load several scalars at once."""
    own = _writing.get()
    if (storage, width) not in own.parameters:
        kind = ir.MemRefType.get([storage.count // width], element_type(storage.element, width))
        own.parameters[storage, width] = own.block.add_argument(kind, ir.Location.unknown())
    own.written.update([storage] * is_written)
    return own.parameters[storage, width]


def shared_memory(vectors: int, width: int) -> Value:
    own, space = _writing.get(), ir.IntegerAttr.get(type_of("i64"), _WORKGROUP_SPACE)
    kind = ir.MemRefType.get([vectors], element_type("f32", width), memory_space=space)
    own.shared_bytes += 4 * vectors * width
    with ir.InsertionPoint.at_block_begin(own.block):
        return op("memref.alloc", kind, operandSegmentSizes=ir.DenseI32ArrayAttr.get([0, 0]))


def element_type(element: str, width: int) -> ir.Type:
    return type_of(element, width * (width > 1))


def barrier() -> None:
    op("gpu.barrier", None)


def unravel(number: Ix, extents: Sequence[int]) -> list[Ix]:
    """The first varies fastest. The last takes all that is left, and so may pass its extent."""
    parts: list[Ix] = []
    for position, extent in enumerate(extents):
        is_last = all(later == 1 for later in extents[position + 1 :])
        parts.append(0 if extent == 1 else number if is_last else number % extent)
        number = number if is_last else number // extent
    return parts


def _id(kind: str, dimension: str) -> Index:
    along = ir.Attribute.parse(f"#gpu<dim {dimension}>")
    return Index(op(f"gpu.{kind}", type_of("index"), dimension=along))


def _declare(function: ir.Operation, own: _Writing) -> tuple[Storage, ...]:
    storages = tuple(storage for storage, _ in own.parameters)
    signature = ir.FunctionType.get([value.type for value in own.parameters.values()], [])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    are_apart = (s not in own.written or storages.count(s) == 1 for s in storages)
    marks = ({"llvm.noalias": ir.UnitAttr.get()} if is_apart else {} for is_apart in are_apart)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))
    return storages


@lru_cache(maxsize=1)
def _context(generation: int) -> ir.Context:
    return new_context()
