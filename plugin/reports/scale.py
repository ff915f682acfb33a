"""`tilestep scale`: a formula for a layer's or a model's time, from a few cheap sizes."""

import re
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import product
from math import prod

from tilestep.passes.measure import busy
from tilestep.passes.measure.cores import usable_count
from tilestep.plugin.devices import backend_for
from tilestep.plugin.importers import SourceLike, read_input
from tilestep.plugin.options import Options, whole_number
from tilestep.plugin.progress import duration, print_table
from tilestep.plugin.tuning import network_of, recorded_choices, tuned_choices
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.conv.resize import resized
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule
from tilestep.search.scaling import ScalingLaw, SizePoint, sample_until_satisfied

PARAMETERS = ("batch", "size", "channels", "threads")
_MOST_POINTS, _MOST_CONTINUED = 1000, 16
_TIMING_SECONDS = 0.25


@dataclass(frozen=True)
class PredictedTime:
    point: dict[str, int]
    seconds: float
    measured: float | None
    warning: str | None


@dataclass(frozen=True)
class Scaling:
    formula: ScalingLaw
    samples: dict[SizePoint, float]
    grid_points: int
    # The sampled points' run time, as a share of that of the grid up to the predictions.
    cost: float
    sampling_seconds: float
    predictions: list[PredictedTime]

    def as_json(self) -> dict[str, object]:
        points = (dict(zip(self.formula.names, point, strict=True)) for point in self.samples)
        samples = zip(points, self.samples.values(), strict=True)
        return {
            "format": 1,
            "formula": str(self.formula),
            "error": self.formula.error,
            "cost": self.cost,
            "samples": [{"point": point, "seconds": seconds} for point, seconds in samples],
            "predictions": [vars(prediction) for prediction in self.predictions],
        }


class _Family:
    """The input's layers at any point. `size` and `channels` are those of its first layer."""

    def __init__(self, given: SourceLike, options: Options) -> None:
        self.sites = network_of(read_input(given, options), options, None).sites
        if not self.sites:
            raise InputError(f"{given}: it has no convolution")
        first = self.sites[0].task.problem
        sizes = first.batch, first.windows[2].size, first.groups * first.filters, options.threads
        self.own = dict(zip(PARAMETERS, sizes, strict=True))

    def tasks(self, point: Mapping[str, int]) -> Counter[Task]:
        batch, size, channels = (
            point.get(name, self.own[name]) / self.own[name] for name in PARAMETERS[:3]
        )
        counts: Counter[Task] = Counter()
        for site in self.sites:
            problem = site.task.problem
            problem = resized(problem, batch, size, channels, is_stem=problem.channels <= 4)
            threads = point.get("threads", site.task.threads)
            counts[replace(site.task, problem=problem, threads=threads)] += site.count
        return counts

    def working_set(self, point: Mapping[str, int]) -> float:
        """Bytes of the layer with the most work, on each thread."""
        task = max(self.tasks(point), key=lambda task: task.problem.flops)
        problem = task.problem
        elements = prod(problem.image_extents.values()) + prod(problem.output_extents.values())
        return (elements * size_of(problem.compute) + problem.weight_bytes) / task.threads


def scale(
    given: SourceLike,
    options: Options,
    varied: Sequence[str],
    wanted: Sequence[str],
    tolerance: float,
    check: bool,
) -> Scaling:
    grid, points = _parse_grid(varied), list(map(_parse_point, wanted))
    family = _Family(given, options)
    grid = {name: values or _usual_values(name, family.own[name]) for name, values in grid.items()}
    names = list(grid)
    if unvaried := [name for point in points for name in point if name not in grid]:
        raise InputError(f"--predict names {unvaried[0]}, which --vary does not")
    if prod(map(len, grid.values())) > _MOST_POINTS:
        raise InputError(f"the grid has more than {_MOST_POINTS} points")
    for name, values in grid.items():
        if len(values) < (2 if name == "threads" and len(grid) > 1 else 3):
            raise InputError(f"a formula needs three values or more of {name}")
    largest = {name: max(values) for name, values in grid.items()}
    farthest = {name: n if name == "threads" else 4 * n for name, n in largest.items()}
    points = [{name: family.own[name] for name in names} | point for point in points or [farthest]]
    measured = [task for point in (largest, *points * check) for task in family.tasks(point)]
    for task in measured:
        if task.threads > usable_count():
            raise InputError(f"{task.threads} threads cannot be measured on this machine's cores")
        if task.problem.fault:
            raise InputError(f"{task.problem}: this is too large to run")

    def at(point: SizePoint) -> dict[str, int]:
        return dict(zip(names, point, strict=True))

    def work(point: SizePoint) -> float:
        counts = family.tasks(at(point))
        return sum(task.problem.flops * count / task.threads for task, count in counts.items())

    most_threads = max(task.threads for task in measured)
    with closing(_Stopwatch(replace(options, threads=most_threads))) as stopwatch:
        started = time.perf_counter()
        formula, samples = sample_until_satisfied(
            grid, work, lambda point: stopwatch.seconds(family.tasks(at(point))), tolerance
        )
        spent = time.perf_counter() - started
        predictions = [
            PredictedTime(
                point,
                formula(tuple(point.values())),
                stopwatch.seconds(family.tasks(point)) if check else None,
                _boundary(family, point, list(map(at, samples))),
            )
            for point in points
        ]
        busy.warn_if_busy(stopwatch.most_waited)
    if formula.error > tolerance:
        warnings.warn("no formula fits these times within the tolerance", stacklevel=1)
    for prediction in (prediction for prediction in predictions if prediction.warning):
        warnings.warn(f"{_text(prediction.point)}: {prediction.warning}", stacklevel=1)
    whole = list(product(*(_continued(grid[name], max(p[name] for p in points)) for name in names)))
    cost = sum(samples.values()) / sum(samples.get(point) or formula(point) for point in whole)
    return Scaling(formula, samples, len(whole), cost, spent, predictions)


