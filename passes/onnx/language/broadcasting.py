"""NumPy's broadcasting, in which a symbolic size may turn out to be 1."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tilestep.passes.onnx.language.elements import I64, DType
from tilestep.passes.onnx.language.folding import may_differ
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    equal,
    lift,
    spelled,
    total,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, require


def _mismatch(*shapes: Sequence[Size]) -> str:
    listing = " and ".join(f"[{spelled(*shape)}]" for shape in shapes[:8])
    return f"the shapes of its inputs do not broadcast: {listing}"


def broadcast_shapes(*shapes: Sequence[Size]) -> tuple[Size, ...]:
    rank = max(map(len, shapes))
    padded = ([*[1] * (rank - len(shape)), *shape] for shape in shapes)
    join = partial(_broadcast_size, shapes)
    return tuple(reduce(join, sizes) for sizes in zip(*padded, strict=True))


def _broadcast_size(shapes: Sequence[Sequence[Size]], a: Size, b: Size) -> Size:
    if a == b or b == 1 or _is_one_batch(a, b):
        return a
    if a == 1:
        return b
    # A flat set of candidates, so that broadcasting against one of them again changes nothing.
    left, right = (size.args if size.op == "broadcast" else (size,) for size in (lift(a), lift(b)))
    if set(left) >= set(right) or set(left) <= set(right):
        return a if len(left) > len(right) else b
    if _are_one_size(a, b):
        return min(a, b, key=lambda size: len(list(lift(size).walk())))
    require(equal(a, b) | equal(a, 1) | equal(b, 1), _mismatch(*shapes))
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    candidates = sorted({*left, *right}, key=lambda size: size.key)
    return Scalar("broadcast", I64, candidates, bounds=(0, max(a.bounds[1], b.bounds[1])))


def _are_one_size(a: Size, b: Size) -> bool:
    """Whether two symbolic sizes are meant to be equal, so that neither is ever repeated."""
    if not (isinstance(a, Scalar) and isinstance(b, Scalar)):
        return False
    return a == b or _is_one_batch(a, b) or not may_differ(a, b)


def _is_one_batch(a: Size, b: Size) -> bool:
    """Whether both are the first size of an input, and the model gives them one name."""
    if not (isinstance(a, Scalar) and isinstance(b, Scalar) and a.op == b.op == "dim"):
        return False
    axis, *label = a.literal
    return a.literal == b.literal and axis == 0 and "".join(label).isidentifier()


def broadcast_reader(x: Tensor, shape: Sequence[Size]) -> Callable[..., Scalar]:
    """Reads `x` at a position in `shape`, which it must broadcast to."""
    misfit = _mismatch(x.shape, shape)
    require(x.rank <= len(shape), misfit)
    wanted = shape[len(shape) - x.rank :]
    pairs = zip(x.shape, wanted, strict=True)
    x = conform(x, [size if _are_one_size(own, size) else own for own, size in pairs], misfit)
    for own, size in zip(x.shape, wanted, strict=True):
        if own not in (size, 1):
            require(equal(own, size) | equal(own, 1), misfit)

    def read(*position: Size) -> Scalar:
        triples = zip(position[len(shape) - x.rank :], x.shape, wanted, strict=True)
        return x[[i if own == size else where(equal(own, 1), 0, i) for i, own, size in triples]]

    return read


def pointwise(
    function: Callable[..., Operand], *tensors: Tensor, dtype: DType | None = None
) -> Tensor:
    shape = broadcast_shapes(*(x.shape for x in tensors))
    readers = [broadcast_reader(x, shape) for x in tensors]
    return compute(shape, lambda *at: function(*(read(*at) for read in readers)), dtype)


def added(*terms: Tensor | None) -> Tensor:
    """Those that are given."""
    first, *rest = filter(None, terms)
    return pointwise(lambda *values: total(values), first, *rest) if rest else first


def broadcast_to(x: Tensor, shape: Sequence[Size]) -> Tensor:
    return compute(shape, broadcast_reader(x, shape), x.dtype)


def astype(x: Tensor, dtype: DType) -> Tensor:
    return pointwise(lambda element: element, x, dtype=dtype)
