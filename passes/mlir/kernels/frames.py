"""Hands a routine and its arguments to the threads of our pool, through `library/c/shares.c`.

The arguments lie in a frame of 64-bit words, so that one function there serves every routine. A
fork is first an ordinary call, since a frame would hide from MLIR how long a buffer is in use.
"""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import func, llvm

from tilestep.passes.mlir.kernels.builder import Value, Values, integer, op, type_of
from tilestep.passes.mlir.reader.access import operations_in

_COUNTS = "tilestep.counts"  # how many of a declared routine's parameters stay out of its frame
_RUNNERS = {1: "tilestep_in_parallel", 2: "tilestep_in_pieces"}  # by those
_POINTER = "!llvm.ptr"
_DESCRIPTOR = "!llvm.struct<(ptr, ptr, i64, array<1 x i64>, array<1 x i64>)>"
_CAST = "builtin.unrealized_conversion_cast"


def mark_forked(declaration: func.FuncOp, counts: int) -> None:
    declaration.attributes[_COUNTS] = integer(counts)


def framed(types: Sequence[ir.Type], counts: int) -> ir.FunctionType:
    return ir.FunctionType.get([*types[:counts], type_of(_POINTER)], [])


def lower_forks(module: ir.Operation) -> None:
    """`share(*counts, *arguments)` becomes `runner(share, frame, *counts)`."""
    body = module.regions[0].blocks[0]
    functions = [each for each in body.operations if isinstance(each, func.FuncOp)]
    shares = {each.name.value: each for each in functions if _COUNTS in each.attributes}
    if not shares:
        return
    for share in shares.values():
        kind = framed(share.type.inputs, share.attributes[_COUNTS].value)
        share.attributes["function_type"] = ir.TypeAttr.get(kind)
        del share.attributes[_COUNTS]
    with ir.InsertionPoint(body):
        for counts, name in _RUNNERS.items():
            types = [type_of(_POINTER)] * 2 + [type_of("index")] * counts
            func.FuncOp(name, (types, []), visibility="private")
    for function in functions:
        calls = (each for each in operations_in(function) if each.name == "func.call")
        if forks := [(x, share) for x in calls if (share := shares.get(_callee(x))) is not None]:
            with ir.InsertionPoint.at_block_begin(function.entry_block):
                most = integer(max(len(call.operands) for call, _ in forks))
                size = op("arith.constant", type_of("i64"), value=most)
                frame = llvm.alloca(type_of(_POINTER), size, type_of("i64"), alignment=64)
            for call, share in forks:
                with ir.InsertionPoint(call), call.location:
                    _fork(share, list(call.operands), frame)
                call.erase()


def _callee(call: ir.Operation) -> str:
    return str(call.attributes["callee"].value)


def _fork(share: func.FuncOp, operands: Values, frame: Value) -> None:
    counts, symbol = len(share.type.inputs) - 1, ir.FlatSymbolRefAttr.get
    for place, value in enumerate(operands[counts:]):
        if isinstance(value.type, ir.MemRefType):
            value = op("memref.extract_aligned_pointer_as_index", type_of("index"), value)
        llvm.store(op("arith.index_cast", type_of("i64"), value), _word(frame, place))
    function = op("func.constant", share.type, value=symbol(share.name.value))
    address = op(_CAST, type_of(_POINTER), function)
    op("func.call", None, address, frame, *operands[:counts], callee=symbol(_RUNNERS[counts]))


def unframed(frame: Value, types: Sequence[ir.Type]) -> Values:
    """The indices and buffers that its fork was given."""
    values = []
    for place, kind in enumerate(types):
        if isinstance(kind, ir.MemRefType):
            start = llvm.load(type_of(_POINTER), _word(frame, place))
            # Of a buffer with a static shape, only the aligned pointer is read.
            descriptor = llvm.insertvalue(llvm.mlir_poison(type_of(_DESCRIPTOR)), start, [1])
            values.append(op(_CAST, kind, descriptor))
        else:
            word = llvm.load(type_of("i64"), _word(frame, place))
            values.append(op("arith.index_cast", kind, word))
    return values


def _word(frame: Value, place: int) -> Value:
    return llvm.getelementptr(type_of(_POINTER), frame, [], [place], type_of("i64"), None)
