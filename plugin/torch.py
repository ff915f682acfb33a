"""tilestep in PyTorch: `torch.compile(module, backend="tilestep", options={"time": 60})`."""

import hashlib
import json
import os
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from tilestep.passes.check.rule import BOUNDS, judge
from tilestep.passes.loader.model import Model, SeenFile
from tilestep.passes.loader.opening import load
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.mlir.cache import cached_code
from tilestep.passes.onnx.external import external_weights
from tilestep.passes.onnx.file import OnnxFile
from tilestep.passes.ort.regions import has_layer
from tilestep.passes.torch.capture import Capture
from tilestep.passes.torch.export import constants_in, export, write_with
from tilestep.passes.torch.watch import Watch
from tilestep.plugin.files import OTHER_ROUTE
from tilestep.plugin.options import Options
from tilestep.plugin.sample_files import Sample
from tilestep.plugin.targets import for_each_target, target_for
from tilestep.plugin.unused_options import OF_SEARCH, ignoring
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError

_MOST_SETTINGS = 4  # sets of Python's numbers that a graph is built for
_ROUNDED = dict.fromkeys(BOUNDS, 0.1)  # for another precision, whose own check has passed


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
    given = dict(options or {})
    follows_torch = given.get("threads") is None and given.get("device") in (None, "cpu")
    if follows_torch:
        given["threads"] = min(torch.get_num_threads(), usable_count())
    settings = Options.of(**given)
    settings = ignoring(settings, ["shapes", "inputs", "layout", "weights"], "PyTorch has its own")
    settings = ignoring(settings, ["tolerance"], "it needs samples, which a graph has not")
    if not _tunes(settings):
        settings = ignoring(settings, OF_SEARCH, "there is no search without time or trials")
    try:
        return _Graph(module, Capture(module), settings, follows_torch=follows_torch)
    except InputError as refusal:
        _warn(refusal)
        return module.forward  # type: ignore[no-any-return]


def _tunes(options: Options) -> bool:
    return options.time is not None or options.trials is not None


def _warn(cause: Exception) -> None:
    text = str(cause).strip().partition("\n")[0].removesuffix(OTHER_ROUTE)
    warnings.warn(f"tilestep leaves a graph to PyTorch: {text or repr(cause)}", stacklevel=1)


class _Graph:
    """It is built in its first call, since nothing can be exported while Dynamo traces."""

    def __init__(
        self,
        module: torch.fx.GraphModule,
        capture: Capture,
        options: Options,
        *,
        follows_torch: bool,
    ) -> None:
        self._module, self._capture, self._options = module, capture, options
        self._follows_torch, self._has_warned = follows_torch, False
        self._libraries: dict[tuple[object, ...], _Library | None] = {}  # by the settings
        self._lock, self._cores = threading.Lock(), usable_count()

    def __call__(self, *arguments: Any) -> Any:
        capture = self._capture
        try:
            with self._lock:
                library = self._library(arguments)
                model = library.model_for(arguments) if library else None
            if library is None or model is None:
                return self._module(*arguments)
            if self._follows_torch:
                model.threads = min(torch.get_num_threads(), self._cores)
            arrays = [capture.tensors[i].as_array(arguments[i]) for i in library.inputs]
            outputs = capture.outputs(arguments, model.run(*arrays))
        except TilestepError as error:
            outputs = self._module(*arguments)  # which raises its own error, if the input is bad
            self._warn_once(error)
            return outputs
        return outputs if library.unproven == {} else self._checked(library, arguments, outputs)

    def _library(self, arguments: Sequence[Any]) -> "_Library | None":
        key = self._settings_in(arguments)
        if key not in self._libraries:
            if len(self._libraries) >= _MOST_SETTINGS:
                raise InputError("a float among its arguments keeps changing; pass a tensor")
            try:
                self._libraries[key] = _Library.of(self._capture, arguments, self._options)
            except Exception as error:  # the exporter's errors have no common class
                self._libraries[key] = None
                raise TilestepError(str(error)) from error
        return self._libraries[key]

    def _settings_in(self, arguments: Sequence[Any]) -> tuple[object, ...]:
        return tuple([arguments[i].item() for i in self._capture.settings])

    def _checked(self, library: "_Library", arguments: Sequence[Any], outputs: list[Any]) -> Any:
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
        bounds = BOUNDS if self._options.precision == "f32" else _ROUNDED
        for verdict in judge(ours, theirs, iter([theirs]), bounds):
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


class _Instance(NamedTuple):
    watch: Watch
    model: Model | None  # None if its weights were refused


