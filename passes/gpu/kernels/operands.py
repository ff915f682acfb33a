"""What every algorithm shares: the operands of a layer, its padded image and its epilogue."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tilestep.passes.gpu.kernels.calls import KernelCalls
from tilestep.passes.gpu.kernels.formulas import COMBINE, emit_lanes, number
from tilestep.passes.gpu.kernels.maps import each_piece
from tilestep.passes.gpu.kernels.tensors import GpuTensor, Position, is_within
from tilestep.passes.mlir.kernels.builder import Condition, Ix, Value, Values, both, is_equal
from tilestep.schedules.conv.problem import Problem, Window, dense_strides
from tilestep.schedules.formula import inputs_of

SHARE = "x"  # the axis of a split reduction's parts
# Takes the finished sums of a piece: its position, the axis that it lies along, and its values.
Sink = Callable[[Position, str, Values], None]


@dataclass(frozen=True)
class GpuOperands:
    """Constant weights are as the nest packed them. A pooling has the image in their place."""

    image: GpuTensor
    weights: GpuTensor
    output: GpuTensor
    extras: Sequence[GpuTensor]
    temporaries: Mapping[str, GpuTensor]

    def as_in(self, problem: Problem) -> "GpuOperands":
        """With the strides that this problem gives them."""
        extras = zip(self.extras, problem.extras, strict=True)
        return replace(
            self,
            image=self.image.laid_out(problem.image.strides),
            weights=self.weights.laid_out(problem.weights.strides if problem.weights else {}),
            output=self.output.laid_out(problem.output.strides),
            extras=[tensor.laid_out(operand.strides) for tensor, operand in extras],
        )


def source_of(window: Window, at: Ix, may_pass: bool = False) -> tuple[Ix, Condition]:
    """The input at this place of the padded image, and whether there is one.

    `may_pass` says that the place may lie beyond what any output reads.
    """
    at = at - window.pad
    is_checked = window.is_padded or may_pass
    is_inside = is_within(at, (window.size - 1) * window.spread + 1) if is_checked else True
    if window.spread > 1:
        return at // window.spread, both(is_inside, is_equal(at % window.spread, 0))
    return at, is_inside


def padding_of(problem: Problem) -> Value:
    return number(float(problem.pad_value))


def finishing(problem: Problem, operands: GpuOperands) -> Sink:
    def finish(position: Position, axis: str, sums: Values) -> None:
        piece, extras = (position, axis, len(sums)), operands.extras
        if problem.accumulate:
            sums = list(map(COMBINE[problem.combine], sums, operands.output.load(*piece)))
        loaded = {i: extras[i - 1].load(*piece) if i else sums for i in inputs_of(problem.epilogue)}
        operands.output.store(position, axis, emit_lanes(problem.epilogue, loaded, len(sums)))

    return finish


def partial_sums(problem: Problem, operands: GpuOperands, split: int) -> GpuTensor:
    """Each part in the order of the output."""
    extents = problem.output_extents
    order = sorted(extents, key=problem.output.stride, reverse=True)
    strides = dense_strides({SHARE: split, **extents}, SHARE + "".join(order))
    live = {axis: n for axis, n in strides.items() if extents.get(axis, split) > 1}
    return operands.temporaries["sums"].laid_out(live)


def add_up(calls: KernelCalls, problem: Problem, operands: GpuOperands, split: int) -> None:
    """The parts are added in a fixed order, so that every run gives the same bits."""
    sums = partial_sums(problem, operands, split)
    for position, axis, count in each_piece(calls, problem.output_extents, sums):
        parts = (sums.load({**position, SHARE: i}, axis, count) for i in range(split))
        totals = [reduce(COMBINE[problem.combine], lane) for lane in zip(*parts, strict=True)]
        finishing(problem, operands)(position, axis, totals)
