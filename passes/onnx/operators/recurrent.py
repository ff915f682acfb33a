"""RNN, GRU and LSTM. The products with the input are one matrix product before the loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tilestep.passes.onnx.language.broadcasting import astype, pointwise
from tilestep.passes.onnx.language.control import repeat
from tilestep.passes.onnx.language.elements import I64, Refusal, arithmetic_type
from tilestep.passes.onnx.language.loops import compute, full
from tilestep.passes.onnx.language.scalars import Scalar, Size, apply, cast, clamp, lift, where
from tilestep.passes.onnx.language.tensors import Tensor, conform
from tilestep.passes.onnx.language.views import cut, insert, reshape, stack, take, transpose
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, operator
from tilestep.passes.onnx.operators.activations import ACTIVATIONS, Activation
from tilestep.passes.onnx.operators.attention import product_as
from tilestep.passes.onnx.operators.gathers import sequence_lengths
from tilestep.passes.onnx.operators.products import matmul

GateFunction = Callable[[Scalar], Scalar]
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


def _weights(
    node: OnnxNode, position: int, count: int, rows: Size, columns: Size
) -> list[_Weights]:
    """For each direction."""
    if node.kind in _KINDS:
        stacked = conform(node[position], [count, columns, rows], _MISFIT)
        return [_Weights(transpose(take(stacked, 0, i), [1, 0])) for i in range(count)]
    parts = (
        conform(node[position], [count, rows, columns], _MISFIT),
        node[2 * position + 6],
        node[2 * position + 7],
    )
    return [_Weights(*(take(part, 0, i) for part in parts)) for i in range(count)]


@operator(*_KINDS)
@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def recurrent(node: OnnxNode) -> tuple[Tensor, ...]:
    node.ignore("output_sequence")
    cell, gates, state_count, usual = _KINDS[node.kind.removeprefix("DynamicQuantize")]
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    is_batch_first = node.choice("layout", 0, 1)

    def by_time(x: Tensor) -> Tensor:
        return transpose(x, [1, 0, 2]) if is_batch_first else x

    x, count = by_time(node[0]), len(backwards)
    hidden = node.get("hidden_size", node[2].shape[-1 if node.kind in _KINDS else 1])
    dtype, state_shape = arithmetic_type(x.dtype), [count, x.shape[1], hidden]
    weights = _weights(
        node, 1, count, node[1].shape[-1 if node.kind in _KINDS else 1], gates * hidden
    )
    feedback = _weights(node, 2, count, hidden, gates * hidden)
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
        sums = weights[number].times(x, 0, gates * hidden)
        own = _Direction(
            node,
            number,
            hidden,
            feedback[number],
            state_bias,
            functions[number * len(usual) :],
        )
        states = [astype(take(start, 0, number), dtype) for start in starts]
        runs.append(
            _run(cell, own, pointwise(lambda a, b: a + b, sums, input_bias), states, is_backward)
        )
    outputs, *finals = zip(*runs, strict=True)
    y = stack(outputs, 1)
    return transpose(y, [2, 0, 1, 3]) if is_batch_first else y, *(
        by_time(stack(f, 0)) for f in finals
    )


def _run(
    cell: CellStep, own: _Direction, inputs: Tensor, start: list[Tensor], is_backward: bool
) -> list[Tensor]:
    """The output of each step, then the last states. Past its length a sequence rests."""
    (steps, batch, _), lengths = inputs.shape, own.node.optional(4)
    lengths = lengths and sequence_lengths(lengths, batch, steps)

    def lasts(n: Scalar, time: Size) -> Scalar:
        return lift(True) if lengths is None else cast(lengths[n], I64) > time

    def step(trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
        (outputs, *old), time = carried, steps - 1 - trip if is_backward else trip
        now = take(inputs, 0, time)
        new = cell(own, lambda n, gate, j: now[n, gate * own.hidden + j], old)
        output = compute([1, *new[0].shape], lambda _, n, j: where(lasts(n, time), new[0][n, j], 0))
        kept = (
            compute(a.shape, lambda n, j, a=a, b=b: where(lasts(n, time), a[n, j], b[n, j]))
            for a, b in zip(new, old, strict=True)
        )
        return [insert(output, outputs, [time, 0, 0]), *kept]

    blank = full([steps, batch, own.hidden], 0, inputs.dtype)
    outputs, *last = repeat(steps, [blank, *start], step)
    return [
        outputs,
        *(compute(x.shape, lambda n, j, x=x: where(lasts(n, 0), x[n, j], 0)) for x in last),
    ]
