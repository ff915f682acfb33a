"""The drawings of the pages, as inline SVG from Matplotlib."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Annotation
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from tilestep.search.study.findings import Chart

KEPT, DROPPED, FAILED, PLAIN = "#1a8a4a", "#9aa4b2", "#c8372d", "#1f62b5"
_LABEL_POINTS = 13, 10  # the width and height that a number of two digits needs
_COLOURS = [*matplotlib.colormaps["tab10"].colors, "black", "gold", "navy"]
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tilestep",
    "text.parse_math": False,  # users' names are text
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.prop_cycle": cycler(color=_COLOURS),
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Branch:
    """A decision in the tree: its stage, its row, and the row of the decision before it."""

    stage: int
    row: int
    parent_row: int
    label: str
    colour: str


@contextmanager
def canvas(title: str, width: float = 6.2, height: float = 3.4) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts
        axes = Figure((width, height), layout="constrained").add_subplot()
        axes.set_title(title)
        yield axes


def svg_of(axes: Axes) -> Markup:
    no_metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
    axes.figure.savefig(text := io.StringIO(), format="svg", metadata=no_metadata)
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def chart(content: Chart) -> Markup:
    with canvas(content.title) as axes:
        for series in content.series:
            if content.kind == "agreement":
                axes.scatter(series.x, series.y, 9, label=series.name, alpha=0.6, linewidths=0)
                continue
            (line,) = axes.plot(series.x, series.y, label=series.name, linewidth=1.3)
            if series.low:
                shade = line.get_color()
                axes.fill_between(series.x, series.low, series.high, color=shade, alpha=0.15, lw=0)
        if content.kind == "agreement":
            values = [
                value for series in content.series for value in (*series.x, *series.y) if value > 0
            ]
            span = min(values), max(values)
            axes.plot(span, span, color=DROPPED, linewidth=0.8)
            _logarithmic(axes, "y")
        if content.kind != "lines" and any(series.x for series in content.series):
            _logarithmic(axes, "x")
        axes.set(xlabel=content.x_label, ylabel=content.y_label)
        if len(content.series) > 1:
            axes.legend(fontsize=7.5, loc="center left", bbox_to_anchor=(1, 0.5))
        return svg_of(axes)


def time_by_layer(labels: Sequence[str], seconds: Sequence[float]) -> Markup:
    with canvas("Time by layer", height=max(3.4, 0.6 + 0.19 * len(labels))) as axes:
        axes.barh(range(len(labels)), np.array(seconds) * 1e3, color=PLAIN, tick_label=labels)
        axes.set(xlabel="ms, times its count", ylim=(max(6, len(labels)) - 0.4, -0.6))
        return svg_of(axes)


def roofline(
    peak: float, bandwidths: Sequence[float], points: dict[int, tuple[float, float]]
) -> Markup:
    """A point is a layer's operations for each byte into L1, and its operations a second."""
    with canvas("Roofline of one core") as axes:
        x, y = np.array(list(points.values())).T
        span = np.geomspace(min(0.5, x.min() / 2), max(16, 2 * x.max()), 100)
        for level, bandwidth in zip(("L2", "L3", "memory"), bandwidths, strict=True):
            roof = np.minimum(peak, bandwidth * span) / 1e9
            axes.plot(span, roof, linewidth=1, label=f"{level}, {bandwidth / 1e9:.0f} GB/s")
        axes.scatter(x, y / 1e9, 16, "black", zorder=3)
        _logarithmic(axes, "x")
        _logarithmic(axes, "y")
        axes.set(xlabel="operations done for each byte into L1", ylabel="GFLOP/s done")
        axes.legend(title=f"peak {peak / 1e9:.0f} GFLOP/s", loc="lower right")
        label_apart(axes, {number: (x, y / 1e9) for number, (x, y) in points.items()})
        return svg_of(axes)


