"""Asserts that a source's accesses lie within their arrays, which MLIR takes for granted."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from math import prod
from typing import TypeAlias

from mlir import ir
from mlir.dialects import affine, arith, cf, linalg, memref, scf, tensor, vector

from tilestep.passes.mlir.reader.access import (
    DYNAMIC,
    has_plain_layout,
    is_inside,
    is_structured,
    producer,
)

# For each: the place of the array among its operands. The indices follow it.
_ACCESSES = {
    **dict.fromkeys(("tensor.extract", "memref.load", "memref.generic_atomic_rmw"), 0),
    **dict.fromkeys(("tensor.insert", "memref.store", "memref.atomic_rmw"), 1),
    **dict.fromkeys(("affine.load", "affine.vector_load", "vector.load"), 0),
    **dict.fromkeys(("affine.store", "affine.vector_store", "vector.store"), 1),
}
_SLICES = {
    **dict.fromkeys(("tensor.extract_slice", "memref.subview"), 0),
    **dict.fromkeys(("tensor.insert_slice", "tensor.parallel_insert_slice"), 1),
}
# The lanes that a mask allows lie at given offsets, side by side, or each in its own place.
_SCATTERED = "vector.gather", "vector.scatter"
_PACKED = "vector.expandload", "vector.compressstore"
_MASKED = "vector.maskedload", "vector.maskedstore"
_REPEATABLE = "arith.", "math.", "affine.apply", "tensor.extract", "tensor.dim", "linalg.index"
_Index: TypeAlias = ir.Value | int
_Predicate = arith.CmpIPredicate


def every_op(parent: ir.Operation) -> list[ir.Operation]:
    """Also those in the bodies of linalg ops."""
    found: list[ir.Operation] = []

    def note(op: ir.Operation) -> ir.WalkResult:
        found.append(op.operation)
        return ir.WalkResult.ADVANCE

    parent.walk(note)
    return found


def constant_of(value: ir.Value) -> int | None:
    op = producer(value)
    return int(op.attributes["value"].value) if op and op.name == "arith.constant" else None


def check_accesses(module: ir.Operation) -> None:
    """LLVM drops the checks that it can prove, and the graph's reader those that it can compute."""
    for function in [op for op in every_op(module) if op.name == "func.func"]:
        if not function.attributes["sym_name"].value.startswith("tilestep_"):  # our kernel
            for op in every_op(function):
                with op.location:
                    if op.name in _SLICES:
                        _check_slice(op)
                    elif op.name in _ACCESSES:
                        _check_access(op)
                    elif op.name in ("vector.transfer_read", "vector.transfer_write"):
                        _check_transfer(op.opview)
                    elif op.name in (*_SCATTERED, *_PACKED, *_MASKED):
                        _check_lanes(op.opview)


def _value(index: _Index) -> ir.Value:
    return arith.constant(ir.IndexType.get(), index) if isinstance(index, int) else index


def _extent(array: ir.Value, dim: int) -> _Index:
    if (size := array.type.shape[dim]) != DYNAMIC:
        return int(size)
    dialect = memref if isinstance(array.type, ir.MemRefType) else tensor
    return dialect.DimOp(array, _value(dim)).result


def _is_below(index: _Index, limit: _Index) -> ir.Value:
    """A negative index counts as a huge one."""
    return arith.cmpi(_Predicate.ult, _value(index), _value(limit))


def _check_index(name: str, index: ir.Value, array: ir.Value, dim: int, width: int = 1) -> None:
    """Of `width` elements from the index on."""
    known, size = constant_of(index), array.type.shape[dim]
    if known is None or not 0 <= known <= size - width:
        extent = _extent(array, dim)
        holds = _is_below(index, extent)
        if width > 1:
            holds = arith.andi(holds, _is_below(arith.addi(index, _value(width - 1)), extent))
        cf.AssertOp(holds, f"an index of {name} is out of range")


def _check_access(op: ir.Operation) -> None:
    array, *indices = list(op.operands)[_ACCESSES[op.name] :]
    element = op.operands[0] if "store" in op.name else op.results[0]
    is_wide = "vector" in op.name and element.type != array.type.element_type
    widths = [*[1] * array.type.rank, *(element.type.shape if is_wide else ())]
    with ir.InsertionPoint(op):
        if op.name.startswith("affine."):
            indices = _applied(op.attributes["map"].value, indices)
        for dim, index in enumerate(indices):
            if not _check_ahead(op, index, dim):
                _check_index(op.name, index, array, dim, widths[dim - len(indices)])


