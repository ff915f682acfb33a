"""`tilestep compare --device`: the tuned kernel, `apply`'s guess and a plain one."""

import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from tilestep.plugin.devices import backend_for
from tilestep.plugin.options import Options
from tilestep.plugin.reports.standing import OURS, Standing
from tilestep.plugin.tuning import recorded_choices, tuned_choices
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.gpu.baseline import one_thread_an_output
from tilestep.schedules.measurement import Failed

GUESSED, PLAIN = "tilestep, not tuned", "one thread for each output"
_RACE_SECONDS = 1.5


def gpu_standings(task: Task, options: Options) -> list[Standing]:
    with tempfile.TemporaryDirectory() as folder:
        own = replace(options, db=Path(folder, "db"))
        guess, started = recorded_choices([task], own)[task].schedule, time.perf_counter()
        winner = tuned_choices([[(task, 1)]], own)[task].schedule
        tuning = time.perf_counter() - started
    entrants = [(OURS, winner), (GUESSED, guess), *((PLAIN, s) for s in one_thread_an_output(task))]
    with closing(backend_for(options)) as backend:
        times = backend.time_beside([(task, schedule) for _, schedule in entrants], _RACE_SECONDS)
        if isinstance(times, Failed):
            raise TilestepError(f"{task.problem}: the race failed ({times.kind}: {times.detail})")
        standings = []
        for name in (OURS, GUESSED, PLAIN):
            raced = ((t, s) for t, (each, s) in zip(times, entrants, strict=True) if each == name)
            seconds, schedule = min(raced, key=lambda pair: pair[0])
            spent = tuning if name == OURS else None
            if isinstance(error := backend.verify(task, schedule), Failed):
                standings.append(Standing(name, None, spent, None, f"{error.kind}: {error.detail}"))
            else:
                standings.append(Standing(name, seconds, spent, error, str(schedule)))
    return standings
