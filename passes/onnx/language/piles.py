"""Collects one row in each trip of a loop, without knowing how many there will be."""

from tilestep.passes.onnx.language.elements import I64, stored_type
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    equal,
    flat_position,
    lift,
    minimum,
)
from tilestep.passes.onnx.language.statements import (
    Buffer,
    Variable,
    binary_digits,
    each,
    each_position,
    when,
)
from tilestep.passes.onnx.language.tensors import Tensor, bounded, require
from tilestep.passes.onnx.language.writer import current_writer

_MANUAL = "bufferization.manual_deallocation"


class Pile:
    """Chunk i holds 2**i rows, so that growing moves none. It is made just before its loop."""

    def __init__(self, row: Tensor, first_inside: int) -> None:
        """Tensors from the number `first_inside` on belong to a trip."""
        self._row = row
        # Sizes that only a trip can work out are noted there, and are 0 if none runs.
        self._noted = [a for a, size in enumerate(row.shape) if _is_own(size, first_inside)]
        self._sizes = Buffer([len(self._noted)], I64)
        for place in range(len(self._noted)):
            self._sizes[place] = 0
        self._kind = f"memref<?x{stored_type(row.dtype)}>"
        self._table_kind = f"memref<64x{self._kind}>"
        self._table = current_writer().emit(f"memref.alloc() {{{_MANUAL}}} : {self._table_kind}")

    def add(self, trip: Scalar) -> None:
        """In the loop's body, once the row is computed."""
        writer, row = current_writer(), self._row
        for place, axis in enumerate(self._noted):
            fits = equal(trip, 0) | equal(self._sizes[place], row.shape[axis])
            require(fits, "a scan output changes its shape from one trip to the next")
            self._sizes[place] = row.shape[axis]
        number = binary_digits(trip + 1) - 1
        rows = apply("shift_left", 1, number)
        with when(equal(trip + 1, rows)):
            # Through memory, since upstream drops the mark of an allocation whose size it folds.
            count = writer.index(Variable(rows * row.size).finished())
            chunk = writer.emit(f"memref.alloc({count}) {{{_MANUAL}}} : {self._kind}")
            writer.emit_many(f"memref.store {chunk}, {self._entry(number)}", 0)
        target = self._loaded(number)
        with each_position(row.shape) as at:
            target[flat_position(at, row.shape, trip + 1 - rows)] = row[at]

    def stacked(self, trips: Size) -> Tensor:
        """After the loop."""
        writer, shape = current_writer(), list(self._row.shape)
        sizes = self._sizes.finished()
        for place, axis in enumerate(self._noted):
            shape[axis] = bounded(sizes[place])
        result = Buffer([trips, *shape], self._row.dtype)
        with each(binary_digits(trips)) as number:
            chunk, rows = self._loaded(number), apply("shift_left", 1, number)
            with each(minimum(rows, trips + 1 - rows)) as i, each_position(shape) as at:
                result[[rows - 1 + i, *at]] = chunk[flat_position(at, shape, i)]
            writer.emit_many(f"memref.dealloc {chunk.name} {{{_MANUAL}}} : {self._kind}", 0)
        writer.emit_many(f"memref.dealloc {self._table} {{{_MANUAL}}} : {self._table_kind}", 0)
        return result.finished()

    def _entry(self, number: Scalar) -> str:
        return f"{self._table}[{current_writer().index(number)}] : {self._table_kind}"

    def _loaded(self, number: Scalar) -> Buffer:
        name = current_writer().emit(f"memref.load {self._entry(number)}")
        return Buffer([apply("shift_left", self._row.size, number)], self._row.dtype, name)


def _is_own(size: Size, first_inside: int) -> bool:
    parts = lift(size).walk()
    return any(p.op == "axis" or (p.tensor and p.tensor.number > first_inside) for p in parts)
