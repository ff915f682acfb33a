"""A thin layer over MLIR's builders: index arithmetic that folds, loops and branches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

from mlir import ir
from mlir.dialects import llvm, scf

from tilestep.passes.mlir.kernels.pipelines import Pipeline
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.elements import is_float
from tilestep.schedules.sizes import Quotient, Size, Unknown, unknown

Value: TypeAlias = ir.Value
Values = list[Value]


@dataclass
class Frame:
    """The block being filled."""

    block: ir.Block
    isa: InstructionSet
    pipeline: Pipeline
    unknown: Callable[[str], Value] = dict[str, Value]().__getitem__  # the index of this name
    callees: dict[str, Any] = field(default_factory=dict)
    named: dict[str, Value] = field(default_factory=dict)  # the unknowns that it has worked out
    constants: dict[tuple[str, str, int], Value] = field(default_factory=dict)
    endings: list[Callable[[], None]] = field(default_factory=list)  # emit what a routine does last

    def value_named(self, name: str) -> Value:
        return self.named[name] if name in self.named else self.unknown(name)


_frame: ContextVar[Frame] = ContextVar("frame")
current_frame = _frame.get


@contextmanager
def emitting(frame: Frame, before: ir.Operation | ir.OpView) -> Iterator[None]:
    token = _frame.set(frame)
    try:
        with ir.InsertionPoint(before):
            yield
    finally:
        _frame.reset(token)


def once_a_call() -> ir.InsertionPoint:
    """Outside all loops, for what depends only on constants and on the routine's arguments."""
    ops = current_frame().block.operations
    return ir.InsertionPoint(next(op for op in ops if op.operation.name != "arith.constant"))


def op(name: str, result: ir.Type | None, *operands: Value, **attributes: ir.Attribute) -> Value:
    """Emit one op. `result` is its type, or None if it has no result."""
    results = [] if result is None else [result]
    created = ir.Operation.create(name, results, operands, attributes)
    return created.result if results else None


def type_of(element: str, lanes: int = 0) -> ir.Type:
    scalar = ir.Type.parse(element)
    return ir.VectorType.get([lanes], scalar) if lanes else scalar


def integer(value: int, element: str = "i64") -> ir.Attribute:
    return ir.IntegerAttr.get(type_of(element), value)


def constant(number: float | int, element: str, lanes: int = 0) -> Value:
    """A scalar or a splat, emitted once for each block."""
    frame, key = current_frame(), (repr(number), element, lanes)
    if key not in frame.constants:
        attribute = (ir.FloatAttr if is_float(element) else ir.IntegerAttr).get(
            type_of(element), float(number) if is_float(element) else int(number)
        )
        if lanes:
            attribute = ir.DenseElementsAttr.get_splat(type_of(element, lanes), attribute)
        with ir.InsertionPoint.at_block_begin(frame.block):
            frame.constants[key] = op("arith.constant", type_of(element, lanes), value=attribute)
    return frame.constants[key]


@dataclass(frozen=True, eq=False)
class Index:
    """`base + offset`. The constant stays apart, so that it ends up in an addressing mode."""

    base: Value
    offset: int = 0

    def __add__(self, other: "Ix") -> "Index":
        if isinstance(other, Size):
            other = _index_of(other)
        if isinstance(other, int):
            return Index(self.base, self.offset + other)
        return Index(_binary("addi", self.base, other.base), self.offset + other.offset)

    def __mul__(self, other: "Ix") -> "Ix":
        if isinstance(other, Index | Size):
            return Index(_binary("muli", value_of(self), value_of(other)))
        if other in (0, 1):
            return self if other else 0
        return Index(_binary("muli", self.base, value_of(other)), self.offset * other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: "Ix") -> "Ix":
        if not isinstance(other, Index):
            return self + -other
        if other.base is self.base:
            return self.offset - other.offset
        return Index(_binary("subi", self.base, other.base), self.offset - other.offset)

    def __rsub__(self, other: int) -> "Index":
        return Index(_binary("subi", value_of(other - self.offset), self.base))

    def __floordiv__(self, divisor: "Ix") -> "Index":
        """Of a number that is not negative."""
        if divisor == 1:
            return self
        return Index(_binary("divui", value_of(self), value_of(divisor)))

    def __rfloordiv__(self, dividend: int) -> "Index":
        return run_time(dividend) // self

    def __rmod__(self, dividend: int) -> "Ix":
        return run_time(dividend) % self

    def __mod__(self, divisor: "Ix") -> "Ix":
        return 0 if divisor == 1 else Index(_binary("remui", value_of(self), value_of(divisor)))


Ix = int | Index
Condition = bool | Value


def _binary(name: str, a: Value, b: Value) -> Value:
    return op(f"arith.{name}", a.type, a, b)


def _index_of(size: Size) -> Index:
    terms = (
        reduce(_times, [*map(_factor, product), *[value_of(n)] * (n != 1)])
        for product, n in size.terms.items()
        if product
    )
    return Index(reduce(lambda a, b: _binary("addi", a, b), terms), size.terms.get((), 0))


