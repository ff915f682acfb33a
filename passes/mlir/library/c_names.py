"""Turns any text into distinct identifiers that are safe in C and C++."""

import re
from collections.abc import Iterable

# Keywords of either language, and the macros of common headers that a tensor might be named.
_RESERVED = re.compile(
    r"""align(as|of)|and(_eq)?|asm|auto|bit(and|or)|bool|break|case|catch|char|class|compl|concept
    |const(eval|expr|init)?|continue|co_(await|return|yield)|decltype|default|delete|do|double|else
    |enum|explicit|export|extern|false|float|for|friend|goto|if|inline|int|long|mutable|namespace
    |new|noexcept|not(_eq)?|nullptr|operator|x?or(_eq)?|private|protected|public|register|requires
    |restrict|return|short|(un)?signed|sizeof|static(_assert)?|struct|switch|template|this
    |thread_local|throw|true|try|type(def|id|name|of|of_unqual)|union|using|virtual|void|volatile
    |while|\w+_cast|\w+_t|\w+_(MAX|MIN|WIDTH)|TILESTEP_\w+|M_[A-Z0-9_]+|B0|I|EOF|NAN|NULL|INFINITY
    |complex|imaginary|noreturn|errno|std(in|out|err)|linux|unix""",
    re.VERBOSE,
)


def identifier(text: str) -> str:
    """It may still be empty, or start with a digit."""
    return re.sub(r"[^A-Za-z0-9_]", "_", text).strip("_")


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def new(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def new_parameter(self, text: str, stem: str) -> str:
        """`stem` goes before a name that could not stand alone."""
        name = re.sub("_+", "_", identifier(text))
        if not re.match("[A-Za-z]", name):
            name = f"{stem}_{name}".rstrip("_")
        return self.new(name + "_" * bool(_RESERVED.fullmatch(name)))
