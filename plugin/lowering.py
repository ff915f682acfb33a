"""The optimiser's own mechanism, open to users."""

from typing import Any, Self

from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.plugin.devices import backend_for
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.transaction import Savepoint


class Lowering(Savepoint):
    """One convolution of a module, lowered a decision at a time in transactions.

    `index` says which convolution, in program order. The other options are those of `tune`.
    """

    def __init__(self, source: Any, *, index: int = 0, **options: Any) -> None:
        unused = *OF_SEARCH, "algorithms", "db", "prior"
        settings = ignoring(Options.of(**options), unused, "a Lowering takes your decisions alone")
        settings = ignoring(settings, ["target"], "a Lowering is for this machine's CPU")
        self._source = read_input(source, settings)
        self._index, self._threads = index, settings.threads
        (site,) = self._network().sites
        super().__init__(site.task, backend_for(settings), self._lower)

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
