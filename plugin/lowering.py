"""The optimiser's own mechanism, open to users."""

from contextlib import closing
from functools import cache, partial
from typing import Any, Self

from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.plugin.devices import backend_for
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import prior_for
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.backend import Backend
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.transaction import Savepoint
from tilestep.search.adviser import Adviser
from tilestep.search.store import Store
from tilestep.search.warm_start import recorded_history


class Lowering(Savepoint):
    """One convolution of a module, lowered a decision at a time in transactions.

    `index` says which convolution, in program order. The other options are those of `tune`:
    `algorithms`, `db` and `prior` say what `next_decisions` lists, and what it predicts from.
    """

    def __init__(self, source: Any, *, index: int = 0, **options: Any) -> None:
        settings = ignoring(
            Options.of(**options), OF_SEARCH, "a Lowering takes your decisions alone"
        )
        settings = ignoring(settings, ["target"], "a Lowering is for this machine's CPU")
        self._source = read_input(source, settings)
        self._index, self._threads = index, settings.threads
        (site,) = self._network().sites
        backend = backend_for(settings)
        adviser = cache(partial(_adviser, site.task, backend, settings))
        super().__init__(site.task, backend, self._lower, guide=adviser)

    def close(self) -> None:
        """End the worker process now, rather than when this object is collected."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _network(self) -> Network:
        return Network(self._source, host_target(), self._threads, native=False, only=self._index)

    def _lower(self, schedule: Schedule) -> str:
        return str(self._network().lower_partly(schedule))


def _adviser(task: Task, backend: Backend, options: Options) -> Adviser:
    with closing(Store(options.store_path, create=False)) as store:
        return Adviser(
            recorded_history(task, options.algorithms, backend, store), prior_for(options)
        )
