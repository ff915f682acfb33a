"""Shares the loops that no kernel took among the call's threads, and frees LLVM to vectorise them.

A loop's trips are independent if its counter is one fixed index of every access to each buffer
that it writes. That takes different buffers to be different memory, as they are for tensors.
"""

from collections.abc import Iterable
from functools import reduce
from math import prod

from mlir import ir
from mlir.dialects import arith, func

from tilestep.passes.mlir.reader.access import is_structured, operations_in
from tilestep.passes.mlir.reader.bounds import constant_of, every_op
from tilestep.passes.mlir.source import Source

_AMPLE_TRIPS = 64  # an outer loop of so many divides evenly enough
_LEAST_WORK = 1 << 16  # in scalar ops. Below it, waking a thread costs more than it saves
_OF_MATH, _USUAL_TRIPS = 20, 50  # what a function counts as, and an inner loop of unknown length
_STEPS = "arith.", "math.", "scf.", "cf.assert", "memref.load", "memref.store", "memref.dim"

# `c/calls.c` says what `tilestep_share` does.
_DECLARATIONS = """
llvm.func @tilestep_fork(!llvm.ptr, !llvm.ptr, i64)
llvm.func @tilestep_share(!llvm.ptr, !llvm.ptr, !llvm.ptr)
"""
_CALLERS = """
llvm.func @{name}_part({types}, i64, i64) -> i1
llvm.func internal @{name}_member(%frame: !llvm.ptr, %worker: i64, %workers: i64)
    -> (i1 {{llvm.zeroext}}) {{
  %all = llvm.load %frame : !llvm.ptr -> {frame}
  {unpack}
  %large = llvm.call @{name}_part({values}, %worker, %workers) : ({types}, i64, i64) -> i1
  llvm.return %large : i1
}}
llvm.func internal @{name}({arguments}) attributes {{no_inline}} {{
  %one = llvm.mlir.constant(1 : i64) : i64
  %frame = llvm.alloca %one x {frame} : (i64) -> !llvm.ptr
  {pack}
  %member = llvm.mlir.addressof @{name}_member : !llvm.ptr
  %fork = llvm.mlir.addressof @tilestep_fork : !llvm.ptr
  llvm.call @tilestep_share(%member, %frame, %fork) : (!llvm.ptr, !llvm.ptr, !llvm.ptr) -> ()
  llvm.return
}}
"""


def keeps_buffers_apart(source: Source) -> bool:
    """A source's own memrefs may overlap, and then the order of its loops matters."""
    values = (value for op in every_op(source.module) for value in op.operands)
    kinds = ir.MemRefType | ir.UnrankedMemRefType
    return source.is_onnx or not any(isinstance(value.type, kinds) for value in values)


def sink_integers(module: ir.Operation) -> None:
    """Into the bodies of linalg ops. As a thread's arguments, LLVM could not fold them."""
    for op in (op for op in operations_in(module) if is_structured(op)):
        for step in every_op(op)[:-1]:
            for place, value in enumerate(step.operands):
                is_integer = isinstance(value.type, ir.IntegerType | ir.IndexType)
                if is_integer and constant_of(value) is not None:
                    step.operands[place] = value.owner.clone(ir.InsertionPoint(step)).result


class SharedLoops:
    """Of functions that each hold one nest of loops on memrefs."""

    def __init__(self, module: ir.Operation, functions: Iterable[func.FuncOp]) -> None:
        self._module = module
        self._unaliased: list[str] = []
        self._shared: list[str] = []
        for function in functions:
            name, ops = function.name.value, every_op(function.operation)[:-2]  # its return, itself
            results = (value for op in ops for value in op.results)
            if not all(op.name.startswith(_STEPS) for op in ops) or any(
                isinstance(value.type, ir.MemRefType) for value in results
            ):
                continue
            stores = [op for op in ops if op.name == "memref.store"]
            nest = _nest_in(function.entry_block)
            # With bounds that might be cut, LLVM could not drop a loop of one trip.
            long = (loop for loop in nest if constant_of(loop.operands[1]) != 1)
            free = [loop for loop in long if _is_independent(loop, ops)]
            if stores and free and _may_be_large(nest):
                self._shared.append(name)
                name = _divide(function, nest, free)
            # An op may write over its own input, so a load must not move past another store.
            self._unaliased += [name] * (len(stores) == 1)

    def finish(self) -> None:
        """In the LLVM dialect, where a memref is a few plain arguments."""
        table, body = ir.SymbolTable(self._module), self._module.regions[0].blocks[0]
        for function in (table[name] for name in self._unaliased):
            flags = (
                {"llvm.noalias": ir.UnitAttr.get()} if t == "!llvm.ptr" else {}
                for t in _types(function)
            )
            function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, flags)))
        texts = [_callers(name, _types(table[f"{name}_part"])[:-2]) for name in self._shared]
        for name in self._shared:
            table.erase(table[name])
        parsed = ir.Module.parse(_DECLARATIONS * bool(texts) + "".join(texts))
        for op in list(parsed.body.operations):
            if op.attributes["sym_name"].value not in table:
                body.append(op)


