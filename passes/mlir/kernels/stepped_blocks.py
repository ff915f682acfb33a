"""Sums blocks of steps in a register tile, and packs the weights for that.

They lie in panels of one vector of filters, so one packing serves every register tile.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from math import prod

import numpy as np

from tilestep.passes.mlir.kernels.arithmetic import add, fma, like, multiply
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    current_frame,
    fold,
    op,
    opaque,
    type_of,
)
from tilestep.passes.mlir.kernels.dot_products import LEAST_LANES, add_halves, dot, in_halves
from tilestep.passes.mlir.kernels.edges import VectorLoader
from tilestep.passes.mlir.kernels.product_order import STREAMING_WEIGHTS, Product, in_order
from tilestep.passes.mlir.kernels.stepped_image import add_bytes, as_bits, in_lanes
from tilestep.passes.mlir.kernels.tile_shape import Operands, TileShape
from tilestep.passes.mlir.kernels.tile_sums import unrolled
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.conv.stepped import MOST_PAIRED_ROWS, PairedDigits, Words
from tilestep.schedules.conv.steps import SteppedProblem, in_blocks, rounded
from tilestep.schedules.elements import Array

_MOST_UNROLLED = 64  # products of a block that is not a loop
_WORDS_IN_HALVES = 4  # of 4-bit weights: 16 bits hold the sum of 16 products of 15 and ±127
_MOST_OCTAVES = 20  # by which a channel is balanced


@dataclass(frozen=True)
class Panels:
    """The packed weights: a gain for each channel, if they are rounded here, and the panels."""

    source: SteppedProblem
    words: Words
    lanes: int
    taps: tuple[int, ...]

    @cached_property
    def extents(self) -> dict[str, int]:
        """`b` counts blocks, `j` their words and `l` lanes."""
        source = self.source
        outer = {"G": source.groups, "K": ceil_div(source.filters, self.lanes)}
        inner = {"b": source.blocks, "j": self.words.of_weights, "l": self.lanes}
        return outer | dict(zip("qrs", self.taps, strict=True)) | inner

    @property
    def gains(self) -> int:
        source = self.source
        return source.groups * source.blocks * source.steps.block * source.rounds_weights

    @property
    def size(self) -> int:
        return self.gains + prod(self.extents.values())

    def pack(self, weights: Array) -> Array:
        source, words, lanes = self.source, self.words, self.lanes
        packed, records = np.zeros(self.size, np.float32), weights
        if source.rounds_weights:
            gains = _gains(weights := weights.astype(np.float32, copy=False))
            packed[: self.gains] = in_blocks(gains, source.steps.block).ravel()
            records = rounded(weights / gains, source.steps, *words.weight_limits)
        panels = packed[self.gains :].reshape(*self.extents.values())
        for first in range(0, source.filters, lanes):
            own = _words_of(records[:, first : first + lanes], words)
            panels[:, first // lanes, ..., : own.shape[1]] = own.transpose(0, 3, 4, 5, 2, 6, 1)
        return packed


def _gains(weights: Array) -> Array:
    """Powers of two that move from each channel's weights to its inputs, to even the weights."""
    sizes = np.ones((), np.float32)
    # Twice: a filter whose loudest channel is near zero by chance makes the others seem loud.
    for _ in range(2):
        magnitudes = np.abs(weights / sizes)
        largest = magnitudes.max((2, 3, 4, 5), keepdims=True)
        magnitudes /= np.where(largest, largest, np.float32(1))
        sizes = sizes * np.sqrt(np.square(magnitudes).mean((1, 3, 4, 5), keepdims=True))
        sizes = np.maximum(sizes, np.float32(2.0**-_MOST_OCTAVES))
    octaves = np.log2(sizes)
    return np.asarray(np.exp2(np.rint(octaves - octaves.max())), np.float32)


