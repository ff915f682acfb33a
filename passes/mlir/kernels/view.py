"""A position in a flat buffer with named axes, and vector access along one of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from mlir import ir

from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    branch_of,
    constant,
    current_frame,
    integer,
    is_equal,
    is_less,
    op,
    type_of,
    value_of,
    when,
)
from tilestep.passes.mlir.kernels.pipelines import Pipeline
from tilestep.schedules.conv.blocks import block_of
from tilestep.schedules.conv.plan import MAX_SHUFFLED_STRIDE
from tilestep.schedules.elements import size_of
from tilestep.schedules.sizes import is_open, typical

# LLVM gets a bare pointer only for a memref of static size.
_UNBOUNDED = 1 << 40


def buffer_type(element: str, pipeline: Pipeline) -> ir.Type:
    size = _UNBOUNDED if pipeline.links_apart else ir.ShapedType.get_dynamic_size()
    return ir.MemRefType.get([size], type_of(element))


def shuffle(a: Value, b: Value, picks: list[int]) -> Value:
    result = ir.VectorType.get([len(picks)], a.type.element_type)
    return op("vector.shuffle", result, a, b, mask=ir.DenseI64ArrayAttr.get(picks))


def pick(vectors: list[Value], places: list[tuple[int, int]]) -> Value:
    """A vector whose lanes are the given (vector, lane) places."""
    lanes = len(places)
    first, *others = dict.fromkeys(source for source, _ in places)
    result, held = vectors[first], [lane for _, lane in places]
    for source in others:
        picks = [lanes + lane if s == source else held[i] for i, (s, lane) in enumerate(places)]
        result, held = shuffle(result, vectors[source], picks), list(range(lanes))
    return result if others else shuffle(result, result, held)


@dataclass(frozen=True, eq=False)
class View:
    buffer: Value
    type: str
    offset: Ix = 0
    strides: Mapping[str, int] = field(default_factory=dict)

    def stride(self, axis: str) -> int:
        return self.strides.get(axis, 0)

    def at(self, position: Mapping[str, Ix] | None = None, **more: Ix) -> "View":
        """Along an axis that lies in blocks, a move must begin at the start of one."""
        offset, block = self.offset, block_of(self.strides)
        for axis, index in {**(position or {}), **more}.items():
            if block and axis == block.axis:
                offset, index = offset + index // block.size * block.stride, index % block.size
            offset = offset + index * self.stride(axis)
        return self._from(offset)

    def __add__(self, elements: Ix) -> "View":
        return self._from(self.offset + elements)

    def _from(self, offset: Ix) -> "View":
        """A subclass keeps its further fields, also on the way into a routine."""
        if type(self) is View:
            return View(self.buffer, self.type, offset, self.strides)
        return replace(self, offset=offset)

    @property
    def parts(self) -> tuple[Value, str, Ix, Mapping[str, int]]:
        return self.buffer, self.type, self.offset, self.strides

    def laid_out(self, strides: Mapping[str, int]) -> "View":
        return replace(self, strides=strides)

    def scalar(self) -> Value:
        return op("memref.load", type_of(self.type), self.buffer, value_of(self.offset))

    def load(self, axis: str, lanes: int, valid: Ix) -> Value:
        """A vector along `axis`. No memory past its `valid` first lanes is touched."""
        stride = self.stride(axis)
        if stride == 0:
            return op("vector.broadcast", type_of(self.type, lanes), self.scalar())
        if stride == 1:
            return self._contiguous(lanes, valid)
        if is_open(stride) or stride > MAX_SHUFFLED_STRIDE:
            # A stride is 1 or 0 where it is not known until run time whether an axis is broadcast.
            is_dense = typical(stride) == 1 and is_equal(stride, 1)
            return branch_of(
                is_dense,
                [type_of(self.type, lanes)],
                lambda: [self._contiguous(lanes, valid)],
                lambda: [self.gather(_lane_offsets(lanes, stride), valid)],
            )[0]
        if not isinstance(valid, int):
            ends = ((valid - 1) * stride + 1 - i * lanes for i in range(stride))
            parts = [(self + i * lanes)._contiguous(lanes, end) for i, end in enumerate(ends)]
            return pick(parts, [divmod(lane * stride, lanes) for lane in range(lanes)])
        span = (valid - 1) * stride + 1
        starts = [max(0, min(start, span - lanes)) for start in range(0, span, lanes)]
        pieces = [(self + start)._contiguous(lanes, min(lanes, span)) for start in starts]
        wanted = [min(lane, valid - 1) * stride for lane in range(lanes)]
        return pick(pieces, [(at // lanes, at - starts[at // lanes]) for at in wanted])

    def broadcast_word(self, element: str, lanes: int) -> Value:
        """The bits that lie here, as one wider element in every lane."""
        count = size_of(element) // size_of(self.type)
        word = op("vector.bitcast", type_of(element, 1), self._contiguous(count, count))
        return op("vector.broadcast", type_of(element, lanes), _lane(word, 0))

    def gather(self, offsets: Value, valid: Ix) -> Value:
        lanes = offsets.type.shape[0]
        operands = self._address, offsets, _mask(lanes, valid), constant(0, self.type, lanes)
        return op("vector.gather", type_of(self.type, lanes), self.buffer, *operands)

    def store(self, vector: Value, axis: str, valid: Ix) -> None:
        lanes, stride = vector.type.shape[0], self.stride(axis)
        if stride not in (0, 1):
            for lane in range(lanes):
                for _ in when(is_less(lane, valid)):
                    place = (self + lane * stride)._address
                    op("memref.store", None, _lane(vector, lane), self.buffer, place)
        elif not isinstance(valid, int) or _is_masked(lanes, valid):
            op("vector.maskedstore", None, self.buffer, self._address, _mask(lanes, valid), vector)
        else:
            kept = vector if valid == lanes else shuffle(vector, vector, list(range(valid)))
            op("vector.store", None, kept, self.buffer, self._address)

    def prefetch(self, level: int = 2) -> None:
        """Ask for this line in the given cache level. See `streams.py` for which are cheap."""
        flags = {"isWrite": ir.BoolAttr.get(False), "isDataCache": ir.BoolAttr.get(True)}
        locality = integer(4 - level, "i32")
        op("memref.prefetch", None, self.buffer, self._address, localityHint=locality, **flags)

    @property
    def _address(self) -> Value:
        return value_of(self.offset)

    def _contiguous(self, lanes: int, valid: Ix) -> Value:
        if not isinstance(valid, int) or _is_masked(lanes, valid):
            operands = self._address, _mask(lanes, valid), constant(0, self.type, lanes)
            return op("vector.maskedload", type_of(self.type, lanes), self.buffer, *operands)
        loaded = op("vector.load", type_of(self.type, valid), self.buffer, self._address)
        if valid == lanes:
            return loaded
        return shuffle(loaded, constant(0, self.type, valid), [min(i, valid) for i in range(lanes)])


def _lane(vector: Value, lane: int) -> Value:
    position = ir.DenseI64ArrayAttr.get([lane])
    return op("vector.extract", vector.type.element_type, vector, static_position=position)


def _is_masked(lanes: int, valid: int) -> bool:
    """Without mask registers, a short vector is moved in power-of-two pieces instead."""
    return valid < lanes and valid & (valid - 1) != 0 and current_frame().isa.has_masks


def _mask(lanes: int, valid: Ix) -> Value:
    if not isinstance(valid, int):
        return op("vector.create_mask", type_of("i1", lanes), value_of(valid))
    sizes = ir.DenseI64ArrayAttr.get([valid])
    return op("vector.constant_mask", type_of("i1", lanes), mask_dim_sizes=sizes)


def scaled(offsets: Value, factor: int) -> Value:
    """A vector of integers times a size, in 64 bits."""
    if factor == 1:
        return offsets
    wide = type_of("i64", offsets.type.shape[0])
    offsets = offsets if offsets.type == wide else op("arith.extsi", wide, offsets)
    factors = op("vector.broadcast", wide, op("arith.index_cast", type_of("i64"), value_of(factor)))
    return op("arith.muli", wide, offsets, factors)


def _lane_offsets(lanes: int, stride: int) -> Value:
    if is_open(stride):
        return scaled(_lane_offsets(lanes, 1), stride)
    element = "i32" if lanes * stride < 1 << 31 else "i64"
    offsets = (np.arange(lanes) * stride).astype(f"int{element[1:]}")
    attribute = ir.DenseElementsAttr.get(offsets, type=type_of(element, lanes))
    return op("arith.constant", attribute.type, value=attribute)