def _before(op: ir.Operation) -> ir.InsertionPoint:
    """The region of a `vector.mask` or of a parallel terminator takes no other ops."""
    is_enclosed = op.parent.name in ("vector.mask", "scf.forall.in_parallel")
    return ir.InsertionPoint(op.parent if is_enclosed else op)


def _check_transfer(op: ir.OpView) -> None:
    """A vector may pass the end, unless the op denies that and has no mask to keep it inside."""
    kind = (op.result if "read" in op.OPERATION_NAME else op.valueToStore).type
    is_masked = op.mask is not None or op.operation.parent.name == "vector.mask"
    axes = zip(op.permutation_map.value.results, kind.shape, op.in_bounds, strict=False)
    spans = {str(dim): width * (bool(inside) and not is_masked) for dim, width, inside in axes}
    with _before(op.operation):
        for dim, index in enumerate(op.indices):
            if width := spans.get(f"d{dim}", 1):
                _check_index(op.OPERATION_NAME, index, op.base, dim, width)
            else:
                holds = arith.cmpi(_Predicate.sge, index, _value(0))
                cf.AssertOp(holds, f"an index of {op.OPERATION_NAME} is out of range")


def _check_lanes(op: ir.OpView) -> None:
    """They may run on from one row to the next, if the array has no gaps."""
    name, array, count = op.OPERATION_NAME, op.base, prod(op.mask.type.shape)
    indices = list(op.offsets if name in _SCATTERED else op.indices)
    places, flags = (
        ir.VectorType.get([count], t) for t in (ir.IndexType.get(), op.mask.type.element_type)
    )
    with _before(op.operation):
        mask, lanes = vector.shape_cast(flags, op.mask), vector.step(places)
        if name in _SCATTERED:
            lanes = vector.shape_cast(
                ir.VectorType.get([count], op.indices.type.element_type), op.indices
            )
            lanes = lanes if lanes.type == places else arith.index_cast(places, lanes)
        elif name in _PACKED:
            taken = vector.reduction(places.element_type, "add", arith.index_castui(places, mask))
            mask = vector.create_mask(flags, [taken])
        start, total = _value(0), _value(1)
        is_whole = isinstance(array.type, ir.RankedTensorType) or has_plain_layout(array.type)
        for dim, index in enumerate(indices):
            if is_whole or dim == len(indices) - 1:
                extent = _value(_extent(array, dim))
                start = arith.addi(arith.muli(start, extent), index)
                total = arith.muli(total, extent)
            else:
                _check_index(name, index, array, dim)
        lanes = arith.addi(lanes, vector.broadcast(places, start))
        is_inside = _is_below(lanes, vector.broadcast(places, total))
        is_fine = arith.cmpi(_Predicate.ule, mask, is_inside)
        holds = vector.reduction(flags.element_type, "and", is_fine)
        cf.AssertOp(holds, f"an index of {name} is out of range")


def _applied(indexing: ir.AffineMap, operands: Sequence[ir.Value]) -> list[ir.Value]:
    maps = (ir.AffineMap.get(indexing.n_dims, indexing.n_symbols, [e]) for e in indexing.results)
    return [affine.AffineApplyOp(each, operands).result for each in maps]


