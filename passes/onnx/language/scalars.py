"""Scalar expressions: elements, indices and symbolic sizes alike.

They fold as they are built, and 64-bit integers are kept as polynomials. So `a == b` says that two
sizes are provably equal, and `equal(a, b)` is the test at run time:

    (2 * n + 1) - n == n + 1        (6 * n) // 3 == 2 * n        minimum(n, 2**62) == n
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, reduce
from hashlib import blake2b
from math import inf
from operator import add, attrgetter, mul
from typing import Any

import numpy as np

from tilestep.passes.onnx.language.elements import (
    BOOL,
    F32,
    I32,
    I64,
    OPERATIONS,
    DType,
    Refusal,
    is_float,
)
from tilestep.schedules.polynomials import Polynomial, exactly_over, plus, times

ValueRange = tuple[float, float]
_UNBOUNDED = -inf, inf
_Operator = Callable[["Scalar", "Operand"], "Scalar"]


def _operators(name: str) -> tuple[_Operator, _Operator]:
    """Python's operator for an operation, and the reflected one."""

    def operator(a: Operand, b: Operand) -> Scalar:
        return divide(name, a, b) if name.endswith("divide") else apply(name, a, b)

    return operator, lambda a, b: operator(b, a)


class Scalar:
    """`op` names an operation, or a leaf: `constant`, `axis`, and `dim` or `load` of `tensor`."""

    __array_ufunc__ = None  # so that a NumPy number on the left leaves the operator to us

    def __init__(
        self,
        op: str,
        dtype: DType,
        args: Sequence[Scalar] = (),
        literal: Any = None,
        *,
        bounds: ValueRange = _UNBOUNDED,
        tensor: Any = None,
    ) -> None:
        self.op, self.dtype, self.args, self.literal = op, dtype, tuple(args), literal
        self.bounds, self.tensor = bounds, tensor
        own = f"{op} {dtype.num} {literal!r} {tensor and tensor.number}".encode()
        self.key: bytes = blake2b(own + b"".join(a.key for a in args), digest_size=16).digest()
        self.has_axis: bool = op == "axis" or any(a.has_axis for a in args)
        is_unknown = tensor is not None and tensor.array is None
        self.needs_run: bool = is_unknown or any(a.needs_run for a in args)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Scalar):
            return self.key == other.key
        return self.op == "constant" and bool(self.literal == other)

    def __hash__(self) -> int:
        return hash(self.literal if self.op == "constant" else self.key)

    def __bool__(self) -> bool:
        if self.op != "constant":
            raise Refusal("it needs a value that is known only at run time")
        return bool(self.literal)

    def __str__(self) -> str:
        return str(self.literal) if self.op == "constant" else "?"

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")  # integers round toward zero
    __floordiv__, __rfloordiv__ = _operators("floor_divide")
    __and__ = __rand__ = _operators("and")[0]
    __or__ = __ror__ = _operators("or")[0]
    __le__, __ge__ = _operators("at_most")
    __lt__, __gt__ = _operators("less")[0], _operators("greater")[0]

    def __mod__(self, other: Size) -> Scalar:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Scalar:
        return other - other // self * self

    def __neg__(self) -> Scalar:
        return apply("negative", self) if is_float(self.dtype) else 0 - self

    def __invert__(self) -> Scalar:
        return apply("xor", self, True if self.dtype == BOOL else -1)

    def walk(self) -> Iterator[Scalar]:
        """Itself and all that it is made of, each once."""
        pending, seen = [self], set()
        while pending:
            if (part := pending.pop()).key not in seen:
                seen.add(part.key)
                yield part
                pending += reversed(part.args)


Operand = Scalar | float
Size = Scalar | int
_key = attrgetter("key")


def lift(value: Operand, dtype: DType | None = None) -> Scalar:
    """A Python number becomes a constant: of `dtype`, or else a bool, an i64 or an f32."""
    if isinstance(value, Scalar):
        return value
    if dtype is None:
        dtype = BOOL if isinstance(value, bool) else I64 if isinstance(value, int) else F32
    if value == 0 and isinstance(value, float | np.floating):
        return _constant(value, dtype)  # the two zeros are equal, and would share an entry
    return _kept_constant(value, dtype)


def _constant(value: float, dtype: DType) -> Scalar:
    with np.errstate(all="ignore"):
        literal = np.asarray(value).astype(dtype).item()
    return Scalar("constant", dtype, literal=literal, bounds=(literal, literal))


