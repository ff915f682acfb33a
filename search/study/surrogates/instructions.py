"""Cost models of a kernel's machine code, with and without its cache misses."""

import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from math import log

import numpy as np
from scipy.optimize import nnls

from tilestep.schedules.backend import InnerLoop
from tilestep.schedules.elements import Array
from tilestep.schedules.measurement import Misses
from tilestep.schedules.protocols import Candidate
from tilestep.search.models.base import Surrogate

# The first pattern that an instruction matches gives its kind.
_KINDS = {
    "prefetch": r"prefetch|prfm",
    "spill": r"\(%rsp\)|\(%rbp\)|\[sp",
    "arithmetic from memory": r"^v?(fn?m|add|mul|max|min)\w*p[sd] .*\(",
    "arithmetic": r"^v?(fn?m|add|mul|max|min)\w*p[sd] |^f(mla|add|mul|max)",
    "broadcast": r"broadcast|^dup|^ld1r",
    "vector move": r"%[xyz]mm|\b[qv]\d+",
    "scalar": "",
}


@dataclass(frozen=True)
class Evidence:
    loop: InnerLoop
    misses: Misses
    peak: float  # operations a second of one core


def kind_of(instruction: str) -> int:
    return next(i for i, pattern in enumerate(_KINDS.values()) if re.search(pattern, instruction))


class CodeModel(Surrogate):
    """Learns across layers and machines: its unit is the time of the arithmetic at the peak."""

    def __init__(self, evidence: Callable[[Candidate], Evidence], *, sees_misses: bool) -> None:
        self._evidence, self._sees_misses = evidence, sees_misses
        self._samples: list[tuple[Candidate, float]] = []
        self._fitted_on = 0
        self._deviation = 1.0

    @abstractmethod
    def _fit(self, loops: list[InnerLoop], sides: Array, slowdowns: Array, fresh: int) -> None:
        """The last `fresh` samples have come since the last fit."""

    @abstractmethod
    def _slowdowns(self, loops: list[InnerLoop], sides: Array) -> Array: ...

    def learn(self, candidate: Candidate, seconds: float) -> None:
        self._samples.append((candidate, log(seconds / self._at_peak(candidate))))

    def predict(
        self, candidates: Sequence[Candidate], pending: Collection[Candidate] = ()
    ) -> tuple[Array, Array]:
        if fresh := len(self._samples) - self._fitted_on:
            inputs = self._inputs([candidate for candidate, _ in self._samples])
            slowdowns = np.array([slowdown for _, slowdown in self._samples])
            self._fit(*inputs, slowdowns, fresh)
            self._deviation = float(np.std(self._slowdowns(*inputs) - slowdowns))
            self._fitted_on = len(self._samples)
        mean = np.log(list(map(self._at_peak, candidates)))
        if self._samples:
            mean += self._slowdowns(*self._inputs(candidates))
        return mean, np.full(len(mean), self._deviation)

    def _at_peak(self, candidate: Candidate) -> float:
        return 2 * self._lanes(candidate) * _vectors(candidate) / self._evidence(candidate).peak

    def _lanes(self, candidate: Candidate) -> int:
        return int(candidate.plan.nest.task.target.lanes(candidate.plan.problem.compute))

    def _inputs(self, candidates: Sequence[Candidate]) -> tuple[list[InnerLoop], Array]:
        """The loops, and the work outside them for each vector operation."""
        sides = []
        for candidate in candidates:
            misses, nest = self._evidence(candidate).misses, candidate.plan.nest
            outside = [
                candidate.cost.transforms / self._at_peak(candidate),
                np.prod(nest.points) / nest.depth,
            ]
            missed = [count / _vectors(candidate) for count in (misses.l1, misses.l2)]
            sides.append(outside + missed * self._sees_misses)
        return [self._evidence(candidate).loop for candidate in candidates], np.array(sides)


class InstructionCounts(CodeModel):
    """A cost for each kind of instruction, and for each miss if it sees them."""

    def _fit(self, loops: list[InnerLoop], sides: Array, slowdowns: Array, fresh: int) -> None:
        # Divided by the times, so that least squares weighs relative errors.
        relative = _counts(loops, sides) / np.exp(slowdowns)[:, None]
        self._costs, _ = nnls(relative, np.ones(len(loops)))

    def _slowdowns(self, loops: list[InnerLoop], sides: Array) -> Array:
        return np.asarray(np.log((_counts(loops, sides) @ self._costs).clip(0.1)))


def _counts(loops: list[InnerLoop], sides: Array) -> Array:
    by_loop = {
        loop: np.bincount([*map(kind_of, loop.instructions)], minlength=len(_KINDS))
        / loop.operations
        for loop in set(loops)
    }
    return np.hstack([[by_loop[loop] for loop in loops], sides])


def _vectors(candidate: Candidate) -> float:
    """Vector multiplications on one thread."""
    plan = candidate.plan
    return float(plan.issued_flops / 2 / plan.lanes / plan.workers)
