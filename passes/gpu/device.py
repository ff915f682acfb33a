"""A GPU as the device of a network."""

from dataclasses import dataclass
from math import prod

from tilestep.passes.device import Abilities
from tilestep.passes.gpu.assembly import assemble
from tilestep.passes.gpu.built import BuiltForGpu
from tilestep.passes.gpu.rewrite import GpuRewriter
from tilestep.passes.graph.nodes import Convolution, Fused, Node, Pointwise
from tilestep.passes.launch.plan import LaunchPlan
from tilestep.passes.mlir.kernels.rows import Rows
from tilestep.passes.mlir.library.program import signatures
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.gpu.legality import formula_refusal, problem_refusal
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.sizes import is_open, unknowns_in

_MOST_ELEMENTS = 1 << 30  # since kernels index in 32 bits


@dataclass(frozen=True)
class GpuDevice:
    target: Gpu
    threads: int = 1
    abilities: Abilities = Abilities(  # noqa: RUF009
        has_loops=False, fuses_attention=False, scope="GPU kernels take static sizes and f32"
    )
    arenas: tuple[str, ...] = ()

    def refusal(self, node: Node) -> str | None:
        accesses = node.result, *node.reads
        if unknowns_in(node.extents) or any(is_open(*each.shape) for each in accesses):
            return "it has a dynamic size"
        if other := next((each.type for each in accesses if each.type != "f32"), None):
            return f"it works on {other}"
        if max(prod(each.shape) for each in accesses) > _MOST_ELEMENTS:
            return f"a tensor has more than {_MOST_ELEMENTS:,} elements"
        if isinstance(node, Convolution):
            return problem_refusal(node.problem)
        if isinstance(node, Fused) and isinstance(node.kernel, Rows):
            return formula_refusal(node.kernel.formula)
        return formula_refusal(node.formula) if isinstance(node, Pointwise) else None

    def task(self, problem: Problem, all_weight_bytes: int) -> Task:
        return Task(problem, self.target)

    def target_under(self, plan: LaunchPlan) -> Gpu:
        return self.target

    def build(self, plan: LaunchPlan, reading: Reading, arena: str | None) -> BuiltForGpu:
        module = reading.reader.module
        with reading.reader.reading():
            return assemble(plan, signatures(module, reading.reader.source), self.target, module)

    def lower(self, plan: LaunchPlan, reading: Reading) -> None:
        GpuRewriter(plan, reading, self.target).rewrite()
