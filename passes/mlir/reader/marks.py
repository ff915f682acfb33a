"""Puts a mark before each op of a library, so that a profile can tell their times apart."""

from mlir import ir
from mlir.dialects import arith, func

from tilestep.passes.launch.plan import LaunchPlan
from tilestep.passes.loader.signature import CALL_MARK, FIRST_OP_MARK, Op
from tilestep.passes.mlir.reader.access import is_ranked, is_structured, operations_in
from tilestep.passes.mlir.reader.constants import enclosing_module
from tilestep.passes.mlir.reader.reading import Reading

_MARK = "tilestep_mark"
_LOOPS = "scf.for", "scf.while"
_TAKE_TIME = "tensor.pad", "tensor.concat", "tensor.insert_slice", *_LOOPS


def mark_ops(reading: Reading, plan: LaunchPlan) -> list[Op]:
    """Before the nodes are rewritten. Returns what each mark stands for."""
    reader, marked = reading.reader, []
    kernels = {ops[-1]: group.op for ops, group in zip(reading.ops, plan.groups, strict=True)}
    for op in list(operations_in(reader.module)):
        if op in kernels:
            marked.append(kernels[op])
        elif runs_as_loops(op, reading):
            kinds = [str(result.type) for result in op.results if is_ranked(result)]
            marked.append(Op(reader.location_of(op), " ".join(["loops:", op.name, *kinds[:1]])))
        else:
            if op.name == "func.return":
                _mark(op, CALL_MARK)
            continue
        _mark(op, FIRST_OP_MARK + len(marked) - 1)
    return marked


def runs_as_loops(op: ir.Operation, reading: Reading) -> bool:
    """Whether it takes time, and neither a kernel nor a loop of the same operator holds it."""
    around = op.parent
    while around.name == "scf.if":
        around = around.parent
    if op.name in _LOOPS and around.name in _LOOPS and op.location == around.location:
        return False
    return op not in reading.obsolete and (is_structured(op) or op.name in _TAKE_TIME)


def _mark(op: ir.Operation, number: int) -> None:
    module, index = enclosing_module(op), ir.IndexType.get()
    body = module.regions[0].blocks[0]
    last = body.operations[len(body.operations) - 1]
    if not (isinstance(last, func.FuncOp) and last.name.value == _MARK):
        with ir.InsertionPoint(body):
            func.FuncOp(_MARK, ([index], []), visibility="private")
    with ir.InsertionPoint(op):
        func.CallOp([], _MARK, [arith.constant(index, number)])
