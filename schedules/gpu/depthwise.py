"""Each thread slides its own window: for depthwise layers, small groups and poolings."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import ClassVar

import numpy as np

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.plan import GpuNest, GpuPlan, StepWork

_LONGEST_ROW = 11  # of taps, that is written out
_OTHER_REGISTERS = 32


@dataclass(frozen=True)
class Depthwise(Algorithm):
    """A register tile has neighbours of one row, which share inputs. `k` counts all groups."""

    family = "direct"


class DepthwiseNest(GpuNest):
    may_stage: ClassVar[bool] = False

    @cached_property
    def extents(self) -> dict[str, int]:
        return {"p": self.problem.extents["w"], "k": self.problem.groups * self.problem.filters}

    @property
    def row_taps(self) -> int:
        """The taps that one term of its reduction takes."""
        return taps if (taps := self.problem.extents["s"]) <= _LONGEST_ROW else 1

    @property
    def depth(self) -> int:
        return self.problem.taps * self.problem.channels // self.row_taps

    @property
    def batches(self) -> int:
        return 1

    @property
    def column_axis(self) -> str:
        """That along which its vectors lie."""
        return "g" if self.problem.filters == 1 else "k"

    def width(self, plan: GpuPlan) -> int:
        return gcd(plan.column_width, self.problem.extents[self.column_axis])

    def pixel_tiles(self, rows: int) -> int:
        return prod(self.problem.extents[a] for a in "ndh") * ceil_div(self.extents["p"], rows)

    def objection(self) -> str | None:
        return None

    def step_work(self, plan: GpuPlan) -> StepWork:
        problem, window, width = self.problem, self.problem.window("w"), self.width(plan)
        taps = range(0, self.row_taps * window.dilation, window.dilation)
        inputs = len({row * window.stride + tap for row in range(plan.rows) for tap in taps})
        pieces, is_depthwise = plan.columns // width, self.column_axis == "g"
        pixels = inputs * (plan.columns if is_depthwise else pieces)
        is_vector = is_depthwise and problem.image.stride("g") == 1
        weights = self.row_taps * plan.columns * (problem.weights is not None)
        loads = pixels / (width if is_vector else 1)
        return StepWork(
            plan.rows * plan.columns * self.row_taps * plan.step,
            (loads + weights / width) * plan.step,
            (pixels + weights) * plan.step,
            (loads * (5 if window.is_padded else 1) + 6) * plan.step,
            0,
            0,
            _OTHER_REGISTERS + pixels + weights + inputs,
        )

    def packed_count(self, plan: GpuPlan) -> int:
        return prod(self.problem.weight_extents.values())

    def prepack(self, plan: GpuPlan, weights: Array) -> Array:
        return weights.transpose(2, 3, 4, 5, 0, 1).astype(np.float32, order="C").ravel()
