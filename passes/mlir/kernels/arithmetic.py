"""Arithmetic on a CPU's vectors. What does not speak of lanes serves a GPU's scalars too."""

from collections.abc import Callable
from enum import IntEnum

from mlir import ir
from mlir.dialects import llvm

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Ix,
    Value,
    constant,
    current_frame,
    integer,
    op,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.view import shuffle
from tilestep.schedules.elements import size_of


class Test(IntEnum):
    """The predicates of `arith.cmpf`. An unordered one holds for a NaN too."""

    EQUAL, GREATER, AT_LEAST, LESS, AT_MOST = range(1, 6)
    UNORDERED_GREATER, UNORDERED_LESS, UNORDERED_UNEQUAL, UNORDERED = 9, 11, 13, 14


def lanes_of(value: Value) -> int:
    """0 for a scalar."""
    return int(value.type.shape[0]) if isinstance(value.type, ir.VectorType) else 0


def element_in(value: Value) -> str:
    return str(value.type.element_type if lanes_of(value) else value.type)


def _kind(value: Value) -> str:
    return "i" if isinstance(getattr(value.type, "element_type", None), ir.IntegerType) else "f"


def add(a: Value, b: Value) -> Value:
    return op(f"arith.add{_kind(a)}", a.type, a, b)


def subtract(a: Value, b: Value) -> Value:
    return op(f"arith.sub{_kind(a)}", a.type, a, b)


def multiply(a: Value, b: Value) -> Value:
    return op(f"arith.mul{_kind(a)}", a.type, a, b)


def divide(a: Value, b: Value) -> Value:
    return op("arith.divf", a.type, a, b)


def square_root(x: Value) -> Value:
    return op("math.sqrt", x.type, x)


def fma(a: Value, b: Value, total: Value) -> Value:
    if _kind(a) == "i":
        return add(multiply(a, b), total)
    return op("vector.fma" if lanes_of(a) else "math.fma", a.type, a, b, total)


def like(value: Value, number: float) -> Value:
    return constant(number, element_in(value), lanes_of(value))


def intrinsic(name: str, *operands: Value, result: ir.Type | None = None) -> Value:
    """One of LLVM's. Its result is of its first operand's type, unless another is given."""
    kind, bundles = result or operands[0].type, ir.DenseI32ArrayAttr.get([])
    return llvm.call_intrinsic(kind, f"llvm.{name}", list(operands), [], bundles)


def masked(value: Value, is_kept: Condition, otherwise: float = 0) -> Value:
    """Without a branch, which LLVM would make of a choice between vectors by one flag."""
    if isinstance(is_kept, bool):
        return value if is_kept else like(value, otherwise)
    lanes, element = value.type.shape[0], str(value.type.element_type)
    if otherwise or current_frame().isa.has_masks:
        flags = op("vector.broadcast", type_of("i1", lanes), is_kept)
        return select(flags, value, like(value, otherwise))
    word = f"i{8 * size_of(element)}"
    wide = type_of(word, lanes)
    ones = op("vector.broadcast", wide, op("arith.extsi", type_of(word), is_kept))
    bits = op("arith.andi", wide, op("arith.bitcast", wide, value), ones)
    return op("arith.bitcast", value.type, bits)


def extreme(kind: str, value: Value, best: Value) -> Value:
    """The float `max` or `min` that keeps a NaN, without the cost of ordering the two zeros."""
    better = select(compare(Test.GREATER if kind == "max" else Test.LESS, value, best), value, best)
    return select(compare(Test.UNORDERED, value, value), value, better)


def larger(value: Value, best: Value) -> Value:
    """One instruction, which passes over a value that is NaN."""
    return select(compare(Test.GREATER, value, best), value, best)


def first(value: Value, count: Ix, otherwise: float) -> Value:
    """So many of its lanes, and a number in the others."""
    flags = op("vector.create_mask", type_of("i1", value.type.shape[0]), value_of(count))
    return select(flags, value, like(value, otherwise))


def in_every_lane(value: Value, combine: Callable[[Value, Value], Value], span: int = 0) -> Value:
    """The total of all lanes, or of each `span` of neighbours."""
    lanes = value.type.shape[0]
    block = (span or lanes) // 2
    while block:
        value = combine(value, shuffle(value, value, [i ^ block for i in range(lanes)]))
        block //= 2
    return value


def side_by_side(vectors: list[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """The total of each of a power of two of vectors, in an equal stretch of one vector's lanes."""
    span = lanes = lanes_of(vectors[0])
    while half := len(vectors) // 2:
        span //= 2
        low = [lanes + i - span if i & span else i for i in range(lanes)]
        high = [lanes + i if i & span else i + span for i in range(lanes)]
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [combine(shuffle(a, b, low), shuffle(a, b, high)) for a, b in pairs]
    return in_every_lane(vectors[0], combine, span)


def reduced(kind: str, vector: Value) -> Value:
    combine = ir.Attribute.parse(f"#vector.kind<{kind}>")
    return op("vector.reduction", vector.type.element_type, vector, kind=combine)


def are_at_most(value: Value, bound: float) -> Value:
    """Whether all its lanes are. A NaN is not."""
    return reduced("and", compare(Test.AT_MOST, value, like(value, bound)))


def where_positive(test: Value, value: Value) -> Value:
    """And 0 in the other lanes."""
    return select(compare(Test.GREATER, test, like(test, 0)), value, like(value, 0))


def compare(test: Test, a: Value, b: Value) -> Value:
    return op("arith.cmpf", type_of("i1", lanes_of(a)), a, b, predicate=integer(test))


def select(condition: Condition, yes: Value, no: Value) -> Value:
    if isinstance(condition, bool):
        return yes if condition else no
    return op("arith.select", yes.type, condition, yes, no)


def polynomial(x: Value, *coefficients: float) -> Value:
    """Lowest power first."""
    total = like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, like(x, coefficient))
    return total


def at_least(x: Value, bound: float) -> Value:
    """It keeps a NaN, as `at_most` does."""
    return select(compare(Test.UNORDERED_GREATER, x, like(x, bound)), x, like(x, bound))


def at_most(x: Value, bound: float) -> Value:
    return select(compare(Test.UNORDERED_LESS, x, like(x, bound)), x, like(x, bound))
