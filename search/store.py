"""The record store: every trial, in SQLite, committed as it ends."""

import sqlite3
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec

from tilestep.schedules.conv.problem import AnyTask, Problem, Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.guide import Ending
from tilestep.schedules.measurement import Failed, FailureKind, Measurement, Misses, Timed
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.workload import Workload
from tilestep.search.patient_sqlite import PatientConnection
from tilestep.search.record import Beside, Record, stored_workload
from tilestep.search.trial import Trial

FORMAT_VERSION = 3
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
    "PRAGMA user_version = 1",
)
# Format 1 may lack this table, and a reader that does not know it loses no time or schedule.
_MISSES = """CREATE TABLE IF NOT EXISTS misses (
    trial INTEGER PRIMARY KEY REFERENCES trials,
    l1 REAL NOT NULL, l2 REAL NOT NULL, source TEXT NOT NULL)"""
# Format 2 adds depths, rivals and the ends of transactions. A store is brought to it when written.
_TO_FORMAT_2 = (
    _MISSES,
    """CREATE TABLE steps (
        trial INTEGER PRIMARY KEY REFERENCES trials,
        depth TEXT, rival TEXT, rival_seconds REAL, transactions TEXT NOT NULL)""",
)
# In format 3 the end of a transaction may hold what was predicted of it. No table changes.
_SIDE_TABLES = {"misses": "l1, l2, source", "steps": "depth, rival, rival_seconds, transactions"}
_ENDINGS = msgspec.json.Decoder(tuple[Ending, ...])
_MOST_RELATIVES = 2000
_TASK_COLUMNS = "problem, cpu, threads, cold, backend, generator"
_TRIAL_COLUMNS = "kind, schedule, status, seconds, error, detail, cost, at"
_IS_TASK = f"({_TASK_COLUMNS}) = (?, ?, ?, ?, ?, ?)"
# The trials of an attached store, each with its task in this one.
_STAGED_TRIALS = f"""staged.trials AS theirs
    CROSS JOIN staged.tasks AS their_task ON theirs.task = their_task.id
    CROSS JOIN main.tasks AS our_task USING ({_TASK_COLUMNS})"""


