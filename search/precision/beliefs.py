"""What each change of one layer is expected to gain and to cost, and how sure that is.

The squares of the layers' errors add up. A layer's part is its own sensitivity, times a level that
all layers share at one precision. Both are learned in logarithms.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import exp, inf, log, sqrt
from statistics import fmean

import numpy as np

from tilestep.schedules.elements import Array

_UNPROBED, _PROBED = 1.5, 0.3  # standard deviations of a sensitivity's logarithm
_LEAST_GAIN = 0.03  # of a layer's time


@dataclass
class Beliefs:
    """Arrays are by layer and then by precision, of which the first is f32."""

    seconds: Array
    gains: Array  # that are all but sure. 0 where there is none
    levels: Array = field(init=False)
    sensitivities: dict[int, float] = field(default_factory=dict)  # their logarithms, if probed
    correction: float = 1.0  # the square of the last whole run's bound, over its prediction

    @staticmethod
    def of_times(rounds: Array) -> "Beliefs":
        """`rounds` is infinite for a precision that a layer lacks."""
        seconds = np.median(rounds, 0)
        with np.errstate(invalid="ignore"):
            saved = np.nan_to_num(rounds[..., :1] - rounds, neginf=0)
        typical = np.median(saved, 0)
        doubt = 2 * np.median(np.abs(saved - typical), 0) / sqrt(len(rounds))
        is_sure = typical - doubt > _LEAST_GAIN * seconds[:, :1]
        return Beliefs(seconds, np.where(is_sure, typical, 0))

    def __post_init__(self) -> None:
        self.levels = np.zeros(self.gains.shape[1])

    def learn(self, totals: Mapping[int, float], probes: Mapping[int, tuple[int, float]]) -> None:
        """From the square of each precision on all that gain by it, and of one on a layer alone.

        The first precision sets the scale of the sensitivities.
        """
        for precision in totals:
            own = {i: square for i, (at, square) in probes.items() if at == precision}
            layers = np.flatnonzero(self.gains[:, precision]).tolist()
            level = totals[precision] / len(layers)
            # Those that have this precision may be far more or less sensitive than the others.
            if known := [self.sensitivities[i] for i in layers if i in self.sensitivities]:
                rest = max(totals[precision] / 10, totals[precision] - sum(own.values()))
                level = rest / (len(layers) - len(own)) / fmean(map(exp, known))
            self.levels[precision] = level
            for layer, square in own.items():
                share = square / level if 0 < level < inf else 1
                self.sensitivities[layer] = log(min(max(share, 1e-9), 1e9))

    def squares(self, caution: float = 0) -> Array:
        """Of the error that each change adds, so many standard deviations above the expected."""
        probed = self.sensitivities
        unprobed = max(0.0, fmean(probed.values())) if probed else 0.0
        shares = [
            exp(probed[i] + caution * _PROBED if i in probed else unprobed + caution * _UNPROBED)
            for i in range(len(self.gains))
        ]
        return np.outer(shares, np.minimum(self.levels, 1e9))

    def predicted(self, precisions: Array) -> float:
        return float(self.squares()[np.arange(len(precisions)), precisions].sum())

    def best_changes(self, precisions: Array, room: float, refused: Array) -> Array:
        """Those with the most gain for their error, until the square of that fills the room."""
        costs, chosen = self.squares(caution=0.5) * self.correction, precisions.copy()
        layers = np.arange(len(chosen))
        while True:
            gain, cost = (x - x[layers, chosen, None] for x in (self.gains, costs))
            worth = np.where(
                (gain > 0) & (cost <= room) & ~refused, gain / np.maximum(cost, 1e-30), 0
            )
            if not worth.any():
                return chosen
            layer, precision = np.unravel_index(worth.argmax(), worth.shape)
            chosen[layer], room = precision, room - cost[layer, precision]
