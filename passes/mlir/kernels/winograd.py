"""Winograd's tiles: where each lies in the image and the output, and which transform it needs."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from tilestep.passes.mlir.kernels.builder import Ix, least, loop, run_time
from tilestep.passes.mlir.kernels.loops import tiles_in
from tilestep.passes.mlir.kernels.packing import weight_blocks
from tilestep.passes.mlir.kernels.register_tile import Epilogue
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.team import team_of
from tilestep.passes.mlir.kernels.transformed import TransformedEmitter, Transforms
from tilestep.passes.mlir.kernels.transforms import (
    Filterings,
    first_output,
    transform_filters,
    transform_input,
    transform_output,
)
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.conv.winograd import WinogradNest, phases_at
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import typical


@dataclass(frozen=True)
class WinogradTiles:
    plan: Plan

    @cached_property
    def filterings(self) -> Filterings:
        """Over the image that the kernel reads, which may be a padded copy."""
        (rows, columns), (_, down, across) = _filterings(self.plan), self.plan.windows
        return replace(rows, window=down), replace(columns, window=across)

    def transform(self, t: Ix, image: View, result: View) -> None:
        rows, columns = self.filterings
        problem, at = self.plan.problem, self._first_output(t)
        channels, widest = problem.channels, self.plan.nest.task.target.lanes(problem.compute)
        lanes = min(widest, 1 << (channels - 1).bit_length())
        whole = channels // lanes * lanes
        is_narrow = image.type != problem.compute
        extend = self.plan.nest.task.problem.widen_image[-1].op if is_narrow else ""
        for a in loop(0, rows.phases):
            for b in loop(0, columns.phases):
                corner = (
                    at["h"] * rows.window.stride + a - rows.window.pad,
                    at["w"] * columns.window.stride + b - columns.window.pad,
                )
                # In the last column the phases are stored in the other order: the live ones first.
                slots = (a * columns.phases + b, b * rows.phases + a)
                for c, valid, vectors in ((0, lanes, whole // lanes), (whole, channels - whole, 1)):
                    if valid and vectors:
                        usual, last = (result.at(c=slot * channels + c) for slot in slots)
                        source = image.at(n=at["n"], c=c * (2 if extend else 1))
                        transform_input(
                            self.filterings,
                            source,
                            corner,
                            lanes,
                            valid,
                            vectors,
                            usual,
                            last,
                            extend,
                        )

    def finish(
        self, t: Ix, k: Ix, count: Ix, products: View, output: View, epilogue: Epilogue
    ) -> None:
        problem, lanes, at = self.plan.problem, self.plan.lanes, self._first_output(t)
        remaining = problem.extents["h"] - at["h"], problem.extents["w"] - at["w"]
        whole = count // lanes
        parts: list[tuple[Ix, int, Ix]] = [(0, lanes, whole)] if problem.filters >= lanes else []
        if tail := problem.filters % lanes:
            parts.append((whole * lanes, tail, least(1, count % lanes)))
        for offset, valid, vectors in parts:
            place = at | {"k": k + offset}
            transform_output(
                self.filterings,
                products.at(k=offset),
                remaining,
                lanes,
                valid,
                vectors,
                output.at(place),
                epilogue.at(place),
                problem.accumulate,
            )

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
        at = self._first_output(t := run_time(t))
        row = view.at(n=at["n"], h=at["h"] * window.stride**is_input + lead)
        return row + t % columns.tiles * elements, elements

    def _first_output(self, t: Ix) -> dict[str, Ix]:
        rows, columns = self.filterings
        row = t // columns.tiles
        n = row // rows.tiles if self.plan.problem.batch > 1 else 0
        return {
            "n": n,
            "h": first_output(rows, row % rows.tiles),
            "w": first_output(columns, t % columns.tiles),
        }


def transform_weights(worker: Ix, workers: Ix, plan: Plan, packed: View, result: View) -> None:
    """In the call, for weights that are arguments."""
    cover, channels, width = plan.covers["k"], plan.problem.channels, weight_blocks(plan)[0]["k"]
    block = result.laid_out({"p": channels * width, "c": width, "k": 1})
    start, stop = (part * cover.count // workers for part in (worker, worker + 1))
    for k, size in tiles_in(plan, "k", start, stop):
        target = block + k * result.stride("K")
        transform_filters(_filterings(plan), packed.at(K=k), channels, plan.lanes, size, target)


def _filterings(plan: Plan) -> Filterings:
    assert isinstance(plan.nest, WinogradNest)
    return plan.nest.filterings


class WinogradEmitter(TransformedEmitter):
    def transforms(self, weights: View) -> Transforms:
        return WinogradTiles(self.plan)

    def prepack(self, weights: Array) -> Array:
        rows, columns = _filterings(self.plan)
        down = [np.array(rows.phase_matrix(phase), float) for phase in range(rows.phases)]
        across = [np.array(columns.phase_matrix(phase), float) for phase in range(columns.phases)]
        matrix = [
            np.outer(down[a][i], across[b][j]).ravel()
            for i, j in product(range(rows.points), range(columns.points))
            for a, b in phases_at(rows, columns, i, j)
        ]
        return self.transformed_weights(weights, np.array(matrix))

    def weight_scratch(self) -> dict[str, int]:
        return {"transformed": self.packed_weight_count()}

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        if weights is not None and "transformed" in temporaries:
            packed, weights = weights, self._in_panels(temporaries["transformed"])
            workers = team_of(self.plan).workers
            in_parallel(workers, transform_weights, workers, self.plan, packed, weights)
        super().multiply(image, weights, sums, epilogue, temporaries)


EMITTER = WinogradEmitter
