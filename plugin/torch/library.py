"""The code of one graph, and a model with its own weights for each instance of the module."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilestep.passes.loader.model import Model
from tilestep.passes.loader.opening import load
from tilestep.passes.torch.capture import Capture
from tilestep.passes.torch.digest import digest_of, watching
from tilestep.passes.torch.export import constants_in
from tilestep.plugin.external_weights import refusal_of_external
from tilestep.plugin.options import Options
from tilestep.plugin.torch.code import CodeFile, NamedArrays, code_for
from tilestep.plugin.torch.request import TorchRequest, warn
from tilestep.schedules.errors import InputError, TilestepError

BUILDING = threading.RLock()  # one for all, as the samples of one graph run the others

WeightsKey = tuple[int, ...]  # the identities of an instance's weights


class Instance(NamedTuple):
    digest: object  # of its weights
    model: Model | None = None  # None if they were refused
    inputs: Sequence[int] = ()  # the places of the model's among the graph's arguments
    is_rounded: bool = False
    later: Sequence[Callable[[], bool]] = ()  # whether the graphs after it still have their weights


class GraphLibrary:
    def __init__(
        self,
        capture: Capture,
        exported: Any,
        arguments: Sequence[Any],
        request: TorchRequest,
        build_on_samples: Callable[[TorchRequest], None],
    ) -> None:
        self._capture, self._exported, self._request = capture, exported, request
        self._build_on_samples, self._constants = build_on_samples, constants_in(exported)
        self._places = {each.name: i for i, each in capture.tensors.items()}
        read = [self._places[each.name] for each in exported.graph.input]
        self._weights = [i for i in capture.finite_weights(arguments) if i in read]
        self._inputs = [i for i in read if i not in self._weights]
        self._watched = [] if request.is_frozen else self._weights
        self._shared: CodeFile | None = None  # that loads any instance's weights
        self._instances: dict[WeightsKey, Instance] = {}
        self._has_failed = self._has_warned = False
        self._asks_samples = bool(request.samples)
        # The dynamic sizes that had one value in all checks so far. It is None before the first.
        self.unproven: dict[int, int] | None = None

    def key_of(self, arguments: Sequence[Any]) -> WeightsKey:
        return tuple([id(arguments[i]) for i in self._weights])

    def inputs_in(self, arguments: Sequence[Any]) -> NamedArrays:
        return self._arrays(arguments, self._inputs)

    def instance_for(self, arguments: Sequence[Any]) -> Instance | None:
        if self._has_failed:
            return None
        if current := self._current(arguments):
            return current
        request = self._request
        with BUILDING:
            if current := self._current(arguments):
                return current
            if self._asks_samples and (request.options.tolerance or not self._instances):
                self._build_on_samples(request)
                # They may have led Dynamo to a graph with dynamic sizes, which replaces this one.
                self._asks_samples = (current := self._current(arguments)) is not None
                return current
            if request.options.tolerance:
                warn(InputError("none of the samples reaches it"), "keeps a graph in f32")
            self.keep(arguments, instance := self.plain(arguments, []))
            return instance

    def keep(self, arguments: Sequence[Any], instance: Instance) -> None:
        if (key := self.key_of(arguments)) not in self._instances:
            for i in self._weights:
                weakref.finalize(arguments[i], _forget, weakref.ref(self), key).atexit = False
        self._instances[key] = instance

    def watch(self, arguments: Sequence[Any]) -> Callable[[], bool]:
        return watching([arguments[i] for i in self._watched])

    def plain(self, arguments: Sequence[Any], samples: Sequence[NamedArrays]) -> Instance:
        """Without a tolerance. If that fails, PyTorch runs the graph."""
        try:
            return self.build(arguments, samples, replace(self._request.options, tolerance=None))
        except TilestepError as error:
            self._has_failed = not (self._shared or self._instances)  # then weights are not why
            if not self._has_warned:
                self._has_warned = True
                warn(error)
            return Instance(self._digest(arguments))

    def build(
        self, arguments: Sequence[Any], samples: Sequence[NamedArrays], options: Options
    ) -> Instance:
        for i in self._weights:
            if not self._capture.tensors[i].takes_as_weight(arguments[i]):
                raise InputError("a weight has changed its shape, type or device")
        digest, weights = self._digest(arguments), self._arrays(arguments, self._weights)
        is_rounded = bool(options.tolerance) or options.precision != "f32"
        if is_external := bool(weights) and not refusal_of_external(options):
            options = replace(options, weights="external")
        code = self._shared if is_external else None
        if code is None:
            code = code_for(self._exported, weights, samples, self.inputs_in(arguments), options)
            self._shared = code if is_external else self._shared
        known = {**self._constants, **weights}
        external = {name: known[name] for name in code.replaced} if is_external else None
        model = load(code.path, device=options.device, weights=external)
        return Instance(digest, model, [self._places[x.name] for x in model.inputs], is_rounded)

    def _current(self, arguments: Sequence[Any]) -> Instance | None:
        known = self._instances.get(self.key_of(arguments))
        is_same = known and known.digest == self._digest(arguments, known.model)
        return known if known and is_same and all(each() for each in known.later) else None

    def _digest(self, arguments: Sequence[Any], model: Model | None = None) -> object:
        return digest_of([arguments[i] for i in self._watched], model)

    def _arrays(self, arguments: Sequence[Any], places: Sequence[int]) -> NamedArrays:
        passed = self._capture.tensors
        return {passed[i].name: passed[i].as_array(arguments[i]) for i in places}


def _forget(library: "weakref.ref[GraphLibrary]", key: WeightsKey) -> None:
    if own := library():
        own._instances.pop(key, None)