def print_scaling(scaling: Scaling) -> None:
    formula = scaling.formula
    print(f"time = {formula}")
    print(
        f"cross-validated error {formula.error:.1%}, from {len(scaling.samples)} of "
        f"{scaling.grid_points} points and {scaling.cost:.1%} of their run time, "
        f"in {scaling.sampling_seconds:.0f} s"
    )
    known = [(point, seconds, formula(point)) for point, seconds in scaling.samples.items()]
    predicted = [(tuple(p.point.values()), p.measured, p.seconds) for p in scaling.predictions]
    rows = []
    for note, group in (("", known), ("predicted", predicted)):
        for point, measured, seconds in group:
            miss = f"{seconds / measured - 1:+.0%}" if measured else "-"
            rows.append([*map(str, point), duration(measured), duration(seconds), miss, note])
    print_table([*formula.names, "measured", "formula", "off by", "note"], rows, left=("note",))


class _Stopwatch:
    """Times each kernel beside the first, so that the machine's drift cancels."""

    def __init__(self, options: Options) -> None:
        self._options, self._backend = options, backend_for(options)
        self._anchor: tuple[Task, Schedule] | None = None
        self._pace = self.most_waited = 0.0
        self.close = self._backend.close

    def seconds(self, counts: Counter[Task]) -> float:
        options = replace(self._options, threads=next(iter(counts)).threads)
        if options.trials:
            self._backend.close()  # the search needs its cores
            choices = tuned_choices([list(counts.items())], options)
        else:
            choices = recorded_choices(list(counts), options)
        total, each_seconds = 0.0, _TIMING_SECONDS / len(counts) ** 0.5
        for task, count in counts.items():
            kernel = task, choices[task].schedule
            self._anchor = self._anchor or kernel
            times = self._backend.time_beside([self._anchor, kernel], each_seconds)
            if isinstance(times, Failed):
                raise TilestepError(f"{task.problem}: it cannot be timed ({times})")
            self._pace = self._pace or times[0]
            total += count * times[1] * self._pace / times[0]
        self.most_waited = max(self.most_waited, self._backend.waited_share())
        return total


def _boundary(family: _Family, point: dict[str, int], sampled: list[dict[str, int]]) -> str | None:
    target, own = family.sites[0].task.target, family.working_set(point)
    largest = max(map(family.working_set, sampled))
    for level, size in (("L3", target.l3), ("L2", target.l2)):
        if largest <= size < own:
            return (
                f"its {own / 2**20:.1f} MiB of data outgrow {level}, which held that of every "
                "sampled point, so the formula may be too hopeful"
            )
    if point.get("threads", 1) > max(each.get("threads", 1) for each in sampled):
        return "more threads than were sampled share the memory, so the formula may be too hopeful"
    return None


def _continued(values: list[int], end: int) -> list[int]:
    """The full grid of a parameter: its values, and more at the last spacing up to `end`."""
    step = max(values[-1] - values[-2], (end - values[-1]) // _MOST_CONTINUED)
    return [*values, *range(values[-1] + step, end + 1, step)]


def _usual_values(name: str, own: int) -> list[int]:
    if name == "threads":
        cores = usable_count()
        return sorted({*(n for n in (1, 2, 3, 4, 8, 16) if n < cores), cores})
    if name == "batch":
        return [1, 2, 3, 4]
    step = 16 if name == "channels" and own >= 64 else 1
    return sorted({max(1, round(own * quarters / 4 / step)) * step for quarters in (1, 2, 3, 4)})


def _parse_grid(texts: Sequence[str]) -> dict[str, list[int]]:
    grid = {}
    for text in texts or ["batch"]:
        name, _, values = text.partition("=")
        numbers = (whole_number(name, word, 1, 1 << 20) for word in values.split(",") if values)
        grid[_parameter(name)] = sorted(set(numbers))
    return grid


def _parse_point(text: str) -> dict[str, int]:
    pairs = (part.partition("=") for part in re.split("[,;]", text))
    return {_parameter(name): whole_number(name, value, 1, 1 << 20) for name, _, value in pairs}


def _parameter(name: str) -> str:
    if name.strip().lower() not in PARAMETERS:
        raise InputError(f"there is no parameter {name!r}; choose from {', '.join(PARAMETERS)}")
    return name.strip().lower()


def _text(point: Mapping[str, int]) -> str:
    return ",".join(f"{name}={value}" for name, value in point.items())
