"""The optimiser's own mechanism, open to users."""

import os
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Self, Unpack

from tilestep.passes.loader.model import Model
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.partial import note
from tilestep.plugin.devices import backend_for, device_for
from tilestep.plugin.files import WHOLE_SUFFIXES
from tilestep.plugin.importers import SourceLike, read_input
from tilestep.plugin.options import Options, TuneKeywords
from tilestep.plugin.result import NetworkResult, Result
from tilestep.plugin.tuning import network_of, prior_for, recorded_choices
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.backend import Backend
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import InputError
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.transaction import Savepoint
from tilestep.search.adviser import Adviser
from tilestep.search.choice import Choice
from tilestep.search.pieces import recorded_paces
from tilestep.search.prior.paces import PacedPrior
from tilestep.search.store import Store
from tilestep.search.warm_start import recorded_history


class Lowering(Savepoint):
    """One convolution of a module, lowered a decision at a time in transactions.

    `index` says which convolution, in program order. The other options are those of `tune`:
    `algorithms`, `db` and `prior` say what `next_decisions` lists, and what it predicts from.
    """

    def __init__(
        self, source: SourceLike, *, index: int = 0, **options: Unpack[TuneKeywords]
    ) -> None:
        settings = Options.of(**options)
        settings = ignoring(settings, OF_SEARCH, "a Lowering takes your decisions alone")
        settings = ignoring(settings, ["target"], "a Lowering is for this machine")
        settings = ignoring(settings, ["tolerance"], "a Lowering never runs the whole model")
        if settings.backend in ("transform", "script"):
            raise InputError("a Lowering writes no transform script; use tilestep.tune")
        self._source = read_input(source, settings)
        self._index, self._options = index, settings
        (site,) = self._network().sites
        backend = backend_for(settings)
        adviser = cache(partial(_adviser, site.task, backend, settings))
        super().__init__(site.task, backend, self._lower, site.decided, guide=adviser)

    def compile(self) -> Model:
        """The whole module as a callable on NumPy arrays. It is checked first.

        The committed decisions are finished by the default rules, as `measure` finishes them. Any
        other layer gets its recorded schedule, or else the prior's first choice.
        """
        return self._result(is_whole=True).compile()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write what `compile` builds, in any form that `Result.save` can."""
        self._result(is_whole=Path(path).suffix.lower() in WHOLE_SUFFIXES).save(path)

    def close(self) -> None:
        """End the worker process now, rather than when this object is collected."""
        self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _network(self) -> Network:
        device = device_for(self._options)
        return Network(
            self._source, device, is_whole=False, only=self._index, fuses=False
        ).checked()

    def _lower(self, schedule: Schedule) -> str:
        return str(self._network().lower_partly(lambda _: schedule))

    def _result(self, *, is_whole: bool) -> Result:
        """The op carries its schedule into the whole module, whose fusions may differ."""
        if self._options.api:
            self.close()  # an exclusive GPU admits one process, and the check needs it
        plan, alone = resolve(self.task, self.schedule), self._network()
        note(alone.reading.ops[0][0], plan.family.spell_out(plan))
        network = network_of(replace(self._source, module=alone.module), self._options, is_whole)
        others = [site.task for site in network.sites if site.task not in network.decided]
        choices = recorded_choices(others, self._options) | {
            task: Choice(schedule, "guessed", None, 0) for task, schedule in network.decided.items()
        }
        return NetworkResult(network, self._options, choices, {})


def _adviser(task: Task, backend: Backend, options: Options) -> Adviser:
    with closing(Store(options.store_path, create=False)) as store:
        history = recorded_history(task, options.algorithms, backend, store)
        paces = recorded_paces(store, backend.name, backend.version, task.target)
    return Adviser(history, PacedPrior(prior_for(options), paces))
