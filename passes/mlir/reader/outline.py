"""Copies a linalg op or a loop on memrefs into a function of its own."""

from collections.abc import Iterator

from mlir import ir
from mlir.dialects import func

from tilestep.passes.mlir.kernels.routine import keep_out_of_line
from tilestep.passes.mlir.reader.access import is_structured, operations_in, producer


def outlined(
    op: ir.Operation, name: str, module: ir.Operation
) -> tuple[func.FuncOp, list[ir.Value]]:
    """A private function at the end of `module`, and the values to call it with."""
    inner = list(operations_in(op))
    blocks = (block for each in (op, *inner) for region in each.regions for block in region)
    defined = {value for block in blocks for value in block.arguments}
    defined.update(result for each in inner for result in each.results)
    captured = (value for each in inner for value in each.operands if value not in defined)
    used = list(dict.fromkeys([*op.operands, *captured]))
    # LLVM needs constants to vectorise a loop or prove an assertion. Without, more ops share code.
    sees = op.name == "scf.for" or any(each.name == "cf.assert" for each in inner)
    constants = [v for v in used if sees and getattr(producer(v), "name", "") == "arith.constant"]
    arguments = [value for value in used if value not in constants]
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        function = func.FuncOp(
            name, ([value.type for value in arguments], []), visibility="private"
        )
    with ir.InsertionPoint(function.add_entry_block()):
        own = [*function.arguments, *(value.owner.clone().result for value in constants)]
        copy = op.clone().operation
        func.ReturnOp([])
    for user in (copy, *operations_in(copy)):
        for value, argument in zip([*arguments, *constants], own, strict=True):
            user.replace_uses_of_with(value, argument)
    return function, arguments


def _leaves(op: ir.Operation) -> Iterator[ir.Operation]:
    """The linalg ops without results, and the outermost loops that only load, compute and store."""
    for inner in (each.operation for r in op.regions for block in r for each in block.operations):
        if is_structured(inner):
            if not inner.results and not any(len(each.regions) for each in operations_in(inner)):
                yield inner
        elif (
            inner.name == "scf.for"
            and not inner.results
            and all(map(_is_scalar, operations_in(inner)))
        ):
            yield inner
        else:
            yield from _leaves(inner)


def _is_scalar(op: ir.Operation) -> bool:
    return bool(
        op.name.startswith(("arith.", "math.", "scf.", "cf.assert", "memref.load", "memref.store"))
    )


def outline_all(module: ir.Operation) -> None:
    """LLVM's time grows faster than a function does, and a network repeats few distinct ops."""
    table = ir.SymbolTable(module)
    known: dict[str, func.FuncOp] = {}
    for op in list(_leaves(module)):
        function, arguments = outlined(op, "tilestep_op", module)
        text = function.get_asm(use_local_scope=True, assume_verified=True)
        if text in known:
            function.erase()
        else:
            known[text] = function
            keep_out_of_line(function)
            if "x?" in str(function.type) and '"parallel"' in text and '"reduction"' not in text:
                # Unrolled and vectorised for every stride, these would slow the build most.
                function.attributes["passthrough"] = ir.Attribute.parse('["noinline", "optsize"]')
            table.insert(function)
        with ir.InsertionPoint(op):
            func.CallOp(known[text], arguments)
        op.erase()