_kept_constant = lru_cache(maxsize=4096, typed=True)(_constant)


def settled(size: Size) -> Size:
    """A constant as a Python integer."""
    if isinstance(size, Scalar):
        return int(size.literal) if size.op == "constant" else size
    return int(size)


def spelled(*sizes: Size) -> str:
    """For a message, with the names that the model gives to the sizes of its inputs."""
    names = (n.literal[1:] if n.op == "dim" else () for n in map(lift, sizes))
    return " x ".join("".join(name) or str(n) for name, n in zip(names, sizes, strict=True))


def _alike(*operands: Operand) -> list[Scalar]:
    dtypes = {each.dtype: None for each in operands if isinstance(each, Scalar)}
    if len(dtypes) > 1:
        raise Refusal(f"it mixes the types {' and '.join(dtype.name for dtype in dtypes)}")
    dtype = next(iter(dtypes), None) or lift(operands[0]).dtype
    return [lift(each, dtype) for each in operands]


def apply(name: str, *operands: Operand) -> Scalar:
    """One of `OPERATIONS`."""
    args, operation = _alike(*operands), OPERATIONS[name]
    dtype = BOOL if operation.is_test else args[0].dtype
    operation.spelling(args[0].dtype)
    if all(arg.op == "constant" for arg in args):
        with np.errstate(all="ignore"):
            result = operation.evaluate(*(np.array(a.literal, a.dtype) for a in args))
        return lift(result.item(), dtype)
    if args[0].dtype == I64 and len(args) == 2:
        return _on_sizes(name, dtype, *args)
    if dtype == BOOL and name in ("and", "or"):
        for known, other in (args, args[::-1]):
            if known.op == "constant":
                return other if known.literal == (name == "and") else known
    return Scalar(name, dtype, args)


def _on_sizes(name: str, dtype: DType, a: Scalar, b: Scalar) -> Scalar:
    if b == {"add": 0, "subtract": 0, "multiply": 1}.get(name):
        return a
    if name in ("add", "subtract"):
        return _polynomial(plus(terms_of(a), terms_of(b), 1 if name == "add" else -1))
    if name == "multiply":
        return _polynomial(times(terms_of(a), terms_of(b), _key))
    # The difference of two polynomials is the sharper test, unless it could overflow.
    (low, high), (least, most) = a.bounds, b.bounds
    is_small = max(-low, high, -least, most) < 2**62
    is_tied = is_small and "constant" not in (a.op, b.op) and a != b
    below, above = (a - b).bounds if is_tied else (low - most, high - least)
    below, above = (0, 0) if a == b else (below, above)
    if name in ("minimum", "maximum"):
        if below >= 0 or above <= 0:
            return a if (below >= 0) == (name == "maximum") else b
        pick = min if name == "minimum" else max
        return Scalar(name, dtype, (a, b), bounds=(pick(low, least), pick(high, most)))
    always, never = {
        "less": (above < 0, below >= 0),
        "greater": (below > 0, above <= 0),
        "at_most": (above <= 0, below > 0),
        "equal": (a == b, below > 0 or above < 0),
        "unequal": (below > 0 or above < 0, a == b),
    }.get(name, (False, False))
    return lift(always) if always or never else Scalar(name, dtype, (a, b))


def terms_of(value: Scalar) -> Polynomial[Scalar]:
    if value.op == "constant":
        return {(): value.literal} if value.literal else {}
    if value.op != "polynomial":
        return {(value,): 1}
    return {part.args: n for part, n in zip(value.args, value.literal, strict=True)}


def _polynomial(terms: Polynomial[Scalar]) -> Scalar:
    wrapped = ((product, (n + 2**63) % 2**64 - 2**63) for product, n in terms.items())
    kept = sorted((t for t in wrapped if t[1]), key=lambda t: list(map(_key, t[0])))
    if not kept or (len(kept) == 1 and not kept[0][0]):
        return lift(kept[0][1] if kept else 0)
    if len(kept) == 1 and kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    ranges: list[ValueRange] = [
        reduce(_times, (f.bounds for f in product), lift(n).bounds) for product, n in kept
    ]
    low, high = sum(r[0] for r in ranges), sum(r[1] for r in ranges)
    products = [Scalar("product", I64, product) for product, _ in kept]
    bounds = (low, high) if -inf < low and high < inf else _UNBOUNDED
    return Scalar("polynomial", I64, products, tuple(n for _, n in kept), bounds=bounds)


