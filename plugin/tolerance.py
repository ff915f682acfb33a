"""`--tolerance`: divides it among parts, chooses their precisions, and holds the whole to it."""

import hashlib
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from tilestep.passes.check.calls import CheckedCall, outputs_of
from tilestep.passes.check.rule import BITS_IN, Verdict, within
from tilestep.passes.graph.nodes import Node
from tilestep.passes.measure.timing import alternate, timer_of
from tilestep.passes.mlir.build import MLIR
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.reader.shapes import TYPICAL
from tilestep.passes.mlir.source import Source
from tilestep.passes.mlir.switched import SWITCH, Switched, build_switched
from tilestep.passes.rewrites.stepping import precisions_for, weights_key
from tilestep.plugin.options import Options
from tilestep.plugin.progress import announce
from tilestep.plugin.samples import calls_on
from tilestep.plugin.targets import runs_here, target_for
from tilestep.plugin.tuning import fused_network, precision_for, recorded_choices
from tilestep.schedules.conv.reference import relative_error
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.precisions import (
    F32,
    FORMAT_VERSION,
    STEPPED_PRECISIONS,
    Attempt,
    LayerPrecision,
    Precisions,
)
from tilestep.search.network import journal
from tilestep.search.precision.search import Found, PrecisionSearch

if TYPE_CHECKING:
    from tilestep.passes.onnx.module import OnnxSource

FEWEST_SAMPLES = 4
_HELD_OUT = 4  # one sample in so many
_NAMES = F32, *STEPPED_PRECISIONS
_SEARCH_SECONDS, _TIMING_SECONDS, _RACE_SECONDS = 70.0, 3.0, 0.4


def shared_among(count: int, options: Options) -> Options:
    """For each of so many parts. What follows a part may magnify its error, so check the whole."""
    return replace(options, tolerance=options.tolerance and options.tolerance / max(1, count))


def held_to(
    tolerance: float | None,
    ours: Sequence[Array],
    peer: Sequence[Array],
    referee: Callable[[], Sequence[Verdict]] | None = None,
) -> Sequence[Verdict]:
    """For each output. The referee, if there is one, judges those that are not near the peer's."""
    if tolerance and (near := within(ours, peer, tolerance)):
        return near
    errors = (_error(*pair) for pair in zip(ours, peer, strict=True))
    return [
        replace(each, fault=f"is off by {each.error:.2g}, over the tolerance")
        if tolerance and each.error > tolerance
        else each
        for each in (referee() if referee else map(Verdict, errors))
    ]


def _error(ours: Array, right: Array) -> float:
    return relative_error(ours, right) if ours.shape == right.shape else np.inf


def narrowest_of(options: Options, chosen: Iterable[Precisions | None]) -> str:
    """The precision that a check must allow for."""
    names = (name for each in chosen if each for name in each.narrow.values())
    return max((precision_for(options), *names), key=lambda name: BITS_IN[name].factor)


def within_tolerance(source: Source, options: Options, *, recalls: bool) -> Source:
    """With its `precisions`. Unless it `recalls`, samples start a new search."""
    if options.tolerance is None:
        return source
    found = recorded_precisions(source, options) if recalls or not options.inputs else None
    if found is None and not options.inputs:
        if not recalls:
            raise InputError(
                f"--tolerance needs at least {FEWEST_SAMPLES} real samples as --inputs"
            )
        message = f"{source.name}: no precisions are recorded for these weights and this tolerance"
        warnings.warn(f"{message}, so it stays in f32; tune it with --inputs", stacklevel=1)
        return source
    if found is None:
        found = _searched(source, options, options.tolerance)
        head = journal.FORMAT_VERSION, _subject(source, options), source.name, time.time()
        with closing(journal.NetworkStore(options.store_path)) as store:
            store.add_entries([journal.Entry(*head, (), (), precisions=found)])
    return replace(source, precisions=found)


def recorded_precisions(source: Source, options: Options) -> Precisions | None:
    with closing(journal.NetworkStore(options.store_path, create=False)) as store:
        found = [entry.precisions for entry in store.entries(_subject(source, options))]
    return found[-1] or None if found else None


def _subject(source: Source, options: Options) -> journal.Subject:
    network = f"{_digest(source)[:32]} within {options.tolerance!r}"
    return journal.Subject(network, target_for(options).key, options.threads, MLIR.name, 1, ())


def _digest(source: Source) -> str:
    """Of the user's own model and weights, and not of what this release makes of them."""
    if source.is_onnx:
        return cast("OnnxSource", source).file.digest()
    module = source.copy()
    for op in module.regions[0].blocks[0].operations:
        if TYPICAL in op.attributes:
            del op.attributes[TYPICAL]
    return hashlib.sha256(module.get_asm().encode()).hexdigest()


