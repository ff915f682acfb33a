"""Winograd in three kernels: one transforms the tiles, one multiplies, and one transforms back."""

from dataclasses import replace
from functools import cached_property
from math import prod
from typing import ClassVar

import numpy as np

from tilestep.schedules.conv import winograd
from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.outliers import channel_weights, core_patches
from tilestep.schedules.conv.problem import WEIGHT_AXES, Operand, Problem, Task, Window, ceil_div
from tilestep.schedules.conv.winograd import Filtering, Winograd
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.defaults import power_over
from tilestep.schedules.gpu.family import GpuFamily
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.products import ProductNest

# A thread holds a whole tile, and sums all channels in one run. Both bound the tile.
_MOST_POINTS, _MOST_CHANNELS = 6, 2048
_FEWEST_CHANNELS = 16  # under which the transforms cost more than they save


class GpuWinogradNest(ProductNest):
    """Its problem has a group for each point of a tile, and a pixel for each tile."""

    may_split: ClassVar[bool] = False

    @cached_property
    def filterings(self) -> tuple[Filtering, Filtering]:
        assert isinstance(self.algorithm, Winograd)
        _, rows, columns = self.task.problem.windows
        return Filtering(rows, self.algorithm.height), Filtering(columns, self.algorithm.width)

    @cached_property
    def problem(self) -> Problem:
        source, unset = self.task.problem, Operand("f32", ())
        tiles = source.batch * prod(f.tiles for f in self.filterings)
        sizes = 1, prod(f.points for f in self.filterings), source.channels, source.filters
        sized = Problem(*sizes, (Window(), Window(), Window(tiles, tiles)), unset, unset, unset)
        return replace(
            sized,
            image=Operand.dense("f32", sized.image_extents, "ngdhwc"),
            weights=Operand.dense("f32", sized.weight_extents, WEIGHT_AXES),
            output=Operand.dense("f32", sized.output_extents, "ngdhwk"),
            constant_weights=True,
        )

    @property
    def channels(self) -> int:
        return self.problem.channels

    @property
    def most_weighed_together(self) -> int:
        """The threads of one workgroup that add up a tile's energies, for the guard."""
        return min(128, power_over(self.gpu.most_threads + 1) // 2)

    @property
    def notes_start(self) -> int:
        """Those energies follow the transformed tiles."""
        return prod(self.problem.image_extents.values())

    @property
    def temporaries(self) -> dict[str, int]:
        parts = ceil_div(self.channels, self.most_weighed_together)
        notes = self.extents["p"] * parts * (len(core_patches(*self.filterings)) + 1)
        products = prod(self.problem.output_extents.values())
        return {"tiles": self.notes_start + notes, "products": products}

    def objection(self) -> str | None:
        source = self.task.problem
        depth, *windows = source.windows
        if not source.constant_weights or source.groups > 1 or depth != Window():
            return "it is for dense 1-d and 2-d convolutions with constant weights"
        if any(w.stride > 1 or w.dilation > 1 or w.spread > 1 for w in windows):
            return "on a GPU it takes no stride and no dilation"
        if source.taps == 1:
            return "neighbouring outputs share no input, so no multiplication is saved"
        if any(f.outputs < 1 or f.points > _MOST_POINTS for f in self.filterings):
            return f"on a GPU the tile size plus the filter size may be at most {_MOST_POINTS + 1}"
        if source.channels > _MOST_CHANNELS:
            return f"over {_MOST_CHANNELS} channels would round too much"
        return None

    def weight_starts(self, plan: GpuPlan) -> tuple[int, int]:
        """Of the plain weights and the channels' factors, which follow the transformed weights."""
        plain = super().packed_count(plan)
        return plain, plain + prod(self.task.problem.weight_extents.values())

    def packed_count(self, plan: GpuPlan) -> int:
        return self.weight_starts(plan)[1] + self.channels

    def prepack(self, plan: GpuPlan, weights: Array) -> Array:
        rows, columns = (np.array(f.filter_matrix, np.float64) for f in self.filterings)
        points = np.einsum("ir,kcrs,js->ijkc", rows, weights[0, :, :, 0], columns, optimize=True)
        transformed = super().prepack(plan, points.reshape(*self.problem.weight_extents.values()))
        parts = transformed, np.moveaxis(weights, 1, -1).ravel(), channel_weights(weights)
        return np.concatenate(parts, dtype=np.float32)


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    problem = task.problem
    if min(problem.channels, problem.filters) < _FEWEST_CHANNELS and not is_forced:
        return []
    tiles = dict.fromkeys(
        Winograd(*(min(side, w.out) if w.kernel > 1 else 1 for w in problem.windows[1:]))
        for side in (4, 2)
    )
    usable = [tile for tile in tiles if not GpuWinogradNest(task, tile).objection()]
    return [t for t in usable if is_forced or GpuWinogradNest(task, t).flops < problem.flops]


_WORDS = {"winograd": winograd.FAMILY.words["winograd"]}
FAMILY = GpuFamily("winograd", {Winograd: GpuWinogradNest}, _WORDS, _variants)
