"""Winograd's minimal filtering along one axis, built by Cook-Toom interpolation.

`outputs = A [(G taps) * (B inputs)]`. A strided filter is split into its phases, which are
unit-stride filters of fewer taps, and whose products are summed like further channels.

A tile that the image's edge cuts short needs fewer points. If it takes some of the whole tile's, it
shares their weights, and is left out of the products at the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import product
from math import prod

from tilestep.schedules.conv.blocks import Block
from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.family import ConvFamily, nest_of
from tilestep.schedules.conv.nest import Work
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Task, Window, ceil_div
from tilestep.schedules.conv.transformed import Matrix, TransformedNest
from tilestep.schedules.schedule import Schedule, Syntax
from tilestep.schedules.sizes import is_open, typical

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
_MOST_VARIANTS, _MOST_TRIMMED = 10, 4
_WORTH_TRIMMING = 0.95  # the share of the products that is left
_LEAST_SUMS = 8  # in a register tile that keeps the FMA units busy
_KEPT_GAIN = 0.6  # of the products that are saved, as lower register tiles run less well


@dataclass(frozen=True)
class Winograd(Algorithm):
    """Compute tiles of `height × width` outputs with fewer multiplications.

    The tiles of all images are numbered along the axis `t`, which replaces `n`, `h` and `w`.
    """

    family = "winograd"
    height: int
    width: int

    def __str__(self) -> str:
        return f"winograd({self.height},{self.width})"


@dataclass(frozen=True)
class TrimmedWinograd(Winograd):
    """As `Winograd`, and the last row and column of tiles compute only the outputs that exist."""

    least_gain = 0.06  # each shape of tile has transforms of its own

    def __str__(self) -> str:
        return f"trimmed_winograd({self.height},{self.width})"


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
    def gap(self) -> int:
        """Between a tile's outputs. So many tiles interleave, and each sees an undilated filter."""
        return self.window.dilation if self.window.kernel > 1 else 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.window.out, self.outputs * self.gap) * self.gap

    @property
    def last_start(self) -> int:
        """The first output of the last tile."""
        return (self.tiles - self.gap) * self.outputs + self.gap - 1

    @property
    def places(self) -> Sequence[int]:
        """Where each of its points is stored."""
        return range(self.points)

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


@dataclass(frozen=True)
class PartFiltering(Filtering):
    """Of fewer outputs than `whole`, on the first of its points and infinity, with its weights."""

    whole: Filtering

    @cached_property
    def _finite(self) -> list[Fraction]:
        return self.whole._finite[: self.points - 1]

    @cached_property
    def output_matrix(self) -> Matrix:
        """It undoes the weights' division by the distances to the points that are left out."""
        left_out = self.whole._finite[self.points - 1 :]
        factors = [*(prod(p - q for q in left_out) for p in self._finite), 1]
        return tuple(
            tuple(x * factor for x, factor in zip(row, factors, strict=True))
            for row in super().output_matrix
        )


class LastFiltering(PartFiltering):
    """The last tile of `whole`, among whose points its own are stored."""

    @property
    def last_start(self) -> int:
        return self.whole.last_start

    @property
    def places(self) -> Sequence[int]:
        return *range(self.points - 1), self.whole.points - 1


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


class WinogradNest(TransformedNest):
    @cached_property
    def filterings(self) -> tuple[Filtering, Filtering]:
        assert isinstance(self.algorithm, Winograd)
        _, rows, columns = self.problem.windows
        return Filtering(rows, self.algorithm.height), Filtering(columns, self.algorithm.width)

    @cached_property
    def extents(self) -> dict[str, int]:
        tiles = self.problem.batch * prod(f.tiles for f in self.filterings)
        return {"t": tiles, "k": self.problem.filters}

    @cached_property
    def points(self) -> tuple[int, int]:
        return self.filterings[0].points, self.filterings[1].points

    @cached_property
    def last_filterings(self) -> tuple[Filtering, Filtering]:
        """Of the last row of tiles, and of the last column."""
        return self.filterings

    @property
    def transforms(self) -> tuple[Algorithm, Window, Window]:
        rows, columns = (replace(each.window, out=each.outputs) for each in self.filterings)
        return Winograd(rows.out, columns.out), rows, columns

    def phases(self, i: int, j: int) -> int:
        return len(phases_at(*self.filterings, i, j))

    @property
    def longest_sum(self) -> int:
        return longest_sum(*self.filterings)

    @property
    def is_accurate(self) -> bool:
        """With room to spare: a first guess is not measured, and other data may round worse."""
        return all(self.phases(0, 0) * self.channels <= f.safe_depth for f in self.filterings)

    def follows_blocks(self, plan: Plan, block: Block) -> bool:
        if block.axis == "c":
            return block.size == self.task.target.lanes(self.problem.compute)
        return plan.has_vectors_of(block)

    def type_objection(self) -> str | None:
        return None if self.problem.compute in ("f32", "f64") else "integer sums must be exact"

    def objection(self) -> str | None:
        problem = self.problem
        depth, *windows = problem.windows
        if problem.weights is None or problem.groups > 1 or depth.reach > 1 or depth.is_padded:
            return "it is for dense 1-d and 2-d convolutions"
        if reason := self.type_objection():
            return reason
        if any(w.spread > 1 for w in windows):
            return "the convolution is transposed"
        if any(f.gap > 1 and f.window.stride > 1 for f in self.filterings):
            return "the convolution is both dilated and strided"
        if all(w.kernel <= w.stride for w in windows):
            return "neighbouring outputs share no input, so no multiplication is saved"
        for filtering in self.filterings:
            if filtering.outputs < 1 or filtering.points > MAX_POINTS:
                most = MAX_POINTS + 1 - filtering.taps
                return (
                    f"with this filter a tile holds 1 to {most} outputs a side "
                    "within the error bound"
                )
        return None


