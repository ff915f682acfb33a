"""Judges the models of machine code on layers that they have not seen."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from random import Random

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate
from tilestep.search.study import metrics
from tilestep.search.study.findings import Finding, Findings, FindingsTable
from tilestep.search.study.models import PRECISION_HEADINGS, precision_charts, shown_precision
from tilestep.search.study.replay import RecordedSpace
from tilestep.search.study.surrogates.instructions import CodeModel, Evidence, InstructionCounts

_FOLDS = 3
_TUNED_ON = 20


def judge_cost_models(spaces: Sequence[RecordedSpace]) -> Findings:
    title = "Cost models"
    if len(spaces) < 2:
        return Findings(title, "They need two recorded spaces or more.", [])
    owners = {space.task: space for space in spaces}

    def evidence(candidate: Candidate) -> Evidence:
        space = owners[candidate.plan.nest.task]
        entry = space.entries[candidate]
        return Evidence(space.recording.loops[entry.loop], entry.misses, space.recording.peak)

    makers: dict[str, Callable[..., CodeModel]] = {"instruction counts": InstructionCounts}
    note = " The LSTM and the graph network need the extra `learned`."
    if find_spec("torch"):
        from tilestep.search.study.surrogates.neural import NeuralModel

        makers["LSTM"] = partial(NeuralModel, as_graph=False)
        makers["graph network"], note = partial(NeuralModel, as_graph=True), ""
    rows: list[list[Finding]] = []
    curves = {}
    for name, make in makers.items():
        for sees_misses in (False, True):
            label = name + " with misses" * sees_misses
            model = partial(make, evidence, sees_misses=sees_misses)
            figures, curves[label] = _cross_validated(model, list(owners.values()))
            error, ordering, tuned = figures.tolist()
            rows.append(
                [label, f"{error:.0f}%", ordering, *shown_precision(curves[label]), f"{tuned:.0f}%"]
            )
    headings = ["model", "error", "pairs in order", *PRECISION_HEADINGS, "error, fine-tuned"]
    sources = sorted({entry.misses.source for space in spaces for entry in space.entries.values()})
    method = (
        f"Each is trained on some of the spaces and predicts the others' times outright. The last "
        f"column is after {_TUNED_ON} measurements of the new layer. The misses come from: "
        f"{', '.join(sources)}.{note}"
    )
    return Findings(title, method, [FindingsTable(title, headings, rows)], precision_charts(curves))


def _cross_validated(
    make: Callable[[], CodeModel], spaces: list[RecordedSpace]
) -> tuple[Array, Array]:
    figures, curves = [], []
    for fold in range(min(_FOLDS, len(spaces))):
        model, unseen = make(), spaces[fold::_FOLDS]
        for space in (space for space in spaces if space not in unseen):
            for candidate, entry in space.entries.items():
                model.learn(candidate, entry.seconds)
        for space in unseen:
            truth = space.log_seconds
            predicted, _ = model.predict(space.members)
            curves.append(metrics.precision_and_recall(predicted, truth))
            # The copy shares the samples' candidates, which are many and never change.
            shared = {id(c): c for each in spaces for c in each.members}
            tuned, order = deepcopy(model, shared), Random(0).sample(range(len(truth)), len(truth))
            count = min(_TUNED_ON, len(truth) // 2)
            for i in order[:count]:
                tuned.learn(space.members[i], float(np.exp(truth[i])))
            after, rest = tuned.predict(space.members)[0], order[count:]
            error = metrics.percentage_error(predicted, truth)
            tuned_error = metrics.percentage_error(after[rest], truth[rest])
            figures.append([error, metrics.pairwise_ordering(predicted, truth), tuned_error])
    return np.mean(figures, 0), np.mean(curves, 0)
