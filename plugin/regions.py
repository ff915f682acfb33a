"""An ONNX model that the importer cannot take whole, as regions between ONNX Runtime's nodes."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import NoReturn

import onnx
import onnx.inliner

from tilestep.passes.mlir.reader.reader import Skipped
from tilestep.passes.mlir.reader.shapes import public_functions, tune_for
from tilestep.passes.mlir.source import Source
from tilestep.passes.onnx.file import OnnxFile, node_name
from tilestep.passes.onnx.graphs import UnsupportedNode
from tilestep.passes.onnx.module import import_onnx
from tilestep.passes.ort import runs
from tilestep.passes.ort.regions import Region, Split, has_layer, split
from tilestep.plugin.files import OTHER_ROUTE
from tilestep.plugin.importers import SourceLike, onnx_file
from tilestep.plugin.importers.applicable import applicable
from tilestep.plugin.options import Options
from tilestep.plugin.ort import in_runtime, samples_of, save_for_runtime
from tilestep.plugin.progress import announce
from tilestep.plugin.result import NetworkResult, Result
from tilestep.plugin.sample_files import Sample
from tilestep.plugin.targets import target_for
from tilestep.plugin.tolerance import shared_among
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError


@dataclass(frozen=True)
class Regions:
    split: Split
    sources: Sequence[tuple[Source, tuple[Sample, ...]]]  # of each, with the values that reach it
    refusal: InputError  # of the model as a whole

    def parts(self, options: Options) -> list[tuple[Source, Options]]:
        shared = shared_among(len(self.sources), options)
        return [(source, replace(shared, shapes=(), inputs=own)) for source, own in self.sources]

    def result(self, parts: Sequence[NetworkResult], options: Options) -> Result:
        return _RegionsResult(self, parts, options)


def read_regions(
    given: SourceLike, options: Options, refusal: InputError, divides: bool | None
) -> Regions:
    """With `divides` undecided, the importer's refusal stands if there is no region to tune."""
    cause = str(refusal)
    if isinstance(refusal, UnsupportedNode) and not options.api:
        refusal = InputError(cause + OTHER_ROUTE)
    if divides is False or options.api:
        raise refusal from None
    file = _file_of(given)
    if not (divides or has_layer(file.model.graph.node)):
        raise refusal from None
    if options.weights == "external":
        raise InputError(f"{cause}; --weights external needs a model without such a node") from None
    announce(f"dividing {file.name} between tilestep and ONNX Runtime")
    try:
        found = _divided(file, options, refusal)
    except TilestepError as error:
        is_alone = str(error) == cause or str(error).startswith("--shape")
        raise InputError(str(error) if is_alone else f"{cause}; {error}") from None
    for source, _ in found.sources[:1]:
        applicable(replace(options, shapes=()), source)
    if not divides:
        if not (found.sources and found.split.foreign):
            raise refusal from None
        warnings.warn(str(refusal), stacklevel=1)
    return found


def _file_of(given: SourceLike) -> OnnxFile:
    file = onnx_file(given)
    if file.model.functions:  # else one node would take its whole function with it
        inlined = onnx.inliner.inline_local_functions(file.model)
        return replace(file, data=inlined.SerializeToString())
    return file


def _divided(file: OnnxFile, options: Options, refusal: InputError) -> Regions:
    samples = samples_of(options)
    in_runtime(partial(runs.require_runs, file, samples))
    baseline = in_runtime(partial(runs.baseline_of, file, options.shapes, samples))
    tried = samples + [case.call for case in baseline.cases if not case.call.sample]
    found = split(file, in_runtime(partial(runs.kinds_of, file, tried)))
    calls = baseline.typical + samples[bool(samples and baseline.typical[0].sample) :]
    names = {each.name for region in found.regions for each in region.file.inputs}
    values = in_runtime(partial(runs.inner_values, found.file, names, calls))
    sources, regions = [], []
    for region in found.regions:
        own = [{x.name: each[x.name] for x in region.file.inputs} for each in values]
        try:
            source = _source_of(region, own[: len(baseline.typical)])
        except InputError as error:
            warnings.warn(f"{error}; the region is left to ONNX Runtime", stacklevel=1)
            continue
        labels = (call.sample or f"random inputs of {call}" for call in calls)
        is_wanted = (call.sample or not options.tolerance for call in calls)  # noise judges none
        sources.append((source, tuple(compress(map(Sample, labels, own), is_wanted))))
        regions.append(region)
    return Regions(replace(found, regions=regions), sources, refusal)


def _source_of(region: Region, typical: Sequence[Mapping[str, Array]]) -> Source:
    source = import_onnx(region.file)
    if any(None in each.shape for each in region.file.inputs):
        sizes = [[tuple(n or None for n in x.shape) for x in each.values()] for each in typical]
        with source.module.context:
            tune_for(source.module, public_functions(source.module)[0], sizes)
    return source


class _RegionsResult(Result):
    """It has no network of its own, and can only be written for ONNX Runtime."""

    def __init__(self, regions: Regions, parts: Sequence[NetworkResult], options: Options) -> None:
        file, foreign = regions.split.file, sorted(regions.split.foreign.items())
        target = parts[0].target if parts else target_for(options)
        stopped = any(part.interrupted for part in parts)
        super().__init__(file.name, target, options, was_interrupted=stopped)
        self._regions, self._parts = regions, parts
        self.layers = [layer for part in parts for layer in part.layers]
        self.tasks = [task for part in parts for task in part.tasks]
        self.moves = [move for part in parts for move in part.moves]
        nodes = file.model.graph.node
        self.skipped = [each for part in parts for each in part.skipped] + [
            Skipped(nodes[i].op_type, node_name(i, nodes[i]), f"left to ONNX Runtime, as {cause}")
            for i, cause in foreign
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        if Path(path).suffix.lower() != ".onnx":
            self._refuse()
        self.proof = save_for_runtime(Path(path), self._regions.split, self._parts, self._options)

    def _refuse(self) -> NoReturn:
        raise self._regions.refusal

    lower = tvm_kernels = _refuse
    program = script = property(_refuse)
