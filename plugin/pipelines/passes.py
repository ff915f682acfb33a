"""The three passes: tilestep-tune, tilestep-apply and tilestep-lower."""

import warnings
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, fields, replace
from os import PathLike
from typing import Any, ClassVar

from mlir import ir
from mlir.passmanager import ExternalPass

from tilestep.passes.mlir.network import Network, Tunable
from tilestep.passes.mlir.reader.shapes import specialise
from tilestep.passes.mlir.source import Source
from tilestep.plugin.arranging import tune_networks
from tilestep.plugin.build import recorded_build
from tilestep.plugin.devices import device_for
from tilestep.plugin.importers.applicable import applicable
from tilestep.plugin.options import Options
from tilestep.plugin.samples import with_samples
from tilestep.plugin.tolerance import within_tolerance
from tilestep.plugin.tuning import Search, network_of
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class ModulePass:
    """For `PassManager.add` on `builtin.module`. The fields are the pass's options."""

    name: ClassVar[str]
    searches: ClassVar[bool] = False
    threads: int | str = 1
    device: str | None = None

    def __post_init__(self) -> None:
        self._options()

    def __call__(self, module: ir.Operation, running: ExternalPass) -> None:
        try:
            self.run(module)
        except (TilestepError, OSError) as error:
            module.location.emit_error(f"{self.name}: {error}")
            running.signal_pass_failure()

    @property
    def __name__(self) -> str:
        return self.name

    def run(self, module: ir.Operation) -> None:
        """Rewrite the module in place."""
        module, options = module.operation, self._options()
        if module.name != "builtin.module":
            raise InputError(
                f"it adds functions, so it cannot run on {module.name}: add it to a PassManager "
                "on builtin.module, or write the pipeline for tilestep.pass_manager"
            )
        source = Source("module", module)
        options = applicable(options, source)
        if options.shapes:
            with module.context:
                specialise(module, options.shapes, ())
        network = self._read(with_samples(source, options), options)
        for skipped in network.skipped:
            warnings.warn(str(skipped), stacklevel=1)
        self._lower(network, options)

    def _options(self) -> Options:
        return Options.of(**{name: v for name, v in vars(self).items() if name != "schedule"})

    def _read(self, source: Source, options: Options) -> Tunable:
        source = within_tolerance(source, options, recalls=not self.searches)
        return network_of(source, options, False, in_place=True)

    def _lower(self, network: Tunable, options: Options) -> None:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class ApplyPass(ModulePass):
    """Lowers each convolution by its record, or else by the prior's first choice."""

    name = "tilestep-apply"
    algorithms: str | Sequence[str] | None = None
    db: str | PathLike[str] | None = None
    shapes: object = None
    prior: str | PathLike[str] | None = None
    target: str | None = None
    precision: str | None = None
    tolerance: float | str | None = None
    inputs: object = None

    def _lower(self, network: Tunable, options: Options) -> None:
        build = recorded_build(network, {}, options)
        network.lower(build.schedule_of, build.ways)


@dataclass(frozen=True, kw_only=True)
class TunePass(ApplyPass):
    """Tunes each convolution, then lowers it."""

    name = "tilestep-tune"
    searches = True
    time: float | str | None = None
    trials: int | str | None = None
    strategy: str | None = None
    seed: int | str | None = None
    cluster: str | None = None

    def _lower(self, network: Tunable, options: Options) -> None:
        try:
            with closing(Search(replace(options, target=options.target or "native"))) as search:
                tune_networks(search, [network])
            if search.was_interrupted:
                raise KeyboardInterrupt
        except KeyboardInterrupt:
            raise TilestepError("interrupted; the finished trials are recorded") from None
        build = recorded_build(network, search.choices, options)
        network.lower(build.schedule_of, build.ways)


@dataclass(frozen=True, kw_only=True)
class LowerPass(ModulePass):
    """Applies a written schedule, whole or partial, to each convolution after its earlier ones."""

    name = "tilestep-lower"
    schedule: str = ""

    def _read(self, source: Source, options: Options) -> Tunable:
        device = device_for(options)
        return Network(source, device, is_whole=False, in_place=True, fuses=False).checked()

    def _lower(self, network: Tunable, options: Options) -> None:
        assert isinstance(network, Network)
        added = Schedule.parse(self.schedule)
        network.lower_partly(
            lambda site: site.decided.then(*(x for x in added if x not in site.decided.decisions))
        )


PASSES: dict[str, type[ModulePass]] = {kind.name: kind for kind in (TunePass, ApplyPass, LowerPass)}


def make_pass(name: str, options: dict[str, str]) -> ModulePass:
    known = [field.name for field in fields(PASSES[name])]
    given: dict[str, Any] = {
        "shapes" if key == "shape" else key: text for key, text in options.items()
    }
    if unknown := [key for key in given if key not in known]:
        raise InputError(f"{name} has no option {unknown[0]!r}; it takes {', '.join(known)}")
    for key in given.keys() & {"shapes", "inputs"}:
        given[key] = given[key].split(";")
    return PASSES[name](**given)
