"""What the network stage gets of a budget, and how it keeps to that."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf
from time import perf_counter

from tilestep.schedules.arrangement import Outline
from tilestep.search.budget import Budget
from tilestep.search.network.journal import MoveRecord
from tilestep.search.network.tuner import NetworkTuner

# Threads add the division to the moves, and make a layer's time alone say less.
_SHARE, _THREADED_SHARE, _LARGEST_SHARE = 0.25, 0.35, 0.6
# Of the first step: to compile and verify a distinct layer, and to run the passes of its race.
_SECONDS_A_LAYER, _PASSES, _RATE = 0.25, 44, 6e10
_STEPS_WITH_TRIALS = 3
# Without a stated budget: how many first steps it may last, or how many seconds if that is more,
# and how many steps in a row may commit nothing.
_OPEN_ENDED_LENGTH, _OPEN_ENDED_SECONDS, _PATIENCE = 1.25, 15, 3


@dataclass(frozen=True)
class Allowance:
    seconds: float = inf
    steps: float = inf
    patience: float = inf

    def out_of(self, seconds: float | None, waiting: Sequence["Allowance"]) -> "Allowance":
        """With its share of the time that is really left, if there is a limit."""
        if seconds is None:
            return self
        return replace(self, seconds=seconds * self.seconds / sum(a.seconds for a in waiting))


def least_seconds(outline: Outline) -> float:
    """About what it takes to race the layers' winners against the incumbent."""
    tasks = [task for task in outline.tasks if task]
    flops = sum(task.problem.flops / task.threads for task in tasks)
    return 0.5 + _SECONDS_A_LAYER * len(set(tasks)) + _PASSES * flops / _RATE


def divide(budget: Budget, needs: Sequence[float], threads: int) -> tuple[Budget, list[Allowance]]:
    """The layers' budget and each network's. The networks get none if it would be too little."""
    steps = inf if budget.trials is None else _STEPS_WITH_TRIALS
    if budget == Budget():
        lengths = (max(_OPEN_ENDED_SECONDS, _OPEN_ENDED_LENGTH * need) for need in needs)
        return budget, [Allowance(seconds, patience=_PATIENCE) for seconds in lengths]
    if budget.seconds is None:
        return budget, [Allowance(steps=steps) for _ in needs]
    if not 0 < sum(needs) <= _LARGEST_SHARE * budget.seconds:
        return budget, []
    kept = max(sum(needs), budget.seconds * (_THREADED_SHARE if threads > 1 else _SHARE))
    return budget.less(kept), [Allowance(kept * need / sum(needs), steps) for need in needs]


def run_within(
    tuner: NetworkTuner, allowance: Allowance
) -> Iterator[tuple[list[MoveRecord], float]]:
    """Each step's moves, and the share that is spent. The first step always runs."""
    started, steps, fruitless = perf_counter(), 0, 0
    affordable = inf
    costs: list[tuple[float, int]] = []  # the seconds and the moves of each step
    while steps < allowance.steps and fruitless < allowance.patience and affordable >= 1:
        before = perf_counter()
        if (moves := tuner.step(affordable)) is None:
            return
        costs.append((perf_counter() - before, len(moves)))
        steps += 1
        fruitless = 0 if any(move.ending == "commit" for move in moves) else fruitless + 1
        spent = perf_counter() - started
        affordable = _affordable_moves(allowance.seconds - spent, costs[1:] or costs)
        yield moves, min(1, max(steps / allowance.steps, spent / max(allowance.seconds, 1e-9)))


def _affordable_moves(seconds: float, costs: Sequence[tuple[float, int]]) -> float:
    """A race takes its time however few moves share it."""
    if seconds < min(cost for cost, _ in costs):
        return 0
    total, moves = sum(cost for cost, _ in costs), sum(count for _, count in costs)
    return max(1, seconds * max(moves, 1) / max(total, 1e-9))
