"""How a register tile multiplies: what one step of its reduction takes, and what it issues."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Multiply:
    channels: int  # that one step sums
    fmas: int  # that it issues for each register of sums
    most_vectors: int  # along the vector axis, in a tile that is worth trying
    text: str  # one step, in pseudo-code


FMA = Multiply(1, 1, 6, "sums += image × weights")
# A pixel must be a memory operand of its add. With two vectors LLVM would broadcast it apart.
PAIR_AND_FMA = Multiply(3, 2, 1, "sums += (x₀ + w₁) × (x₁ + w₀) + x₂ × w₂")
