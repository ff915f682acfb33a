"""tilestep in PyTorch: `torch.compile(module, backend="tilestep", options={"time": 60})`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilestep.passes.check.rule import BOUNDS, judge
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.ort.regions import has_layer
from tilestep.passes.torch.capture import Capture
from tilestep.passes.torch.export import export
from tilestep.passes.torch.replay import SampleList
from tilestep.passes.torch.specials import is_trusted
from tilestep.plugin.torch.library import BUILDING, GraphLibrary
from tilestep.plugin.torch.request import TorchRequest, request_of, warn
from tilestep.plugin.torch.samples import build_on_samples, sample_chooser
from tilestep.schedules.errors import InputError, TilestepError

_MOST_SETTINGS = 4  # sets of Python's numbers that a graph is built for
_ROUNDED = 0.1  # the bound for another precision, whose own check has passed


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
    request = request_of(dict(options or {}))
    try:
        return _Graph(module, Capture(module), request)
    except InputError as refusal:
        warn(refusal)
        return module.forward  # type: ignore[no-any-return]


class _Graph:
    """It is built in its first call, since nothing can be exported while Dynamo traces."""

    def __init__(
        self, module: torch.fx.GraphModule, capture: Capture, request: TorchRequest
    ) -> None:
        self._module, self._capture, self._request = module, capture, request
        self._libraries: dict[tuple[object, ...], GraphLibrary | None] = {}  # by the settings
        self._cores, self._has_warned = usable_count(), False

    def __call__(self, *arguments: Any) -> Any:
        capture, choose = self._capture, sample_chooser.get() or GraphLibrary.instance_for
        library = self._library(arguments)
        instance = choose(library, arguments) if library else None
        if library is None or instance is None or (model := instance.model) is None:
            return self._module(*arguments)
        try:
            if self._request.follows_torch:
                model.threads = min(torch.get_num_threads(), self._cores)
            arrays = [capture.tensors[i].as_array(arguments[i]) for i in instance.inputs]
            if not is_trusted(results := model.run(*arrays)):
                raise InputError("only in calls where a NaN or an infinity could upset a layer")
            outputs = capture.outputs(arguments, results)
        except TilestepError as error:
            outputs = self._module(*arguments)  # which raises its own error, if the input is bad
            self._warn_once(error)
            return outputs
        if library.unproven == {}:
            return outputs
        return self._checked(library, arguments, outputs, is_rounded=instance.is_rounded)

    def _library(self, arguments: Sequence[Any]) -> GraphLibrary | None:
        """None also for a graph without a layer, which is not worth the time of a build."""
        key, capture = self._settings_in(arguments), self._capture
        if key in self._libraries:
            return self._libraries[key]
        with BUILDING:
            if key not in self._libraries:
                if len(self._libraries) >= _MOST_SETTINGS:
                    cause = "a float among its arguments keeps changing; pass a tensor"
                    self._warn_once(InputError(cause))
                    return None
                library = None
                try:
                    is_for_gpu = bool(self._request.options.api)
                    exported = capture.results and export(capture, arguments, is_for_gpu=is_for_gpu)
                    if exported and has_layer(exported.graph.node):
                        parts = capture, exported, arguments, self._request
                        library = GraphLibrary(*parts, build_on_samples)
                except Exception as error:  # the exporter's errors have no common class
                    self._warn_once(error)
                self._libraries[key] = library
            return self._libraries[key]

    def _settings_in(self, arguments: Sequence[Any]) -> tuple[object, ...]:
        return tuple([arguments[i].item() for i in self._capture.settings])

    def _checked(
        self,
        library: GraphLibrary,
        arguments: Sequence[Any],
        outputs: list[Any],
        *,
        is_rounded: bool,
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
            warn(cause)
