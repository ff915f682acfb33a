"""A source read as tasks to tune, and lowered once they have schedules."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Self

from mlir import ir

from tilestep.passes.built import Built
from tilestep.passes.device import Device
from tilestep.passes.graph.graph import Graph, Rewrite, rewritten
from tilestep.passes.graph.keys import network_key
from tilestep.passes.graph.nodes import Convolution, Node
from tilestep.passes.launch.bands import Bands
from tilestep.passes.launch.plan import LaunchPlan
from tilestep.passes.launch.planner import launch_plan
from tilestep.passes.launch.walks import other_walks, with_walks
from tilestep.passes.mlir import ledger, objects, partial
from tilestep.passes.mlir.forms.aggregates import decompose
from tilestep.passes.mlir.forms.plain import make_plain
from tilestep.passes.mlir.fusion_tasks import fusion_tasks, with_plans
from tilestep.passes.mlir.fusions import scope_for
from tilestep.passes.mlir.library.program import Kernels, Program, compile_program, signatures
from tilestep.passes.mlir.reader.callees import use_callers_sizes
from tilestep.passes.mlir.reader.closing import closed
from tilestep.passes.mlir.reader.reader import Reader, Skipped
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.passes.mlir.reader.shapes import public_functions
from tilestep.passes.mlir.reader.sizing import size_up
from tilestep.passes.mlir.source import Source, check_sizes
from tilestep.passes.mlir.untile import untile
from tilestep.passes.rewrites.fusion.pipeline import fused, one_layer
from tilestep.passes.rewrites.late_weights import pack_at_load
from tilestep.passes.rewrites.layout import Layout
from tilestep.passes.rewrites.precision import multiply_in_bf16
from tilestep.passes.rewrites.requantising import shorten_epilogues
from tilestep.passes.rewrites.rounding import with_constant_bounds
from tilestep.passes.rewrites.scales import fold_scales
from tilestep.passes.rewrites.small_weights import with_small_weights_marked
from tilestep.passes.rewrites.stepping import in_steps, weights_key, with_real_weights
from tilestep.passes.rewrites.zero_points import with_byte_weights
from tilestep.schedules.arrangement import Layouts, Outline, Way, Ways, layouts_of
from tilestep.schedules.conv.opening import at_typical_sizes
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.dots import dot_instruction, has_bf16
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_LIBRARY_TENSOR_BYTES
from tilestep.schedules.precisions import STEPPED_PRECISIONS
from tilestep.schedules.protocols import FamilyPlan
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

Chooser = Callable[["Site"], Schedule]


@dataclass(frozen=True)
class Site:
    """One convolution, product or pooling of a network."""

    task: Task
    location: str
    function: str
    count: int
    node: int  # its place among all the kernels
    decided: Schedule  # by an earlier partial lowering
    twin: "Site | None" = None  # the same layer, as it is tuned for the next smaller named shape
    copies: list["Site"] = field(default_factory=list, compare=False, repr=False)  # for all shapes


class Tunable(ABC):
    """A source's tasks, and the code that their schedules give."""

    def __init__(self, source: Source, target: Target, threads: int, *, is_whole: bool) -> None:
        self.source, self.target, self.threads, self.is_whole = source, target, threads, is_whole
        self.sites: list[Site] = []
        self.skipped: list[Skipped] = []
        # Attentions. Each runs by a rule, unless `fusion_plans` has its node's number.
        self.fusions: list[Site] = []
        self.fusion_plans: dict[int, FamilyPlan] = {}
        # For each function, the shapes of those inputs whose typical sizes the user did not name.
        self.chosen_shapes: list[dict[str, tuple[int, ...]]] = []

    @property
    def decided(self) -> dict[Task, Schedule]:
        """What an earlier partial lowering has decided, for the tasks that it touched."""
        return {site.task: site.decided for site in self.sites if site.decided}

    @property
    def sequences(self) -> list[list[tuple[Task, int]]]:
        """For each function, its tasks in the order in which they run, with their counts."""
        by_function = groupby(self.sites, key=lambda site: site.function)
        return [[(site.task, site.count) for site in sites] for _, sites in by_function]

    def tasks(self, layouts: Layouts) -> tuple[Task | None, ...]:
        """For each node. Only a convolution, a product or a pooling has one."""
        return tuple(site.task for site in self.sites)

    def target_under(self, choose: Chooser, ways: Ways) -> Target:
        return self.target

    @abstractmethod
    def lower(self, choose: Chooser, ways: Ways = ()) -> ir.Operation:
        """The module with its convolutions replaced, in upstream dialects."""

    @abstractmethod
    def compile(self, choose: Chooser, ways: Ways = (), arena: str | None = None) -> Built: ...


