"""The Python API."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Unpack

from tilestep.passes.mlir.network import Tunable
from tilestep.passes.mlir.source import Source
from tilestep.plugin.arranging import tune_networks
from tilestep.plugin.importers import SourceLike, is_onnx, read_input
from tilestep.plugin.options import ApplyKeywords, Options, TuneKeywords
from tilestep.plugin.progress import announce
from tilestep.plugin.result import NetworkResult, Result
from tilestep.plugin.samples import with_samples
from tilestep.plugin.targets import ONLY_LIBRARIES, for_each_target, target_to_measure
from tilestep.plugin.tolerance import within_tolerance
from tilestep.plugin.tuning import Search, network_of, recorded_choices
from tilestep.schedules.errors import InputError

if TYPE_CHECKING:
    from tilestep.plugin.regions import Regions

_SLOW_BYTES = 1 << 22  # a smaller file is read at once
_Part = tuple[Tunable, Options]


def tune(source: SourceLike, **options: Unpack[TuneKeywords]) -> Result:
    """Search for the fastest schedule of each convolution in `source`.

    `source` is a path, a benchdnn descriptor, an `mlir.ir.Module` or an `onnx.ModelProto`. The
    options are those of `tilestep tune`. Ctrl-C ends the search and returns the best so far.
    """
    known = _known(options, TuneKeywords)
    return results_for([source], known, is_whole=None, measure=True, divides=None)[0]


def apply(source: SourceLike, **options: Unpack[ApplyKeywords]) -> Result:
    """Like `tune`, but from the records or else the prior's first choice. It measures nothing."""
    known = _known(options, ApplyKeywords)
    return results_for([source], known, is_whole=None, measure=False, divides=None)[0]


def _known(given: ApplyKeywords, kind: type[ApplyKeywords]) -> Options:
    if unknown := [name for name in given if name not in kind.__annotations__]:
        known = ", ".join(kind.__annotations__)
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}; use {known}")
    return Options.of(**given)


def results_for(
    inputs: Sequence[SourceLike],
    options: Options,
    *,
    is_whole: bool | None,
    measure: bool,
    divides: bool | None = False,
) -> list[Result]:
    """One budget for all the inputs and targets. Without `measure`, from the records and prior.

    If it `divides`, the nodes of an ONNX model that we cannot take are left to ONNX Runtime. With
    that undecided, they are if there is a layer among the others.
    """
    each_target = for_each_target(options)
    if is_whole is False and len(each_target) > 1:
        raise InputError(ONLY_LIBRARIES)
    wholes = cache(lambda: [_read(given, options, divides) for given in inputs])

    def read(options: Options) -> list[_Part]:
        parts = (part for whole in wholes() for part in _parts_of(whole, options))
        narrowed = ((within_tolerance(x, own, recalls=not measure), own) for x, own in parts)
        return [(network_of(source, own, is_whole), own) for source, own in narrowed]

    measured = _measured(each_target) if measure else []
    share = options.time and options.time / max(1, len(measured))
    found: list[list[NetworkResult]] = []
    for own in each_target:
        if own in measured and not any(each.interrupted for row in found for each in row):
            found.append(_tuned(read, replace(own, time=share)))
        else:
            found.append([_recorded(*part) for part in read(own)])
    for widest, *narrower in zip(*found, strict=True):
        widest.narrower = narrower
        widest.interrupted |= any(result.interrupted for result in narrower)
    results = iter(found[0])
    return [
        next(results)
        if isinstance(whole, Source)
        else whole.result(list(islice(results, len(whole.sources))), each_target[0])
        for whole in wholes()
    ]


def _read(given: SourceLike, options: Options, divides: bool | None) -> "Source | Regions":
    if isinstance(given, str) and os.path.isfile(given) and os.path.getsize(given) > _SLOW_BYTES:
        announce(f"reading {given}")
    try:
        source = read_input(given, options)
        if divides:
            from tilestep.plugin.ort import require_fixed_ranks

            require_fixed_ranks(source)
    except InputError as refusal:
        if not is_onnx(given):
            raise
        from tilestep.plugin.regions import read_regions

        return read_regions(given, options, refusal, divides)
    return with_samples(source, options)


def _parts_of(whole: "Source | Regions", options: Options) -> list[tuple[Source, Options]]:
    return [(whole, options)] if isinstance(whole, Source) else whole.parts(options)


def _measured(each_target: list[Options]) -> list[Options]:
    """Those to search for. If that is none of them, the search itself says why."""
    if len(each_target) == 1:
        return each_target
    measured = [own for own in each_target if own.cluster or target_to_measure(own)]
    for own in each_target:
        if measured and own not in measured:
            message = f"{own.target} cannot be measured here, so it is built as by `apply`"
            warnings.warn(message, stacklevel=1)
    return measured or each_target


def _recorded(network: Tunable, options: Options) -> NetworkResult:
    tasks = [site.task for site in network.sites]
    announce(f"choosing the schedules of {network.source.name}")
    return NetworkResult(network, options, recorded_choices(tasks, options, network.decided), {})


def _tuned(read: Callable[[Options], list[_Part]], options: Options) -> list[NetworkResult]:
    with closing(Search(options)) as search:
        parts = read(search.options)
        networks = [network for network, _ in parts]
        announce(f"tuning {', '.join(each.source.name for each in networks)}")
        tune_networks(search, networks)
    found, stopped = (search.choices, search.peaks), search.was_interrupted
    return [NetworkResult(*part, *found, was_interrupted=stopped) for part in parts]
