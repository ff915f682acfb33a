"""How one contestant of `tilestep compare` did on one layer."""

from dataclasses import dataclass

OURS = "tilestep"


@dataclass(frozen=True)
class Standing:
    contestant: str
    seconds: float | None
    tuning_seconds: float | None
    error: float | None
    note: str  # a schedule, a budget, or why it has no time
