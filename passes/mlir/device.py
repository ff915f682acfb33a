"""A CPU as the device of a network."""

from dataclasses import dataclass, replace

from tilestep.passes.device import Abilities
from tilestep.passes.graph.nodes import Node
from tilestep.passes.launch.packers import PACKERS
from tilestep.passes.launch.plan import FusedKernel, LaunchPlan, LayerKernel
from tilestep.passes.mlir.kernels.paired_scores import has_spare_adders
from tilestep.passes.mlir.kernels.pipelines import OURS, UPSTREAM
from tilestep.passes.mlir.library.program import Kernels, Program, compile_program, signatures
from tilestep.passes.mlir.quantising import with_fused_quantising
from tilestep.passes.mlir.reader.marks import mark_ops
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.passes.mlir.reader.rewrite import Rewriter
from tilestep.schedules.conv.problem import Problem, Task, task_in_network
from tilestep.schedules.cpu.target import Target


@dataclass(frozen=True)
class CpuDevice:
    target: Target
    threads: int = 1
    may_pair: bool = False  # in attention, which has no schedule to choose paired products
    rewriter: type[Rewriter] = Rewriter

    @property
    def abilities(self) -> Abilities:
        return Abilities(pairs_attention=self.may_pair and has_spare_adders(self.target))

    @property
    def arenas(self) -> tuple[str, ...]:
        return ("centred", "tight") if self.threads > 1 else ("tight",)

    def refusal(self, node: Node) -> None:
        return None

    def task(self, problem: Problem, all_weight_bytes: int) -> Task:
        return task_in_network(problem, all_weight_bytes, self.target, self.threads)

    def target_under(self, plan: LaunchPlan) -> Target:
        """Its instruction set lists the extensions that these schedules use, too."""
        kernels = [launch.kernel for group in plan.groups for launch in group.launches]
        used = {name for k in kernels if isinstance(k, LayerKernel) for name in k.plan.extensions}
        fusions = (k.fusion for k in kernels if isinstance(k, FusedKernel))
        used |= {name for fusion in fusions for name in getattr(fusion, "extensions", ())}
        isa = self.target.isa
        return replace(self.target, isa=replace(isa, features=(*isa.features, *sorted(used))))

    def build(self, plan: LaunchPlan, reading: Reading, arena: str | None) -> Program:
        module, source = reading.reader.module, reading.reader.source
        plan = with_fused_quantising(plan)
        with reading.reader.reading():
            functions, ops = signatures(module, source), mark_ops(reading, plan)
        rewriter = self.rewriter(plan, reading, self.target, self.threads, OURS)
        rewriter.rewrite()
        pack = PACKERS[arena or self.arenas[0]]
        kernels = Kernels(rewriter.routines.values(), rewriter.data, pack)
        program = compile_program(module, functions, kernels, source, self.target)
        return replace(program, ops=ops, threads=self.threads, target=self.target_under(plan))

    def lower(self, plan: LaunchPlan, reading: Reading) -> None:
        Rewriter(plan, reading, self.target, self.threads, UPSTREAM).rewrite()
