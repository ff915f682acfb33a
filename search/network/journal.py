"""The stored form of a network's arrangement, and of the transactions that led to it."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import msgspec

from tilestep.schedules.arrangement import Arrangement, BandName, WalkName, Way
from tilestep.schedules.precisions import Precisions
from tilestep.schedules.schedule import Schedule
from tilestep.search.formats import decode_stored
from tilestep.search.store import Store

FORMAT_VERSION = 1
# A tilestep that does not know this table loses no time or schedule of a layer.
_TABLE = """CREATE TABLE IF NOT EXISTS arrangements (
    subject TEXT NOT NULL, at REAL NOT NULL, entry TEXT NOT NULL, UNIQUE (subject, at))"""
# The first format of an export that can have lines for networks.
_EXPORT_FORMAT = 2

_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Subject(msgspec.Struct, frozen=True):
    """A network and the conditions under which its arrangement holds."""

    network: str
    cpu: str
    threads: int
    backend: str
    generator: int
    algorithms: tuple[str, ...]

    @property
    def key(self) -> str:
        conditions = self.cpu, self.threads, self.backend, self.generator, sorted(self.algorithms)
        return msgspec.json.encode((self.network, *conditions)).decode()

    @property
    def spellings(self) -> list["Subject"]:
        """Itself, and as the same options were recorded before dot and paired products came."""
        newer = (), ("dot",), ("dot", "paired")
        known = (tuple(n for n in self.algorithms if not n.startswith(later)) for later in newer)
        return [msgspec.structs.replace(self, algorithms=names) for names in known]


class NodeRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    seconds: _Seconds  # in its place in the network
    layout: str | None = None
    schedule: str | None = None
    error: Annotated[float, msgspec.Meta(ge=0)] | None = None
    bands: BandName | None = None
    walk: WalkName | None = None

    @property
    def way(self) -> Way:
        return Way(self.layout, self.bands, self.walk)


class MoveRecord(msgspec.Struct, frozen=True):
    kind: str
    text: str
    nodes: tuple[int, ...]
    where: str
    ending: Literal["commit", "rollback"]
    reason: str  # of a rollback
    # Of the nodes that it changes and those that read them. None if it did not run.
    before: float | None
    after: float | None


class Entry(msgspec.Struct, frozen=True):
    """Some moves, and the arrangement after them. One without nodes gives the arrangement up."""

    format: int
    subject: Subject
    name: str
    at: float  # Unix time
    nodes: tuple[NodeRecord, ...]
    moves: tuple[MoveRecord, ...]
    arena: str | None = None
    precisions: Precisions | msgspec.UnsetType = msgspec.UNSET  # then its subject is a tolerance

    @property
    def arrangement(self) -> Arrangement:
        texts = (node.schedule for node in self.nodes)
        return Arrangement(
            tuple(node.way for node in self.nodes),
            tuple(None if text is None else Schedule.parse(text) for text in texts),
            self.arena,
        )

    @property
    def seconds(self) -> float:
        return sum(node.seconds for node in self.nodes)

    @property
    def line(self) -> bytes:
        return msgspec.json.encode({"format": _EXPORT_FORMAT, "arrangement": self}) + b"\n"


class _Line(msgspec.Struct):
    arrangement: msgspec.Raw = msgspec.Raw()


def entry_in(line: str) -> Entry | None:
    """Of a line of an export. None if it is about something else."""
    if '"arrangement"' not in line:
        return None
    text = bytes(msgspec.json.decode(line, type=_Line).arrangement)
    entry = _decode(text) if text else None
    _ = entry and entry.arrangement  # which refuses a schedule that cannot be read
    return entry


class NetworkStore(Store):
    """The record store, with its table of arrangements. A network's latest entry holds."""

    def entries(self, subject: Subject | None = None) -> Iterator[Entry]:
        """The oldest first."""
        condition, key = ("WHERE subject = ?", (subject.key,)) if subject else ("", ())
        with self._guarded():
            if self._database.execute("PRAGMA table_info(arrangements)").fetchall():
                query = f"SELECT entry FROM arrangements {condition} ORDER BY subject, at"
                for (text,) in self._database.execute(query, key).fetchall():
                    yield _decode(text)

    def add_entries(self, entries: Iterable[Entry]) -> int:
        """Add those that are not here yet, all or none, and return how many they were."""
        insert = "INSERT OR IGNORE INTO arrangements VALUES (?, ?, ?)"
        rows = [(e.subject.key, e.at, msgspec.json.encode(e).decode()) for e in entries]
        with self._guarded(), self._writing():
            self._database.execute(_TABLE)
            return sum(self._database.execute(insert, row).rowcount for row in rows)


def _decode(text: bytes | str) -> Entry:
    return decode_stored(text, Entry, FORMAT_VERSION, "an arrangement")
