"""The nodes of a graph. Each stands for a run of ops that one kernel computes."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

from tilestep.passes.graph.access import Access
from tilestep.schedules.conv.opening import at_typical_sizes
from tilestep.schedules.conv.problem import Problem
from tilestep.schedules.formula import Formula, Step, inputs_of
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import typical


@dataclass(frozen=True)
class Origin:
    """Where a node stands in its source."""

    locations: tuple[str, ...] = ()  # of its ops
    ops: tuple[int, ...] = ()  # their numbers, in program order
    function: str = ""
    block: int = 0  # equal for nodes that run one after another
    is_repeated: bool = False  # in a further copy of its function, for another named shape
    updates_memory: bool = False  # and so makes no new tensor
    is_in_loop: bool = False
    decided: Schedule = field(default_factory=Schedule)  # by an earlier partial lowering


@dataclass(frozen=True, eq=False)
class Node:
    extents: dict[str, int]
    result: Access
    origin: Origin = field(default=Origin(), kw_only=True)

    @property
    def reads(self) -> list[Access]:
        raise NotImplementedError

    def with_reads(self, change: Callable[[Access], Access]) -> Self:
        raise NotImplementedError

    @property
    def typical_extents(self) -> dict[str, int]:
        return {axis: typical(extent) for axis, extent in self.extents.items()}

    @property
    def sizes_text(self) -> str:
        return "x".join(str(n) for n in self.typical_extents.values() if n != 1) or "1"


@dataclass(frozen=True, eq=False)
class Pointwise(Node):
    formula: Formula
    sources: list[Access]

    @property
    def reads(self) -> list[Access]:
        tables = (table for source in self.sources for _, table in source.tables.values())
        return [*self.sources, *(table for table in tables if isinstance(table, Access))]

    def with_reads(self, change: Callable[[Access], Access]) -> Self:
        return replace(self, sources=list(map(change, self.sources)))

    def __str__(self) -> str:
        is_looked_up = any(source.tables for source in self.sources)
        kind = "gather" if is_looked_up else "copy" if len(self.formula) == 1 else "elementwise"
        return f"{kind} {self.sizes_text}"


@dataclass(frozen=True, eq=False)
class Concat(Node):
    parts: list[Pointwise]  # copies into stretches of the result

    @property
    def reads(self) -> list[Access]:
        return [part.sources[0] for part in self.parts]

    def with_reads(self, change: Callable[[Access], Access]) -> Self:
        return replace(self, parts=[part.with_reads(change) for part in self.parts])

    def __str__(self) -> str:
        return f"concatenation {self.sizes_text}"


class Fusion(Hashable, Protocol):
    """What several ops compute together. It holds no sizes."""

    def describe(self, extents: Mapping[str, int]) -> str:
        """For a profile."""

    def operations(self, extents: Mapping[str, int]) -> float:
        """About how many instructions it takes, were each for one element."""


@dataclass(frozen=True, eq=False)
class Fused(Node):
    """A softmax, a norm or an attention, with the elementwise ops around it."""

    kernel: Fusion
    sources: list[Access]

    @property
    def reads(self) -> list[Access]:
        return self.sources

    def with_reads(self, change: Callable[[Access], Access]) -> Self:
        return replace(self, sources=list(map(change, self.sources)))

    def __str__(self) -> str:
        return self.kernel.describe(self.typical_extents)


@dataclass(frozen=True, eq=False)
class Convolution(Node):
    """Also a matrix product or a pooling. `problem` gets its layouts from a `Layout`."""

    problem: Problem
    image: Access
    weights: Access | None
    extras: list[Access]
    loops: dict[str, int] = field(default_factory=dict)  # each axis's loop in the source op

    @property
    def reads(self) -> list[Access]:
        return [self.image, *filter(None, [self.weights]), *self.extras]

    def with_reads(self, change: Callable[[Access], Access]) -> Self:
        weights, extras = self.weights and change(self.weights), list(map(change, self.extras))
        return replace(self, image=change(self.image), weights=weights, extras=extras)

    def with_epilogue(self, epilogue: Formula, extras: list[Access]) -> Self:
        """It keeps only the extras that some formula reads."""
        old = self.problem
        (image, weights, epilogue), extras = drop_unused(
            [old.widen_image, old.widen_weights, epilogue], extras, first=1
        )
        problem = replace(old, widen_image=image, widen_weights=weights, epilogue=epilogue)
        return replace(self, problem=problem, extras=extras)

    def __str__(self) -> str:
        return str(at_typical_sizes(self.problem))


def drop_unused(
    formulas: list[Formula], sources: list[Access], first: int
) -> tuple[list[Formula], list[Access]]:
    """Number the inputs that are read in order, so that equal layers become equal problems."""
    used = dict.fromkeys(i for formula in formulas for i in inputs_of(formula) if i >= first)
    numbers = {str(old): str(new) for new, old in enumerate(used, first)}

    def renumbered(step: Step) -> Step:
        is_input = step.op == "input"
        return replace(step, literal=numbers.get(step.literal, step.literal)) if is_input else step

    renamed = [tuple(map(renumbered, formula)) for formula in formulas]
    return renamed, [sources[i - first] for i in used]
