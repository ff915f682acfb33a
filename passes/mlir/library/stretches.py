"""Turns the globals that stand for external weights into views of the call's own weights."""

from mlir import ir
from mlir.dialects import arith, func, memref

from tilestep.passes.mlir.kernels.pipelines import OURS
from tilestep.passes.mlir.kernels.recipe import STRETCH
from tilestep.passes.mlir.kernels.view import buffer_type
from tilestep.passes.mlir.reader.access import operations_in


def find_stretches(module: ir.Operation) -> None:
    """After deallocation, which would free what a function returns."""

    def named(kind: str, attribute: str) -> list[tuple[ir.Operation, str]]:
        ops = (op for op in operations_in(module) if op.name == kind)
        pairs = ((op, op.attributes[attribute].value) for op in ops)
        return [(op, name) for op, name in pairs if name.startswith(STRETCH)]

    if not (uses := named("memref.get_global", "name")):
        return
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        signature = ir.FunctionType.get([], [buffer_type("i8", OURS)])
        weights = func.FuncOp("tilestep_weights", signature, visibility="private")
    weights.attributes["llvm.bareptr"] = ir.UnitAttr.get()
    for op, name in uses:
        with ir.InsertionPoint(op):
            start = arith.constant(ir.IndexType.get(), 4 * int(name.removeprefix(STRETCH)))
            view = memref.ViewOp(op.result.type, func.CallOp(weights, []).result, start, [])
        op.result.replace_all_uses_with(view.result)
        op.erase()
    for op, _ in named("memref.global", "sym_name"):
        op.erase()
