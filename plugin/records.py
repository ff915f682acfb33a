"""The `db` commands."""

import io
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from itertools import chain, groupby, islice
from pathlib import Path
from typing import BinaryIO, cast

import msgspec

from tilestep.plugin import files
from tilestep.plugin.progress import duration, print_table
from tilestep.schedules.errors import InputError
from tilestep.schedules.legality import problem_fault
from tilestep.schedules.limits import MOST_LINE_BYTES, in_words
from tilestep.schedules.schedule import Schedule
from tilestep.search.formats import decode_stored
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
            # A reader keeps other runs from writing, so it must not wait on a slow pipe.
            with tempfile.TemporaryFile() as spool:
                spool.writelines(lines)
                spool.seek(0)
                shutil.copyfileobj(spool, sys.stdout.buffer)
        else:
            files.check_output(output, suffixes=())
            files.write_atomically(output, lines)


def import_lines(path: Path, file: BinaryIO, name: str) -> tuple[int, int]:
    """How many trials were new, and how many there were."""
    if not file.seekable():
        # The store is locked while they are added, so it must not wait on a slow pipe.
        with tempfile.TemporaryFile() as spool:
            shutil.copyfileobj(file, spool)
            spool.seek(0)
            return import_lines(path, cast(BinaryIO, spool), name)
    total = 0

    def counted() -> Iterator[Record]:
        nonlocal total
        for record in _records(file, name):
            total += 1
            yield record

    records = counted()
    first = list(islice(records, 1))  # a file of another kind must not leave a store behind
    with closing(Store(path)) as store:
        return store.merge(chain(first, records)), total


def _records(file: BinaryIO, name: str) -> Iterator[Record]:
    text, number = io.TextIOWrapper(file, "utf-8-sig"), 1
    check_problem, check_schedule = (
        lru_cache(1024)(problem_fault),
        lru_cache(1 << 14)(Schedule.parse),
    )
    try:
        while line := text.readline(MOST_LINE_BYTES):
            if len(line) == MOST_LINE_BYTES:
                raise InputError(f"the line is longer than {in_words(MOST_LINE_BYTES)}")
            if line.strip():
                record = decode_stored(line, Record, FORMAT_VERSION, "it")
                if fault := check_problem(record.problem):
                    raise InputError(f"its problem is unsound: {fault}")
                check_schedule(record.schedule)
                _ = record.outcome  # which refuses a success without a time
                yield record
            number += 1
    except UnicodeDecodeError:
        raise InputError(
            f"{name}: it is not UTF-8; save it as UTF-8. Nothing was imported"
        ) from None
    except (msgspec.DecodeError, RecursionError, InputError) as error:
        raise InputError(f"{name}:{number}: {error}; nothing was imported") from None
