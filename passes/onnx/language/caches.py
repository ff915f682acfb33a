"""A cache of keys or values, which grows in place if its result is given its own memory."""

from collections.abc import Sequence

from tilestep.passes.onnx.language.elements import I64
from tilestep.passes.onnx.language.scalars import Scalar, Size, cast, equal
from tilestep.passes.onnx.language.statements import Buffer, each_position, snapshot, when
from tilestep.passes.onnx.language.tensors import Tensor, require
from tilestep.passes.onnx.language.writer import current_writer, tensor_type


def appended(past: Tensor, new: Tensor, starts: Tensor, room: Size) -> Tensor:
    """By sample, head, position and channel: `past` up to each sample's start, and then `new`.

    Zeros follow, unless the result lies where `past` does. Then only `new` is written.
    """
    batch, heads, count, width = new.shape
    present = Buffer([batch, heads, room, width], past.dtype)
    old, fresh = _read_only(past), _read_only(new)
    is_shared = equal(_address(present), _address(old)) & (past.size > 0)
    fits = equal(room, past.shape[2])
    require(~is_shared | fits, "a cache that is updated in place has no room for the new tokens")
    with each_position([batch, heads]) as head:
        start = cast(starts[head[0]], I64)
        with when(~is_shared):
            _copy(old, present, head, 0, start)
            with each_position([room - start - count, width]) as (row, channel):
                present[(*head, start + count + row, channel)] = 0
        _copy(fresh, present, head, start, count)
    return present.finished()


def _read_only(x: Tensor) -> Buffer:
    kind = x.type.replace("tensor", "memref")
    text = f"bufferization.to_buffer {x.value} read_only : {x.type} to {kind}"
    return Buffer(x.shape, x.dtype, current_writer().emit(text))


def _address(buffer: Buffer) -> Scalar:
    writer = current_writer()
    text = f"memref.extract_aligned_pointer_as_index {buffer.name} : {buffer.type} -> index"
    return snapshot(writer.emit(f"arith.index_cast {writer.emit(text)} : index to i64"), I64)


def _copy(source: Buffer, target: Buffer, head: Sequence[Scalar], start: Size, count: Size) -> None:
    """A head's first rows, as one run of memory, so that LLVM moves whole vectors."""
    writer, width = current_writer(), source.shape[3]
    plain = tensor_type([0], source.dtype).replace("tensor<0", "memref<?")
    kind = f"{plain[:-1]}, strided<[1], offset: ?>>"

    def run(buffer: Buffer, row: Size) -> str:
        first = ((head[0] * buffer.shape[1] + head[1]) * buffer.shape[2] + row) * width
        place = f"offset: [{writer.index(first)}], sizes: [{writer.index(count * width)}]"
        text = f"memref.reinterpret_cast {buffer.name} to {place}, strides: [1]"
        return writer.emit(f"{text} : {buffer.type} to {kind}")

    writer.emit_many(f"memref.copy {run(source, 0)}, {run(target, start)} : {kind} to {kind}", 0)
