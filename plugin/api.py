"""The Python API."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from typing import Unpack

from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.source import Source
from tilestep.plugin.arranging import tune_networks
from tilestep.plugin.importers import SourceLike, read_input
from tilestep.plugin.options import ApplyKeywords, Options, TuneKeywords
from tilestep.plugin.progress import announce
from tilestep.plugin.result import Result
from tilestep.plugin.samples import with_samples
from tilestep.plugin.targets import ONLY_LIBRARIES, for_each_target, target_to_measure
from tilestep.plugin.tolerance import within_tolerance
from tilestep.plugin.tuning import Search, network_of, recorded_choices
from tilestep.schedules.errors import InputError

_SLOW_BYTES = 1 << 22  # a smaller file is read at once


def tune(source: SourceLike, **options: Unpack[TuneKeywords]) -> Result:
    """Search for the fastest schedule of each convolution in `source`.

    `source` is a path, a benchdnn descriptor, an `mlir.ir.Module` or an `onnx.ModelProto`. The
    options are those of `tilestep tune`. Ctrl-C ends the search and returns the best so far.
    """
    return results_for([source], _known(options, TuneKeywords), native=None, measure=True)[0]


def apply(source: SourceLike, **options: Unpack[ApplyKeywords]) -> Result:
    """Like `tune`, but from the records or else the prior's first choice. It measures nothing."""
    return results_for([source], _known(options, ApplyKeywords), native=None, measure=False)[0]


def _known(given: ApplyKeywords, kind: type[ApplyKeywords]) -> Options:
    if unknown := [name for name in given if name not in kind.__annotations__]:
        known = ", ".join(kind.__annotations__)
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}; use {known}")
    return Options.of(**given)


def results_for(
    inputs: Sequence[SourceLike], options: Options, *, native: bool | None, measure: bool
) -> list[Result]:
    """One budget for all the inputs and targets. Without `measure`, from the records and prior."""
    each_target = for_each_target(options)
    if native is False and len(each_target) > 1:
        raise InputError(ONLY_LIBRARIES)
    sources = cache(lambda: [_read(given, options) for given in inputs])

    def read(options: Options) -> list[Network]:
        own = (within_tolerance(source, options, recalls=not measure) for source in sources())
        return [network_of(source, options, native) for source in own]

    measured = _measured(each_target) if measure else []
    share = options.time and options.time / max(1, len(measured))
    found: list[list[Result]] = []
    for own in each_target:
        if own in measured and not any(results[0].interrupted for results in found):
            found.append(_tuned(read, replace(own, time=share)))
        else:
            found.append([_recorded(network, own) for network in read(own)])
    for widest, *narrower in zip(*found, strict=True):
        widest.narrower = narrower
        widest.interrupted |= any(result.interrupted for result in narrower)
    return found[0]


def _read(given: SourceLike, options: Options) -> Source:
    if isinstance(given, str) and os.path.isfile(given) and os.path.getsize(given) > _SLOW_BYTES:
        announce(f"reading {given}")
    return with_samples(read_input(given, options), options)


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


def _recorded(network: Network, options: Options) -> Result:
    tasks = [site.task for site in network.sites]
    announce(f"choosing the schedules of {network.source.name}")
    return Result(network, options, recorded_choices(tasks, options, network.decided), {})


def _tuned(read: Callable[[Options], list[Network]], options: Options) -> list[Result]:
    with closing(Search(options)) as search:
        networks = read(search.options)
        announce(f"tuning {', '.join(each.source.name for each in networks)}")
        tune_networks(search, networks)
    return [
        Result(
            each,
            search.options,
            search.choices,
            search.peaks,
            was_interrupted=search.was_interrupted,
        )
        for each in networks
    ]
