"""The part of a report that shows each network's arrangement, commits and rollbacks."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import groupby

from tilestep.search.network.journal import Entry, MoveRecord, NetworkStore


@dataclass(frozen=True)
class NetworkSection:
    latest: Entry
    moves: list[MoveRecord]


def network_sections(store: NetworkStore, keys: Container[str] | None) -> list[NetworkSection]:
    """Of the networks with these keys, or of all."""
    wanted = (entry for entry in store.entries() if keys is None or entry.subject.network in keys)
    by_subject = (list(own) for _, own in groupby(wanted, key=lambda entry: entry.subject.key))
    return [
        NetworkSection(entries[-1], [move for entry in entries for move in entry.moves])
        for entries in by_subject
        if entries[-1].nodes
    ]
