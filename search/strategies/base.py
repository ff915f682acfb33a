"""The interface of a strategy."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import sqrt
from random import Random
from typing import Any

from tilestep.schedules.measurement import Measurement
from tilestep.schedules.space import Candidate
from tilestep.search.trial import History


@dataclass(frozen=True)
class Context:
    history: History  # of one task, with its space
    random: Random
    shared: dict[str, Any]  # one dictionary for all tasks of a run


class Strategy(ABC):
    # Whether a new register tile is probed, and perhaps pruned, before it is built upon.
    probes = False

    def __init__(self, context: Context) -> None:
        self.history, self.space = context.history, context.history.space
        self.random = context.random

    @abstractmethod
    def ask(self, budget_left: float) -> Candidate | None:
        """An open candidate, or None when there is none. `budget_left` falls from 1 to 0."""

    def tell(self, candidate: Candidate, outcome: Measurement) -> None:  # noqa: B027
        """Called for each whole measurement, recorded ones too. The history has it already."""

    def expected_gain(self) -> float:
        """The share of the best time that one more trial is expected to save."""
        return 0.05 / sqrt(1 + self.history.count) / (1 + self.history.since_gain / 4)
