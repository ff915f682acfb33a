"""The decisions that only a GPU has. Its axes are the pixels `p` and the filters `k`."""

from dataclasses import dataclass

from tilestep.schedules.conv.decisions import DeviceDecision, PerAxis
from tilestep.schedules.schedule import Syntax

STAGINGS = {"none": (), "image": ("image",), "weights": ("weights",), "both": ("image", "weights")}


@dataclass(frozen=True)
class _OneValue(DeviceDecision):
    value: int

    def __str__(self) -> str:
        return f"{type(self).__name__.lower()}({self.value})"


class Vector(_OneValue):
    """Load and store this many neighbouring values at once, where the layout allows it."""


class Workgroup(PerAxis, DeviceDecision):
    """Give a workgroup this many threads along each axis. Each has one register tile."""

    def __str__(self) -> str:
        return f"workgroup({self._arguments})"


@dataclass(frozen=True)
class Staging(DeviceDecision):
    """Bring each step's part of these operands into workgroup memory, for all threads to use."""

    operands: str

    def __str__(self) -> str:
        return f"staging({self.operands})"


class Buffers(_OneValue):
    """With 2, the next step is fetched while this one is multiplied."""


class Step(_OneValue):
    """Take this many terms of the reduction at a time."""


class Split(_OneValue):
    """Divide the reduction among this many workgroups. A second kernel adds their sums."""


_NUMBER = "[0-9]{1,9}"
WORDS = {
    "vector": Syntax(Vector, _NUMBER, "vector(4)"),
    "workgroup": Syntax(
        Workgroup, f"([a-z]+={_NUMBER}(,[a-z]+={_NUMBER})*)?", "workgroup(k=16,p=8)"
    ),
    "staging": Syntax(Staging, "|".join(STAGINGS), "staging(both)"),
    "buffers": Syntax(Buffers, _NUMBER, "buffers(2)"),
    "step": Syntax(Step, _NUMBER, "step(16)"),
    "split": Syntax(Split, _NUMBER, "split(4)"),
}
