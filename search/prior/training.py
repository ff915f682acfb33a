"""Learns a prior from measurements. Only times of one task are compared, so machines can mix."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilestep.schedules.backend import Backend
from tilestep.schedules.elements import Array
from tilestep.schedules.installed import all_families
from tilestep.schedules.protocols import Candidate
from tilestep.search.models.coordinates import coordinate_names, features
from tilestep.search.models.distances import gaps
from tilestep.search.prior.prior import DEPTH, FORMAT_VERSION, Covariance, Prior, Trained, Tree
from tilestep.search.store import Store
from tilestep.search.trial import History
from tilestep.search.warm_start import recorded_history

_FOLDS = 4
_MOST_TASKS, _LEAST_TRIALS, _MOST_TRIALS = 1500, 3, 200
_MOST_BANDS = 60  # of a task. They are many, and less exact than whole runs
_ROUNDS_A_TASK, _MOST_ROUNDS = 4, 300
_SETTINGS = {"max_depth": DEPTH, "eta": 0.05, "subsample": 0.8, "colsample_bynode": 0.5}
_SETTINGS |= {"min_child_weight": 6, "lambda": 10, "nthread": 1, "base_score": 0}
# A pair's error counts squared up to this, and linearly beyond: noise has long tails.
_HUBER = 0.2
# A schedule this much slower than the best, in truth and by its score, counts 1/e as much.
_FOCUS = 0.25
_NEAR = 0.3
_LEAST_TASKS_FOR_A_KERNEL, _MOST_IN_KERNEL = 30, 32


@dataclass(frozen=True)
class Group:
    """The measurements of one task."""

    candidates: list[Candidate]
    times: Array  # logarithms
    is_raced: bool = False  # then the times are fine enough to show what the trees miss

    @staticmethod
    def of(history: History) -> "Group":
        ranked = history.ranked()
        ranked = ranked[:: 1 + len(ranked) // _MOST_TRIALS]
        is_raced = sum(trial.kind == "race" for trial in history.trials) >= len(ranked) > 8
        times = history.seconds_by_any_depth()
        banded = [c for c in sorted(times, key=times.__getitem__) if c not in history.measured]
        banded = banded[:: 1 + len(banded) // _MOST_BANDS]
        candidates = [*(c for c, _ in ranked), *banded]
        return Group(candidates, np.log([times[c] for c in candidates]), is_raced and not banded)

    def share_of_best(self, scores: Array) -> float:
        """The speed of the first choice by these scores, against the fastest."""
        return float(np.exp(self.times.min() - self.times[scores.argmin()]))


@dataclass(frozen=True)
class Training:
    prior: Prior
    # The first choice's speed against the fastest, on tasks held out. None if they are too few.
    before: float | None
    after: float | None


def recorded_groups(store: Store, backend: Backend) -> list[Group]:
    """Of a large store, an even spread of its tasks."""
    tasks = store.costliest(backend.name, backend.version)
    spread = tasks[:: 1 + len(tasks) // _MOST_TASKS]
    groups = (Group.of(recorded_history(task, all_families(), backend, store)) for task in spread)
    return [group for group in groups if len(group.times) >= _LEAST_TRIALS]


def untrained() -> Prior:
    kernel = Covariance(spread=0.1, noise=0.02, weights={})
    return Prior(Trained(FORMAT_VERSION, {}, [], kernel, []))


def train(start: Prior, groups: Sequence[Group]) -> Training:
    """Add trees to `start`, and refit its kernel if enough tasks were raced."""
    kernel, before, after = start.kernel, None, None
    if len(groups) >= _FOLDS:
        priors = [
            _boosted(start, [g for i, g in enumerate(groups) if i % _FOLDS != fold], kernel)
            for fold in range(_FOLDS)
        ]
        scored = [(g, priors[i % _FOLDS].scores(g.candidates)) for i, g in enumerate(groups)]
        raced = [pair for pair in scored if pair[0].is_raced]
        if len(raced) >= _LEAST_TASKS_FOR_A_KERNEL:
            kernel, scored = _fit_kernel(raced), raced
        before = _geomean(
            [group.share_of_best(start.scores(group.candidates)) for group, _ in scored]
        )
        after = _geomean([group.share_of_best(scores) for group, scores in scored])
    return Training(_boosted(start, groups, kernel), before, after)


def _geomean(values: Sequence[float]) -> float:
    return float(np.exp(np.log(values).mean()))


def _boosted(start: Prior, groups: Sequence[Group], kernel: Covariance) -> Prior:
    import xgboost

    candidates = [candidate for group in groups for candidate in group.candidates]
    times, sizes = np.concatenate([g.times for g in groups]), [len(g.times) for g in groups]
    firsts = np.cumsum([0, *sizes[:-1]])

    def by_task(reduction: np.ufunc, values: Array) -> Array:
        return np.repeat(reduction.reduceat(values, firsts), sizes)

    def pairwise(scores: Array, _: Any) -> tuple[Array, Array]:
        """The error in the ratio of each pair of a task is the distance from its mean error."""
        behind = np.minimum(*(x - by_task(np.minimum, x) for x in (scores, times)))
        weights, errors = np.exp(-behind / _FOCUS) + 0.05, scores - times
        errors -= by_task(np.add, weights * errors) / by_task(np.add, weights)
        for _ in range(2):
            pull = weights * errors.clip(-_HUBER, _HUBER)
            errors -= by_task(np.add, pull) / by_task(np.add, weights)
        return 1.5 * weights * errors.clip(-_HUBER, _HUBER), weights

    data = xgboost.DMatrix(features(candidates), base_margin=start.scores(candidates))
    rounds = min(_MOST_ROUNDS, 20 + _ROUNDS_A_TASK * len(groups))
    booster = xgboost.train(_SETTINGS, data, rounds, obj=pairwise)
    read = candidates[0].family.features.names
    names = list(dict.fromkeys([*start.trained.features, *read]))
    trees = [_complete(json.loads(t), read, names) for t in booster.get_dump(dump_format="json")]
    cpus = Counter(start.trained.cpus)
    cpus.update(candidate.plan.nest.task.target.key for candidate in candidates)
    return Prior(Trained(FORMAT_VERSION, dict(cpus), names, kernel, start.trained.trees + trees))


def _complete(root: dict[str, Any], read: Sequence[str], names: list[str]) -> Tree:
    """A leaf above the last level stands for both of its children."""
    level, columns, thresholds = [root], [], []
    for _ in range(DEPTH):
        columns += [names.index(read[int(node.get("split", "f0")[1:])]) for node in level]
        thresholds += [node.get("split_condition", 0) for node in level]
        level = [child for node in level for child in node.get("children", [node, node])]
    return Tree(columns, thresholds, [round(node["leaf"], 5) for node in level])


def _fit_kernel(scored: Sequence[tuple[Group, Array]]) -> Covariance:
    """By the likelihood of the held-out errors among the schedules that matter."""
    from scipy.optimize import minimize

    tasks, names = [], coordinate_names(scored[0][0].candidates[0].family)
    for group, score in scored:
        kept = np.flatnonzero(score - score.min() < _NEAR)[:_MOST_IN_KERNEL]
        near, errors = [group.candidates[i] for i in kept], (group.times - score)[kept]
        errors = (errors - np.median(errors)).clip(-_NEAR, _NEAR)
        tasks.append((gaps(near, near, names).astype(float), errors))
    scales = np.mean([apart.mean((0, 1)) for apart, _ in tasks], 0) + 1e-3

    def surprise(parameters: Array) -> tuple[float, Array]:
        (spread, noise), weights = np.exp(2 * parameters[:2]).tolist(), parameters[2:] / scales
        total, slope = 0.0, np.zeros(len(parameters))
        for apart, errors in tasks:
            shared = spread * np.exp(-apart @ weights)
            covariance = 1 + shared + noise * np.eye(len(errors))  # 1: the task's own constant
            inverse = np.linalg.inv(covariance)
            solved = inverse @ errors
            total += errors @ solved + np.linalg.slogdet(covariance)[1]
            sensitivity = inverse - np.outer(solved, solved)
            slope[:2] += 2 * (sensitivity * shared).sum(), 2 * noise * np.trace(sensitivity)
            slope[2:] -= np.tensordot(sensitivity * shared, apart, 2) / scales
        return total / len(tasks), slope / len(tasks)

    first = np.array([np.log(0.06), np.log(0.02), *[0.02] * len(names)])
    bounds = [(-5, 0), (-6, 0), *[(0, 5)] * len(names)]
    best = minimize(surprise, first, jac=True, bounds=bounds, options={"maxiter": 40}).x
    weights = {
        name: round(float(weight / scale), 4)
        for name, weight, scale in zip(names, best[2:], scales, strict=True)
        if weight > 0.003 and scale > 1.1e-3
    }
    return Covariance(round(float(np.exp(best[0])), 4), round(float(np.exp(best[1])), 4), weights)
