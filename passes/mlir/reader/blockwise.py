"""Finds constant weights that an op widens from bytes, with a zero and a scale for each block.

    weights[i, j] = (sitofp(steps[i, j]) - zeros[i, j floordiv 32]) * scales[i, j floordiv 32]

A product keeps such weights packed. With the attribute `tilestep.may_round` on that op, it may
also round each block of its other operand to bytes.
"""

import re
from dataclasses import dataclass, replace
from math import gcd

import numpy as np
from mlir import ir
from mlir.dialects import linalg

from tilestep.passes.graph.access import Access, Linear, constant_access
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.mlir.reader.access import producer
from tilestep.passes.mlir.reader.views import Tracer
from tilestep.schedules.conv.problem import WEIGHT_AXES
from tilestep.schedules.conv.steps import (
    BLOCK_UNIT,
    LONGEST_BLOCK,
    SteppedProblem,
    Steps,
    in_blocks,
    may_be_stepped,
)
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import identity

MAY_ROUND = "tilestep.may_round"
_BLOCKED = re.compile(r"d([01]) floordiv ([0-9]+)")


@dataclass(frozen=True)
class _Matrix:
    """Its blocks lie along its rows."""

    steps: Array
    zeros: Array
    scales: Array
    block: int

    def real(self) -> Array:
        zeros, scales = (np.repeat(x, self.block, 1) for x in (self.zeros, self.scales))
        length = self.steps.shape[1]
        return np.asarray((self.steps - zeros[:, :length]) * scales[:, :length])


def with_packed_weights(node: Convolution, tracer: Tracer) -> Convolution:
    """Weights that no kernel can read packed become plain constants."""
    problem, weights = node.problem, node.weights
    op = None if weights is None or weights.is_constant else producer(weights.value)
    if op is None or weights is None or (found := _matrix_of(op, tracer)) is None:
        return node
    matrix, axis = found
    dims = weights.dims[1 - axis], weights.dims[axis]
    if problem.widen_weights != identity("f32") or weights.is_open(node.extents):
        return node
    if not (np.isfinite(matrix.scales).all() and np.isfinite(matrix.zeros).all()):
        return node
    problem = replace(problem, constant_weights=True)
    is_whole = matrix.steps.shape == (problem.filters, problem.channels)
    is_plain = dims == (Linear.of("k"), Linear.of("c")) and problem.groups * problem.taps == 1
    if not (is_whole and is_plain and may_be_stepped(problem)) or matrix.block % BLOCK_UNIT:
        sizes = problem.weight_extents
        values = np.broadcast_to(Access(matrix.real(), "f32", dims).along(sizes), [*sizes.values()])
        return replace(node, problem=problem, weights=constant_access(values, "f32", WEIGHT_AXES))
    steps, records = _as_records(matrix, 8 if MAY_ROUND in op.attributes else 32)
    packed = constant_access(records, "i8", WEIGHT_AXES)
    return replace(node, problem=SteppedProblem.of(problem, steps), weights=packed)


def _matrix_of(op: ir.Operation, tracer: Tracer) -> tuple[_Matrix, int] | None:
    """With the axis along which its blocks lie."""
    if op.name != "linalg.generic" or len(op.operands) != 4 or not _widens_steps(op):
        return None
    maps = [list(map(str, each.value.results)) for each in linalg.get_indexing_maps(op)]
    found = [match for index in maps[1] if (match := _BLOCKED.fullmatch(index))]
    if len(found) != 1:
        return None
    axis, block, plain = int(found[0][1]), int(found[0][2]), ["d0", "d1"]
    blocked = [found[0][0] if i == axis else name for i, name in enumerate(plain)]
    arrays = [x for x in map(tracer.constants, list(op.operands)[:3]) if x is not None]
    if maps != [plain, blocked, blocked, plain] or [x.dtype for x in arrays] != ["b", "f", "f"]:
        return None
    steps, zeros, scales = (x if axis else x.T for x in arrays)
    count = -(-steps.shape[1] // block)
    return _Matrix(steps, zeros[:, :count], scales[:, :count], block), axis


def _widens_steps(op: ir.Operation) -> bool:
    body = op.regions[0].blocks[0]
    (step, zero, scale, _), ops = body.arguments, [each.operation for each in body.operations]
    if [each.name for each in ops] != ["arith.sitofp", "arith.subf", "arith.mulf", "linalg.yield"]:
        return False
    wide, centred, weight = (each.result for each in ops[:3])
    return [list(x.operands) for x in ops] == [[step], [wide, zero], [centred, scale], [weight]]


def _as_records(matrix: _Matrix, image_bits: int) -> tuple[Steps, Array]:
    low, high, zero = int(matrix.steps.min()), int(matrix.steps.max()), float(matrix.zeros.flat[0])
    bits = 4 if high - low < 16 else 8
    half = 1 << bits - 1
    is_centred = zero.is_integer() and zero - half <= low and high < zero + half
    is_centred &= bool((matrix.zeros == zero).all())
    middle = int(zero) if is_centred else low + half
    block = matrix.block if matrix.block <= LONGEST_BLOCK else gcd(matrix.block, LONGEST_BLOCK)
    steps = Steps(bits, image_bits, block, has_offsets=not is_centred)
    moved = matrix.steps - np.int64(middle).astype(np.int8)  # which wraps to the right byte
    blocks = in_blocks(moved[None, :, :, None, None, None], block)
    records: Array = np.empty(blocks.shape[:-1], steps.record)
    records["steps"] = blocks
    for name, values in (
        ("scale", matrix.scales),
        ("offset", (middle - matrix.zeros) * matrix.scales),
    ):
        own = np.repeat(values, matrix.block // block, 1)[:, : records.shape[2]]
        records[name] = own.reshape(records.shape)
    return steps, records
