"""Copies a linalg op on memrefs into a function of its own."""

from typing import Any

from mlir import ir
from mlir.dialects import func

from tilestep.passes.mlir.graph.structured import is_structured, operations_in
from tilestep.passes.mlir.kernels.routine import keep_out_of_line


def outlined(op: Any, name: str, module: Any) -> tuple[Any, list[Any]]:
    """A private function at the end of `module`, and the values to call it with."""
    inner = list(operations_in(op))
    defined = {*op.regions[0].blocks[0].arguments, *(r for each in inner for r in each.results)}
    captured = (value for each in inner for value in each.operands if value not in defined)
    arguments = list(dict.fromkeys([*op.operands, *captured]))
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        function = func.FuncOp(
            name, ([value.type for value in arguments], []), visibility="private"
        )
    with ir.InsertionPoint(function.add_entry_block()):
        copy = op.clone().operation
        func.ReturnOp([])
    for user in (copy, *operations_in(copy)):
        for value, argument in zip(arguments, function.arguments, strict=True):
            user.replace_uses_of_with(value, argument)
    return function, arguments


def outline_all(module: Any) -> None:
    """LLVM's time grows faster than a function does, and a network repeats few distinct ops."""
    table = ir.SymbolTable(module)
    known: dict[str, Any] = {}
    for op in list(filter(is_structured, operations_in(module))):
        if op.results or any(len(inner.regions) for inner in operations_in(op)):
            continue
        function, arguments = outlined(op, "tilestep_op", module)
        text = function.get_asm(use_local_scope=True, assume_verified=True)
        if text in known:
            function.erase()
        else:
            known[text] = function
            keep_out_of_line(function)
            table.insert(function)
        with ir.InsertionPoint(op):
            func.CallOp(known[text], arguments)
        op.erase()