class Network(Tunable):
    """If it `is_whole`, every op that can be becomes a kernel. Lowering uses it up."""

    def __init__(
        self,
        source: Source,
        device: Device,
        *,
        is_whole: bool,
        in_place: bool = False,
        only: int | None = None,
        precision: str = "f32",
        fuses: bool = True,
    ):
        """`only` picks one convolution by its position, and leaves the others as they are.
        Without `fuses`, a softmax, a norm or an attention stays too, and its products are layers.

        It cannot be built if it has `refusals`.
        """
        super().__init__(source, device.target, device.threads, is_whole=is_whole)
        self.device, self.module = device, source.module if in_place else source.copy()
        with self.module.context, ir.Location.unknown():
            untile(self.module)
            use_callers_sizes(self.module)
            make_plain(self.module, source, device.abilities, self.target.isa, fuses=fuses)
            if is_whole:
                check_sizes(self.module, source.name, MOST_LIBRARY_TENSOR_BYTES)
                signatures(self.module, source)  # which refuses what no library can take
            sizing = size_up(
                self.module, self.target.isa, adds_checks=is_whole and not source.is_onnx
            )
        self.chosen_shapes = [
            {source.input_names[i] if source.input_names else f"arg{i}": n for i, n in each.items()}
            for each in sizing.chosen
        ]
        reader = Reader(self.module, source, sizing)
        graph = self._fused(reader, fuses=fuses and device.abilities.has_loops)
        self.reading = Reading(reader, graph)
        self._layers = self.reading.layers
        with reader.reading():
            ledger.restore(self.module, self._layers, source.name)
        if only is not None:
            graph = replace(one_layer(reader.graph, self._op_of_layer(only)), refused={})
            self.reading = Reading(reader, graph)
        graph, self.refusals = self._checked(graph, self.reading)
        narrow = source.precisions.narrow if source.precisions else {}
        is_cpu, asks_bf16 = self.target.kind == "cpu", precision == "bf16"
        of_small_bytes = dot_instruction(self.target, 4, is_small=True)

        def as_restored(node: Convolution) -> Convolution:
            decided = partial.decided(reader.ops[node.origin.ops[0]])
            return replace(node, origin=replace(node.origin, decided=decided))

        def precision_of(node: Node) -> str:
            return narrow.get(weights_key(node), "") if narrow else precision

        steps: list[tuple[bool, Rewrite]] = [
            (True, lambda graph: graph.with_layers(as_restored)),
            (True, fold_scales),
            (source.external is not None, pack_at_load),
            (True, shorten_epilogues),
            (True, with_constant_bounds),
            (is_whole and dot_instruction(self.target, 4) is not None, with_byte_weights),
            (bool(of_small_bytes and of_small_bytes.saturates), with_small_weights_marked),
            # A model of bf16 needs no asking: the importer holds its tensors in f32 by choice.
            (
                asks_bf16 or (source.is_onnx and has_bf16(self.target)),
                functools.partial(multiply_in_bf16, is_asked=asks_bf16),
            ),
            (not is_cpu, with_real_weights),
            (
                is_cpu and bool(narrow or precision in STEPPED_PRECISIONS),
                functools.partial(in_steps, target=self.target, choose=precision_of),
            ),
        ]
        self._adopt(rewritten(graph, steps))
        self.reading = Reading(reader, self.graph)  # as a rewrite may add nodes
        self.skipped = self.reading.skipped

    def in_steps(self, choose: Callable[[Node], str]) -> Self:
        """With its dense layers in the chosen precisions. Only one of the two can be lowered."""
        other = copy(self)
        other._adopt(in_steps(self.graph, self.target, choose))
        return other

    def _adopt(self, graph: Graph) -> None:
        self.graph = graph
        lay_out = functools.partial(Layout, graph, lanes=self.target.lanes("f32"))
        self.layout = functools.lru_cache(maxsize=4)(lay_out)
        self.sites = self._find_sites()
        self.fusions = [
            Site(task, origin.locations[0], origin.function, 1, i, origin.decided)
            for i, task in fusion_tasks(graph, self.target, self.threads).items()
            for origin in [graph.nodes[i].origin]
        ]
        self.fusion_plans = {}

    @property
    def arenas(self) -> tuple[str, ...]:
        """The ways worth trying to place its buffers, that of the rule first."""
        return self.device.arenas if self.is_whole else self.device.arenas[-1:]

    @property
    def is_arrangeable(self) -> bool:
        """Whether it has layers that feed one another, and whose schedules are all open."""
        on_tensors = not any(node.origin.updates_memory for node in self.graph.nodes)
        is_connected = len(self.sites) > 1 and any(self.graph.readers)
        is_free = bool(self.arenas) and not self.decided and not self.source.counts
        return on_tensors and is_connected and is_free

    @functools.cached_property
    def outline(self) -> Outline:
        nodes, readers, tasks = self.graph.nodes, self.graph.readers, self.tasks(())
        bands = self._bands(plan := self.launch_plan(lambda _: Schedule()))
        walks = {x.node: other_walks(x, self.target, self.threads) for x in plan.groups}

        def ways(node: int) -> tuple[Way, ...]:
            return (
                *map(Way, self.layout(()).alternatives(node)),
                *(Way(walk=name) for name in walks[node]),
                *(Way(bands=name) for name in (bands.alternatives(node) if bands else ())),
            )

        return Outline(
            network_key(nodes, tasks, readers),
            tuple(node.origin.locations[0] for node in nodes),
            tasks,
            readers,
            tuple(map(ways, range(len(nodes)))),
            self.arenas,
        )

    def tasks(self, layouts: Layouts) -> tuple[Task | None, ...]:
        sites = {site.node: site for site in self.sites}
        return tuple(
            replace(sites[i].task, problem=at_typical_sizes(node.problem))
            if isinstance(node, Convolution)
            else None
            for i, node in enumerate(self.layout(layouts).nodes)
        )

    def launch_plan(self, choose: Chooser, ways: Ways = ()) -> LaunchPlan:
        tasks = self.tasks(layouts := layouts_of(ways))
        layers = {s.node: (task, choose(s)) for s in self.sites if (task := tasks[s.node])}
        plan = with_walks(launch_plan(self.layout(layouts), layers), ways)
        return with_plans(plan, self.fusion_plans)

    def banded_plan(self, choose: Chooser, ways: Ways = ()) -> LaunchPlan:
        """As a whole model runs it."""
        bands = self._bands(plan := self.launch_plan(choose, ways))
        return bands.applied(ways) if bands else plan

    def _bands(self, plan: LaunchPlan) -> Bands | None:
        has_bands = self.is_whole and self.target.kind == "cpu"
        return Bands(plan, self.graph, self.target, self.threads) if has_bands else None

    def lower(self, choose: Chooser, ways: Ways = ()) -> ir.Operation:
        lowered = {ops[0] for ops in self.reading.ops}
        with self.reading.reader.reading():
            ledger.write(self.module, [pair for pair in self._layers if pair[0] not in lowered])
        self.device.lower(self.launch_plan(choose, ways), self.reading)
        return self.module

    def lower_partly(self, choose: Chooser) -> ir.Operation:
        """The module with each convolution lowered as far as its schedule goes."""
        from tilestep.passes.mlir.unfolding.layer import unfold  # which is slow to import

        if any(partial.needs_kernel(choose(site)) for site in self.sites):
            return self.lower(choose)
        touched = [(self.reading.ops[s.node][0], s) for s in self.sites if choose(s)]
        with self.reading.reader.reading():
            for op, site in touched:
                resolve(site.task, choose(site))
                partial.note(op, choose(site))
            ledger.write(self.module, self._layers)
            for op, node, site in [(op, dict(self._layers)[op], site) for op, site in touched]:
                unfold(op, node, site.task, choose(site))
        return self.module

    def compile(self, choose: Chooser, ways: Ways = (), arena: str | None = None) -> Built:
        return self.device.build(self.banded_plan(choose, ways), self.reading, arena)

    def target_under(self, choose: Chooser, ways: Ways) -> Target:
        return self.device.target_under(self.launch_plan(choose, ways))

    def checked(self) -> Self:
        """Raises InputError if its device cannot run it."""
        for place, why in self.refusals.items():
            raise self._error(f"{place} cannot run on a {self.target.kind.upper()}, as {why}")
        return self

    def _fused(self, reader: Reader, *, fuses: bool) -> Graph:
        """Without loops, a device takes all that it can of a module too: copies would cost more."""
        scope = functools.partial(scope_for, self.device.abilities, self.module, fuses=fuses)
        if self.device.abilities.has_loops:
            return fused(reader.graph, scope(everything=self.is_whole))
        self._refuse_dynamic_inputs()
        graph = fused(reader.graph, scope(everything=True))
        takes_all = self.is_whole or not self._checked(graph, Reading(reader, graph))[1]
        return graph if takes_all else fused(reader.graph, scope(everything=False))

    def _refuse_dynamic_inputs(self) -> None:
        names = self.source.input_names
        for function in (
            public_functions(self.module) if self.is_whole or self.source.is_onnx else ()
        ):
            for i, kind in enumerate(function.type.inputs):
                if isinstance(kind, ir.ShapedType) and not kind.has_static_shape:
                    raise self._error(
                        f"the input {names[i] if names else f'arg{i}'} has a dynamic size "
                        f"({kind}); export the model with fixed sizes"
                    )

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.source.name}: {cause}; {self.device.abilities.scope}")

    def _checked(self, graph: Graph, reading: Reading) -> tuple[Graph, dict[str, str]]:
        """Its graph, and by their locations why ops cannot run on the device."""
        reader, has_loops = reading.reader, self.device.abilities.has_loops
        found = []
        for ops, node in zip(reading.ops, graph.nodes, strict=True):
            is_lost = not has_loops and len(ops[-1].block.region.blocks) > 1
            if (
                why := self.device.refusal(node)
                or "it lies in a region of several blocks" * is_lost
            ):
                found.append((ops[0], why))
        if self.is_whole and not has_loops:
            with reader.reading():
                graph, others = closed(graph, reading)
            found += others
        return graph, {reader.location_of(op): why for op, why in dict(found).items()}

    def _find_sites(self) -> list[Site]:
        nodes = {i: n for i, n in enumerate(self.layout(()).nodes) if isinstance(n, Convolution)}
        counts = {i: self.source.counts.get(n.origin.function, 1) for i, n in nodes.items()}
        problems = {i: at_typical_sizes(node.problem) for i, node in nodes.items()}
        weights = sum(problems[i].weight_bytes * count for i, count in counts.items())
        sites, latest = [], dict[object, Site]()
        for i, node in nodes.items():
            task, origin = self.device.task(problems[i], weights), node.origin
            layer = origin.locations[0], *task.problem.weight_extents.values()
            twin = latest.get(layer) if origin.is_repeated else None
            copies = latest[layer].copies if layer in latest else []
            place = origin.locations[0], origin.function
            latest[layer] = Site(task, *place, counts[i], i, origin.decided, twin, copies)
            copies.append(latest[layer])
            sites.append(latest[layer])
        return sites

    def _op_of_layer(self, number: int) -> int:
        if not 0 <= number < (count := len(self._layers)):
            causes = [f"no convolution number {number}, as it has {count}", *self.skipped]
            raise InputError(f"{self.source.name}: {'; '.join(map(str, causes))}")
        return self._layers[number][1].origin.ops[0]


def stock_program(source: Source, target: Target, passes: str = objects.TIDY) -> Program:
    """The source as upstream's passes lower it: slow, and independent of our kernels."""
    module = source.copy()
    with module.context, ir.Location.unknown():
        decompose(module)
        functions = signatures(module, source)
    return compile_program(module, functions, Kernels(), source, target, passes)
