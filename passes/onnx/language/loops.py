"""Tensors defined element by element. Each is folded if it can be, or else is a `linalg.generic`.

    compute((rows, columns), lambda i, j: x[j, i] + 1)
    reduce("add", (rows, columns), (depth,), lambda i, j, k: a[i, k] * b[k, j])

The function may be called several times, so it must not make tensors.
"""

from collections.abc import Callable, Sequence
from functools import reduce as fold
from math import prod
from operator import and_

import numpy as np

from tilestep.passes.onnx.language.elements import (
    BOOL,
    F64,
    I64,
    OPERATIONS,
    U8,
    DType,
    arithmetic_type,
    extremes,
    is_float,
    stored_type,
)
from tilestep.passes.onnx.language.folding import evaluate
from tilestep.passes.onnx.language.scalars import Operand, Scalar, Size, apply, cast, lift, terms_of
from tilestep.passes.onnx.language.tensors import (
    MOST_LISTED,
    Tensor,
    constant,
    empty,
    listed,
    require,
    static_shape,
)
from tilestep.passes.onnx.language.writer import current_writer

Element = Callable[..., Operand]
# Past this, a result that outgrows its sources stays an op, so that weights keep their stored size.
_MOST_FOLDED = 1 << 16


def new_axis(extent: Size) -> Scalar:
    bounds = 0, max(0, lift(extent).bounds[1] - 1)
    return Scalar("axis", I64, literal=next(current_writer().numbers), bounds=bounds)


def compute(shape: Sequence[Size], element: Element, dtype: DType | None = None) -> Tensor:
    """Without `dtype`, the result has the type of the elements."""
    axes = [new_axis(size) for size in shape]
    value = lift(element(*axes), dtype)
    is_widened = value.op == "cast" and value.dtype == arithmetic_type(value.args[0].dtype)
    dtype = dtype or (value.args[0].dtype if is_widened else value.dtype)
    value = cast(value, dtype)
    if value.op == "load" and (value.args, value.tensor.shape) == (tuple(axes), tuple(shape)):
        source: Tensor = value.tensor
        return source
    if (sizes := static_shape(shape)) is not None and min(sizes, default=0) >= 0:
        if 0 in sizes:
            return constant(np.zeros(sizes, dtype))
        if _is_foldable(value, prod(sizes)):
            return constant(evaluate(value, axes, sizes))
        if _is_shape_arithmetic(value, prod(sizes)):
            return listed([element(*map(lift, at)) for at in np.ndindex(sizes)], dtype, sizes)
    return _generic(empty(shape, dtype), axes, {}, value, None)


def full(shape: Sequence[Size], value: Operand, dtype: DType) -> Tensor:
    sizes = static_shape(shape)
    if sizes is not None and prod(sizes) <= _MOST_FOLDED:
        return compute(shape, lambda *_: value, dtype)
    return _fill(shape, cast(value, dtype))


def reduce(operation: str, shape: Sequence[Size], extents: Sequence[Size], term: Element) -> Tensor:
    """`term` takes the position in the result, and then one in the `extents` that are reduced."""
    outer, inner = [new_axis(n) for n in shape], [new_axis(n) for n in extents]
    value = lift(term(*outer, *inner))
    lowest, highest = extremes(value.dtype)
    neutrals = {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}
    neutrals |= {"greatest_number": lowest, "least_number": highest}
    start = lift(neutrals[operation], value.dtype)
    if 0 in extents or 0 in shape:
        return full(shape, start, value.dtype)
    if (sizes := static_shape([*shape, *extents])) is not None:
        kept, reduced = sizes[: len(shape)], sizes[len(shape) :]
        if _is_foldable(value, prod(sizes)):
            terms = evaluate(value, outer + inner, sizes).reshape(*kept, -1)
            combine: np.ufunc = OPERATIONS[operation].evaluate  # type: ignore[assignment]
            with np.errstate(all="ignore"):
                wide = F64 if is_float(value.dtype) else None
                return constant(combine.reduce(terms, -1, wide), value.dtype)
        if _is_shape_arithmetic(value, prod(sizes)):
            rows = (
                [term(*map(lift, at + step)) for step in np.ndindex(reduced)]
                for at in np.ndindex(kept)
            )
            totals = [fold(lambda a, b: apply(operation, a, b), row) for row in rows]
            return listed(totals, value.dtype, kept)
    loops = dict(zip(inner, extents, strict=True))
    return _generic(_fill(shape, start), outer, loops, value, operation)


def holds_for_all(x: Tensor, test: Callable[[Scalar], Scalar]) -> Scalar:
    if not x.rank or (x.holds_sizes and x.array is None):
        return fold(and_, map(test, x.elements()), lift(True))
    return reduce("minimum", [], x.shape, lambda *at: cast(test(x[at]), U8)).only() > 0


def require_all(x: Tensor, test: Callable[[Scalar], Scalar], complaint: str) -> None:
    """In a pass of its own, so that those who read the elements can still be kernels."""
    require(holds_for_all(x, test), complaint)


def _loads(value: Scalar) -> list[Scalar]:
    return [part for part in value.walk() if part.op == "load"]


