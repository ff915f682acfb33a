"""Finds inputs that the user's file runs on, and keeps what it gives."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np

from tilestep.passes.check.calls import Case, CheckedCall, Expectations
from tilestep.passes.check.rule import Bits
from tilestep.passes.onnx.check.memory import limited_memory
from tilestep.passes.onnx.check.peers import RUNTIME, open_runtime
from tilestep.passes.onnx.check.referee import Referee
from tilestep.passes.onnx.check.samples import STYLES, Shapes, Sizes, fillings, random_inputs
from tilestep.passes.onnx.file import OnnxFile, declared
from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.onnx.noise import with_our_generator

_GENERAL_CASES = 2
_MOST_IDLE = 6  # as a detector finds nothing in noise at any size


def random_calls(file: OnnxFile, shapes: Shapes) -> Iterator[CheckedCall]:
    """The most telling first."""
    return (CheckedCall("main", random_inputs(file, shapes, style)) for style in STYLES)


class Peer:
    """ONNX Runtime on the user's own file, or where it cannot run that, the referee."""

    def __init__(self, file: OnnxFile) -> None:
        self._file, self._complaint = file, "its inputs would be too large"
        self._referee: Referee | None = None
        try:
            self._run = open_runtime(with_our_generator(file.model), file)
        except Exception:  # the peers' errors have no common class
            self._referee = Referee(file, Bits())

    def on_samples(self, calls: Sequence[CheckedCall]) -> Expectations:
        found = Expectations()
        for call in calls:
            if case := self._case(call) or (self._give_way() and self._case(call)):
                found.cases.append(case)
            else:
                found.gaps.append(f"not checked on {call.sample} ({self._complaint})")
        return found

    def on_noise(self, general: Sequence[Sizes], named: Sequence[Sequence[Sizes]]) -> Expectations:
        """One case for each set of named sizes, and two for the rest."""
        cases, gaps = [], []
        for sizes in named:
            pairs = map(partial(zip, strict=True), sizes, general)
            own = self._find([tuple(b if a is None else a for a, b in each) for each in pairs], 1)
            cases += own
            if not own:
                gaps = ["not checked at each --shape, as the model itself does not run there"]
        with limited_memory() if any(None in shape for shape in general) else nullcontext():
            cases += self._find(general, _GENERAL_CASES - bool(cases), named)
        if not cases and self._give_way():
            return self.on_noise(general, named)
        if not cases:
            gaps = [f"not checked, as nothing could run it on random inputs ({self._complaint})"]
        elif len(cases) < 2 and any(None in shape for shape in general):
            gaps.append(f"checked at {cases[0].call} alone, as no other sizes tried would run")
        return Expectations(cases, gaps)

    def _give_way(self) -> bool:
        """To the referee, unless it already has."""
        was_runtime, self._referee = not self._referee, self._referee or Referee(self._file, Bits())
        return was_runtime

    def _find(
        self, sizes: Sequence[Sizes], count: int, avoided: Sequence[Sequence[Sizes]] = ()
    ) -> list[Case]:
        """Sizes that give empty results are taken only if no others run."""
        telling: list[Case] = []
        idle: list[Case] = []
        for shapes in fillings(self._file.inputs, sizes):
            is_new = len(telling) < count and not any(_fits(shapes, each) for each in avoided)
            if is_new and len(idle) < _MOST_IDLE and (case := self._best_case(shapes)):
                (telling if all(array.size for array in case.outputs) else idle).append(case)
        return telling or idle[:count]

    def _best_case(self, shapes: Shapes) -> Case | None:
        found = None
        for case in filter(None, map(self._case, random_calls(self._file, shapes))):
            if case.shows_values:
                return case
            found = found or case
        return found

    def _case(self, call: CheckedCall) -> Case | None:
        referee = self._referee
        try:
            results = next(referee.runs(call.inputs)) if referee else self._run(call.inputs)
        except Exception as error:
            self._complaint = " ".join(str(error).split())[-240:] or type(error).__name__
            return None
        outputs = [np.asarray(each) for each in results]
        case = partial(Case, call, outputs, referee.name if referee else RUNTIME)
        for value, array in zip(self._file.model.graph.output, outputs, strict=True):
            with suppress(Refusal):
                shape = declared(value).shape
                if len(shape) != array.ndim or not _fits([array.shape], [shape]):
                    return case(may_be_refused=not call.sample)
        return case()


def _fits(shapes: Shapes, sizes: Sequence[Sizes]) -> bool:
    pairs = (pair for each in zip(shapes, sizes, strict=True) for pair in zip(*each, strict=True))
    return all(named in (None, size) for size, named in pairs)
