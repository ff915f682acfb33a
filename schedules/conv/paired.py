"""Paired products: two channels in one multiplication, on a CPU with adders beside its FMA units.

    x₀·w₀ + x₁·w₁ = (x₀ + w₁)(x₁ + w₀) − x₀·x₁ − w₀·w₁

The last two terms belong to the pixel and to the filter alone, so they leave the inner loop.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from tilestep.schedules.conv.decisions import Algorithm, RegisterTile, Tile
from tilestep.schedules.conv.family import ConvFamily
from tilestep.schedules.conv.multiply import PAIR_AND_FMA
from tilestep.schedules.conv.nest import Work
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.conv.transformed import TransformedNest, shares_inputs
from tilestep.schedules.elements import size_of
from tilestep.schedules.schedule import Syntax

# Packing is paid for by the filters, the corrections by the channels, and weights by the pixels.
_LEAST_FILTERS, _LEAST_CHANNELS, _LEAST_PIXELS = 40, 32, 6
_FILTER_BLOCK = 64
# Issue slots of one step on the cores that have adders beside their FMA units. Zen 5 has twice the
# arithmetic for the same loads, which then bound it. Elsewhere the two adds take FMA slots.
_STEP_SLOTS = {"znver4": 2, "znver5": 3}
_PACKING_SLOTS, _PANEL_SLOTS, _STORING_SLOTS, _EVICTED_SLOTS = 6, 100, 3, 8
_ROOM_IN_L2 = 0.1  # the share that a block may take beside the weights


@dataclass(frozen=True)
class Paired(Algorithm):
    """Sum three channels in two multiplications. The pixels are numbered along the axis `t`."""

    family = "paired"

    def __str__(self) -> str:
        return "paired"


class PairedNest(TransformedNest):
    """A register tile's rows are balanced, and packed as the lanes of one vector a channel."""

    multiply = PAIR_AND_FMA
    store_slots = 6

    @property
    def lanes(self) -> int:
        return self.task.target.lanes(self.problem.compute)

    @property
    def tile_algorithm(self) -> Algorithm:
        return Paired()

    @property
    def most_rows(self) -> int:
        return self.lanes

    @property
    def step_slots(self) -> int:
        """Only AVX-512 can broadcast a pixel within the add."""
        target = self.task.target
        return _STEP_SLOTS.get(target.cpu, 4) if target.isa.name == "avx512" else 4

    @property
    def may_pay(self) -> bool:
        extents, channels = self.extents, self.channels
        is_large = extents["k"] >= _LEAST_FILTERS and extents["t"] >= _LEAST_PIXELS
        return is_large and channels >= _LEAST_CHANNELS and self.step_slots <= PAIR_AND_FMA.channels

    def objection(self) -> str | None:
        problem = self.task.problem
        if not problem.constant_weights or problem.compute != "f32":
            return "it needs constant weights, and sums in f32"
        if problem.groups > 1 or any(window.spread > 1 for window in problem.windows):
            return "the convolution is grouped or transposed"
        if problem.filters < self.lanes:
            return f"it needs {self.lanes} filters at least"
        return None

    def plan_objection(self, plan: Plan) -> str | None:
        sizes, lanes = plan.registers, self.lanes
        if plan.lanes == sizes.get("k") == lanes and sizes.get("t", 1) <= lanes:
            return None
        limit = f"one vector of {lanes} filters, and at most {lanes} rows"
        return f"{RegisterTile(**sizes)}: paired products take {limit}"

    def work(self, plan: Plan) -> Work:
        work = super().work(plan)
        panels = plan.covers["t"].count * (1 if shares_inputs(plan) else plan.shares.get("k", 1))
        packing = panels * (self.depth * _PACKING_SLOTS + prod(self.points) * _PANEL_SLOTS)
        products = self.step_slots / PAIR_AND_FMA.channels
        return replace(work, products=products, transform_slots=work.transform_slots + packing)


class PatchNest(PairedNest):
    """A pixel's channels are all the inputs that its filter covers."""

    @cached_property
    def problem(self) -> Problem:
        return self.task.problem.as_matmul or self.task.problem

    @cached_property
    def extents(self) -> dict[str, int]:
        problem = self.problem
        return {"t": prod(problem.extents[axis] for axis in "ndhw"), "k": problem.filters}

    def phases(self, i: int, j: int) -> int:
        return self.problem.taps

    @property
    def longest_sum(self) -> int:
        return 512

    def with_default_tiles(
        self, tiles: tuple[Tile, ...], sizes: dict[str, int]
    ) -> tuple[Tile, ...]:
        """Several lines of each pixel are stored together."""
        tiles = super().with_default_tiles(tiles, sizes)
        if any(tile.axis == "k" for tile in tiles):
            return tiles
        return *tiles, Tile("k", min(_FILTER_BLOCK, self.extents["k"]))

    def _around_products(self, finish: str) -> tuple[str, str]:
        return "pack and balance these pixels", finish

    def _transform_slots(self, plan: Plan) -> float:
        stored = self.extents["t"] * plan.covers["k"].count
        moved = stored + self.extents["t"] * self.depth / self.lanes
        return stored * _STORING_SLOTS + moved * self._crowding(plan) * _EVICTED_SLOTS

    def _crowding(self, plan: Plan) -> float:
        """A large block pushes its own panels and sums out of L2, and what was fetched for it."""
        block, width = (plan.inner_trips(axis) * plan.covers[axis].size for axis in "tk")
        held = block * (self.depth + 2 * width)
        share = held * size_of(self.problem.compute) / self.task.target.l2
        return min(max(0, share - _ROOM_IN_L2), 1.5)


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    nest = PatchNest(task, Paired())
    return [Paired()] if not nest.objection() and (is_forced or nest.may_pay) else []


FAMILY = ConvFamily("paired", PatchNest, {"paired": Syntax(Paired, "", "paired")}, _variants)
