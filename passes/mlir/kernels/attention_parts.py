"""What both attention kernels share: the axes, the formulas, and the keys that a mask leaves."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

import numpy as np
from mlir import ir
from mlir.dialects import scf

from tilestep.passes.mlir.kernels.arithmetic import Test, compare, first, like, reduced, select
from tilestep.passes.mlir.kernels.builder import (
    Index,
    Ix,
    Value,
    Values,
    both,
    choose,
    constant,
    current_frame,
    either,
    fold,
    is_less,
    least,
    most,
    negated,
    op,
    run_time,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.attention.problem import DEPTH, FEATURE, GROUP, KEY, QUERY
from tilestep.schedules.attention.tiling import lanes_of
from tilestep.schedules.formula import Formula, inputs_of

LOWEST = float(np.finfo(np.float32).min)
# Beside a key whose mask is above the second, one whose mask is at most the first weighs nothing.
_HIDDEN, _SHOWN = -1e38, -1e30


@dataclass(frozen=True)
class Formulas:
    """In each, input i is source i - 1. Input 0 is a product's sum, in `score` and `epilogue`."""

    query: Formula
    key: Formula
    value: Formula
    score: Formula
    epilogue: Formula
    zeroes_nan: bool  # whether a query whose weights are NaN, as all masked ones are, gives zeros
    slope: float | None = None  # of the score in the product, if products may be paired
    mask: Formula | None = None  # the score, less all that comes from the product


def heads_of(extents: Mapping[str, int]) -> dict[str, int]:
    return {a: n for a, n in extents.items() if a not in (GROUP, QUERY, KEY, DEPTH, FEATURE)}


def read_by(formula: Formula | None, views: Sequence[View]) -> dict[int, View]:
    """Its sources by their inputs' numbers, of views that begin with the result."""
    return {i: views[i] for i in inputs_of(formula or ()) if i}


def live_keys(
    mask: Formula | None, sources: dict[int, View], keys: int, rows: Mapping[str, Ix]
) -> tuple[Ix, Ix]:
    """The first key that any of these rows of scores sees, and the one after the last.

    A row that sees none takes all: the lowest finite mask still leaves it their mean.
    """
    if mask is None:
        return 0, keys
    varying = [axis for axis in rows if any(view.stride(axis) for view in sources.values())]

    def widened(axes: list[str], sources: dict[int, View], ends: Values) -> Values:
        if not axes:
            start, stop = _live_in_row(mask, sources, keys)
            return [value_of(least(start, Index(ends[0]))), value_of(most(stop, Index(ends[1])))]

        def one(index: Ix, ends: Values) -> Values:
            moved = {i: view.at({axes[0]: index}) for i, view in sources.items()}
            may_grow = is_less(Index(ends[1]) - Index(ends[0]), keys)
            return either(may_grow, lambda: widened(axes[1:], moved, ends), ends)

        return fold(0, rows[axes[0]], 1, ends, one)

    ends = [value_of(keys), value_of(0)]
    start, stop = either(is_less(0, keys), lambda: widened(varying, sources, ends), ends)
    return Index(start), Index(stop)


def _live_in_row(mask: Formula, sources: dict[int, View], keys: int) -> tuple[Ix, Ix]:
    """It searches from both ends, so a mask that hides nothing costs next to nothing."""
    lanes = lanes_of(current_frame().isa)
    last = run_time(keys - 1) // lanes

    def values(vector: Ix) -> Value:
        start = vector * lanes
        valid = run_time(least(lanes, run_time(keys) - start))
        read = emit_formula(
            mask, lambda i: sources[i].at({KEY: start}).load(KEY, lanes, valid), lanes
        )
        return first(read, valid, -inf)

    def above(values: Value, bound: float) -> Value:
        return compare(Test.UNORDERED_GREATER, values, like(values, bound))

    def is_hidden(vector: Ix) -> Value:
        return negated(reduced("or", above(values(vector), _HIDDEN)))

    def lane(kind: str, values: Value, otherwise: int) -> Ix:
        numbers = ir.DenseElementsAttr.get(np.arange(lanes, dtype="i4"), type=type_of("i32", lanes))
        places = op("arith.constant", numbers.type, value=numbers)
        found = select(above(values, _HIDDEN), places, constant(otherwise, "i32", lanes))
        return Index(op("arith.index_cast", type_of("index"), reduced(kind, found)))

    high = last - _count_while(last, lambda n: is_hidden(last - n))
    low, at_end = _count_while(high, is_hidden), values(high)
    sees = reduced("or", above(at_end, _SHOWN))
    start, stop = (
        low * lanes + lane("minsi", values(low), lanes),
        high * lanes + lane("maxsi", at_end, 0),
    )
    return choose(sees, start, 0), choose(sees, stop + 1, keys)


def _count_while(limit: Ix, holds: Callable[[Index], Value]) -> Index:
    """From 0 up, to `limit` at most, for which it is asked too."""
    index = type_of("index")
    emitted = scf.WhileOp([index], [value_of(0)])
    test, step = (region.blocks.append(index) for region in (emitted.before, emitted.after))
    with ir.InsertionPoint(test):
        count = Index(test.arguments[0])
        scf.ConditionOp(both(is_less(count, limit), holds(count)), [count.base])
    with ir.InsertionPoint(step):
        scf.YieldOp([value_of(Index(step.arguments[0]) + 1)])
    return Index(emitted.results[0])
