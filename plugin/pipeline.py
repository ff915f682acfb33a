"""Our passes, and pipelines that mix them with upstream's."""

import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from os import PathLike
from typing import Any, ClassVar

from mlir import ir
from mlir.passmanager import PassManager

from tilestep.passes.mlir.graph.shapes import specialise
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.source import Source
from tilestep.plugin.importers.applicable import applicable
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of, recorded_choices, tuned_choices
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class _Pass:
    """For `PassManager.add` on `builtin.module`. The fields are the pass's options."""

    name: ClassVar[str]
    threads: int | str = 1

    def __post_init__(self) -> None:
        self._options()

    def __call__(self, module: Any, running: Any) -> None:
        try:
            self.run(module)
        except (TilestepError, OSError) as error:
            module.location.emit_error(f"{self.name}: {error}")
            running.signal_pass_failure()

    @property
    def __name__(self) -> str:
        return self.name

    def run(self, module: Any) -> None:
        """Rewrite the module in place."""
        module, options = module.operation, self._options()
        if module.name != "builtin.module":
            raise InputError(f"it runs on builtin.module, not on {module.name}")
        source = Source("module", module)
        options = applicable(options, source)
        if options.shapes:
            with module.context:
                specialise(module, options.shapes, ())
        network = network_of(source, options, False, in_place=True)
        for skipped in network.graph.skipped:
            warnings.warn(str(skipped), stacklevel=1)
        self._lower(network, options)

    def _options(self) -> Options:
        return Options.of(**{name: v for name, v in asdict(self).items() if name != "schedule"})

    def _lower(self, network: Network, options: Options) -> None:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class ApplyPass(_Pass):
    """Lowers each convolution by its record, or else by the prior's first choice."""

    name = "tilestep-apply"
    algorithms: str | Sequence[str] | None = None
    db: str | PathLike[str] | None = None
    shapes: Any = None
    prior: str | PathLike[str] | None = None
    target: str | None = None

    def _lower(self, network: Network, options: Options) -> None:
        choices = recorded_choices([site.task for site in network.sites], options)
        network.lower(lambda site: choices[site.task].schedule)


@dataclass(frozen=True, kw_only=True)
class TunePass(ApplyPass):
    """Tunes each convolution, then lowers it."""

    name = "tilestep-tune"
    time: float | str | None = None
    trials: int | str | None = None
    strategy: str | None = None
    seed: int | str | None = None
    cluster: str | None = None

    def _lower(self, network: Network, options: Options) -> None:
        try:
            choices = tuned_choices(
                network.sequences, replace(options, target=options.target or "native")
            )
        except KeyboardInterrupt:
            raise TilestepError("interrupted; the finished trials are recorded") from None
        network.lower(lambda site: choices[site.task].schedule)


@dataclass(frozen=True, kw_only=True)
class LowerPass(_Pass):
    """Applies a written schedule, whole or partial, to each convolution."""

    name = "tilestep-lower"
    schedule: str = ""

    def _lower(self, network: Network, options: Options) -> None:
        network.lower_partly(Schedule.parse(self.schedule))


PASSES: dict[str, type[_Pass]] = {kind.name: kind for kind in (TunePass, ApplyPass, LowerPass)}
_CLOSERS = {"(": ")", "{": "}", "[": "]", '"': '"', "'": "'"}


def make_pass(name: str, options: dict[str, str]) -> _Pass:
    known = [field.name for field in fields(PASSES[name])]
    given: dict[str, Any] = {
        "shapes" if key == "shape" else key: text for key, text in options.items()
    }
    if unknown := [key for key in given if key not in known]:
        raise InputError(f"{name} has no option {unknown[0]!r}; it takes {', '.join(known)}")
    if "shapes" in given:
        given["shapes"] = given["shapes"].split(";")
    return PASSES[name](**given)


def parse_pipeline(text: str) -> list[_Pass | str]:
    """The steps of `builtin.module(...)`: our passes, and the text of upstream's."""
    anchored = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", text, re.DOTALL)
    if anchored is None:
        raise InputError("a pipeline has the form builtin.module(pass, pass{option=value}, ...)")
    steps: list[_Pass | str] = []
    for step in _split(anchored[1], ","):
        ours = re.fullmatch(r"(tilestep-[\w-]+)\s*(?:\{(.*)\})?", step, re.DOTALL)
        if ours and ours[1] in PASSES:
            steps.append(make_pass(ours[1], parse_options(ours[2] or "")))
        elif re.search(rf"[(,]\s*({'|'.join(PASSES)})\s*[{{,)]", step):
            raise InputError(f"{step}: tilestep's passes run on the outermost module, not nested")
        else:
            steps.append(step)
    return steps


def parse_options(text: str) -> dict[str, str]:
    options = {}
    for word in _split(text, " \t\n"):
        key, _, value = word.partition("=")
        is_wrapped = len(value) > 1 and value[0] in "\"'{" and value[-1] == _CLOSERS[value[0]]
        options[key] = value[1:-1] if is_wrapped else value
    return options


def _split(text: str, separators: str) -> Iterator[str]:
    """At separators outside of brackets and quotes."""
    awaited: list[str] = []
    start = 0
    for position, character in enumerate(text + separators[0]):
        if awaited and character == awaited[-1]:
            awaited.pop()
        elif character in _CLOSERS and not (awaited and awaited[-1] in "\"'"):
            awaited.append(_CLOSERS[character])
        elif character in separators and not awaited:
            yield from filter(None, [text[start:position].strip()])
            start = position + 1
    if awaited:
        raise InputError(f"{text.strip()!r} lacks a closing {awaited[-1]}")


def pass_manager(pipeline: str, context: Any = None) -> Any:
    """Like `PassManager.parse`, but the pipeline may name our passes too."""
    return manager_of(parse_pipeline(pipeline), context or ir.Context.current)


def manager_of(steps: Sequence[_Pass | str], context: Any) -> Any:
    manager = PassManager("builtin.module", context)
    for step in steps:
        try:
            manager.add(step if isinstance(step, _Pass) else _anchored(step, context))
        except ValueError as error:
            cause = next(line for line in str(error).splitlines() if line).split("error: ")[-1]
            raise InputError(f"pipeline: {cause}") from None
    return manager


def _anchored(step: str, context: Any) -> str:
    """A pass that runs only on functions is nested, as mlir-opt does for its flags."""
    try:
        PassManager.parse(f"builtin.module({step})", context)
    except ValueError as error:
        if "restricted to 'func.func'" in str(error):
            return f"func.func({step})"
    return step