def _nest_in(block: ir.Block) -> list[ir.Operation]:
    """The loops that each hold nothing with an effect but the next one."""
    ops = [op.operation for op in block.operations][:-1]
    acting = [op for op in ops if not op.name.startswith(("arith.", "memref.dim"))]
    if len(acting) != 1 or (loop := acting[0]).name != "scf.for" or loop.results:
        return []
    start, stop, step = loop.operands
    is_plain = (constant_of(start), constant_of(step), str(stop.type)) == (0, 1, "index")
    return (
        [loop, *_nest_in(loop.regions[0].blocks[0])]
        if is_plain and not _is_inside_a_loop(stop)
        else []
    )


def _is_inside_a_loop(value: ir.Value) -> bool:
    block = value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block
    return bool(block.owner.operation.name != "func.func")


def _is_independent(loop: ir.Operation, ops: list[ir.Operation]) -> bool:
    counter = loop.regions[0].blocks[0].arguments[0]
    stores = [list(op.operands)[1:] for op in ops if op.name == "memref.store"]
    accesses = stores + [list(op.operands) for op in ops if op.name == "memref.load"]
    return all(
        any(
            all(other[place] == counter for other in accesses if other[0] == store[0])
            for place in range(1, len(store))
        )
        for store in stores
    )


def _trip_work(around: ir.Operation) -> int:
    def work(op: ir.Operation) -> int:
        if op.name not in ("scf.for", "scf.while"):
            return _OF_MATH if op.name.startswith("math.") else 1 + _trip_work(op)
        trips = constant_of(op.operands[1]) if op.name == "scf.for" else None
        return _trip_work(op) * max(1, _USUAL_TRIPS if trips is None else trips)

    return sum(work(op.operation) for r in around.regions for block in r for op in block.operations)


def _may_be_large(nest: list[ir.Operation]) -> bool:
    trips = [constant_of(loop.operands[1]) for loop in nest]
    return None in trips or prod(n or 0 for n in trips) * _trip_work(nest[-1]) >= _LEAST_WORK


def _divide(function: func.FuncOp, nest: list[ir.Operation], free: list[ir.Operation]) -> str:
    """It gets another name, a worker and their count. For no workers it only tells if it is large.

    Of the independent loops it cuts the first that is ample, or else the longest.
    """
    index, name, entry = ir.IndexType.get(), function.name.value, function.entry_block
    less, least_trips = arith.CmpIPredicate.slt, _LEAST_WORK // _trip_work(nest[-1])
    worker, workers = (entry.add_argument(index, function.location) for _ in range(2))
    with ir.InsertionPoint(nest[0]):
        zero, one, ample, least = (
            arith.constant(index, n) for n in (0, 1, _AMPLE_TRIPS, least_trips)
        )
        is_large = arith.cmpi(less, least, reduce(arith.muli, (loop.operands[1] for loop in nest)))
        lengths = [arith.minsi(loop.operands[1], ample) for loop in free]
        longest, divisor = reduce(arith.maxsi, lengths), arith.maxsi(workers, one)
        for loop, length in zip(free, lengths, strict=True):
            is_cut, trips = arith.cmpi(arith.CmpIPredicate.eq, length, longest), loop.operands[1]
            longest = arith.select(is_cut, arith.addi(ample, one), longest)  # so no other one is
            for place, number in enumerate((worker, arith.addi(worker, one))):
                bound = arith.divsi(arith.muli(number, trips), divisor)
                loop.operands[place] = arith.select(is_cut, bound, loop.operands[place])
        nest[0].operands[1] = arith.select(
            arith.cmpi(less, zero, workers), nest[0].operands[1], zero
        )
    end = entry.operations[len(entry.operations) - 1]
    func.ReturnOp([is_large], ip=ir.InsertionPoint(end))
    end.erase()
    func.FuncOp(name, function.type, visibility="private", ip=ir.InsertionPoint(function))
    signature = ir.FunctionType.get([value.type for value in entry.arguments], [is_large.type])
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    function.attributes["sym_name"] = ir.StringAttr.get(f"{name}_part")
    return f"{name}_part"


def _types(function: ir.OpView) -> list[str]:
    return [str(value.type) for value in function.regions[0].blocks[0].arguments]


def _callers(name: str, types: list[str]) -> str:
    """The function as it was called before, and what a thread runs."""
    frame, numbered = f"!llvm.struct<({', '.join(types)})>", list(enumerate(types))
    return _CALLERS.format(
        name=name,
        frame=frame,
        types=", ".join(types),
        values=", ".join(f"%a{i}" for i, _ in numbered),
        arguments=", ".join(f"%a{i}: {kind}" for i, kind in numbered),
        unpack="\n".join(f"%a{i} = llvm.extractvalue %all[{i}] : {frame}" for i, _ in numbered),
        pack="\n".join(
            f"%p{i} = llvm.getelementptr %frame[0, {i}] : (!llvm.ptr) -> !llvm.ptr, {frame}\n"
            f"llvm.store %a{i}, %p{i} : {kind}, !llvm.ptr"
            for i, kind in numbered
        ),
    )
