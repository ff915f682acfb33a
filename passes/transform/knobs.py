"""Finds the open choices of a user's script, and selects them in the user's own text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from mlir import ir

from tilestep.passes.mlir.reader.access import operations_in
from tilestep.passes.mlir.reader.structured import location_of
from tilestep.passes.mlir.source import parse_mlir
from tilestep.passes.transform.script import ENTRY
from tilestep.schedules.errors import InputError
from tilestep.schedules.script import FIRST_STAGE, Knob, Pick, Selection

_KNOB, _ALTERNATIVES = "transform.tune.knob", "transform.tune.alternatives"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_HEAD = re.compile(rf"//.*|{_STRING}|(tune\.(?:knob|alternatives)\s*<\s*{_STRING}\s*>)")
_MOST_KNOBS = 200


@dataclass(frozen=True)
class OpenScript:
    text: str
    knobs: tuple[Knob, ...]
    # For each knob: a place in the text, and what is written there to select each option.
    gaps: tuple[tuple[int, tuple[str, ...]], ...]

    def selected(self, selection: Selection) -> str:
        text = self.text
        for knob, (at, clauses) in reversed(list(zip(self.knobs, self.gaps, strict=True))):
            text = text[:at] + clauses[selection.place(knob)] + text[at:]
        return text


def read_script(data: bytes, name: str) -> OpenScript:
    """A choice that is selected already stays so."""
    module = parse_mlir(data, name).module
    ops = list(operations_in(module))
    sequences = (op for op in ops if op.name == "transform.named_sequence")
    if not any(op.attributes["sym_name"].value == ENTRY for op in sequences):
        raise InputError(f"{name}: it has no transform.named_sequence @{ENTRY}")
    choices = [op for op in ops if op.name in (_KNOB, _ALTERNATIVES)]
    text = data.decode("utf-8-sig", "replace")
    if "\0" in text or len(_ends_of_heads(text)) != len(choices):  # bytecode, or generic form
        text = f"{module}\n"
    knobs: dict[ir.Operation, Knob] = {}
    gaps = []
    for op, end in zip(choices, _ends_of_heads(text), strict=True):
        if not (op.operands or {"selected", "selected_region_attr"} & set(op.attributes)):
            clauses = _clauses(op, name)
            taken = {FIRST_STAGE, *(knob.name for knob in knobs.values())}
            knobs[op] = Knob(_word(op, taken), tuple(clauses), tuple(_needs(op, knobs)))
            gaps.append((end, tuple(clauses.values())))
    if len(knobs) > _MOST_KNOBS:
        raise InputError(f"{name}: it has more open choices than the limit of {_MOST_KNOBS}")
    return OpenScript(text, tuple(knobs.values()), tuple(gaps))


def _ends_of_heads(text: str) -> list[int]:
    return [found.end() for found in _HEAD.finditer(text) if found[1]]


def _clauses(op: ir.Operation, name: str) -> dict[str, str]:
    """By the word for each option: the number itself, or else its place."""
    if op.name == _ALTERNATIVES:
        return {str(i): f" selected_region = {i}" for i in range(len(op.regions))}
    options = op.attributes["options"]
    if not isinstance(options, ir.ArrayAttr) or not len(options):
        raise InputError(f"{location_of(op, name)}: list the knob's options, such as [4, 8, 16]")
    texts = dict.fromkeys(str(option).removesuffix(" : i64") for option in options)
    words = (x if re.fullmatch("[0-9]+|true|false", x) else None for x in texts)
    pairs = enumerate(zip(words, texts, strict=True))
    return {word or f"option{i}": f" = {text} from" for i, (word, text) in pairs}


def _word(op: ir.Operation, taken: set[str]) -> str:
    name = op.attributes["name"].value_bytes.decode(errors="replace").lower()
    stem = re.sub("[^a-z0-9]+", "_", name)[:60]
    stem = stem if stem[:1].isalpha() else f"knob{stem}"
    return next(x for x in (f"{stem}_{n}" if n > 1 else stem for n in count(1)) if x not in taken)


def _needs(op: ir.Operation, knobs: dict[ir.Operation, Knob]) -> Iterator[Pick]:
    while (outer := op.parent) is not None:
        if outer in knobs:
            region = [each.blocks[0] for each in outer.regions].index(op.block)
            yield Pick(knobs[outer].name, str(region))
        op = outer
