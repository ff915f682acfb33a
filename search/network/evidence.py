"""Whether paired timings show a gain beyond their noise."""

from collections.abc import Collection
from dataclasses import dataclass
from math import comb

import numpy as np

from tilestep.schedules.elements import Array

# Two loads of the same code can differ by this much, however many rounds they run.
_LEAST_GAIN = 0.005


@dataclass(frozen=True)
class Comparison:
    """The seconds of some nodes together, for each round."""

    old: Array
    new: Array

    @staticmethod
    def of(times: Array, nodes: Collection[int]) -> "Comparison":
        """`times` is by round, by the incumbent and its rival, and by node."""
        return Comparison(*times[:, :, sorted(nodes)].sum(axis=2).T)

    @property
    def before(self) -> float:
        return float(np.median(self.old))

    @property
    def gain(self) -> float:
        return float(np.median(self.old - self.new))

    def shows_gain(self, risk: float) -> bool:
        """A sign test, which assumes nothing about the noise. `risk` is that of a false yes."""
        rounds, wins = len(self.old), int((self.new < self.old).sum())
        by_chance = sum(comb(rounds, n) for n in range(wins, rounds + 1)) / (1 << rounds)
        return by_chance <= risk and self.gain > _LEAST_GAIN * self.before
