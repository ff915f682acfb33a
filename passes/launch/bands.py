"""Runs a depthwise layer and its neighbours a band of rows at a time, so the cache holds the rest.

    expand(0..160); depthwise(0..160); project(0..160)
    →   expand(0..21); depthwise(0..20); project(0..20); expand(19..41); depthwise(20..40); ...

The tensor between two such layers is a joint, and has room for one band. Rows that two bands need
are computed twice, which timed no slower than keeping them. Small samples of a batch stay whole.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import get_args

from tilestep.passes.graph.access import GraphTensor
from tilestep.passes.graph.graph import Graph
from tilestep.passes.launch.plan import Argument, Launch, LaunchGroup, LaunchPlan, LayerKernel
from tilestep.schedules.arrangement import BandName, Way, Ways
from tilestep.schedules.conv.parts import Part, for_part, problem_of
from tilestep.schedules.conv.problem import Problem, ceil_div
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.formula import instructions_of
from tilestep.schedules.sizes import unknowns_in

BAND_NAMES: tuple[BandName, ...] = get_args(BandName)
WHOLE, BANDS, SMALL_BANDS = BAND_NAMES
_SIZES = {BANDS: 2.5, SMALL_BANDS: 0.75}  # of a band, in the threads' L2s
_LEAST_BANDS, _MOST_BANDS = 2.25, 32  # that a joint fills under the rule, and that each is launched
_REPEATED = 4  # instructions for each element of a joint, which its trip to memory would cost


@dataclass(frozen=True)
class BandLaunch(Launch):
    """It stands in the group of its chain's last node."""

    node: int  # whose work it does


@dataclass(frozen=True)
class Bands:
    plan: LaunchPlan
    graph: Graph
    target: Target
    threads: int

    def alternatives(self, node: int) -> tuple[BandName, ...]:
        """To what the rule does with that node's result."""
        if not self._is_joint(node) or self._bytes(node) < 2 * self._size(SMALL_BANDS):
            return ()
        if self._by_rule(node) == BANDS:
            return WHOLE, SMALL_BANDS
        return *[BANDS] * (self._bytes(node) > self._size(BANDS)), SMALL_BANDS

    def applied(self, ways: Ways = ()) -> LaunchPlan:
        joints = filter(self._is_joint, range(len(self.plan.groups)))
        chosen = {node: ways[node] if ways else Way() for node in joints}
        names = {node: x.bands or self._by_rule(node) for node, x in chosen.items() if not x.layout}
        sizes = {node: self._size(name) for node, name in names.items() if name in _SIZES}
        plan = self.plan
        for nodes in self._chains(sizes):
            with suppress(IllegalDecision):  # a schedule that does not fit a band runs whole
                plan = self._in_bands(plan, nodes, min(sizes[node] for node in nodes[:-1]))
        return plan

    @cached_property
    def _layers(self) -> dict[int, Problem]:
        """Those that can be cut."""
        return {
            node: kernel.problem
            for node, group in enumerate(self.plan.groups)
            if len(group.launches) == 1 and group.result in self.plan.rooms
            if isinstance(kernel := group.launches[0].kernel, LayerKernel)
            if _can_be_cut(kernel.problem) and kernel.problem.weight_bytes <= self.target.l2 // 2
        }

    def _is_joint(self, node: int) -> bool:
        if node not in self._layers or node + 1 not in self._layers:
            return False
        pair, groups = (self._layers[node], self._layers[node + 1]), self.plan.groups
        is_private = self.graph.readers[node] == (node + 1,) and not groups[node].result.is_seen
        written = groups[node].launches[0].arguments[2]
        read, *others = groups[node + 1].launches[0].arguments
        return (
            is_private
            and groups[node].block == groups[node + 1].block
            and any(map(_is_depthwise, pair))
            and read.offset == written.offset == 0
            and all(x.memory != written.memory for x in others if isinstance(x.memory, GraphTensor))
            and _share_rows(*pair)
        )

    def _by_rule(self, node: int) -> BandName:
        first, second = self._layers[node], self._layers[node + 1]
        share = min(1, _least_rows(first, second) / second.windows[1].out) / first.batch
        is_large = self._bytes(node) >= _LEAST_BANDS * self._size(BANDS)
        return BANDS if is_large and share * _LEAST_BANDS <= 1 else WHOLE

    def _size(self, name: BandName) -> float:
        return min(_SIZES[name] * self.target.l2 * self.threads, self.target.l3 / 4)

    def _bytes(self, node: int) -> int:
        problem = self._layers[node]
        return problem.output.span(problem.output_extents) * size_of(problem.output.type)

    def _chains(self, sizes: dict[int, float]) -> list[list[int]]:
        """Only a chain's second layer may need rows twice, or those would add up."""
        chains: list[list[int]] = []
        for node in sizes:
            if not chains or chains[-1][-1] != node:
                chains.append([node, node + 1])
            elif not _halo(self._layers[node + 1]):
                chains[-1].append(node + 1)
        return chains

    def _in_bands(self, plan: LaunchPlan, nodes: list[int], size: float) -> LaunchPlan:
        groups, rooms = list(plan.groups), dict(plan.rooms)
        problems = [self._layers[node] for node in nodes]
        wanted = min(sum(map(self._bytes, nodes[:-1])) / size, _MOST_BANDS)
        bands = [_parts(problems, last) for last in _last_parts(problems, wanted)]
        if len(bands) == 1 or not all(part.rows for parts in bands for part in parts):
            return plan
        launches = [
            _launch(groups[node], part, reads_joint=node != nodes[0], is_joint=node != nodes[-1])
            for parts in bands
            for node, part in zip(nodes, parts, strict=True)
        ]
        for at, node in enumerate(nodes[:-1]):
            cut = (problem_of(problems[at], parts[at]) for parts in bands)
            count = max(each.output.span(each.output_extents) for each in cut)
            rooms[groups[node].result] = replace(rooms[groups[node].result], count=count)
            groups[node] = replace(groups[node], launches=())
        last = groups[nodes[-1]]
        op = replace(last.op, kernel=f"{last.op.kernel} +{len(nodes) - 1} in {len(bands)} bands")
        groups[nodes[-1]] = replace(last, launches=tuple(launches), op=op)
        return replace(plan, groups=tuple(groups), rooms=rooms)


