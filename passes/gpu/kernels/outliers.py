"""Winograd's guard: the energies of a tile, and the plain sums of one that is too uneven."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

from tilestep.passes.gpu.kernels.calls import unravel
from tilestep.passes.gpu.kernels.formulas import number
from tilestep.passes.gpu.kernels.operands import GpuOperands, padding_of, source_of
from tilestep.passes.gpu.kernels.tensors import GpuTensor, Position
from tilestep.passes.mlir.kernels.arithmetic import add, fma, multiply, select
from tilestep.passes.mlir.kernels.builder import Condition, Ix, Value, Values, both, choose, fold
from tilestep.passes.mlir.kernels.outliers import tile_is_even
from tilestep.schedules.conv.outliers import core_patches
from tilestep.schedules.conv.problem import dense_strides
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.gpu.winograd import GpuWinogradNest

Corner = tuple[Ix, Ix, Ix]  # a tile's sample, and its first output's row and column


class Guard:
    def __init__(self, plan: GpuPlan, operands: GpuOperands, parts: int) -> None:
        """The channels of a tile are weighed in so many parts."""
        assert isinstance(plan.nest, GpuWinogradNest)
        self._nest, self._image, self._parts = plan.nest, operands.image, parts
        self._source, self._patches = plan.nest.task.problem, core_patches(*plan.nest.filterings)
        self.count = len(self._patches) + 1
        weights, starts = operands.weights.storage, plan.nest.weight_starts(plan)
        self._weights = GpuTensor(weights, dense_strides(self._source.extents, "crsk"), starts[0])
        self._factors = GpuTensor(weights, {"c": 1}, starts[1])
        strides = {"e": 1, "part": self.count, "w": self.count * parts}
        tiles = operands.temporaries["tiles"]
        self.notes = GpuTensor(tiles.storage, strides, plan.nest.notes_start)

    def energies(self, patch: Sequence[Values], piece: Ix) -> Values:
        """Of each core and of the whole tile, in one piece of channels."""
        width = self._nest.filterings[1].points
        groups = [[i * width + j for i, j in core] for core in self._patches]
        rest = [at for at in range(len(patch)) if not any(at in group for group in groups)]
        totals = [number(0)] * self.count
        for lane, factor in enumerate(self._factors.load({"c": piece}, "c", len(patch[0]))):
            for i, group in enumerate([*groups, rest]):
                inputs = (patch[at][lane] for at in group)
                own = reduce(lambda total, x: fma(x, x, total), inputs, number(0))
                totals[i] = fma(own, multiply(factor, factor), totals[i])
        return [*totals[:-1], reduce(add, totals)]

    def mended(self, outputs: list[Values], position: Position, corner: Corner) -> list[Values]:
        """The outputs of a tile, row by row, or else its plain sums."""
        (rows, columns), count, source = self._nest.filterings, len(outputs[0]), self._source
        image, is_even = self._image.along("", 1), self._is_even(position["w"], corner)

        def add_row_of_taps(trip: Ix, sums: Values) -> Values:
            r, c = unravel(trip, [rows.window.kernel, source.channels])
            down = [source_of(rows.window, corner[1] + i + r, True) for i in range(rows.outputs)]
            across = [source_of(columns.window, corner[2] + j, True) for j in range(columns.points)]
            inputs = [
                image.load(
                    image.distance({"n": corner[0], "c": c, "h": h, "w": w}),
                    both(has_h, has_w),
                    padding_of(source),
                )[0]
                for (h, has_h), (w, has_w) in product(down, across)
            ]
            places = list(product(range(rows.outputs), range(columns.outputs)))
            for s in range(columns.window.kernel):
                tap = {"c": c, "r": r, "s": s, "k": position["k"]}
                pairs = product(
                    (inputs[i * columns.points + j + s] for i, j in places),
                    self._weights.load(tap, "k", count),
                )
                sums = [fma(*pair, total) for pair, total in zip(pairs, sums, strict=True)]
            return sums

        usual = [x for values in outputs for x in values]
        trips = choose(is_even, 0, source.channels * rows.window.kernel)
        plain = fold(0, trips, 1, [number(0)] * len(usual), add_row_of_taps)
        # Upstream's SPIR-V leaves the results of a loop without trips undefined.
        sums = [select(is_even, *pair) for pair in zip(usual, plain, strict=True)]
        return [sums[first : first + count] for first in range(0, len(sums), count)]

    def _is_even(self, tile: Ix, corner: Corner) -> Condition:
        def total(e: int) -> Value:
            places = ({"w": tile, "part": part, "e": e} for part in range(self._parts))
            return reduce(add, (self.notes.load(at)[0] for at in places))

        *of_cores, of_tile = map(total, range(self.count))
        filterings = self._nest.filterings
        first = [at - f.window.pad for f, at in zip(filterings, corner[1:], strict=True)]
        return tile_is_even(filterings, first, of_cores, of_tile)
