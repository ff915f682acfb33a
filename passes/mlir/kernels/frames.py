"""Hands a routine and its arguments to the threads of our pool, through `library/c/shares.c`.

The arguments lie in a frame of 64-bit words, so that one function there serves every routine.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import func, llvm

from tilestep.passes.mlir.kernels.builder import (
    Value,
    Values,
    constant,
    current_frame,
    once_a_call,
    op,
    type_of,
)

POINTER = "!llvm.ptr"
_DESCRIPTOR = "!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>"
_CAST = "builtin.unrealized_conversion_cast"


def fork(runner: str, share: str, kind: ir.FunctionType, counts: Values, framed: Values) -> None:
    """Emit `runner(share, frame, *counts)`."""
    size, pointer = constant(max(1, len(framed)), "i64"), type_of(POINTER)
    with once_a_call():
        frame = llvm.alloca(pointer, size, type_of("i64"), alignment=64)
    for place, value in enumerate(framed):
        if isinstance(value.type, ir.MemRefType):
            value = op("memref.extract_aligned_pointer_as_index", type_of("index"), value)
        llvm.store(op("arith.index_cast", type_of("i64"), value), _word(frame, place))
    function = op("func.constant", kind, value=ir.FlatSymbolRefAttr.get(share))
    operands = op(_CAST, pointer, function), frame, *counts
    module = current_frame().block.owner.parent
    if runner not in ir.SymbolTable(module):
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            func.FuncOp(runner, ([each.type for each in operands], []), visibility="private")
    op("func.call", None, *operands, callee=ir.FlatSymbolRefAttr.get(runner))


def unframed(frame: Value, types: Sequence[ir.Type]) -> Values:
    """The indices and buffers that `fork` was given."""
    values = []
    for place, kind in enumerate(types):
        if isinstance(kind, ir.MemRefType):
            start = llvm.load(type_of(POINTER), _word(frame, place))
            # Of a buffer with a static shape, only the aligned pointer is read.
            descriptor = llvm.insertvalue(llvm.mlir_poison(type_of(_DESCRIPTOR)), start, [1])
            values.append(op(_CAST, kind, descriptor))
        else:
            word = llvm.load(type_of("i64"), _word(frame, place))
            values.append(op("arith.index_cast", kind, word))
    return values


def _word(frame: Value, place: int) -> Value:
    return llvm.getelementptr(type_of(POINTER), frame, [], [place], type_of("i64"), None)
