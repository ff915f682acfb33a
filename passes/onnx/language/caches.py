"""Appends to a cache of keys or values, in an op that a CPU's reader knows by its mark."""

from tilestep.passes.mlir.reader.placeholders import APPEND
from tilestep.passes.onnx.language.elements import I64, stored_type
from tilestep.passes.onnx.language.scalars import Scalar, Size, lift
from tilestep.passes.onnx.language.statements import Variable, snapshot, when
from tilestep.passes.onnx.language.tensors import Tensor, empty
from tilestep.passes.onnx.language.writer import current_writer


def appended(past: Tensor, new: Tensor, starts: Tensor, room: Size | None) -> Tensor:
    """By sample, head, position and channel: `past` up to each sample's start, `new`, and zeros.

    Without `room`, the rest of `past` takes the place of the zeros.
    """
    writer, (batch, heads, count, width) = current_writer(), new.shape
    keeps_rest, room = room is None, past.shape[2] if room is None else room
    blank, kind = empty([batch, heads, room, width], past.dtype), stored_type(past.dtype)
    for x in (starts, past, new):
        writer.remember(x, x.value)

    def stored(x: Tensor, *at: Scalar) -> Scalar:
        return Scalar("load", x.dtype, at, tensor=x)

    with writer.block() as body:
        indices = [writer.emit(f"linalg.index {axis} : index") for axis in range(4)]
        casts = (writer.emit(f"arith.index_cast {index} : index to i64") for index in indices)
        n, h, row, c = (snapshot(name, I64) for name in casts)
        start, element = stored(starts, n), Variable(lift(0, past.dtype))
        with when((row < start) | ((row >= start + count) & keeps_rest)):
            element.set(stored(past, n, h, row, c))
        with when((row >= start) & (row < start + count)):
            element.set(stored(new, n, h, row - start, c))
        writer.emit_many(f"linalg.yield {element.name} : {kind}", 0)
    loops, mark = ", ".join(['"parallel"'] * 4), APPEND + ' = "over"' * keeps_rest
    text = (
        "linalg.generic {indexing_maps = [affine_map<(n, h, i, c) -> (n, h, i, c)>], "
        f"iterator_types = [{loops}]}} outs({blank.value} : {blank.type}) attrs = {{{mark}}} {{\n"
        f"^bb0({writer.new_name()}: {kind}):\n{body.text()}\n}} -> {blank.type}"
    )
    return Tensor(blank.shape, past.dtype, writer.emit(text))
