"""What running a candidate can come to."""

from dataclasses import dataclass, field
from typing import Literal

FailureKind = Literal["compile", "crash", "hang", "wrong"]


@dataclass(frozen=True)
class Misses:
    """Cache lines that one call misses, on one thread."""

    l1: float
    l2: float
    source: Literal["counters", "simulation", "model"]


@dataclass(frozen=True)
class Timed:
    seconds: float
    # Against the f64 reference, as a share of a channel's size. None if it was not checked,
    # as for a probe or a candidate too slow to win.
    error: float | None = None
    misses: Misses | None = field(default=None, compare=False, repr=False)

    @property
    def verified(self) -> bool:
        return self.error is not None


@dataclass(frozen=True)
class Failed:
    kind: FailureKind
    detail: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"

    @property
    def seconds(self) -> float:
        """Infinite, so that a failure loses any comparison."""
        return float("inf")

    @property
    def verified(self) -> bool:
        return False


Measurement = Timed | Failed
