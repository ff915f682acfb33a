"""The arithmetic of integer polynomials, whatever their factors are.

The ONNX importer's factors are its scalars, and the graph reader's are the unknowns of `sizes.py`.
Each passes the `key` that puts the factors of a product in their one order.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import TypeVar

_Factor = TypeVar("_Factor")
# Each product of factors, and its coefficient, which is never 0.
Polynomial = Mapping[tuple[_Factor, ...], int]
_Key = Callable[[_Factor], str | bytes]


def plus(a: Polynomial[_Factor], b: Polynomial[_Factor], sign: int = 1) -> Polynomial[_Factor]:
    sums = {product: a.get(product, 0) + sign * b.get(product, 0) for product in (*a, *b)}
    return {product: n for product, n in sums.items() if n}


def times(
    a: Polynomial[_Factor], b: Polynomial[_Factor], key: _Key[_Factor]
) -> Polynomial[_Factor]:
    total: Polynomial[_Factor] = {}
    for left, n in a.items():
        total = plus(total, {tuple(sorted(left + right, key=key)): n * m for right, m in b.items()})
    return total


def exactly_over(
    dividend: Polynomial[_Factor], divisor: Polynomial[_Factor], key: _Key[_Factor]
) -> Polynomial[_Factor] | None:
    """None unless nothing remains, whatever the factors are."""

    def leading(terms: Polynomial[_Factor]) -> tuple[Counter[_Factor], int]:
        product = max(terms, key=lambda each: (len(each), list(map(key, each))))
        return Counter(product), terms[product]

    if not divisor:
        return None
    factors, m = leading(divisor)
    quotient: Polynomial[_Factor] = {}
    while dividend:
        product, n = leading(dividend)
        if n % m or factors - product:
            return None
        step = {tuple((product - factors).elements()): n // m}
        quotient, dividend = plus(quotient, step), plus(dividend, times(step, divisor, key), -1)
    return quotient
