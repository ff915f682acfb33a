"""A sequence of decisions, and its one-line text form."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.decisions import Decision
from tilestep.schedules.errors import InputError
from tilestep.schedules.installed import KINDS, installed

_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Syntax:
    """How a decision is written."""

    kind: Callable[..., Decision]
    arguments: str  # a regular expression
    example: str


_NAME, _NUMBER = "[a-z]+", "[0-9]{1,9}"
_SIZES = f"{_NAME}={_NUMBER}(,{_NAME}={_NUMBER})*"
_SYNTAX = {
    "vectorize": Syntax(d.Vectorize, f"{_NAME}(,{_NUMBER})?", "vectorize(k,8)"),
    "registers": Syntax(d.RegisterTile, f"({_SIZES})?", "registers(k=16,w=6)"),
    "parallel": Syntax(d.Parallel, f"({_SIZES})?", "parallel(h=2)"),
    "unroll": Syntax(d.Unroll, f"{_NAME},{_NUMBER}", "unroll(c,4)"),
    "tile": Syntax(d.Tile, f"{_NAME},{_NUMBER}", "tile(k,32)"),
    "reorder": Syntax(d.Reorder, f"({_NAME}(,{_NAME})*)?", "reorder(k,h,w)"),
    "pack": Syntax(d.Pack, _NAME, "pack(image)"),
    "prefetch": Syntax(d.Prefetch, f"({_NAME})?", "prefetch(weights)"),
}
_TOKEN = re.compile(r"(\w+)(?:\s*\(([^()]*)\))?|[^\s;,]")


@dataclass(frozen=True)
class Schedule:
    decisions: tuple[Decision, ...] = ()

    @staticmethod
    def parse(text: str) -> "Schedule":
        """Read what `str(schedule)` writes. Letter case and spacing are free."""
        return Schedule(tuple(map(_parse_decision, _TOKEN.finditer(text.lower()))))

    @staticmethod
    def has_known_words(text: str) -> bool:
        return all(token[1] in _words() for token in _TOKEN.finditer(text.lower()) if token[1])

    def then(self, *decisions: Decision) -> "Schedule":
        return Schedule((*self.decisions, *decisions))

    def all(self, kind: type[_Kind]) -> list[_Kind]:
        return [decision for decision in self.decisions if isinstance(decision, kind)]

    def first(self, kind: type[_Kind]) -> _Kind | None:
        return next(iter(self.all(kind)), None)

    @property
    def algorithm(self) -> d.Algorithm | None:
        return next((x for x in self.decisions if isinstance(x, d.Algorithm)), None)

    @property
    def family(self) -> str:
        """The name of the algorithm, as `--algorithms` spells it."""
        return algorithm.family if (algorithm := self.algorithm) else "direct"

    def __iter__(self) -> Iterator[Decision]:
        return iter(self.decisions)

    def __len__(self) -> int:
        return len(self.decisions)

    def __str__(self) -> str:
        return " ".join(map(str, self.decisions))


@cache
def _words() -> dict[str, Syntax]:
    every = (family for kind in KINDS for family in installed(kind).values())
    return {word: syntax for family in every for word, syntax in family.words.items()} | _SYNTAX


def _parse_decision(token: re.Match[str]) -> Decision:
    where = f"schedule, column {token.start() + 1}"
    if token[1] not in _words():
        raise InputError(f"{where}: {token[0]!r} is no decision; use {', '.join(_words())}")
    syntax = _words()[token[1]]
    arguments = "".join((token[2] or "").split())
    if not re.fullmatch(syntax.arguments, arguments):
        raise InputError(f"{where}: cannot read {token[0]!r}; write it like {syntax.example}")
    words = arguments.split(",") if arguments else []
    values = [int(word) if word.isdigit() else word for word in words if "=" not in word]
    sizes = {axis: int(size) for axis, size in (word.split("=") for word in words if "=" in word)}
    if len(values) + len(sizes) < len(words) or "self" in sizes:
        raise InputError(f"{where}: {token[0]!r} must name each of its axes once")
    return syntax.kind(*values, **sizes)
