"""Compiled functions, called from Python wherever they run."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np

from tilestep.passes.loader.entries import Entries
from tilestep.passes.loader.function import CLOSED, CompiledFunction, Shape
from tilestep.passes.loader.profile import OpTime
from tilestep.passes.loader.safetensors import encoded
from tilestep.passes.loader.signature import MOST_THREADS, Function, Parameter
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError

WeightSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class SeenFile:
    """A pickle names files, and must not find other models in them."""

    path: str
    stamp: tuple[int, int] | None

    @staticmethod
    def of(path: str | os.PathLike[str]) -> "SeenFile":
        try:
            status = os.stat(path)
        except OSError:
            return SeenFile(os.fspath(path), None)
        return SeenFile(os.path.realpath(path), (status.st_size, status.st_mtime_ns))

    def unchanged(self) -> str:
        if self.stamp is None or SeenFile.of(self.path) != self:
            raise InputError(f"{self.path}: it has changed since the pickled model loaded it")
        return self.path


class Model:
    """Call it for its only function or for `main`; `model["name"]` gives any of them."""

    def __init__(
        self, functions: Sequence[Function], entries: Entries, metadata: Mapping[str, str] = {}
    ):
        self._open: Entries | None = entries
        self.metadata = dict(metadata)
        self.weight_names = tuple(entries.loader.names if entries.loader else ())
        self.functions = {
            function.name: CompiledFunction(function, number, entries)
            for number, function in enumerate(functions)
        }
        is_alone = len(functions) == 1
        self._default = self.functions.get(functions[0].name if is_alone else "main")
        # For a pickle: what makes it again from the path of its weights, or None for its first.
        self._remake: Callable[[str | None], Model] | None = None
        self._weights: SeenFile | None = None

    def __call__(self, /, *arrays: Any, **named: Any) -> Any:
        results = (self._default or self._main())._call(arrays, named)
        return results[0] if len(results) == 1 else tuple(results) or None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        entries, weights = self._entries, self._weights
        if self._remake is None or (weights and not weights.path):
            raise TypeError("to pickle this model, save it and its weights, and load those files")
        return _unpickled, (self._remake, weights, entries.threads, entries.generator)

    def __getitem__(self, name: str) -> CompiledFunction:
        return self.functions[name]

    def run(self, /, *arrays: Any, **named: Any) -> dict[str, Array]:
        """Like a call, but it gives the results by name."""
        main = self._default or self._main()
        return dict(zip(main._names, main._call(arrays, named)))  # noqa: B905, for speed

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
        self._entries.generator = [int(number), 1, 0]

    def load_weights(self, weights: WeightSource) -> None:
        """From a safetensors file, or arrays by name. On an error the old ones stay in use."""
        entries = self._entries
        if entries.loader is None:
            raise InputError("this model's weights are built in; build it with --weights external")
        if not isinstance(weights, Mapping):
            seen, path = SeenFile.of(weights), os.fspath(weights)
            entries.load_weights(path, path, needs_built_in=True)
            self._weights = seen
            return
        with open(os.memfd_create("weights"), "wb") as file:
            file.writelines(encoded({name: np.asarray(x) for name, x in weights.items()}))
            file.flush()
            path = f"/proc/self/fd/{file.fileno()}"
            entries.load_weights(path, "the weights", needs_built_in=False)
        self._weights = SeenFile("", None)

    def close(self) -> None:
        """Unloads it, once the calls that are running have ended."""
        self._open = self._remake = None
        for function in self.functions.values():
            function.close()

    @property
    def inputs(self) -> tuple[Parameter, ...]:
        return self._main().inputs

    @property
    def outputs(self) -> tuple[Parameter, ...]:
        return self._main().results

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

    @property
    def _entries(self) -> Entries:
        if (entries := self._open) is None:
            raise InputError(CLOSED)
        return entries

    def _main(self) -> CompiledFunction:
        if self._default is None:
            raise TypeError(f"choose a function with model[name]: {', '.join(self.functions)}")
        return self._default


def picklable(model: Model, remake: Callable[[str | None], Model], *, has_own: bool) -> Model:
    """If it `has_own` weights, `remake` loads those when it is given no path."""
    model._remake = remake
    model._weights = None if has_own else model._weights
    return model


def _unpickled(
    remake: Callable[[str | None], Model],
    weights: SeenFile | None,
    threads: int | None,
    generator: list[int],
) -> Model:
    model = remake(weights.unchanged() if weights else None)
    model._entries.threads, model._entries.generator = threads, generator
    return model
