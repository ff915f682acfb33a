"""Writes the table by which a library makes its weights from a file. `c/loading.h` describes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from math import prod

import numpy as np

from tilestep.passes.graph.access import row_major
from tilestep.passes.graph.late import OPERATIONS, ExternalWeights, Joined, Late, Mapped
from tilestep.passes.loader.safetensors import bytes_of, type_of
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array

RECIPE = "tilestep_recipe"  # its name among a program's data
STRETCH = "tilestep_stretch_"  # and an offset in floats: a global that lies among the weights
_SCRATCH, _OWN, _TABLE = range(3)
_LINE = 16  # floats
_HEAD_WORDS = _TENSOR_WORDS = 6


class Kind(IntEnum):
    END, READ, CLEAN, MAP, BLOCKS, TRANSFORM, CHANNEL_WEIGHTS, BALANCE, PANELS, STEPS = range(10)


@dataclass(frozen=True)
class Place:
    space: int
    offset: int = 0  # in floats

    def __add__(self, floats: int) -> "Place":
        return replace(self, offset=self.offset + floats)


Strided = tuple[Place, Sequence[int]]


class Recipe:
    def __init__(self, external: ExternalWeights) -> None:
        self._external, self._floats, self._scratch = external, 0, 0
        self.names = sorted(external.tensors, key=str.encode)
        self.numbers = {name: number for number, name in enumerate(self.names)}
        self._jobs: dict[tuple[int, ...], tuple[int, int, int]] = {}  # size, start and tensor
        self._tail: dict[bytes, int] = {}  # texts, constants and steps, by their offsets
        self._end = 8 * (_HEAD_WORDS + _TENSOR_WORDS * len(self.names))

    def size_of(self, name: str) -> int:
        return self._external.tensors[name].size

    def stretch(self, floats: int, fill: Callable[["Job"], None]) -> str:
        """The global for what `fill` makes. Equal ones are made once."""
        fill(job := Job(self))
        if (steps := (*job.words, Kind.END, floats)) not in self._jobs:
            largest = max(job.tensors, key=self.size_of, default=self.names[0])
            self._jobs[steps] = floats, self._floats, self.numbers[largest]
            self._floats += round_up(floats, _LINE)
            self._scratch = max(self._scratch, job.scratch_floats)
        return f"{STRETCH}{self._jobs[steps][1]}"

    def store(self, data: bytes) -> int:
        """Its offset in bytes. A zero follows it."""
        data += bytes(8 - len(data) % 8)
        if data not in self._tail:
            self._tail[data] = self._end
            self._end += len(data)
        return self._tail[data]

    def table(self) -> Array:
        external, tensors, jobs = self._external, list[int](), list[int]()
        for name in self.names:
            array, is_built_in = external.tensors[name], name not in external.replaceable
            texts = name, type_of(array), f"[{','.join(map(str, array.shape))}]"
            tensors += [self.store(text.encode()) for text in texts]
            tensors += [array.nbytes, is_built_in, is_built_in and digest_of(array)]
        for steps, (_, start, tensor) in sorted(self._jobs.items(), key=lambda job: -job[1][0]):
            jobs += [self.store(_words(steps)), start, tensor]
        head = [self._floats, self._scratch, self.store(external.structure.encode())]
        head += [self.store(_words(jobs)), len(self._jobs), len(self.names)]
        return np.frombuffer(b"".join([_words(head + tensors), *self._tail]), np.int64)


class Job:
    """Fills `result`, which starts as zeros. Scratch memory starts as anything."""

    result = Place(_OWN)

    def __init__(self, recipe: Recipe) -> None:
        self.words: list[int] = []
        self.tensors: list[str] = []
        self.scratch_floats = 0
        self._recipe, self._places = recipe, dict[object, Place]()

    def step(self, kind: Kind, places: Sequence[Place], *numbers: int) -> None:
        three = (*places, self.result, self.result)[:3]
        self.words += [kind, 5 + len(numbers), *(4 * p.offset + p.space for p in three), *numbers]

    def scratch(self, floats: int) -> Place:
        place = Place(_SCRATCH, self.scratch_floats)
        self.scratch_floats += round_up(floats, _LINE)
        return place

    def constants(self, values: Array) -> Place:
        return Place(_TABLE, self._recipe.store(values.astype(np.float32).tobytes()) // 4)

    def dense(self, late: Late) -> Place:
        """Where it lies row by row, in scratch memory unless it is constants."""
        if late.is_dense:
            return self._start(late)
        self.copy(place := self.scratch(late.size), row_major(late.shape), late)
        return place

    def deliver(self, late: Late) -> None:
        """As the result. A whole tensor of the file is read straight into it."""
        name = late.memory
        if isinstance(name, str) and late.is_dense and late.size == self._recipe.size_of(name):
            self._read(name, self.result)
        else:
            self.copy(self.result, row_major(late.shape), late)

    def copy(self, to: Place, strides: Sequence[int], late: Late) -> None:
        self._map("copy", to, strides, late)

    def move(
        self, shape: Sequence[int], to: Strided, *sources: Strided, operation: str = "copy"
    ) -> None:
        operands = to, sources[0], sources[-1]
        places, strides = [each[0] for each in operands], [each[1] for each in operands]
        axes = [axis for axis in zip(shape, *strides, strict=True) if axis[0] != 1] or [
            (1, 0, 0, 0)
        ]
        numbers = (number for axis in axes for number in axis)
        self.step(Kind.MAP, places, OPERATIONS.index(operation), len(axes), *numbers)

    def _map(self, operation: str, to: Place, strides: Sequence[int], *operands: Late) -> None:
        sources = [(self._start(each), each.strides) for each in operands]
        self.move(operands[0].shape, (to, strides), *sources, operation=operation)

    def _read(self, name: str, to: Place) -> Place:
        self.tensors.append(name)
        self.step(Kind.READ, [to], self._recipe.numbers[name])
        return to

    def _start(self, late: Late) -> Place:
        memory = late.memory
        if isinstance(memory, np.ndarray):
            return self.constants(memory) + late.offset
        if memory not in self._places:
            self._places[memory] = self._made(memory)
        return self._places[memory] + late.offset

    def _made(self, memory: str | Mapped | Joined) -> Place:
        if isinstance(memory, str):
            return self._read(memory, self.scratch(self._recipe.size_of(memory)))
        if isinstance(memory, Mapped):
            place = self.scratch(prod(shape := memory.operands[0].shape))
            self._map(memory.operation, place, row_major(shape), *memory.operands)
            return place
        whole, axis = list(memory.parts[0].shape), memory.axis
        whole[axis] = sum(part.shape[axis] for part in memory.parts)
        place = start = self.scratch(prod(whole))
        for part in memory.parts:
            self.copy(start, row_major(whole), part)
            start += part.shape[axis] * row_major(whole)[axis]
        return place


def _words(numbers: Sequence[int]) -> bytes:
    return np.array(numbers, np.int64).tobytes()


def digest_of(array: Array) -> int:
    """The sum of its words, each scrambled with its position."""
    data = bytes_of(array)
    words = np.pad(data, (0, -data.size % 8)).view(np.uint64)
    positions = np.arange(1, words.size + 1, dtype=np.uint64)
    return int(_scrambled(words + _scrambled(positions)).view(np.int64).sum())


def _scrambled(x: Array) -> Array:
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return np.asarray(x ^ x >> 31)
