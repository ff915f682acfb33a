"""Replays strategies over many seeds: what each finds, and in how many seconds."""

from collections.abc import Callable, Mapping, Sequence
from multiprocessing import TimeoutError as JobTimeout
from random import Random

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs

from tilestep.schedules.elements import Array
from tilestep.schedules.errors import TilestepError
from tilestep.search.prior.prior import Prior
from tilestep.search.strategies import strategy_named
from tilestep.search.strategies.base import StrategyMaker
from tilestep.search.strategies.ranked import ByPrior
from tilestep.search.strategies.stepwise import Stepwise
from tilestep.search.study.findings import Chart, Finding, Findings, FindingsTable, Series
from tilestep.search.study.recording import Recording
from tilestep.search.study.replay import RecordedSpace, ReplayBackend, Run, replay
from tilestep.search.study.surrogates.roofline import Roofline

# A strategy, and what it knows in place of the prior.
Variant = tuple[StrategyMaker, Callable[[Prior, RecordedSpace], Prior]]

BASELINE = "random"
_BASELINE_TRIALS = 10  # times those of the others
_GOALS = 0.95, 0.97
_MOMENTS = 1, 3  # seconds
_RESAMPLES = 200
_PATIENCE, _PATIENCE_A_TRIAL = 600, 5


def with_prior(strategy: StrategyMaker) -> Variant:
    return strategy, _learned


def _learned(prior: Prior, _: RecordedSpace) -> Prior:
    return prior


def _one_shot(prior: Prior, _: RecordedSpace) -> Prior:
    return prior.without_trees()


def _roofline(prior: Prior, space: RecordedSpace) -> Prior:
    return prior.without_trees(Roofline(ReplayBackend(space, Random())).scores)


def _nothing(prior: Prior, _: RecordedSpace) -> Prior:
    return prior.without_trees(lambda candidates: np.zeros(len(candidates)))


_WAYS: dict[str, StrategyMaker] = {
    "stepwise": Stepwise,
    "whole runs only": strategy_named("stepwise-whole"),
    "no uncertainty": strategy_named("stepwise-sure"),
    "no feedback": ByPrior,
}
ABLATIONS: dict[str, Variant] = {
    **{name: (way, _learned) for name, way in _WAYS.items()},
    **{f"one-shot model, {name}": (way, _one_shot) for name, way in _WAYS.items()},
    "roofline, stepwise": (Stepwise, _roofline),
    "no model, stepwise": (Stepwise, _nothing),
}


def judge_strategies(
    title: str,
    recordings: Sequence[Recording],
    variants: Mapping[str, Variant],
    prior: Prior,
    trials: int,
    seeds: int,
) -> Findings:
    variants = {**variants, BASELINE: with_prior(strategy_named(BASELINE))}
    runs = replayed(recordings, variants, prior, trials, seeds)
    steps = np.arange(1, trials + 1)
    longest = np.median([run.seconds[:trials][-1] for each in runs[BASELINE] for run in each])
    moments = np.geomspace(min(0.3, longest / 2), longest, 25)
    by_trials = {name: _curves(each, steps, by_seconds=False) for name, each in runs.items()}
    by_seconds = {name: _curves(each, moments, by_seconds=True) for name, each in runs.items()}
    front = _pareto_front(by_seconds)
    headings = ["strategy", *(f"seconds to {goal:.0%}" for goal in _GOALS), "worst layer, to 95%"]
    headings += ["to 97%, ÷ random", *(f"after {n} s" for n in _MOMENTS), "trials to 95%"]
    headings += ["own time"]
    names = sorted(runs, key=lambda name: _cost_to(runs[name], _GOALS[1]))
    rows = [[*_row(name, runs[name], runs[BASELINE]), "yes" * (name in front)] for name in names]
    by_layer: list[list[Finding]] = [
        [name, *(" / ".join(_shown([one], goal) for goal in _GOALS) for one in runs[name])]
        for name in names
    ]
    method = (
        f"Each strategy is replayed with {seeds} seeds and {trials} trials on {len(recordings)} "
        f"recorded spaces; pure random gets {_BASELINE_TRIALS} times as many. A share is the speed "
        "of the best schedule measured so far against the best known. Seconds are what the "
        "runs had cost on one core, and the strategy's own time. They are the mean of the spaces' "
        "medians, and a lower bound if marked >. Shaded areas "
        "are 90% bootstrap intervals of the mean. A strategy is on the Pareto front if at "
        "some moment no other is ahead of it."
    )
    layers = [recording.name for recording in recordings]
    tables = [
        FindingsTable(title, [*headings, "Pareto front"], rows),
        FindingsTable("Seconds to 95% / 97%", ["strategy", *layers], by_layer),
    ]
    charts = [
        _chart("Best found against seconds", "seconds", moments, by_seconds, relative=False),
        _chart("Against seconds, ÷ pure random", "seconds", moments, by_seconds, relative=True),
        _chart("Against trials, ÷ pure random", "trials", steps, by_trials, relative=True),
    ]
    return Findings(title, method, tables, charts)


