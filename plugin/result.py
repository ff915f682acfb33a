"""What `tune` and `apply` return: the layers' schedules, and the code that they make."""

import io
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilestep.passes.loader.model import Model
from tilestep.passes.mlir.graph.graph import Skipped
from tilestep.passes.mlir.library.link import link
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.network import Network, Site
from tilestep.plugin import files
from tilestep.plugin.options import Options
from tilestep.plugin.proof import Proof, build_and_prove
from tilestep.plugin.targets import runs_here
from tilestep.plugin.tuning import network_of, recorded_choices
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.schedule import Schedule
from tilestep.search.choice import Choice

if TYPE_CHECKING:
    from tilestep.passes.tvm.decisions import TvmKernel

JSON_VERSION = 1


@dataclass(frozen=True)
class Layer:
    """One distinct convolution. The measured fields are None where nothing was measured."""

    name: str
    problem: str
    count: int
    locations: list[str]
    algorithm: str
    schedule: str
    origin: str  # "measured", "borrowed" from a problem of the same sizes, or "guessed"
    trials: int
    seconds: float | None
    gflops: float | None  # of the plain sum of products, so Winograd can pass the peak
    share_of_peak: float | None
    error: float | None


class Result:
    def __init__(
        self,
        network: Network,
        options: Options,
        choices: Mapping[Task, Choice],
        peaks: Mapping[Task, float],
        *,
        was_interrupted: bool = False,
    ) -> None:
        self.name = network.source.name
        self.target = network.target
        self.interrupted = was_interrupted
        self.skipped: list[Skipped] = network.graph.skipped
        self.is_slow_at_other_sizes = network.graph.is_slow_at_other_sizes
        self.proof: Proof | None = None  # set once the whole module has been checked
        self._source, self._options, self._choices = network.source, options, dict(choices)
        self._unused: Network | None = network
        self._is_timed = bool(peaks)
        by_task: dict[Task, list[Site]] = {}
        for site in network.sites:
            by_task.setdefault(site.task, []).append(site)
        layers = {task: self._layer(sites, peaks.get(task)) for task, sites in by_task.items()}
        order = sorted(layers, key=lambda task: -(layers[task].seconds or 0) * layers[task].count)
        self.tasks, self.layers = order, [layers[task] for task in order]

    @property
    def seconds(self) -> float | None:
        """Of all tuned layers together, each as often as it runs."""
        times = [layer.seconds * layer.count for layer in self.layers if layer.seconds]
        return sum(times) if times and len(times) == len(self.layers) else None

    def compile(self) -> Model:
        """The whole module as a callable on NumPy arrays. It is checked first."""
        if not runs_here(self.target):
            raise TilestepError(f"this machine cannot run code for {self.target.isa.name}")
        return self.program.load()

    def tvm_kernels(self) -> dict[str, "TvmKernel"]:
        """Each layer's schedule as a TVM function, in the order of `layers`."""
        from tilestep.passes.tvm.decisions import kernels_of

        return kernels_of({task: self._choices[task].schedule for task in self.tasks})

    def lower(self) -> Any:
        """A new MLIR module operation, with its convolutions lowered."""
        return self._network(native=False).lower(self._schedule_of)

    @property
    def ir(self) -> str:
        return str(self.lower())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.mlir`, `.mlirbc`, `.so` with a C header beside it, or TVMScript as `.py`."""
        path = Path(path)
        files.check_output(path)
        if path.suffix.lower() == ".so":
            program = self.program
            with files.staging(path) as folder:
                library, header = link(program, path.stem, folder)
                header.replace(path.with_suffix(".h").resolve())
                library.replace(path.resolve())
        elif path.suffix.lower() == ".py":
            from tilestep.passes.tvm.decisions import script_of

            files.write_atomically(path, script_of(self.tvm_kernels()).encode())
        elif path.suffix.lower() == ".mlirbc":
            self.lower().write_bytecode(stream := io.BytesIO())
            files.write_atomically(path, stream.getvalue())
        else:
            files.write_atomically(path, self.ir.encode())

    def as_json(self) -> dict[str, Any]:
        return {
            "input": self.name,
            "seconds": self.seconds,
            "layers": [asdict(layer) for layer in self.layers],
            "skipped": [asdict(skipped) for skipped in self.skipped],
            "check": self.proof and asdict(self.proof),
        }

    @cached_property
    def program(self) -> Program:
        """The module's objects and data, checked as a whole."""
        network = self._network(native=True)
        build = partial(network.compile, self._schedule_of)
        if not runs_here(self.target):
            message = f"{self.name}: not checked, as this machine cannot run {self.target.isa.name}"
            warnings.warn(message, stacklevel=1)
        elif not self._source.counts:
            program, self.proof = build_and_prove(
                self._source, build, self._options, timed=self._is_timed
            )
            return program
        if self._source.counts and self._options.weights == "constant":
            warnings.warn(
                f"{self.name}: it has no weights, so random ones are built in; "
                "use --weights argument to pass your own",
                stacklevel=1,
            )
        return build()

    def _network(self, *, native: bool) -> Network:
        if self._options.backend == "tvm":
            warnings.warn(
                f"{self.name}: this output has MLIR's code for the schedules that TVM ran; "
                "write .py for TVM's own functions",
                stacklevel=1,
            )
        network, self._unused = self._unused, None
        if network is None or network.native != native:
            network = network_of(self._source, self._options, native)
        unseen = [site.task for site in network.sites if site.task not in self._choices]
        self._choices |= recorded_choices(unseen, self._options)
        return network

    def _schedule_of(self, site: Site) -> Schedule:
        return self._choices[site.task].schedule

    def _layer(self, sites: list[Site], peak: float | None) -> Layer:
        task = sites[0].task
        choice = self._choices[task]
        layer = Layer(
            name=sites[0].location,
            problem=str(task.problem),
            count=sum(site.count for site in sites),
            locations=[site.location for site in sites],
            algorithm=choice.schedule.family,
            schedule=str(choice.schedule),
            origin=choice.origin,
            trials=choice.trials,
            seconds=None,
            gflops=None,
            share_of_peak=None,
            error=None,
        )
        if choice.timed is None:
            return layer
        rate = task.problem.flops / choice.timed.seconds
        share = rate / peak if peak else None
        return replace(
            layer,
            seconds=choice.timed.seconds,
            gflops=rate / 1e9,
            share_of_peak=share,
            error=choice.timed.error,
        )
