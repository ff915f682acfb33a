"""Which device runs each step of a model, as a mixed-integer program.

One input's steps run one after another. It starts on the first device, and its results end there.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from math import inf, isfinite

import networkx as nx
import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array

from tilestep.schedules.errors import TilestepError

_PATIENCE = 60.0
_GAP = 1e-5
# Among pipelines with the same slowest stage, the one of least latency wins.
_LATENCY_SHARE = 1e-4
_INFEASIBLE = 2


@dataclass(frozen=True)
class Link:
    one: int
    other: int
    rate: float  # bytes a second
    latency: float


@dataclass(frozen=True)
class OpGroup:
    """Ops that stay together. Each field has a value for each device."""

    seconds: Sequence[float]  # infinite where it cannot run
    weights: Sequence[float]  # bytes that stay on the device
    working: Sequence[float]  # bytes that it needs only while it runs


@dataclass(frozen=True)
class PlacedValue:
    size: float
    maker: int | None  # None for an input
    readers: Sequence[int]
    is_output: bool = False


@dataclass(frozen=True)
class Division:
    steps: Sequence[OpGroup]
    values: Sequence[PlacedValue]
    memories: Sequence[float]
    links: Sequence[Link]

    def transfer(self, size: float, source: int, target: int) -> float:
        """By the fastest route. A device on the way takes all of it before it passes it on."""
        if (size, source) not in self._routes:
            graph = nx.MultiGraph()
            graph.add_node(source)
            graph.add_weighted_edges_from(
                (x.one, x.other, x.latency + size / x.rate) for x in self.links
            )
            self._routes[size, source] = nx.single_source_dijkstra_path_length(graph, source)
        return self._routes[size, source].get(target, inf)

    def loads(self, places: Sequence[int]) -> tuple[list[float], list[float]]:
        """For each device, the seconds that it computes, and those in which it receives."""
        computing, receiving = ([0.0] * len(self.memories) for _ in range(2))
        for step, device in zip(self.steps, places, strict=True):
            computing[device] += step.seconds[device]
        for value in self.values:
            source = 0 if value.maker is None else places[value.maker]
            for target in {*(places[i] for i in value.readers), *[0] * value.is_output}:
                receiving[target] += self.transfer(value.size, source, target)
        return computing, receiving

    def memory(self, places: Sequence[int], device: int) -> float:
        own = [step for step, place in zip(self.steps, places, strict=True) if place == device]
        working = max((step.working[device] for step in own), default=0)
        return sum(step.weights[device] for step in own) + working

    def cost(self, places: Sequence[int], *, is_pipeline: bool) -> float:
        """Infinite if it does not fit, or if a device would be two stages of a pipeline."""
        stages = [device for device, _ in groupby(places)]
        fits = all(self.memory(places, i) <= room for i, room in enumerate(self.memories))
        if not fits or (is_pipeline and len(stages) > len({*stages})):
            return inf
        return (max if is_pipeline else sum)(map(sum, zip(*self.loads(places), strict=True)))

    @cached_property
    def _routes(self) -> dict[tuple[float, int], dict[int, float]]:
        return {}


def best_places(division: Division, *, is_pipeline: bool) -> tuple[list[int], float] | None:
    """Each step's device, and the share by which a better plan might exist. None if none fits."""
    steps, devices = division.steps, range(len(division.memories))
    program = _Program()
    unit = sum(min(step.seconds) for step in steps) or 1e-6
    if not isfinite(unit):
        return None
    loads: list[dict[Hashable, float]] = [{} for _ in devices]
    for (i, step), d in product(enumerate(steps), devices):
        program.variable(("on", i, d), most=isfinite(step.seconds[d]), is_whole=True)
        loads[d]["on", i, d] = step.seconds[d] / unit if isfinite(step.seconds[d]) else 0
    for i in range(len(steps)):
        program.require({("on", i, d): 1 for d in devices}, 1, 1)
    for (v, value), target in product(enumerate(division.values), devices):
        arrivals: dict[Hashable, float] = {}
        for source in devices:
            seconds = division.transfer(value.size, source, target)
            if isfinite(seconds) and (value.maker is not None or source == 0):
                program.variable(sent := ("sent", v, source, target))
                arrivals[sent], loads[target][sent] = 1, seconds / unit
                if value.maker is not None:
                    program.require({("on", value.maker, source): 1, sent: -1}, 0)
        for reader in value.readers:
            program.require(arrivals | {("on", reader, target): -1}, 0)
        if value.is_output and target == 0:
            program.require(arrivals, 1)
    for d, room in enumerate(division.memories):
        if isfinite(room):
            program.variable(("working", d))
            held: dict[Hashable, float] = {
                ("on", i, d): s.weights[d] / room for i, s in enumerate(steps)
            }
            program.require(held | {("working", d): 1}, 0, 1)
            for i, step in enumerate(steps):
                program.require({("working", d): 1, ("on", i, d): -step.working[d] / room}, 0)
    costs = {name: cost for load in loads for name, cost in load.items()}
    if is_pipeline:
        costs = {name: _LATENCY_SHARE * cost for name, cost in costs.items()} | {"slowest": 1}
        _in_stages(program, loads, len(steps))
    if (solved := program.minimise(costs)) is None:
        return None
    values, gap = solved
    return [max(devices, key=lambda d: values["on", i, d]) for i in range(len(steps))], gap


def _in_stages(program: "_Program", loads: Sequence[Mapping[Hashable, float]], steps: int) -> None:
    """Each device takes one run of steps at most, and none takes longer than the slowest."""
    program.variable("slowest", most=inf)
    for d, load in enumerate(loads):
        program.require({**load, "slowest": -1}, -inf, 0)
        for i in range(steps):
            program.variable(("starts", i, d))
            before: dict[Hashable, float] = {("on", i - 1, d): 1} if i else {}
            program.require(before | {("starts", i, d): 1, ("on", i, d): -1}, 0)
        program.require({("starts", i, d): 1 for i in range(steps)}, 0, 1)


class _Program:
    """SciPy's solver, with named variables. None is negative."""

    def __init__(self) -> None:
        self._variables: dict[Hashable, tuple[float, bool]] = {}
        self._rows: list[tuple[Mapping[Hashable, float], float, float]] = []

    def variable(self, name: Hashable, most: float = 1, *, is_whole: bool = False) -> None:
        self._variables[name] = most, is_whole

    def require(self, terms: Mapping[Hashable, float], least: float, most: float = inf) -> None:
        self._rows.append((terms, least, most))

    def minimise(
        self, costs: Mapping[Hashable, float]
    ) -> tuple[dict[Hashable, float], float] | None:
        columns = {name: i for i, name in enumerate(self._variables)}
        terms, lows, highs = zip(*self._rows, strict=True)
        cells = ((x, i, columns[name]) for i, row in enumerate(terms) for name, x in row.items())
        entries, *places = zip(*cells, strict=True)
        matrix = coo_array((entries, places), (len(terms), len(columns)))
        mosts, are_whole = np.array([*self._variables.values()], float).T
        found = milp(
            [1e3 * costs.get(name, 0) for name in columns],  # clear of the solver's tolerances
            integrality=are_whole,
            bounds=Bounds(0, mosts),
            constraints=LinearConstraint(matrix, lows, highs),
            options={"time_limit": _PATIENCE, "mip_rel_gap": _GAP},
        )
        if found.status == _INFEASIBLE:
            return None
        if found.x is None:
            raise TilestepError(f"no plan was found in {_PATIENCE:.0f} s ({found.message})")
        return dict(zip(columns, found.x, strict=True)), found.mip_gap if found.status else 0.0
