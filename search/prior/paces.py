"""What the pieces that were timed on a CPU say about any schedule that is made of them.

A pace is the logarithm of a piece's time against the one-shot model's.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import copysign, exp, log
from statistics import median

import numpy as np

from tilestep.schedules.conv.decisions import Vectorize
from tilestep.schedules.conv.pieces import modelled_seconds, pieces_of
from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate, Piece
from tilestep.search.prior.prior import Prior

# A gap counts only beyond what noise explains: of all pieces from the model, of a kind of piece
# from all, and of one piece from its kind. Smaller gaps were measured to rank schedules worse.
_OF_CPU, _OF_KIND, _OF_PIECE = 0.2, 0.06, 0.06


class Paces:
    def __init__(self, seconds: Mapping[Piece, float]) -> None:
        self.seconds: dict[Piece, float] = {}
        self._own: dict[Piece, float] = {}
        self._believed: dict[object, float] = {}  # of pieces, of kinds, and under None of all
        self.add(seconds)

    def add(self, seconds: Mapping[Piece, float]) -> None:
        self.seconds |= seconds
        self._own |= {piece: log(own / modelled_seconds(piece)) for piece, own in seconds.items()}
        kinds: defaultdict[object, dict[Piece, float]] = defaultdict(dict)
        for piece, pace in self._own.items():
            kinds[_kind(piece)][piece] = pace
        usual = median([pace for x, pace in self._own.items() if x.term == "products"] or [0])
        believed: dict[object, float] = {None: _beyond(usual, _OF_CPU)}
        for kind, paces in kinds.items():
            middle = median(paces.values())
            believed[kind] = of_kind = believed[None] + _beyond(middle - usual, _OF_KIND)
            believed |= {x: of_kind + _beyond(own - middle, _OF_PIECE) for x, own in paces.items()}
        self._believed = believed

    def correction(self, candidate: Candidate) -> float:
        """The logarithm of its time as the sum of measured parts, against the one-shot model's."""
        count, found = candidate.notes.get(self, (0, 0.0))
        if count != len(self.seconds):
            cost = candidate.cost
            paces = {piece.term: self._pace(piece) for piece in pieces_in(candidate)}
            of_cpu = self._believed[None] * bool(paces)
            products = cost.products * exp(paces.get("products", of_cpu))
            transforms = cost.transforms * exp(paces.get("transforms", of_cpu))
            found = log(replace(cost, products=products, transforms=transforms).seconds)
            found -= log(candidate.estimate)
            candidate.notes[self] = len(self.seconds), found
        return float(found)

    def _pace(self, piece: Piece) -> float:
        """One that was never timed goes as its kind does."""
        if (own := self._believed.get(piece)) is not None:
            return own
        return self._believed.get(_kind(piece), self._believed[None])


class PacedPrior(Prior):
    """Its scores follow the paces, also those that are added later."""

    def __init__(self, prior: Prior, paces: Paces) -> None:
        vars(self).update(vars(prior))
        self._prior, self._paces = prior, paces

    def scores(self, candidates: Sequence[Candidate]) -> Array:
        corrections = [self._paces.correction(candidate) for candidate in candidates]
        return np.asarray(self._prior.scores(candidates) + corrections)

    def score(self, candidate: Candidate) -> float:
        return self._prior.score(candidate) + self._paces.correction(candidate)


def pieces_in(candidate: Candidate) -> tuple[Piece, ...]:
    if "pieces" not in candidate.notes:
        candidate.notes["pieces"] = pieces_of(candidate.plan)
    pieces: tuple[Piece, ...] = candidate.notes["pieces"]
    return pieces


def _kind(piece: Piece) -> object:
    problem, schedule = piece.task.problem, piece.schedule
    windows = tuple((window.kernel, window.stride) for window in problem.windows)
    return schedule.family, schedule.first(Vectorize), problem.compute, problem.combine, windows


def _beyond(gap: float, noise: float) -> float:
    return copysign(max(0, abs(gap) - noise), gap)
