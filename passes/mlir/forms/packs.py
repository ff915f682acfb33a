"""Looks through `linalg.pack` and `linalg.unpack`, and keeps their padding from being computed."""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import tensor

from tilestep.passes.mlir import generics
from tilestep.passes.mlir.forms.grouping import Grouped, Groups, regrouped, sizes_in
from tilestep.passes.mlir.generics import Indexed, as_static, static_and_dynamic
from tilestep.passes.mlir.kernels.builder import Index, Ix
from tilestep.passes.mlir.reader.access import DYNAMIC, producer
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.schedules.sizes import is_at_most

_PLAIN = [[f"arith.mul{kind}", f"arith.add{kind}", "linalg.yield"] for kind in "fi"]


class Padding(NamedTuple):
    low: Sequence[Ix]
    high: Sequence[Ix]
    fill: ir.Value

    @staticmethod
    def of(pad: ir.Operation | None) -> "Padding | None":
        """If it is a `tensor.pad` with one scalar, which is emitted here."""
        if pad is None or pad.name != "tensor.pad":
            return None
        block, (source, *given) = pad.regions[0].blocks[0], pad.operands
        if any(list(argument.uses) for argument in block.arguments):
            return None
        low, high = (
            [Index(given.pop(0)) if n == DYNAMIC else n for n in pad.attributes[name]]
            for name in ("static_low", "static_high")
        )
        (fill,) = block.operations[len(block.operations) - 1].operands
        padding = Padding(low, high, generics.replayed(block, {}, fill))
        return padding if padding.type_for(source) == pad.result.type else None

    def type_for(self, value: ir.Value) -> ir.Type:
        sides = zip(value.type.shape, as_static(self.low), as_static(self.high), strict=True)
        shape = [DYNAMIC if DYNAMIC in own else sum(own) for own in sides]
        return ir.RankedTensorType.get(shape, value.type.element_type)

    def around(self, value: ir.Value) -> ir.Value:
        if all(amount == 0 for amount in (*self.low, *self.high)):
            return value
        (low, lows), (high, highs) = map(static_and_dynamic, (self.low, self.high))
        pad = tensor.PadOp(self.type_for(value), value, lows, highs, low, high)
        with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * len(low))):
            tensor.YieldOp(self.fill)
        return pad.result


def before_packing(pack: ir.Operation) -> Grouped | None:
    source, packed, *fill = pack.operands
    if (groups := _groups(pack, source, packed)) is None:
        return None
    sizes = generics.sizes_of(packed)
    ends = zip(groups, sizes_in(groups, sizes), generics.sizes_of(source), strict=True)
    high = [new - old if len(group) > 1 else 0 for group, new, old in ends]
    value = Padding([0] * len(high), high, fill[0]).around(source) if fill else source
    return Grouped(value, groups, sizes)


def unpacked(
    unpack: ir.Operation, held: Grouped, remakeable: Container[ir.Value]
) -> ir.Value | None:
    """Its result, from what holds its source."""
    packed, plain, *_ = unpack.operands
    if (groups := _groups(unpack, plain, packed)) is None:
        return None
    lengths = {dim: shape_of(plain)[dim] for dim, group in enumerate(groups) if len(group) > 1}
    value = _cut(regrouped(held, groups, generics.empty).value, lengths, remakeable)
    return value if value.type == plain.type else tensor.cast(plain.type, value)


def without_padded_terms(product: Structured, operands: list[Indexed]) -> list[Indexed]:
    """Where both factors of a plain product end in zeros, its sums end sooner."""
    names = [op.operation.name for op in product.block.operations]
    if len(operands) != 3 or [n for n in names if not n.startswith("arith.ext")] not in _PLAIN:
        return operands
    for axis in sorted(set(product.axes) - product.axes_of(-1)):
        uses = [(x.value, i, d) for x in operands for i, d in enumerate(x.dims) if axis in d.terms]
        ends = {_before_zeros(value, i) if dim.axis else None for value, i, dim in uses}
        if len(uses) == 2 and len(ends) == 1 and (end := ends.pop()) is not None:
            operands = [_shortened(x, {axis: end}) for x in operands]
    return operands


def _before_zeros(value: ir.Value, dim: int) -> int:
    """The length along this dimension, without the zeros that padding has put at its end."""
    if (padding := Padding.of(producer(value))) and padding.low[dim] == 0:
        fill = producer(padding.fill)
        if fill and fill.name == "arith.constant" and fill.attributes["value"].value == 0:
            return _before_zeros(value.owner.operands[0], dim)
    length: int = shape_of(value)[dim]
    return length


def _groups(op: ir.Operation, plain: ir.Value, packed: ir.Value) -> Groups | None:
    """For each dimension of the plain side, those of the packed one. The tiles must be static."""
    rank, tiled = plain.type.rank, list(op.attributes["inner_dims_pos"])
    has_order = "outer_dims_perm" in op.attributes and len(op.attributes["outer_dims_perm"])
    outer = list(op.attributes["outer_dims_perm"] if has_order else range(rank))
    groups = [
        (outer.index(dim), *(rank + i for i, own in enumerate(tiled) if own == dim))
        for dim in range(rank)
    ]
    are_open = [packed.type.shape[group[0]] == DYNAMIC for group in groups]
    are_alike = are_open == [size == DYNAMIC for size in plain.type.shape]
    return groups if are_alike and DYNAMIC not in op.attributes["static_inner_tiles"] else None


def _cut(
    value: ir.Value, lengths: Mapping[int, int], remakeable: Container[ir.Value] = ()
) -> ir.Value:
    """Its first elements along these dimensions, by writing its op again if that costs nothing."""
    op, element = producer(value), value.type.element_type
    if not (lengths := {dim: n for dim, n in lengths.items() if n != shape_of(value)[dim]}):
        return value
    sizes = [lengths.get(dim, size) for dim, size in enumerate(generics.sizes_of(value))]
    if op is not None and op.name == "tensor.empty":
        return generics.empty(sizes, element)
    if op is not None and (padding := Padding.of(op)):
        source = op.operands[0]
        if all(
            padding.low[d] == 0 and is_at_most(n, shape_of(source)[d]) for d, n in lengths.items()
        ):
            high = [0 if dim in lengths else n for dim, n in enumerate(padding.high)]
            return padding._replace(high=high).around(_cut(source, lengths))
    if op is not None and value in remakeable:
        source = Structured(op)
        short = {source.maps[-1][dim].axis: n for dim, n in lengths.items()}
        if not any(short.keys() & d.terms for dims in source.maps for d in dims if not d.axis):
            operands = [_shortened(x, short, remakeable) for x in generics.operands_of(source)]
            with op.location:
                return generics.written(generics.rebuilt(source, source.axes, operands))
    (shape, dynamic), ones = static_and_dynamic(sizes), [1] * len(sizes)
    kind = ir.RankedTensorType.get(shape, element)
    return tensor.ExtractSliceOp(kind, value, [], dynamic, [], [0] * len(shape), shape, ones).result


def _shortened(
    operand: Indexed, lengths: Mapping[str | None, int], remakeable: Container[ir.Value] = ()
) -> Indexed:
    """Along these loops."""
    own = {i: lengths[dim.axis] for i, dim in enumerate(operand.dims) if dim.axis in lengths}
    return Indexed(_cut(operand.value, own, remakeable), operand.dims) if own else operand