def label_apart(axes: Axes, points: dict[int, tuple[float, float]]) -> list[Annotation]:
    """Each number in the nearest free cell of a grid, with a line to its point."""
    axes.figure.draw_without_rendering()
    axes.figure.set_layout_engine("none")  # the places are in pixels, so nothing may move now
    size = np.array(_LABEL_POINTS) * axes.figure.dpi / 72
    corner, far = axes.get_window_extent().get_points() + np.array([size, -size]) / 2
    sides = (np.arange(*limits) for limits in zip(corner, far, size, strict=True))
    cells = np.array(list(product(*sides)))
    dots = axes.transData.transform(list(points.values()))
    is_free = (np.abs(cells[:, None] - dots) > 0.75 * size).any(2).all(1)
    if legend := axes.get_legend():
        is_free &= [not legend.get_window_extent().padded(size[0]).contains(*c) for c in cells]
    labels = []
    for (number, point), dot in zip(points.items(), dots, strict=True):
        cell = np.where(is_free, np.hypot(*(cells - dot).T), np.inf).argmin()
        is_free[cell] = False
        place = axes.transData.inverted().transform(cells[cell])
        line = {"arrowstyle": "-", "color": DROPPED, "lw": 0.5, "shrinkA": 0, "shrinkB": 1}
        labels.append(
            axes.annotate(number, point, place, size=7.5, ha="center", va="center", arrowprops=line)
        )
    return labels


def convergence(
    numbers: Sequence[int], seconds: Sequence[float], parts: dict[str, dict[int, float]]
) -> Markup:
    """`parts` has, for each depth, what its trials foretold of the whole time."""
    with canvas("Convergence", height=2.7) as axes:
        times = np.array(seconds) * 1e6
        axes.scatter(numbers, times, 12, DROPPED, label="a whole run")
        for (depth, runs), marker in zip(parts.items(), "x+", strict=False):
            foretold = np.array([*runs.values()]) * 1e6
            axes.scatter([*runs], foretold, 14, PLAIN, marker=marker, lw=0.8, label=f"a {depth}")
        shown = np.array([*seconds, *(s for runs in parts.values() for s in runs.values())]) * 1e6
        axes.step(
            numbers, np.minimum.accumulate(times), KEPT, where="post", label="the best so far"
        )
        limits = 0.95 * shown.min(), min(1.1 * shown.max(), 2 * times[0])
        axes.set(xlabel="run", ylabel="µs", ylim=limits)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))
        return svg_of(axes)


def foresight(
    measured: Sequence[float], predicted: Sequence[float], deviations: Sequence[float]
) -> Markup:
    with canvas("Predicted before each trial, with 90% intervals", height=2.7) as axes:
        x, y = np.array(measured) * 1e6, np.array(predicted) * 1e6
        reach = np.exp(1.645 * np.array(deviations))
        axes.errorbar(
            x, y, [y - y / reach, y * reach - y], fmt="o", ms=3, c=PLAIN, ecolor="#c5d6ec", lw=1
        )
        axes.axline((x.min(), x.min()), slope=1, color=DROPPED, linewidth=0.8)
        axes.set(xlabel="measured µs", ylabel="predicted µs")
        return svg_of(axes)


def decision_tree(branches: Sequence[Branch], ends: dict[int, tuple[str, str]]) -> Markup:
    """`ends` has the text and the colour at the end of each row."""
    title = "Decisions: committed in green, rolled back in grey, failed in red"
    stages = 1 + max(branch.stage for branch in branches)
    widths = [
        3 + max(len(b.label) for b in branches if b.stage == stage) for stage in range(stages)
    ]
    starts = np.cumsum([0, *widths])
    with canvas(title, max(6, (starts[-1] + 14) / 15.5), 0.5 + 0.17 * len(ends)) as axes:
        for b in sorted(branches, key=lambda branch: branch.colour == KEPT):
            x, end = starts[b.stage : b.stage + 2]
            axes.plot([x - 1, x - 1, end - 1], [b.parent_row, b.row, b.row], b.colour, lw=0.8)
            colour = "#4a5565" if b.colour == DROPPED else b.colour
            backing = {"color": "w", "pad": 0.3}
            axes.text(x, b.row, b.label, size=7.5, va="center", color=colour, bbox=backing)
        for row, (text, colour) in ends.items():
            axes.text(starts[-1], row, text, size=7.5, va="center", color=colour)
        axes.set(xlim=(-2, starts[-1] + 14), ylim=(len(ends) - 0.4, -0.6))
        axes.axis("off")
        return svg_of(axes)


def _logarithmic(axes: Axes, name: str) -> None:
    axes.set(**{f"{name}scale": "log"})
    axis = getattr(axes, f"{name}axis")
    axis.set_major_locator(LogLocator(subs=(1, 3), numticks=12))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())
