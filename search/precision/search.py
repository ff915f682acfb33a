"""Tries changes of precision as transactions on the network, until no more fit the tolerance."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, inf, isfinite, log, sqrt
from typing import Literal, Protocol

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.precisions import Attempt
from tilestep.search.precision.beliefs import Beliefs

_MOST_ATTEMPTS = 24
_LEAST_SPEED_UP = 1.02  # of the whole model
# An unseen input is to be this many standard deviations from the tolerance, in logarithms.
_DEVIATIONS, _LEAST_SPREAD = 2.2, 0.1


class Runner(Protocol):
    """Precisions are numbers, one for each layer. 0 is f32."""

    def times(self) -> Array:
        """Seconds by round, layer and precision."""

    def errors(self, precisions: Array) -> Array:
        """For each sample, the largest as a share of that output's largest value."""

    def mean_square(self, precisions: Array) -> float:
        """Of those largest shares, in a partial run on a sample or two."""

    def race(self, arrangements: Sequence[Array]) -> list[float]:
        """The seconds of the whole model."""


@dataclass(frozen=True)
class Found:
    precisions: Array
    attempts: list[Attempt]
    reasons: list[str]  # why each layer would stay in f32


def bound_of(errors: Array) -> float:
    """What few inputs like these will pass."""
    if not 0 < errors.max() < inf:
        return float(errors.max())
    logarithms = np.log(np.maximum(errors, errors.max() / 4))
    spread = max(_LEAST_SPREAD, logarithms.std(ddof=1)) * sqrt(1 + 1 / len(errors))
    return max(float(errors.max()), exp(logarithms.mean() + _DEVIATIONS * spread))


class PrecisionSearch:
    def __init__(self, runner: Runner, names: Sequence[str], tolerance: float, seconds: float):
        self._runner, self._names, self._tolerance = runner, names, tolerance
        self._deadline = time.perf_counter() + seconds
        self._beliefs = Beliefs.of_times(runner.times())
        self._plain = np.zeros(len(self._beliefs.gains), int)
        self._committed, self._bound = self._plain, 0.0
        self._refused = np.zeros(self._beliefs.gains.shape, bool)
        self._last = self._plain, 0.0  # that ran on all samples, with its bound
        (self._seconds,) = runner.race([self._plain])
        self._attempts = [Attempt("all in f32", self._seconds, 0, "commit")]

    def run(self) -> Found:
        beliefs = self._beliefs
        if beliefs.gains.any() and not self._attempt(beliefs.gains.argmax(1)):
            self._probe()
            reach = 1.0  # the share of the room that the next changes may take
            while len(self._attempts) < _MOST_ATTEMPTS:
                room = reach * (self._tolerance**2 - self._bound**2)
                wanted = beliefs.best_changes(self._committed, room, self._refused)
                (changed,) = np.nonzero(wanted != self._committed)
                if not changed.size or (self._bound and time.perf_counter() > self._deadline):
                    break
                is_committed = self._attempt(wanted)
                reach = 1.0 if is_committed else reach * 0.7
                if not is_committed:
                    worst = max(changed, key=lambda i: beliefs.squares()[i, wanted[i]])
                    self._refused[worst, wanted[worst]] |= changed.size < 3
        return Found(
            self._committed, self._attempts, list(map(self._reason, range(len(self._plain))))
        )

    def _probe(self) -> None:
        """Each precision on all layers, and then each layer alone, those that gain most first."""
        beliefs, gains = self._beliefs, self._beliefs.gains
        totals = {
            precision: self._runner.mean_square((gains[:, precision] > 0) * precision)
            for precision in np.nonzero(gains.any(0))[0].tolist()
        }
        # Errors far from the tolerance say little, as large ones stop adding up.
        counts, aim = np.count_nonzero(gains, 0), self._tolerance**2
        gaps = {each: abs(log(max(square, 1e-30) / aim)) for each, square in totals.items()}
        order = sorted(totals, key=lambda each: (2 * counts[each] < counts.max(), gaps[each]))
        probes, stop = {}, (time.perf_counter() + self._deadline) / 2
        for layer in np.argsort(-gains.max(1)).tolist():
            if gains[layer].any() and time.perf_counter() < stop:
                alone = self._plain.copy()
                alone[layer] = precision = next(each for each in order if gains[layer, each])
                probes[layer] = precision, self._runner.mean_square(alone)
        beliefs.learn({each: totals[each] for each in order}, probes)
        self._calibrate(*self._last)

    def _attempt(self, precisions: Array) -> bool:
        """One transaction. It is committed if it is within the tolerance, and faster."""
        errors = self._runner.errors(precisions)
        bound, (before, after) = bound_of(errors), self._runner.race([self._committed, precisions])
        # A small change is lost in the noise of the whole, but its own layers' times showed it.
        expected = before - self._gain(precisions) + self._gain(self._committed)
        is_faster = after * _LEAST_SPEED_UP < before or (
            self._committed.any() and before < expected * _LEAST_SPEED_UP**2 and after < before
        )
        is_kept = bool(is_faster and bound <= self._tolerance)
        counts = Counter(self._names[each] for each in precisions).most_common()
        text = ", ".join(f"{count} in {name}" for name, count in counts)
        seconds, largest = self._seconds * after / before, float(errors.max())
        ending: Literal["commit", "rollback"] = "commit" if is_kept else "rollback"
        self._attempts.append(
            Attempt(text, seconds, largest if isfinite(largest) else None, ending)
        )
        self._last = precisions, bound
        self._calibrate(precisions, bound)
        if is_kept:
            self._committed, self._bound, self._seconds = precisions, bound, seconds
        return is_kept

    def _calibrate(self, precisions: Array, bound: float) -> None:
        if 0 < (predicted := self._beliefs.predicted(precisions)) < inf and 0 < bound < inf:
            self._beliefs.correction = bound**2 / predicted

    def _gain(self, precisions: Array) -> float:
        return float(self._beliefs.gains[np.arange(len(precisions)), precisions].sum())

    def _reason(self, layer: int) -> str:
        beliefs = self._beliefs
        if self._committed[layer]:
            return ""
        if not (faster := beliefs.gains[layer] > 0).any():
            return "no narrower form of it is faster on this CPU"
        added = sqrt(beliefs.squares()[layer, faster].min() * beliefs.correction)
        if added**2 < (self._tolerance**2 - self._bound**2) / 2:
            return "the whole model was not measurably faster with it"
        return f"it would add an error of about {added:.1e}, for which there is no room"
