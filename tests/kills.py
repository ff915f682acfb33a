"""Kills a run at random moments, and checks what each leaves: kills.py [COUNT]"""

import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from random import Random

import psutil
from support import INPUTS, command, parse
from test_cli import trials_in


def survivors(mark):
    """They get a while to end."""
    deadline = time.monotonic() + 20
    while True:
        processes = psutil.process_iter(["environ"])
        left = [p for p in processes if (p.info["environ"] or {}).get("KILLS_MARK") == mark]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.05)


def faults(folder, count):
    """A moment lies anywhere in a whole run: its start, its trials, its race or its output."""
    random, length = Random(0), None
    environment = os.environ | {"KILLS_MARK": str(folder)}
    for number in range(count + 1):
        store, output = folder / f"{number // 10}.db", folder / "out.mlir"
        seen = trials_in(store)
        words = [command(), "tune", INPUTS / "torch_conv2d_bias.mlir", "-o", output, "--db", store]
        started = time.monotonic()
        process = subprocess.Popen(
            [*words, "--trials", str(len(seen) + 6)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
        )
        if length is None:
            process.wait()
            length = time.monotonic() - started
        else:
            time.sleep(random.uniform(0, length))
        seen = trials_in(store)
        process.kill()
        if process.wait() not in (0, -9):
            yield f"run {number}: it failed by itself"
        if left := survivors(str(folder)):
            yield f"run {number}: orphans {left}"
        with closing(sqlite3.connect(store)) as database:
            if database.execute("PRAGMA integrity_check").fetchone() != ("ok",):
                yield f"run {number}: the store is damaged"
        if trials_in(store)[: len(seen)] != seen:
            yield f"run {number}: a finished trial is lost"
        if "vector.fma" not in str(parse(output.read_text())):
            yield f"run {number}: the output is half written"


if __name__ == "__main__":
    total = int(sys.argv[1]) if sys.argv[1:] else 100
    with tempfile.TemporaryDirectory() as name:
        found = list(faults(Path(name), total))
    print(*found, f"{total} kills, {len(found)} faults", sep="\n")
    sys.exit(bool(found))
