"""The nodes of a graph. Each replaces a run of ops by one kernel."""

from dataclasses import dataclass, field
from math import prod
from typing import Any

from tilestep.passes.mlir.graph.access import Access
from tilestep.passes.mlir.kernels.fused import FusedKernel
from tilestep.schedules.conv.opening import at_typical_sizes
from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.formula import Formula, instructions_of
from tilestep.schedules.sizes import typical


def is_in_loop(op: Any) -> bool:
    while (op := op.parent) is not None:
        if op.name in ("scf.for", "scf.while", "scf.forall", "affine.for"):
            return True
    return False


@dataclass(eq=False)
class Node:
    ops: list[Any]  # in program order; the kernel takes the place of the last
    extents: dict[str, int]
    result: Access

    @property
    def reads(self) -> list[Access]:
        raise NotImplementedError

    @property
    def operations(self) -> float:
        """About how many instructions it takes, were each for one element."""
        return prod(self.typical_extents.values())

    @property
    def destination(self) -> Any:
        """The tensor that the result must end up in, if any: a loop yields the buffers it got."""
        op = self.ops[0]
        return op.operands[len(op.operands) - 1] if op.results and is_in_loop(op) else None

    @property
    def typical_extents(self) -> dict[str, int]:
        return {axis: typical(extent) for axis, extent in self.extents.items()}

    @property
    def sizes_text(self) -> str:
        return "x".join(str(n) for n in self.typical_extents.values() if n != 1) or "1"


@dataclass(eq=False)
class Pointwise(Node):
    formula: Formula
    sources: list[Access]

    @property
    def reads(self) -> list[Access]:
        tables = (table for source in self.sources for _, table in source.tables.values())
        return [*self.sources, *(table for table in tables if isinstance(table, Access))]

    @property
    def operations(self) -> float:
        return super().operations * (1 + instructions_of(self.formula))

    def __str__(self) -> str:
        is_looked_up = any(source.tables for source in self.sources)
        kind = "gather" if is_looked_up else "copy" if len(self.formula) == 1 else "elementwise"
        return f"{kind} {self.sizes_text}"


@dataclass(eq=False)
class Concat(Node):
    parts: list[Pointwise]  # copies into stretches of the result

    @property
    def reads(self) -> list[Access]:
        return [part.sources[0] for part in self.parts]

    def __str__(self) -> str:
        return f"concatenation {self.sizes_text}"


@dataclass(eq=False)
class Fused(Node):
    """A softmax, a norm or an attention, with the elementwise ops around it."""

    kernel: FusedKernel
    sources: list[Access]

    @property
    def reads(self) -> list[Access]:
        return self.sources

    @property
    def operations(self) -> float:
        return self.kernel.operations(self.typical_extents)

    def __str__(self) -> str:
        return self.kernel.describe(self.typical_extents)


@dataclass(eq=False)
class Convolution(Node):
    """Also a matrix product or a pooling. `problem` gets its layouts when the graph has them."""

    problem: Problem
    image: Access
    weights: Access | None
    extras: list[Access]
    loops: dict[str, int] = field(default_factory=dict)  # each axis's loop in the source op

    @property
    def reads(self) -> list[Access]:
        return [self.image, *filter(None, [self.weights]), *self.extras]

    def __str__(self) -> str:
        return str(at_typical_sizes(self.problem))
