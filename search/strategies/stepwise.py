"""The default strategy: each decision, and how deep to run it, by expected gain for each second."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import erfc, pi, sqrt

import numpy as np

from tilestep.schedules.backend import CompilesAhead, RunsParts
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.protocols import Candidate, Depth
from tilestep.schedules.transaction import Transaction
from tilestep.search.descent import decide_stage, follow
from tilestep.search.models.forecast import Forecaster, RunDepth
from tilestep.search.prices import once_compiled, prices
from tilestep.search.prior.guesses import OPENING, hedges, opening
from tilestep.search.strategies.base import BudgetLeft, Context, StepStrategy

_ANCHORS = 3
_HOPEFULS = 60
# A part must be at most this share of the op to be worth running by itself.
_LARGEST_PART = 1 / 3
# The share of partial runs that lead to a whole run, whose price they thus bear too.
_FOLLOWED_UP = 0.05
# So many partial runs in a row, and mostly so far behind, are checked while few have run whole.
_STREAK, _FAR_BEHIND, _FEW_WHOLE_RUNS = 10, 1.3, 5


@dataclass(frozen=True)
class _Run:
    candidate: Candidate
    depth: RunDepth
    gain: float = 0.0  # as a share of the best time
    rate: float = 0.0  # that gain for each second


class Stepwise(StepStrategy):
    def __init__(self, context: Context, depths: Sequence[Depth] = ("band", "tile")) -> None:
        """It may run parts at `depths`, if the backend can."""
        super().__init__(context)
        self._backend = context.backend
        self._depths: Sequence[RunDepth] = depths if isinstance(context.backend, RunsParts) else ()
        self._without_part: set[tuple[Candidate, RunDepth]] = set()
        self._prepared: _Run | None = None
        self._gain = 0.1

    def decide(self, step: Transaction, allowance: BudgetLeft) -> None:
        if self.history.best is None:
            if first := self.first_open(self._openers) or self.any_open():
                follow(step, first)
                self.measure(step)
            return
        if doubted := self._doubted():
            follow(step, doubted)
            self.measure(step)
            return
        weigher = _Weigher(self, allowance)
        pool, is_opening = self._pool(weigher.may_run_parts)
        if (run := weigher.best(pool)) is None:
            return
        here = step
        for stage in range(len(self.space.stages)):
            if not is_opening:
                run = weigher.best([run.candidate, *self._rivals(here, stage, run, pool)]) or run
            here = decide_stage(step, run.candidate, stage)
            if run.depth != "whole" and stage + 1 >= run.candidate.family.stages_for(run.depth):
                break
        self._gain = run.gain
        self._compile_ahead(run, pool, allowance)
        if run.depth == "whole":
            self.measure(step)
        else:
            here.probe(run.depth, self.history.rival)

    def expected_gain(self) -> float:
        return (self._gain + super().expected_gain()) / 2

    def prices(self, allowance: BudgetLeft) -> dict[RunDepth, float]:
        """Only a whole run can win, so the last of a budget goes to one."""
        known = prices(self.history)
        whole = known["whole"]
        if allowance.trials <= 1 or allowance.seconds < whole:
            return {"whole": whole}
        partial = {d: known[d] + _FOLLOWED_UP * whole for d in self._depths if d in known}
        return {"whole": whole, **partial}

    def is_prepared(self, candidate: Candidate, depth: RunDepth) -> bool:
        ready = self._prepared
        return ready is not None and (ready.candidate, ready.depth) == (candidate, depth)

    def may_run(self, candidate: Candidate, depth: RunDepth) -> bool:
        """Whether it has such a part, and that has not run yet."""
        if depth == "whole":
            return True
        if self.history.has_run(candidate, depth) or (candidate, depth) in self._without_part:
            return False
        part = candidate.family.part(candidate.plan, depth)
        try:
            self.space.rules(part.task, part.schedule)
            if part.scale * _LARGEST_PART >= 1:
                return True
        except IllegalDecision:
            pass  # this backend cannot express the part
        self._without_part.add((candidate, depth))
        return False

    def _doubted(self) -> Candidate | None:
        """If the best's own part flatters it, all others look slow. Only a whole run can tell."""
        history = self.history
        if len(history.measured) > _FEW_WHOLE_RUNS or not all(
            trial.depth for trial in history.trials[-_STREAK:]
        ):
            return None
        runs = sorted(history.partial_runs[-_STREAK:], key=lambda run: run.ratio)
        is_suspect = len(runs) == _STREAK and runs[_STREAK // 2].ratio > _FAR_BEHIND
        return self.first_open(run.candidate for run in runs) if is_suspect else None

    @cached_property
    def _openers(self) -> list[Candidate]:
        return list(opening(self.space, self.guesses, self.prior))

    @cached_property
    def _hedges(self) -> list[Candidate]:
        return list(hedges(self.space, self.guesses, self.prior))

    def _pool(self, may_run_parts: bool) -> tuple[dict[Candidate, Candidate], bool]:
        """The candidates to weigh, each with the one that it varies; and if it is the opening."""
        history, space = self.history, self.space
        tried = {run.candidate for run in history.partial_runs if run.depth == "band"}
        if history.count < OPENING and (may_run_parts or not tried):
            unseen = [c for c in self._openers if history.is_open(c) and c not in tried]
            if unseen := [c for c in unseen if c in self._hedges] or unseen:
                return {candidate: candidate for candidate in unseen}, True
        ranked = history.ranked_by_any_depth()[:100]
        # The runners-up are the best of other algorithms, not near copies.
        leaders = sorted({c.parts[0]: c for c in reversed(ranked)}.values(), key=ranked.index)
        anchors = sorted({*leaders[:2], *ranked[:2]}, key=ranked.index)[:_ANCHORS]
        prepared = [self._prepared.candidate] if self._prepared else []
        known = [*self.guesses[:_HOPEFULS], *ranked[: 4 * _ANCHORS], *prepared]
        for group in (anchors, ranked[: 4 * _ANCHORS]):
            pool = {candidate: candidate for candidate in known} | {
                candidate: anchor
                for anchor in reversed(group)
                for stage in range(len(space.stages))
                for candidate in space.alternatives(anchor, stage)
            }
            if pool := {c: origin for c, origin in pool.items() if history.is_open(c)}:
                return pool, False
        return {drawn: drawn for drawn in filter(None, [self.any_open()])}, False

    def _rivals(
        self, here: Transaction, stage: int, run: _Run, pool: dict[Candidate, Candidate]
    ) -> list[Candidate]:
        """For each legal next decision, a whole schedule that is still reachable after it."""
        name, decided = self.space.stages[stage].name, run.candidate.parts[:stage]
        # Until the favourite departs from the schedule that it varies, their rivals are the same.
        like = pool.get(run.candidate, run.candidate)
        like = like if like.parts[:stage] == decided else run.candidate
        legal = (option.decisions for option in here.next_decisions() if option.stage == name)
        reachable = filter(None, (self.space.substitute(like, stage, option) for option in legal))
        return [c for c in reachable if c.parts[:stage] == decided and self.history.is_open(c)]

    def _compile_ahead(self, run: _Run, pool: Iterable[Candidate], allowance: BudgetLeft) -> None:
        """While the worker compiles this run, an idle core compiles the likeliest next one."""
        backend, was_prepared = self._backend, self.is_prepared(run.candidate, run.depth)
        self._prepared = None
        if was_prepared or allowance.trials <= 2 or not isinstance(backend, CompilesAhead):
            return
        if backend.idle_builders():
            weigher = _Weigher(self, allowance, [(run.candidate, run.depth)])
            if following := weigher.best([c for c in pool if c != run.candidate]):
                candidate = following.candidate
                if following.depth == "whole":
                    backend.prepare(self.space.task, candidate.schedule)
                else:
                    part = candidate.family.part(candidate.plan, following.depth)
                    backend.prepare(part.task, part.schedule)
                self._prepared = following


class _Weigher:
    """Rates runs, by what the history holds before one trial."""

    def __init__(
        self,
        strategy: Stepwise,
        allowance: BudgetLeft,
        pending: Sequence[tuple[Candidate, RunDepth]] = (),
    ) -> None:
        self._strategy, self._share = strategy, allowance.share
        self._prices = strategy.prices(allowance)
        self._model = Forecaster(strategy.history, strategy.prior, pending)
        self._runs: dict[Candidate, list[_Run]] = {}
        self._lead = 0.0  # of the most promising candidate over the best whole run

    @property
    def may_run_parts(self) -> bool:
        return len(self._prices) > 1

    def best(self, candidates: Iterable[Candidate]) -> _Run | None:
        candidates = list(dict.fromkeys(candidates))
        if unrated := [candidate for candidate in candidates if candidate not in self._runs]:
            self._rate(unrated)
        runs = sorted((r for c in candidates for r in self._runs[c]), key=lambda run: -run.rate)
        return next((r for r in runs if self._strategy.may_run(r.candidate, r.depth)), None)

    def _rate(self, candidates: list[Candidate]) -> None:
        forecast, share = self._model.predict(candidates, list(self._prices)), self._share
        self._lead = min(self._lead, float(forecast.mean.min()))
        self._runs |= {candidate: [] for candidate in candidates}
        for depth, price in self._prices.items():
            news = forecast.news[depth]
            gains = worth = _expected_gain(-forecast.mean, news)
            if self.may_run_parts:
                # Any run may show a better schedule than the favourite. That is worth less when
                # little budget is left to make use of it.
                worth = min(1, 4 * share) * _expected_gain(self._lead - forecast.mean, news)
                if depth == "whole":
                    # It also banks a gain. Early on, a later find would likely make that needless.
                    doubt = min(1, 2 * share) * forecast.deviation
                    worth += (1 - share) * np.maximum(-forecast.mean - doubt, 0)
            rates = (worth / price).tolist()
            for candidate, gain, rate in zip(candidates, gains.tolist(), rates, strict=True):
                if self._strategy.is_prepared(candidate, depth):
                    rate *= price / once_compiled(price)
                self._runs[candidate].append(_Run(candidate, depth, gain, rate))


def _expected_gain(lead: Array, deviation: Array) -> Array:
    """The mean of the positive part of a normal variable."""
    deviation = np.maximum(deviation, 1e-9)
    z = lead / deviation
    chance = np.array([erfc(value) / 2 for value in (-z / sqrt(2)).tolist()])
    return np.asarray(lead * chance + deviation * np.exp(-z * z / 2) / sqrt(2 * pi))
