"""`tilestep report`: what was tried, and why the winner won."""

from collections.abc import Sequence
from contextlib import closing
from math import exp
from pathlib import Path
from types import SimpleNamespace

from markupsafe import Markup

from tilestep.passes.gpu.backend import GPU
from tilestep.passes.measure import busy
from tilestep.passes.mlir.host import host_target
from tilestep.plugin import files
from tilestep.plugin.devices import backend_for
from tilestep.plugin.gpus import gpu_prior
from tilestep.plugin.options import Options
from tilestep.plugin.progress import duration
from tilestep.plugin.records import existing_store
from tilestep.plugin.reports.listings import listings
from tilestep.plugin.reports.pages import plots, write_page
from tilestep.plugin.reports.path import path_of
from tilestep.plugin.reports.precisions import tolerance_sections
from tilestep.plugin.reports.shipped import Shipped, of_inputs, of_the_store
from tilestep.plugin.reports.steps import depth_rows, log_rows
from tilestep.plugin.tuning import prior_for
from tilestep.schedules.cpu.cost import bytes_moved
from tilestep.schedules.cpu.dots import products_a_lane
from tilestep.schedules.errors import InputError
from tilestep.schedules.measurement import Timed
from tilestep.schedules.protocols import Candidate, Option
from tilestep.search.models.gaussian import GaussianProcess
from tilestep.search.prior.prior import Prior
from tilestep.search.trial import History

_MOST_DOTS = 400
_MOST_ROWS = 30  # of a tree: the first trials, and the fastest
_MOST_PREDICTIONS = 150


def write_report(inputs: Sequence[str], options: Options, path: Path) -> None:
    """Of the inputs' layers or, with no input, of all that the store has."""
    files.check_output(path, suffixes=(".html", ".htm"), inputs=[*inputs, *options.files])
    with closing(existing_store(options)) as store:
        found = of_inputs(inputs, options, store) if inputs else of_the_store(options, store)
        tolerances = tolerance_sections(store, [*map(str, inputs)] or None)
    if not (found.layers or tolerances):
        subject = "of these inputs, with these options" if inputs else "to report"
        raise InputError(f"{options.store_path}: there are no records {subject}; tune first")
    prior = prior_for(options)
    layers = [_layer(x, gpu_prior() if x.backend == GPU.name else prior) for x in found.layers]
    labels = [f"{number}. {layer.problem}" for number, layer in enumerate(layers, 1)]
    overview = [plots.time_by_layer(labels, [layer.seconds * layer.count for layer in layers])]
    write_page(
        path,
        "report.html",
        subject=", ".join(map(str, inputs)) or "All records",
        cpus=dict.fromkeys(each.history.space.task.target.key for each in found.layers),
        layers=layers,
        networks=found.networks,
        tolerances=tolerances,
        has_inputs=bool(inputs),
        left_out=found.left_out,
        overview=overview * bool(layers) + _roofline(found.layers),
    )


def _roofline(layers: list[Shipped]) -> list[Markup]:
    """The roof is measured now, so only this machine's layers stand under it."""
    points: dict[int, dict[int, tuple[float, float]]] = {}  # by the products in a lane
    for number, layer in enumerate(layers, 1):
        timed, task = layer.timed, layer.history.space.task
        if task.target == host_target() and task.problem.compute in ("f32", "i32"):
            plan, own = layer.candidate.plan, task
            work = plan.nest.flops / plan.workers * task.problem.channels / plan.problem.channels
            point = work / max(bytes_moved(plan)[0], work / 256), work / timed.seconds
            points.setdefault(products_a_lane(task), {})[number] = point
    if not points:
        return []
    with closing(backend_for(Options())) as backend:
        peak, bandwidths = backend.peak(own), backend.bandwidths(own)
        busy.warn_if_busy(backend.waited_share())
    return [plots.roofline(peak * times, bandwidths, each) for times, each in points.items()]


