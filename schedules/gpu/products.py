"""Convolutions as matrix products, whose rows of inputs are gathered as they are loaded."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

import numpy as np

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.problem import Problem, ceil_div
from tilestep.schedules.elements import Array
from tilestep.schedules.gpu.plan import GpuNest, GpuPlan, StepWork

# Those for loop counters, pointers and the epilogue.
_OTHER_REGISTERS = 32


@dataclass(frozen=True)
class ImplicitGemm(Algorithm):
    """Multiply pixels by filters, over all taps and channels as one axis."""

    family = "direct"

    def __str__(self) -> str:
        return "implicit_gemm"


@dataclass(frozen=True)
class Pointwise(Algorithm):
    """A 1×1 layer or a matrix product, whose pixels lie in one row."""

    family = "direct"


class ProductNest(GpuNest):
    @cached_property
    def extents(self) -> dict[str, int]:
        return {"p": prod(self.problem.extents[a] for a in "ndhw"), "k": self.problem.filters}

    @property
    def depth(self) -> int:
        return self.problem.taps * self.problem.channels

    @property
    def batches(self) -> int:
        return self.problem.groups

    def pixel_tiles(self, rows: int) -> int:
        return ceil_div(self.extents["p"], rows)

    def objection(self) -> str | None:
        return "a pooling has no weights to multiply by" if self.problem.weights is None else None

    def step_work(self, plan: GpuPlan) -> StepWork:
        problem, step = self.problem, plan.step
        assert problem.weights is not None
        are_along_k = problem.constant_weights or problem.weights.stride("k") == 1
        in_memory = {
            "image": gcd(plan.depth_width, problem.channels) * (problem.image.stride("c") == 1),
            "weights": plan.column_width * are_along_k,
        }
        in_shared = {"image": plan.depth_width, "weights": plan.column_width}
        own = {"image": plan.rows * step, "weights": plan.columns * step}
        whole = {"image": plan.block_rows * step, "weights": plan.block_columns * step}
        trips = {x: ceil_div(whole[x], in_shared[x] * plan.threads) for x in plan.staged}
        loaded = own | {x: trips[x] * in_shared[x] for x in plan.staged}
        loads = {x: loaded[x] / max(1, in_memory[x]) for x in own}
        is_padded = any(window.is_padded or window.spread > 1 for window in problem.windows)
        addressing = loads["image"] * (8 if is_padded else 1 + (problem.taps > 1))
        addressing += loads["weights"] * (1 if problem.constant_weights else 4)
        rows_followed = trips.get("image", plan.rows) * (2 + 2 * is_padded)
        in_flight = sum(loaded[x] for x in plan.staged) + trips.get("weights", 0)
        factors = plan.rows * plan.depth_width + 2 * plan.columns
        return StepWork(
            plan.rows * plan.columns * step,
            sum(loads.values()),
            sum(loaded.values()),
            addressing + 6 * (problem.taps > 1),
            sum(own[x] / in_shared[x] + trips[x] for x in plan.staged),
            sum(own[x] + loaded[x] for x in plan.staged),
            _OTHER_REGISTERS + factors + rows_followed + in_flight,
        )

    def packed_shape(self, plan: GpuPlan) -> tuple[int, int, int]:
        """Batches, terms and filters. Zeros fill the last step and the last workgroup."""
        return self.batches, plan.padded_depth, plan.grid[0] * plan.block_columns

    def packed_count(self, plan: GpuPlan) -> int:
        return prod(self.packed_shape(plan))

    def prepack(self, plan: GpuPlan, weights: Array) -> Array:
        packed = np.zeros(self.packed_shape(plan), np.float32)
        matrices = weights.transpose(0, 3, 4, 5, 2, 1).reshape(self.batches, self.depth, -1)
        packed[:, : self.depth, : self.extents["k"]] = matrices
        return packed.ravel()


class PointwiseNest(ProductNest):
    @property
    def layer(self) -> Problem:
        return self.task.problem.as_matmul or self.task.problem

    def objection(self) -> str | None:
        if self.task.problem.as_matmul is None:
            return "it is for 1×1 filters of stride 1, on pixels that lie evenly apart"
        return super().objection()
