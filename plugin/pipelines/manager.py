"""Pipelines that mix our passes with upstream's."""

import re
from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.passmanager import PassManager

from tilestep.plugin.pipelines.passes import PASSES, ModulePass, make_pass
from tilestep.schedules.errors import InputError

_CLOSERS = {"(": ")", "{": "}", "[": "]", '"': '"', "'": "'"}


def parse_pipeline(text: str) -> list[ModulePass | str]:
    """The steps of `builtin.module(...)`: our passes, and the text of upstream's."""
    anchored = re.fullmatch(r"\s*(?:builtin\.module|any)\s*\((.*)\)\s*", text, re.DOTALL)
    if anchored is None:
        raise InputError("a pipeline has the form builtin.module(pass, pass{option=value}, ...)")
    return list(_steps(anchored[1]))


def _steps(text: str) -> Iterator[ModulePass | str]:
    """Our passes add functions to the module, so they are taken out of `func.func(...)`."""
    for step in _split(text, ","):
        ours = re.fullmatch(r"(tilestep-[\w-]+)\s*(?:\{(.*)\})?", step, re.DOTALL)
        if ours and ours[1] in PASSES:
            yield make_pass(ours[1], parse_options(ours[2] or ""))
        elif not (found := re.search(rf"[(,]\s*({'|'.join(PASSES)})\s*[{{,)]", step)):
            yield step
        elif nested := re.fullmatch(r"func\.func\s*\((.*)\)", step, re.DOTALL):
            yield from (f"func.func({x})" if isinstance(x, str) else x for x in _steps(nested[1]))
        else:
            raise InputError(
                f"{step}: {found[1]} cannot be nested there; write builtin.module({found[1]}), "
                "which reaches inner modules too"
            )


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


def pass_manager(pipeline: str, context: ir.Context | None = None) -> PassManager:
    """Like `PassManager.parse`, but the pipeline may name our passes too."""
    return manager_of(parse_pipeline(pipeline), context or ir.Context.current)


def manager_of(steps: Sequence[ModulePass | str], context: ir.Context | None) -> PassManager:
    manager = PassManager("builtin.module", context)
    for step in steps:
        try:
            manager.add(step if isinstance(step, ModulePass) else _anchored(step, context))
        except ValueError as error:
            cause = next(line for line in str(error).splitlines() if line).split("error: ")[-1]
            raise InputError(f"pipeline: {cause}") from None
    return manager


def _anchored(step: str, context: ir.Context | None) -> str:
    """A pass that runs only on functions is nested, as mlir-opt does for its flags."""
    try:
        PassManager.parse(f"builtin.module({step})", context)
    except ValueError as error:
        if "restricted to 'func.func'" in str(error):
            return f"func.func({step})"
    return step