def _is_foldable(value: Scalar, count: int) -> bool:
    if value.needs_run:
        return False
    read = sum(load.tensor.array.nbytes for load in _loads(value))
    return count <= _MOST_FOLDED or count * value.dtype.itemsize <= read


def _is_shape_arithmetic(value: Scalar, count: int) -> bool:
    """Loads that do not move with the position are sizes themselves."""
    is_short = count <= MOST_LISTED
    return is_short and all(
        load.tensor.holds_sizes or (load.dtype == I64 and not load.has_axis)
        for load in _loads(value)
    )


def _fill(shape: Sequence[Size], value: Scalar) -> Tensor:
    writer, blank = current_writer(), empty(shape, value.dtype)
    source = f"ins({writer.stored(value)} : {stored_type(value.dtype)})"
    text = f"linalg.fill {source} outs({blank.value} : {blank.type}) -> {blank.type}"
    return Tensor(shape, value.dtype, writer.emit(text))


def _generic(
    init: Tensor,
    outer: list[Scalar],
    inner: dict[Scalar, Size],
    value: Scalar,
    operation: str | None,
) -> Tensor:
    writer = current_writer()
    extents = dict(zip(outer, init.shape, strict=True)) | inner
    loads = _mapped_loads(value, extents)
    operands = [(load.tensor, load.args) for load in loads]
    if any(all(axis not in load.args for load in loads) for axis in inner):
        operands.append((empty(list(inner.values()), value.dtype), tuple(inner)))  # for its sizes
    operands.append((init, tuple(outer)))
    order = _loop_order(outer, list(inner), loads)
    names = [(tensor.value, tensor.type) for tensor, _ in operands]
    arguments = [writer.new_name() for _ in operands]

    with writer.block() as body:
        for position, axis in enumerate(order):
            writer.remember(("index", axis.key), writer.emit(f"linalg.index {position} : index"))
        for load, argument in zip(loads, arguments, strict=False):
            writer.remember(load.key, writer.loaded(argument, load.dtype))
        if operation is not None:
            so_far = Scalar("total", value.dtype, literal=next(writer.numbers))
            writer.remember(so_far.key, writer.loaded(arguments[-1], value.dtype))
            value = Scalar(operation, value.dtype, (so_far, value))
        writer.emit_many(f"linalg.yield {writer.stored(value)} : {stored_type(value.dtype)}", 0)

    dims = ", ".join(f"d{i}" for i in range(len(order)))
    maps = ", ".join(
        f"affine_map<({dims}) -> ({', '.join(_affine(index, order) for index in indices)})>"
        for _, indices in operands
    )
    kinds = ", ".join('"reduction"' if axis in inner else '"parallel"' for axis in order)
    ins = " : ".join(", ".join(column) for column in zip(*names[:-1], strict=True))
    declared = ", ".join(
        f"{argument}: {stored_type(tensor.dtype)}"
        for argument, (tensor, _) in zip(arguments, operands, strict=True)
    )
    text = (
        f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
        f"{f'ins({ins}) ' if ins else ''}outs({init.value} : {init.type}) {{\n"
        f"^bb0({declared}):\n{body.text()}\n}} -> {init.type}"
    )
    return Tensor(init.shape, init.dtype, writer.emit(text))


def _mapped_loads(value: Scalar, extents: dict[Scalar, Size]) -> list[Scalar]:
    """The loads that indexing maps can express. All that needs no loop is emitted before it."""
    writer, loads = current_writer(), {}
    pending, seen = [value], set()
    while pending:
        if (part := pending.pop()).key in seen:
            continue
        seen.add(part.key)
        is_size = part.dtype in (I64, BOOL) and part.op not in ("constant", "product")
        is_size |= part.op == "cast" and part.args[0].dtype == I64
        if is_size and not part.has_axis:
            writer.scalar(part)
        elif part.op == "load" and all(
            _is_mappable(index, size, extents)
            for index, size in zip(part.args, part.tensor.shape, strict=True)
        ):
            loads[part.key] = part
        else:
            if part.op == "load":
                writer.remember(part.tensor, part.tensor.value)
            pending += reversed(part.args)
    return list(loads.values())


def _is_mappable(index: Scalar, size: Size, extents: dict[Scalar, Size]) -> bool:
    if index in extents:
        return extents[index] == size
    return size != 0 and all(
        n >= 0 and len(factors) <= 1 and all(factor in extents for factor in factors)
        for factors, n in terms_of(index).items()
    )


def _affine(index: Scalar, order: list[Scalar]) -> str:
    terms = terms_of(index)
    parts = [f"d{i} * {terms[axis,]}" for i, axis in enumerate(order) if (axis,) in terms]
    return " + ".join([*parts, str(terms.get((), 0))])


def _loop_order(outer: list[Scalar], inner: list[Scalar], loads: list[Scalar]) -> list[Scalar]:
    """Where no kernel takes the op, LLVM can vectorise a last loop along the rows of all."""
    strided = (index for load in loads for index in load.args[:-1])
    streams = outer and all((outer[-1],) not in terms_of(index) for index in strided)
    return [*outer[:-1], *inner, outer[-1]] if streams else outer + inner
