"""The report's part on a tolerance: what was tried, and each layer's precision."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from markupsafe import Markup

from tilestep.plugin.reports.pages import plots
from tilestep.schedules.precisions import Attempt, Precisions
from tilestep.search.network.journal import NetworkStore


@dataclass(frozen=True)
class ToleranceSection:
    name: str
    found: Precisions
    drawing: Markup


def tolerance_sections(store: NetworkStore, names: Iterable[str] | None) -> list[ToleranceSection]:
    """The latest search for each tolerance, of the models of these names or else of all."""
    latest = {x.subject.key: (x.name, x.precisions) for x in store.entries() if x.precisions}
    return [
        ToleranceSection(name, found, _drawing(found))
        for name, found in latest.values()
        if names is None or name in names
    ]


def pareto_front(attempts: Iterable[Attempt]) -> list[tuple[float, float]]:
    """The errors and times of those that no other betters in both."""
    front: list[tuple[float, float]] = []
    for error, seconds in sorted((x.error, x.seconds) for x in attempts if x.error is not None):
        front += [(error, seconds)] * (not front or seconds < front[-1][1])
    return front


def _drawing(found: Precisions) -> Markup:
    with plots.canvas("Time against error") as axes:
        errors, times = zip(*pareto_front(found.attempts), strict=True)
        axes.step(errors, 1e3 * np.array(times), plots.PLAIN, where="post", label="Pareto front")
        for ending, label, colour in (
            ("commit", "committed", plots.KEPT),
            ("rollback", "rolled back", plots.DROPPED),
        ):
            own = [x for x in found.attempts if x.ending == ending and x.error is not None]
            points = [x.error for x in own], [1e3 * x.seconds for x in own]
            axes.scatter(*points, color=colour, label=label, zorder=3)
        axes.axvline(found.tolerance, color=plots.FAILED, linestyle="--", label="tolerance")
        axes.set_xscale("symlog", linthresh=found.tolerance / 10)
        axes.set(xlabel="error, as a share of the largest output", ylabel="ms")
        axes.legend()
        return plots.svg_of(axes)
