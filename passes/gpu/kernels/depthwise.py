"""Each thread slides a window over a few neighbouring outputs, with nothing shared."""

from functools import cache

from tilestep.passes.gpu.kernels.calls import KernelCalls, unravel
from tilestep.passes.gpu.kernels.formulas import COMBINE, emit_formula, number, reduction
from tilestep.passes.gpu.kernels.grid import GridAxis, Seat, seated
from tilestep.passes.gpu.kernels.operands import SHARE, GpuOperands, Sink, padding_of, source_of
from tilestep.passes.mlir.kernels.arithmetic import fma, select
from tilestep.passes.mlir.kernels.builder import Condition, Ix, Values, both, when
from tilestep.schedules.conv.problem import NEUTRAL, TAP_OF, ceil_div, dense_strides
from tilestep.schedules.gpu.depthwise import DepthwiseNest
from tilestep.schedules.gpu.plan import GpuPlan


def depthwise(calls: KernelCalls, plan: GpuPlan, operands: GpuOperands, sink: Sink) -> None:
    with seated(calls, plan) as seat:
        tile, terms = _Tile(plan, seat, operands), GridAxis(plan.nest.depth, plan.padded_depth)

        def step(trip: Ix, sums: Values) -> Values:
            for i in range(plan.step):
                term = (seat.share * plan.steps + trip) * plan.step + i
                pairs = zip(tile.add_term(terms.clamp(term), sums), sums, strict=True)
                sums = [select(terms.holds(term), new, old) for new, old in pairs]
            return sums

        kind, taps = plan.problem.combine, plan.problem.taps * plan.problem.channels
        start = [number(float(NEUTRAL[kind]))] * (plan.rows * plan.columns)
        each = plan.step * taps // plan.nest.depth
        tile.store(reduction(kind, plan.steps, each, start, step), sink)


class _Tile:
    """Its sums are in the order of its pixels, their pieces, and the lanes of those."""

    def __init__(self, plan: GpuPlan, seat: Seat, operands: GpuOperands) -> None:
        nest = plan.nest
        assert isinstance(nest, DepthwiseNest)
        self._plan, self._nest, self._share, problem = plan, nest, seat.share, plan.problem
        axis, width, extents = nest.column_axis, nest.width(plan), problem.extents
        self._image, weights = operands.image.along(axis, width), operands.weights
        if problem.constant_weights:
            strides = dense_strides(problem.weight_extents, "cqrsgk")
            weights = weights.laid_out({a: n for a, n in strides.items() if extents[a] > 1})
        self._weights = weights.along(axis, width)

        tiles = GridAxis(nest.pixel_tiles(plan.rows), plan.grid[1] * plan.threads_p)
        tile = seat.block_p * plan.threads_p + seat.thread_p
        in_row = ceil_div(extents["w"], plan.rows)
        place = unravel(tiles.clamp(tile), [in_row, *(extents[a] for a in "hdn")])
        self._first = dict(zip("whdn", [place[0] * plan.rows, *place[1:]], strict=True))
        self._row = GridAxis(extents["w"], in_row * plan.rows)

        pieces = GridAxis(nest.extents["k"] // width, plan.grid[0] * plan.block_columns // width)
        sizes = [extents[a] // (width if a == axis else 1) for a in "kg"]
        self._columns: list[tuple[dict[str, Ix], Condition]] = []
        first = seat.block_k * (plan.block_columns // width) + seat.thread_k
        for piece in (first + j * plan.threads_k for j in range(plan.columns // width)):
            position = dict(zip("kg", unravel(pieces.clamp(piece), sizes), strict=True))
            self._columns.append((position, both(tiles.holds(tile), pieces.holds(piece))))

    def add_term(self, term: Ix, sums: Values) -> Values:
        problem, taps, image = self._plan.problem, self._nest.row_taps, self._image
        across, rows = problem.window("w"), self._plan.rows
        sizes = [problem.extents["s"] // taps, *(problem.extents[a] for a in "rqc")]
        at = dict(zip("srqc", unravel(term, sizes), strict=True))
        line: dict[str, Ix] = {"n": self._first["n"], "c": at["c"]}
        is_line: Condition = True
        for axis in "dh":
            window = problem.window(axis)
            place = self._first[axis] * window.stride + at[TAP_OF[axis]] * window.dilation
            line[axis], is_there = source_of(window, place)
            is_line = both(is_line, is_there)
        start = self._first["w"] * across.stride + at["s"] * across.dilation

        @cache
        def inputs(offset: int) -> Values:
            source, is_there = source_of(across, start + offset, self._row.covered > across.out)
            places = ({**line, "g": column["g"], "w": source} for column, _ in self._columns)
            rest = both(is_line, is_there), padding_of(problem)
            return [x for each in places for x in image.load(image.distance(each), *rest)]

        for tap in range(taps):
            offsets = (row * across.stride + tap * across.dilation for row in range(rows))
            pixels = [x for offset in offsets for x in inputs(offset)]
            if problem.weights is None:
                terms = (emit_formula(problem.widen_image, {0: x}.__getitem__) for x in pixels)
                sums = list(map(COMBINE[problem.combine], sums, terms))
            else:
                places = ({**at, **column, "s": at["s"] + tap} for column, _ in self._columns)
                weights = [x for p in places for x in self._weights.load(self._weights.distance(p))]
                sums = list(map(fma, pixels, weights * rows, sums))
        return sums

    def store(self, sums: Values, sink: Sink) -> None:
        width = self._image.count
        for i in range(self._plan.rows):
            pixel = {**self._first, "w": self._first["w"] + i, SHARE: self._share}
            for j, (column, is_there) in enumerate(self._columns):
                first = i * self._plan.columns + j * width
                for _ in when(both(is_there, self._row.holds(pixel["w"]))):
                    sink(pixel | column, self._image.axis, sums[first : first + width])
