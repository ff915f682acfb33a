"""A tiled matrix product. It serves implicit GEMM, 1×1 layers and the products of Winograd."""

from functools import partial
from math import gcd

from tilestep.passes.gpu.kernels.calls import KernelCalls, barrier
from tilestep.passes.gpu.kernels.factors import Filters, Pixels, pixel_position
from tilestep.passes.gpu.kernels.formulas import number, reduction
from tilestep.passes.gpu.kernels.grid import GridAxis, Seat, seated
from tilestep.passes.gpu.kernels.operands import SHARE, GpuOperands, Sink
from tilestep.passes.gpu.kernels.staging import FilterPanel, ImagePanel
from tilestep.passes.mlir.kernels.arithmetic import fma
from tilestep.passes.mlir.kernels.builder import Ix, Values, both, fold, least, when
from tilestep.schedules.gpu.plan import GpuPlan


def product(calls: KernelCalls, plan: GpuPlan, operands: GpuOperands, sink: Sink) -> None:
    with seated(calls, plan) as seat:
        pixels = Pixels(plan, operands.image, seat.batch)
        image = ImagePanel(plan, seat, pixels)
        filters = FilterPanel(plan, seat, Filters(plan, operands.weights, seat.batch))
        sums = _reduce(plan, seat, image, filters)

        count = gcd(plan.column_width, plan.problem.filters)
        parts, covered = plan.column_width // count, plan.grid[0] * plan.block_columns
        along_k = GridAxis(plan.problem.filters // count, covered // count)
        pieces = [
            (filters.first + v) * parts + i for v in filters.own_vectors for i in range(parts)
        ]
        for i, row in enumerate(image.own_rows):
            pixel = seat.block_p * plan.block_rows + row
            position = pixel_position(plan.problem, pixel) | {"g": seat.batch, SHARE: seat.share}
            for j, piece in enumerate(pieces):
                first = i * plan.columns + j * count
                for _ in when(both(pixels.cover.holds(pixel), along_k.holds(piece))):
                    sink(position | {"k": piece}, "k", sums[first : first + count])


def _reduce(plan: GpuPlan, seat: Seat, image: ImagePanel, filters: FilterPanel) -> Values:
    panels, first = (image, filters), seat.share * plan.steps

    def stage(step: Ix) -> None:
        for panel, fetched in [(panel, panel.fetch(step)) for panel in panels]:
            panel.keep(fetched, 0)
        barrier()

    def multiply(step: Ix, buffer: Ix, sums: Values) -> Values:
        width = plan.depth_width

        def unrolled(start: Ix, sums: Values) -> Values:
            for vector in (start + i for i in range(plan.unroll // width)):
                rows = image.read(step, buffer, vector)
                for lane in range(width):
                    weights = filters.read(step, buffer, vector * width + lane)
                    factors = ((row[lane], weight) for row in rows for weight in weights)
                    sums = [fma(*pair, total) for pair, total in zip(factors, sums, strict=True)]
            return sums

        return fold(0, plan.step // width, plan.unroll // width, sums, unrolled)

    def single(step: Ix, sums: Values) -> Values:
        stage(first + step)
        sums = multiply(first + step, 0, sums)
        barrier()
        return sums

    def double(step: Ix, sums: Values) -> Values:
        """The loads are in flight during the products. One barrier then guards both buffers."""
        fetched = [panel.fetch(first + least(step + 1, plan.steps - 1)) for panel in panels]
        sums = multiply(first + step, step % 2, sums)
        for panel, values in zip(panels, fetched, strict=True):
            panel.keep(values, (step + 1) % 2)
        barrier()
        return sums

    zeros = [number(0)] * (plan.rows * plan.columns)
    over_steps = partial(reduction, "sum", plan.steps, plan.step, zeros)
    if not plan.staged:
        return over_steps(lambda step, sums: multiply(first + step, 0, sums))
    if plan.buffers == 1 or plan.steps == 1:
        return over_steps(single)
    stage(first)
    return over_steps(double)
