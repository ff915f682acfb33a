"""Comparisons that treat NaN as MLIR does.

TVM's `Max` and `Min` drop a NaN, its simplifier negates comparisons as if there were none, and its
`isnan` keeps a loop from being vectorised. So everything here is a `Select` on an ordered test.
"""

import math
from collections.abc import Callable

from tvm import tirx
from tvm_ffi import structural_map

# Takes the value for where a condition holds, and the value for elsewhere.
Selector = Callable[[tirx.Expr, tirx.Expr], tirx.Expr]
_Order = Callable[[tirx.Expr, tirx.Expr], tirx.Expr]

_ORDERS = (tirx.EQ, tirx.GT, tirx.GE, tirx.LT, tirx.LE, tirx.NE)
_ORDERED, _FIRST_UNORDERED = 7, 8


def keeping_nan(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """A `PrimFunc` whose maxima and minima of floats are NaN if either operand is."""

    def rewritten(node: tirx.Expr) -> tirx.Expr:
        if "float" not in str(node.ty):
            return node
        beats = tirx.GT if isinstance(node, tirx.Max) else tirx.LT
        kept, other = (node.b, node.a) if _is_number(node.a) else (node.a, node.b)
        # Against a constant this is the one instruction that it was before.
        return _if_number(other, tirx.Select(beats(other, kept), other, kept), other)

    return structural_map(function, ((tirx.Max, tirx.Min), rewritten))


def extreme_number(beats: _Order, a: tirx.Expr, b: tirx.Expr) -> tirx.Expr:
    """The larger or smaller one, passing over a NaN."""
    a, b = (b, a) if _is_number(a) else (a, b)
    return _if_number(b, tirx.Select(beats(a, b), a, b), a)


def comparison(predicate: int, a: tirx.Expr, b: tirx.Expr) -> Selector:
    """MLIR numbers them: false, six ordered tests, ordered, six unordered, unordered, true."""
    if predicate >= _FIRST_UNORDERED:
        opposite = comparison(_opposite(predicate), a, b)
        return lambda holds, fails: opposite(fails, holds)

    def choice(holds: tirx.Expr, fails: tirx.Expr) -> tirx.Expr:
        if predicate == 0:
            return fails
        if predicate == _ORDERED:
            return _if_number(a, _if_number(b, holds, fails), fails)
        chosen = tirx.Select(_ORDERS[predicate - 1](a, b), holds, fails)
        # TVM would fold the comparison of a value with itself.
        return _if_number(a, chosen, fails) if a.same_as(b) else chosen

    return choice


def _opposite(predicate: int) -> int:
    return (6, 5, 4, 3, 2, 1, _ORDERED, 0)[predicate - _FIRST_UNORDERED]


def _is_number(value: tirx.Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and not math.isnan(value.value)


def _if_number(value: tirx.Expr, then: tirx.Expr, otherwise: tirx.Expr) -> tirx.Expr:
    if _is_number(value):
        return then
    return tirx.Select(value >= tirx.const(-math.inf, value.ty.dtype), then, otherwise)