def replayed(
    recordings: Sequence[Recording],
    variants: Mapping[str, Variant],
    prior: Prior,
    trials: int,
    seeds: int,
    runs_parts: bool = True,
) -> dict[str, list[list[Run]]]:
    """The spaces are replayed in as many processes as the caller's `parallel_config` says."""
    jobs = (delayed(_replays)(x, variants, prior, trials, seeds, runs_parts) for x in recordings)
    limit = _PATIENCE + _PATIENCE_A_TRIAL * len(variants) * trials * seeds
    parallel = Parallel(timeout=limit if effective_n_jobs(None) > 1 else None)  # else no child
    try:
        by_space: list[dict[str, list[Run]]] = parallel(jobs)
    except (TimeoutError, JobTimeout):
        raise TilestepError(f"the replay of a space did not finish in {limit:g} s") from None
    return {name: [each[name] for each in by_space] for name in variants}


def _replays(
    recording: Recording,
    variants: Mapping[str, Variant],
    prior: Prior,
    trials: int,
    seeds: int,
    runs_parts: bool,
) -> dict[str, list[Run]]:
    space, runs = RecordedSpace(recording), {}
    for name, (strategy, knowledge) in variants.items():
        own, count = knowledge(prior, space), trials * (_BASELINE_TRIALS if name == BASELINE else 1)
        runs[name] = [
            replay(space, strategy, own, count, seed, runs_parts) for seed in range(seeds)
        ]
    return runs


def _cost_to(runs: list[list[Run]], goal: float, *, in_trials: bool = False) -> tuple[float, bool]:
    """The mean of the spaces' medians, and whether it is only a lower bound.

    It is if on some space most runs never got there.
    """

    def cost(run: Run) -> tuple[bool, float]:
        last = next((i for i, share in enumerate(run.shares) if share >= goal), len(run.shares) - 1)
        return run.shares[last] < goal, last + 1 if in_trials else run.seconds[last]

    medians = [sorted(map(cost, each))[len(each) // 2] for each in runs]
    return float(np.mean([spent for _, spent in medians])), any(is_bound for is_bound, _ in medians)


def _shown(runs: list[list[Run]], goal: float, *, in_trials: bool = False) -> str:
    spent, is_bound = _cost_to(runs, goal, in_trials=in_trials)
    return f"{'>' * is_bound}{spent:.1f}"


def _row(name: str, runs: list[list[Run]], baseline: list[list[Run]]) -> list[Finding]:
    every = [run for each in runs for run in each]
    worst = max(runs, key=lambda each: _cost_to([each], _GOALS[0])[::-1])
    (own, is_bound), (random, random_is_bound) = (_cost_to(r, _GOALS[1]) for r in (runs, baseline))
    against_random = f"{'>' * is_bound}{'<' * random_is_bound}{own / random:.2f}"
    return [
        name,
        *(_shown(runs, goal) for goal in _GOALS),
        _shown([worst], _GOALS[0]),
        None if is_bound and random_is_bound else against_random,
        *_curves(runs, np.array(_MOMENTS), by_seconds=True).mean(0).tolist(),
        _shown(runs, _GOALS[0], in_trials=True),
        f"{sum(run.thinking for run in every) / sum(run.seconds[-1] for run in every):.0%}",
    ]


def _curves(runs: list[list[Run]], points: Array, *, by_seconds: bool) -> Array:
    """For each seed, the mean share over the spaces at each point."""

    def curve(run: Run) -> Array:
        spent = run.seconds if by_seconds else range(1, len(run.shares) + 1)
        return np.array([0, *run.shares])[np.searchsorted(spent, points, side="right")]

    return np.asarray(np.mean([[curve(run) for run in each] for each in runs], 0))


def _pareto_front(curves: Mapping[str, Array]) -> set[str]:
    means = np.array([each.mean(0) for each in curves.values()])
    leads = (means == means.max(0)) & (means > 0)
    return {name for name, row in zip(curves, leads, strict=True) if row.any()}


def _chart(
    title: str, unit: str, points: Array, curves: Mapping[str, Array], *, relative: bool
) -> Chart:
    scale = curves[BASELINE].mean(0) if relative else np.ones(len(points))
    shown, rng, series = scale > 0.3, np.random.default_rng(0), []
    for name, each in curves.items():
        ratios = each[:, shown] / scale[shown]
        means = ratios[rng.integers(len(ratios), size=(_RESAMPLES, len(ratios)))].mean(1)
        lines = points[shown], ratios.mean(0), *np.percentile(means, [5, 95], axis=0)
        series.append(Series(name, *(line.tolist() for line in lines)))
    label = "speed ÷ pure random's" if relative else "share of the best known"
    return Chart(title, unit, label, series, "lines by doublings")