def _searched(source: Source, options: Options, tolerance: float) -> Precisions:
    calls = list({_content(call): call for call in calls_on(source, options.inputs)}.values())
    if source.counts or len(calls) < FEWEST_SAMPLES:
        raise InputError(
            f"--tolerance needs at least {FEWEST_SAMPLES} different samples of a whole model, as "
            f"some are kept from the search to judge it; --inputs gave {len(calls)}"
        )
    if not runs_here(target_for(options)):
        raise InputError(
            f"--tolerance must run the model, and this machine cannot run {options.target}"
        )
    announce(f"choosing the precisions of {source.name}")
    layers, switched = _with_every_precision(source, options)
    if switched is None:
        return Precisions(FORMAT_VERSION, tolerance, (), (Attempt("all in f32", 0, 0, "commit"),))
    choices = ({F32}.union(*map(precisions_for, nodes)) for nodes in layers.values())
    offered = np.array([[name in own for name in _NAMES] for own in choices])

    def search() -> tuple[Found, float]:
        held_out = calls[_HELD_OUT - 1 :: _HELD_OUT]
        seen = [call for number, call in enumerate(calls, 1) if number % _HELD_OUT]
        runner = _Runner(switched, offered, seen)
        found = PrecisionSearch(runner, _NAMES, tolerance, _SEARCH_SECONDS).run()
        return found, float(_Runner(switched, offered, held_out).errors(found.precisions).max())

    found, error = switched.program.apart(search, f"{source.name}: the search for precisions", 3600)
    if error > tolerance:
        raise TilestepError(
            f"{source.name}: on a sample that the search never saw, its choice of precisions is "
            f"off by {error:.2g}, over the tolerance; give more samples. Nothing was written"
        )
    chosen = zip(layers.items(), found.precisions, found.reasons, strict=True)
    rows = (
        LayerPrecision(key, node.origin.locations[0], str(node), _NAMES[number], reason)
        for (key, (*_, node)), number, reason in chosen
    )
    return Precisions(FORMAT_VERSION, tolerance, tuple(rows), tuple(found.attempts), error)


def _content(call: CheckedCall) -> object:
    return call.function, *(hashlib.sha256(x.tobytes()).digest() for x in call.inputs.values())


def _with_every_precision(
    source: Source, options: Options
) -> tuple[dict[str, list[Node]], Switched | None]:
    """And the layers that have a choice, by their weights. Those with equal ones share it."""
    network = fused_network(source, options, is_whole=True)
    nodes = enumerate(network.layout(()).nodes)
    keyed = {i: (weights_key(x), x) for i, x in nodes if precisions_for(x)}
    layers: dict[str, list[Node]] = {}
    for key, node in keyed.values():
        layers.setdefault(key, []).append(node)
    if not layers:
        return {}, None
    variants = [network.in_steps(lambda _, name=name: name) for name in _NAMES]  # type: ignore[misc]
    choices = recorded_choices([site.task for each in variants for site in each.sites], options)
    plans = [each.launch_plan(lambda site: choices[site.task].schedule) for each in variants]
    entries = {node: list(layers).index(key) for node, (key, _) in keyed.items()}
    assert isinstance(network.device, CpuDevice)
    return layers, build_switched(network.device, network.reading, plans, entries)


class _Runner:
    """Errors are from the model's own outputs in f32. The final check compares with a peer's."""

    def __init__(self, switched: Switched, offered: Array, calls: Sequence[CheckedCall]) -> None:
        (self._model, self._table), self._offered, self._calls = switched.load(), offered, calls
        self._table[:] = 0
        self._expected = [outputs_of(self._model, call) for call in calls]

    def times(self) -> Array:
        call, rounds, stop = self._calls[0], list[Array](), time.perf_counter() + _TIMING_SECONDS
        while len(rounds) < 3 or (time.perf_counter() < stop and len(rounds) < 15):
            seconds = np.where(self._offered, 0.0, np.inf)
            for number in np.nonzero(self._offered.any(0))[0]:
                self._table[:] = self._offered[:, number] * number
                for op in self._model[call.function].profile(*call.inputs.values(), seconds=0):
                    if op.name.startswith(SWITCH):
                        seconds[int(op.name.removeprefix(SWITCH)), number] += op.seconds
            rounds.append(seconds)
        return np.array(rounds)

    def errors(self, precisions: Array) -> Array:
        pairs = (self._pairs(precisions, i) for i in range(len(self._calls)))
        return np.array([max((relative_error(*pair) for pair in own), default=0) for own in pairs])

    def mean_square(self, precisions: Array) -> float:
        errors = [relative_error(*pair) for i in (0, 1) for pair in self._pairs(precisions, i)]
        return float(np.nan_to_num(np.sum(np.square(errors)) / 2, nan=np.inf))

    def race(self, arrangements: Sequence[Array]) -> list[float]:
        def run(precisions: Array) -> None:
            self._table[:] = precisions
            self._model[self._calls[0].function](*self._calls[0].inputs.values())

        return alternate([timer_of(partial(run, each)) for each in arrangements], _RACE_SECONDS)

    def _pairs(self, precisions: Array, sample: int) -> list[tuple[Array, Array]]:
        self._table[:] = precisions
        ours = outputs_of(self._model, self._calls[sample])
        pairs = zip(ours, self._expected[sample], strict=True)
        # A result whose shape follows its data is as wrong as can be if that has changed.
        return [(a, b) if a.shape == b.shape else (np.full(b.shape, np.nan), b) for a, b in pairs]
