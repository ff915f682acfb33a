"""Looks through `linalg.pack` and `linalg.unpack`, and keeps their padding from being computed."""

from collections.abc import Container, Mapping, Sequence

from mlir import ir
from mlir.dialects import tensor

from tilestep.passes.mlir import generics
from tilestep.passes.mlir.forms.grouping import Grouped, Groups, regrouped, sizes_in
from tilestep.passes.mlir.generics import Indexed
from tilestep.passes.mlir.reader.access import DYNAMIC, producer
from tilestep.passes.mlir.reader.structured import Structured

_PLAIN = [[f"arith.mul{kind}", f"arith.add{kind}", "linalg.yield"] for kind in "fi"]


def before_packing(pack: ir.Operation) -> Grouped | None:
    source, _, *padding = pack.operands
    if (groups := _groups(pack, source, pack.result)) is None:
        return None
    sizes = generics.sizes_of(pack.operands[1])
    ends = zip(source.type.shape, sizes_in(groups, sizes), strict=True)
    high = [new - old if isinstance(new, int) else 0 for old, new in ends]
    return Grouped(padded(source, [0] * len(high), high, *padding[:1]), groups, sizes)


def unpacked(
    unpack: ir.Operation, held: Grouped, remakeable: Container[ir.Value]
) -> ir.Value | None:
    """Its result, from what holds its source."""
    if (groups := _groups(unpack, unpack.result, unpack.operands[0])) is None:
        return None
    value, result = regrouped(held, groups, generics.empty).value, unpack.result
    return _cut(value, result.type.shape, remakeable) if _are_open_alike(value, result) else None


def without_padded_terms(product: Structured, operands: list[Indexed]) -> list[Indexed]:
    """Where both factors of a plain product end in zeros, its sums end sooner."""
    names = [op.operation.name for op in product.block.operations]
    if len(operands) != 3 or [n for n in names if not n.startswith("arith.ext")] not in _PLAIN:
        return operands
    for axis in sorted(set(product.axes) - product.axes_of(-1)):
        ends = [
            _before_zeros(x.value, i)
            for x in operands
            for i, d in enumerate(x.dims)
            if d.axis == axis
        ]
        mentions = sum(axis in dim.terms for x in operands for dim in x.dims)
        if len(ends) == mentions == 2 and min(ends) > 0:
            operands = [_shortened(x, {axis: max(ends)}) for x in operands]
    return operands


def _before_zeros(value: ir.Value, dim: int) -> int:
    """The length along this dimension, without the zeros that padding has put at its end."""
    op = producer(value)
    if op is not None and op.name == "tensor.pad" and (padding := padding_of(op)):
        fill = producer(padding[2])
        is_zero = fill and fill.name == "arith.constant" and fill.attributes["value"].value == 0
        if is_zero and padding[0][dim] == 0:
            return _before_zeros(op.operands[0], dim)
    return int(value.type.shape[dim])


def padded(
    value: ir.Value, low: Sequence[int], high: Sequence[int], fill: ir.Value | None = None
) -> ir.Value:
    if not any([*low, *high]):
        return value
    sides = zip(value.type.shape, low, high, strict=True)
    shape = [n if n == DYNAMIC else n + before + after for n, before, after in sides]
    kind = ir.RankedTensorType.get(shape, value.type.element_type)
    pad = tensor.PadOp(kind, value, [], [], low, high)
    with ir.InsertionPoint(pad.region.blocks.append(*[ir.IndexType.get()] * len(shape))):
        tensor.YieldOp(fill)
    return pad.result


def padding_of(pad: ir.Operation) -> tuple[list[int], list[int], ir.Value] | None:
    """If its amounts are static and its value is one scalar, which is emitted here."""
    block = pad.regions[0].blocks[0]
    if len(pad.operands) > 1 or any(list(argument.uses) for argument in block.arguments):
        return None
    if not _are_open_alike(pad.operands[0], pad.result):
        return None
    fill = generics.replayed(block, {}, block.operations[len(block.operations) - 1].operands[0])
    return list(pad.attributes["static_low"]), list(pad.attributes["static_high"]), fill


def _are_open_alike(a: ir.Value, b: ir.Value) -> bool:
    return [n == DYNAMIC for n in a.type.shape] == [n == DYNAMIC for n in b.type.shape]


def _groups(op: ir.Operation, plain: ir.Value, packed: ir.Value) -> Groups | None:
    """For each dimension of the plain side, those of the packed one. Tiled ones must be static."""
    rank, tiled = plain.type.rank, list(op.attributes["inner_dims_pos"])
    has_order = "outer_dims_perm" in op.attributes and len(op.attributes["outer_dims_perm"])
    outer = list(op.attributes["outer_dims_perm"] if has_order else range(rank))
    groups = [
        (outer.index(dim), *(rank + i for i, own in enumerate(tiled) if own == dim))
        for dim in range(rank)
    ]
    shape = packed.type.shape
    sides = ([n, *(shape[i] for i in g)] for n, g in zip(plain.type.shape, groups, strict=True))
    return None if any(DYNAMIC in own and own != [DYNAMIC] * 2 for own in sides) else groups


def _cut(value: ir.Value, shape: Sequence[int], remakeable: Container[ir.Value] = ()) -> ir.Value:
    """Its first elements. A padding, or what makes a `remakeable` value, is written for those."""
    op, element = producer(value), value.type.element_type
    if list(shape) == value.type.shape:
        return value
    pairs = zip(shape, generics.sizes_of(value), strict=True)
    sizes = [own if n == DYNAMIC else n for n, own in pairs]
    if op is not None and op.name == "tensor.empty":
        return generics.empty(sizes, element)
    if op is not None and op.name == "tensor.pad" and (padding := padding_of(op)):
        low, high, fill = padding
        ends = zip(shape, low, op.operands[0].type.shape, strict=True)
        kept = [own if own == DYNAMIC else min(n - before, own) for n, before, own in ends]
        if all(n > 0 for n in kept if n != DYNAMIC):
            high = [high[i] if n == DYNAMIC else n - low[i] - kept[i] for i, n in enumerate(shape)]
            return padded(_cut(op.operands[0], kept), low, high, fill)
    if op is not None and value in remakeable:
        source = Structured(op)
        ends = zip(source.maps[-1], shape, value.type.shape, strict=True)
        short = {dim.axis: n for dim, n, old in ends if n != old}
        if not any(short.keys() & d.terms for dims in source.maps for d in dims if not d.axis):
            operands = [_shortened(x, short, remakeable) for x in generics.operands_of(source)]
            with op.location:
                return generics.written(generics.rebuilt(source, source.axes, operands))
    kind, ones = ir.RankedTensorType.get(shape, element), [1] * len(shape)
    _, dynamic = generics.static_and_dynamic(sizes)
    return tensor.ExtractSliceOp(kind, value, [], dynamic, [], [0] * len(shape), shape, ones).result


def _shortened(
    operand: Indexed, lengths: Mapping[str | None, int], remakeable: Container[ir.Value] = ()
) -> Indexed:
    """Along these loops."""
    value, dims = operand
    shape = [lengths.get(dim.axis, value.type.shape[i]) for i, dim in enumerate(dims)]
    return Indexed(_cut(value, shape, remakeable), dims) if dims else operand
