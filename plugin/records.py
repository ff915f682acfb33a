"""The `db` commands."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

import msgspec

from tilestep.plugin import files
from tilestep.plugin.progress import duration, print_table
from tilestep.schedules.errors import InputError
from tilestep.search.store import FORMAT_VERSION, Record, Store


def print_summary(path: Path, as_json: bool) -> None:
    summaries = []
    with closing(Store(path, create=False)) as store:
        for _, group in groupby(store.records(), key=lambda record: record.task_key):
            records = list(group)
            first, best = records[0], _best(records)
            summaries.append(
                {
                    "problem": str(first.problem),
                    "cpu": first.cpu,
                    "threads": first.threads,
                    "backend": first.backend,
                    "generator": first.generator,
                    "trials": sum(record.kind != "race" for record in records),
                    "seconds": best.seconds if best else None,
                    "schedule": best.schedule if best else None,
                }
            )
    if as_json:
        print(json.dumps(summaries, indent=2))
    elif not summaries:
        print(f"{path}: no records")
    else:
        headings = ["problem", "cpu", "threads", "backend", "trials", "time", "schedule"]
        for summary in summaries:
            seconds = summary["seconds"]
            summary["time"] = duration(seconds if isinstance(seconds, float) else None)
        rows = [[str(summary[heading] or "-") for heading in headings] for summary in summaries]
        print_table(headings, rows, left=("problem", "cpu", "backend", "schedule"))


def _best(records: list[Record]) -> Record | None:
    """The winner of the last race, unless a later trial beat it."""
    starts = [
        i for i, r in enumerate(records) if r.kind == "race" and records[i - 1].kind != "race"
    ]
    verified = (r for r in records[max(starts, default=0) :] if r.error is not None)
    return min(verified, key=lambda record: record.seconds or 0, default=None)


def export(path: Path, output: Path | None) -> None:
    with closing(Store(path, create=False)) as store:
        lines = (msgspec.json.encode(record) + b"\n" for record in store.records())
        if output is None:
            sys.stdout.buffer.writelines(lines)
        else:
            files.check_output(output, suffixes=())
            files.write_atomically(output, b"".join(lines))


def import_lines(path: Path, data: bytes, name: str) -> tuple[int, int]:
    """How many trials were new, and how many there were."""
    records = list(_records(data.removeprefix(b"\xef\xbb\xbf"), name))
    with closing(Store(path)) as store:
        return store.merge(records), len(records)


class _Versioned(msgspec.Struct):
    format: int


def _records(data: bytes, name: str) -> Iterator[Record]:
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if line.strip():
                if (version := msgspec.json.decode(line, type=_Versioned).format) > FORMAT_VERSION:
                    raise InputError(f"it has format {version}, and needs a newer tilestep")
                record = msgspec.json.decode(line, type=Record)
                _ = record.trial  # which reads its schedule
                yield record
        except (msgspec.DecodeError, UnicodeDecodeError, InputError) as error:
            raise InputError(f"{name}:{number}: {error}; nothing was imported") from None