def _layer(shipped: Shipped, prior: Prior) -> SimpleNamespace:
    """For the template. The search is that of the layer alone, and all else of the shipped code."""
    history, backend = shipped.history, shipped.backend
    winner, seconds, task = history.winner, history.best_seconds, history.space.task
    trials = [trial for trial in history.trials if trial.kind != "race"]
    whole = {
        number: (history.space.complete(trial.schedule), trial.outcome.seconds)
        for number, trial in enumerate(trials, 1)
        if trial.kind == "measure" and isinstance(trial.outcome, Timed)
    } or {1: (winner, seconds)}
    # The final race sets another pace than the trials had.
    pace = seconds / dict(whole.values()).get(winner, seconds)
    candidates, times = [c for c, _ in whole.values()], [pace * s for _, s in whole.values()]
    parts: dict[str, dict[int, float]] = {}
    for number, trial in list(enumerate(trials, 1))[:: 1 + len(trials) // _MOST_DOTS]:
        if trial.depth and isinstance(trial.outcome, Timed):
            parts.setdefault(trial.depth, {})[number] = pace * trial.outcome.seconds
    drawings = [plots.convergence(list(whole), times, parts), *_foresight(candidates, times, prior)]
    nest, assembly = listings(backend, shipped.candidate)
    first = history.measured.get(candidates[0], Timed(seconds)).seconds
    return SimpleNamespace(
        name=shipped.name,
        problem=f"{task.problem}"
        + f", {task.threads} threads" * (task.threads > 1)
        + {"tvm": " through TVM", "transform": " through transform"}.get(backend, ""),
        count=shipped.count,
        seconds=shipped.timed.seconds,
        gflops=task.problem.flops / shipped.timed.seconds / 1e9,
        gain=seconds / first,
        trials=history.count,
        error=shipped.timed.error or 0,
        schedule=shipped.candidate.text,
        placing=_placing(shipped) if shipped.is_arranged else "",
        winner=winner.text,
        verdict=_verdict(history, [n for n, (c, _) in whole.items() if c == winner]),
        drawings=drawings,
        tree=_tree(history),
        depths=depth_rows(history, prior),
        path=path_of(history),
        log=log_rows(history),
        nest=nest,
        assembly=assembly,
    )


def _placing(shipped: Shipped) -> str:
    words = f"In its place in the network it takes {duration(shipped.timed.seconds)}"
    words += f", and writes the layout {shipped.layout}." if shipped.layout else "."
    if shipped.moves:
        return f"{words} These moves were committed: {'; '.join(shipped.moves)}."
    if shipped.candidate.text != shipped.history.winner.text:
        return f"{words} The network began with this schedule, and no move has replaced it."
    return words


def _verdict(history: History, numbers: list[int]) -> str:
    (winner, timed), *others = history.ranked()
    words = [f"Alone, the winner runs in {duration(timed.seconds)}"]
    runs = sum(trial.kind != "race" for trial in history.trials)
    words += [f", and was run {number} of {runs}" for number in numbers[:1]]
    rivals = {"The runner-up": others[:1]}
    rivals["The best of another algorithm"] = [
        p for p in others[1:] if p[0].parts[0] != winner.parts[0]
    ]
    for title, (rival, its) in ((title, each[0]) for title, each in rivals.items() if each):
        parts = zip(history.space.stages, winner.parts, rival.parts, strict=True)
        changes = [" ".join(map(str, b)) or f"no {stage.name}" for stage, a, b in parts if a != b]
        loss = its.seconds / timed.seconds - 1
        words.append(f". {title} takes {loss:.1%} longer, with {', '.join(changes)}")
    return "".join(words) + "."


def _foresight(
    candidates: Sequence[Candidate], times: Sequence[float], prior: Prior
) -> list[Markup]:
    model, predictions = GaussianProcess(prior), []
    for candidate, seconds in zip(candidates[:_MOST_PREDICTIONS], times, strict=False):
        (mean,), (deviation,) = model.predict([candidate])
        predictions.append((seconds, exp(mean), float(deviation)))
        model.learn(candidate, seconds)
    # The first is made before anything is known of this machine's pace.
    return [plots.foresight(*zip(*predictions[1:], strict=True))] if predictions[1:] else []


def _tree(history: History) -> Markup:
    winner = history.winner
    fastest = [candidate for candidate, _ in history.ranked()[: _MOST_ROWS // 3]]
    shown = list(dict.fromkeys([*fastest, *history.measured]))[:_MOST_ROWS]
    ends: dict[tuple[Option, ...], tuple[str, str]] = {}
    for candidate in shown:
        outcome = history.measured[candidate]
        if isinstance(outcome, Timed):
            colour = plots.KEPT if candidate == winner else plots.DROPPED
            ends[candidate.parts] = duration(outcome.seconds), colour
        else:
            ends[candidate.parts] = outcome.kind, plots.FAILED
    for run in sorted(history.partial_runs, key=lambda run: run.ratio)[: _MOST_ROWS // 3]:
        if not any(path[: len(run.prefix)] == run.prefix for path in ends):
            ends[run.prefix] = f"{run.depth}, {run.ratio - 1:+.0%}", plots.DROPPED
    stages = [i for i in range(len(winner.parts)) if any(any(path[i : i + 1]) for path in ends)]
    # The winner's row comes first, and each subtree stays together.
    order: dict[object, int] = {}
    paths = sorted(
        ends, key=lambda p: [order.setdefault(p[: i + 1], len(order)) for i in range(len(p))]
    )
    rows: dict[object, int] = {(): 0}
    branches = []
    for row, path in enumerate(paths):
        parent: tuple[Option, ...] = ()
        for column, stage in enumerate(stage for stage in stages if stage < len(path)):
            if (prefix := path[: stage + 1]) not in rows:
                rows[prefix], label = row, " ".join(map(str, path[stage]))
                branches.append(plots.Branch(column, row, rows[parent], label, ends[path][1]))
            parent = prefix
    return plots.decision_tree(branches, {row: ends[path] for row, path in enumerate(paths)})