def _check_ahead(op: ir.Operation, index: ir.Value, dim: int) -> bool:
    """Checks an index of a linalg op's body in loops of its own, if those can compute it.

    The op can then still become a kernel, whose threads cannot fail. A lookup of rows is checked
    once for each row.
    """
    owner, array = op.parent, op.operands[0]
    if not (is_structured(owner) and owner.results and op.name == "tensor.extract"):
        return False
    body, maps = op.block, [each.value for each in linalg.get_indexing_maps(owner)]
    steps = _steps_to(index, body)
    used = {index, *(value for step in steps for value in step.operands)}
    read = {n: argument for n, argument in enumerate(body.arguments) if argument in used}
    lengths = {
        expression.position: (operand, position)
        for operand, each in zip(owner.operands, maps, strict=True)
        for position, expression in enumerate(e.maybe_downcast() for e in each.results)
        if isinstance(expression, ir.AffineDimExpr)
    }
    if (
        not all(step.name.startswith(_REPEATABLE) for step in steps)
        or any(n >= len(owner.operands) - len(owner.results) for n in read)
        or len(lengths) < maps[0].n_dims
        or is_inside(array, body)
        or _is_settled(owner, array, [*(owner.operands[n] for n in read), *used], body)
    ):
        return False
    axes = {step.attributes["dim"].value for step in steps if step.name == "linalg.index"}
    axes |= {int(d) for n in read for e in maps[n].results for d in re.findall(r"d(\d+)", str(e))}
    with ExitStack() as nest:
        nest.enter_context(ir.InsertionPoint(owner))
        places = [_loop(nest, _extent(*lengths[a]), a in axes) for a in range(len(lengths))]
        copies = {
            argument: _element(owner.operands[n], maps[n], places) for n, argument in read.items()
        }
        for step in steps:
            if step.name == "linalg.index":
                copies[step.result] = places[step.attributes["dim"].value]
                continue
            copy = step.clone(ir.InsertionPoint.current).operation
            for place, value in enumerate(step.operands):
                copy.operands[place] = copies.get(value, value)
            copies.update(zip(step.results, copy.results, strict=True))
        _check_index(op.name, copies.get(index, index), array, dim)
    return True


def _steps_to(value: ir.Value, body: ir.Block) -> list[ir.Operation]:
    """The ops of the body that it is computed by, in their order."""
    needed, steps = {value}, []
    for op in reversed([each.operation for each in body.operations]):
        if not needed.isdisjoint(op.results):
            needed.update(op.operands)
            steps.append(op)
    return steps[::-1]


def _is_settled(
    owner: ir.Operation, array: ir.Value, values: Sequence[ir.Value], body: ir.Block
) -> bool:
    """Whether the sizes, and all that the index is computed from, are constants."""
    shaped = (x.type for x in (array, *owner.operands) if isinstance(x.type, ir.ShapedType))
    sources = (producer(value) for value in values if not is_inside(value, body))
    return all(kind.has_static_shape for kind in shaped) and all(
        op is not None and op.name == "arith.constant" for op in sources
    )


def _loop(nest: ExitStack, extent: _Index, is_whole: bool) -> ir.Value:
    """Unless it `is_whole`, it only tells an empty axis from the others."""
    end = _value(extent) if is_whole else arith.minui(_value(extent), _value(1))
    loop = scf.ForOp(_value(0), end, _value(1))
    nest.enter_context(ir.InsertionPoint(scf.YieldOp([], ip=ir.InsertionPoint(loop.body))))
    return loop.induction_variable


def _element(operand: ir.Value, indexing: ir.AffineMap, places: Sequence[ir.Value]) -> ir.Value:
    if not isinstance(operand.type, ir.ShapedType):
        return operand
    return tensor.extract(operand, _applied(indexing, places))


def _check_slice(op: ir.Operation) -> None:
    """`requirements.py` has the slices whose place is a constant."""
    array, *given = list(op.operands)[_SLICES[op.name] :]
    numbers = iter(given)
    offsets, sizes, strides = (
        [next(numbers) if n == DYNAMIC else n for n in op.attributes[f"static_{part}"]]
        for part in ("offsets", "sizes", "strides")
    )
    if all(isinstance(n, int) for n in (*offsets, *strides)):
        return
    with _before(op):
        cuts = enumerate(zip(offsets, sizes, strides, strict=True))
        fits = [_is_within(cut, _extent(array, dim)) for dim, cut in cuts]
        holds = reduce(arith.ori, (_is_below(n, 1) for n in sizes), reduce(arith.andi, fits))
        cf.AssertOp(holds, f"the slice of {op.name} is out of range")


def _is_within(cut: Sequence[_Index], extent: _Index) -> ir.Value:
    """Of an offset, a count that is not 0 and a stride, whose product must not wrap around."""
    first, count, stride = map(_value, cut)
    steps = arith.subi(count, _value(1))
    length = arith.maxsi(stride, arith.subi(_value(0), stride))
    span = arith.MulUIExtendedOp(steps, length)
    last = arith.addi(first, arith.muli(steps, stride))
    tests = [_is_below(span.high, 1), *(_is_below(n, extent) for n in (span.low, first, last))]
    return reduce(arith.andi, tests)
