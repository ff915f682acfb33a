"""The two interfaces of a strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf, log, sqrt
from random import Random
from statistics import NormalDist
from typing import Any

from tilestep.schedules.backend import Backend
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Measurement, Timed
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.transaction import Transaction
from tilestep.search.descent import commit_all
from tilestep.search.models.base import Surrogate
from tilestep.search.pieces import Pieces
from tilestep.search.prior.guesses import ranked_pool
from tilestep.search.prior.prior import Prior, shipped_prior
from tilestep.search.trial import History

_DRAWS = 200


@dataclass(frozen=True)
class Context:
    history: History  # of one task, with its space
    random: Random
    shared: dict[str, Any]  # one dictionary for all tasks of a run
    prior: Prior = field(default_factory=shipped_prior)
    backend: Backend | None = None
    pieces: Pieces | None = None


@dataclass(frozen=True)
class BudgetLeft:
    """What is left of the budget."""

    share: float  # it falls from 1 to 0
    trials: float = inf  # of this task
    seconds: float = inf  # of the whole run
    own_seconds: float = inf  # the part of those that this task may expect


class _Searcher:
    """What both kinds of strategy know."""

    def __init__(self, context: Context) -> None:
        self.history, self.space = context.history, context.history.space
        self.random, self.prior = context.random, context.prior

    # If it tuned while serving: the rounds that it would have left to the best so far, up to now.
    rounds_waited = 0

    def tell(self, candidate: Candidate, outcome: Measurement) -> None:
        """Called for each whole measurement, recorded ones too. The history has it already."""

    def expected_gain(self) -> float:
        """The share of the best time that one more trial is expected to save."""
        return 0.05 / sqrt(1 + self.history.count) / (1 + self.history.since_gain / 4)

    @cached_property
    def guesses(self) -> list[Candidate]:
        """What the prior thinks best, in order."""
        return ranked_pool(self.space, self.prior.scores)

    def first_open(self, candidates: Iterable[Candidate]) -> Candidate | None:
        return next(filter(self.history.is_open, candidates), None)

    def any_open(self) -> Candidate | None:
        return self.first_open(self.space.draw(self.random) for _ in range(_DRAWS))

    def neighbours(self, candidate: Candidate) -> list[Candidate]:
        """Those that differ from it by the decision of one stage."""
        stages = range(len(self.space.stages))
        found = (c for stage in stages for c in self.space.alternatives(candidate, stage))
        return [c for c in dict.fromkeys(found) if c != candidate]


class StepStrategy(_Searcher, ABC):
    """Makes its decisions in the open transaction."""

    @abstractmethod
    def decide(self, step: Transaction, allowance: BudgetLeft) -> None:
        """Make one run or one batch of them, or none if there is nothing left to try.

        The transactions that it leaves open inside `step` are still open at the next call.
        Committing `step` itself names a winner, which stands only if it is the best verified run.
        """

    def measure(self, step: Transaction) -> Measurement:
        """Run the whole op beside the best so far, and commit all of `step` if it wins."""
        rival = self.history.rival
        outcome = [step, *step.nested][-1].measure(rival)
        if outcome.verified and (rival is None or outcome.seconds < rival.seconds):
            commit_all(step)
        return outcome


class Strategy(_Searcher, ABC):
    """Thinks in whole schedules, which are applied for it."""

    @abstractmethod
    def ask(self, budget_left: float) -> Candidate | None:
        """An open candidate, or None when there is none. `budget_left` falls from 1 to 0.

        It may be asked again before it is told: `history.pending` holds what is in flight.
        """


StrategyMaker = Callable[[Context], Strategy | StepStrategy]
ModelMaker = Callable[[Context], Surrogate]


class Guided(Strategy):
    """A strategy with a model, which it keeps told."""

    def __init__(self, context: Context, model: ModelMaker, *, is_curious: bool = True) -> None:
        super().__init__(context)
        self.model, self._is_curious = model(context), is_curious

    def tell(self, candidate: Candidate, outcome: Measurement) -> None:
        if isinstance(outcome, Timed):
            self.model.learn(candidate, outcome.seconds)
        elif self.history.best:
            self.model.learn(candidate, 2 * self.history.best_seconds)

    def boldness(self, budget_left: float) -> float:
        """Deviations in a candidate's favour: exploring pays only while there is time to use it."""
        return (0.5 + 1.5 * budget_left) * self._is_curious

    def bounds(self, candidates: Sequence[Candidate], boldness: float) -> Array:
        """The acquisition rule: a lower confidence bound on the logarithm of the time."""
        mean, deviation = self.model.predict(candidates, self.history.pending)
        bounds: Array = mean - boldness * deviation
        return bounds

    def most_promising(self, candidates: Sequence[Candidate], boldness: float) -> Candidate:
        if len(candidates) == 1:
            return candidates[0]
        return candidates[int(self.bounds(candidates, boldness).argmin())]

    def expected_improvement(self, candidate: Candidate) -> float:
        if self.history.best is None:
            return 1.0
        (mean,), (deviation,) = self.model.predict([candidate])
        z = (log(self.history.best_seconds) - mean) / deviation
        return float(deviation * (z * NormalDist().cdf(z) + NormalDist().pdf(z)))
