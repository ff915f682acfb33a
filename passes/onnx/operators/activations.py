"""Activations.

A layer's records are kept under the formula of its epilogue. To spell one of these in another way
makes users' recorded layers borrow their schedules, rather than find them.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.elements import BOOL, is_float
from tilestep.passes.onnx.language.loops import full
from tilestep.passes.onnx.language.scalars import Operand, Scalar, apply, cast, lift, where
from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.elementary import log_of_one_plus


def relu(x: Scalar) -> Scalar:
    return where(apply("greater_or_nan", x, 0), x, 0)


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (apply("exp", -x) + 1)


def clip(x: Scalar, low: Operand | None, high: Operand | None) -> Scalar:
    """A NaN stays, and `high` wins over a larger `low`. Each end is one instruction on x86."""
    if not is_float(x.dtype):
        x = x if low is None else where(x < low, low, x)
        return x if high is None else where(x > high, high, x)
    for test, bound in (("at_least_or_nan", low), ("at_most_or_nan", high)):
        if bound is not None:
            x = where(apply(test, x, bound), x, bound)
    return x


def gelu(x: Scalar) -> Scalar:
    return x * ((apply("erf", x / math.sqrt(2)) + 1) * 0.5)


def gelu_by_tanh(x: Scalar) -> Scalar:
    inner = (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)
    return x * ((apply("tanh", inner) + 1) * 0.5)


def _above_zero(x: Scalar) -> Scalar:
    return where(apply("greater", 0, x), 0, x)


def _below_zero(x: Scalar) -> Scalar:
    return where(apply("less", 0, x), 0, x)


def _hard_sigmoid(x: Scalar, alpha: float, beta: float) -> Scalar:
    line = x * alpha + beta
    return _above_zero(where(apply("less", 1, line), 1, line))


def _hard_swish(x: Scalar) -> Scalar:
    raised = relu(x + 3)
    return where(raised < 6, raised, 6) / 6 * x


def _softplus(x: Scalar) -> Scalar:
    return relu(x) + log_of_one_plus(apply("exp", -apply("abs", x)))


def _elu(x: Scalar, alpha: float) -> Scalar:
    positive, bent = _above_zero(x), apply("exp", _below_zero(x)) - 1
    return positive + (bent if alpha == 1 else bent * alpha)


def _shrink(x: Scalar, bias: float, lambd: float) -> Scalar:
    value = x if x.dtype.kind == "f" else cast(x, lift(bias).dtype)
    return where(value < -lambd, value + bias, where(value > lambd, value - bias, 0))


@dataclass(frozen=True)
class Activation:
    function: Callable[..., Scalar]
    parameters: Mapping[str, float] = field(default_factory=dict)  # with their defaults


ACTIVATIONS = {
    "Relu": Activation(relu),
    "Sigmoid": Activation(sigmoid),
    "Tanh": Activation(partial(apply, "tanh")),
    "LeakyRelu": Activation(lambda x, a: _above_zero(x) + _below_zero(x) * a, {"alpha": 0.01}),
    "ThresholdedRelu": Activation(lambda x, a: where(x > a, x, 0), {"alpha": 1}),
    "HardSigmoid": Activation(_hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": Activation(_hard_swish),
    "Elu": Activation(_elu, {"alpha": 1}),
    "Celu": Activation(
        lambda x, a: _above_zero(x) + _below_zero((apply("exp", x / a) - 1) * a), {"alpha": 1}
    ),
    "Selu": Activation(
        lambda x, a, gamma: _elu(x, a) * gamma,
        {"alpha": 1.6732632423543772, "gamma": 1.05070098735548},
    ),
    "Softplus": Activation(_softplus),
    "Softsign": Activation(lambda x: x / (apply("abs", x) + 1)),
    "Mish": Activation(lambda x: x * apply("tanh", _softplus(x))),
    "Swish": Activation(lambda x, a: x * sigmoid(x if a == 1 else x * a), {"alpha": 1}),
    "Shrink": Activation(_shrink, {"bias": 0, "lambd": 0.5}),
}


def activated(kind: str, node: OnnxNode, x: Tensor) -> Tensor:
    activation = ACTIVATIONS[kind]
    values = [float(node.get(name, default)) for name, default in activation.parameters.items()]
    return pointwise(lambda value: activation.function(value, *values), x, dtype=x.dtype)


@operator(*ACTIVATIONS)
def activate(node: OnnxNode) -> Tensor:
    return activated(node.kind, node, node[0])


@operator("Gelu")
def gaussian_unit(node: OnnxNode) -> Tensor:
    is_exact = node.choice("approximate", "none", "tanh") == "none"
    return pointwise(gelu if is_exact else gelu_by_tanh, node[0], dtype=node[0].dtype)


@operator("PRelu")
def parametric_relu(node: OnnxNode) -> Tensor:
    x, slope = node[0], node[1]
    return pointwise(lambda v, a: where(v < 0, v * a, v), x, slope, dtype=x.dtype)


@operator("Clip")
def clip_between(node: OnnxNode) -> Tensor:
    bounds = [node.parameter(name, position) for position, name in ((1, "min"), (2, "max"))]
    low, high = (None if bound is None else bound.only() for bound in bounds)

    def clipped(x: Scalar) -> Scalar:
        return clip(x, *(None if bound is None else cast(bound, x.dtype) for bound in (low, high)))

    return pointwise(clipped, node[0], dtype=node[0].dtype)


@operator("Dropout")
def dropout(node: OnnxNode) -> tuple[Tensor, Tensor]:
    """One that may be in training mode is a random operator, and never comes here."""
    node.ignore("ratio", "seed", "is_test")
    x = node[0]
    return x, full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)
