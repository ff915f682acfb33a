"""Paired products: two channels in one multiplication, on a CPU with adders beside its FMA units.

    x₀·w₀ + x₁·w₁ = (x₀ + w₁)(x₁ + w₀) − x₀·x₁ − w₀·w₁

The last two terms belong to the pixel and to the filter alone, so they leave the inner loop.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from tilestep.schedules.conv.decisions import Algorithm, RegisterTile, Tile
from tilestep.schedules.conv.family import ConvFamily, nest_of
from tilestep.schedules.conv.loop_nest import cache_loop, inside, register_tile, tile_loop
from tilestep.schedules.conv.multiply import PAIR_AND_FMA
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Problem, Task, ceil_div
from tilestep.schedules.conv.transformed import TransformedNest
from tilestep.schedules.cpu.cost import Work
from tilestep.schedules.cpu.stages import even_tile
from tilestep.schedules.elements import size_of
from tilestep.schedules.protocols import Syntax
from tilestep.schedules.space import Option

_LEAST_CHANNELS, _LEAST_FILTERS, _LEAST_PIXELS = 32, 48, 8
_FILTER_BLOCK = 64


@dataclass(frozen=True)
class Paired(Algorithm):
    """Sum three channels in two multiplications. The pixels are numbered along the axis `t`."""

    family = "paired"

    def __str__(self) -> str:
        return "paired"


class PairedNest(TransformedNest):
    """A register tile's pixels are balanced and packed as the lanes of one vector a channel."""

    multiply = PAIR_AND_FMA

    @property
    def lanes(self) -> int:
        return self.task.target.lanes(self.problem.compute)

    @property
    def longest_sum(self) -> int:
        return 512

    def objection(self) -> str | None:
        problem = self.task.problem
        if not problem.constant_weights or problem.compute != "f32":
            return "it needs constant weights, and sums in f32"
        if problem.groups > 1 or any(window.spread > 1 for window in problem.windows):
            return "the convolution is grouped or transposed"
        if problem.filters < self.lanes:
            return f"it needs {self.lanes} filters at least"
        return None

    @property
    def most_rows(self) -> int:
        return self.lanes

    def plan_objection(self, plan: Plan) -> str | None:
        sizes, lanes = plan.registers, self.lanes
        if plan.lanes == sizes.get("k") == lanes and sizes.get("t", 1) <= lanes:
            return None
        tile = RegisterTile(**sizes)
        return f"{tile}: paired products take one vector of {lanes} filters, and as many pixels"

    def with_default_tiles(
        self, tiles: tuple[Tile, ...], sizes: dict[str, int]
    ) -> tuple[Tile, ...]:
        tiles = super().with_default_tiles(tiles, sizes)
        if any(tile.axis == "k" for tile in tiles):
            return tiles
        return *tiles, Tile("k", min(_FILTER_BLOCK, self.extents["k"]))


class PatchNest(PairedNest):
    @cached_property
    def problem(self) -> Problem:
        return self.task.problem.as_matmul or self.task.problem

    @cached_property
    def extents(self) -> dict[str, int]:
        problem = self.problem
        return {"t": prod(problem.extents[axis] for axis in "ndhw"), "k": problem.filters}

    def phases(self, i: int, j: int) -> int:
        return self.problem.taps


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    nest = nest_of(task, Paired())
    return [] if nest.objection() else [Paired()]


_WORDS = {"paired": Syntax(Paired, "", "paired")}
FAMILY = ConvFamily("paired", PatchNest, _WORDS, _variants)
