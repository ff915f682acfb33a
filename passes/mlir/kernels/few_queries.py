"""Attention for a few queries, with the lanes along a head's channels.

Keys and values are read where they lie, once for all the heads of a group. Where the threads do not
divide the heads, a head's keys are cut into parts, whose sums a second pass weighs together.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from math import inf, prod

from tilestep.passes.mlir.kernels.arithmetic import (
    add,
    first,
    fma,
    in_every_lane,
    larger,
    multiply,
    select,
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
    Index,
    Ix,
    Value,
    Values,
    as_size,
    choose,
    constant,
    current_frame,
    fold,
    is_equal,
    is_less,
    least,
    loop,
    most,
    run_time,
)
from tilestep.passes.mlir.kernels.elementwise import elementwise, workers_for
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.functions import decay, reciprocal
from tilestep.passes.mlir.kernels.routine import in_parallel, routine
from tilestep.passes.mlir.kernels.shares import share_of, unravelled
from tilestep.passes.mlir.kernels.view import View, shuffle
from tilestep.schedules.attention.problem import DEPTH, FEATURE, GROUP, KEY, QUERY
from tilestep.schedules.attention.tiling import ChannelLanes, lanes_of
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.formula import Formula, identity
from tilestep.schedules.sizes import is_open, typical

_LINE = 16  # elements
_AHEAD = 1024  # elements, by which a prefetch leads its stream
_PART = "part"
# Reads a vector of a key's or a value's channels, from the key and the first channel.
_Channels = Callable[[Ix, int], Value]


def scratch(
    own: ChannelLanes, extents: Mapping[str, int], fewest: int, isa: InstructionSet, threads: int
) -> int:
    """Each worker's own, and then the sums of each part."""
    queries = fewest if is_open(extents[QUERY]) else extents[QUERY]
    units = prod(heads_of(extents).values()) + 2 * threads
    return sum(_parts(own, extents)) * threads + units * queries * extents[GROUP] * _row(extents)


