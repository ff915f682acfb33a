"""The calls that a check makes. They run in a process of their own, which imports no compiler."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import numpy as np

from tilestep.passes.built import Built
from tilestep.passes.loader.model import Model
from tilestep.passes.measure.timing import alternate, timer_of
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError

_TIMED_SECONDS = 0.3


@dataclass(frozen=True)
class CheckedCall:
    function: str
    inputs: dict[str, Array]
    sample: str | None = None  # the name of the user's sample, unless the inputs are random

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.inputs.values()]

    def __str__(self) -> str:
        shapes = ["x".join(map(str, shape)) or "()" for shape in self.shapes]
        return ",".join(shapes[:4]) + ",..." * (len(shapes) > 4) or "no inputs"


@dataclass(frozen=True)
class Case:
    call: CheckedCall
    outputs: list[Array]  # the peer's
    peer: str
    may_be_refused: bool = False  # as its random inputs give shapes that the source rules out

    @property
    def shows_values(self) -> bool:
        return all(not x.size or np.isfinite(x.astype(np.float64)).any() for x in self.outputs)


@dataclass
class Expectations:
    cases: list[Case] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # what could not be run, and why


def outputs_of(model: Model, call: CheckedCall) -> list[Array]:
    """The results, and then the memrefs, which the call may have written."""
    function, inputs = model[call.function], [x.copy() for x in call.inputs.values()]
    model.seed(0)
    results = function(*inputs)
    returned = [] if results is None else list(results) if isinstance(results, tuple) else [results]
    in_place = [x for x, p in zip(inputs, function.inputs, strict=True) if p.kind == "memref"]
    return [np.array(array) for array in returned + in_place]


def make_calls(
    program: Built, calls: Sequence[CheckedCall], timed: Iterable[CheckedCall] = ()
) -> tuple[list[list[Array] | str], float | None]:
    """Each one's outputs or why it was refused, and the time of the first of `timed` that runs."""
    found: list[list[Array] | str] = []
    # A module may keep state, and the peer starts anew for the samples.
    for _, alike in groupby(calls, lambda call: call.sample is None):
        model = program.load()
        for call in alike:
            try:
                found.append(outputs_of(model, call))
            except InputError as refusal:
                found.append(str(refusal))
    for call in timed:
        with suppress(InputError):
            timer = timer_of(partial(model[call.function], *call.inputs.values()))
            return found, alternate([timer], _TIMED_SECONDS, least_rounds=1)[0]
    return found, None
