"""What stands behind a transaction: it lists the next decisions, and sees runs and endings."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from tilestep.schedules.backend import Rival
from tilestep.schedules.measurement import Measurement
from tilestep.schedules.protocols import Depth, Option
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space


@dataclass(frozen=True)
class NextDecision:
    """One way to decide the next stage. With no decisions, it leaves the stage to the defaults."""

    stage: str
    decisions: Option
    # The best time of the whole op that the model expects to be reachable after it.
    seconds: float | None = None
    uncertainty: float | None = None  # one standard deviation, as a share of `seconds`

    def __str__(self) -> str:
        return " ".join(map(str, self.decisions)) or f"no {self.stage}"


class Prediction(msgspec.Struct, frozen=True):
    """What the model expected of one option of a stage, before it ran."""

    stage: str
    seconds: float | None = None
    uncertainty: float | None = None


class Ending(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a transaction ended."""

    action: Literal["commit", "rollback"]
    level: int  # 1 for an outermost transaction
    decisions: str  # all that it held
    option: Prediction | None = None  # if it held one of a batch


class Guide:
    """This one predicts nothing and remembers nothing."""

    def __init__(self, space: Space) -> None:
        self.space = space

    def next_decisions(self, schedule: Schedule, passed: frozenset[str]) -> list[NextDecision]:
        """`passed` names the stages that were decided, even if to do nothing."""
        stage, options = self.space.next_options(schedule, passed)
        return [NextDecision(self.space.stages[stage].name, option) for option in options]

    def ran(
        self, schedule: Schedule, depth: Depth | None, rival: Rival | None, outcome: Measurement
    ) -> None:
        """The depth of a whole run is None."""

    def ended(self, ending: Ending) -> None:
        """Called for each transaction that held a decision."""
