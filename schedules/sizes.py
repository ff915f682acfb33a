"""Sizes that are known only at run time, as polynomials in unknowns.

Arithmetic keeps one form for each, so `a == b` says that two sizes are provably equal:

    (w + 2 - 3) // 2 + 1 == (w - 1) // 2 + 1        (w // 2) // 2 == w // 4

`<` and `>` answer as if every unknown were large. That suits a choice of speed, and a question
such as "may it be more than 1?". For a fact that a result depends on, ask `is_at_most`.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import gcd, prod
from typing import TYPE_CHECKING, Any

from tilestep.schedules.polynomials import exactly_over, plus, times

_LARGE = 1 << 24
_MENTION = re.compile(r"‹(\w+)~")

# A size stands wherever an int does. It is none at run time, so that it cannot pass for a constant.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


@dataclass(frozen=True)
class Unknown:
    name: str
    typical: int  # the value that code is tuned for

    def __repr__(self) -> str:
        return f"‹{self.name}~{self.typical}›"


@dataclass(frozen=True)
class Quotient:
    """Rounded down."""

    dividend: Size
    divisor: int

    def __repr__(self) -> str:
        return f"({self.dividend!r})//{self.divisor}"


Product = tuple[Unknown | Quotient, ...]


class Size(_Integer):
    """Never a constant: arithmetic that comes out as one gives a plain `int`."""

    terms: Mapping[Product, int]

    def value(self, of: Callable[[Unknown], int]) -> int:
        def factor(part: Unknown | Quotient) -> int:
            return (
                of(part) if isinstance(part, Unknown) else part.dividend.value(of) // part.divisor
            )

        return sum(n * prod(map(factor, product)) for product, n in self.terms.items())

    @cached_property
    def _text(self) -> str:
        return "+".join("*".join(map(repr, (n, *product))) for product, n in self.terms.items())

    @cached_property
    def _large(self) -> int:
        return self.value(lambda unknown: _LARGE * max(1, unknown.typical))

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self._text == other._text

    def __bool__(self) -> bool:
        return True

    def __lt__(self, other: float) -> bool:
        return self._large < other

    def __gt__(self, other: float) -> bool:
        return self._large > other

    def __le__(self, other: float) -> bool:
        return self._large <= other

    def __ge__(self, other: float) -> bool:
        return self._large >= other

    def __add__(self, other: int) -> int:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _polynomial(plus(self.terms, _terms_of(other)))

    def __mul__(self, other: int) -> int:
        if not isinstance(other, int | Size):
            return NotImplemented
        return _polynomial(times(self.terms, _terms_of(other), repr))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other if isinstance(other, int | Size) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, divisor: int) -> int:
        """By a positive constant."""
        if not isinstance(divisor, int):
            return NotImplemented
        whole = _polynomial({product: n // divisor for product, n in self.terms.items()})
        rest = self - whole * divisor
        if not isinstance(rest, Size):
            return whole
        constant = rest.terms.get((), 0)
        ((inner, *others), n), *more = (term for term in rest.terms.items() if term[0])
        if isinstance(inner, Quotient) and n == 1 and not others and not more:
            return whole + (inner.dividend + constant * inner.divisor) // (inner.divisor * divisor)
        common = gcd(divisor, *(n for product, n in rest.terms.items() if product))
        if common > 1:
            return whole + rest // common // (divisor // common)
        return whole + _polynomial({(Quotient(rest, divisor),): 1})

    def __mod__(self, divisor: int) -> int:
        return self - self // divisor * divisor


def unknown(name: str, typical: int) -> int:
    return _polynomial({(Unknown(name, typical),): 1})


def is_open(*sizes: object) -> bool:
    """Whether any of them is known only at run time."""
    return Size in map(type, sizes)


def typical(size: int) -> int:
    return size.value(lambda each: each.typical) if isinstance(size, Size) else size


def unknowns_in(value: object) -> list[str]:
    """The names of all that a value mentions, however deeply."""
    return list(dict.fromkeys(_MENTION.findall(value if isinstance(value, str) else repr(value))))


def is_at_most(a: int, b: int) -> bool:
    """Whether `a <= b` is sure, whatever the unknowns are."""
    if not isinstance(excess := a - b, Size):
        return excess <= 0
    terms: dict[Product, Fraction] = {p: Fraction(n) for p, n in excess.terms.items()}
    while rounded := next((p for p in terms if len(p) == 1 and isinstance(p[0], Quotient)), None):
        (quotient,), n = rounded, terms.pop(rounded)
        assert isinstance(quotient, Quotient)
        bound = quotient.dividend - (quotient.divisor - 1) * (n < 0)
        for product, m in _terms_of(bound).items():
            terms[product] = terms.get(product, 0) + n * m / quotient.divisor
    return terms.pop((), 0) < 1 and not any(terms.values())


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """None unless nothing remains, whatever the unknowns are."""
    terms = exactly_over(_terms_of(dividend), _terms_of(divisor), repr)
    return None if terms is None else _polynomial(terms)


def _terms_of(size: int) -> Mapping[Product, int]:
    return size.terms if isinstance(size, Size) else {(): size} if size else {}


def _rank(term: tuple[Product, int]) -> Any:
    return len(term[0]), repr(term[0])


def _polynomial(terms: Mapping[Product, int]) -> int:
    kept = dict(sorted((term for term in terms.items() if term[1]), key=_rank))
    if not any(kept):
        return kept.get((), 0)
    size = Size()
    size.terms = kept
    return size
