"""Winograd's minimal filtering along one axis, built by Cook-Toom interpolation.

`outputs = A [(G taps) * (B inputs)]`. A strided filter is split into its phases, which are
unit-stride filters of fewer taps, and whose products are summed like further channels.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from math import prod

from tilestep.schedules.conv.problem import Window, ceil_div

Matrix = tuple[tuple[Fraction, ...], ...]

# More points than this miss the f32 error bound.
MAX_POINTS = 8
# The finite points for each count. Pairs of opposite sign share most of their arithmetic.
_FINITE_POINTS = (
    "",
    "0",
    "1 -1",
    "0 1 -1",
    "0 1 -1 2",
    "0 1 -1 2 -2",
    "1 -1 2 -2 1/2 -1/2",
    "0 1 -1 2 -2 1/2 -1/2",
)


@dataclass(frozen=True)
class Filtering:
    window: Window
    outputs: int

    @property
    def phases(self) -> int:
        return min(self.window.stride, self.window.kernel)

    @property
    def taps(self) -> int:
        """Of the longest phase."""
        return ceil_div(self.window.kernel, self.window.stride)

    @property
    def long_phases(self) -> int:
        """The others lack the last tap, so they add nothing at the last point, infinity."""
        return self.window.kernel - (self.taps - 1) * self.window.stride

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.window.out, self.outputs)

    @property
    def products(self) -> int:
        return (self.points - 1) * self.phases + self.long_phases

    @property
    def safe_depth(self) -> int:
        """Rounding grows with the channels summed. Up to this many it takes half the f32 bound."""
        return {7: 256, 6: 1024}.get(self.outputs, 4096) if self.points == MAX_POINTS else 4096

    @cached_property
    def _finite(self) -> list[Fraction]:
        return [Fraction(point) for point in _FINITE_POINTS[self.points - 1].split()]

    @cached_property
    def input_matrix(self) -> Matrix:
        rows = [
            [*_polynomial([q for q in self._finite if q != p]), Fraction(0)] for p in self._finite
        ]
        return tuple(map(tuple, [*rows, _polynomial(self._finite)]))

    @cached_property
    def filter_matrix(self) -> Matrix:
        rows = [
            tuple(p**j / prod(p - q for q in self._finite if q != p) for j in range(self.taps))
            for p in self._finite
        ]
        return (*rows, tuple(Fraction(j == self.taps - 1) for j in range(self.taps)))

    @cached_property
    def output_matrix(self) -> Matrix:
        return tuple(
            (*(p**i for p in self._finite), Fraction(i == self.outputs - 1))
            for i in range(self.outputs)
        )

    def phase_matrix(self, phase: int) -> Matrix:
        """The filter matrix of one phase, over all taps of the kernel."""
        places = [divmod(tap, self.window.stride) for tap in range(self.window.kernel)]
        return tuple(
            tuple(row[tap] if own == phase else Fraction(0) for tap, own in places)
            for row in self.filter_matrix
        )


def longest_sum(rows: Filtering, columns: Filtering) -> int:
    """The channels to sum in one run. A larger tile magnifies the rounding of its sums more."""
    points = rows.points * columns.points
    return 128 if points >= 48 else 256 if points >= 25 else 1024


def phases_at(rows: Filtering, columns: Filtering, i: int, j: int) -> list[tuple[int, int]]:
    """The phases that are multiplied at point (i, j), in the order in which they are stored."""
    if i == rows.points - 1:
        phases = [(a, b) for a in range(rows.long_phases) for b in range(columns.phases)]
        is_corner = j == columns.points - 1 and rows.long_phases == 1
        return phases[: columns.long_phases] if is_corner else phases
    if j == columns.points - 1:
        return [(a, b) for b in range(columns.long_phases) for a in range(rows.phases)]
    return [(a, b) for a in range(rows.phases) for b in range(columns.phases)]


def _polynomial(roots: list[Fraction]) -> list[Fraction]:
    """Coefficients of the monic polynomial with these roots, lowest power first."""
    terms = [Fraction(1)]
    for root in roots:
        terms = [
            a - root * b for a, b in zip([Fraction(0), *terms], [*terms, Fraction(0)], strict=True)
        ]
    return terms
