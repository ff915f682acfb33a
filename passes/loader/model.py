"""Compiled functions, called from Python wherever they run."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from tilestep.passes.loader.entries import (
    Entries,
)
from tilestep.passes.loader.function import CompiledFunction, Shape
from tilestep.passes.loader.profile import OpTime
from tilestep.passes.loader.signature import (
    MOST_THREADS,
    Function,
)
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError


class Model:
    """Call it for its only function or for `main`; `model["name"]` gives any of them."""

    def __init__(self, functions: Sequence[Function], entries: Entries):
        self._entries = entries
        self.functions = {
            function.name: CompiledFunction(function, number, entries)
            for number, function in enumerate(functions)
        }
        is_alone = len(functions) == 1
        self._default = self.functions.get(functions[0].name if is_alone else "main")

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        return self._main()(*arrays, **named)

    def __getitem__(self, name: str) -> CompiledFunction:
        return self.functions[name]

    def run(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Like a call, but it gives the results by name."""
        return self._main().run(*arrays, **named)

    def result_shapes(self, /, *shapes: Sequence[int], **named: Sequence[int]) -> dict[str, Shape]:
        """For inputs of these shapes, by name. Nothing is computed."""
        return self._main().result_shapes(*shapes, **named)

    def profile(self, /, *arrays: Any, **named: Any) -> list[OpTime]:
        """The time of each op on these inputs. The keyword `seconds` says how long to run."""
        return self._main().profile(*arrays, **named)

    def seed(self, number: int) -> None:
        """Makes the random operators of later calls repeatable."""
        if not isinstance(number, Integral) or not 0 <= int(number) < 1 << 64:
            raise InputError(f"a seed is a whole number from 0 to 2**64 - 1, not {number!r}")
        self._entries.seed(int(number))

    @property
    def threads(self) -> int | None:
        """How many each call uses. None on a GPU, and for a library of format 1."""
        return self._entries.threads

    @threads.setter
    def threads(self, count: int) -> None:
        if self._entries.threads is None:
            raise InputError("this library's thread count is built in; build it again to choose")
        is_whole = isinstance(count, Integral) and not isinstance(count, bool)
        if not is_whole or not 1 <= count <= MOST_THREADS:
            raise InputError(
                f"threads must be a whole number from 1 to {MOST_THREADS}, not {count!r}"
            )
        self._entries.threads = int(count)

    def _main(self) -> CompiledFunction:
        if self._default is None:
            raise TypeError(f"choose a function with model[name]: {', '.join(self.functions)}")
        return self._default
