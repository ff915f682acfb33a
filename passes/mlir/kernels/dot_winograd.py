"""Winograd's tiles of bytes: the float kernel's stages, in whole numbers."""

import numpy as np

from tilestep.passes.mlir.kernels.packing import in_blocks
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.winograd import BareWinogradEmitter
from tilestep.schedules.conv.dot_winograd import DotWinogradNest
from tilestep.schedules.elements import Array


class DotWinogradEmitter(BareWinogradEmitter):
    @property
    def nest(self) -> DotWinogradNest:
        assert isinstance(self.plan.nest, DotWinogradNest)
        return self.plan.nest

    def prepack(self, weights: Array) -> Array:
        down, across = (np.array(each.filter_matrix, np.float32) for each in self.nest.filterings)
        taps = np.moveaxis(weights[0, :, :, 0], 1, -1).astype(np.float32)  # exact, and fast
        points = np.kron(down, across) @ taps.reshape(len(taps), -1, taps.shape[-1])
        words = np.moveaxis(points.astype(np.int16).view(np.int32), 1, -1)
        return in_blocks(self.plan, words[None, :, :, None, None])

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        multiple = self.nest.multiple
        shift = (multiple & -multiple).bit_length() - 1
        inverse = int(np.uint32(pow(multiple >> shift, -1, 1 << 32)).view(np.int32))
        divided = epilogue.after(("arith.muli", inverse), ("arith.shrsi", shift))
        super().multiply(image, weights, sums, divided, temporaries)


EMITTER = DotWinogradEmitter
