"""A source read for a GPU. `native` is for a model that runs whole on the device."""

from mlir import ir

from tilestep.passes.gpu import leftovers
from tilestep.passes.gpu.assembly import assemble
from tilestep.passes.gpu.nodes import refusal_of
from tilestep.passes.gpu.program import GpuProgram
from tilestep.passes.gpu.rewrite import GpuRewriter
from tilestep.passes.mlir.graph.graph import Graph
from tilestep.passes.mlir.graph.layout import Layout
from tilestep.passes.mlir.graph.nodes import Convolution
from tilestep.passes.mlir.graph.rewrite import Rewriter
from tilestep.passes.mlir.graph.shapes import public_functions
from tilestep.passes.mlir.graph.sizing import Sizing
from tilestep.passes.mlir.network import Chooser, Network
from tilestep.schedules.arrangement import Layouts
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.errors import InputError
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.schedule import Schedule

_SCOPE = "GPU kernels take static sizes and f32"


class GpuNetwork(Network):
    target: Gpu

    @property
    def is_arrangeable(self) -> bool:
        return False

    def compile(
        self, choose: Chooser, layouts: Layouts = (), arena: str | None = None
    ) -> GpuProgram:
        with self.graph.reading():
            plans = self._plans(choose, layouts)
            return assemble(self.graph, self.layout(layouts), plans, self.functions, self.target)

    def target_under(self, choose: Chooser, layouts: Layouts) -> Gpu:
        return self.target

    def _read_graph(self, sizing: Sizing, *, may_pair: bool) -> Graph:
        """A module keeps on the host what has no kernel, unless that is a convolution."""
        self._refuse_dynamic_inputs()
        graph = Graph(self.module, self.source, sizing, everything=True, fuses_attention=False)
        if not self.native and self._first_refusal(graph):
            graph = Graph(self.module, self.source, sizing, everything=False)
        if refusal := self._first_refusal(graph):
            raise InputError(f"{self.source.name}: {refusal}; {_SCOPE}")
        return graph

    def _refuse_dynamic_inputs(self) -> None:
        names = self.source.input_names
        for function in public_functions(self.module) if self.native or self.source.is_onnx else ():
            for i, kind in enumerate(function.type.inputs):
                if isinstance(kind, ir.ShapedType) and not kind.has_static_shape:
                    raise InputError(
                        f"{self.source.name}: the input {names[i] if names else f'arg{i}'} has a "
                        f"dynamic size ({kind}), and {_SCOPE}; export the model with fixed sizes"
                    )

    def _first_refusal(self, graph: Graph) -> str | None:
        found = self._refusals_in(graph).items()
        return next((f"{place} cannot run on a GPU, as {why}" for place, why in found), None)

    def _refusals_in(self, graph: Graph) -> dict[str, str]:
        with graph.reading():
            found = [(n.ops[0], reason) for n in graph.nodes if (reason := refusal_of(n))]
            for function in public_functions(self.module) if self.native else ():
                found += leftovers.refusals(function, graph)
        return {graph.location_of(op): why for op, why in dict(found).items()}

    def _show_in_loops(self, node: Convolution, schedule: Schedule) -> None:
        """No loop of the source stands for a GPU's decisions, so they are only noted."""

    def _task(self, problem: Problem, all_weight_bytes: int) -> Task:
        return Task(problem, self.target)

    def _rewriter(self, layout: Layout) -> Rewriter:
        return GpuRewriter(self.graph, layout, self.target)


class GpuSurvey(GpuNetwork):
    """It cannot be built. Where the other refuses an op, it notes why by the op's location."""

    def _first_refusal(self, graph: Graph) -> None:
        self.refusals = self._refusals_in(graph)
