"""The two matrices of an implicit product, which are gathered from a layer's operands."""

from dataclasses import dataclass
from math import gcd

from tilestep.passes.gpu.kernels.calls import unravel
from tilestep.passes.gpu.kernels.formulas import number
from tilestep.passes.gpu.kernels.grid import GridAxis
from tilestep.passes.gpu.kernels.operands import padding_of, source_of
from tilestep.passes.gpu.kernels.tensors import GpuTensor
from tilestep.passes.mlir.kernels.arithmetic import select
from tilestep.passes.mlir.kernels.builder import Condition, Ix, Values, both
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF, Problem
from tilestep.schedules.gpu.plan import GpuPlan


def pixel_position(problem: Problem, pixel: Ix) -> dict[str, Ix]:
    return dict(zip("whdn", unravel(pixel, [problem.extents[a] for a in "whdn"]), strict=True))


def _term_position(plan: GpuPlan, piece: Ix, count: int) -> tuple[dict[str, Ix], Condition]:
    """Of a piece of so many channels, and whether it is a term at all, or only fills a step."""
    extents = plan.problem.extents
    terms = GridAxis(plan.nest.depth // count, plan.padded_depth // count)
    sizes = [extents["c"] // count, *(extents[tap] for tap in "srq")]
    return dict(zip("csrq", unravel(piece, sizes), strict=True)), terms.holds(piece)


@dataclass(frozen=True)
class Row:
    """What stays the same for all terms of one pixel."""

    distance: Ix
    starts: dict[str, Ix]  # of its window in the padded image


class Pixels:
    """Rows of pixels, in vectors along the terms."""

    def __init__(self, plan: GpuPlan, image: GpuTensor, batch: Ix) -> None:
        self._plan, self._problem, self._batch = plan, plan.problem, batch
        self._pieces = image.along("c", gcd(plan.depth_width, plan.problem.channels))
        self.cover = GridAxis(plan.nest.extents["p"], plan.grid[1] * plan.block_rows)

    def row(self, pixel: Ix) -> Row:
        position = pixel_position(self._problem, self.cover.clamp(pixel))
        starts = {a: position[a] * self._problem.window(a).stride for a in SPATIAL_AXES}
        return Row(self._pieces.distance({"n": position["n"], "g": self._batch}), starts)

    def load(self, row: Row, vector: Ix) -> Values:
        parts = self._plan.depth_width // self._pieces.count
        return [x for part in range(parts) for x in self._piece(row, vector * parts + part)]

    def _piece(self, row: Row, piece: Ix) -> Values:
        term, is_term = _term_position(self._plan, piece, self._pieces.count)
        # The two distances stay apart until the end: one is fixed, and all rows share the other.
        fixed: dict[str, Ix] = {}
        moving, is_inside = {"c": term["c"]}, is_term
        for axis in SPATIAL_AXES:
            window = self._problem.window(axis)
            reach = term[TAP_OF[axis]] * window.dilation
            source, is_there = source_of(window, row.starts[axis] + reach)
            is_inside = both(is_inside, is_there)
            is_spread = window.spread > 1
            fixed[axis] = 0 if is_spread else row.starts[axis] - window.pad
            moving[axis] = source if is_spread else reach
        distance = row.distance + self._pieces.distance(fixed) + self._pieces.distance(moving)
        padding = padding_of(self._problem)
        outside = select(is_term, padding, number(0)) if float(self._problem.pad_value) else padding
        return self._pieces.load(distance, is_inside, outside)


class Filters:
    """Rows of terms, in vectors along the filters."""

    def __init__(self, plan: GpuPlan, weights: GpuTensor, batch: Ix) -> None:
        self._plan, self._batch, self._weights = plan, batch, weights
        self._covered = plan.grid[0] * plan.block_columns

    @property
    def lies_along_terms(self) -> bool:
        return not self._plan.problem.constant_weights and self._weights.strides.get("k", 1) > 1

    def load(self, term: Ix, vector: Ix) -> Values:
        plan, width = self._plan, self._plan.column_width
        if plan.problem.constant_weights:
            strides = {"g": plan.padded_depth * self._covered, "c": self._covered, "k": 1}
            packed = self._weights.laid_out(strides)
            return packed.load({"g": self._batch, "c": term, "k": vector}, "k", width)
        position, is_term = _term_position(plan, term, 1)
        pieces = self._weights.along("k", count := gcd(width, plan.problem.filters))
        cover = GridAxis(plan.problem.filters // count, self._covered // count)
        parts = width // count
        places = (
            {**position, "g": self._batch, "k": cover.clamp(vector * parts + part)}
            for part in range(parts)
        )
        return [x for at in places for x in pieces.load(pieces.distance(at), is_term, number(0))]
