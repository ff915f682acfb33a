"""What the caller of `torch.compile` asks for, and the warning where it cannot be done."""

import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilestep.passes.measure.cores import usable_count
from tilestep.passes.torch.replay import Arguments, SampleList
from tilestep.plugin.files import OTHER_ROUTE
from tilestep.plugin.options import Options
from tilestep.plugin.sample_files import read_arrays
from tilestep.plugin.tolerance import FEWEST_SAMPLES
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.errors import InputError


class TorchRequest(NamedTuple):
    options: Options
    samples: Mapping[str, Arguments]  # of the whole function, by their names
    follows_torch: bool  # in its thread count
    is_frozen: bool


def request_of(given: dict[str, Any]) -> TorchRequest:
    samples, is_frozen = dict(_samples_in(given.pop("inputs", None))), given.pop("frozen", False)
    if not isinstance(is_frozen, bool):
        raise InputError(f"frozen must be True or False, not {is_frozen!r}")
    follows_torch = given.get("threads") is None and given.get("device") in (None, "cpu")
    if follows_torch:
        given["threads"] = min(torch.get_num_threads(), usable_count())
    options = ignoring(Options.of(**given), ["shapes", "layout", "weights"], "PyTorch has its own")
    if not samples:
        options = ignoring(options, ["tolerance"], "it needs samples as inputs")
    if options.tolerance and len(samples) < FEWEST_SAMPLES:
        raise InputError(f"a tolerance needs at least {FEWEST_SAMPLES} real samples as inputs")
    if not tunes(options):
        options = ignoring(options, OF_SEARCH, "there is no search without time or trials")
    return TorchRequest(options, samples, follows_torch, is_frozen)


def _samples_in(given: object) -> Iterator[tuple[str, Arguments]]:
    for number, each in enumerate(() if given is None else SampleList.of(given)):
        if isinstance(each, str | os.PathLike):
            yield os.fspath(each), read_arrays(Path(each))
        else:
            yield f"inputs[{number}]", each if isinstance(each, Mapping) else (each,)


def tunes(options: Options) -> bool:
    return options.time is not None or options.trials is not None


def warn(cause: Exception, outcome: str = "leaves a graph to PyTorch") -> None:
    text = str(cause).strip().partition("\n")[0].removesuffix(OTHER_ROUTE)
    warnings.warn(f"tilestep {outcome}: {text or repr(cause)}", stacklevel=1)
