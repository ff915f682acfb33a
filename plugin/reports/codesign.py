"""The results of `tilestep codesign`, for a terminal and as a page."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from markupsafe import Markup

from tilestep.plugin.machines.codesign import Outcome
from tilestep.plugin.progress import duration, print_table

_UNITS = {"bandwidth": ", GB/s", "clock": ", GHz", "fma": " units"}


def print_outcomes(name: str, outcomes: Sequence[Outcome], swept: int) -> None:
    print(f"{name}: {_summary(outcomes, swept)}")
    headings, rows = _table(outcomes)
    print_table(headings, rows, left=(*outcomes[0].settings, "bound by"))
    fastest = min(outcomes, key=lambda each: each.seconds)
    print(f"\nthe costly layers of the fastest, {_label(fastest)}:")
    layers = [[x.kernel, str(x.count), duration(x.seconds), x.bound] for x in fastest.layers]
    print_table(["layer", "count", "simulated time", "bound by"], layers, ("layer", "bound by"))


def write_codesign_page(path: Path, name: str, outcomes: Sequence[Outcome], swept: int) -> None:
    from tilestep.plugin.reports.pages import write_page

    write_page(
        path,
        "codesign.html",
        name=name,
        summary=_summary(outcomes, swept),
        table=_table(outcomes),
        drawings=[_against(resource, outcomes) for resource in outcomes[0].settings],
        machines=[(_label(each), each.layers) for each in outcomes],
    )


def _label(outcome: Outcome) -> str:
    return " ".join(f"{n}={value}" for n, value in (outcome.settings or outcome.machine).items())


def _summary(outcomes: Sequence[Outcome], swept: int) -> str:
    first = outcomes[0]
    same = (name for name in first.machine if len({x.machine[name] for x in outcomes}) == 1)
    fixed = " ".join(f"{name}={first.machine[name]}" for name in same)
    chosen = f" of {swept:,}" * (swept > len(outcomes))
    return f"simulated, not measured, on {len(outcomes)}{chosen} machine(s) with {fixed}"


def _table(outcomes: Sequence[Outcome]) -> tuple[list[str], list[list[str]]]:
    headings = ["simulated time", "90% interval", "gain by retuning", "bound by", "Pareto front"]
    rows = []
    for each in outcomes:
        bounds = Counter[str]()
        for layer in each.layers:
            bounds[layer.bound] += round(1e9 * layer.seconds)
        times = duration(each.seconds), " to ".join(map(duration, each.interval))
        rest = f"{each.retuning_gain:.2f}", bounds.most_common(1)[0][0], "yes" * each.is_on_front
        rows.append([*map(str, each.settings.values()), *times, *rest])
    return [*outcomes[0].settings, *headings], rows


def _against(resource: str, outcomes: Sequence[Outcome]) -> Markup:
    from tilestep.plugin.reports.pages.plots import DROPPED, KEPT, canvas, svg_of

    ticks = sorted({(each.amounts[resource], str(each.settings[resource])) for each in outcomes})
    x = np.array([ticks.index((e.amounts[resource], str(e.settings[resource]))) for e in outcomes])
    low, y, high = 1e3 * np.array([(e.interval[0], e.seconds, e.interval[1]) for e in outcomes]).T
    on_front = np.array([e.is_on_front for e in outcomes])
    spread = x + np.linspace(-0.2, 0.2, len(x) + 2)[1:-1]
    with canvas(f"Simulated time against {resource}", 4.6) as axes:
        groups = (
            (on_front, KEPT, "on the Pareto front"),
            (~on_front, DROPPED, "no gain over a lesser one"),
        )
        for own, colour, label in (group for group in groups if group[0].any()):
            bars = [(y - low)[own], (high - y)[own]]
            axes.errorbar(spread[own], y[own], bars, fmt="o", ms=4, lw=0.6, c=colour, label=label)
        best = [y[x <= tick].min() for tick in range(len(ticks))]
        axes.step(range(len(ticks)), best, KEPT, where="post", lw=1, label="the best with no more")
        axes.set_xticks(range(len(ticks)), [text for _, text in ticks])
        axes.set(xlabel=resource + _UNITS.get(resource, ""), ylabel="simulated ms", ylim=(0, None))
        axes.legend(fontsize=7.5)
        return svg_of(axes)
