"""A SQLite connection that waits for other processes' locks as long as they hold them."""

import sqlite3
import warnings
from itertools import count
from pathlib import Path
from typing import Any

# SQLite's own wait is deaf to Ctrl-C, so it is taken in short turns.
_TURN_SECONDS, _SILENT_TURNS = 0.5, 20


class PatientConnection(sqlite3.Connection):
    """Transactions are explicit. One that writes begins as IMMEDIATE, and so cannot deadlock."""

    def __init__(self, location: Path | str) -> None:
        # One thread uses it at a time, but on a cluster's worker not always the same one.
        super().__init__(
            location, timeout=_TURN_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._location = location

    def execute(self, statement: str, parameters: Any = (), /) -> sqlite3.Cursor:
        turns = count(1)
        while True:
            try:
                return super().execute(statement, parameters)
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
            if next(turns) == _SILENT_TURNS:
                message = f"{self._location}: waiting for another process that has it locked"
                warnings.warn(message, stacklevel=1)
