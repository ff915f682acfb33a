"""If, Loop and Scan."""

from collections.abc import Sequence

from tilestep.passes.onnx.language.control import branch, repeat, repeat_while
from tilestep.passes.onnx.language.elements import BOOL, I64, Refusal
from tilestep.passes.onnx.language.scalars import Scalar, Size, lift
from tilestep.passes.onnx.language.tensors import Tensor, conform, listed
from tilestep.passes.onnx.language.views import cut, move_axis, take
from tilestep.passes.onnx.node import OnnxNode, Value, axis_of, operator


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != len(values):
        raise Refusal("it passes on a sequence or an optional, which only a constant branch may")
    return tensors


@operator("If")
def choose(node: OnnxNode) -> tuple[Value, ...]:
    condition, yes, no = node[0].only(), node.get("then_branch"), node.get("else_branch")
    if condition.op == "constant":
        return tuple(yes([]) if condition else no([]))
    return tuple(branch(condition, lambda: _tensors(yes([])), lambda: _tensors(no([]))))


@operator("Loop")
def loop(node: OnnxNode) -> tuple[Tensor, ...]:
    """Without a condition input it starts as true. ONNX Runtime still obeys the body's."""
    body, most, first = node.get("body"), node.optional(0), node.optional(1)

    def counters(condition: Scalar, trip: Size) -> list[Tensor]:
        goes_on = condition & (most is None or most.only() > trip)
        return [listed([goes_on], BOOL, ()), listed([trip], I64, ())]

    def step(carried: list[Tensor]) -> list[Tensor]:
        _, trip, *values = carried
        condition, *results = _tensors(body([trip, listed([True], BOOL, ()), *values]))
        if most is None and first is None and condition.only() == 1:
            raise Refusal("it has no trip count and its condition stays true, so it cannot end")
        return [*counters(condition.only(), trip.only() + 1), *results]

    start = [*counters(lift(True) if first is None else first.only(), 0), *node.tensors(2)]
    return tuple(repeat_while(start, step)[2:])


@operator("Scan")
def scan(node: OnnxNode) -> tuple[Tensor, ...]:
    if node.opset < 9:
        raise Refusal("its form of opset 8 is not supported")
    body, count = node.get("body"), node.get("num_scan_inputs")
    start, given = node.tensors()[:-count], node.tensors()[-count:]
    axes = node.get("scan_input_axes", [0] * count)
    inputs = [move_axis(x, axis_of(a, x.rank), 0) for x, a in zip(given, axes, strict=True)]
    steps = inputs[0].shape[0]
    inputs = [conform(x, [steps, *x.shape[1:]], "its inputs differ in length") for x in inputs]

    def step(trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
        directions = node.get("scan_input_directions", [0] * count)
        times = [steps - 1 - trip if is_backward else trip for is_backward in directions]
        return _tensors(body([*carried, *map(take, inputs, [0] * count, times)]))

    def arranged(x: Tensor, is_backward: int, axis: int) -> Tensor:
        ordered = cut(x, 0, steps - 1, steps, -1) if is_backward else x
        return move_axis(ordered, 0, axis_of(axis, x.rank))

    results = repeat(steps, start, step)
    scanned = results[len(start) :]
    ways = (node.get(f"scan_output_{name}", [0] * len(scanned)) for name in ("directions", "axes"))
    return *results[: len(start)], *(arranged(*each) for each in zip(scanned, *ways, strict=True))
