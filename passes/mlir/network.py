"""A source read as tasks to tune, and lowered once they have schedules."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from mlir import ir

from tilestep.passes.built import Built
from tilestep.passes.mlir import ledger, objects, partial
from tilestep.passes.mlir.graph.callees import use_callers_sizes
from tilestep.passes.mlir.graph.graph import Graph
from tilestep.passes.mlir.graph.keys import network_key
from tilestep.passes.mlir.graph.layout import Layout
from tilestep.passes.mlir.graph.marks import mark_ops
from tilestep.passes.mlir.graph.nodes import Convolution, Node
from tilestep.passes.mlir.graph.precision import multiply_in_bf16
from tilestep.passes.mlir.graph.rewrite import Rewriter
from tilestep.passes.mlir.graph.shapes import FURTHER_COPY
from tilestep.passes.mlir.graph.sizing import Sizing, size_up
from tilestep.passes.mlir.graph.structured import enclosing_function
from tilestep.passes.mlir.kernels.paired_scores import has_spare_adders
from tilestep.passes.mlir.library.packers import PACKERS
from tilestep.passes.mlir.library.program import Program, compile_program, signatures
from tilestep.passes.mlir.source import Source, check_sizes
from tilestep.passes.mlir.untile import untile
from tilestep.schedules.arrangement import Layouts, Outline
from tilestep.schedules.conv.opening import at_typical_sizes
from tilestep.schedules.conv.problem import Problem, Task, task_in_network
from tilestep.schedules.cpu.dots import has_bf16
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_LIBRARY_TENSOR_BYTES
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


class Network:
    """`native` is for a library: every op that can be becomes a kernel. Lowering uses it up."""

    def __init__(
        self,
        source: Source,
        target: Target,
        threads: int,
        *,
        native: bool,
        in_place: bool = False,
        only: int | None = None,
        may_pair: bool = False,
        precision: str = "f32",
    ):
        """`only` picks one convolution by its position, and leaves the others as they are.

        `may_pair` allows paired products in attention, which has no schedule to choose them.
        """
        self.source, self.native = source, native
        self.target, self.threads = target, threads
        self.module = source.module if in_place else source.copy()
        with self.module.context, ir.Location.unknown():
            untile(self.module)
            use_callers_sizes(self.module)
            if native:
                check_sizes(self.module, source.name, MOST_LIBRARY_TENSOR_BYTES)
                self.functions = signatures(self.module, source)
            sizing = size_up(self.module, target.isa, adds_checks=native and not source.is_onnx)
        # For each function, the shapes of those inputs whose typical sizes the user did not name.
        self.chosen_shapes = [
            {source.input_names[i] if source.input_names else f"arg{i}": n for i, n in each.items()}
            for each in sizing.chosen
        ]
        self.graph = self._read_graph(sizing, may_pair=may_pair)
        self._layers = sorted(self.graph.convolutions, key=self.graph.position_of)
        with self.graph.reading():
            ledger.restore(self.module, self._layers, source.name)
        if only is not None:
            chosen = self._convolution_number(only)
            self.graph = Graph(self.module, source, sizing, everything=False, only=chosen)
        if precision == "bf16" or (source.is_onnx and has_bf16(target)):
            self._multiply_in_bf16(is_asked=precision == "bf16")
        lay_out = functools.partial(_lay_out, self.graph, target.lanes("f32"))
        self.layout = functools.lru_cache(maxsize=4)(lay_out)
        nodes = {i: n for i, n in enumerate(self.layout(()).nodes) if isinstance(n, Convolution)}
        functions = {i: _function_of(node.ops[0]) for i, node in nodes.items()}
        counts = {i: source.counts.get(name, 1) for i, name in functions.items()}
        problems = {i: at_typical_sizes(node.problem) for i, node in nodes.items()}
        weights = sum(problems[i].weight_bytes * count for i, count in counts.items())
        self._sites: dict[Convolution, Site] = {}
        latest: dict[object, Site] = {}
        for i, node in nodes.items():
            task = self._task(problems[i], weights)
            location, decided = self.graph.location_of(node.ops[0]), partial.decided(node.ops[0])
            layer = location, *task.problem.weight_extents.values()
            is_repeated = FURTHER_COPY in enclosing_function(node.ops[0]).attributes
            twin = latest.get(layer) if is_repeated else None
            site = Site(task, location, functions[i], counts[i], i, decided, twin)
            self._sites[node] = latest[layer] = site

    @property
    def decided(self) -> dict[Task, Schedule]:
        """What an earlier partial lowering has decided, for the tasks that it touched."""
        return {site.task: site.decided for site in self.sites if site.decided}

    @property
    def arenas(self) -> tuple[str, ...]:
        """The ways worth trying to place a library's buffers, that of the rule first."""
        return ("centred", "tight") if self.native and self.threads > 1 else ("tight",)

    @property
    def is_arrangeable(self) -> bool:
        """Whether it has layers that feed one another, and whose schedules are all open."""
        on_tensors = all(node.ops[-1].results for node in self.graph.nodes)
        is_connected = len(self._sites) > 1 and self.graph.flow.number_of_edges() > 0
        return on_tensors and is_connected and not self.decided and not self.source.counts

    @functools.cached_property
    def outline(self) -> Outline:
        graph, layout, tasks = self.graph, self.layout(()), self.tasks(())
        numbers = {node: i for i, node in enumerate(graph.nodes)}
        readers = tuple(
            tuple(sorted(numbers[reader] for reader in graph.flow.successors(node)))
            for node in graph.nodes
        )
        return Outline(
            network_key(graph.nodes, tasks, readers),
            tuple(graph.location_of(node.ops[0]) for node in graph.nodes),
            tasks,
            readers,
            tuple(map(layout.alternatives, graph.nodes)),
            self.arenas,
        )

    def tasks(self, layouts: Layouts) -> tuple[Task | None, ...]:
        """One for each node that is a convolution, a product or a pooling."""
        sites = {site.node: site for site in self.sites}
        return tuple(
            replace(sites[i].task, problem=at_typical_sizes(node.problem))
            if isinstance(node, Convolution)
            else None
            for i, node in enumerate(self.layout(layouts).nodes)
        )

    @property
    def sequences(self) -> list[list[tuple[Task, int]]]:
        """For each function, its tasks in the order in which they run, with their counts."""
        by_function = groupby(self.sites, key=lambda site: site.function)
        return [[(site.task, site.count) for site in sites] for _, sites in by_function]

    @property
    def sites(self) -> list[Site]:
        return list(self._sites.values())

    def lower(self, choose: Chooser, layouts: Layouts = ()) -> Any:
        """The module with its convolutions replaced, in upstream dialects."""
        lowered = {node.ops[0] for node in self._sites}
        with self.graph.reading():
            ledger.write(self.module, [n for n in self._layers if n.ops[0] not in lowered])
        self._rewrite(choose, layouts)
        return self.module

    def lower_partly(self, choose: Chooser) -> Any:
        """The module with each convolution lowered as far as its schedule goes."""
        if any(partial.needs_kernel(choose(site)) for site in self.sites):
            return self.lower(choose)
        schedules = {node: choose(site) for node, site in self._sites.items() if choose(site)}
        with self.graph.reading():
            for node, schedule in schedules.items():
                resolve(self._sites[node].task, schedule)
                partial.note(node.ops[0], schedule)
            ledger.write(self.module, self._layers)
            for node, schedule in schedules.items():
                self._show_in_loops(node, schedule)
        return self.module

    def compile(self, choose: Chooser, layouts: Layouts = (), arena: str | None = None) -> Built:
        with self.graph.reading():
            ops = mark_ops(self.graph, self.layout(layouts).nodes)
        target, rewriter = self.target_under(choose, layouts), self._rewrite(choose, layouts)
        parts = rewriter.routines.values(), rewriter.data, self.source
        pack = PACKERS[arena or self.arenas[0]]
        program = compile_program(
            self.module, self.functions, *parts, self.target, pack=pack, threads=self.threads
        )
        return replace(program, ops=ops, target=target)

    def target_under(self, choose: Chooser, layouts: Layouts) -> Target:
        """Its instruction set lists the extensions that these schedules use, too."""
        used = {name for plan in self._plans(choose, layouts).values() for name in plan.extensions}
        isa = self.target.isa
        return replace(self.target, isa=replace(isa, features=(*isa.features, *sorted(used))))

    def _read_graph(self, sizing: Sizing, *, may_pair: bool) -> Graph:
        may_pair = may_pair and has_spare_adders(self.target)
        return Graph(self.module, self.source, sizing, everything=self.native, may_pair=may_pair)

    def _show_in_loops(self, node: Convolution, schedule: Schedule) -> None:
        partial.tile_in_place(self.module, node, schedule)

    def _task(self, problem: Problem, all_weight_bytes: int) -> Task:
        return task_in_network(problem, all_weight_bytes, self.target, self.threads)

    def _rewriter(self, layout: Layout) -> Rewriter:
        return Rewriter(self.graph, layout, self.target, self.threads, self.native)

    def _multiply_in_bf16(self, *, is_asked: bool) -> None:
        """A model of bf16 needs no asking: the importer holds its tensors in f32 by choice."""
        graph = self.graph

        def may_round(node: Convolution) -> bool:
            return is_asked or (node.weights is not None and node.weights.type == "bf16")

        def readers_of(node: Node) -> list[Node]:
            is_seen = not node.ops[-1].results or graph.escapes(node.result.value)
            return [] if is_seen else list(graph.flow.successors(node))

        with graph.reading():
            multiply_in_bf16(graph.nodes, may_round, readers_of)

    def _plans(self, choose: Chooser, layouts: Layouts) -> dict[Node, FamilyPlan]:
        layout, tasks = self.layout(layouts), self.tasks(layouts)
        return {
            layout.nodes[site.node]: resolve(task, choose(site))
            for site in self.sites
            if (task := tasks[site.node])
        }

    def _convolution_number(self, number: int) -> Any:
        found = self._layers
        if not 0 <= number < len(found):
            causes = [
                f"no convolution number {number}, as it has {len(found)}",
                *self.graph.skipped,
            ]
            raise InputError(f"{self.source.name}: {'; '.join(map(str, causes))}")
        return found[number].ops[0]

    def _rewrite(self, choose: Chooser, layouts: Layouts) -> Rewriter:
        layout, plans = self.layout(layouts), self._plans(choose, layouts)
        rewriter = self._rewriter(layout)
        with self.graph.reading():
            rewriter.rewrite(plans.__getitem__)
        self.module.verify()
        return rewriter


def _lay_out(graph: Graph, lanes: int, layouts: Layouts) -> Layout:
    with graph.reading():
        return Layout(graph, layouts, lanes)


def _function_of(op: Any) -> str:
    op = enclosing_function(op)
    return str(op.attributes["sym_name"].value) if op.name == "func.func" else ""


def stock_program(source: Source, target: Target, passes: str = objects.TIDY) -> Program:
    """The source as upstream's passes lower it: slow, and independent of our kernels."""
    module = source.copy()
    with module.context, ir.Location.unknown():
        functions = signatures(module, source)
    return compile_program(module, functions, [], {}, source, target, passes)