def _can_be_cut(problem: Problem) -> bool:
    is_plain = type(problem) is Problem and problem.compute == "f32" and not problem.accumulate
    if not is_plain or not problem.constant_weights or unknowns_in(problem):
        return False
    return problem.extents["d"] == problem.windows[1].spread == 1 and problem.flops > 0


def _is_depthwise(problem: Problem) -> bool:
    return problem.channels == 1 < problem.groups


def _share_rows(first: Problem, second: Problem) -> bool:
    """Whether each row that the second reads is the same stretch of memory as the first wrote."""
    sides = (first.output, first.output_extents), (second.image, second.image_extents)
    written, read = ([(extents[a], x.stride(a)) for a in "nh"] for x, extents in sides)
    row = first.output.stride("h")
    return written == read and all(x.span(own | {"n": 1, "h": 1}) <= row for x, own in sides)


def _halo(problem: Problem) -> int:
    """The rows of its image that two neighbouring bands both read."""
    window = problem.windows[1]
    return max(0, replace(window, out=1).reach - window.stride)


def _least_rows(first: Problem, second: Problem) -> int:
    """Of the second's output in a band, so that the first repeats little."""
    work = first.taps * first.channels + instructions_of(first.epilogue)
    return max(1, ceil_div(_halo(second) * work, _REPEATED * second.windows[1].stride))


def _last_parts(problems: Sequence[Problem], wanted: float) -> Iterator[Part]:
    """The last layer's output in about so many parts."""
    batch, height = problems[-1].batch, problems[-1].windows[1].out
    most = problems[1].windows[1].out // _least_rows(*problems[:2])
    samples = ceil_div(batch, max(1, round(wanted)))
    rows = ceil_div(height, max(1, min(most, round(wanted / batch))))
    for n, h in product(range(0, batch, samples), range(0, height, rows)):
        yield Part(range(n, min(batch, n + samples)), range(h, min(height, h + rows)))


def _parts(problems: Sequence[Problem], last: Part) -> list[Part]:
    """What each layer must compute for that part of the last one's output."""
    parts = [last]
    for problem in problems[:0:-1]:
        parts.insert(0, parts[0].of_image(problem))
    return parts


def _launch(group: LaunchGroup, part: Part, *, reads_joint: bool, is_joint: bool) -> BandLaunch:
    (launch,) = group.launches
    kernel, (image, weights, output, *extras) = launch.kernel, launch.arguments
    assert isinstance(kernel, LayerKernel) and group.node is not None
    problem = kernel.problem
    task = replace(kernel.task, problem=problem_of(problem, part))
    arguments = (
        image if reads_joint else _moved(image, part.of_image(problem)),
        weights,
        output if is_joint else _moved(output, part),
        *(_moved(extra, part) for extra in extras),
    )
    own = LayerKernel(task.problem, task, for_part(kernel.plan, task))
    return BandLaunch(own, arguments, group.node)


def _moved(argument: Argument, part: Part) -> Argument:
    starts = {"n": part.samples.start, "h": part.rows.start}
    offset = sum(start * argument.strides.get(axis, 0) for axis, start in starts.items())
    return replace(argument, offset=argument.offset + offset)
