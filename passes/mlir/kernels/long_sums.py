"""Sums in stretches. One run of n equal terms in f32 may be off by n × 2e-8 of its total."""

from collections.abc import Callable

from tilestep.passes.mlir.kernels.arithmetic import add, like
from tilestep.passes.mlir.kernels.builder import Ix, Values, fold, least
from tilestep.schedules.conv.problem import MOST_ELEMENTS, round_up
from tilestep.schedules.sizes import is_open

_STRETCH = 512  # terms, or totals of shorter stretches

# Takes so many trips from a first one on, and adds them to the totals.
AddTrips = Callable[[Ix, Ix, Values], Values]


def at_most(count: int) -> int:
    return MOST_ELEMENTS if is_open(count) else count


def stretches_for(trips: int, terms: int, unit: int = 1) -> list[int]:
    """Their lengths, longest first, for up to so many trips of so many terms each."""
    shortest = round_up(max(1, _STRETCH // terms), unit)
    return [length for length in (shortest * _STRETCH, shortest) if length < trips]


def in_stretches(
    count: Ix,
    lengths: list[int],
    totals: Values,
    run: AddTrips,
    neutrals: Values | None = None,
    join: Callable[[Values, Values], Values] = lambda a, b: list(map(add, a, b)),
) -> Values:
    """Each stretch starts from zeros, or from the `neutrals`, and is then joined to the totals."""

    def cover(first: Ix, count: Ix, totals: Values, lengths: list[int]) -> Values:
        if not lengths:
            return run(first, count, totals)
        length, *shorter = lengths
        is_even = isinstance(count, int) and count % length == 0

        def stretch(start: Ix, totals: Values) -> Values:
            own = length if is_even else least(length, count - start)
            fresh = neutrals or [like(total, 0) for total in totals]
            return join(cover(first + start, own, fresh, shorter), totals)

        return fold(0, count, length, totals, stretch)

    return cover(0, count, totals, lengths)