def _times(a: ValueRange, b: ValueRange) -> ValueRange:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def divide(name: str, dividend: Operand, divisor: Operand) -> Scalar:
    """`divide`, `floor_divide` or `remainder`. No integers trap: x / 0 is x, and x % 0 is 0."""
    a, b = _alike(dividend, divisor)
    if is_float(a.dtype):
        return apply(name, a, b)
    if a.dtype == I64 and name != "remainder" and a.op != "constant":
        if b == 1:
            return a
        if a.bounds[1] < inf and (exact := exactly_over(terms_of(a), terms_of(b), _key)):
            return _polynomial(exact)
        if a.bounds[0] >= 0 and b.bounds[0] > 0:
            name = "floor_divide"
        if name == "floor_divide" and b.bounds[0] > 0 and max(map(abs, a.bounds)) < inf:
            corners = [x // y if y < inf else -(x < 0) for x in a.bounds for y in b.bounds]
            return Scalar(name, I64, (a, b), bounds=(min(corners), max(corners)))
    is_negation = equal(b, -1) if a.dtype.kind == "i" else lift(False)
    result = apply(name, a, where(equal(b, 0) | is_negation, 1, b))
    return result if name == "remainder" else where(is_negation, -a, result)


def where(condition: Operand, yes: Operand, no: Operand) -> Scalar:
    """Both sides are always computed, so neither may read out of bounds."""
    test, (a, b) = lift(condition), _alike(yes, no)
    if test.op == "constant" or a == b:
        return b if test == 0 else a
    bounds = min(a.bounds[0], b.bounds[0]), max(a.bounds[1], b.bounds[1])
    return Scalar("where", a.dtype, (test, a, b), bounds=bounds if a.dtype == I64 else _UNBOUNDED)


def cast(operand: Operand, dtype: DType) -> Scalar:
    """Floats become integers by rounding toward zero, and integers wrap."""
    if not isinstance(operand, Scalar) or operand.op == "constant":
        number = operand.literal if isinstance(operand, Scalar) else operand
        with np.errstate(all="ignore"):
            is_whole = isinstance(number, float) and dtype.kind == "i"
            return lift(np.float64(number).astype(I64) if is_whole else number, dtype)
    value, source = operand, operand.dtype
    if source == dtype:
        return value
    if dtype == BOOL:
        return apply("unequal", value, 0)
    if value.op == "cast" and value.args[0].dtype == dtype:
        is_exact = is_float(source) == is_float(dtype) and source.itemsize > dtype.itemsize
        if is_exact:
            return value.args[0]
    if is_float(source) and dtype.itemsize < 4 and not is_float(dtype):
        value = cast(value, I32)
    elif is_float(source) and is_float(dtype) and source.itemsize == dtype.itemsize:
        value = cast(value, F32)
    return Scalar("cast", dtype, (value,))


def checked(value: Scalar, condition: Operand, complaint: str) -> Scalar:
    """The value, but the call fails where the condition does not hold."""
    test = lift(condition)
    if test.op != "constant":
        return Scalar("checked", value.dtype, (value, test), complaint)
    if not test:
        raise Refusal(complaint)
    return value


def equal(a: Operand, b: Operand) -> Scalar:
    if type(a) is type(b) is int:  # most sizes, and worth a short cut
        return lift(a == b)
    return apply("equal", a, b)


def minimum(a: Operand, b: Operand) -> Scalar:
    return apply("minimum", a, b)


def maximum(a: Operand, b: Operand) -> Scalar:
    return apply("maximum", a, b)


def clamp(value: Operand, low: Operand, high: Operand) -> Scalar:
    return minimum(maximum(value, low), high)


def ceil_divide(a: Size, b: Size) -> Size:
    """Of a positive divisor."""
    return (a + b - 1) // b


def product(sizes: Sequence[Size]) -> Size:
    return settled(reduce(mul, sizes, 1))


def flat_position(position: Sequence[Size], shape: Sequence[Size], row: Size = 0) -> Size:
    """In row-major order, after so many rows of this shape."""
    for index, size in zip(position, shape, strict=True):
        row = row * size + index
    return row


def total(terms: Sequence[Operand]) -> Scalar:
    return reduce(add, terms[1:], lift(terms[0]))
