"""Winograd's kernel: its stages, and the transform of its weights."""

import numpy as np

from tilestep.passes.mlir.kernels.builder import Ix
from tilestep.passes.mlir.kernels.guarded_tiles import Guarded, GuardedTiles
from tilestep.passes.mlir.kernels.loops import copying, tiles_in
from tilestep.passes.mlir.kernels.packing import weight_blocks
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.staged import Buffers, Stages
from tilestep.passes.mlir.kernels.team import team_of
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.transformed import TransformedEmitter, Transforms
from tilestep.passes.mlir.kernels.transforms import (
    transform_filters,
)
from tilestep.passes.mlir.kernels.trimmed_winograd import TrimmedStages
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.winograd_tiles import (
    WinogradTiles,
    filterings_of,
    weight_transforms,
)
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.winograd import TrimmedNest
from tilestep.schedules.elements import Array


def transform_weights(worker: Ix, workers: Ix, plan: Plan, packed: View, result: View) -> None:
    """In the call, for weights that are arguments."""
    cover, channels, width = plan.covers["k"], plan.problem.channels, weight_blocks(plan)[0]["k"]
    block = result.laid_out({"p": channels * width, "c": width, "k": 1})
    start, stop = (part * cover.count // workers for part in (worker, worker + 1))
    for k, size in tiles_in(plan, "k", start, stop):
        target = block + k * result.stride("K")
        transform_filters(filterings_of(plan), packed.at(K=k), channels, plan.lanes, size, target)


class BareWinogradEmitter(TransformedEmitter):
    """Without a guard, which exact sums do not need."""

    def transforms(self, buffers: Buffers) -> Transforms:
        return WinogradTiles(self.plan, buffers)

    def prepack(self, weights: Array) -> Array:
        return self.transformed_weights(weights, np.vstack(list(weight_transforms(self.plan))))


class WinogradEmitter(Guarded, BareWinogradEmitter):
    def transforms(self, buffers: Buffers) -> Transforms:
        return GuardedTiles(self.plan, buffers)

    @property
    def stages(self) -> Stages:
        nest = self.plan.nest
        if isinstance(nest, TrimmedNest) and nest.last_filterings != nest.filterings:
            return TrimmedStages(self.plan, self.transforms)
        return super().stages

    def weight_scratch(self) -> dict[str, int]:
        return {"weights": self.packed_weight_count()}

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        if weights is not None and "weights" in temporaries:
            result, workers = self._in_panels(weights), team_of(self.plan).workers
            for _ in copying(self.plan):
                in_parallel(workers, transform_weights, workers, self.plan, weights, result)
        super().multiply(image, weights, sums, epilogue, temporaries)


EMITTER = WinogradEmitter
