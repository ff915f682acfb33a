"""Gives functions that a script has bufferised their tensors back, to be called as before."""

from mlir import ir
from mlir.dialects import bufferization, func

from tilestep.passes.mlir.llvm import CompileError
from tilestep.passes.mlir.reader.shapes import public_functions


def restore_signatures(module: ir.Operation, original: ir.Operation) -> None:
    """Raises CompileError if the script has changed a public function in any other way."""
    old, new = public_functions(original), public_functions(module)
    if list(map(_outline, old)) != list(map(_outline, new)):
        raise CompileError(
            "the script may bufferise the public functions, but must keep their arguments and "
            "results, and leave the lowering to LLVM to later passes"
        )
    for before, after in zip(old, new, strict=True):
        if before.type != after.type:
            _wrap(after, before.type)


def _outline(function: func.FuncOp) -> object:
    def plain(kind: ir.Type) -> object:
        is_buffer = isinstance(kind, ir.RankedTensorType | ir.MemRefType)
        return (kind.shape, kind.element_type) if is_buffer else kind

    kinds = function.type.inputs, function.type.results
    return function.name.value, [list(map(plain, each)) for each in kinds]


def _wrap(inner: func.FuncOp, signature: ir.FunctionType) -> None:
    name = inner.name.value
    ir.SymbolTable.replace_all_symbol_uses(name, own := f"{name}.bufferised", inner.parent)
    ir.SymbolTable.set_symbol_name(inner, own)
    inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
    with ir.InsertionPoint(inner):
        block = func.FuncOp(name, signature).add_entry_block()
    with ir.InsertionPoint(block):
        buffers = [
            value if value.type == kind else bufferization.to_buffer(kind, value)
            for value, kind in zip(block.arguments, inner.type.inputs, strict=True)
        ]
        results = zip(func.CallOp(inner, buffers).results, signature.results, strict=True)
        func.ReturnOp(
            [
                value if value.type == kind else bufferization.to_tensor(kind, value, restrict=True)
                for value, kind in results
            ]
        )
