"""Formats 2 and 3 of the store and the export: partial runs, transactions and predictions."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest
from support import INPUTS, cli

STORED = INPUTS.with_name("stored")


def format_of(path):
    with closing(sqlite3.connect(path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


@pytest.mark.parametrize("version", [2, 3])
def test_a_store_and_an_export_open_whole(version, tmp_path):
    exported = (export := STORED / f"export_{version}.jsonl").read_text()
    assert ('"uncertainty"' in exported) == (version == 3)
    assert all(word in exported for word in ('"depth"', '"rival"', '"commit"', '"rollback"'))
    shutil.copy(STORED / f"store_{version}.db", old := tmp_path / "old.db")
    assert cli("db", "export", "--db", old).stdout == exported
    for _ in range(2):
        assert cli("db", "import", export).returncode == 0
        assert cli("db", "export").stdout == exported


def test_a_store_of_format_1_is_migrated_when_written_and_keeps_its_winners(tmp_path):
    shutil.copy(STORED / "store_1.db", old := tmp_path / "old.db")
    winners = json.loads(cli("db", "list", "--json", "--db", old).stdout)
    assert old.read_bytes() == (STORED / "store_1.db").read_bytes()
    assert cli("db", "import", STORED / "export_2.jsonl", "--db", old).returncode == 0
    assert (format_of(STORED / "store_1.db"), format_of(old)) == (1, 3)
    both = "".join((STORED / f"export_{number}.jsonl").read_text() for number in (1, 2))
    assert cli("db", "export", "--db", old).stdout == both
    assert json.loads(cli("db", "list", "--json", "--db", old).stdout)[:-1] == winners


def test_a_store_of_format_2_goes_on_from_its_records(tmp_path):
    shutil.copy(STORED / "store_2.db", old := tmp_path / "old.db")
    assert cli("db", "import", STORED / "export_3.jsonl", "--db", old).returncode == 0
    assert (format_of(STORED / "store_2.db"), format_of(old)) == (2, 3)
    both = "".join((STORED / f"export_{number}.jsonl").read_text() for number in (2, 3))
    assert cli("db", "export", "--db", old).stdout == both
