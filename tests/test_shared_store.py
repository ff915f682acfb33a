"""A store that another process has locked, as a long import does."""

import sqlite3
import warnings
from contextlib import closing

import msgspec
import pytest
from support import INPUTS

from tilestep import InputError
from tilestep.search import patient_sqlite
from tilestep.search.store import Record, Store, import_records

EXPORT = INPUTS.with_name("stored") / "export_1_with_misses.jsonl"
RECORDS = msgspec.json.Decoder(Record).decode_lines(EXPORT.read_bytes())


@pytest.fixture(autouse=True)
def short_turns(monkeypatch):
    monkeypatch.setattr(patient_sqlite, "_TURN_SECONDS", 0.001)


def records_in(path):
    with closing(Store(path)) as store:
        return list(store.records())


@pytest.mark.parametrize("lock", ["BEGIN EXCLUSIVE", "BEGIN IMMEDIATE", "BEGIN"])
def test_a_trial_waits_for_a_lock_and_says_so(lock, store):
    """The lock is held until the wait has been announced. The last is a reader's."""
    said = []
    with (
        closing(Store(store)) as tuning,
        closing(sqlite3.connect(store, isolation_level=None)) as other,
        warnings.catch_warnings(action="always"),
    ):
        other.execute(lock)
        other.execute("SELECT * FROM trials").fetchall()
        warnings.showwarning = lambda message, *_: (said.append(str(message)), other.rollback())
        assert tuning.merge(RECORDS) == len(RECORDS)
    assert said == [f"{store}: waiting for another process that has it locked"]
    assert records_in(store) == RECORDS


@pytest.mark.filterwarnings("error")
def test_a_tune_writes_while_an_import_reads_its_file(store):
    def slowly():
        yield from RECORDS[:3]
        with closing(Store(store)) as tuning:
            assert tuning.merge(RECORDS[:2]) == 2
        yield from RECORDS[3:]

    assert import_records(store, slowly()) == len(RECORDS) - 2
    assert records_in(store) == RECORDS


def test_an_import_keeps_tasks_and_misses_apart_whatever_their_numbers(store):
    others = [msgspec.structs.replace(r, threads=7, misses=None) for r in RECORDS]
    assert import_records(store, others) == len(others)
    assert import_records(store, RECORDS + others + RECORDS) == len(RECORDS)
    assert records_in(store) == others + RECORDS


def test_a_bad_last_line_adds_none(store):
    def bad():
        yield from RECORDS[1:]
        raise InputError("a bad line")

    import_records(store, RECORDS[:1])
    with pytest.raises(InputError, match="a bad line"):
        import_records(store, bad())
    assert records_in(store) == RECORDS[:1]
