"""A task's loops under one algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import ClassVar

from tilestep.schedules.conv.blocks import Block
from tilestep.schedules.conv.decisions import Algorithm, Tile
from tilestep.schedules.conv.multiply import FMA, Multiply
from tilestep.schedules.conv.problem import Problem, Task, Window, ceil_div
from tilestep.schedules.cpu.dots import Instruction
from tilestep.schedules.elements import size_of
from tilestep.schedules.protocols import FamilyPlan, Option

_FETCHED = ("weights", "image", "output")


@dataclass(frozen=True)
class Work:
    """What an algorithm adds to its register tiles, or saves of them."""

    products: float  # a factor on their time
    transform_slots: float  # issue slots of all threads
    near: float  # bytes that one thread reads from L2
    far: float  # bytes of activations from further away
    weights: float  # and of weights


@dataclass(frozen=True)
class Nest(ABC):
    """All that the shared rules ask of a family. Each `plan` is a `Plan` that holds this nest."""

    task: Task
    algorithm: Algorithm

    # Whether it multiplies other values than the source's, and so is more than its loops reordered.
    is_transformed: ClassVar[bool]
    row_axis: ClassVar[str]  # the innermost axis of pixels
    vector_axes: ClassVar[str]
    reduction_axes: ClassVar[str]
    store_slots: ClassVar[int]  # what it costs to store a vector of sums
    multiply: ClassVar[Multiply] = FMA

    def __repr__(self) -> str:
        """Routines are named by a hash of this, which a subclass's name must not change."""
        return f"Nest(task={self.task!r}, algorithm={self.algorithm!r})"

    # Its shape.

    @cached_property
    def problem(self) -> Problem:
        """As the loops see it."""
        return self.task.problem

    @cached_property
    @abstractmethod
    def extents(self) -> dict[str, int]:
        """The axes along which outputs are independent."""

    @cached_property
    def points(self) -> tuple[int, int]:
        """The rows and columns of a transformed tile. Each point is a matrix product of its own."""
        return 1, 1

    @cached_property
    def instruction(self) -> Instruction | None:
        """That multiplies, if not the plain one of the compute type."""
        return None

    @property
    def tile_algorithm(self) -> Algorithm | None:
        """The simplest that has the same register tile, if the plain sum of products has not."""
        return None

    @property
    def transforms(self) -> tuple[Algorithm, Window, Window] | None:
        """The simplest algorithm with the same transforms, and a tile's rows and columns."""
        return None

    @property
    def weight_type(self) -> str:
        """Of packed weights."""
        return self.problem.compute

    @property
    def channels(self) -> int:
        return self.problem.channels

    @cached_property
    def products(self) -> int:
        """Multiplications for each of `channels`, for one element of `extents`."""
        return self.problem.taps

    @property
    def packed_products(self) -> int:
        """Those that its weights were packed for, which may be a larger tile's."""
        return self.products

    @property
    def unread(self) -> tuple[int, int, int] | None:
        """Of such a packing: the points that end a row, their channels, and those of whole rows."""
        return None

    @property
    def depth(self) -> int:
        return self.products * self.channels

    @property
    def weight_bytes(self) -> int:
        """After their transform."""
        count = self.depth * self.extents["k"] * self.problem.groups
        return count * size_of(self.weight_type) if self.problem.weights else 0

    @cached_property
    def flops(self) -> int:
        """Operations that the register tiles do under this algorithm, idle lanes aside."""
        fmas = ceil_div(self.depth * self.multiply.fmas, self.multiply.channels)
        return 2 * prod(self.extents.values()) * fmas

    @abstractmethod
    def reduction(self, plan: FamilyPlan) -> dict[str, int]:
        """The trips along `q`, `r`, `s` and `c` in one call of a register tile."""

    # What it allows.

    @abstractmethod
    def objection(self) -> str | None:
        """Why the algorithm does not apply to the task. Nothing else is asked until it does."""

    @property
    def tileable(self) -> dict[str, int]:
        """The axes that take cache tiles, with their extents."""
        return self.extents

    def may_nest(self, outer: Tile, inner: Tile) -> bool:
        """Of two cache tiles along one axis."""
        return inner.size <= outer.size

    def order_objection(self, axes: tuple[str, ...]) -> str | None:
        return None

    def plan_objection(self, plan: FamilyPlan) -> str | None:
        """Why its kernel cannot follow decisions that are each legal alone."""
        return None

    @abstractmethod
    def needs_packed_image(self, plan: FamilyPlan) -> bool: ...

    def widens_in_place(self, plan: FamilyPlan) -> bool:
        """Whether its kernel can widen the image as it loads it."""
        return False

    def follows_blocks(self, plan: FamilyPlan, block: Block) -> bool:
        """Whether its kernel takes an operand with such blocks in place. If not, it gets a copy."""
        return False

    def needs_packed_weights(self) -> bool:
        return False

    def packs_padding(self) -> bool:
        """Whether a packed image holds its padding."""
        return True

    # What it does unless told otherwise, and how that is written.

    @abstractmethod
    def default_order(self, vector: str) -> tuple[str, ...]: ...

    def with_default_tiles(
        self, tiles: tuple[Tile, ...], sizes: dict[str, int]
    ) -> tuple[Tile, ...]:
        """`sizes` are the register tile's."""
        return tiles

    def free_axes(self, plan: FamilyPlan) -> list[str]:
        """The loops whose order is a decision, outermost first."""
        return [axis for axis in plan.order if plan.covers[axis].count > 1]

    def whole_tile(self, axis: str) -> Tile | None:
        """How to write a cache tile whose loop runs once."""
        return None

    @abstractmethod
    def open_tiles(self, plan: FamilyPlan, tuned: FamilyPlan) -> tuple[Tile, ...]:
        """The cache tiles of `plan`, which runs at other sizes and threads than `tuned` did."""

    def dials(self, plan: FamilyPlan) -> dict[str, int]:
        """All that its kernel takes from the plan's loops and prefetches, but for the loops."""
        fetches = {f"fetches_{name}": int(name in plan.prefetches) for name in _FETCHED}
        return fetches | {"copies": 1}

    def roomy_tiles(self, plan: FamilyPlan) -> tuple[Tile, ...]:
        """Cache tiles whose workspace would hold those of the plan, and any that are offered."""
        return ()

    # What is worth trying.

    @property
    def most_rows(self) -> int:
        """Of a register tile, across its vectors."""
        return 16

    @abstractmethod
    def tile_options(self, plan: FamilyPlan) -> Iterable[Option]: ...

    def finer_tiles(self, plan: FamilyPlan) -> Iterable[Option]:
        """Further cache tiles, which the kernel of the plan's bands can follow."""
        return ()

    def may_read_padding_in_place(self) -> bool:
        """Whether a padded copy of the image is a choice."""
        return False

    def may_deal_small_shares(self) -> bool:
        """Whether a thread may gain by taking several shares in turn."""
        return False

    # What it costs.

    @abstractmethod
    def work(self, plan: FamilyPlan) -> Work: ...

    @abstractmethod
    def bytes_into_caches(self, plan: FamilyPlan) -> list[float]:
        """What one thread brings into L1, L2 and L3, copies aside."""

    @abstractmethod
    def weight_passes(self, plan: FamilyPlan, filters_are_inside: bool) -> float:
        """How often the weights are read."""

    # How it is cut, and shown.

    @abstractmethod
    def loops(self, plan: FamilyPlan, finish: str) -> str:
        """In pseudo-code."""
