"""tilestep in PyTorch: `torch.compile(module, backend="tilestep", options={"time": 60})`."""

import hashlib
import json
import os
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tilestep.passes.check.rule import BOUNDS, judge, within
from tilestep.passes.loader.model import Model, SeenFile
from tilestep.passes.loader.opening import load
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.mlir.cache import cached_code
from tilestep.passes.onnx.external import external_weights
from tilestep.passes.onnx.file import OnnxFile
from tilestep.passes.ort.regions import has_layer
from tilestep.passes.torch.capture import Capture
from tilestep.passes.torch.digest import digest_of, watching
from tilestep.passes.torch.export import constants_in, export, write_with
from tilestep.passes.torch.replay import Arguments, Replay, SampleList
from tilestep.plugin.external_weights import refusal_of_external
from tilestep.plugin.files import OTHER_ROUTE
from tilestep.plugin.options import Options
from tilestep.plugin.sample_files import Sample, read_arrays
from tilestep.plugin.targets import for_each_target, target_for
from tilestep.plugin.tolerance import FEWEST_SAMPLES, held_to, shared_among
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError

_MOST_SETTINGS = 4  # sets of Python's numbers that a graph is built for
_ROUNDED = 0.1  # the bound for another precision, whose own check has passed
_BUILDING = threading.RLock()  # one for all, as the samples of one graph run the others

_Key = tuple[int, ...]  # the identities of an instance's weights
_Arrays = Mapping[str, Array]


class _Request(NamedTuple):
    options: Options
    samples: Mapping[str, Arguments]  # of the whole function, by their names
    follows_torch: bool  # in its thread count
    is_frozen: bool


class _Instance(NamedTuple):
    digest: object  # of its weights
    model: Model | None = None  # None if they were refused
    inputs: Sequence[int] = ()  # the places of the model's among the graph's arguments
    is_rounded: bool = False
    later: Sequence[Callable[[], bool]] = ()  # whether the graphs after it still have their weights


# While the samples run, this says what each graph runs on. Without an instance it is PyTorch.
_Chooser = Callable[["_Library", Sequence[Any]], _Instance | None]
_on_samples: ContextVar[_Chooser | None] = ContextVar("on_samples", default=None)


