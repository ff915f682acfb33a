"""RNN, GRU and LSTM. The products with the input are one matrix product before the loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tilestep.passes.onnx.language.broadcasting import astype, pointwise
from tilestep.passes.onnx.language.control import repeat
from tilestep.passes.onnx.language.elements import I64, Refusal, arithmetic_type
from tilestep.passes.onnx.language.loops import compute, full
from tilestep.passes.onnx.language.scalars import Scalar, Size, apply, cast, clamp, lift, where
from tilestep.passes.onnx.language.tensors import Tensor, conform, empty
from tilestep.passes.onnx.language.views import cut, insert, reshape, stack, take, transpose
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, operator
from tilestep.passes.onnx.operators.activations import ACTIVATIONS, Activation
from tilestep.passes.onnx.operators.attention import product_as
from tilestep.passes.onnx.operators.gathers import picked, sequence_lengths
from tilestep.passes.onnx.operators.products import matmul
from tilestep.passes.onnx.operators.reductions import reduced

GateFunction = Callable[[Scalar], Scalar]
_QUANTISED = "DynamicQuantizeLSTM"
_MISFIT = "its weights or states do not fit its hidden_size and direction"
_KNOWN = {name.lower(): activation for name, activation in ACTIVATIONS.items()} | {
    "affine": Activation(lambda x, a, b: x * a + b, {"alpha": 1, "beta": 0}),
    "scaledtanh": Activation(lambda x, a, b: apply("tanh", x * b) * a, {"alpha": 1, "beta": 1}),
}


@dataclass(frozen=True)
class _Weights:
    """With a scale and a zero point they are steps, and their factor is rounded to steps too."""

    matrix: Tensor  # a row for each element of the factor
    scale: Tensor | None = None
    zero: Tensor | None = None

    def times(self, x: Tensor, start: Size, columns: Size) -> Tensor:
        matrix = cut(self.matrix, 1, start, columns)
        if self.scale is None:
            return matmul(x, matrix)
        return product_as("DynamicQuantizeMatMul", x, matrix, self.scale, self.zero)


@dataclass(frozen=True)
class _Direction:
    node: OnnxNode
    number: int
    hidden: Size
    weights: _Weights  # of the state
    bias: Tensor  # that belongs to the state's product
    functions: Sequence[GateFunction]

    def product(self, state: Tensor, first: int, gates: int) -> Callable[..., Scalar]:
        """Reads the state's product with some gates' weights, by sample, gate and unit."""
        start = first * self.hidden
        sums = self.weights.times(state, start, gates * self.hidden)
        return lambda n, gate, j: (
            sums[n, gate * self.hidden + j - start] + self.bias[gate * self.hidden + j]
        )

    def gate(self, function: int, value: Scalar) -> Scalar:
        limit = self.node.get("clip", None)
        return self.functions[function](value if limit is None else clamp(value, -limit, limit))


# From the input's share of the gates, and the states, to the next states.
CellStep = Callable[[_Direction, Callable[..., Scalar], list[Tensor]], list[Tensor]]


def _plain_cell(
    own: _Direction, given: Callable[..., Scalar], states: list[Tensor]
) -> list[Tensor]:
    fed = own.product(states[0], 0, 1)
    return [compute(states[0].shape, lambda n, j: own.gate(0, given(n, 0, j) + fed(n, 0, j)))]


def _gated_cell(
    own: _Direction, given: Callable[..., Scalar], states: list[Tensor]
) -> list[Tensor]:
    (h,), resets_late = states, own.node.get("linear_before_reset", 0)
    fed = own.product(h, 0, 2)
    keep, reset = (
        compute(h.shape, lambda n, j, g=gate: own.gate(0, given(n, g, j) + fed(n, g, j)))
        for gate in range(2)
    )
    last = own.product(h if resets_late else pointwise(lambda a, b: a * b, reset, h), 2, 1)

    def element(n: Scalar, j: Scalar) -> Scalar:
        recalled = last(n, 2, j) * reset[n, j] if resets_late else last(n, 2, j)
        return (1 - keep[n, j]) * own.gate(1, given(n, 2, j) + recalled) + keep[n, j] * h[n, j]

    return [compute(h.shape, element)]


def _memory_cell(
    own: _Direction, given: Callable[..., Scalar], states: list[Tensor]
) -> list[Tensor]:
    """ONNX orders the gates: input, output, forget, cell."""
    (h, c), peepholes = states, own.node.optional(7)
    peepholes = peepholes and reshape(take(peepholes, 0, own.number), [3, own.hidden])
    fed, is_coupled = own.product(h, 0, 4), own.node.get("input_forget", 0)

    def gate(number: int, n: Scalar, j: Scalar, seen: Tensor) -> Scalar:
        value = given(n, number, j) + fed(n, number, j)
        return own.gate(
            0, value if peepholes is None else value + peepholes[number, j] * seen[n, j]
        )

    def remembered(n: Scalar, j: Scalar) -> Scalar:
        enters = gate(0, n, j, c)
        stays = 1 - enters if is_coupled else gate(2, n, j, c)
        return stays * c[n, j] + enters * own.gate(1, given(n, 3, j) + fed(n, 3, j))

    memory = compute(c.shape, remembered)
    return [
        compute(h.shape, lambda n, j: gate(1, n, j, memory) * own.functions[2](memory[n, j])),
        memory,
    ]


# For each: its cell, its number of gates, its number of states, and its usual activations.
_KINDS: dict[str, tuple[CellStep, int, int, list[str]]] = {
    "RNN": (_plain_cell, 1, 1, ["Tanh"]),
    "GRU": (_gated_cell, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": (_memory_cell, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


def _functions(node: OnnxNode, usual: list[str]) -> Iterator[GateFunction]:
    """Each activation that has a parameter takes the next of that list."""
    given = {name: iter(node.get(f"activation_{name}", [])) for name in ("alpha", "beta")}
    for name in node.get("activations", usual):
        if (activation := _KNOWN.get(name.lower())) is None:
            raise Refusal(f"its attribute activations names {name!r}, which is not supported")
        values = [next(given[own], default) for own, default in activation.parameters.items()]
        yield lambda x, f=activation.function, values=values: f(x, *values)  # type: ignore[misc]


def _weights(node: OnnxNode, position: int, count: int, columns: Size) -> list[_Weights]:
    """For each direction."""
    stacked = node[position] if node.kind == _QUANTISED else transpose(node[position], [0, 2, 1])
    parts = [conform(stacked, [count, stacked.shape[1], columns], _MISFIT)]
    parts += [node[2 * position + 6], node[2 * position + 7]] if node.kind == _QUANTISED else []
    return [_Weights(*(take(part, 0, i) for part in parts)) for i in range(count)]


def _in_step(x: Tensor, lengths: Tensor, *, is_backward: bool, stop: Size) -> Tensor:
    """Each sequence may be reversed within its length. From `stop` on, its first step repeats."""

    def place(time: Scalar, n: Scalar) -> Scalar:
        length = cast(lengths[n], I64)
        own = where((time < length) & is_backward, length - 1 - time, where(time < stop, time, 0))
        return own * x.shape[1] + n

    return picked(reshape(x, [x.shape[0] * x.shape[1], x.shape[2]]), 0, compute(x.shape[:2], place))


@operator(*_KINDS)
@operator(_QUANTISED, domain=MICROSOFT)
def recurrent(node: OnnxNode) -> tuple[Tensor, ...]:
    node.ignore("output_sequence")
    cell, gates, state_count, usual = _KINDS["LSTM" if node.kind == _QUANTISED else node.kind]
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    is_batch_first = node.choice("layout", 0, 1)

    def by_time(x: Tensor) -> Tensor:
        return transpose(x, [1, 0, 2]) if is_batch_first else x

    x, count = by_time(node[0]), len(backwards)
    hidden = node.get("hidden_size", node[2].shape[1 if node.kind == _QUANTISED else -1])
    dtype, state_shape = arithmetic_type(x.dtype), [count, x.shape[1], hidden]
    weights, feedback = (_weights(node, position, count, gates * hidden) for position in (1, 2))
    lengths = node.optional(4) and sequence_lengths(node[4], x.shape[1], x.shape[0])
    biases = node.optional(3) or full([count, 2 * gates * hidden], 0, dtype)
    biases = reshape(biases, [count, 2, gates * hidden])
    starts = [
        full(state_shape, 0, dtype)
        if given is None
        else conform(by_time(given), state_shape, _MISFIT)
        for given in map(node.optional, range(5, 5 + state_count))
    ]
    functions, runs = list(_functions(node, usual * count)), []
    for number, is_backward in enumerate(backwards):
        input_bias, state_bias = (take(take(biases, 0, number), 0, half) for half in range(2))
        own = _Direction(
            node, number, hidden, feedback[number], state_bias, functions[number * len(usual) :]
        )
        states = [astype(take(start, 0, number), dtype) for start in starts]
        inputs, turn = x, None
        if lengths and node.kind == _QUANTISED:
            # The rows of a product share one scale, so they must meet as they do in ONNX Runtime.
            turn = partial(_in_step, lengths=lengths, is_backward=is_backward)
            inputs = turn(x, stop=cast(reduced("maximum", lengths, [True]).only(), I64))
        sums = pointwise(
            lambda a, b: a + b, weights[number].times(inputs, 0, gates * hidden), input_bias
        )
        y, *lasts = _run(cell, own, sums, states, lengths, is_backward=is_backward and not turn)
        runs.append([turn(y, stop=x.shape[0]) if turn and is_backward else y, *lasts])
    outputs, *finals = zip(*runs, strict=True)
    y = stack(outputs, 1)
    return transpose(y, [2, 0, 1, 3]) if is_batch_first else y, *(
        by_time(stack(f, 0)) for f in finals
    )


def _run(
    cell: CellStep,
    own: _Direction,
    inputs: Tensor,
    start: list[Tensor],
    lengths: Tensor | None,
    *,
    is_backward: bool,
) -> list[Tensor]:
    """The output of each step, then the last states. Past its length a sequence rests."""
    steps, batch, _ = inputs.shape

    def lasts(n: Scalar, time: Size) -> Scalar:
        return lift(True) if lengths is None else cast(lengths[n], I64) > time

    def step(trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
        (outputs, *old), time = carried, steps - 1 - trip if is_backward else trip
        now = take(inputs, 0, time)
        fed, h = list(old), old[0]
        if lengths and own.weights.scale:  # a sequence that has ended adds nothing to the range
            fed[0] = compute(h.shape, lambda n, j: where(lasts(n, time - 1), h[n, j], 0))
        new = cell(own, lambda n, gate, j: now[n, gate * own.hidden + j], fed)
        output = compute(h.shape, lambda n, j: where(lasts(n, time), new[0][n, j], 0))
        kept = (
            compute(a.shape, lambda n, j, a=a, b=b: where(lasts(n, time), a[n, j], b[n, j]))
            for a, b in zip(new, old, strict=True)
        )
        return [insert(reshape(output, [1, *h.shape]), outputs, [time, 0, 0]), *kept]

    blank = empty([steps, batch, own.hidden], inputs.dtype)
    outputs, *last = repeat(steps, [blank, *start], step)
    return [
        outputs,
        *(compute(x.shape, lambda n, j, x=x: where(lasts(n, 0), x[n, j], 0)) for x in last),
    ]
