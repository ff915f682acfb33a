"""Attention whose two products are in steps of 16 bits. Its softmax stays in f32.

Each lane has a query of its own. Queries and the softmax's weights take the place of a stepped
layer's weights, and keys and values that of its image. Each key and query has its own scale.
The values of a block of keys have one for each feature. But where a key may be hidden, each key's
values have one, which joins its weight, so that a key of no weight coarsens no other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod

import numpy as np

from tilestep.passes.mlir.kernels.arithmetic import (
    add,
    at_least,
    divide,
    extreme,
    fma,
    larger,
    like,
    multiply,
    subtract,
    where_positive,
)
from tilestep.passes.mlir.kernels.attention_parts import (
    LOWEST,
    Formulas,
    heads_of,
    live_keys,
    read_by,
)
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    as_size,
    constant,
    current_frame,
    either,
    fold,
    is_less,
    least,
    loop,
    most,
    negated,
    op,
    run_time,
    when,
)
from tilestep.passes.mlir.kernels.dot_products import dot
from tilestep.passes.mlir.kernels.elementwise import elementwise, workers_for
from tilestep.passes.mlir.kernels.functions import decay, reciprocal
from tilestep.passes.mlir.kernels.fused import CpuFusion, under_common_names
from tilestep.passes.mlir.kernels.product_order import Product
from tilestep.passes.mlir.kernels.rounding import ROUNDER
from tilestep.passes.mlir.kernels.routine import in_parallel, routine
from tilestep.passes.mlir.kernels.shares import share_of, unravelled
from tilestep.passes.mlir.kernels.stepped_blocks import Block
from tilestep.passes.mlir.kernels.stepped_image import as_bits, round_pixels
from tilestep.passes.mlir.kernels.tile_shape import Operands, TileShape
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.attention.problem import DEPTH, FEATURE, GROUP, KEY, QUERY
from tilestep.schedules.attention.tiling import lanes_of
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.conv.stepped import MOST_PAIRED_STEPS, Words, words_for
from tilestep.schedules.conv.steps import BLOCK_UNIT, Steps
from tilestep.schedules.cpu.target import InstructionSet, Target
from tilestep.schedules.formula import Formula
from tilestep.schedules.sizes import is_open, typical

FEWEST_ROWS = 64  # of queries and of keys, which pay for rounding each other
_USUAL_KEYS = 128  # of a block
_ROUNDER_BITS = int(np.float32(ROUNDER).view(np.int32))


@dataclass(frozen=True)
class SteppedAttention:
    plain: CpuFusion  # which runs on a CPU without such products, and for few queries
    formulas: Formulas
    by_depth: Words
    by_keys: Words

    @staticmethod
    def of(
        plain: CpuFusion, formulas: Formulas, extents: Mapping[str, int], target: Target, bits: int
    ) -> "SteppedAttention":
        keys = typical(extents[KEY])
        lengths = extents[DEPTH], ceil_div(keys, ceil_div(keys, _USUAL_KEYS))
        steps = (Steps(16, bits, round_up(length, BLOCK_UNIT)) for length in lengths)
        by_depth, by_keys = (words_for(each, target) for each in steps)
        # No weight of a softmax is negative, so half the lift leaves them twice the steps.
        return SteppedAttention(plain, formulas, by_depth, replace(by_keys, lift=MOST_PAIRED_STEPS))

    @property
    def extensions(self) -> tuple[str, ...]:
        return self.by_keys.instruction.extensions if self.by_keys.instruction else ()

    def describe(self, extents: Mapping[str, int]) -> str:
        return self.plain.describe(extents)

    def operations(self, extents: Mapping[str, int]) -> float:
        return self.plain.operations(extents)

    def scratch(
        self, extents: Mapping[str, int], views: Sequence[View], isa: InstructionSet, threads: int
    ) -> int:
        own = sum(_parts(self.by_depth, self.by_keys, extents, isa)) * threads
        may_be_plain = is_open(extents[QUERY]) or not self.by_keys.instruction
        return own + self.plain.scratch(extents, views, isa, threads) * may_be_plain

    def emit(
        self,
        extents: Mapping[str, int],
        result: View,
        sources: Sequence[View],
        scratch: View,
        threads: int,
    ) -> None:
        is_plain = not self.by_keys.instruction or is_less(extents[QUERY], FEWEST_ROWS)
        for _ in when(is_plain):
            self.plain.emit(extents, result, sources, scratch, threads)
        sizes, views = under_common_names(extents, [result, *sources])
        scores = prod(n for axis, n in sizes.items() if axis not in (DEPTH, FEATURE))
        workers, facts = workers_for(scores, threads), (self.formulas, self.by_depth, self.by_keys)
        for _ in when(negated(is_plain)):
            in_parallel(workers, _stepped_queries, workers, *facts, sizes, views, scratch)


def _parts(
    by_depth: Words, by_keys: Words, extents: Mapping[str, int], isa: InstructionSet
) -> list[int]:
    """A worker's keys, values, queries and weights in words, and its sums, floats and scales."""
    block, depth, lanes = by_keys.steps.block, by_depth.steps.block, lanes_of(isa)
    blocks, features = ceil_div(extents[KEY], block), round_up(extents[FEATURE], BLOCK_UNIT)
    keys, values = blocks * block * by_depth.of_image, blocks * features * by_keys.of_image
    tiles = (round_up(n * lanes, 16) for n in (by_depth.of_weights, by_keys.of_weights, features))
    return [keys, values, *tiles, block * max(depth, features), block * lanes, blocks * block]


