"""What `tune` and `apply` return: the layers' schedules, and the code that they make."""

import io
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec

from tilestep.passes.built import Built
from tilestep.passes.gpu.program import GpuProgram
from tilestep.passes.loader.model import Model
from tilestep.passes.mlir.library.link import link
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.network import Site, Tunable
from tilestep.passes.mlir.reader.reader import Skipped
from tilestep.passes.transform.network import ScriptedNetwork
from tilestep.plugin import external_weights, files
from tilestep.plugin.arranging import plan_fusions, tuned_fusions
from tilestep.plugin.build import Build, recorded_build
from tilestep.plugin.options import Options
from tilestep.plugin.progress import announce
from tilestep.plugin.proof import Proof, build_and_prove
from tilestep.plugin.targets import ONLY_LIBRARIES, runs_here
from tilestep.plugin.tuning import network_of, recorded_choices
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.precisions import Precisions
from tilestep.search.choice import Choice
from tilestep.search.network.journal import MoveRecord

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
    layout: str | None = None  # of its result, where the network's arrangement chose one


class Result(ABC):
    def __init__(self, name: str, target: Target, options: Options, *, was_interrupted: bool):
        self.name, self.target, self._options = name, target, options
        self.interrupted = was_interrupted
        # With several targets this result is the widest's, and these are the others', in order.
        self.narrower: Sequence[Result] = []
        self.layers: list[Layer] = []
        self.tasks: list[Task] = []  # of each layer
        self.skipped: list[Skipped] = []
        # The sizes that were tuned for, of each input that `--shape` did not name in full.
        self.chosen_shapes: list[dict[str, tuple[int, ...]]] = []
        # Every transaction on the network as a whole, in this run and in earlier ones.
        self.moves: list[MoveRecord] = []
        self.precisions: Precisions | None = None  # that `tolerance` chose
        self.proof: Proof | None = None  # set once the whole module has been checked

    @property
    def seconds(self) -> float | None:
        """Of all tuned layers together, each as often as it runs."""
        times = [layer.seconds * layer.count for layer in self.layers if layer.seconds]
        return sum(times) if times and len(times) == len(self.layers) else None

    def compile(self) -> Model:
        """The whole module as a callable on NumPy arrays. It is checked first."""
        for result in (self, *self.narrower):
            if runs_here(result.target) and runs_here(result.program.target):
                return result.program.load()
        raise TilestepError(f"this machine cannot run code for {self.target.isa.name}")

    @property
    def ir(self) -> str:
        return str(self.lower())

    def as_json(self) -> dict[str, Any]:
        return {
            "input": self.name,
            "seconds": self.seconds,
            "layers": [asdict(layer) for layer in self.layers],
            "skipped": [asdict(skipped) for skipped in self.skipped],
            "chosen_shapes": self.chosen_shapes,
            "moves": msgspec.to_builtins(self.moves),
            "precisions": msgspec.to_builtins(self.precisions),
            "check": self.proof and asdict(self.proof),
            "narrower": [{"cpu": each.target.key} | each.as_json() for each in self.narrower],
        }

    @abstractmethod
    def tvm_kernels(self) -> dict[str, "TvmKernel"]:
        """Each layer's schedule as a TVM function, in the order of `layers`."""

    @abstractmethod
    def lower(self) -> Any:
        """A new MLIR module operation, with its convolutions lowered."""

    @property
    @abstractmethod
    def script(self) -> str:
        """The schedules in upstream's transform dialect. The module is checked under it first."""

    @abstractmethod
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.mlir`, `.mlirbc`, `.so` with a header, `.onnx`, `.tsgpu`, or TVM's `.py`."""

    @property
    @abstractmethod
    def program(self) -> Built:
        """The module's objects and data, checked as a whole."""


class NetworkResult(Result):
    def __init__(
        self,
        network: Tunable,
        options: Options,
        choices: Mapping[Task, Choice],
        peaks: Mapping[Task, float],
        *,
        was_interrupted: bool = False,
    ) -> None:
        source = network.source
        super().__init__(source.name, network.target, options, was_interrupted=was_interrupted)
        self.skipped, self.chosen_shapes = network.skipped, network.chosen_shapes
        self.precisions, self._source, self._choices = source.precisions, source, dict(choices)
        self._unused: Tunable | None = network
        self.is_timed, self._is_whole = bool(peaks), network.is_whole
        self._build = self._build_of(network)
        self.moves = self._build.moves
        alike: dict[object, list[Site]] = {}
        for site in (*network.sites, *tuned_fusions(network, options)):
            code = site.task, self._build.schedule_of(site), self._build.layout_of(site)
            alike.setdefault(code, []).append(site)
        layers = [(s[0].task, self._layer(s, peaks.get(s[0].task))) for s in alike.values()]
        layers.sort(key=lambda pair: -(pair[1].seconds or 0) * pair[1].count)
        self.tasks, self.layers = [task for task, _ in layers], [layer for _, layer in layers]

    def tvm_kernels(self) -> dict[str, "TvmKernel"]:
        from tilestep.passes.tvm.decisions import kernels_of

        self._require_one_target()
        if self._options.api:
            raise InputError("TVM's functions are for a CPU")
        if self._options.script:
            raise InputError("TVM has no function for a transform script")
        tasks = (task for task in self.tasks if isinstance(task.problem, Problem))
        return kernels_of((task, self._choices[task].schedule) for task in tasks)

    def lower(self) -> Any:
        self._require_one_target()
        external_weights.refuse_module(self._options)
        network, build = self._network(is_whole=False)
        if isinstance(network, ScriptedNetwork):
            network.require_proof(lambda: self.program)
        return network.lower(build.schedule_of, build.ways)

    @property
    def script(self) -> str:
        if self._options.backend not in ("transform", "script"):
            raise InputError('a transform script needs backend="transform"')
        self.lower()
        network, build = self._network(is_whole=False)
        return cast(ScriptedNetwork, network).script(build.schedule_of)

    def save(self, path: str | os.PathLike[str]) -> None:
        path = Path(path)
        files.check_output(path, files.suffixes_for(path, self._options.api))
        if files.is_script(path):
            files.write_atomically(path, self.script.encode())
        elif path.suffix.lower() == ".tsgpu":
            files.write_atomically(path, cast(GpuProgram, self.program).encode())
        elif path.suffix.lower() == ".so":
            program, *narrower = self.programs()
            announce(f"linking {path}")
            with files.staging(path) as folder:
                library, header = link(program, path.stem, folder, narrower, path.suffix)
                external_weights.write_beside(path, program.external)
                header.replace(path.with_suffix(".h").resolve())
                library.replace(path.resolve())
        elif path.suffix.lower() == ".onnx":
            from tilestep.plugin.ort import as_one_region, save_for_runtime

            save_for_runtime(path, as_one_region(self._source), [self], self._options)
        elif path.suffix.lower() == ".py":
            from tilestep.passes.tvm.decisions import script_of

            files.write_atomically(path, script_of(self.tvm_kernels()).encode())
        elif path.suffix.lower() == ".mlirbc":
            self.lower().write_bytecode(stream := io.BytesIO())
            files.write_atomically(path, stream.getvalue())
        else:
            files.write_atomically(path, self.ir.encode())

    @cached_property
    def program(self) -> Built:
        announce(f"compiling {self.name}")
        network, chosen = self._network(is_whole=True)
        build = partial(network.compile, chosen.schedule_of, chosen.ways, chosen.arena)
        if not runs_here(network.target_under(chosen.schedule_of, chosen.ways)):
            message = f"{self.name}: not checked, as this machine cannot run {self.target.isa.name}"
            warnings.warn(message, stacklevel=1)
        elif not self._source.counts:
            program, self.proof = build_and_prove(
                self._source, build, self._options, timed=self.is_timed
            )
            return program
        if self._source.has_random_weights:
            warnings.warn(
                f"{self.name}: it has no weights, so random ones are built in; "
                "use --weights argument to pass your own",
                stacklevel=1,
            )
        return build()

    def programs(self) -> list[Program]:
        """For each target, the widest first."""
        return [cast(Program, each.program) for each in (self, *self.narrower)]

    def _require_one_target(self) -> None:
        if self.narrower:
            raise InputError(ONLY_LIBRARIES)

    def _network(self, *, is_whole: bool) -> tuple[Tunable, Build]:
        if self._options.backend == "tvm":
            warnings.warn(
                f"{self.name}: this output has MLIR's code for the schedules that TVM ran; "
                "write .py for TVM's own functions",
                stacklevel=1,
            )
        network, self._unused = self._unused, None
        if network is None or network.is_whole != is_whole:
            network = network_of(self._source, self._options, is_whole)
        # Another run may have changed the store since, and `layers` must stay true.
        build = self._build if is_whole == self._is_whole else self._build_of(network)
        plan_fusions(network, self._choices)
        return network, build

    def _build_of(self, network: Tunable) -> Build:
        sites = *network.sites, *tuned_fusions(network, self._options)
        unseen = [site.task for site in sites if site.task not in self._choices]
        self._choices |= recorded_choices(unseen, self._options, network.decided)
        return recorded_build(network, self._choices, self._options)

    def _layer(self, sites: list[Site], peak: float | None) -> Layer:
        task, choice = sites[0].task, self._build.choice_of(sites)
        timed = choice.timed
        rate = task.problem.flops / timed.seconds if timed else None
        return Layer(
            name=sites[0].location,
            problem=str(task.problem),
            count=sum(site.count for site in sites),
            locations=[site.location for site in sites],
            algorithm=choice.schedule.family,
            schedule=str(choice.schedule),
            origin=choice.origin,
            trials=choice.trials,
            seconds=timed.seconds if timed else None,
            gflops=rate / 1e9 if rate else None,
            share_of_peak=rate / peak if rate and peak else None,
            error=timed.error if timed else None,
            layout=self._build.layout_of(sites[0]),
        )
