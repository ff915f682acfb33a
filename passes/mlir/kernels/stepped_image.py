"""Writes an image as the blocks of words that a stepped kernel reads. Each gets its own scale."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod

import numpy as np

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.arithmetic import add, fma, like, multiply
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    current_frame,
    least,
    loop,
    most,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.elementwise import elementwise, workers_for
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.shares import share_of, unravelled
from tilestep.passes.mlir.kernels.view import View, shuffle
from tilestep.schedules.conv.problem import Problem, ceil_div, dense_strides
from tilestep.schedules.conv.stepped import Words
from tilestep.schedules.conv.steps import MOST_IMAGE_STEPS

# Added to a small float, it leaves the nearest whole number in the lowest bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
_SIGN, _MAGNITUDE = -(1 << 31), (1 << 31) - 1
_TOGETHER = 4  # pixels, whose blocks' scales are worked out in one vector


def as_bits(value: Value, element: str) -> Value:
    kind = type_of(element, value.type.shape[0])
    return value if value.type == kind else op("arith.bitcast", kind, value)


def staged_elements(problem: Problem) -> int:
    """Of the copy that an image goes through, unless it is in f32 with its channels last."""
    image = problem.image
    is_ready = image.stride("c") == 1 and not image.block and len(problem.widen_image) == 1
    return 0 if is_ready else prod(problem.image_extents.values())


def round_image(
    problem: Problem,
    words: Words,
    image: View,
    staged: View,
    gains: View | None,
    result: View,
    threads: int,
) -> None:
    extents = problem.image_extents
    if staged_elements(problem) != 0:
        staged = staged.laid_out(dense_strides(extents, "ndhwgc"))
        elementwise(extents, staged, problem.widen_image, [image], threads)
        image = staged
    workers = workers_for(prod(extents.values()), threads)
    in_parallel(workers, _round_pixels, workers, words, extents, image, gains, result)


def _round_pixels(
    worker: Ix,
    workers: Ix,
    words: Words,
    extents: dict[str, int],
    image: View,
    gains: View | None,
    result: View,
) -> None:
    lanes, block, channels = current_frame().isa.vector_bytes // 4, words.steps.block, extents["c"]
    together = 1 if extents["w"] == 1 else _TOGETHER
    counts = {a: extents[a] for a in "ndh"} | {"w": ceil_div(extents["w"], together)}
    counts["g"] = extents["g"]
    for number in loop(*share_of(worker, workers, prod(counts.values()))):
        at = unravelled(number, counts)
        # Past the row's end, the last pixel is written again.
        places = [
            at | {"w": least(at["w"] * together + i, extents["w"] - 1)} for i in range(together)
        ]
        whole, rest = divmod(channels, block)
        for first, stop, size in ((0, whole, block), (whole, whole + (rest > 0), rest)):
            for b in loop(first, stop):

                def load(view: View, size: int = size) -> Values:
                    counts = ((i, most(0, least(lanes, size - i))) for i in range(0, block, lanes))
                    zero = constant(0, "f32", lanes)
                    row = view.laid_out({"c": 1})
                    return [(row + i).load("c", lanes, n) if n else zero for i, n in counts]

                pixels = [load(image.at(place, c=b * block)) for place in places]
                if gains:
                    own = load(gains + (at["g"] * ceil_div(channels, block) + b) * block)
                    pixels = [list(map(multiply, each, own)) for each in pixels]
                targets = [result.at(place, c=b * words.of_image) for place in places]
                _write_blocks(words, pixels, [each.laid_out({"c": 1}) for each in targets])


def _write_blocks(words: Words, pixels: list[Values], targets: list[View]) -> None:
    lanes = pixels[0][0].type.shape[0]
    width, header = lanes // len(pixels), {}

    def spread(value: Value, pixel: int) -> Value:
        return value if len(pixels) == 1 else shuffle(value, value, [pixel * width] * lanes)

    if words.instruction:
        scale, zero = _range(words, pixels)
        tiny = float(np.finfo(np.float32).tiny)
        inverse = arithmetic.divide(like(scale, 1), arithmetic.at_least(scale, tiny))
        header = {"scale": scale, "term": zero}
        for i, values in enumerate(pixels):
            if words.is_ranged:
                values = [arithmetic.subtract(each, spread(zero, i)) for each in values]
            moved = (fma(each, spread(inverse, i), like(each, _ROUNDER)) for each in values)
            pixels[i] = [as_bits(each, "i32") for each in moved]
        if words.is_ranged and words.instruction.is_signed:
            header["term"] = fma(scale, like(scale, 128), zero)
            pixels = [[add(each, like(each, -128)) for each in values] for values in pixels]
    if words.bias or words.steps.has_offsets:
        total = _totals(pixels, add)
        if words.instruction:
            excess = np.int64(-_ROUNDER_BITS * words.steps.block).astype(np.int32)
            total = add(total, like(total, int(excess)))
            header["term"] = multiply(op("arith.sitofp", scale.type, total), scale)
        header = {"term": total} | header | {"start": multiply(total, like(total, -words.bias))}
    for i, (values, target) in enumerate(zip(pixels, targets, strict=True)):
        for at, name in enumerate(words.image_header):
            value = as_bits(header[name], "f32")
            (target + at).store(shuffle(value, value, [i * width]), "c", 1)
        count = lanes // words.channels
        for at, value in enumerate(values):
            if words.instruction:
                narrow = op("arith.trunci", type_of(f"i{32 // words.channels}", lanes), value)
                value = op("vector.bitcast", type_of("f32", count), narrow)
            (target + len(words.image_header) + at * count).store(value, "c", count)


def _range(words: Words, pixels: list[Values]) -> tuple[Value, Value]:
    """Each block's scale and its step 0. Floats are compared as integers, so a NaN is largest."""
    bits = [[as_bits(each, "i32") for each in values] for values in pixels]
    signed, unsigned = (partial(_binary, name) for name in ("arith.maxsi", "arith.maxui"))
    if not words.is_ranged:
        sizes = [[_binary("arith.andi", x, like(x, _MAGNITUDE)) for x in each] for each in bits]
        largest = as_bits(_totals(sizes, signed), "f32")
        steps = 127 if words.channels == 4 else MOST_IMAGE_STEPS
        return multiply(largest, like(largest, 1 / steps)), like(largest, 0)
    high, low = (
        as_bits(larger(total := _totals(bits, larger), like(total, zero)), "f32")
        for larger, zero in ((signed, 0), (unsigned, _SIGN))
    )
    return multiply(arithmetic.subtract(high, low), like(low, 1 / 255)), low


def _totals(pixels: list[Values], combine: Callable[[Value, Value], Value]) -> Value:
    """Each pixel's total, in its own stretch of one vector's lanes."""
    vectors = [reduce(combine, values) for values in pixels]
    return arithmetic.side_by_side(vectors, combine)


def _binary(name: str, a: Value, b: Value) -> Value:
    return op(name, a.type, a, b)
