"""Tuning while serving: each trial is a round of real calls, and the total time is what counts."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilestep.search.prior.prior import Prior
from tilestep.search.study.findings import Chart, Finding, Findings, FindingsTable, Series
from tilestep.search.study.recording import Recording
from tilestep.search.study.replay import Run
from tilestep.search.study.strategies import Variant, replayed

_HORIZONS = 1, 10, 100  # rounds, as multiples of the trials


def total_time(run: Run, rounds: int, trials: int) -> float:
    """Of so many rounds, with at most so many trials, as a multiple of the least possible."""
    spent, left, kept = 0.0, rounds, 0.0
    for trial in run.served[:trials]:
        if trial.waited >= left:
            break
        spent, left = spent + trial.waited * kept + trial.paid, left - trial.waited - 1
        kept = trial.kept
    return (spent + left * kept) / rounds


def judge_serving(
    recordings: Sequence[Recording],
    variants: Mapping[str, Variant],
    prior: Prior,
    trials: int,
    seeds: int,
) -> Findings:
    by_space = replayed(recordings, variants, prior, trials, seeds, runs_parts=False)
    runs = {name: [run for each in own for run in each] for name, own in by_space.items()}

    def lost(name: str, rounds: int, stop: int) -> float:
        return float(np.mean([total_time(run, rounds, stop) for run in runs[name]])) - 1

    def least_lost(name: str, rounds: int) -> tuple[float, int]:
        return min((lost(name, rounds, stop), stop) for stop in range(1, trials + 1))

    horizons = [trials * each for each in _HORIZONS]
    found = {
        name: float(np.mean([x.shares[:trials][-1] for x in own])) for name, own in runs.items()
    }
    losses = {name: [least_lost(name, rounds) for rounds in horizons] for name in runs}
    rows: list[list[Finding]] = []
    for name in runs:
        stopping = (f"{loss:.1%} ({stop})" for loss, stop in losses[name])
        rows.append([name, found[name], f"{lost(name, trials, trials):.1%}", *stopping])
    headings = ["strategy", f"best after {trials}", f"lost in {trials} rounds, never stopping"]
    headings += [f"lost in {rounds} (trials)" for rounds in horizons]
    usual = max(found, key=found.__getitem__)
    verdicts: list[list[Finding]] = [["the best schedule found", usual, None]]
    objectives = {f"{trials} rounds, never stopping": {n: lost(n, trials, trials) for n in runs}}
    objectives |= {
        f"{x} rounds": {n: losses[n][i][0] for n in runs} for i, x in enumerate(horizons)
    }
    for label, each in objectives.items():
        best = min(each, key=lambda name: (each[name], name != usual))
        verdicts.append([f"total time of {label}", best, "no" if best == usual else "yes"])
    method = (
        "Each round of calls runs one schedule: a trial, or the best so far. What is lost is the "
        "total time beyond that of the best known schedule in every round. Each strategy stops "
        "after the number of trials that loses it least on average, which is given in brackets. "
        "Only Thompson sampling also leaves rounds to its best between trials. Compiling is taken "
        "to happen on a spare core."
    )
    points = np.unique(np.geomspace(1, horizons[-1], 16).round().astype(int)).tolist()
    series = [Series(n, points, [100 * least_lost(n, x)[0] for x in points]) for n in runs]
    chart = Chart(
        "Time lost while serving", "rounds", "% over the best", series, "lines by doublings"
    )
    tables = [
        FindingsTable("Tuning while serving", headings, rows),
        FindingsTable("The best strategy", ["objective", "strategy", "changed"], verdicts),
    ]
    return Findings("Tuning while serving", method, tables, [chart])