def emit(
    formulas: Formulas,
    own: ChannelLanes,
    extents: dict[str, int],
    views: list[View],
    scratch: View,
    threads: int,
) -> None:
    heads = prod(heads_of(extents).values())
    rows = heads * extents[QUERY] * extents[GROUP]
    workers = workers_for(rows * extents[KEY] * (extents[DEPTH] + extents[FEATURE]) // 8, threads)
    parts: Ix = 1
    if workers != 1:
        divisor = run_time(most(1, heads))
        parts = choose(is_equal(divisor % workers, 0), 1, (divisor + 2 * workers - 1) // divisor)
    of_query = extents[GROUP] * _row(extents)
    layout = {_PART: extents[QUERY] * of_query, QUERY: of_query, GROUP: _row(extents), FEATURE: 1}
    sums = (scratch + sum(_parts(own, extents)) * threads).laid_out(layout)
    in_parallel(
        workers, _few_queries, workers, parts, formulas, own, extents, views, [scratch, sums]
    )
    workers = workers_for(rows * extents[FEATURE], threads)
    in_parallel(workers, _means, workers, parts, formulas, extents, views, sums)


def _row(extents: Mapping[str, int]) -> int:
    """A query's sums are followed by a line with its largest score, and one with its weights."""
    return round_up(extents[FEATURE], _LINE) + 2 * _LINE


def _parts(own: ChannelLanes, extents: Mapping[str, int]) -> list[int]:
    """A worker's queries and weights, and room for a block of keys or values."""
    channels = max(extents[DEPTH], extents[FEATURE])
    queries = own.members * round_up(extents[DEPTH], _LINE)
    return [queries, own.members * own.block, own.block * channels]


def _few_queries(
    worker: Ix,
    workers: Ix,
    parts: Ix,
    formulas: Formulas,
    own: ChannelLanes,
    extents: dict[str, int],
    views: list[View],
    buffers: list[View],
) -> None:
    (scratch, sums), heads, group = buffers, heads_of(extents), extents[GROUP]
    *starts, size = accumulate(_parts(own, extents), initial=0)
    layouts = [{GROUP: round_up(extents[DEPTH], _LINE), DEPTH: 1}, {GROUP: own.block, KEY: 1}, {}]
    mine = [
        (scratch + worker * size + at).laid_out(x) for at, x in zip(starts, layouts, strict=True)
    ]
    whole = group // own.members * own.members
    for unit in loop(*map(run_time, share_of(worker, workers, parts * prod(heads.values())))):
        head, part = unravelled(unit // parts, heads), unit % parts
        for query in loop(0, extents[QUERY]):
            of_query = [view.at(head | {QUERY: query}) for view in views]
            masks = read_by(formulas.mask, of_query)
            start, stop = live_keys(formulas.mask, masks, extents[KEY], {GROUP: group})
            count = run_time(most(0, run_time(stop) - start))
            span = [run_time(count * (part + i) // parts + start) for i in range(2)]
            for begin, end, members in ((0, whole, own.members), (whole, group, group - whole)):
                for member in loop(begin, end, members) if begin < end else ():
                    sizes = {GROUP: members, DEPTH: extents[DEPTH], FEATURE: extents[FEATURE]}
                    result = sums.at({_PART: unit, QUERY: query, GROUP: member})
                    sources = [view.at({GROUP: member}) for view in of_query]
                    register_tile_of_channels(formulas, own, sizes, span, sources, mine, result)


@routine
def register_tile_of_channels(
    formulas: Formulas,
    own: ChannelLanes,
    extents: dict[str, int],
    span: list[Index],
    views: list[View],
    buffers: list[View],
    sums: View,
) -> None:
    """Leaves the weighted sums of these keys' values, their largest score and their weight."""
    (queries, weights, staged), isa = buffers, current_frame().isa
    lanes, members = lanes_of(isa), extents[GROUP]
    depth, features = extents[DEPTH], extents[FEATURE]
    rows, zero = range(members), constant(0, "f32", lanes)
    elementwise({GROUP: members, DEPTH: depth}, queries, formulas.query, views)
    for row in rows:
        for feature in range(0, features, lanes):
            sums.at({GROUP: row, FEATURE: feature}).store(zero, FEATURE, lanes)

    def block(start: Ix, state: Values) -> Values:
        count = least(own.block, span[1] - start)
        here = [view.at({KEY: start}) for view in views]
        last = span[1] - start - 1 if own.prefetches else None
        reader = partial(_reader, here, as_size(count, "keys", own.block), staged, last)
        read_key = reader(formulas.key, DEPTH, depth)

        def score(key: Ix, tops: Values) -> Values:
            valid = least(lanes, count - key)
            places = [least(key + i, count - 1) for i in range(lanes)]
            found = []
            for row, product in enumerate(_products(read_key, places, queries, members, depth)):

                def read(i: int, row: int = row, product: Value = product) -> Value:
                    return (
                        here[i].at({GROUP: row, KEY: key}).load(KEY, lanes, valid) if i else product
                    )

                found.append(first(emit_formula(formulas.score, read, lanes), valid, -inf))
                weights.at({GROUP: row, KEY: key}).store(found[-1], KEY, lanes)
            return list(map(larger, found, tops))

        def weigh(key: Ix, totals: Values) -> Values:
            places = [weights.at({GROUP: row, KEY: key}) for row in rows]
            found = [
                decay(subtract(x.load(KEY, lanes, lanes), tops[r])) for r, x in enumerate(places)
            ]
            for place, weight in zip(places, found, strict=True):
                place.store(weight, KEY, lanes)
            return list(map(add, found, totals))

        tops = [in_every_lane(x, larger) for x in fold(0, count, lanes, state[:members], score)]
        scales = list(map(decay, map(subtract, state[:members], tops)))
        totals = fold(0, count, lanes, [zero] * members, weigh)
        read_value = reader(formulas.value, FEATURE, features)
        widest = lanes * min(8, (isa.registers - 2) // members - 1)
        step = round_up(ceil_div(features, ceil_div(features, widest)), lanes)
        for feature in range(0, features, step):
            channels = range(feature, min(features, feature + step), lanes)
            _add_values(read_value, count, channels, weights, scales, sums)
        return [*tops, *map(fma, state[members:], scales, totals)]

    blank = [constant(LOWEST, "f32", lanes)] * members + [zero] * members
    state = fold(span[0], span[1], own.block, blank, block)
    for row in rows:
        top, total = _notes(sums.at({GROUP: row}), features)
        top.store(state[row], FEATURE, lanes)
        total.store(in_every_lane(state[members + row], add), FEATURE, lanes)


def _notes(sums: View, features: int) -> list[View]:
    return [sums + round_up(features, _LINE) + at for at in (0, _LINE)]


def _reader(
    views: list[View],
    keys: int,
    staged: View,
    last: Ix | None,
    formula: Formula,
    axis: str,
    extent: int,
) -> _Channels:
    """A block whose channels do not lie side by side is turned first. Lanes past the last are 0.

    Reading a first channel also prefetches a later key's, as far as the `last`.
    """
    lanes = lanes_of(current_frame().isa)
    if any(typical(view.stride(axis)) > 1 for view in read_by(formula, views).values()):
        staged = staged.laid_out({KEY: extent, axis: 1})
        elementwise({KEY: keys, axis: extent}, staged, formula, views)
        formula, views, last = identity("f32"), [staged], None

    def read(key: Ix, channel: int) -> Value:
        valid, place = min(lanes, extent - channel), {KEY: key, axis: channel}
        if last is not None and not channel:
            later = least(key + ceil_div(_AHEAD, extent), last)
            for view in (x for x in read_by(formula, views).values() if x.stride(KEY)):
                for line in range(0, extent if view.stride(axis) else 1, _LINE):
                    view.at({KEY: later, axis: line}).prefetch()
        vector = emit_formula(formula, lambda i: views[i].at(place).load(axis, lanes, valid), lanes)
        return vector if valid == lanes else first(vector, valid, 0)

    return read


def _products(
    read_key: _Channels, keys: list[Ix], queries: View, members: int, depth: int
) -> Values:
    """For each member, a vector whose lanes i, i + len(keys) and so on add up to product i."""
    lanes, half = lanes_of(current_frame().isa), len(keys) // 2
    if half:
        a, b = (
            _products(read_key, own, queries, members, depth) for own in (keys[:half], keys[half:])
        )
        kept, crossed = (
            [(i ^ flip) + lanes * bool(i & half) for i in range(lanes)] for flip in (0, half)
        )
        return [add(shuffle(x, y, kept), shuffle(x, y, crossed)) for x, y in zip(a, b, strict=True)]
    totals: Values = []
    for channel in range(0, depth, lanes):
        key, valid = read_key(keys[0], channel), min(lanes, depth - channel)
        own = [
            queries.at({GROUP: r, DEPTH: channel}).load(DEPTH, lanes, valid) for r in range(members)
        ]
        totals = list(map(fma, own, [key] * members, totals)) or [multiply(x, key) for x in own]
    return totals


def _add_values(
    read_value: _Channels, count: Ix, channels: range, weights: View, scales: Values, sums: View
) -> None:
    lanes = lanes_of(current_frame().isa)
    places = [(row, channel) for row in range(len(scales)) for channel in channels]

    def step(key: Ix, totals: Values) -> Values:
        values = {channel: read_value(key, channel) for channel in channels}
        own = [weights.at({GROUP: r, KEY: key}).load("", lanes, lanes) for r in range(len(scales))]
        return [fma(own[r], values[c], x) for (r, c), x in zip(places, totals, strict=True)]

    totals = fold(0, count, 1, [constant(0, "f32", lanes)] * len(places), step)
    for (row, channel), total in zip(places, totals, strict=True):
        place = sums.at({GROUP: row, FEATURE: channel})
        place.store(fma(place.load(FEATURE, lanes, lanes), scales[row], total), FEATURE, lanes)


def _means(
    worker: Ix,
    workers: Ix,
    parts: Ix,
    formulas: Formulas,
    extents: dict[str, int],
    views: list[View],
    sums: View,
) -> None:
    heads, features = heads_of(extents), extents[FEATURE]
    for head in loop(*map(run_time, share_of(worker, workers, prod(heads.values())))):
        own, position = sums.at({_PART: head * parts}), unravelled(head, heads)
        for query in loop(0, extents[QUERY]):
            for member in loop(0, extents[GROUP]):
                _join(own.at({QUERY: query, GROUP: member}), parts, extents, formulas.zeroes_nan)
            result, *sources = (view.at(position | {QUERY: query}) for view in views)
            sizes = {GROUP: extents[GROUP], FEATURE: features}
            elementwise(sizes, result, formulas.epilogue, [own.at({QUERY: query}), *sources])


def _join(sums: View, parts: Ix, extents: Mapping[str, int], zeroes_nan: bool) -> None:
    """Leaves the weighted mean over all parts in the first."""
    lanes = lanes_of(current_frame().isa)
    zero, one = (constant(number, "f32", lanes) for number in (0, 1))

    largest, weight = _notes(sums, extents[FEATURE])

    def of_part(view: View, part: Ix) -> Value:
        return (view + part * sums.stride(_PART)).load(FEATURE, lanes, lanes)

    def weighted(view: View) -> Value:
        def step(part: Ix, total: Values) -> Values:
            return [
                fma(of_part(view, part), decay(subtract(of_part(largest, part), top)), total[0])
            ]

        return fold(0, parts, 1, [zero], step)[0]

    (top,) = fold(
        1, parts, 1, [of_part(largest, 0)], lambda i, x: [larger(of_part(largest, i), x[0])]
    )
    total = select(is_less(0, extents[KEY]), weighted(weight), one)
    inverse = reciprocal(total)
    for feature in loop(0, extents[FEATURE], lanes):
        line = sums.at({FEATURE: feature})
        mean = multiply(weighted(line), inverse)
        line.store(where_positive(total, mean) if zeroes_nan else mean, FEATURE, lanes)
