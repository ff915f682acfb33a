"""What one more run of a task is expected to cost at each depth, in seconds of the search."""

from statistics import fmean

from tilestep.search.models.forecast import RunDepth
from tilestep.search.trial import History

# Until runs have shown better: choosing and compiling a candidate, and the calls that time it.
_PREPARATION, _CALLS = 0.15, 4
_OF_PREPARATION: dict[RunDepth, float] = {"band": 1.2, "tile": 0.5}
_COMPILING = 0.6  # of the preparation
_REMEMBERED = 7
_LEAST = 1e-3


def prices(history: History) -> dict[RunDepth, float]:
    """Partial depths are left out where compiling, not running, is what makes a trial dear."""
    assert history.best is not None
    running = _CALLS * history.best[1].seconds
    guesses: dict[RunDepth, float] = {"whole": _PREPARATION + running}
    if running > _PREPARATION / 2:
        guesses |= {depth: share * _PREPARATION for depth, share in _OF_PREPARATION.items()}
    runs = [trial for trial in history.trials if trial.kind != "race"]
    # The first run at a depth also paid for buffers, the reference or the rival's part.
    paid = {d: [t.cost for t in runs if (t.depth or "whole") == d][1:] for d in guesses}
    return {d: max(_LEAST, fmean([guess, *paid[d][-_REMEMBERED:]])) for d, guess in guesses.items()}


def once_compiled(price: float) -> float:
    """What is left of a run's price after a builder has compiled it."""
    return price - _COMPILING * min(price, _PREPARATION)
