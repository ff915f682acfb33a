"""Winograd's tiles: where each lies in the image and the output, and which transform it needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    both,
    is_less,
    least,
    loop,
    negated,
    run_time,
    when,
)
from tilestep.passes.mlir.kernels.staged import Buffers
from tilestep.passes.mlir.kernels.transforms import (
    Filterings,
    first_output,
    transform_input,
    transform_output,
)
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.conv.winograd import Filtering, WinogradNest, phases_at
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import typical


@dataclass(frozen=True)
class WinogradTiles:
    plan: Plan
    buffers: Buffers

    @cached_property
    def filterings(self) -> Filterings:
        """Over the image that the kernel reads, which may be a padded copy."""
        (rows, columns), (_, down, across) = filterings_of(self.plan), self.plan.windows
        return replace(rows, window=down), replace(columns, window=across)

    def shapes(self, t: Ix) -> Iterator[Filterings]:
        """A branch for each shape that the tile may have."""
        assert isinstance(self.plan.nest, WinogradNest)
        at, lasts = self.first_output(t), self.plan.nest.last_filterings
        sides = map(_sides, self.filterings, lasts, (at["h"], at["w"]))
        for (rows, has_rows), (columns, has_columns) in product(*sides):
            for _ in when(both(has_rows, has_columns)):
                yield rows, columns

    def transform(self, t: Ix, result: View) -> None:
        for filterings in self.shapes(t):
            self._transform(filterings, t, result)

    def _transform(self, filterings: Filterings, t: Ix, result: View) -> None:
        rows, columns = filterings
        problem, at, image = self.plan.problem, self.first_output(t), self.buffers.image
        channels, widest = problem.channels, self.plan.nest.task.target.lanes(problem.compute)
        lanes, (top, left) = min(widest, 1 << (channels - 1).bit_length()), self.corner(at)
        whole = channels // lanes * lanes
        is_narrow = image.type != problem.compute
        extend = self.plan.nest.task.problem.widen_image[-1].op if is_narrow else ""
        for a in loop(0, rows.phases):
            for b in loop(0, columns.phases):
                # In the last column the phases are stored in the other order: the live ones first.
                slots = (a * columns.phases + b, b * rows.phases + a)
                for c, valid, vectors in ((0, lanes, whole // lanes), (whole, channels - whole, 1)):
                    if valid and vectors:
                        usual, last = (result.at(c=slot * channels + c) for slot in slots)
                        source = image.at(n=at["n"], c=c * (2 if extend else 1))
                        transform_input(
                            filterings,
                            source,
                            (top + a, left + b),
                            lanes,
                            valid,
                            vectors,
                            usual,
                            last,
                            extend,
                        )

    def finish(self, t: Ix, k: Ix, count: Ix, products: View) -> None:
        for filterings in self.shapes(t):
            self._finish(filterings, t, k, count, products)

    def _finish(self, filterings: Filterings, t: Ix, k: Ix, count: Ix, products: View) -> None:
        at = self.first_output(t)
        for offset, valid, vectors in self.runs_of_filters(count):
            place = at | {"k": k + offset}
            transform_output(
                filterings,
                products.at(k=offset),
                self.remaining(at),
                self.plan.lanes,
                valid,
                vectors,
                self.buffers.output.at(place),
                self.buffers.epilogue.at(place),
                self.plan.problem.accumulate,
            )

    def runs_of_filters(self, count: Ix) -> list[tuple[Ix, int, Ix]]:
        """Where each starts, the valid lanes of its vectors, and how many those are."""
        filters, lanes = self.plan.problem.filters, self.plan.lanes
        runs: list[tuple[Ix, int, Ix]] = [(0, lanes, count // lanes)] if filters >= lanes else []
        if tail := filters % lanes:
            runs.append((count // lanes * lanes, tail, least(1, count % lanes)))
        return runs

    def corner(self, output: dict[str, Ix]) -> tuple[Ix, Ix]:
        """The first input under an output."""
        down, across = (filtering.window for filtering in self.filterings)
        return output["h"] * down.stride - down.pad, output["w"] * across.stride - across.pad

    def remaining(self, output: dict[str, Ix]) -> tuple[Ix, Ix]:
        extents = self.plan.problem.extents
        return extents["h"] - output["h"], extents["w"] - output["w"]

    def footprint(self, view: View, is_input: bool, t: Ix) -> tuple[View, int]:
        """Memory runs along rows and tiles span several, so the lead is a whole row of tiles."""
        rows, columns = self.filterings
        window = rows.window
        height = rows.outputs * (window.stride if is_input else 1)
        lead = height * rows.gap + (window.kernel - window.stride - window.pad) * is_input
        if rows.window.out == 1:  # a sequence, whose tiles follow one another
            elements = columns.outputs * columns.window.stride**is_input * view.stride("w")
        else:
            elements = ceil_div(typical(height * view.stride("h")), typical(columns.tiles))
        at = self.first_output(t := run_time(t))
        row = view.at(n=at["n"], h=at["h"] * window.stride**is_input + lead)
        return row + t % columns.tiles * elements, elements

    def first_output(self, t: Ix) -> dict[str, Ix]:
        rows, columns = self.filterings
        row = t // columns.tiles
        n = row // rows.tiles if self.plan.problem.batch > 1 else 0
        return {
            "n": n,
            "h": first_output(rows, row % rows.tiles),
            "w": first_output(columns, t % columns.tiles),
        }


def _sides(whole: Filtering, last: Filtering, start: Ix) -> list[tuple[Filtering, Condition]]:
    if last.outputs == whole.outputs:
        return [(whole, True)]
    is_whole = whole.tiles > 1 and is_less(start, whole.last_start)
    return [(whole, is_whole), (replace(last, window=whole.window), negated(is_whole))]


def weight_transforms(plan: Plan) -> Iterator[Array]:
    """For each point, a matrix from a filter's taps to its weight in each phase there."""
    rows, columns = filterings_of(plan)
    down, across = (
        [np.array(each.phase_matrix(phase), float) for phase in range(each.phases)]
        for each in (rows, columns)
    )
    for i, j in product(range(rows.points), range(columns.points)):
        phases = phases_at(rows, columns, i, j)
        yield np.array([np.outer(down[a][i], across[b][j]).ravel() for a, b in phases])


def filterings_of(plan: Plan) -> Filterings:
    assert isinstance(plan.nest, WinogradNest)
    return plan.nest.filterings