class TrimmedNest(WinogradNest):
    @cached_property
    def last_filterings(self) -> tuple[Filtering, Filtering]:
        """An axis that is dilated, or whose size is not known until run time, keeps whole tiles."""

        def last(whole: Filtering) -> Filtering:
            rest = 0 if whole.gap > 1 or whole.window.is_open else whole.window.out % whole.outputs
            return LastFiltering(whole.window, rest, whole) if rest else whole

        return last(self.filterings[0]), last(self.filterings[1])

    @cached_property
    def flops(self) -> int:
        sides = zip(self.filterings, self.last_filterings, strict=True)
        products = prod((whole.tiles - 1) * whole.products + last.products for whole, last in sides)
        return 2 * self.problem.batch * products * self.channels * self.extents["k"]

    @cached_property
    def kinds_of_points(self) -> list[tuple[int, int]]:
        """At typical sizes: the products of a tile at such points, and the tiles that have them."""
        sides = [
            [(last.products, whole.tiles), (whole.products - last.products, whole.tiles - 1)]
            for whole, last in zip(self.filterings, self.last_filterings, strict=True)
        ]
        return [(a * b, typical(self.problem.batch * m * n)) for (a, m), (b, n) in product(*sides)]

    def heights(self, plan: Plan) -> list[int]:
        """Of the register tiles to compile. Any other count of rows takes the next larger."""
        cover = plan.covers["t"]
        count, heights = ceil_div(typical(self.extents["t"]), cover.size), {cover.size}
        for tiles in (tiles for products, tiles in self.kinds_of_points if products):
            heights |= {tiles // count, ceil_div(tiles, count)}
        if count > 2 or is_open(cover.count):  # for blocks that lie mostly in the last row
            heights.add(ceil_div(cover.size, 2))
        return sorted(heights - {0})

    def work(self, plan: Plan) -> Work:
        """Every point takes all passes over its weights, however few tiles it has."""
        tiles, vectors = typical(self.extents["t"]), ceil_div(plan.covers["k"].size, plan.lanes)
        least = min(tiles, typical(plan.covers["t"].count) * _LEAST_SUMS / vectors)
        own = sum(products * max(live, least) for products, live in self.kinds_of_points)
        share = own / (tiles * sum(products for products, _ in self.kinds_of_points))
        return replace(super().work(plan), products=1 - _KEPT_GAIN * (1 - share))


def usable_nests(task: Task, kind: type[Winograd]) -> list[WinogradNest]:
    """One for each size of tile that applies and is accurate, the least work first."""
    problem = task.problem
    sides = [
        [m for m in range(1, min(w.out + 1, MAX_POINTS)) if Filtering(w, m).points <= MAX_POINTS]
        if w.kernel > w.stride
        else [1]
        for w in problem.windows[1:]
    ]
    # Of a tile and its mirror image on a square problem, the wide one reads longer rows.
    is_square = problem.windows[1] == problem.windows[2]
    tiles = [kind(h, w) for h, w in product(*sides) if h * w > 1 and (w >= h or not is_square)]
    nests = [nest for tile in tiles if isinstance(nest := nest_of(task, tile), WinogradNest)]
    usable = (nest for nest in nests if not nest.objection() and nest.is_accurate)
    return sorted(usable, key=lambda nest: nest.flops)


def undominated(by_work: Sequence[WinogradNest], most: int) -> list[WinogradNest]:
    """A tile with more work earns its place only by smaller transformed weights."""
    kept: list[WinogradNest] = []
    for nest in by_work:
        beaten = sum(other.products <= nest.products for other in kept)
        if beaten < 2 and nest.flops < nest.problem.flops:
            kept.append(nest)
    return sorted(kept, key=_estimate)[:most] if len(kept) > most else kept


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    nests = usable_nests(task, Winograd)
    whole = {nest.filterings: nest.flops for nest in nests}
    # The same few whatever the cache holds, so that such tasks can borrow from each other.
    trimmed = usable_nests(replace(task, cold=True), TrimmedWinograd)
    trimmed = [nest for nest in trimmed if nest.flops < _WORTH_TRIMMING * whole[nest.filterings]]
    chosen = undominated(nests, _MOST_VARIANTS) + undominated(trimmed, _MOST_TRIMMED)
    return [nest.algorithm for nest in chosen or nests[:is_forced]]


def _estimate(nest: WinogradNest) -> float:
    return FAMILY.estimate(FAMILY.resolve(nest.task, Schedule((nest.algorithm,)))).seconds


def _nest(task: Task, algorithm: Algorithm) -> WinogradNest:
    kind = TrimmedNest if isinstance(algorithm, TrimmedWinograd) else WinogradNest
    return kind(task, algorithm)


_WORDS = {
    word: Syntax(kind, "[0-9]{1,9},[0-9]{1,9}", f"{word}(4,4)")
    for word, kind in (("winograd", Winograd), ("trimmed_winograd", TrimmedWinograd))
}
FAMILY: ConvFamily = ConvFamily("winograd", _nest, _WORDS, _variants)
