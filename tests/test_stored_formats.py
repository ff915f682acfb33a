"""Files that a release wrote must open, whole, in every later one."""

import shutil

from support import INPUTS, cli

STORED = INPUTS.with_name("stored")


def test_a_store_and_an_export_of_format_1(tmp_path, store):
    exported = (STORED / "export_1.jsonl").read_text()
    shutil.copy(STORED / "store_1.db", tmp_path / "old.db")
    assert cli("db", "export", "--db", tmp_path / "old.db").stdout == exported
    assert cli("db", "import", STORED / "export_1.jsonl").returncode == 0
    assert cli("db", "export").stdout == exported
    assert "conv 3x3 16->32 at 14x14 stride 2" in cli("db", "list").stdout
