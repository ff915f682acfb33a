"""The `db` commands."""

import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

import msgspec

from tilestep.plugin import files
from tilestep.plugin.options import Options
from tilestep.plugin.progress import duration, print_table
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_LINE_BYTES, in_words
from tilestep.schedules.schedule import Schedule
from tilestep.search.formats import decode_stored
from tilestep.search.network.journal import Entry, NetworkStore, entry_in
from tilestep.search.pieces import OF_PIECES
from tilestep.search.record import Record
from tilestep.search.store import FORMAT_VERSION, import_records


def existing_store(options: Options) -> NetworkStore:
    """For a command that only shows records, a mistyped name must not look like an empty store."""
    path = options.store_path
    if not path.exists():
        remedy = "" if options.db else "; tune first, or name another with --db"
        raise InputError(f"{path}: there is no such record store{remedy}")
    if not path.stat().st_size:
        raise InputError(f"{path}: this is an empty file, and no record store")
    return NetworkStore(path, create=False)


def print_summary(options: Options, as_json: bool) -> None:
    """The usual store need not exist yet. One that `--db` names must."""
    path, summaries, pieces = options.store_path, [], 0
    store = existing_store(options) if options.db else NetworkStore(path, create=False)
    with closing(store):
        latest = {entry.subject.key: entry for entry in store.entries()}
        for _, group in groupby(store.records(), key=lambda record: record.task_key):
            if (records := list(group))[0].backend.endswith(OF_PIECES):
                pieces += len(records)
                continue
            first, best = records[0], _best(records)
            summaries.append(
                {
                    "problem": str(first.workload or bytes(first.problem).decode()),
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
        if names := ", ".join(dict.fromkeys(x.name for x in latest.values() if x.nodes)):
            print(f"Each won for a layer alone. Built from an arrangement instead: {names}")
    if pieces and not as_json:
        print(f"{pieces} register tiles and transforms were timed alone, for all layers")


def _best(records: list[Record]) -> Record | None:
    """The winner of the last race, unless a later trial beat it."""
    starts = [
        i for i, r in enumerate(records) if r.kind == "race" and records[i - 1].kind != "race"
    ]
    verified = (r for r in records[max(starts, default=0) :] if r.error is not None)
    return min(verified, key=lambda record: record.seconds or 0, default=None)


def export(options: Options, output: Path | None) -> None:
    with closing(existing_store(options)) as store:
        lines = (record.line for kept in (store.records(), store.entries()) for record in kept)
        if output is None:
            # A reader keeps other runs from writing, so it must not wait on a slow pipe.
            with tempfile.TemporaryFile() as spool:
                spool.writelines(lines)
                spool.seek(0)
                shutil.copyfileobj(spool, sys.stdout.buffer)
        else:
            files.check_output(output, suffixes=(), inputs=options.files)
            if not store.backends() and output.is_file() and output.stat().st_size:
                raise InputError(f"{store.path}: it has no records, so {output} is left as it is")
            files.write_atomically(output, lines)


def import_lines(path: Path, file: BinaryIO, name: str) -> tuple[int, int]:
    """How many trials were new, and how many there were."""
    total, entries = 0, list[Entry]()

    def counted() -> Iterator[Record]:
        nonlocal total
        for record in _records(file, name):
            if isinstance(record, Entry):
                entries.append(record)
            else:
                total += 1
                yield record

    added = import_records(path, counted())
    if entries:
        with closing(NetworkStore(path)) as store:
            store.add_entries(entries)
    return added, total


def _records(file: BinaryIO, name: str) -> Iterator[Record | Entry]:
    text, number = io.TextIOWrapper(file, "utf-8-sig"), 1
    check_schedule = lru_cache(1 << 14)(Schedule.parse)
    try:
        while line := text.readline(MOST_LINE_BYTES):
            if len(line) == MOST_LINE_BYTES:
                raise InputError(f"the line is longer than {in_words(MOST_LINE_BYTES)}")
            if entry := entry_in(line):
                yield entry
            elif line.strip():
                record = decode_stored(line, Record, FORMAT_VERSION, "it")
                check_schedule(record.schedule)
                if record.rival:
                    check_schedule(record.rival.schedule)
                _ = record.workload, record.outcome  # which refuse what is unsound
                yield record
            number += 1
    except UnicodeDecodeError:
        raise InputError(
            f"{name}: it is not UTF-8; save it as UTF-8. Nothing was imported"
        ) from None
    except (msgspec.DecodeError, RecursionError, InputError) as error:
        raise InputError(f"{name}:{number}: {error}; nothing was imported") from None
