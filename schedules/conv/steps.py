"""Layers whose weights are whole steps of a scale, with one scale for each block of channels."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from math import inf
from typing import Any, ClassVar

import msgspec
import numpy as np

from tilestep.schedules.conv import keys
from tilestep.schedules.conv.problem import WEIGHT_AXES, Operand, Problem, ceil_div
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import inputs_of

BLOCK_UNIT, LONGEST_BLOCK = 16, 256  # channels
_ROUNDING_BOUNDS = {4: 0.5, 8: 6e-2, 14: 2e-3, 16: 1e-3, 32: 0}
WINOGRAD_TILE, _BOUND_IN_TILES = 4, 3e-2


@dataclass(frozen=True)
class Steps:
    weight_bits: int  # 4, 8 or 16
    image_bits: int  # 8, 14 or 16 if each block of a pixel may be rounded so, and else 32
    block: int
    has_offsets: bool = False  # whether a block's step 0 is another value than zero

    @staticmethod
    def for_channels(channels: int, weight_bits: int, image_bits: int) -> "Steps":
        """With blocks that waste few channels. Bytes take longer ones, to pay for the scaling."""
        longest, scaling = (128, 16) if image_bits == 8 else (80, 4)  # in channels
        sizes = range(BLOCK_UNIT, longest + 1, BLOCK_UNIT)
        block = min(sizes, key=lambda size: ceil_div(channels, size) * (size + scaling))
        return Steps(weight_bits, image_bits, block)

    @property
    def record(self) -> np.dtype[np.void]:
        """One block of one filter's weights, which are `steps × scale + offset`."""
        steps = "steps", f"i{ceil_div(self.weight_bits, 8)}", (self.block,)
        return np.dtype([steps, ("scale", "f4"), ("offset", "f4")])

    def __str__(self) -> str:
        image = "f32" if self.image_bits == 32 else f"int{self.image_bits}"
        return f"{image} by int{self.weight_bits}"


@dataclass(frozen=True)
class SteppedProblem(Problem):
    """Constant weights of integers are records, with blocks along `c`. Floats are rounded."""

    steps: Steps = Steps(8, 8, 64)
    tile: int = 0  # outputs a side, if it multiplies at the points of Winograd's tiles
    kind: ClassVar[str] = "stepped convolution"

    @staticmethod
    def of(problem: Problem, steps: Steps, tile: int = 0) -> "SteppedProblem":
        return SteppedProblem(**_plain_fields(problem), steps=steps, tile=tile)

    @property
    def blocks(self) -> int:
        return ceil_div(self.channels, self.steps.block)

    @property
    def rounds_weights(self) -> bool:
        return self.weights is not None and not self.weights.type.startswith("i")

    @property
    def plain(self) -> Problem:
        """The same layer on real weights."""
        weights = Operand.dense("f32", self.weight_extents, WEIGHT_AXES)
        return replace(Problem(**_plain_fields(self)), weights=weights)

    @property
    def rounding_bound(self) -> float:
        """As a share of an output channel's size."""
        if self.tile:
            return _BOUND_IN_TILES
        weights = _ROUNDING_BOUNDS[self.steps.weight_bits] * self.rounds_weights
        return max(weights, _ROUNDING_BOUNDS[self.steps.image_bits])

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes * self.steps.weight_bits // 32

    @cached_property
    def key(self) -> str:
        plain = msgspec.json.decode(keys.problem_key(vars(self)))
        plain |= {"tile": self.tile} if self.tile else {}
        return msgspec.json.encode({"kind": self.kind, "steps": self.steps, **plain}).decode()

    @property
    def sizes_key(self) -> str:
        return keys.sizes_key(vars(self), (self.steps, self.tile) if self.tile else self.steps)

    def unlikeness(self, other: Problem) -> float:
        form = (other.steps, other.tile) if isinstance(other, SteppedProblem) else None
        return super().unlikeness(other) if form == (self.steps, self.tile) else inf

    @property
    def fault(self) -> str | None:
        steps = self.steps
        is_sound = steps.weight_bits in (4, 8, 16) and steps.image_bits in (8, 14, 16, 32)
        is_sound &= steps.block in range(BLOCK_UNIT, LONGEST_BLOCK + 1, BLOCK_UNIT)
        if self.tile:
            is_sound &= self.tile == WINOGRAD_TILE and may_be_tiled(self) and self.rounds_weights
            is_sound &= steps == Steps(16, 14, steps.block)
        return super().fault if is_sound and self.weights else "its steps are out of range"

    def __hash__(self) -> int:
        return hash(self.key)

    def __str__(self) -> str:
        return f"{super().__str__()} {self.steps}" + " in tiles" * bool(self.tile)


def may_be_stepped(problem: Problem) -> bool:
    """A sum in f32 by constant weights, whose padding adds nothing."""
    is_plain = all(w.spread == 1 for w in problem.windows) and inputs_of(problem.widen_image) == [0]
    is_padded = any(window.is_padded for window in problem.windows)
    is_plain &= problem.may_skip_padding or not is_padded
    return is_plain and problem.constant_weights and problem.compute == "f32"


def may_be_tiled(problem: Problem) -> bool:
    """A dense 3×3 layer of stride 1."""
    depth, *windows = problem.windows
    is_flat = depth.reach == 1 and not depth.is_padded and problem.groups == 1
    return is_flat and all((w.kernel, w.stride) == (3, 1) for w in windows)


def _plain_fields(problem: Problem) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in fields(Problem)}


def in_blocks(values: Array, block: int) -> Array:
    """From the six axes of weights to g, k, block, q, r, s and the place in the block."""
    groups, filters, channels, *taps = values.shape
    if spare := -channels % block:
        values = np.pad(values, [(0, 0), (0, 0), (0, spare), *[(0, 0)] * 3])
    return np.moveaxis(values.reshape(groups, filters, -1, block, *taps), 3, -1)


def rounded(weights: Array, steps: Steps, most_step: int, most_total: int) -> Array:
    """The nearest records. The total is of the magnitudes of a block's steps."""
    blocks = in_blocks(weights.astype(np.float32, copy=False), steps.block)
    records, sizes = np.zeros(blocks.shape[:-1], steps.record), np.abs(blocks)
    by_largest = sizes.max(-1) / np.float32(most_step)
    scale = np.maximum(by_largest, (sizes.sum(-1, np.float64) / most_total).astype(np.float32))
    records["scale"] = scale = np.where(scale < np.finfo(np.float32).tiny, np.float32(0), scale)
    records["steps"] = np.rint(blocks / np.where(scale, scale, np.float32(inf))[..., None])
    return records


def real(records: Array, channels: int) -> Array:
    """The weights that records stand for, on their six axes."""
    blocks = records["steps"] * records["scale"][..., None] + records["offset"][..., None]
    groups, filters, _, *taps = records.shape
    weights: Array = np.moveaxis(blocks, -1, 3).reshape(groups, filters, -1, *taps)
    return weights[:, :, :channels]
