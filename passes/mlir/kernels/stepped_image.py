"""Writes an image as the blocks of words that a stepped kernel reads. Each gets its own scale."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod

import numpy as np
from mlir import ir
from numpy.typing import ArrayLike

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.arithmetic import add, fma, lanes_of, like, multiply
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
from tilestep.passes.mlir.kernels.dot_products import dot
from tilestep.passes.mlir.kernels.elementwise import elementwise, workers_for
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.shares import share_of, unravelled
from tilestep.passes.mlir.kernels.view import View, shuffle
from tilestep.schedules.conv.problem import Problem, ceil_div, dense_strides
from tilestep.schedules.conv.stepped import PairedDigits, Words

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
    words = words.of_a_run if isinstance(words, PairedDigits) else words
    in_parallel(workers, round_pixels, workers, words, extents, image, gains, result)


def round_pixels(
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
    width, header = lanes // len(pixels), dict[str, Value]()

    def spread(value: Value, pixel: int) -> Value:
        return value if len(pixels) == 1 else shuffle(value, value, [pixel * width] * lanes)

    if words.steps.has_offsets and words.steps.image_bits == 32:
        header["term"] = _totals(pixels, add)
    digits = [pixels]
    if words.instruction:
        scale, zero = _range(words, pixels)
        header["scale"] = scale = arithmetic.at_least(scale, words.least_scale)
        inverse = arithmetic.divide(like(scale, 1), scale)
        steps = []
        for i, values in enumerate(pixels):
            if words.is_ranged:
                values = [arithmetic.subtract(each, spread(zero, i)) for each in values]
            steps.append([_digits(x, spread(inverse, i), words) for x in values])
        digits = [[[x[at] for x in own] for own in steps] for at in range(words.digits)]
        if words.is_ranged:
            header["term"] = zero
        if words.is_ranged and words.instruction.is_signed:
            header["term"] = fma(scale, like(scale, 128), zero)
            digits = [[[add(each, like(each, -128)) for each in values] for values in digits[0]]]
    for at, own in enumerate(digits if words.bias or words.steps.has_offsets else ()):
        total = _totals(own, add)
        if words.instruction and words.digits == 1:
            excess = np.int64(-_ROUNDER_BITS * words.steps.block).astype(np.int32)
            total = add(total, like(total, int(excess)))
            header["term"] = multiply(op("arith.sitofp", scale.type, total), scale)
        header[f"start {at}"] = multiply(total, like(total, -words.bias))
    rows = [[x for own in digits for x in own[i]] for i in range(len(pixels))]
    if words.instruction:
        rows = [_in_words(values, words.channels) for values in rows]
    if words.is_paired:
        total = _totals([_lift_pairs(words, values, lanes) for values in rows], add)
        header["start 0"] = arithmetic.subtract(like(total, 0), total)
    if isinstance(words, PairedDigits):
        header["start 0"] = _totals([_lift_digits(words, values, lanes) for values in rows], add)
    for i, (values, target) in enumerate(zip(rows, targets, strict=True)):
        for at, name in enumerate(words.image_header):
            value = as_bits(header[name], "f32")
            (target + at).store(shuffle(value, value, [i * width]), "c", 1)
        for at, value in enumerate(values):
            place = target + len(words.image_header) + at * lanes
            place.store(as_bits(value, "f32"), "c", lanes_of(value))


def _digits(value: Value, inverse: Value, words: Words) -> Values:
    """Of the whole number nearest to the product. A single one still has the rounder's bits."""
    rounder, count = like(value, _ROUNDER), words.digits
    if isinstance(words, PairedDigits):
        return _odd_digits(value, inverse, words)
    if count == 1:
        return [as_bits(fma(value, inverse, rounder), "i32")]
    # It is too large for the rounder, so its lowest byte is found apart.
    upper = fma(multiply(value, inverse), like(value, 1 / 256), rounder)
    rest = fma(value, inverse, multiply(arithmetic.subtract(rounder, upper), like(value, 256)))
    upper, rest = as_bits(upper, "i32"), as_bits(add(rest, rounder), "i32")
    whole = add(add(multiply(upper, like(upper, 256)), rest), like(rest, 0x808080 - _ROUNDER_BITS))
    shifted = (_binary("arith.shrui", whole, like(whole, 8 * at)) for at in range(count))
    return [add(_binary("arith.andi", x, like(x, 255)), like(x, -128)) for x in shifted]


