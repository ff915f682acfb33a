"""Writes a model that ONNX Runtime runs, with a library of our regions beside it."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Protocol, TypeVar

import onnx
from onnx import external_data_helper

from tilestep.passes.check.calls import CheckedCall
from tilestep.passes.check.rule import BITS_IN, Verdict, judge
from tilestep.passes.loader.safetensors import SUFFIX
from tilestep.passes.measure import contest
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.source import Source
from tilestep.passes.onnx import noise
from tilestep.passes.onnx.check.peers import RUNTIME
from tilestep.passes.onnx.check.referee import Referee
from tilestep.passes.onnx.file import OnnxFile, weight_locations
from tilestep.passes.onnx.module import OnnxSource
from tilestep.passes.ort import runs
from tilestep.passes.ort.library import link_operators
from tilestep.passes.ort.regions import Split
from tilestep.plugin import external_weights, files
from tilestep.plugin.options import Options
from tilestep.plugin.progress import announce
from tilestep.plugin.proof.finding import MOST_LOSS, PATIENCE, Proof
from tilestep.plugin.targets import runs_here, target_for
from tilestep.plugin.tolerance import held_to, narrowest_of
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.precisions import Precisions
from tilestep.search.network import journal
from tilestep.search.network.journal import MoveRecord

_RACE_SECONDS = 0.5
_MOST_INSIDE = 1 << 30  # bytes of weights. A file of protobuf ends at 2 GiB
_Answer = TypeVar("_Answer")


class Part(Protocol):
    """The result for one region."""

    target: Target
    tasks: list[Task]
    precisions: Precisions | None
    is_timed: bool

    def programs(self) -> list[Program]: ...


def in_runtime(job: Callable[[], _Answer]) -> _Answer:
    return isolated([job], RUNTIME, PATIENCE)[0]


def samples_of(options: Options) -> list[CheckedCall]:
    return [CheckedCall("main", dict(each.arrays), each.name) for each in options.inputs]


def as_one_region(source: Source) -> Split:
    if not isinstance(source, OnnxSource):
        raise InputError(f"{source.name}: only an ONNX model can be written as .onnx")
    return Split.whole(source.file)


def require_fixed_ranks(source: Source) -> None:
    """A library keeps an axis that such a node removes, which only ONNX Runtime can do for it."""
    file = as_one_region(source).file
    if any(None in each.shape for each in file.inputs) and file.squeezes_without_axes:
        raise InputError(f"{file.name}: a Squeeze without axes may change a rank")


def save_for_runtime(
    path: Path, split: Split, parts: Sequence[Part], options: Options
) -> Proof | None:
    """After a search, a region stays only if the whole model is faster with it."""
    for each in (path, *files.companions_of(path)):
        files.check_output(each, (), _files_of(split.file))
    is_external, proof = options.weights == "external", None
    if is_external:
        external_weights.check_library(path, options)
    # A region that went back to ONNX Runtime would no longer follow the file of weights.
    races = any(part.is_timed for part in parts) and not is_external
    subject = _subject(split, parts, options)
    recalled = () if races or is_external else _recorded_rollbacks(subject, options)
    kept = _kept(split, range(len(parts)), recalled)
    with files.staging(path) as folder:
        draft = _Draft(split, parts, options, path, folder)
        draft.link(kept)
        if all(any(runs_here(each.target) for each in parts[i].programs()) for i in kept):
            announce(f"checking {path}")
            samples = samples_of(options)
            baseline = in_runtime(partial(runs.baseline_of, split.file, options.shapes, samples))
            if races and baseline.typical:
                moves = tuple(draft.keep_the_faster(baseline.typical))
                head = journal.FORMAT_VERSION, subject, split.file.name, time.time()
                with closing(journal.NetworkStore(options.store_path)) as store:
                    store.add_entries([journal.Entry(*head, (), moves)])
            proof = draft.prove(baseline)
        if not draft.operators:
            warnings.warn(f"{path}: all of its nodes are left to ONNX Runtime", stacklevel=1)
        draft.hand_over()
    return proof


def _subject(split: Split, parts: Sequence[Part], options: Options) -> journal.Subject:
    """Like a schedule, the choice of regions holds for any weights."""
    regions = [
        (sorted(region.owned), sorted({str(task.problem) for task in part.tasks}))
        for region, part in zip(split.regions, parts, strict=True)
    ]
    known_by = [node.op_type for node in split.file.model.graph.node], regions
    network = f"{sha256(repr(known_by).encode()).hexdigest()[:32]} in regions"
    conditions = options.threads, options.backend, MLIR.version, options.algorithms
    target = parts[0].target if parts else target_for(options)
    return journal.Subject(network, target.key, *conditions)


def _recorded_rollbacks(subject: journal.Subject, options: Options) -> Sequence[MoveRecord]:
    with closing(journal.NetworkStore(options.store_path, create=False)) as store:
        return next((entry.moves for entry in reversed([*store.entries(subject)])), ())


def _kept(split: Split, numbers: Iterable[int], rollbacks: Iterable[MoveRecord]) -> list[int]:
    """Those of the regions that no rollback names. Each rollback gets a warning."""
    kept = list(numbers)
    for move in rollbacks:
        names = " and ".join(split.regions[i].file.name for i in kept if i in move.nodes)
        warnings.warn(f"{names}: left to ONNX Runtime, as {move.reason}", stacklevel=1)
        kept = [number for number in kept if number not in move.nodes]
    return kept


def _files_of(file: OnnxFile) -> list[Path]:
    names = Path(file.name).name, *weight_locations(file.model.graph)
    return [file.folder / name for name in names]


class _Draft:
    """The outputs, while they lie in a folder of their own."""

    def __init__(
        self, split: Split, parts: Sequence[Part], options: Options, path: Path, folder: Path
    ) -> None:
        self._split, self._parts, self._options = split, parts, options
        self._path, self._folder = path, folder

    def link(self, kept: Sequence[int]) -> None:
        builds = [self._parts[i].programs() for i in kept]
        announce(f"linking {self._path.with_suffix('.so')}")
        architecture = target_for(self._options).isa.architecture
        self._library, self._domain = link_operators(
            builds, architecture, self._path.stem, self._folder
        )
        for programs in builds:
            external_weights.write_beside(self._library, programs[0].external)
        self._precision = narrowest_of(self._options, (self._parts[i].precisions for i in kept))
        self.operators = {number: self._split.regions[i] for number, i in enumerate(kept)}
        self._model = self._write([*self.operators])

    def _write(self, numbers: Sequence[int], place: str = "model") -> Path:
        """The model with these of the library's operators."""
        model = self._split.joined({i: self.operators[i] for i in numbers}, self._domain)
        large = self._split.file.embed_weights(model.graph)
        size = sum(len(tensor.raw_data) for tensor in large)
        (folder := self._folder / place).mkdir(exist_ok=True)
        weights = folder / files.companions_of(self._path)[1].name
        weights.unlink(missing_ok=True)
        for tensor in large * (size > _MOST_INSIDE):
            if len(tensor.dims) > 1:  # shape inference reads the values of vectors
                external_data_helper.set_external_data(tensor, weights.name)
        onnx.save_model(model, folder / self._path.name, "protobuf")
        return folder / self._path.name

    def keep_the_faster(self, calls: Sequence[CheckedCall]) -> list[MoveRecord]:
        """Each region is rolled back in turn, and then all that remain. Returns what was lost."""
        kept, rollbacks = [*self.operators], []
        for tried in [*([number] for number in kept), *[kept] * (len(kept) > 1)]:
            if not (dropped := tuple(number for number in kept if number in tried)):
                continue
            names = " and ".join(self.operators[i].file.name for i in dropped)
            announce(f"timing the whole model with and without {names}")
            rest = [number for number in kept if number not in dropped]
            models = {"with": self._write(kept), "without": self._write(rest, "rival")}
            times = in_runtime(partial(self._race, models, calls))
            if (after := times["with"]) >= (before := times.get("without", float("inf"))):
                reason = f"`tune` found the model {after / before:.2f} times as fast so"
                head = "region", "run it as an operator", dropped, names
                rollbacks.append(MoveRecord(*head, "rollback", reason, before, after))
                kept = _kept(self._split, kept, rollbacks[-1:])
        if len(kept) < len(self.operators):
            self.link(kept)
        else:
            self._write(kept)
        return rollbacks

    def _race(self, models: Mapping[str, Path], calls: Sequence[CheckedCall]) -> dict[str, float]:
        def runner(model: Path) -> Callable[[], object]:
            threads = self._options.threads
            session = runs.open_written(model, self._library, threads, is_optimised=True)
            return lambda: [session.run(None, call.inputs) for call in calls]

        runners = {"with": runner(models["with"])}
        with suppress(Exception):  # it may lack an operator that we have
            (rival := runner(models["without"]))()
            runners["without"] = rival
        return contest.race(runners, _RACE_SECONDS)

    def prove(self, baseline: runs.Baseline) -> Proof | None:
        name = self._split.file.name
        try:
            verdicts = in_runtime(lambda: list(self._verdicts(baseline)))
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise TilestepError(
                f"{name}: in {RUNTIME} the new model fails ({runs.cause_of(error)}); "
                "nothing was written"
            ) from None
        for gap in baseline.gaps if self._split.foreign else ():  # else the region's check told
            warnings.warn(f"{name}: {gap}", stacklevel=1)
        if not verdicts:
            return None
        calls, worst = [case.call for case in baseline.cases], max(verdicts, key=lambda x: x.error)
        return Proof(
            worst.error,
            None,
            baseline.cases[0].peer,
            tuple(str(call) for call in calls if not call.sample),
            by_node=worst.is_refereed,
            in_bf16=self._precision == "bf16",
            precision=self._precision,
            samples=tuple(call.sample for call in calls if call.sample),
        )

    def _verdicts(self, baseline: runs.Baseline) -> Iterator[Verdict]:
        file, options = self._split.file, self._options
        session = runs.open_written(self._model, self._library, options.threads, is_optimised=False)
        referee = Referee(file, BITS_IN[self._precision])
        for case in (each for each in baseline.cases if not each.may_be_refused):
            ours = runs.results_of(session, baseline.outputs, case.call.inputs)
            if noise.keyed(file.model):
                continue  # it draws other numbers than the baseline did
            exact = referee.runs(case.call.inputs, baseline.outputs)
            tolerance = options.tolerance if case.call.sample else None
            refereed = partial(judge, ours, case.outputs, exact)
            verdicts = held_to(tolerance, ours, case.outputs, refereed)
            for name, verdict in zip(baseline.outputs, verdicts, strict=True):
                is_unfit = options.precision != "f32" and verdict.loss > MOST_LOSS
                fault = verdict.fault or f"loses too much to {options.precision}" * is_unfit
                if fault:
                    raise TilestepError(f"on {case.call.sample or case.call}, {name!r} {fault}")
            yield from verdicts

    def hand_over(self) -> None:
        """The model comes last. Until then the old one refuses the new library."""
        library, weights = files.companions_of(self._path)
        self._library.replace(library.resolve())
        if (own := self._library.with_suffix(SUFFIX)).exists():
            own.replace(library.with_suffix(SUFFIX).resolve())
        if (own := self._model.with_name(weights.name)).exists():
            own.replace(weights.resolve())
        self._model.replace(self._path.resolve())
