"""Judges the optimiser's models, the classical ones, the distances, and the space itself."""

from collections.abc import Callable, Sequence
from random import Random

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.search.models import distances
from tilestep.search.prior.prior import Prior, Scorer, one_shot_scores
from tilestep.search.strategies.base import Context, ModelMaker
from tilestep.search.study import metrics
from tilestep.search.study.findings import Chart, Finding, Findings, FindingsTable, Series
from tilestep.search.study.replay import RecordedSpace, ReplayBackend
from tilestep.search.study.rivals import gaussian_process
from tilestep.search.study.surrogates.forest import Boosting, Forest
from tilestep.search.study.surrogates.roofline import Roofline
from tilestep.search.trial import History

_LEARNERS: dict[str, ModelMaker] = {
    "random forest": Forest,
    "XGBoost": Boosting,
    "Gaussian process": gaussian_process,
}
_LEARNED_FROM = 20
_NINETY = 1.645
_MOST_POINTS = 150
_SHOWN = metrics.TARGETS.index(0.9), metrics.TARGETS.index(0.95)


def judge_models(spaces: Sequence[RecordedSpace], prior: Prior, seeds: int) -> Findings:
    results: dict[str, list[tuple[list[float], Array]]] = {}
    for space in spaces:
        truth = space.log_seconds
        fixed: dict[str, Scorer] = {
            "roofline": Roofline(ReplayBackend(space, Random())).scores,
            "one-shot": one_shot_scores,
            "prior": prior.scores,
        }
        for seed in range(seeds):
            random = Random(seed)
            order = random.sample(range(len(truth)), len(truth))
            count = min(_LEARNED_FROM, len(truth) // 2)
            seen, rest = order[:count], order[count:]
            timings = np.log([random.choice(e.timings) for e in space.entries.values()])
            for name, score in fixed.items():
                scores = score(space.members)
                scores = scores + np.median((timings - scores)[seen])
                results.setdefault(name, []).append(_judged(scores[rest], truth[rest], np.nan))
            for name, make in _LEARNERS.items():
                model = make(Context(History(space), random, {}, prior))
                for i in seen:
                    model.learn(space.members[i], float(np.exp(timings[i])))
                mean, deviation = model.predict([space.members[i] for i in rest])
                held = float((np.abs(timings[rest] - mean) <= _NINETY * deviation).mean())
                results.setdefault(name, []).append(_judged(mean, truth[rest], held))
    curves = {name: np.mean([curve for _, curve in each], 0) for name, each in results.items()}
    rows: list[list[Finding]] = []
    for name, each in results.items():
        error, correlation, held = np.mean([figures for figures, _ in each], 0).tolist()
        coverage = None if np.isnan(held) else f"{held:.0%}"
        rows.append([name, *shown_precision(curves[name]), f"{error:.1f}%", correlation, coverage])
    headings = ["model", *PRECISION_HEADINGS, "error", "rank correlation", "90% intervals hold"]
    method = (
        f"Each model sees {_LEARNED_FROM} random measurements of a space and predicts the others; "
        "the fixed ones take only their scale from them. Precision and recall are of the schedules "
        "within a targeted share of the best."
    )
    table = FindingsTable("Models", headings, rows)
    return Findings("Models", method, [table], precision_charts(curves))


PRECISION_HEADINGS = [
    f"{kind} at {metrics.TARGETS[i]:.0%}" for i in _SHOWN for kind in ("precision", "recall")
]


def shown_precision(curve: Array) -> list[Finding]:
    return [float(value) for i in _SHOWN for value in curve[:, i]]


def precision_charts(curves: dict[str, Array]) -> list[Chart]:
    return [
        Chart(
            kind.capitalize(),
            "targeted share of the best",
            kind,
            [Series(name, [*metrics.TARGETS], curve[i].tolist()) for name, curve in curves.items()],
        )
        for i, kind in enumerate(("precision", "recall"))
    ]


def judge_distances(spaces: Sequence[RecordedSpace], prior: Prior) -> Findings:
    measures: dict[str, Callable[..., Array]] = {
        "Hamming": distances.hamming,
        "Euclidean": distances.euclidean,
        "effects": lambda a, b: distances.weighted(a, b, prior.kernel.weights),
        "effects with the prior's difference": prior.distance,
    }
    rows: list[list[Finding]] = []
    for name, measure in measures.items():
        correlations = []
        for space in spaces:
            chosen = _thinned(len(space.members))
            members, times = [space.members[i] for i in chosen], space.log_seconds[chosen]
            pairs = np.triu_indices(len(members), 1)
            differences = np.abs(times[:, None] - times)[pairs]
            apart = measure(members, members)[pairs]
            correlations.append(metrics.rank_correlation(apart, differences))
        rows.append([name, float(np.mean(correlations)), *correlations])
    headings = ["distance", "mean", *(space.recording.name for space in spaces)]
    method = "The rank correlation of a pair's distance with the difference of its log times."
    return Findings("Neighbourhoods", method, [FindingsTable("Distances", headings, rows)])


def judge_classical(spaces: Sequence[RecordedSpace]) -> Findings:
    series: dict[str, list[Series]] = {"Throughput": [], "Operational intensity": []}
    rows: list[list[Finding]] = []
    for space in spaces:
        roofline, name = Roofline(ReplayBackend(space, Random())), space.recording.name
        measured, shown = np.exp(space.log_seconds), _thinned(len(space.members))
        rows.append([name])
        models = roofline.throughput_seconds, roofline.intensity_seconds
        for each, model in zip(series.values(), models, strict=True):
            predicted = np.array(list(map(model, space.members)))
            each.append(Series(name, *((x[shown] * 1e6).tolist() for x in (measured, predicted))))
            rows[-1] += metrics.agreement(predicted, measured)
    headings = ["layer", "throughput ÷ measured", "its rank correlation"]
    headings += ["intensity ÷ measured", "its rank correlation"]
    method = (
        "Throughput is llvm-mca's pace for the register tile's loop. Intensity is the time of the "
        "bytes moved at the measured bandwidths."
    )
    charts = [
        Chart(t, "measured µs", "predicted µs", each, "agreement") for t, each in series.items()
    ]
    table = FindingsTable("Classical models", headings, rows)
    return Findings("The classical models", method, [table], charts)


def describe_spaces(spaces: Sequence[RecordedSpace]) -> Findings:
    origins = {"with the constraints": "uniform", "without": "unconstrained"}
    levels = np.linspace(0, 1, 51)
    rows: list[list[Finding]] = []
    pooled: dict[str, list[float]] = {name: [] for name in origins}
    for space in spaces:
        rows.append([space.recording.name, str(space.task.problem), str(len(space.all))])
        for name, origin in origins.items():
            shares = [
                space.best_seconds / e.seconds for e in space.all.values() if e.origin == origin
            ]
            pooled[name] += shares
            good = f"{np.mean(np.array(shares) >= 0.9):.0%}" if shares else None
            rows[-1] += [float(np.median(shares)) if shares else None, good]
    headings = ["space", "layer", "recorded", "median", "over 90%"]
    headings += ["median, unconstrained", "over 90%, unconstrained"]
    series = [
        Series(name, levels.tolist(), (np.array(shares)[:, None] >= levels).mean(0).tolist())
        for name, shares in pooled.items()
        if shares
    ]
    chart = Chart("Distribution", "share of the best known", "schedules at least so fast", series)
    method = "The speed of uniform draws against the best known, with and without the constraints."
    return Findings("The spaces", method, [FindingsTable("Spaces", headings, rows)], [chart])


def _judged(predicted: Array, truth: Array, held: float) -> tuple[list[float], Array]:
    figures = metrics.percentage_error(predicted, truth), metrics.rank_correlation(predicted, truth)
    return [*figures, held], metrics.precision_and_recall(predicted, truth)


def _thinned(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)[:_MOST_POINTS]
