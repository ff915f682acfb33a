"""Builds all the graphs of a function together, from its calls on the user's samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilestep.passes.check.rule import BOUNDS, within
from tilestep.passes.torch.replay import Replay
from tilestep.plugin.tolerance import held_to, shared_among
from tilestep.plugin.torch.code import NamedArrays
from tilestep.plugin.torch.library import GraphLibrary, Instance, WeightsKey
from tilestep.plugin.torch.request import TorchRequest, warn
from tilestep.schedules.errors import InputError, TilestepError

# While the samples run, this says what each graph runs on. Without an instance it is PyTorch.
_Chooser = Callable[[GraphLibrary, Sequence[Any]], Instance | None]
sample_chooser: ContextVar[_Chooser | None] = ContextVar("on_samples", default=None)


def build_on_samples(request: TorchRequest) -> None:
    """Every graph that they reach. Narrow layers stay only if the whole keeps the tolerance."""
    replay, tolerance = Replay(request.samples), request.options.tolerance
    calls: dict[tuple[GraphLibrary, WeightsKey], tuple[Sequence[Any], list[NamedArrays]]] = {}

    def record(library: GraphLibrary, arguments: Sequence[Any]) -> None:
        _, seen = calls.setdefault((library, library.key_of(arguments)), (arguments, []))
        seen.append({name: x.copy() for name, x in library.inputs_in(arguments).items()})

    with _choosing(lambda *_: None):
        first = dict(replay.outputs())  # in which Dynamo may come to other graphs
    with _choosing(record):
        expected = dict(replay.outputs())
    for name, outputs in expected.items():
        if not within(first[name], outputs, BOUNDS["float32"]):
            raise InputError(f"{name}: the function gives other results for it each time")
    narrow: dict[tuple[GraphLibrary, WeightsKey], Instance] = {}
    if tolerance:
        share = shared_among(len(calls), request.options)
        for (library, key), (arguments, seen) in calls.items():
            try:
                narrow[library, key] = library.build(arguments, seen, share)
            except TilestepError as error:
                warn(error, "keeps a graph in f32")
        with _choosing(lambda library, arguments: narrow.get((library, library.key_of(arguments)))):
            faults = [
                f"on {name} a result {verdict.fault}"
                for name, ours in replay.outputs()
                for verdict in held_to(tolerance, ours, expected[name])
                if verdict.fault
            ]
        if faults:
            warn(TilestepError(faults[0]), "keeps the function in f32")
            narrow.clear()
    # The first graph watches for all, as it would be too late for it when another one noticed.
    later = [
        library.watch(arguments) for (library, _), (arguments, _) in [*calls.items()][1:] if narrow
    ]
    for (library, key), (arguments, seen) in calls.items():
        instance = narrow.get((library, key)) or library.plain(arguments, seen)
        library.keep(arguments, instance._replace(later=later))
        later = []
    with _choosing(lambda *_: None):
        replay.resume()


@contextmanager
def _choosing(choose: _Chooser) -> Iterator[None]:
    token = sample_chooser.set(choose)
    try:
        yield
    finally:
        sample_chooser.reset(token)
