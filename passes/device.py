"""What a network asks of the device that it is built for."""

from dataclasses import dataclass
from typing import Protocol

from tilestep.passes.built import Built
from tilestep.passes.graph.nodes import Node
from tilestep.passes.launch.plan import LaunchPlan
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.cpu.target import Target


@dataclass(frozen=True)
class Abilities:
    has_loops: bool = True  # for the ops that become no node, and for dynamic sizes
    fuses_attention: bool = True
    pairs_attention: bool = False
    scope: str = ""  # what it takes, as the end of a refusal


class Device(Protocol):
    @property
    def target(self) -> Target: ...

    @property
    def threads(self) -> int: ...

    @property
    def abilities(self) -> Abilities: ...

    @property
    def arenas(self) -> tuple[str, ...]:
        """The ways worth trying to place its buffers. With none, its networks are not arranged."""

    def refusal(self, node: Node) -> str | None:
        """Why it has no kernel for the node."""

    def task(self, problem: Problem, all_weight_bytes: int) -> Task: ...

    def target_under(self, plan: LaunchPlan) -> Target:
        """What a machine must be to run the plan."""

    def build(self, plan: LaunchPlan, reading: Reading, arena: str | None) -> Built:
        """A whole model. A plan with `functions` is complete, and needs no op of the reading."""

    def lower(self, plan: LaunchPlan, reading: Reading) -> None:
        """Puts its kernels in place of the nodes' ops, in upstream's dialects."""
