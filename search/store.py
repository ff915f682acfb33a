"""The record store: every trial, in SQLite, committed as it ends."""

import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.measurement import Failed, FailureKind, Measurement, Timed
from tilestep.schedules.problem import Problem, Task
from tilestep.schedules.schedule import Schedule
from tilestep.search.trial import Trial, TrialKind

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"tstp")
_SCHEMA = (
    """CREATE TABLE tasks (
        id INTEGER PRIMARY KEY,
        problem TEXT NOT NULL, cpu TEXT NOT NULL, threads INTEGER NOT NULL, cold INTEGER NOT NULL,
        backend TEXT NOT NULL, generator INTEGER NOT NULL, sizes TEXT NOT NULL,
        UNIQUE (problem, cpu, threads, cold, backend, generator))""",
    "CREATE INDEX tasks_by_sizes ON tasks (sizes)",
    """CREATE TABLE trials (
        id INTEGER PRIMARY KEY,
        task INTEGER NOT NULL REFERENCES tasks,
        kind TEXT NOT NULL, schedule TEXT NOT NULL, status TEXT NOT NULL,
        seconds REAL, error REAL, detail TEXT NOT NULL, cost REAL NOT NULL, at REAL NOT NULL,
        UNIQUE (task, at, kind, schedule))""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_TASK_COLUMNS = "problem, cpu, threads, cold, backend, generator"
_TRIAL_COLUMNS = "kind, schedule, status, seconds, error, detail, cost, at"
_IS_TASK = f"({_TASK_COLUMNS}) = (?, ?, ?, ?, ?, ?)"


class Record(msgspec.Struct, frozen=True):
    """One trial with all that it depends on. As JSON, one line of an export."""

    format: int
    problem: Problem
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

    @property
    def task_key(self) -> tuple[object, ...]:
        return self.problem.key, self.cpu, self.threads, self.cold, self.backend, self.generator

    @property
    def trial(self) -> Trial:
        outcome: Measurement
        if self.status != "ok":
            outcome = Failed(self.status, self.detail)
        elif self.seconds is None:
            raise InputError("a trial that succeeded has no time")
        else:
            outcome = Timed(self.seconds, self.error)
        return Trial(self.kind, Schedule.parse(self.schedule), outcome, self.cost)


class Store:
    """Any number of processes may share one file. With no path, it lives in memory."""

    def __init__(self, path: Path | None, *, create: bool = True) -> None:
        self.path = path
        is_absent = path is None or not (create or path.exists())
        with self._guarded():
            if path is not None and not is_absent:
                path.parent.mkdir(parents=True, exist_ok=True)
            location = ":memory:" if path is None or is_absent else path
            self._database = sqlite3.connect(location, timeout=60, isolation_level=None)
            if self._version() is None:
                with self._writing():
                    for statement in _SCHEMA if self._version() is None else ():
                        self._database.execute(statement)

    def trials(self, task: Task, backend: str, generator: int) -> list[Trial]:
        key = task.problem.key, task.target.key, task.threads, task.cold, backend, generator
        return [record.trial for record in self._select(f"WHERE {_IS_TASK}", key)]

    def siblings(self, task: Task, backend: str, generator: int) -> list[Task]:
        """Recorded tasks of the same sizes, those of the same coldness first."""
        with self._guarded():
            rows = self._database.execute(
                "SELECT problem, cold FROM tasks WHERE (sizes, cpu, threads, backend, generator) "
                "= (?, ?, ?, ?, ?) ORDER BY cold != ?, problem",
                (
                    task.problem.sizes_key,
                    task.target.key,
                    task.threads,
                    backend,
                    generator,
                    task.cold,
                ),
            )
            return [
                replace(task, problem=msgspec.json.decode(key, type=Problem), cold=bool(cold))
                for key, cold in rows
            ]

    def add(self, task: Task, backend: str, generator: int, trials: Iterable[Trial]) -> None:
        """All of them or none: a race is stored whole."""
        head = task.problem, task.target.key, task.threads, task.cold, backend, generator
        self.merge(
            Record(
                FORMAT_VERSION,
                *head,
                t.kind,
                str(t.schedule),
                *_columns(t.outcome),
                t.cost,
                time.time(),
            )
            for t in trials
        )

    def records(self) -> Iterator[Record]:
        return self._select("", ())

    def merge(self, records: Iterable[Record]) -> int:
        """Add those that are not here yet, all or none, and return how many they were."""
        added = 0
        with self._guarded(), self._writing():
            for record in records:
                self._database.execute(
                    f"INSERT OR IGNORE INTO tasks ({_TASK_COLUMNS}, sizes) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?)",
                    (*record.task_key, record.problem.sizes_key),
                )
                added += self._database.execute(
                    f"INSERT OR IGNORE INTO trials (task, {_TRIAL_COLUMNS}) "
                    f"SELECT id, ?, ?, ?, ?, ?, ?, ?, ? FROM tasks WHERE {_IS_TASK}",
                    (*msgspec.structs.astuple(record)[-8:], *record.task_key),
                ).rowcount
        return added

    def close(self) -> None:
        self._database.close()

    def _select(self, condition: str, parameters: tuple[object, ...]) -> Iterator[Record]:
        query = (
            f"SELECT {_TASK_COLUMNS}, {_TRIAL_COLUMNS} FROM tasks JOIN trials ON task = tasks.id "
            f"{condition} ORDER BY task, at, trials.id"
        )
        text, problem = None, None
        with self._guarded():
            for key, cpu, threads, cold, *rest in self._database.execute(query, parameters):
                if problem is None or key != text:
                    text, problem = key, msgspec.json.decode(key, type=Problem)
                yield Record(FORMAT_VERSION, problem, cpu, threads, bool(cold), *rest)

    def _version(self) -> int | None:
        """None for an empty file."""
        owner, version, tables = self._database.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if not tables:
            return None
        if owner != _APPLICATION_ID:
            raise InputError(f"{self.path}: this database is no tilestep record store")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.path}: the store has format {version} and this tilestep reads up to "
                f"{FORMAT_VERSION}; upgrade tilestep, or name another store with --db"
            )
        return int(version)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._database.execute("BEGIN IMMEDIATE")
        with self._database:
            yield

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise TilestepError(f"{self.path}: cannot use the record store: {error}") from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise InputError(
                f"{self.path}: this is no record store, or a damaged one ({error}); "
                "move it away, or name another with --db"
            ) from None


def _columns(
    outcome: Measurement,
) -> tuple[Literal["ok"] | FailureKind, float | None, float | None, str]:
    if isinstance(outcome, Failed):
        return outcome.kind, None, None, outcome.detail
    return "ok", outcome.seconds, outcome.error, ""
