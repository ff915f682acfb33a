"""Emits a formula on scalars, in the few ops that every API has and computes alike."""

from collections.abc import Callable, Mapping
from functools import partial

from tilestep.passes.mlir.kernels.arithmetic import (
    Test,
    add,
    at_most,
    compare,
    divide,
    fma,
    multiply,
    polynomial,
    select,
    square_root,
    subtract,
)
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    fold,
    integer,
    op,
    type_of,
)
from tilestep.passes.mlir.kernels.functions import erf, reciprocal, tanh
from tilestep.passes.mlir.kernels.long_sums import in_stretches, stretches_for
from tilestep.schedules.elements import LONGEST_PLAIN_SUM
from tilestep.schedules.formula import Formula, Step


def emit_formula(
    formula: Formula,
    read: Callable[[int], Value],
    result: int = -1,
    known: Mapping[int, Value] | None = None,
) -> Value:
    """The value of one step. Only what that needs is emitted, and no step that is `known`."""
    values, result = dict(known or {}), result % len(formula)
    needed = {result}
    for position in range(result, -1, -1):
        if position in needed and position not in values:
            needed.update(formula[position].args)
    for position in sorted(needed - values.keys()):
        step = formula[position]
        if step.op == "input":
            values[position] = read(int(step.literal))
        else:
            values[position] = _emit_step(step, [values[arg] for arg in step.args])
    return values[result]


def emit_lanes(formula: Formula, loaded: Mapping[int, Values], count: int) -> Values:
    """The formula on each lane of its inputs, which are pieces."""
    lanes = ({i: values[lane] for i, values in loaded.items()} for lane in range(count))
    return [emit_formula(formula, lane.__getitem__) for lane in lanes]


def _emit_step(step: Step, args: list[Value]) -> Value:
    if step.op == "const":
        return constant(step.number, step.type)
    if step.op in _EXPANDED:
        return _EXPANDED[step.op](*args)
    literal = {"predicate": integer(int(step.literal))} if step.op.startswith("arith.cmp") else {}
    return op(step.op, type_of(step.type), *args, **literal)


def number(value: float) -> Value:
    return constant(value, "f32")


def _extreme(predicate: Test, keeps_nan: bool) -> Callable[[Value, Value], Value]:
    def extreme(a: Value, b: Value) -> Value:
        tested = a if keeps_nan else b
        tests = compare(predicate, a, b), compare(Test.UNORDERED, tested, tested)
        return select(op("arith.ori", type_of("i1"), *tests), a, b)

    return extreme


def reduction(
    kind: str, trips: int, terms: int, start: Values, body: Callable[[Ix, Values], Values]
) -> Values:
    """A loop whose trips each take so many terms. A long sum goes in stretches."""
    is_long = kind == "sum" and trips * terms > LONGEST_PLAIN_SUM
    return in_stretches(
        trips,
        stretches_for(trips, terms) if is_long else [],
        start,
        lambda first, count, sums: fold(first, first + count, 1, sums, body),
        start,
    )


def _exp(x: Value) -> Value:
    return op("math.exp", x.type, at_most(x, 88))


def _log(x: Value) -> Value:
    """Near 1 the hardware's has an absolute error. There it is 2 artanh((x - 1) / (x + 1))."""
    ratio = divide(subtract(x, number(1)), add(x, number(1)))
    series = polynomial(multiply(ratio, ratio), 2, 2 / 3, 2 / 5, 2 / 7, 2 / 9, 2 / 11)
    is_near = compare(Test.LESS, op("math.absf", x.type, ratio), number(0.25))
    return select(is_near, multiply(ratio, series), op("math.log", x.type, x))


COMBINE = {"sum": add, "max": _extreme(Test.GREATER, True), "min": _extreme(Test.LESS, True)}
_EXPANDED: dict[str, Callable[..., Value]] = {
    "arith.maximumf": COMBINE["max"],
    "arith.minimumf": COMBINE["min"],
    "arith.maxnumf": _extreme(Test.GREATER, False),
    "arith.minnumf": _extreme(Test.LESS, False),
    "vector.fma": fma,
    "math.rsqrt": lambda x: reciprocal(square_root(x)),
    "math.tanh": partial(tanh, exp=_exp),
    "math.erf": erf,
    "math.log": _log,
}