class Store:
    """Any number of processes may share one file. With no path, it lives in memory."""

    def __init__(self, path: Path | None, *, create: bool = True) -> None:
        self.path = path
        with self._guarded():
            # Without `create`, an empty file is left as it is too.
            is_absent = path is None or not (create or (path.exists() and path.stat().st_size))
            if path is not None and not is_absent:
                path.parent.mkdir(parents=True, exist_ok=True)
            self._database = PatientConnection(":memory:" if path is None or is_absent else path)
            if self._version() is None:
                with self._writing():
                    for statement in _SCHEMA if self._version() is None else ():
                        self._database.execute(statement)

    def trials(self, task: Task[Workload], backend: str, generator: int) -> list[Trial]:
        key = task.problem.key, task.target.key, task.threads, task.cold, backend, generator
        trials = []
        for record in self._select(f"WHERE {_IS_TASK}", key):
            # A schedule may name an algorithm from a package that is no longer installed.
            texts = record.schedule, record.rival.schedule if record.rival else ""
            if all(map(Schedule.has_known_words, texts)):
                trials.append(record.trial)
        return trials

    def siblings(self, task: Task[Workload], backend: str, generator: int) -> list[AnyTask]:
        """Recorded tasks of the same sizes, those of the same coldness first."""
        order = "AND sizes = ? ORDER BY cold != ?, problem"
        return self._tasks_like(task, backend, generator, order, task.problem.sizes_key, task.cold)

    def relatives(self, task: Task[Workload], backend: str, generator: int) -> list[AnyTask]:
        """The latest recorded tasks of the same CPU and threads."""
        return self._tasks_like(
            task, backend, generator, "ORDER BY id DESC LIMIT ?", _MOST_RELATIVES
        )

    def costliest(self, backend: str, generator: int) -> list[AnyTask]:
        """The convolutions of every target, those with the slowest winners first."""
        with self._guarded():
            rows = self._database.execute(
                "SELECT problem, cpu, threads, cold FROM tasks WHERE (backend, generator) = (?, ?) "
                "ORDER BY (SELECT -min(seconds) FROM trials "
                "WHERE task = tasks.id AND kind != 'probe'), id",
                (backend, generator),
            )
            return [
                Task(problem, target, threads, bool(cold))
                for key, cpu, threads, cold in rows
                if (target := _target_of(cpu))
                and isinstance(problem := stored_workload(key), Problem)
            ]

    def backends(self) -> list[str]:
        with self._guarded():
            rows = self._database.execute("SELECT DISTINCT backend FROM tasks")
            return [name for (name,) in rows]

    def targets(self) -> list[Target]:
        """The recorded targets, those with the most tasks first."""
        with self._guarded():
            rows = self._database.execute(
                "SELECT cpu FROM tasks GROUP BY cpu ORDER BY -count(*), cpu"
            )
            return [target for (cpu,) in rows if (target := _target_of(cpu))]

    def add(
        self, task: Task[Workload], backend: str, generator: int, trials: Iterable[Trial]
    ) -> None:
        """All of them or none: a race is stored whole."""
        key = msgspec.Raw(task.problem.key)
        head = key, task.target.key, task.threads, task.cold, backend, generator
        self.merge(
            Record(
                FORMAT_VERSION,
                *head,
                t.kind,
                str(t.schedule),
                *_columns(t.outcome),
                t.cost,
                time.time(),
                t.outcome.misses if isinstance(t.outcome, Timed) else None,
                t.depth,
                Beside(str(t.rival.schedule), t.rival.seconds) if t.rival else None,
                t.endings,
            )
            for t in trials
        )

    def records(self) -> Iterator[Record]:
        return self._select("", ())

    def records_of(self, target: Target, backend: str, generator: int) -> Iterator[Record]:
        condition = "WHERE (cpu, backend, generator) = (?, ?, ?)"
        return self._select(condition, (target.key, backend, generator))

    def merge(self, records: Iterable[Record]) -> int:
        """Add those that are not here yet, all or none, and return how many they were."""
        added, key, task = 0, None, None
        with self._guarded(), self._writing():
            self._migrate()
            for record in records:
                if record.task_key != key:
                    key = record.task_key
                    self._database.execute(
                        f"INSERT OR IGNORE INTO tasks ({_TASK_COLUMNS}, sizes) "
                        "VALUES (?, ?, ?, ?, ?, ?, ?)",
                        (*key, own.sizes_key if (own := record.workload) else ""),
                    )
                    found = self._database.execute(f"SELECT id FROM tasks WHERE {_IS_TASK}", key)
                    ((task,),) = found.fetchall()
                inserted = self._database.execute(
                    f"INSERT OR IGNORE INTO trials (task, {_TRIAL_COLUMNS}) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (task, *(getattr(record, name) for name in _TRIAL_COLUMNS.split(", "))),
                )
                added += inserted.rowcount
                if inserted.rowcount and (misses := record.misses):
                    self._database.execute(
                        "INSERT INTO misses VALUES (?, ?, ?, ?)",
                        (inserted.lastrowid, misses.l1, misses.l2, misses.source),
                    )
                if inserted.rowcount and (record.depth or record.rival or record.transactions):
                    rival = msgspec.structs.astuple(record.rival) if record.rival else (None, None)
                    endings = msgspec.json.encode(record.transactions).decode()
                    self._database.execute(
                        "INSERT INTO steps VALUES (?, ?, ?, ?, ?)",
                        (inserted.lastrowid, record.depth, *rival, endings),
                    )
        return added

    def _adopt(self, staged: Path) -> int:
        """`merge` of a whole store, without a line of Python for each trial."""
        execute = self._database.execute
        with self._guarded():
            execute("ATTACH ? AS staged", (str(staged),))
            with self._writing():
                self._migrate()
                ((last,),) = execute("SELECT coalesce(max(id), 0) FROM main.trials").fetchall()
                execute(
                    f"INSERT OR IGNORE INTO main.tasks ({_TASK_COLUMNS}, sizes) "
                    f"SELECT {_TASK_COLUMNS}, sizes FROM staged.tasks ORDER BY id"
                )
                added = execute(
                    f"INSERT OR IGNORE INTO main.trials (task, {_TRIAL_COLUMNS}) "
                    f"SELECT our_task.id, {_TRIAL_COLUMNS} FROM {_STAGED_TRIALS} ORDER BY theirs.id"
                ).rowcount
                for table, columns in _SIDE_TABLES.items():
                    execute(
                        f"INSERT INTO main.{table} SELECT ours.id, {columns} FROM {_STAGED_TRIALS} "
                        f"CROSS JOIN staged.{table} ON trial = theirs.id "
                        "CROSS JOIN main.trials AS ours USING (at, kind, schedule) "
                        "WHERE ours.task = our_task.id AND ours.id > ?",
                        (last,),
                    )
        return added

    def close(self) -> None:
        self._database.close()

    def _tasks_like(
        self, task: Task[Workload], backend: str, generator: int, clauses: str, *parameters: object
    ) -> list[AnyTask]:
        with self._guarded():
            rows = self._database.execute(
                "SELECT problem, cold FROM tasks "
                f"WHERE (cpu, threads, backend, generator) = (?, ?, ?, ?) {clauses}",
                (task.target.key, task.threads, backend, generator, *parameters),
            )
            return [
                replace(task, problem=other, cold=bool(cold))
                for key, cold in rows
                if (other := stored_workload(key)) and other.kind == task.problem.kind
            ]

    def _select(self, condition: str, parameters: tuple[object, ...]) -> Iterator[Record]:
        with self._guarded():
            query = (
                f"SELECT {_TASK_COLUMNS}, {_TRIAL_COLUMNS}, {', '.join(_SIDE_TABLES.values())} "
                "FROM tasks JOIN trials ON task = tasks.id "
                f"{' '.join(map(self._join, _SIDE_TABLES))} {condition} "
                "ORDER BY task, at, trials.id"
            )
            for row in self._database.execute(query, parameters):
                key, cpu, threads, cold, *trial, l1, l2, source, depth, rival, seconds, ends = row
                endings = _ENDINGS.decode(ends) if ends else ()
                beside = rival and Beside(rival, seconds)
                added = source and Misses(l1, l2, source), depth, beside, endings
                version = 3 if any(each.option for each in endings) else 2 if ends else 1
                stored_workload(key)  # which refuses a damaged one
                head = version, msgspec.Raw(key), cpu, threads, bool(cold)
                fields: list[Any] = [*head, *trial, *added]
                yield Record(*fields)

    def _join(self, table: str) -> str:
        """An older store lacks the table, and is read as it is."""
        source = table
        if not self._database.execute(f"PRAGMA table_info({table})").fetchall():
            nothing = ", ".join(f"NULL {name}" for name in _SIDE_TABLES[table].split(", "))
            source = f"(SELECT 0 trial, {nothing})"
        return f"LEFT JOIN {source} AS {table} ON {table}.trial = trials.id"

    def _migrate(self) -> None:
        """Inside a write, so that it happens whole or not at all."""
        ((version,),) = self._database.execute("PRAGMA main.user_version").fetchall()
        for statement in _TO_FORMAT_2 if version == 1 else ():
            self._database.execute(statement)
        if version < FORMAT_VERSION:
            self._database.execute(f"PRAGMA main.user_version = {FORMAT_VERSION}")

    def _version(self) -> int | None:
        """None for an empty file."""
        owner, version, page, has_file, tables = self._database.execute(
            "SELECT application_id, user_version, page_size, file != '', "
            "(SELECT count(*) FROM sqlite_master) FROM pragma_application_id, "
            "pragma_user_version, pragma_page_size, pragma_database_list WHERE name = 'main'"
        ).fetchone()
        # SQLite sees that a page is missing, but fills up part of one with zeros.
        if self.path and has_file and self.path.stat().st_size % page:
            raise sqlite3.DatabaseError("it is cut short")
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
        try:
            yield
            self._database.execute("COMMIT")
        finally:
            self._database.rollback()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise TilestepError(
                f"{self.path}: cannot use the record store: {error}; name another with --db"
            ) from None
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            raise InputError(
                f"{self.path}: this is no record store, or a damaged one ({error}); "
                "move it away, or name another with --db"
            ) from None


def import_records(path: Path, records: Iterable[Record]) -> int:
    """Like `merge`, but the store is not touched, and so not locked, until all have been read."""
    Store(path, create=False).close()  # a damaged one is refused before the long part
    with tempfile.TemporaryDirectory(prefix="tilestep-") as folder:
        with closing(Store(staged := Path(folder, "import.db"))) as store:
            store.merge(records)
        with closing(Store(path)) as store:
            return store._adopt(staged)


def _target_of(key: str) -> Target | None:
    return Target.from_key(key) or Gpu.from_key(key)


def _columns(
    outcome: Measurement,
) -> tuple[Literal["ok"] | FailureKind, float | None, float | None, str]:
    if isinstance(outcome, Failed):
        return outcome.kind, None, None, outcome.detail
    return "ok", outcome.seconds, outcome.error, ""
