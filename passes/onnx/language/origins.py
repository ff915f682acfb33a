"""What a tensor was made of, so that later operators can work on that instead."""

from dataclasses import dataclass

from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.schedules.elements import Array


@dataclass(frozen=True)
class Dequantised:
    """`(steps - zero) × scale`, with one zero and scale, or one for each index of `axis`.

    Both are shaped to broadcast.
    """

    steps: Tensor
    scale: Tensor
    zero: Tensor
    axis: int | None


@dataclass(frozen=True)
class Blockwise:
    """The constants `(steps - zeros) × scales`, with a zero and scale for each block of `axis`."""

    steps: Array
    zeros: Array
    scales: Array
    block: int
    axis: int


@dataclass(frozen=True)
class Signed:
    """Bytes that are 128 less than these. CPUs multiply unsigned pixels faster."""

    unsigned: Tensor


@dataclass(frozen=True)
class Narrowed:
    """16-bit floats that were computed as these."""

    wide: Tensor


@dataclass(frozen=True)
class Concatenated:
    parts: list[Tensor]
    axis: int


def made_of(
    tensor: Tensor, origin: Dequantised | Blockwise | Signed | Narrowed | Concatenated
) -> Tensor:
    tensor.origin = origin
    return tensor


def whole_steps(tensor: Tensor) -> Dequantised | None:
    """Of a tensor that the model computes, and that has one scale."""
    origin = tensor.origin
    if isinstance(origin, Dequantised) and origin.axis is None and origin.steps.known is None:
        return origin
    return None
