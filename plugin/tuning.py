"""One run of `tune` or `apply` over any number of sources."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.source import Source
from tilestep.passes.runtime.backend import LocalBackend
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.measurement import Failed
from tilestep.schedules.problem import Task
from tilestep.search.budget import Budget, Observer, spend
from tilestep.search.choice import Choice, choose
from tilestep.search.store import Store
from tilestep.search.strategies import strategy_named
from tilestep.search.tuner import Tuner, recorded_history


def backend_for(options: Options) -> LocalBackend:
    return LocalBackend(MLIR, options.threads)


def network_of(
    source: Source, options: Options, native: bool | None, *, in_place: bool = False
) -> Network:
    """With `native` undecided, it is read for a library if it can be one."""
    if native is None:
        try:
            return network_of(source, options, True)
        except InputError:
            native = False
    return Network(source, host_target(), options.threads, native=native, in_place=in_place)


def recorded_choices(tasks: Sequence[Task], options: Options) -> dict[Task, Choice]:
    """From the records, else the best first guess. Nothing is measured and nothing is stored."""
    backend = backend_for(options)
    with closing(Store(options.store_path, create=False)) as store:
        histories = (
            recorded_history(task, options.algorithms, backend, store)
            for task in dict.fromkeys(tasks)
        )
        return {history.space.task: choose(history, backend, store) for history in histories}


class Search:
    """After `run`, `choices` holds the best so far, even if the user interrupted it."""

    def __init__(self, options: Options) -> None:
        usable = len(os.sched_getaffinity(0))
        if options.threads > usable:
            raise InputError(
                f"{options.threads} threads cannot be measured on {usable} usable cores"
            )
        self._options, self._strategy = options, strategy_named(options.strategy)
        self.choices: dict[Task, Choice] = {}
        self.peaks: dict[Task, float] = {}
        self.was_interrupted = False
        self._store = Store(options.store_path)
        self.backend = backend_for(options)
        self.backend.worker.start()  # it imports its compiler while the input is read

    def run(self, networks: Sequence[Sequence[tuple[Task, int]]], observe: Observer) -> None:
        """Each network lists its tasks in the order in which they run, with how often they do."""
        options, backend, store = self._options, self.backend, self._store
        counts: Counter[Task] = Counter()
        for task, count in (entry for network in networks for entry in network):
            counts[task] += count
        shared: dict[str, Any] = {}
        tuners = {
            Tuner(
                recorded_history(task, options.algorithms, backend, store),
                backend,
                store,
                self._strategy,
                options.seed,
                shared,
            ): count
            for task, count in counts.items()
        }
        try:
            if tuners:
                sequences = [[task for task, _ in network] for network in networks]
                spend(Budget(options.time, options.trials), tuners, sequences, backend, observe)
            for tuner in tuners:
                self.peaks[tuner.task] = backend.peak(tuner.task) * options.threads
                self._review(tuner)
            if untried := sum(tuner.history.best is None for tuner in tuners):
                message = (
                    f"the budget ended before {untried} layers were tried; they get a first guess"
                )
                warnings.warn(message, stacklevel=1)
        except KeyboardInterrupt:
            self.was_interrupted = True
        self.choices = {tuner.task: choose(tuner.history, backend, store) for tuner in tuners}

    def _review(self, tuner: Tuner) -> None:
        history, problem = tuner.history, tuner.task.problem
        failures = [t.outcome for t in history.trials if isinstance(t.outcome, Failed)]
        if history.best is None and failures:
            last = f"{failures[-1].kind}: {failures[-1].detail}"
            raise TilestepError(f"{problem}: every candidate failed, the last by {last}")
        if history.best and not self.backend.is_vectorised(tuner.task, tuner.commit()):
            warnings.warn(f"{problem}: the winner's machine code is scalar", stacklevel=1)
        if failures:
            kinds = ", ".join(
                f"{n} {kind}" for kind, n in Counter(f.kind for f in failures).items()
            )
            warnings.warn(f"{problem}: candidates failed and were left out: {kinds}", stacklevel=1)

    def close(self) -> None:
        self.backend.close()
        self._store.close()
