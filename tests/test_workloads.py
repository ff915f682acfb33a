"""A workload that is no convolution is added in new files alone."""

import json
import os
import subprocess
import sys

from support import INPUTS, cli

TUNE = """
import pathlib, sys
from row_norms import COMPILER, PRIOR, RowNorms
from tilestep import IllegalDecision, Schedule
from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.installed import default_families
from tilestep.search.choice import choose
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.strategies.base import BudgetLeft
from tilestep.search.tuner import Tuner
from tilestep.search.warm_start import recorded_history

backend, store = LocalBackend(COMPILER, 1), Store(pathlib.Path(sys.argv[1]))
for rows in 256, 512:
    task = Task(RowNorms(rows, 40), host_target())
    history = recorded_history(task, default_families(), backend, store)
    tuner = Tuner(history, backend, store, strategy_named("stepwise"), 0, {}, PRIOR)
    for left in range(4, 0, -1):
        tuner.step(BudgetLeft(left / 4, left))
    recalled = recorded_history(task, default_families(), backend, store)
    choice = choose(recalled, backend, store)
    assert (choice.origin, choice.schedule) == ("measured", tuner.commit()), choice
    print(choice.schedule)
print(backend.verify(task, Schedule.parse("sweep tile(r,48)")).kind)
try:
    history.space.complete(Schedule.parse("direct"))
except IllegalDecision as refusal:
    print(refusal)
"""


def test_a_new_workload_is_searched_checked_stored_and_recalled(store, tmp_path):
    paths = filter(None, [str(INPUTS.with_name("toy") / "rows"), os.environ.get("PYTHONPATH")])
    with_toy = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    words = [sys.executable, "-c", TUNE, store]
    tuned = subprocess.run(words, env=with_toy, capture_output=True, text=True)
    assert tuned.returncode == 0, tuned.stderr
    *winners, spoiled, refusal = tuned.stdout.splitlines()
    assert {*winners} <= {f"sweep tile(r,{size})" for size in (1, 4, 16, 64)}
    assert (spoiled, refusal) == ("wrong", "direct: it computes no row_norms")

    listed = json.loads(cli("db", "list", "--json", env=with_toy).stdout)
    assert [(row["problem"], row["schedule"]) for row in listed] == [
        (f"RowNorms(rows={rows}, width=40)", winner)
        for rows, winner in zip((256, 512), winners, strict=True)
    ]
    # Without the package its records are kept, and the store still serves convolutions.
    lines = cli("db", "export", env=with_toy).stdout
    assert cli("db", "export").stdout == lines
    assert cli("tune", "mb1ic8ih6oc8kh3", "--trials", 2).returncode == 0

    (export := tmp_path / "records.jsonl").write_text(lines)
    copy = "--db", tmp_path / "copy.db"
    assert cli("db", "import", export, *copy, env=with_toy).returncode == 0
    assert cli("db", "export", *copy, env=with_toy).stdout == lines