def backend(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The options are those of `tilestep.tune`. Without `time` or `trials` it works as `apply`."""
    if mode:
        raise InputError(f"tilestep has no mode {mode!r}; to tune, give options={{'time': 60}}")
    if isinstance(options, dict) and options.get("inputs") is not None:
        options["inputs"] = SampleList.of(options["inputs"])
    request = _request_of(dict(options or {}))
    try:
        return _Graph(module, Capture(module), request)
    except InputError as refusal:
        _warn(refusal)
        return module.forward  # type: ignore[no-any-return]


def _request_of(given: dict[str, Any]) -> _Request:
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
    if not _tunes(options):
        options = ignoring(options, OF_SEARCH, "there is no search without time or trials")
    return _Request(options, samples, follows_torch, is_frozen)


def _samples_in(given: object) -> Iterator[tuple[str, Arguments]]:
    for number, each in enumerate(() if given is None else SampleList.of(given)):
        if isinstance(each, str | os.PathLike):
            yield os.fspath(each), read_arrays(Path(each))
        else:
            yield f"inputs[{number}]", each if isinstance(each, Mapping) else (each,)


def _tunes(options: Options) -> bool:
    return options.time is not None or options.trials is not None


def _warn(cause: Exception, outcome: str = "leaves a graph to PyTorch") -> None:
    text = str(cause).strip().partition("\n")[0].removesuffix(OTHER_ROUTE)
    warnings.warn(f"tilestep {outcome}: {text or repr(cause)}", stacklevel=1)


class _Graph:
    """It is built in its first call, since nothing can be exported while Dynamo traces."""

    def __init__(self, module: torch.fx.GraphModule, capture: Capture, request: _Request) -> None:
        self._module, self._capture, self._request = module, capture, request
        self._libraries: dict[tuple[object, ...], _Library | None] = {}  # by the settings
        self._cores, self._has_warned = usable_count(), False

    def __call__(self, *arguments: Any) -> Any:
        capture, choose = self._capture, _on_samples.get() or _Library.instance_for
        library = self._library(arguments)
        instance = choose(library, arguments) if library else None
        if library is None or instance is None or (model := instance.model) is None:
            return self._module(*arguments)
        try:
            if self._request.follows_torch:
                model.threads = min(torch.get_num_threads(), self._cores)
            arrays = [capture.tensors[i].as_array(arguments[i]) for i in instance.inputs]
            outputs = capture.outputs(arguments, model.run(*arrays))
        except TilestepError as error:
            outputs = self._module(*arguments)  # which raises its own error, if the input is bad
            self._warn_once(error)
            return outputs
        if library.unproven == {}:
            return outputs
        return self._checked(library, arguments, outputs, is_rounded=instance.is_rounded)

    def _library(self, arguments: Sequence[Any]) -> "_Library | None":
        """None also for a graph without a layer, which is not worth the time of a build."""
        key, capture = self._settings_in(arguments), self._capture
        if key in self._libraries:
            return self._libraries[key]
        with _BUILDING:
            if key not in self._libraries:
                if len(self._libraries) >= _MOST_SETTINGS:
                    cause = "a float among its arguments keeps changing; pass a tensor"
                    self._warn_once(InputError(cause))
                    return None
                library = None
                try:
                    exported = export(capture, arguments) if capture.results else None
                    if exported is not None and has_layer(exported.graph.node):
                        library = _Library(capture, exported, arguments, self._request)
                except Exception as error:  # the exporter's errors have no common class
                    self._warn_once(error)
                self._libraries[key] = library
            return self._libraries[key]

    def _settings_in(self, arguments: Sequence[Any]) -> tuple[object, ...]:
        return tuple([arguments[i].item() for i in self._capture.settings])

    def _checked(
        self, library: "_Library", arguments: Sequence[Any], outputs: list[Any], *, is_rounded: bool
    ) -> Any:
        """The library was checked against the export. This checks that, which may fix a size."""
        sizes = dict(enumerate(self._capture.sizes_in(arguments)))
        same = {i: n for i, n in (library.unproven or sizes).items() if n == sizes[i]}
        if same == library.unproven:
            return outputs
        expected = self._module(*arguments)
        ours, theirs = (
            [x.numpy(force=True) for x in each if torch.is_tensor(x)]
            for each in (outputs, expected)
        )
        loose = dict.fromkeys(BOUNDS, max(_ROUNDED, self._request.options.tolerance or 0))
        for verdict in judge(ours, theirs, iter([theirs]), loose if is_rounded else BOUNDS):
            if verdict.fault:
                self._libraries[self._settings_in(arguments)] = None
                self._warn_once(TilestepError(f"beside PyTorch's, a result {verdict.fault}"))
                return expected
        library.unproven = same
        return outputs

    def _warn_once(self, cause: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _warn(cause)


def _build_on_samples(request: _Request) -> None:
    """Every graph that they reach. Narrow layers stay only if the whole keeps the tolerance."""
    replay, tolerance = Replay(request.samples), request.options.tolerance
    calls: dict[tuple[_Library, _Key], tuple[Sequence[Any], list[_Arrays]]] = {}

    def record(library: _Library, arguments: Sequence[Any]) -> None:
        _, seen = calls.setdefault((library, library.key_of(arguments)), (arguments, []))
        seen.append({name: x.copy() for name, x in library.inputs_in(arguments).items()})

    with _choosing(lambda *_: None):
        first = dict(replay.outputs())  # in which Dynamo may come to other graphs
    with _choosing(record):
        expected = dict(replay.outputs())
    for name, outputs in expected.items():
        if not within(first[name], outputs, BOUNDS["float32"]):
            raise InputError(f"{name}: the function gives other results for it each time")
    narrow: dict[tuple[_Library, _Key], _Instance] = {}
    if tolerance:
        share = shared_among(len(calls), request.options)
        for (library, key), (arguments, seen) in calls.items():
            try:
                narrow[library, key] = library.build(arguments, seen, share)
            except TilestepError as error:
                _warn(error, "keeps a graph in f32")
        with _choosing(lambda library, arguments: narrow.get((library, library.key_of(arguments)))):
            faults = [
                f"on {name} a result {verdict.fault}"
                for name, ours in replay.outputs()
                for verdict in held_to(tolerance, ours, expected[name])
                if verdict.fault
            ]
        if faults:
            _warn(TilestepError(faults[0]), "keeps the function in f32")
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
    token = _on_samples.set(choose)
    try:
        yield
    finally:
        _on_samples.reset(token)


class _Library:
    """The code of one graph, and a model with its own weights for each instance of the module."""

    def __init__(
        self, capture: Capture, exported: Any, arguments: Sequence[Any], request: _Request
    ) -> None:
        self._capture, self._exported, self._request = capture, exported, request
        self._constants = constants_in(exported)
        self._places = {each.name: i for i, each in capture.tensors.items()}
        read = [self._places[each.name] for each in exported.graph.input]
        self._weights = [
            i
            for i in read
            if i in capture.weights and np.isfinite(arguments[i].numpy(force=True)).all()
        ]
        self._inputs = [i for i in read if i not in self._weights]
        self._watched = [] if request.is_frozen else self._weights
        self._shared: _Code | None = None  # that loads any instance's weights
        self._instances: dict[_Key, _Instance] = {}
        self._has_failed = self._has_warned = False
        self._asks_samples = bool(request.samples)
        # The dynamic sizes that had one value in all checks so far. It is None before the first.
        self.unproven: dict[int, int] | None = None

    def key_of(self, arguments: Sequence[Any]) -> _Key:
        return tuple([id(arguments[i]) for i in self._weights])

    def inputs_in(self, arguments: Sequence[Any]) -> _Arrays:
        return self._arrays(arguments, self._inputs)

    def instance_for(self, arguments: Sequence[Any]) -> _Instance | None:
        if self._has_failed:
            return None
        if current := self._current(arguments):
            return current
        request = self._request
        with _BUILDING:
            if current := self._current(arguments):
                return current
            if self._asks_samples and (request.options.tolerance or not self._instances):
                _build_on_samples(request)
                # They may have led Dynamo to a graph with dynamic sizes, which replaces this one.
                self._asks_samples = (current := self._current(arguments)) is not None
                return current
            if request.options.tolerance:
                _warn(InputError("none of the samples reaches it"), "keeps a graph in f32")
            self.keep(arguments, instance := self.plain(arguments, []))
            return instance

    def keep(self, arguments: Sequence[Any], instance: _Instance) -> None:
        if (key := self.key_of(arguments)) not in self._instances:
            for i in self._weights:
                weakref.finalize(arguments[i], _forget, weakref.ref(self), key).atexit = False
        self._instances[key] = instance

    def watch(self, arguments: Sequence[Any]) -> Callable[[], bool]:
        return watching([arguments[i] for i in self._watched])

    def plain(self, arguments: Sequence[Any], samples: Sequence[_Arrays]) -> _Instance:
        """Without a tolerance. If that fails, PyTorch runs the graph."""
        try:
            return self.build(arguments, samples, replace(self._request.options, tolerance=None))
        except TilestepError as error:
            self._has_failed = not (self._shared or self._instances)  # then weights are not why
            if not self._has_warned:
                self._has_warned = True
                _warn(error)
            return _Instance(self._digest(arguments))

    def build(
        self, arguments: Sequence[Any], samples: Sequence[_Arrays], options: Options
    ) -> _Instance:
        for i in self._weights:
            if not self._capture.tensors[i].takes_as_weight(arguments[i]):
                raise InputError("a weight has changed its shape, type or device")
        digest, weights = self._digest(arguments), self._arrays(arguments, self._weights)
        is_rounded = bool(options.tolerance) or options.precision != "f32"
        if is_external := bool(weights) and not refusal_of_external(options):
            options = replace(options, weights="external")
        code = self._shared if is_external else None
        if code is None:
            fixed = [*samples] if is_external else [weights, *samples]
            recipe = (
                hashlib.sha256(self._exported.SerializeToString()).hexdigest(),
                [*weights, *(_hash_of(x) for arrays in fixed for x in arrays.values())],
                _conditions(options),
            )
            named = [Sample(f"its call {i + 1} on the samples", x) for i, x in enumerate(samples)]
            inputs = named or [Sample("its first call", self.inputs_in(arguments))]
            try:
                built = cached_code("torch", recipe, partial(self._code, weights, inputs, options))
            except Exception as error:  # no failure of ours may end the user's program
                raise TilestepError(str(error) or repr(error)) from error
            code = _Code(built)
            self._shared = code if is_external else self._shared
        known = {**self._constants, **weights}
        external = {name: known[name] for name in code.replaced} if is_external else None
        model = load(code.path, device=options.device, weights=external)
        return _Instance(digest, model, [self._places[x.name] for x in model.inputs], is_rounded)

    def _current(self, arguments: Sequence[Any]) -> _Instance | None:
        known = self._instances.get(self.key_of(arguments))
        is_same = known and known.digest == self._digest(arguments, known.model)
        return known if known and is_same and all(each() for each in known.later) else None

    def _digest(self, arguments: Sequence[Any], model: Model | None = None) -> object:
        return digest_of([arguments[i] for i in self._watched], model)

    def _arrays(self, arguments: Sequence[Any], places: Sequence[int]) -> _Arrays:
        passed = self._capture.tensors
        return {passed[i].name: passed[i].as_array(arguments[i]) for i in places}

    def _code(self, weights: _Arrays, samples: Sequence[Sample], options: Options) -> bytes:
        """A line with the names of the weights that it loads, and then the library."""
        from tilestep.plugin.api import results_for

        with tempfile.TemporaryDirectory() as folder:
            write_with(self._exported, held := weights, path := Path(folder, "graph.onnx"))
            names: frozenset[str] = frozenset()
            while options.weights == "external":  # what cannot be replaced is not built in either
                file = OnnxFile(path.name, path.read_bytes(), path.parent)
                if held.keys() <= (names := external_weights(file).replaceable):
                    break
                held = {name: x for name, x in held.items() if name in names}
                write_with(self._exported, held, path)
            passed = {name: x for name, x in weights.items() if name not in held}
            inputs = (replace(each, arrays={**each.arrays, **passed}) for each in samples)
            options = replace(options, inputs=tuple(inputs))
            try:
                (result,) = results_for([path], options, is_whole=True, measure=_tunes(options))
                if result.interrupted:
                    raise KeyboardInterrupt
                result.save(output := path.with_suffix(".tsgpu" if options.api else ".so"))
            except TilestepError as error:
                raise TilestepError(str(error).removeprefix(f"{path}: ")) from error
            return json.dumps(sorted(names)).encode() + b"\n" + output.read_bytes()


def _forget(library: "weakref.ref[_Library]", key: _Key) -> None:
    if own := library():
        own._instances.pop(key, None)


class _Code:
    """A library as a file in memory, and the names of the weights that it loads."""

    def __init__(self, built: bytes) -> None:
        names, _, data = built.partition(b"\n")
        self.replaced: list[str] = json.loads(names)
        descriptor = os.memfd_create("tilestep")
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.path.write_bytes(data)


def _hash_of(array: Array) -> object:
    return array.shape, hashlib.sha256(np.ascontiguousarray(array).reshape(-1).data).hexdigest()


def _conditions(options: Options) -> object:
    """All but the graph that a build depends on. A search would change the records itself."""
    searches = _tunes(options) or options.tolerance
    records = () if searches else [SeenFile.of(each) for each in options.files]
    targets = [target_for(each) for each in for_each_target(options)]
    return replace(options, typed=frozenset()), targets, records, _own_code()


@cache
def _own_code() -> list[SeenFile]:
    root = Path(__file__).resolve().parents[1]
    folders = [root / name for name in ("passes", "plugin", "schedules", "search")]
    found = (each for folder in folders for each in folder.rglob("*.*") if each.suffix != ".pyc")
    return [SeenFile.of(each) for each in sorted(found)]