def _words_of(records: Array, words: Words) -> Array:
    """Of each record, along a further axis."""
    steps, bits = records["steps"], words.steps.weight_bits
    header = {"scale": records["scale"], "term": records["offset"]}
    if words.is_ranged:
        header["term"] = steps.sum(-1) * records["scale"]
    # In a word, the weights of one part lie a lane apart, so that one mask picks them.
    parts = (steps + np.int32(words.bias)).reshape(*records.shape, -1, words.parts, words.channels)
    fields = parts.view(np.uint32) & np.uint32((1 << bits) - 1)
    shifts = np.arange(words.parts)[:, None] * bits + np.arange(0, 32, 32 // words.channels)
    joined = (fields << shifts.astype(np.uint32)).sum((-2, -1), np.uint32).view(np.float32)
    if words.is_paired:
        paired = steps[..., : 4 * words.pairs].astype(np.int32)
        lifted = (paired + np.tile(np.array([words.lift, 0], np.int32), 2 * words.pairs)).reshape(
            -1, 2, 2
        )
        products = (lifted[:, 0] * lifted[:, 1]).reshape(*records.shape, -1).sum(-1, np.int32)
        header["start"] = (np.int64(words.pairs * words.lift**2).astype(np.int32) - products).view(
            "f"
        )
        # A negative low half will carry into the high one.
        joined.view(np.int32)[..., : 2 * words.pairs] -= (paired[..., ::2] < 0) * np.int32(1 << 16)
    first = [header[name].astype(np.float32)[..., None] for name in words.weight_header]
    return np.concatenate([*first, joined], -1)


@dataclass(frozen=True)
class Blocks:
    words: Words
    count: int

    def __call__(
        self, shape: TileShape, products: Sequence[Product], operands: Operands, sums: Values
    ) -> Values:
        image, weights, words = operands.image, operands.weights, self.words
        assert weights is not None
        parts, kind = [products], Block
        if isinstance(words, PairedDigits):
            by_vector = groupby(in_order(products, [STREAMING_WEIGHTS]), lambda each: each.weight)
            parts = [x for _, own in by_vector for x in _evenly(list(own), MOST_PAIRED_ROWS)]
            kind = _Runs
        elif words.digits > 1:  # each has a sum, so the registers hold those of only a few products
            most = current_frame().isa.registers // (words.digits + 1)
            parts = _evenly(in_order(products, [STREAMING_WEIGHTS]), most)

        def block(number: Ix, totals: Values) -> Values:
            own = operands._replace(
                image=image.at(c=number * words.of_image),
                weights=weights.at(b=number),
                ahead=tuple(stream.at(b=number) for stream in operands.ahead),
            )
            for some in parts:
                totals = kind(words, shape, some, own).added_to(totals)
            return totals

        return fold(0, self.count, 1, sums, block)


@dataclass(frozen=True)
class Block:
    words: Words
    shape: TileShape
    products: Sequence[Product]  # one for each sum that the tap feeds
    operands: Operands

    def added_to(self, totals: Values) -> Values:
        words, lanes = self.words, self.shape.lanes
        element = "i32" if words.instruction else "f32"
        sums = [constant(0, element, lanes)] * len(self.products)
        if starts := [words.image_header.index(name) for name in words.starts]:
            sums = [own for start in starts for own in self._pixels(start, element)]
        count = words.of_weights - len(words.weight_header)
        return self._scaled(
            (self._in_pairs if words.is_paired else self._plainly)(count, sums), totals
        )

    def _scaled(self, sums: Values, totals: Values) -> Values:
        words, totals = self.words, list(totals)
        weights = {x: self._weights(i) for i, x in enumerate(words.weight_header) if x != "start"}
        pixels = {name: self._pixels(i, "f32") for i, name in enumerate(words.image_header)}
        for i, product in enumerate(self.products):
            total, slot = _joined(sums[i :: len(self.products)]), product.slot
            if "scale" in pixels:
                total = multiply(total, pixels["scale"][i])
            totals[slot] = fma(total, weights["scale"][i], totals[slot])
            if "term" in pixels:
                totals[slot] = fma(pixels["term"][i], weights["term"][i], totals[slot])
        return totals

    def _plainly(self, count: int, sums: Values) -> Values:
        instruction, lanes = self.words.instruction, self.shape.lanes
        if instruction and instruction.saturates and lanes >= LEAST_LANES:
            return unrolled(count, _WORDS_IN_HALVES, sums, self._add_in_halves)
        is_short = count * self.words.parts * len(sums) <= _MOST_UNROLLED
        factor = count if is_short else ceil_div(self.shape.unroll.get("c", 1), self.words.parts)
        multiply_add = partial(dot, instruction) if instruction else fma
        return unrolled(count, factor, sums, partial(self._add_words, multiply_add))

    def _add_in_halves(self, first: Ix, count: int, sums: Values) -> Values:
        def some(at: Ix, count: int, halves: Values) -> Values:
            return self._add_words(in_halves, first + at, count, halves)

        factor = count if count * self.words.parts * len(sums) <= _MOST_UNROLLED else 1
        halves = unrolled(count, factor, [like(each, 0) for each in sums], some)
        return list(map(add_halves, halves, sums))

    def _in_pairs(self, count: int, sums: Values) -> Values:
        words, pairs, instruction = self.words, self.words.pairs, self.words.instruction
        assert instruction

        def factors(word: Ix) -> tuple[Callable[[Product], Value], Values]:
            weights = [as_bits(x, "i32") for x in self._weights(word + len(words.weight_header))]
            return self._loader(word + len(words.image_header), "i32"), weights

        def step(at: Ix, sums: Values, has_pair: bool = True, has_plain: bool = True) -> Values:
            pair = [factors(2 * at + i) for i in (0, 1)] if has_pair else []
            plain, sums = [factors(2 * pairs + at)] if has_plain else [], list(sums)
            for i, product in enumerate(self.products):
                for pixel_of, weights in plain:
                    sums[i] = dot(instruction, weights[i], pixel_of(product), sums[i])
                if pair:
                    (x0, w0), (x1, w1) = pair
                    both = add(w1[i], x0(product)), add(w0[i], x1(product))
                    sums[i] = dot(instruction, *both, sums[i])
            return sums

        starts = self._weights(words.weight_header.index("start"))
        sums = [add(as_bits(start, "i32"), own) for start, own in zip(starts, sums, strict=True)]
        whole = min(pairs, plain := count - 2 * pairs)
        return step(whole, fold(0, whole, 1, sums, step), pairs > whole, plain > whole)

    def _add_words(
        self, multiply_add: Callable[..., Value], first: Ix, count: int, sums: Values
    ) -> Values:
        words, sums = self.words, list(sums)
        element = "i32" if words.instruction else "f32"
        for word in (first + i for i in range(count)):
            packed = self._weights(word + len(words.weight_header))
            for part in range(words.parts):
                parts = {each: self._part(each, part) for each in dict.fromkeys(packed)}
                for digit in range(words.digits):
                    at = len(words.image_header) + digit * words.steps.block // words.channels
                    pixel_of = self._loader(word * words.parts + part + at, element)
                    for i, product in enumerate(self.products):
                        factors = [pixel_of(product), parts[packed[i]]]
                        a, b = factors[:: -1 if words.bias else 1]  # the unsigned one first
                        own = digit * len(self.products) + i
                        sums[own] = multiply_add(a, b, sums[own])
        return sums

    def _part(self, word: Value, number: int) -> Value:
        words, bits, lanes = self.words, self.words.steps.weight_bits, self.shape.lanes
        word = as_bits(word, "i32")
        if words.parts == 1:
            return word
        if number:
            word = op("arith.shrui", word.type, word, constant(bits * number, "i32", lanes))
        mask = sum((1 << bits) - 1 << lane for lane in range(0, 32, 32 // words.channels))
        word = op("arith.andi", word.type, word, constant(mask, "i32", lanes))
        return word if words.instruction else _as_float(word)

    def _loader(self, word: Ix, element: str) -> Callable[[Product], Value]:
        image, lanes = self.operands.image.at(c=word), self.shape.lanes
        loader = VectorLoader(image, self.operands.edges, "k", lanes, 1, 0)
        return lambda product: as_bits(loader.read(product.pixel, 0, lanes), element)

    def _pixels(self, word: Ix, element: str) -> Values:
        return list(map(self._loader(word, element), self.products))

    def _weights(self, word: Ix) -> Values:
        weights, lanes = self.operands.weights, self.shape.lanes
        assert weights is not None
        loaded: dict[object, Value] = {}
        for product in self.products:
            if (key := tuple(product.weight.values())) not in loaded:
                loaded[key] = weights.at(product.weight, j=word).load("l", lanes, lanes)
                for stream in self.operands.ahead:
                    stream.at(product.weight, j=word, vector=len(loaded) - 1).prefetch()
        return [loaded[tuple(product.weight.values())] for product in self.products]


class _Runs(Block):
    """A block in paired digits, for products that share one vector of weights."""

    words: PairedDigits

    def added_to(self, totals: Values) -> Values:
        run = self.words.of_a_run

        def one(number: Ix, totals: Values) -> Values:
            operands = self.operands._replace(image=self.operands.image.at(c=number * run.of_image))
            own = _Runs(run, self.shape, self.products, operands)
            return own._scaled(own._sums(number * (run.steps.block // 8)), totals)

        return fold(0, self.words.steps.block // run.steps.block, 1, totals, one)

    def _sums(self, first: Ix) -> Values:
        words, instruction, count = self.words, self.words.instruction, self.words.steps.block // 4
        assert instruction
        packed = (self._weights(first + len(words.weight_header) + i)[0] for i in range(count // 2))
        weights = [self._part(word, part) for word in packed for part in (0, 1)]

        def with_pair(at: int, x0: Value, x1: Value, total: Value) -> Value:
            # No byte of the first sum carries, and an addition of words can broadcast from memory.
            return dot(instruction, add(weights[at + 1], x0), add_bytes(weights[at], x1), total)

        # What the weights alone add to each digit is what they would add to a pixel of zeros.
        pairs, own = range(0, 2 * words.pairs_a_digit, 2), like(weights[0], 0)
        lanes = self.shape.lanes
        first_lift, second_lift = (in_lanes([lift] * lanes, 4) for lift in words.lifts)
        for at in pairs:
            own = with_pair(at, first_lift, second_lift, own)
        own = multiply(own, in_lanes([-sum(map(words.as_start, range(words.digits)))] * lanes))
        sums = [add(own, x) for x in self._pixels(words.image_header.index("start 0"), "i32")]

        def with_digit(digit: Ix, sums: Values) -> Values:
            place, sums = digit * count + len(words.image_header), list(sums)
            for at in (*pairs, *range(pairs.stop, count)):
                x0, x1 = (self._loader(place + at + i, "i32") for i in (0, 1))
                for i, product in enumerate(self.products):
                    if at in pairs:
                        sums[i] = with_pair(at, x0(product), x1(product), sums[i])
                    else:
                        sums[i] = dot(instruction, weights[at], x0(product), sums[i])
            return sums

        def lower(step: Ix, sums: Values) -> Values:
            return with_digit(
                opaque(highest - step), [multiply(x, like(x, words.radix)) for x in sums]
            )

        # Without a loop LLVM finishes one row after another, so each sum waits for itself.
        highest = words.digits - 1
        return fold(1, words.digits, 1, with_digit(highest, sums), lower)


def _evenly(products: Sequence[Product], most: int) -> list[Sequence[Product]]:
    size = ceil_div(len(products), ceil_div(len(products), most))
    return [products[first : first + size] for first in range(0, len(products), size)]


def _joined(digits: Values) -> Value:
    """Their sums as one float. All three together might pass 32 bits."""
    if len(digits) == 1:
        return _as_float(digits[0])
    low, middle, high = digits
    upper = _as_float(add(multiply(high, like(high, 256)), middle))
    return fma(upper, like(upper, 256), _as_float(low))


def _as_float(value: Value) -> Value:
    kind = type_of("f32", value.type.shape[0])
    return value if value.type == kind else op("arith.sitofp", kind, value)
