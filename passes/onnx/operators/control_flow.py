"""If, Loop and Scan."""

from collections.abc import Callable, Sequence

from tilestep.passes.onnx.language.control import branch, repeat, repeat_while
from tilestep.passes.onnx.language.elements import BOOL, I64, Refusal
from tilestep.passes.onnx.language.loops import full
from tilestep.passes.onnx.language.scalars import Scalar, Size, lift
from tilestep.passes.onnx.language.tensors import Tensor, conform, listed, opaque
from tilestep.passes.onnx.language.views import concatenate, insert, move_axis, reshape, stack, take
from tilestep.passes.onnx.language.writer import current_writer
from tilestep.passes.onnx.node import Node, Value, axis_of, operator


def _tensors(values: Sequence[Value]) -> list[Tensor]:
    tensors = [value for value in values if isinstance(value, Tensor)]
    if len(tensors) != len(values):
        raise Refusal("it passes on a sequence or an optional, which only a constant branch may")
    return tensors


@operator("If")
def choose(node: Node) -> tuple[Value, ...]:
    condition, yes, no = node[0].only(), node.get("then_branch"), node.get("else_branch")
    if condition.op == "constant":
        return tuple(yes([]) if condition else no([]))
    return tuple(branch(condition, lambda: _tensors(yes([])), lambda: _tensors(no([]))))


def _rehearsed(body: Callable[[], list[Tensor]]) -> list[Tensor]:
    """Stand-ins for what a trip gives. Sizes that only the trip itself can work out are 0."""
    writer = current_writer()
    first_inside = next(writer.numbers)
    with writer.block():
        results = body()

    def outside(size: Size) -> Size:
        parts = lift(size).walk()
        is_own = any(p.op == "axis" or (p.tensor and p.tensor.number > first_inside) for p in parts)
        return 0 if is_own else size

    return [Tensor([outside(size) for size in x.shape], x.dtype) for x in results]


def _unknown(x: Tensor) -> Tensor:
    return opaque(current_writer().new_name(), x.shape, x.dtype)


@operator("Loop")
def loop(node: Node) -> tuple[Tensor, ...]:
    body, most, goes_on, start = (
        node.get("body"),
        node.optional(0),
        node.optional(1),
        node.tensors(2),
    )
    first = lift(True) if goes_on is None else goes_on.only()
    if most is None and goes_on is None:
        raise Refusal("it has neither a trip count nor a condition, so it would never end")

    def test(condition: Scalar, trip: Size) -> Tensor:
        holds = condition | (goes_on is None)
        return listed([holds & (most is None or most.only() > trip)], BOOL, ())

    def run(trip: Tensor, values: Sequence[Tensor]) -> list[Tensor]:
        return _tensors(body([trip, listed([True], BOOL, ()), *values]))

    def step(carried: list[Tensor]) -> list[Tensor]:
        _, trip, *values = carried
        condition, *results = run(trip, values[: len(start)])
        grown = [
            concatenate([reshape(rows, [rows.shape[0], *row.shape]), stack([row], 0)], 0)
            for rows, row in zip(values[len(start) :], results[len(start) :], strict=True)
        ]
        following = trip.only() + 1
        counters = test(condition.only(), following), listed([following], I64, ())
        return [*counters, *results[: len(start)], *grown]

    zero = listed([0], I64, ())
    rows = _rehearsed(lambda: run(_unknown(zero), list(map(_unknown, start))))[1 + len(start) :]
    blanks = [full([0, *row.shape], 0, row.dtype) for row in rows]
    return tuple(repeat_while([test(first, 0), zero, *start, *blanks], step)[2:])


@operator("Scan")
def scan(node: Node) -> tuple[Tensor, ...]:
    if node.opset < 9:
        raise Refusal("its form of opset 8 is not supported")
    body, count = node.get("body"), node.get("num_scan_inputs")
    start, given = node.tensors()[:-count], node.tensors()[-count:]
    axes = node.get("scan_input_axes", [0] * count)
    inputs = [move_axis(x, axis_of(a, x.rank), 0) for x, a in zip(given, axes, strict=True)]
    steps = inputs[0].shape[0]
    inputs = [conform(x, [steps, *x.shape[1:]], "its inputs differ in length") for x in inputs]

    def times(trip: Size, side: str, length: int) -> list[Size]:
        directions = node.get(f"scan_{side}_directions", [0] * length)
        return [steps - 1 - trip if is_backward else trip for is_backward in directions]

    def step(trip: Scalar, carried: list[Tensor]) -> list[Tensor]:
        slices = map(take, inputs, [0] * count, times(trip, "input", count))
        results = _tensors(body([*carried[: len(start)], *slices]))
        written = [
            insert(reshape(row, [1, *rows.shape[1:]]), rows, [time, *[0] * row.rank])
            for row, rows, time in zip(
                results[len(start) :],
                carried[len(start) :],
                times(trip, "output", len(blanks)),
                strict=True,
            )
        ]
        return [*results[: len(start)], *written]

    samples = [*start, *(Tensor(x.shape[1:], x.dtype) for x in inputs)]
    rows = _rehearsed(lambda: _tensors(body(list(map(_unknown, samples)))))[len(start) :]
    blanks = [full([steps, *row.shape], 0, row.dtype) for row in rows]
    results = repeat(steps, [*start, *blanks], step)
    scanned = zip(results[len(start) :], node.get("scan_output_axes", [0] * len(rows)), strict=True)
    return *results[: len(start)], *(move_axis(x, 0, axis_of(a, x.rank)) for x, a in scanned)
