"""Finds constant weights that an op widens from bytes, with a zero and a scale for each block.

    weights[i, j] = (sitofp(steps[i, j]) - zeros[i, j floordiv 32]) * scales[i, j floordiv 32]

A product keeps such weights packed. With the attribute `tilestep.may_round` on that op, it may
also round each block of its other operand to bytes.
"""

import re

from mlir import ir
from mlir.dialects import linalg

from tilestep.passes.graph.ops import Op, Unpacking
from tilestep.passes.mlir.reader.structured import ConstantLookup

MAY_ROUND = "tilestep.may_round"
_BLOCKED = re.compile(r"d([01]) floordiv ([0-9]+)")


def unpacking_of(op: ir.Operation, read: Op, known: ConstantLookup) -> Unpacking | None:
    if op.name != "linalg.generic" or len(op.operands) != 4 or not _widens_steps(op):
        return None
    maps = [list(map(str, each.value.results)) for each in linalg.get_indexing_maps(op)]
    found = [match for index in maps[1] if (match := _BLOCKED.fullmatch(index))]
    if len(found) != 1:
        return None
    axis, block, plain = int(found[0][1]), int(found[0][2]), ["d0", "d1"]
    blocked = [found[0][0] if i == axis else name for i, name in enumerate(plain)]
    arrays = [x for x in map(known, list(op.operands)[:3]) if x is not None]
    if maps != [plain, blocked, blocked, plain] or [x.dtype for x in arrays] != ["b", "f", "f"]:
        return None
    steps, zeros, scales = (x if axis else x.T for x in arrays)
    count = -(-steps.shape[1] // block)
    return Unpacking(
        **vars(read),
        steps=steps,
        zeros=zeros[:, :count],
        scales=scales[:, :count],
        block=block,
        axis=axis,
        may_round=MAY_ROUND in op.attributes,
    )


def _widens_steps(op: ir.Operation) -> bool:
    body = op.regions[0].blocks[0]
    (step, zero, scale, _), ops = body.arguments, [each.operation for each in body.operations]
    if [each.name for each in ops] != ["arith.sitofp", "arith.subf", "arith.mulf", "linalg.yield"]:
        return False
    wide, centred, weight = (each.result for each in ops[:3])
    return [list(x.operands) for x in ops] == [[step], [wide, zero], [centred, scale], [weight]]
