"""Looks through `linalg.pack` and `linalg.unpack`, and keeps their padding from being computed."""

from collections.abc import Sequence

from mlir import ir
from mlir.dialects import tensor

from tilestep.passes.mlir import generics
from tilestep.passes.mlir.forms.grouping import Grouped, Groups, regrouped, sizes_in
from tilestep.passes.mlir.generics import Indexed
from tilestep.passes.mlir.reader.access import DYNAMIC, is_structured, producer
from tilestep.passes.mlir.reader.structured import Structured

_PLAIN = [[f"arith.mul{kind}", f"arith.add{kind}", "linalg.yield"] for kind in "fi"]


def before_packing(pack: ir.Operation) -> Grouped | None:
    source, _, *padding = pack.operands
    if (groups := _groups(pack, source, pack.result)) is None:
        return None
    sizes = generics.sizes_of(pack.operands[1])
    ends = zip(source.type.shape, sizes_in(groups, sizes), strict=True)
    high = [new - old if isinstance(new, int) and old != DYNAMIC else 0 for old, new in ends]
    return Grouped(padded(source, [0] * len(high), high, *padding[:1]), groups, sizes)


def unpacked(unpack: ir.Operation, held: Grouped) -> ir.Value | None:
    """Its result, from what holds its source."""
    if (groups := _groups(unpack, unpack.result, unpack.operands[0])) is None:
        return None
    value, kind = regrouped(held, groups, generics.empty).value, unpack.result.type
    if [n == DYNAMIC for n in value.type.shape] != [n == DYNAMIC for n in kind.shape]:
        return None
    return _cut(value, kind.shape)


def without_padded_terms(product: Structured, operands: list[Indexed]) -> list[Indexed]:
    """Where both factors of a plain product end in zeros, its sums end sooner."""
    names = [op.operation.name for op in product.block.operations]
    if len(operands) != 3 or [n for n in names if not n.startswith("arith.ext")] not in _PLAIN:
        return operands
    for axis in set(product.axes) - product.axes_of(-1):
        dims = [[dim.axis for dim in each.dims] for each in operands[:2]]
        if all(axis in own for own in dims):
            factors = [(x, own.index(axis)) for x, own in zip(operands, dims, strict=False)]
            lengths = [_before_zeros(x.value, dim) for x, dim in factors]
            for position, (x, dim) in enumerate(factors if min(lengths) > 0 else ()):
                shape = [max(lengths) if i == dim else n for i, n in enumerate(x.value.type.shape)]
                operands[position] = Indexed(_cut(x.value, shape), x.dims)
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
    if [n == DYNAMIC for n in pad.operands[0].type.shape] != [
        n == DYNAMIC for n in pad.result.type.shape
    ]:
        return None
    fill = generics.replayed(block, {}, block.operations[len(block.operations) - 1].operands[0])
    return list(pad.attributes["static_low"]), list(pad.attributes["static_high"]), fill


def _groups(op: ir.Operation, plain: ir.Value, packed: ir.Value) -> Groups | None:
    """For each dimension of the plain side, those of the packed one. Tiled ones must be static."""
    rank, tiled = plain.type.rank, list(op.attributes["inner_dims_pos"])
    has_order = "outer_dims_perm" in op.attributes and len(op.attributes["outer_dims_perm"])
    outer = list(op.attributes["outer_dims_perm"] if has_order else range(rank))
    groups = [
        (outer.index(dim), *(rank + i for i, own in enumerate(tiled) if own == dim))
        for dim in range(rank)
    ]
    sizes = [packed.type.shape[i] for dim in tiled for i in groups[dim]]
    return None if DYNAMIC in sizes + [plain.type.shape[dim] for dim in tiled] else groups


def _cut(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    """Its first elements. The ops that make it are written again, for those alone."""
    old, op = value.type.shape, producer(value)
    if list(shape) == old:
        return value
    sizes = [
        own if n == DYNAMIC else n for n, own in zip(shape, generics.sizes_of(value), strict=True)
    ]
    if op is not None and op.name == "tensor.empty":
        return generics.empty(sizes, value.type.element_type)
    if op is not None and op.name == "tensor.pad" and (padding := padding_of(op)):
        low, _, fill = padding
        ends = zip(shape, low, op.operands[0].type.shape, strict=True)
        kept = [own if DYNAMIC in (n, own) else min(n - before, own) for n, before, own in ends]
        if all(n > 0 for n in kept if n != DYNAMIC):
            ends = zip(shape, low, kept, padding[1], strict=True)
            high = [after if n == DYNAMIC else n - before - own for n, before, own, after in ends]
            return padded(_cut(op.operands[0], kept), low, high, fill)
    if op is not None and is_structured(op) and (cut := _cut_op(op, shape)) is not None:
        return cut
    _, dynamic = generics.static_and_dynamic(sizes)
    kind, zeros = ir.RankedTensorType.get(shape, value.type.element_type), [0] * len(shape)
    return tensor.ExtractSliceOp(
        kind, value, [], dynamic, [], zeros, shape, [1] * len(shape)
    ).result


def _cut_op(op: ir.Operation, shape: Sequence[int]) -> ir.Value | None:
    """Not if another op needs the whole, for then it would be computed twice."""
    source = Structured(op)
    ends = zip(source.maps[-1], shape, op.result.type.shape, strict=True)
    short = {dim.axis: n for dim, n, old in ends if n != old}
    dims = (dim for each in source.maps for dim in each)
    if None in short or any(not dim.axis and short.keys() & dim.terms for dim in dims):
        return None
    operands = []
    for value, own in generics.operands_of(source):
        if own:
            value = _cut(
                value, [short.get(d.axis, n) for d, n in zip(own, value.type.shape, strict=True)]
            )
        operands.append(Indexed(value, own))
    with op.location:
        return generics.written(generics.rebuilt(source, source.axes, operands))
