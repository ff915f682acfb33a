"""How a register tile multiplies: what one step of its reduction takes, and what it issues."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Multiply:
    text: str  # one step, in pseudo-code
    channels: int  # that one step sums
    fmas: int  # that it issues for each register of sums
    most_vectors: int  # along the vector axis, in a tile that is worth trying
    most_tiles: int  # that are worth trying


FMA = Multiply("sums += image × weights", 1, 1, most_vectors=6, most_tiles=20)
# A pixel must be a memory operand of its add. With two vectors LLVM would broadcast it apart.
PAIR_AND_FMA = Multiply("sums += (x0 + w1) × (x1 + w0) + x2 × w2", 3, 2, 1, most_tiles=3)
DOT = replace(FMA, text="sums += dot(image, weights)")  # its channels are words of several
