"""The narrow forms that a dense layer of f32 can take, and the stored form of a choice of them."""

from collections import Counter
from typing import Literal

import msgspec

FORMAT_VERSION = 1
F32, INT16_WINOGRAD = "f32", "int16-winograd"
# The bits of its weights, and those of its image.
STEPPED_PRECISIONS = {
    "int16": (16, 16),
    "int8": (8, 8),
    "int16-weights": (16, 32),
    "int8-weights": (8, 32),
    "int16-paired": (16, 14),
    INT16_WINOGRAD: (16, 14),
}


class LayerPrecision(msgspec.Struct, frozen=True):
    weights: str  # their hash
    name: str
    problem: str
    precision: str
    reason: str = ""  # why it stays in f32


class Attempt(msgspec.Struct, frozen=True):
    """One arrangement of precisions that ran on all samples of the search."""

    text: str
    seconds: float
    error: float | None  # the largest, as a share of an output's largest value. None if infinite
    ending: Literal["commit", "rollback"]


class Precisions(msgspec.Struct, frozen=True):
    format: int
    tolerance: float
    layers: tuple[LayerPrecision, ...]
    attempts: tuple[Attempt, ...]  # the first is all in f32
    held_out_error: float = 0.0  # on the samples that the search never saw

    @property
    def narrow(self) -> dict[str, str]:
        """By the hash of their weights."""
        return {x.weights: x.precision for x in self.layers if x.precision != F32}

    @property
    def chosen(self) -> Attempt:
        return next(each for each in reversed(self.attempts) if each.ending == "commit")

    def __str__(self) -> str:
        if not self.narrow:
            return f"no narrower layer is faster within {self.tolerance:g}, so all stay in f32"
        counts = Counter(layer.precision for layer in self.layers).most_common()
        listed = ", ".join(f"{count} in {name}" for name, count in counts)
        speed = self.attempts[0].seconds / self.chosen.seconds
        return (
            f"dense layers: {listed}; {speed:.2f} times as fast as in f32, and within "
            f"{self.held_out_error:.1e} on the samples that the search never saw"
        )
