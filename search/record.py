"""One trial as the store holds it, and as an export spells it."""

from functools import lru_cache
from typing import Annotated, Literal

import msgspec

from tilestep.schedules.backend import Rival
from tilestep.schedules.errors import InputError
from tilestep.schedules.families import workload_of
from tilestep.schedules.guide import Ending
from tilestep.schedules.measurement import Failed, FailureKind, Measurement, Misses, Timed
from tilestep.schedules.protocols import Depth
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.workload import Workload
from tilestep.search.trial import Trial, TrialKind


class Beside(msgspec.Struct, frozen=True):
    """The rival of a partial run."""

    schedule: str
    seconds: Annotated[float, msgspec.Meta(gt=0)]


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """One trial with all that it depends on. As JSON, one line of an export.

    Its format is the oldest that can hold it, so that an old export comes out as it went in.
    """

    format: int
    problem: msgspec.Raw  # its key
    cpu: str
    threads: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
    cold: bool
    backend: str
    generator: Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]
    kind: TrialKind
    schedule: str
    status: Literal["ok"] | FailureKind
    seconds: Annotated[float, msgspec.Meta(gt=0)] | None
    error: Annotated[float, msgspec.Meta(ge=0)] | None
    detail: str
    cost: float
    at: float  # Unix time
    misses: Misses | None = None
    depth: Depth | None = None
    rival: Beside | None = None
    transactions: tuple[Ending, ...] = ()

    @property
    def workload(self) -> Workload | None:
        """None if it is from a package that is no longer installed."""
        return stored_workload(bytes(self.problem).decode())

    @property
    def line(self) -> bytes:
        return msgspec.json.encode(self) + b"\n"

    @property
    def task_key(self) -> tuple[object, ...]:
        key = own.key if (own := self.workload) else bytes(self.problem).decode()
        return key, self.cpu, self.threads, self.cold, self.backend, self.generator

    @property
    def outcome(self) -> Measurement:
        if self.status != "ok":
            return Failed(self.status, self.detail)
        if self.seconds is None:
            raise InputError("a trial that succeeded has no time")
        return Timed(self.seconds, self.error, self.misses)

    @property
    def trial(self) -> Trial:
        schedule = Schedule.parse(self.schedule)
        rival = Rival(Schedule.parse(r.schedule), r.seconds) if (r := self.rival) else None
        return Trial(
            self.kind, schedule, self.outcome, self.cost, self.depth, rival, self.transactions
        )


@lru_cache(maxsize=4096)
def stored_workload(key: str) -> Workload | None:
    try:
        return workload_of(key)
    except ValueError as fault:
        raise msgspec.DecodeError(f"a problem is unsound: {fault}") from None
