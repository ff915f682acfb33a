"""Finds inputs that the user's file runs on, and keeps what it gives."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from tilestep.passes.onnx.check.peers import PEERS, Peer, Run, comparable_model
from tilestep.passes.onnx.check.samples import STYLES, Shapes, Sizes, fillings, random_inputs
from tilestep.passes.onnx.file import OnnxFile, declared
from tilestep.passes.onnx.language.elements import Refusal
from tilestep.schedules.elements import Array

_GENERAL_CASES = 2
_MOST_IDLE = 6  # as a detector finds nothing in noise at any size


@dataclass(frozen=True)
class Case:
    sizes: Sequence[Sizes] | None  # the named sizes that it stands for, if any
    inputs: dict[str, Array]
    outputs: list[Array]

    def __str__(self) -> str:
        shapes = ["x".join(map(str, array.shape)) or "()" for array in self.inputs.values()]
        return ",".join(shapes[:4]) + ",..." * (len(shapes) > 4) or "no inputs"

    @property
    def shows_values(self) -> bool:
        return all(_is_finite(array) for array in self.outputs)


@dataclass
class Expectations:
    peer: int = 0  # its place in PEERS
    name: str = ""
    cases: list[Case] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)  # why a peer could not be used


def _is_finite(array: Array) -> bool:
    return not array.size or bool(np.isfinite(array.astype(np.float64)).any())


def expect(
    file: OnnxFile, general: Sequence[Sizes], named: Sequence[Sequence[Sizes]], seed: int = 0
) -> Expectations:
    """One case for each set of named sizes, and two for the rest, from the first peer that can."""
    complaints: list[str] = []
    for number, peer in enumerate(PEERS):
        search = _Search(file, seed)
        with suppress(_Unusable):
            search.open(peer)
            for sizes in named:
                pairs = (zip(*pair, strict=True) for pair in zip(sizes, general, strict=True))
                search.add(
                    [tuple(b if a is None else a for a, b in each) for each in pairs], sizes, 1
                )
            search.add(general, None, _GENERAL_CASES - bool(search.cases), named)
        if search.cases:
            return Expectations(number, peer.name(), search.cases, complaints)
        complaints.append(f"{peer.name()}: {search.complaint}")
    return Expectations(complaints=complaints)


class _Unusable(Exception):
    pass


class _Search:
    def __init__(self, file: OnnxFile, seed: int) -> None:
        self.cases: list[Case] = []
        self.complaint = "its inputs would be too large"
        self._file, self._seed = file, seed

    def open(self, peer: Peer) -> None:
        try:
            self._run: Run = peer.open(comparable_model(self._file), self._file)
        except Exception as error:  # the peers' errors have no common class
            self._note(error)
            raise _Unusable from None

    def add(
        self,
        partial: Sequence[Sizes],
        sizes: Sequence[Sizes] | None,
        count: int,
        avoided: Sequence[Sequence[Sizes]] = (),
    ) -> None:
        """Sizes that give empty results are taken only if no others run."""
        telling: list[Case] = []
        idle: list[Case] = []
        for shapes in fillings(self._file.inputs, partial):
            is_new = len(telling) < count and not any(_fits(shapes, each) for each in avoided)
            if is_new and len(idle) < _MOST_IDLE and (case := self._case(shapes, sizes)):
                (telling if all(array.size for array in case.outputs) else idle).append(case)
        self.cases += telling or idle[:count]

    def _case(self, shapes: Shapes, sizes: Sequence[Sizes] | None) -> Case | None:
        found = None
        for style in STYLES:
            inputs = random_inputs(self._file, shapes, style, self._seed)
            try:
                case = Case(sizes, inputs, [np.asarray(each) for each in self._run(inputs)])
            except Exception as error:
                self._note(error)
                continue
            if case.shows_values:
                return case
            found = found or case
        return found

    def _note(self, error: Exception) -> None:
        self.complaint = " ".join(str(error).split())[-240:] or type(error).__name__


def _fits(shapes: Shapes, sizes: Sequence[Sizes]) -> bool:
    pairs = (pair for each in zip(shapes, sizes, strict=True) for pair in zip(*each, strict=True))
    return all(named in (None, size) for size, named in pairs)


def contradicts_file(file: OnnxFile, case: Case) -> bool:
    """Whether the inputs lead to shapes that the file rules out, as random ones may."""
    for value, array in zip(file.model.graph.output, case.outputs, strict=True):
        with suppress(Refusal):
            shape = declared(value).shape
            if len(shape) != array.ndim or not _fits([array.shape], [shape]):
                return True
    return False