def _times(a: Value, b: Value) -> Value:
    return _binary("muli", a, b)


def _factor(factor: Unknown | Quotient) -> Value:
    if isinstance(factor, Unknown):
        return current_frame().value_named(factor.name)
    dividend, divisor = value_of(factor.dividend), factor.divisor
    if divisor & (divisor - 1):
        return _binary("floordivsi", dividend, value_of(divisor))
    return _binary("shrsi", dividend, value_of(divisor.bit_length() - 1))


def value_of(index: Ix) -> Value:
    if isinstance(index, Size):
        index = _index_of(index)
    if isinstance(index, int):
        return constant(index, "index")
    return _binary("addi", index.base, value_of(index.offset)) if index.offset else index.base


def run_time(index: Ix) -> Index:
    return index if isinstance(index, Index) else Index(value_of(index))


def as_size(index: Ix, name: str, typical: int) -> int:
    """An index as an unknown of this name, which can stand among the facts of a routine."""
    if not isinstance(index, Index):
        return index
    current_frame().named[name] = value_of(index)
    return unknown(name, typical)


def opaque(index: Ix) -> Ix:
    """The same number, which LLVM cannot follow through a loop.

    It would search long for pointers to keep for dozens of addresses, and find worse ones.
    """
    if isinstance(index, int) or not current_frame().pipeline.has_intrinsics:
        return index
    number = op("arith.index_cast", type_of("i64"), value_of(index))
    hidden = llvm.inline_asm(number.type, [number], "", "=r,0")
    return Index(op("arith.index_cast", type_of("index"), hidden))


def least(a: Ix, b: Ix) -> Ix:
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return Index(_binary("minsi", value_of(a), value_of(b)))


def most(a: Ix, b: Ix) -> Ix:
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return Index(_binary("maxsi", value_of(a), value_of(b)))


def is_less(a: Ix, b: Ix) -> Condition:
    if isinstance(a, int) and isinstance(b, int):
        return a < b
    return op("arith.cmpi", type_of("i1"), value_of(a), value_of(b), predicate=integer(2))


def is_equal(a: Ix, b: Ix) -> Condition:
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    return op("arith.cmpi", type_of("i1"), value_of(a), value_of(b), predicate=integer(0))


def negated(condition: Condition) -> Condition:
    if isinstance(condition, bool):
        return not condition
    return _binary("xori", condition, constant(1, "i1"))


def are_positive(*sizes: Ix) -> Condition:
    return reduce(both, (is_less(0, size) for size in sizes), True)


def both(a: Condition, b: Condition) -> Condition:
    if isinstance(a, bool) or isinstance(b, bool):
        return (b if a else False) if isinstance(a, bool) else (a if b else False)
    return _binary("andi", a, b)


def choose(condition: Condition, yes: Ix, no: Ix) -> Ix:
    if isinstance(condition, bool) or yes == no:
        return no if condition is False else yes
    return Index(op("arith.select", type_of("index"), condition, value_of(yes), value_of(no)))


def loop(start: Ix, stop: Ix, step: Ix = 1) -> Iterator[Ix]:
    """`for i in loop(0, n): ...` emits one loop. One known to run once emits only its body."""
    is_static = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
    if is_static and start + step >= stop:  # type: ignore[operator]
        yield from range(start, stop, step)  # type: ignore[arg-type]
        return
    emitted = scf.ForOp(value_of(start), value_of(stop), value_of(step))
    with ir.InsertionPoint(emitted.body):
        yield Index(emitted.induction_variable)
        scf.YieldOp([])


def fold(
    start: Ix, stop: Ix, step: int, carried: Values, body: Callable[[Ix, Values], Values]
) -> Values:
    """A loop that carries values in registers from one trip to the next."""
    if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
        return body(start, carried) if start < stop else carried
    emitted = scf.ForOp(value_of(start), value_of(stop), value_of(step), carried)
    with ir.InsertionPoint(emitted.body):
        scf.YieldOp(body(Index(emitted.induction_variable), list(emitted.inner_iter_args)))
    return list(emitted.results)


def when(condition: Condition) -> Iterator[None]:
    """`for _ in when(c): ...` emits a branch, or settles it now if it can."""
    if isinstance(condition, bool):
        yield from [None] * condition
        return
    with ir.InsertionPoint(scf.IfOp(condition).then_block):
        yield
        scf.YieldOp([])


def either(condition: Condition, yes: Callable[[], Values], no: Sequence[Value]) -> Values:
    return branch_of(condition, [value.type for value in no], yes, lambda: list(no))


def branch_of(
    condition: Condition, types: list[ir.Type], yes: Callable[[], Values], no: Callable[[], Values]
) -> Values:
    if isinstance(condition, bool):
        return yes() if condition else no()
    branch = scf.IfOp(condition, types, has_else=True)
    for block, values in ((branch.then_block, yes), (branch.else_block, no)):
        with ir.InsertionPoint(block):
            scf.YieldOp(values())
    return list(branch.results)
