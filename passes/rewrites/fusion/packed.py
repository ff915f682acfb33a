"""Keeps the weights of a product packed, where an op widens them from bytes block by block."""

from dataclasses import replace
from math import gcd

import numpy as np

from tilestep.passes.graph.access import Access, Linear, constant_access
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.graph.ops import Unpacking
from tilestep.passes.rewrites.fusion.tracing import Tracer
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


def with_packed_weights(node: Convolution, tracer: Tracer) -> Convolution:
    """Weights that no kernel can read packed become plain constants."""
    problem, weights = node.problem, node.weights
    if weights is None or not isinstance(matrix := tracer.flow.producer(weights.value), Unpacking):
        return node
    dims = weights.dims[1 - matrix.axis], weights.dims[matrix.axis]
    if problem.widen_weights != identity("f32") or weights.is_open(node.extents):
        return node
    if not (np.isfinite(matrix.scales).all() and np.isfinite(matrix.zeros).all()):
        return node
    problem = replace(problem, constant_weights=True)
    is_whole = matrix.steps.shape == (problem.filters, problem.channels)
    is_plain = dims == (Linear.of("k"), Linear.of("c")) and problem.groups * problem.taps == 1
    if not (is_whole and is_plain and may_be_stepped(problem)) or matrix.block % BLOCK_UNIT:
        sizes = problem.weight_extents
        values = np.broadcast_to(Access(_real(matrix), "f32", dims).along(sizes), [*sizes.values()])
        return replace(node, problem=problem, weights=constant_access(values, "f32", WEIGHT_AXES))
    steps, records = _as_records(matrix, 8 if matrix.may_round else 32)
    packed = constant_access(records, "i8", WEIGHT_AXES)
    return replace(node, problem=SteppedProblem.of(problem, steps), weights=packed)


def _real(matrix: Unpacking) -> Array:
    zeros, scales = (np.repeat(x, matrix.block, 1) for x in (matrix.zeros, matrix.scales))
    length = matrix.steps.shape[1]
    return np.asarray((matrix.steps - zeros[:, :length]) * scales[:, :length])


def _as_records(matrix: Unpacking, image_bits: int) -> tuple[Steps, Array]:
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
