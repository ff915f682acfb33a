"""How a filter slides along each axis: what convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    ceil_divide,
    lift,
    maximum,
    settled,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, require
from tilestep.passes.onnx.language.views import concatenate, pad, replaced
from tilestep.passes.onnx.node import OnnxNode


@dataclass(frozen=True)
class Axis:
    size: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    rounding: str = "down"  # of the number of strides that fit; or "up", or "to zero"

    @property
    def span(self) -> Size:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def room(self) -> Scalar:
        """How far the filter can slide."""
        return lift(self.before + self.size + self.after - self.span)

    @property
    def has_outputs(self) -> Scalar:
        return self.room > -self.stride if self.rounding == "to zero" else lift(self.out) > 0

    @cached_property
    def out(self) -> Size:
        room = self.room
        if self.rounding == "down":
            return settled(room // self.stride + 1)
        if self.rounding == "to zero":
            return settled(maximum(room, 0) // self.stride + 1)
        # A last window that would start in the padding is left out.
        last = ceil_divide(room, self.stride)
        return settled(where(lift(last * self.stride) >= self.before + self.size, last, last + 1))

    @property
    def overhang(self) -> Size:
        """How far the last window reaches past the padding."""
        if self.rounding == "down":
            return 0
        last = self.out - 1 if self.rounding == "up" else 0
        return settled(maximum(self.reach(last, 0) - self.room, 0))

    def reach(self, position: Size, tap: Size) -> Size:
        """The index into the padded input."""
        return position * self.stride + tap * self.dilation

    def padded_by(self, amount: Size, mode: str) -> "Axis":
        """`SAME_UPPER` puts the odd one at the end."""
        amount = settled(maximum(amount, 0))
        before = amount // 2 if mode == "SAME_UPPER" else amount - amount // 2
        return replace(self, before=before, after=amount - before)


def padding_mode(node: OnnxNode) -> str:
    return str(node.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""))


def axes_of(node: OnnxNode, sizes: Sequence[Size], kernel: Sequence[Size]) -> list[Axis]:
    """With the padding that the attribute `pads` states."""
    rank = len(sizes)

    def numbers(name: str, least: int, count: int) -> list[int]:
        values: list[int] = node.get(name, None) or [least] * count
        if len(values) != count or min(values, default=least) < least:
            raise Refusal(f"its attribute {name} = {values} does not fit {rank} spatial axes")
        return values

    strides, dilations = numbers("strides", 1, rank), numbers("dilations", 1, rank)
    pads = numbers("pads", 0, 2 * rank)
    if len(kernel) != rank or not rank:
        raise Refusal(f"its filter has {len(kernel)} spatial axes, and its input {rank}")
    for taps in kernel:
        require(taps > 0, "its filter is empty")
    pads = [0] * 2 * rank if padding_mode(node) == "VALID" else pads
    columns = sizes, kernel, strides, dilations, pads[:rank], pads[rank:]
    return [Axis(*values) for values in zip(*columns, strict=True)]


def sliding_axes(
    node: OnnxNode, x: Tensor, kernel: Sequence[Size], rounding: str = "down"
) -> list[Axis]:
    mode, axes = padding_mode(node), []
    for axis in axes_of(node, x.shape[2:], kernel):
        if mode.startswith("SAME"):
            last = ceil_divide(axis.size, axis.stride) - 1
            axis = axis.padded_by(last * axis.stride + axis.span - axis.size, mode)
        axes.append(replace(axis, rounding=rounding))
        require(axes[-1].has_outputs, "its input is smaller than its filter")
    return axes


def padded(x: Tensor, axes: Sequence[Axis], fill: Operand) -> Tensor:
    before, after = [a.before for a in axes], [a.after + a.overhang for a in axes]
    if lift(fill).op == "constant":
        return pad(x, [0, 0, *before], [0, 0, *after], fill)
    # No kernel folds in a value that the model computes, but each can write into a concatenation.
    for axis, ends in enumerate(zip(before, after, strict=True), 2):
        low, high = (compute(replaced(x.shape, axis, n), lambda *_: fill, x.dtype) for n in ends)
        x = concatenate([low, x, high], axis)
    return x