def _stepped_queries(
    worker: Ix,
    workers: Ix,
    formulas: Formulas,
    by_depth: Words,
    by_keys: Words,
    extents: dict[str, int],
    views: list[View],
    scratch: View,
) -> None:
    isa, block, depth = current_frame().isa, by_keys.steps.block, by_depth.steps.block
    lanes, features = lanes_of(isa), round_up(extents[FEATURE], BLOCK_UNIT)
    *starts, size = accumulate(_parts(by_depth, by_keys, extents, isa), initial=0)
    layouts = [{"w": by_depth.of_image, "c": 1}]
    layouts += [{"b": features * by_keys.of_image, "w": by_keys.of_image, "c": 1}]
    layouts += [{axis: lanes, "l": 1, QUERY: 1} for axis in ("j", "j", FEATURE, KEY, KEY)]
    layouts += [{KEY: 1}]
    parts = [
        (scratch + worker * size + at).laid_out(x) for at, x in zip(starts, layouts, strict=True)
    ]
    keys, values, queries, _, sums, floats, _, scales = parts
    may_hide = any(view.stride(KEY) for view in read_by(formulas.score, views).values())
    of_values = replace(by_keys, least_scale=1) if may_hide else by_keys

    heads, tiles, group = heads_of(extents), ceil_div(extents[QUERY], lanes), extents[GROUP]
    first, stop = map(run_time, share_of(worker, workers, prod(heads.values()) * tiles * group))
    turns = most(1, tiles * group)
    for head in loop(first // turns, (stop + turns - 1) // turns):
        of_head = [view.at(unravelled(head, heads)) for view in views]
        # Past the last key that any query sees, a cache may hold anything.
        masks, everyone = read_by(formulas.mask, of_head), {a: extents[a] for a in (GROUP, QUERY)}
        end = run_time(live_keys(formulas.mask, masks, extents[KEY], everyone)[1])
        for start in loop(0, end, block):
            live = {KEY: as_size(least(block, end - start), "keys", block)}
            own = [view.at({KEY: start}) for view in of_head]
            sizes, place = live | {DEPTH: extents[DEPTH]}, keys.at(w=start)
            _stage({KEY: block, DEPTH: depth}, sizes, formulas.key, own, floats)
            _round_rows(by_depth, block, floats, place)
            sizes, place = live | {FEATURE: extents[FEATURE]}, values.at(b=start // block)
            _stage({FEATURE: features, KEY: block}, sizes, formulas.value, own, floats)
            if may_hide:
                _scale_keys(by_keys, features, floats, scales.at({KEY: start}))
            _round_rows(of_values, features, floats, place)
        for turn in loop(most(0, first - head * turns), least(turns, stop - head * turns)):
            query = turn // group * lanes
            of_tile = [view.at({GROUP: turn % group, QUERY: query}) for view in of_head]
            is_whole = extents[QUERY] % lanes == 0
            left = lanes if is_whole else least(lanes, run_time(extents[QUERY]) - query)
            count = {QUERY: as_size(left, "queries", min(lanes, typical(extents[QUERY])))}
            _clear(floats, 0, depth)
            columns = floats.laid_out({DEPTH: lanes, QUERY: 1})
            elementwise(count | {DEPTH: extents[DEPTH]}, columns, formulas.query, of_tile)
            _round_queries(by_depth, floats, queries)
            masks = read_by(formulas.mask, of_tile)
            span = live_keys(formulas.mask, masks, extents[KEY], {QUERY: left})
            scoring = formulas.score, formulas.zeroes_nan, may_hide, count[QUERY], features
            sources = read_by(formulas.score, of_tile)
            _attend(scoring, by_depth, by_keys, tuple(map(run_time, span)), parts, sources)
            sizes = count | {FEATURE: extents[FEATURE]}
            elementwise(sizes, of_tile[0], formulas.epilogue, [sums, *of_tile[1:]])


def _stage(
    room: dict[str, int], sizes: dict[str, int], formula: Formula, sources: list[View], floats: View
) -> None:
    """As rows along the first axis of `room`, which zeros fill up."""
    for _ in when(is_less(run_time(prod(sizes.values())), prod(room.values()))):
        _clear(floats, 0, prod(room.values()) // floats.stride(KEY))
    (outer, _), (inner, length) = room.items()
    elementwise(sizes, floats.laid_out({outer: length, inner: 1}), formula, sources)


def _round_rows(words: Words, rows: int, floats: View, result: View) -> None:
    extents = dict.fromkeys("ndhg", 1) | {"w": rows, "c": words.steps.block}
    image = floats.laid_out({"w": words.steps.block, "c": 1})
    in_parallel(1, round_pixels, 1, words, extents, image, None, result)


@routine
def _scale_keys(words: Words, features: int, floats: View, scales: View) -> None:
    """Divides each key's values by its scale. If one is not finite, only that scale shows it."""
    lanes = floats.stride(KEY)
    vectors, zero = words.steps.block // lanes, constant(0, "f32", lanes)
    for vector in loop(0, vectors):

        def measure(feature: Ix, sizes: Values, vector: Ix = vector) -> Values:
            own = _load(floats, feature * vectors + vector)
            return [extreme("max", larger(subtract(zero, own), own), sizes[0])]

        (largest,) = fold(0, features, 1, [zero], measure)
        # With a step to spare, no rounding takes a feature's own scale above 1.
        scale = multiply(largest, like(zero, 1 / (words.most_image_step - 1)))
        scale = at_least(scale, words.least_scale)
        _store(scales, vector, scale)
        inverse = divide(like(zero, 1), scale)
        for feature in loop(0, features):
            row = feature * vectors + vector
            _store(floats, row, where_positive(inverse, multiply(_load(floats, row), inverse)))


@routine
def _round_queries(words: Words, floats: View, result: View) -> None:
    def measure(row: Ix, sizes: Values) -> Values:
        size = larger(own := _load(floats, row), subtract(like(own, 0), own))
        return [extreme("max", size, sizes[0]), add(size, sizes[1])]

    zero = constant(0, "f32", floats.stride(KEY))
    largest, total = fold(0, words.steps.block, 1, [zero, zero], measure)
    _store(result, 0, _round_columns(words, floats, largest, total, result, is_signed=True))


def _round_columns(
    words: Words, floats: View, largest: Value, total: Value, result: View, *, is_signed: bool
) -> Value:
    """Each lane's rows as a block of weights, but for their scale, which it returns."""
    instruction, lanes = words.instruction, floats.stride(KEY)
    most_step, most_total = words.weight_limits
    assert instruction
    limits = (multiply(x, like(x, 1 / n)) for x, n in ((largest, most_step), (total, most_total)))
    scale = at_least(extreme("max", *limits), words.least_scale)
    inverse, header = divide(like(scale, 1), scale), len(words.weight_header)

    def word_at(word: Ix, *, is_paired: bool) -> Value:
        """In a paired one, a negative low half borrows from the high one."""
        rounded = (fma(_load(floats, 2 * word + i), inverse, like(scale, ROUNDER)) for i in (0, 1))
        low, high = (as_bits(each, "i32") for each in rounded)
        joined = add(multiply(high, like(high, 1 << 16)), add(low, like(low, -_ROUNDER_BITS)))
        if not is_paired and is_signed:
            joined = add(joined, _borrowed(joined))
        _store(result, word + header, as_bits(joined, "f32"))
        return joined

    def pair(number: Ix, products: Values) -> Values:
        a, b = (word_at(2 * number + i, is_paired=True) for i in (0, 1))
        return [
            dot(instruction, add(a, like(a, words.lift)), add(b, like(b, words.lift)), products[0])
        ]

    if words.is_paired:
        lifts = constant(int(np.int64(-words.pairs * words.lift**2).astype(np.int32)), "i32", lanes)
        (products,) = fold(0, words.pairs, 1, [lifts], pair)
        _store(result, 1, as_bits(subtract(like(products, 0), products), "f32"))
    for word in loop(2 * words.pairs, words.steps.block // 2):
        word_at(word, is_paired=False)
    return scale


@routine
def _attend(
    scoring: tuple[Formula, bool, bool, int, int],
    by_depth: Words,
    by_keys: Words,
    span: tuple[Ix, ...],
    parts: list[View],
    sources: dict[int, View],
) -> None:
    """Leaves the weighted means of the values in the sums."""
    keys, values, queries, weights, sums, products, scores, scales = parts
    (score, zeroes_nan, may_hide, live, features), (first_key, last_key) = scoring, span
    lanes, block = scores.stride(KEY), by_keys.steps.block
    rows, zero = current_frame().isa.registers // 2, constant(0, "f32", lanes)
    lowest, products = like(zero, LOWEST), scores if len(score) == 1 else products
    _clear(sums, 0, features)

    def one_block(start: Ix, state: Values) -> Values:
        hidden, count = most(0, first_key - start), least(block, last_key - start)
        for key in loop(0, count, rows):
            found = _multiplied(by_depth, keys.at(w=start + key), queries, [zero] * rows)
            for row, product in enumerate(found):
                _store(products, key + row, product)
        if len(score) > 1:
            is_by_query = any(view.stride(QUERY) for view in sources.values())
            sizes = {KEY: as_size(count, "keys", block), QUERY: live if is_by_query else lanes}
            inputs = [
                sources.get(i, products).at({KEY: start if i else 0})
                for i in range(1 + max(sources, default=0))
            ]
            elementwise(sizes, scores, score, inputs)

        def weigh(key: Ix, totals: Values) -> Values:
            """The total of the weights, and the total and the largest of what is to be rounded."""
            weight = decay(subtract(_load(scores, key), own_top))
            if not may_hide:
                _store(scores, key, weight)
                return [total := add(weight, totals[0]), total, like(zero, 1)]
            scaled = multiply(weight, scales.at({KEY: start + key}).load("", lanes, lanes))
            _store(scores, key, scaled)
            return [add(weight, totals[0]), add(scaled, totals[1]), larger(scaled, totals[2])]

        def grow(key: Ix, tops: Values) -> Values:
            return [larger(_load(scores, least(key + i, count - 1)), x) for i, x in enumerate(tops)]

        # The weights are shares of the block's own largest, so that a faint block keeps its bits.
        top = larger(own_top := larger(*fold(hidden, count, 2, [lowest] * 2, grow)), state[0])
        total, to_round, largest = fold(hidden, count, 1, [zero] * 3, weigh)
        earlier, own = (decay(subtract(each, top)) for each in (state[0], own_top))
        _clear(scores, 0, hidden)
        _clear(scores, count, block)
        scale = _round_columns(by_keys, scores, largest, to_round, weights, is_signed=False)
        _store(weights, 0, multiply(scale, own))
        for feature in loop(0, features, rows):
            so_far = [multiply(_load(sums, feature + row), earlier) for row in range(rows)]
            found = _multiplied(by_keys, values.at(b=start // block, w=feature), weights, so_far)
            for row, each in enumerate(found):
                _store(sums, feature + row, each)
        return [top, fma(state[1], earlier, multiply(total, own))]

    _, total = fold(first_key // block * block, last_key, block, [lowest, zero], one_block)
    (total,) = either(is_less(0, last_key), lambda: [total], [like(zero, 1)])
    inverse = reciprocal(total)
    for feature in loop(0, features):
        mean = multiply(_load(sums, feature), inverse)
        _store(sums, feature, where_positive(total, mean) if zeroes_nan else mean)


def _multiplied(words: Words, rows: View, columns: View, totals: Values) -> Values:
    products = [Product(0, row, {"w": row}, {}, 0) for row in range(len(totals))]
    shape = TileShape("f32", "k", columns.stride("j"), {}, {}, {"c": 2})
    return Block(words, shape, products, Operands(rows, columns)).added_to(totals)


def _borrowed(word: Value) -> Value:
    """What a negative low half took from the high one."""
    return multiply(op("arith.andi", word.type, word, like(word, 1 << 15)), like(word, 2))


def _load(view: View, row: Ix) -> Value:
    lanes = lanes_of(current_frame().isa)
    return (view + row * lanes).load(QUERY, lanes, lanes)


def _store(view: View, row: Ix, value: Value) -> None:
    lanes = lanes_of(current_frame().isa)
    (view + row * lanes).store(value, QUERY, lanes)


def _clear(view: View, first: Ix, stop: Ix) -> None:
    for row in loop(first, stop):
        _store(view, row, constant(0, "f32", lanes_of(current_frame().isa)))
