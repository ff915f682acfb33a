"""A model as ops and the values between them, whatever its format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class FlowOp:
    """One that depends on the model's inputs. Each part gets its own copy of the others."""

    name: str  # as the user knows it
    location: str  # which no other op has
    reads: tuple[str, ...]
    makes: tuple[str, ...]
    constants: Mapping[str, int]  # the bytes of each that it needs


@dataclass(frozen=True)
class Flow:
    ops: Sequence[FlowOp]  # each after those that it reads from
    inputs: Sequence[str]
    outputs: Sequence[str]
    sizes: Mapping[str, int]  # bytes of each value that can pass from one part to another
