"""Drops the results of a reduction that nothing uses.

PyTorch's softmax also finds where each row's largest element lies, which no kernel computes.
"""

from mlir import ir
from mlir.dialects import linalg

from tilestep.passes.mlir.generics import depends_on, replayed
from tilestep.passes.mlir.reader.access import operations_in


def drop_unused_results(module: ir.Operation) -> None:
    for op in [op for op in operations_in(module) if op.name == "linalg.generic"]:
        used = [result for result in op.results if list(result.uses)]
        if len(used) == 1 < len(op.results):
            _keep_only(op, used[0])


def _keep_only(op: ir.Operation, result: ir.Value) -> None:
    block, first = op.regions[0].blocks[0], len(op.operands) - len(op.results)
    *steps, end = block.operations
    kept, wanted = [*range(first), first + result.result_number], end.operands[result.result_number]
    dropped = [x for i, x in enumerate(block.arguments) if i not in kept]
    maps = [op.attributes["indexing_maps"][i] for i in kept]
    is_plain = all(step.name.startswith(("arith.", "math.", "linalg.index")) for step in steps)
    has_lengths = maps[0].value.is_permutation  # of all its loops, without the dropped operands
    if not (is_plain and has_lengths) or any(depends_on(wanted, x) for x in dropped):
        return
    *inputs, output = (op.operands[i] for i in kept)
    with ir.InsertionPoint(op), op.location:
        made = linalg.GenericOp(
            [result.type], inputs, [output], ir.ArrayAttr.get(maps), op.attributes["iterator_types"]
        )
        arguments = [block.arguments[i] for i in kept]
        body = made.regions[0].blocks.append(*(x.type for x in arguments))
        with ir.InsertionPoint(body):
            given = dict(zip(arguments, body.arguments, strict=True))
            linalg.YieldOp([replayed(block, given, wanted)])
    result.replace_all_uses_with(made.result)
    op.erase()
