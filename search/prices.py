"""What one more run of a task is expected to cost, in seconds of the search."""

from dataclasses import dataclass
from statistics import fmean

from tilestep.search.trial import History

# Until runs have shown better: choosing and compiling a candidate, and the calls that time it.
_PREPARATION, _CALLS, _BAND = 0.15, 4, 0.01
_COMPILING = 0.6  # of the preparation
_REMEMBERED, _REMEMBERED_BANDS = 7, 40
_LEAST = 1e-3


@dataclass(frozen=True)
class Prices:
    whole: float
    new_band: float  # whose kernel must be compiled first
    band: float


def prices(history: History) -> Prices:
    new, known = ([r.cost for r in history.partial_runs if r.is_new is x] for x in (True, False))
    # Those that a builder had compiled cost less than the next will.
    new_band = max(_COMPILING * _PREPARATION, _mean(_PREPARATION, new[-_REMEMBERED:]))
    return Prices(whole_price(history), new_band, _mean(_BAND, known[-_REMEMBERED_BANDS:]))


def whole_price(history: History) -> float:
    """The first whole run is left out, as it also paid for the buffers and the reference."""
    guess = _PREPARATION + _CALLS * history.best_seconds
    return _mean(guess, history.whole_costs[1:][-_REMEMBERED:])


def once_compiled(price: float) -> float:
    """What is left of a run's price after a builder has compiled it."""
    return price - _COMPILING * min(price, _PREPARATION)


def _mean(guess: float, paid: list[float]) -> float:
    return max(_LEAST, fmean([guess, *paid]))
