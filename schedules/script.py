"""A user's transform script on a whole module, as a workload: each open choice is a stage."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from math import inf
from typing import ClassVar, Self

import msgspec

from tilestep.schedules.conv.decisions import Algorithm, DeviceDecision
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.protocols import (
    Cost,
    Family,
    Features,
    Option,
    Stage,
)
from tilestep.schedules.schedule import Schedule, Syntax

FIRST_STAGE = "algorithm"
_WORD = "[a-z0-9_]{1,80}"


@dataclass(frozen=True)
class Script(Algorithm):
    family = "script"


@dataclass(frozen=True)
class Pick(DeviceDecision):
    knob: str
    option: str

    def __str__(self) -> str:
        return f"pick({self.knob},{self.option})"


@dataclass(frozen=True)
class Knob:
    """A `tune.knob` or a `tune.alternatives`, in the words of a schedule."""

    name: str
    options: tuple[str, ...]
    needs: tuple[Pick, ...] = ()  # the alternatives that it lies in


@dataclass(frozen=True)
class ScriptedModule:
    """See `Workload` for what each member means."""

    digest: str  # of the script, the module and the sizes of its inputs
    flops: int
    knobs: tuple[Knob, ...]
    job: object = field(default=None, compare=False, repr=False)  # for the worker; never stored

    kind: ClassVar[str] = "script"
    compute: ClassVar[str] = "f32"
    is_of_bf16: ClassVar[bool] = False
    bench_elements: ClassVar[int] = 0

    @classmethod
    def from_key(cls, key: str) -> Self:
        return msgspec.json.decode(key, type=cls)

    @property
    def key(self) -> str:
        own = {"digest": self.digest, "flops": self.flops, "knobs": self.knobs}
        return msgspec.json.encode({"kind": self.kind, **own}).decode()

    @property
    def sizes_key(self) -> str:
        return self.key

    def unlikeness(self, other: Self) -> float:
        return inf

    def __str__(self) -> str:
        return f"scripted module {self.digest[:8]}"


@dataclass(frozen=True)
class Selection:
    """The plan of a script."""

    task: Task[ScriptedModule]
    picks: tuple[Pick, ...]  # of the knobs that the script reaches

    @property
    def family(self) -> "ScriptFamily":
        return _family_of(self.task.problem.knobs)

    @property
    def nest(self) -> Self:
        """The search asks a plan's nest for its task."""
        return self

    def place(self, knob: Knob) -> int:
        """Of its option."""
        return next((knob.options.index(x.option) for x in self.picks if x.knob == knob.name), 0)


class _KnobStage(Stage):
    def part_of(self, schedule: Schedule) -> Option:
        return tuple(pick for pick in schedule.all(Pick) if pick.knob == self.name)


def _options(knob: Knob, plan: Selection) -> list[Option]:
    is_reached = set(knob.needs) <= set(plan.picks)
    return [(Pick(knob.name, option),) for option in knob.options if is_reached]


class ScriptFamily(Family):
    """Each script has its own, for its stages."""

    name, workload, is_default, register_stage = "script", ScriptedModule, False, 0
    words: Mapping[str, Syntax] = {
        "script": Syntax(Script, "", "script"),
        "pick": Syntax(lambda *x: Pick(*map(str, x)), f"{_WORD},{_WORD}", "pick(tile_m,8)"),
    }

    def __init__(self, knobs: tuple[Knob, ...]) -> None:
        own = (_KnobStage(knob.name, (Pick,), partial(_options, knob)) for knob in knobs)
        self.stages = Stage(FIRST_STAGE, (Algorithm,)), *own
        names = tuple(f"{knob.name}_place" for knob in knobs)
        self.features = Features(
            names, lambda c: [c.plan.place(x) / len(x.options) for x in knobs], names, ()
        )

    def offers(self, task: Task[ScriptedModule], is_forced: bool) -> list[Algorithm]:
        return [Script()]

    def resolve(self, task: Task[ScriptedModule], schedule: Schedule) -> Selection:
        """A knob that is left open takes its first option."""
        known, given = {knob.name: knob.options for knob in task.problem.knobs}, {}
        for decision in schedule:
            if isinstance(decision, Pick) and decision.option in known.pop(decision.knob, ()):
                given[decision.knob] = decision
            elif decision != Script():
                raise IllegalDecision(f"{decision}: the script has no such open choice")
        picks: list[Pick] = []
        for knob in task.problem.knobs:
            if set(knob.needs) <= set(picks):
                picks.append(given.get(knob.name, Pick(knob.name, knob.options[0])))
        return Selection(task, tuple(picks))

    def spell_out(self, plan: Selection) -> Schedule:
        return Schedule((Script(), *plan.picks))

    def estimate(self, plan: Selection) -> Cost:
        """Nothing is known of what a choice does, so all are alike until they run."""
        return Cost(1e-3, 0, 0, 0, 0, 0)


_family_of = cache(ScriptFamily)
FAMILY = ScriptFamily(())