def _odd_digits(value: Value, inverse: Value, words: PairedDigits) -> Values:
    """In the low bytes. No quotient is near enough to a tie for f32 to round it the wrong way."""
    rounder, large = like(value, _ROUNDER), _binary("math.copysign", like(value, 2**23), value)
    whole, digits = arithmetic.subtract(fma(value, inverse, large), large), []
    for _ in range(words.digits - 1):
        upper = arithmetic.subtract(fma(whole, like(value, 1 / words.radix), rounder), rounder)
        digits.append(fma(upper, like(value, -words.radix), whole))
        whole = upper
    return [as_bits(add(each, rounder), "i32") for each in (*digits, whole)]


def add_bytes(a: Value, b: Value) -> Value:
    total = add(*(op("vector.bitcast", type_of("i8", 4 * lanes_of(x)), x) for x in (a, b)))
    return op("vector.bitcast", a.type, total)


def _lift_digits(words: PairedDigits, values: Values, lanes: int) -> Values:
    """In place. Returns vectors whose total is the start.

    Its lifted product and its weights' bias take (x₀ + 128)·x₁ from a pair, and 8·x from a digit.
    """
    assert words.instruction
    starts = []
    for at, own in enumerate(values):
        count, zero = lanes_of(own), like(own, 0)
        digits, places = np.divmod(np.arange(lanes) + at * lanes, words.steps.block // 4)
        roles = np.where(places < 2 * words.pairs_a_digit, places % 2, 2)
        signed = shuffle(own, zero, [min(i, count) for i in range(lanes)])
        before = shuffle(
            own, zero, [min(i - 1, count) if x == 1 else count for i, x in enumerate(roles)]
        )
        unsigned = add_bytes(before, in_lanes(np.array([0, 128, words.bias])[roles], 4))
        total = dot(words.instruction, unsigned, signed, like(signed, 0))
        starts.append(multiply(total, in_lanes([-words.as_start(int(n)) for n in digits])))
        values[at] = add_bytes(own, in_lanes(np.array([*words.lifts, 0])[roles[:count]], 4))
    return starts


def in_lanes(numbers: ArrayLike, copies: int = 1) -> Value:
    """A constant, with so many copies of a number in each lane of 32 bits. They wrap."""
    words = np.repeat(numbers, copies).astype(f"i{4 // copies}").view(np.int32)
    kind = type_of("i32", len(words))
    return op("arith.constant", kind, value=ir.DenseElementsAttr.get(words, type=kind))


def _in_words(values: Values, channels: int) -> Values:
    """The low bits of their lanes, side by side in as few vectors as can hold them."""
    lanes, joined = lanes_of(values[0]), []
    for first in range(0, len(values), channels):
        some = values[first : first + channels]
        level = [*some, *[some[-1]] * (channels - len(some))]
        for bits in (16, 8)[: channels // 2]:
            halves = type_of(f"i{bits}", count := lanes * 32 // bits)
            level = [op("vector.bitcast", halves, each) for each in level]
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [shuffle(a, b, list(range(0, 2 * count, 2))) for a, b in pairs]
        whole = op("vector.bitcast", type_of("i32", lanes), level[0])
        joined.append(shuffle(whole, whole, list(range(lanes * len(some) // channels))))
    return joined


def _lift_pairs(words: Words, values: Values, lanes: int) -> Values:
    """In place. Returns a vector whose total is that of the pairs' own products."""
    assert words.instruction
    total = constant(0, "i32", lanes)
    for at in range(ceil_div(2 * words.pairs, lanes)):
        count, is_paired = lanes_of(values[at]), np.arange(lanes) + at * lanes < 2 * words.pairs
        lifts = (is_paired[:count, None] * np.array([words.lift, 0], np.int16)).ravel()
        kind = type_of("i16", 2 * count)
        lift = op("arith.constant", kind, value=ir.DenseElementsAttr.get(lifts, type=kind))
        lifted = add(op("vector.bitcast", kind, values[at]), lift)
        values[at] = own = op("vector.bitcast", type_of("i32", count), lifted)
        partners = [i + 1 if is_paired[i] and i % 2 == 0 else count for i in range(lanes)]
        whole = shuffle(own, own, [i % count for i in range(lanes)])
        total = dot(words.instruction, whole, shuffle(own, like(own, 0), partners), total)
    return [total]


def _range(words: Words, pixels: list[Values]) -> tuple[Value, Value]:
    """Each block's scale and its step 0. Floats are compared as integers, so a NaN is largest."""
    bits = [[as_bits(each, "i32") for each in values] for values in pixels]
    signed, unsigned = (partial(_binary, name) for name in ("arith.maxsi", "arith.maxui"))
    if not words.is_ranged:
        sizes = [[_binary("arith.andi", x, like(x, _MAGNITUDE)) for x in each] for each in bits]
        largest = as_bits(_totals(sizes, signed), "f32")
        return multiply(largest, like(largest, 1 / words.most_image_step)), like(largest, 0)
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