class _Library:
    """The code of one graph, and a model with its own weights for each instance of the module."""

    @staticmethod
    def of(capture: Capture, arguments: Sequence[Any], options: Options) -> "_Library | None":
        """None for a graph without a layer, which is not worth the time of a build."""
        if not capture.results or not has_layer(
            (exported := export(capture, arguments)).graph.node
        ):
            return None
        library = _Library(capture, exported, arguments, options)
        library.model_for(arguments)
        return library

    def __init__(
        self, capture: Capture, exported: Any, arguments: Sequence[Any], options: Options
    ) -> None:
        self._capture, self._exported, self._options = capture, exported, options
        self._constants = constants_in(exported)
        self._places = {each.name: i for i, each in capture.tensors.items()}
        self._read = [self._places[each.name] for each in exported.graph.input]
        # A tensor that was made in inference mode counts no versions, so it stays an input.
        self._weights = [
            i
            for i in self._read
            if i in capture.weights
            and not arguments[i].is_inference()
            and np.isfinite(arguments[i].numpy(force=True)).all()
        ]
        self._is_external = bool(self._weights) and options.precision == "f32" and not options.api
        self._file: _MemoryFile | None = None
        self._replaced: list[str] = []
        self._instances: dict[tuple[int, ...], _Instance] = {}  # by their tensors' identities
        self.inputs: list[int] = []
        # The dynamic sizes that had one value in all checks so far. It is None before the first.
        self.unproven: dict[int, int] | None = None

    def model_for(self, arguments: Sequence[Any]) -> Model | None:
        weights = [arguments[i] for i in self._weights]
        known = self._instances.get(key := tuple(map(id, weights)))
        if known and not known.watch.has_changed(weights):
            return known.model
        if any(each.is_inference() for each in weights):
            raise InputError("this module was made in inference mode, and an earlier one was not")
        for each in () if known else weights:
            weakref.finalize(each, _forget, weakref.ref(self), key).atexit = False
        self._instances[key] = _Instance(watch := Watch(weights), None)
        try:
            self._instances[key] = _Instance(watch, model := self._load(arguments))
        except KeyboardInterrupt:
            del self._instances[key]
            raise
        return model

    def _load(self, arguments: Sequence[Any]) -> Model:
        passed = self._capture.tensors
        arrays = {passed[i].name: passed[i].as_array(arguments[i]) for i in self._read}
        weights = {passed[i].name: arrays[passed[i].name] for i in self._weights}
        if self._file is None or not self._is_external:
            digests = [] if self._is_external else map(np.ascontiguousarray, weights.values())
            recipe = (
                hashlib.sha256(self._exported.SerializeToString()).hexdigest(),
                [*weights, *(hashlib.sha256(each.data).hexdigest() for each in digests)],
                _conditions(self._options),
            )
            built = cached_code("torch", recipe, lambda: self._build(arrays, weights))
            names, _, code = built.partition(b"\n")
            self._file, self._replaced = _MemoryFile(code), json.loads(names)
        known = self._constants | weights
        external = {name: known[name] for name in self._replaced} if self._is_external else None
        model = load(self._file.path, device=self._options.device, weights=external)
        self.inputs = [self._places[each.name] for each in model.inputs]
        return model

    def _build(self, arrays: Mapping[str, Array], weights: Mapping[str, Array]) -> bytes:
        """A line with the names of the weights that it loads, and then the library."""
        from tilestep.plugin.api import results_for

        with tempfile.TemporaryDirectory() as folder:
            write_with(self._exported, weights, path := Path(folder, "graph.onnx"))
            names: frozenset[str] = frozenset()
            while self._is_external:  # what could not be replaced must not be built in either
                file = OnnxFile(path.name, path.read_bytes(), path.parent)
                if weights.keys() <= (names := external_weights(file).replaceable):
                    break
                weights = {name: x for name, x in weights.items() if name in names}
                write_with(self._exported, weights, path)
            sample = Sample("its first call", {n: x for n, x in arrays.items() if n not in weights})
            kind = "external" if self._is_external else "constant"
            options = replace(self._options, inputs=(sample,), weights=kind)
            try:
                (result,) = results_for([path], options, native=True, measure=_tunes(options))
                if result.interrupted:
                    raise KeyboardInterrupt
                result.save(output := path.with_suffix(".tsgpu" if options.api else ".so"))
            except TilestepError as error:
                raise TilestepError(str(error).removeprefix(f"{path}: ")) from error
            return json.dumps(sorted(names)).encode() + b"\n" + output.read_bytes()


def _forget(library: "weakref.ref[_Library]", key: tuple[int, ...]) -> None:
    if own := library():
        own._instances.pop(key, None)


class _MemoryFile:
    def __init__(self, data: bytes) -> None:
        descriptor = os.memfd_create("tilestep")
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.path = Path(f"/proc/self/fd/{descriptor}")
        self.path.write_bytes(data)


def _conditions(options: Options) -> object:
    """All but the graph that a build depends on. A search would change the records itself."""
    records = () if _tunes(options) else [SeenFile.of(each) for each in options.files]
    targets = [target_for(each) for each in for_each_target(options)]
    return replace(options, typed=frozenset()), targets, records, _own_code()


@cache
def _own_code() -> list[SeenFile]:
    root = Path(__file__).resolve().parents[1]
    folders = [root / name for name in ("passes", "plugin", "schedules", "search")]
    found = (each for folder in folders for each in folder.rglob("*.*") if each.suffix != ".pyc")
    return [SeenFile.of(each) for each in sorted(found)]
