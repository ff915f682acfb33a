"""One step's part of each factor, as a thread reads it: from workgroup memory, or where it lies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tilestep.passes.gpu.kernels.calls import shared_memory, unravel
from tilestep.passes.gpu.kernels.factors import Filters, Pixels
from tilestep.passes.gpu.kernels.grid import GridAxis, Seat
from tilestep.passes.gpu.kernels.tensors import load_vector, store_vector
from tilestep.passes.mlir.kernels.builder import Condition, Ix, Values, when
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.gpu.plan import GpuPlan


class Panel(ABC):
    """`rows` of `vectors` each. All threads copy it together, unless it is not staged."""

    def __init__(
        self, plan: GpuPlan, seat: Seat, operand: str, shape: tuple[int, int, int, int]
    ) -> None:
        """The shape is its rows, the vectors in each, their pitch and a vector's width."""
        self.plan, self.seat = plan, seat
        self._rows, self._vectors, self._pitch, width = shape
        self.is_staged = operand in plan.staged
        if self.is_staged:
            self._memory = shared_memory(plan.buffers * self._rows * self._pitch, width)

    @abstractmethod
    def fetch(self, step: Ix) -> list[Values]:
        """This thread's share of the copy, from the device's memory."""

    def keep(self, fetched: list[Values], buffer: Ix) -> None:
        for values, (row, vector, is_own) in zip(fetched, self.shares, strict=True):
            for _ in when(is_own):
                store_vector(self._memory, self._place(buffer, row, vector), values)

    def staged(self, buffer: Ix, row: Ix, vector: Ix) -> Values:
        return load_vector(self._memory, self._place(buffer, row, vector))

    def divide(self, *, by_rows: bool) -> None:
        """Neighbouring threads take neighbouring vectors, or else neighbouring rows."""
        order = -1 if by_rows else 1
        dealt = _dealt(self.seat.thread, self.plan.threads, *(self._vectors, self._rows)[::order])
        pairs = (((outer, inner)[::order], is_own) for inner, outer, is_own in dealt)
        self.shares = [(*pair, is_own) for pair, is_own in pairs] if self.is_staged else []

    def _place(self, buffer: Ix, row: Ix, vector: Ix) -> Ix:
        return row * self._pitch + vector + buffer * (self._rows * self._pitch)


class ImagePanel(Panel):
    def __init__(self, plan: GpuPlan, seat: Seat, pixels: Pixels) -> None:
        vectors = plan.step // plan.depth_width
        shape = plan.block_rows, vectors, plan.image_pitch, plan.depth_width
        super().__init__(plan, seat, "image", shape)
        self.divide(by_rows=plan.problem.image.stride("w") == 1)
        self._pixels, first = pixels, seat.block_p * plan.block_rows
        # Rows of neighbouring threads lie side by side, and so in different banks.
        self.own_rows = [seat.thread_p + i * plan.threads_p for i in range(plan.rows)]
        followed = [row for row, _, _ in self.shares] if self.is_staged else self.own_rows
        self._followed = [pixels.row(first + row) for row in followed]

    def fetch(self, step: Ix) -> list[Values]:
        shares = zip(self._followed, self.shares, strict=False)
        return [self._pixels.load(row, step * self._vectors + at) for row, (_, at, _) in shares]

    def read(self, step: Ix, buffer: Ix, vector: Ix) -> list[Values]:
        """For each of the thread's pixels, the terms of this vector."""
        if self.is_staged:
            return [self.staged(buffer, row, vector) for row in self.own_rows]
        return [self._pixels.load(row, step * self._vectors + vector) for row in self._followed]


class FilterPanel(Panel):
    def __init__(self, plan: GpuPlan, seat: Seat, filters: Filters) -> None:
        vectors = plan.block_columns // plan.column_width
        super().__init__(plan, seat, "weights", (plan.step, vectors, vectors, plan.column_width))
        self.divide(by_rows=filters.lies_along_terms)
        self._filters, self.first = filters, seat.block_k * vectors
        count = plan.columns // plan.column_width
        self.own_vectors = [seat.thread_k + j * plan.threads_k for j in range(count)]

    def fetch(self, step: Ix) -> list[Values]:
        return [self._load(step, term, vector) for term, vector, _ in self.shares]

    def read(self, step: Ix, buffer: Ix, term: Ix) -> Values:
        """The weight of each of the thread's filters."""
        if self.is_staged:
            return [x for vector in self.own_vectors for x in self.staged(buffer, term, vector)]
        return [x for vector in self.own_vectors for x in self._load(step, term, vector)]

    def _load(self, step: Ix, term: Ix, vector: Ix) -> Values:
        return self._filters.load(step * self.plan.step + term, self.first + vector)


def _dealt(thread: Ix, threads: int, inner: int, outer: int) -> Iterator[tuple[Ix, Ix, Condition]]:
    """One thread's cells of a table, and whether each exists. Whole rounds differ by constants."""
    trips = ceil_div(inner * outer, threads)
    for trip in range(trips):
        cells = GridAxis(inner * outer, (trip + 1) * threads)
        if cells.covered <= cells.extent and threads % inner == 0:
            across, down = unravel(thread, [inner, threads // inner])
            yield across, down + trip * (threads // inner), True
        elif inner % threads == 0:
            yield thread + trip * threads % inner, trip * threads // inner, True
        else:
            across, down = unravel(cells.clamp(thread + trip * threads), [inner, outer])
            yield across, down, cells.holds(thread + trip * threads)
