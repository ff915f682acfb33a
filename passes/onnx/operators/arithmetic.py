"""Elementwise arithmetic, comparisons, logic and casts."""

from collections.abc import Callable
from functools import partial, reduce

from tilestep.passes.onnx.language.broadcasting import astype, broadcast_shapes, pointwise
from tilestep.passes.onnx.language.control import branch
from tilestep.passes.onnx.language.elements import BOOL, F32, U8, Refusal, is_float, scalar_type
from tilestep.passes.onnx.language.loops import holds_for_all, require_all
from tilestep.passes.onnx.language.scalars import Scalar, apply, cast, divide, equal, total, where
from tilestep.passes.onnx.language.tensors import Tensor, relabel
from tilestep.passes.onnx.language.views import reshape
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.elementary import (
    elementary,
    exp_minus_one,
    has_short_quotient,
    log_of_one_plus,
    power,
    short_remainder,
)

_NAMED_ALIKE = (
    "Exp Log Sqrt Floor Ceil Round Erf Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh"
)


FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    **{name: partial(elementary, name.lower()) for name in _NAMED_ALIKE.split()},
    "Log1p": log_of_one_plus,
    "Expm1": exp_minus_one,
    "Abs": lambda x: x if x.dtype.kind == "u" else apply("abs", x),
    "Neg": lambda x: -x,
    "Reciprocal": lambda x: 1 / x,
    "Sign": lambda x: where(x > 0, 1, where(x < 0, cast(-1, x.dtype), x)),
    "IsNaN": lambda x: apply("unequal", x, x),
    "Not": lambda x: ~x,
    "BitwiseNot": lambda x: ~x,
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Equal": equal,
    "Less": lambda a, b: a < b,
    "Greater": lambda a, b: a > b,
    "LessOrEqual": lambda a, b: a <= b,
    "GreaterOrEqual": lambda a, b: a >= b,
    **{
        prefix + name: partial(apply, name.lower())
        for prefix in ("", "Bitwise")
        for name in ("And", "Or", "Xor")
    },
    "Where": where,
    "Sum": lambda *terms: total(terms),
    "Mean": lambda *terms: total(terms) / len(terms),
    "Max": lambda *terms: reduce(partial(apply, "maximum"), terms),
    "Min": lambda *terms: reduce(partial(apply, "minimum"), terms),
}


def _operands(node: OnnxNode) -> list[Tensor]:
    """Before opset 7, an attribute said where the second operand's axes start."""
    operands = node.tensors()
    if node.get("broadcast", 0) and (axis := node.get("axis", None)) is not None:
        a, b = operands
        operands[1] = reshape(b, [*b.shape, *[1] * (a.rank - axis % a.rank - b.rank)])
    return operands


@operator(*FUNCTIONS)
def elementwise(node: OnnxNode) -> Tensor:
    return pointwise(FUNCTIONS[node.kind], *_operands(node))


def _dividing(divisors: Tensor) -> Tensor:
    if not is_float(divisors.dtype):
        require_all(divisors, lambda n: ~equal(n, 0), "it divides an integer by zero")
    return divisors


@operator("Div")
def quotient(node: OnnxNode) -> Tensor:
    dividends, divisors = _operands(node)
    return pointwise(lambda a, b: a / b, dividends, _dividing(divisors))


@operator("Pow")
def raised(node: OnnxNode) -> Tensor:
    return pointwise(power, *_operands(node), dtype=node[0].dtype)


@operator("Mod")
def modulo(node: OnnxNode) -> Tensor:
    truncates = node.get("fmod", 0)

    def remainder(method: Callable[[Scalar, Scalar], Scalar], a: Scalar, b: Scalar) -> Scalar:
        rest = method(a, b)
        if truncates or a.dtype.kind == "u":
            return rest
        moved = where(apply("unequal", rest, 0) & ~equal(rest < 0, b < 0), rest + b, rest)
        return apply("copysign", moved, b) if is_float(a.dtype) else moved

    def by(method: Callable[[Scalar, Scalar], Scalar]) -> list[Tensor]:
        return [pointwise(partial(remainder, method), node[0], _dividing(node[1]))]

    slowly = partial(by, partial(divide, "remainder"))
    if node[0].dtype != F32 or (node[0].known is not None and node[1].known is not None):
        return slowly()[0]
    are_short = holds_for_all(pointwise(has_short_quotient, node[0], node[1]), lambda flag: flag)
    shape = broadcast_shapes(node[0].shape, node[1].shape)
    return relabel(branch(are_short, partial(by, short_remainder), slowly)[0], shape)


@operator("BitShift")
def bit_shift(node: OnnxNode) -> Tensor:
    name = f"shift_{node.choice('direction', 'LEFT', 'RIGHT').lower()}"

    def shifted(x: Scalar, count: Scalar) -> Scalar:
        bits = 8 * x.dtype.itemsize
        fits = (count >= 0) & (count < bits)
        keeps_sign = name == "shift_right" and x.dtype.kind == "i"
        moved = apply(name, x, where(fits, count, bits - 1))
        return moved if keeps_sign else where(fits, moved, 0)

    return pointwise(shifted, node[0], node[1])


@operator("IsInf")
def is_infinite(node: OnnxNode) -> Tensor:
    above, below = (bool(node.get(f"detect_{sign}", 1)) for sign in ("positive", "negative"))
    infinity = float("inf")
    return pointwise(lambda x: equal(x, infinity) & above | equal(x, -infinity) & below, node[0])


@operator("Cast", "CastLike")
def convert(node: OnnxNode) -> Tensor:
    dtype = node.dtype("to") if node.kind == "Cast" else node[1].dtype
    for each in (node[0].dtype, dtype):
        scalar_type(each)
    node.ignore("saturate", "round_mode")  # they concern 8-bit floats alone
    return astype(node[0], dtype)


@operator("BitCast")
def bit_cast(node: OnnxNode) -> Tensor:
    x, dtype = node[0], node.dtype("to")
    if dtype.itemsize != x.dtype.itemsize or dtype == BOOL != x.dtype:
        raise Refusal(f"it cannot read the bits of {x.dtype.name} as {dtype.name}")
    x = astype(x, U8) if x.dtype == BOOL else x
    if x.array is not None:
        return Tensor(x.shape, dtype, known=x.array.view(dtype))
    return pointwise(lambda v: Scalar("bitcast", dtype, [cast(v, x.dtype)]), x, dtype=dtype)
