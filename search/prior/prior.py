"""The prior: regression trees that correct the one-shot model, and a kernel for what they miss."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError
from tilestep.schedules.families import families
from tilestep.schedules.protocols import Candidate, Family
from tilestep.search.formats import decode_stored
from tilestep.search.models.coordinates import coordinate_names, coordinates
from tilestep.search.models.distances import weighted

FORMAT_VERSION = 1
DEPTH = 6
_SPLITS = 2**DEPTH - 1
_Positive = Annotated[float, msgspec.Meta(gt=0)]

# The logarithm of each one's seconds, up to a constant of the task.
Scorer = Callable[[Sequence[Candidate]], Array]


class Tree(msgspec.Struct, frozen=True, array_like=True):
    """Complete and breadth first. A value under its node's threshold goes left."""

    features: Annotated[list[int], msgspec.Meta(min_length=_SPLITS, max_length=_SPLITS)]
    thresholds: Annotated[list[float], msgspec.Meta(min_length=_SPLITS, max_length=_SPLITS)]
    leaves: Annotated[list[float], msgspec.Meta(min_length=_SPLITS + 1, max_length=_SPLITS + 1)]


class Covariance(msgspec.Struct, frozen=True):
    """The trees' errors on two schedules covary by `spread² × exp(-weighted distance)`."""

    spread: _Positive
    noise: _Positive  # of a measurement
    weights: dict[str, Annotated[float, msgspec.Meta(ge=0)]]


class Trained(msgspec.Struct, frozen=True):
    """As JSON, the prior's file."""

    format: int
    cpus: dict[str, int]  # measurements that it has seen of each
    features: list[str]
    kernel: Covariance
    trees: list[Tree]


class Prior:
    def __init__(self, trained: Trained, base: Scorer | None = None) -> None:
        """The trees correct `base`, which is the one-shot model unless given."""
        self.trained, self.kernel, self._base = trained, trained.kernel, base or one_shot_scores
        self._columns: dict[Family, Array] = {}
        self._thresholds = np.array([tree.thresholds for tree in trained.trees], "f").ravel()
        self._leaves = np.array([tree.leaves for tree in trained.trees]).ravel()

    def scores(self, candidates: Sequence[Candidate]) -> Array:
        if unscored := [candidate for candidate in candidates if self not in candidate.notes]:
            scores = self._base(unscored) + self._corrections(unscored)
            for candidate, score in zip(unscored, scores.tolist(), strict=True):
                candidate.notes[self] = score
        return np.array([candidate.notes[self] for candidate in candidates])

    def score(self, candidate: Candidate) -> float:
        return float(candidate.notes.get(self) or self.scores([candidate])[0])

    def correlation(self, rows: Sequence[Candidate], columns: Sequence[Candidate]) -> Array:
        """Of the errors of their scores."""
        return np.asarray(np.exp(-weighted(rows, columns, self.kernel.weights)))

    def distance(self, rows: Sequence[Candidate], columns: Sequence[Candidate]) -> Array:
        """The root of the expected squared difference between the logarithms of their times."""
        known = self.scores(rows)[:, None] - self.scores(columns)
        unknown = 2 * self.kernel.spread**2 * (1 - self.correlation(rows, columns))
        return np.asarray(np.sqrt(known**2 + unknown))

    def without_trees(self, base: Scorer | None = None) -> "Prior":
        """Less is known then, so the kernel spreads wider."""
        kernel = msgspec.structs.replace(self.kernel, spread=2 * self.kernel.spread)
        return Prior(msgspec.structs.replace(self.trained, trees=[], kernel=kernel), base)

    def suited_to(self, family: Family) -> "Prior":
        """For a family with other features, one that knows only the one-shot model."""
        if {*self.trained.features, *self.kernel.weights} <= {*coordinate_names(family)}:
            return self
        kernel = Covariance(0.1, self.kernel.noise, dict.fromkeys(family.features.decided, 0.5))
        return Prior(Trained(FORMAT_VERSION, {}, [], kernel, []))

    def _columns_of(self, family: Family) -> Array:
        """The coordinate that each node of each tree reads."""
        if family not in self._columns:
            names, trees = coordinate_names(family), self.trained.trees
            columns = np.array([names.index(name) for name in self.trained.features], int)
            self._columns[family] = columns[np.array([t.features for t in trees], int)].ravel()
        return self._columns[family]

    def _corrections(self, candidates: Sequence[Candidate]) -> Array:
        rows, columns = coordinates(candidates), self._columns_of(candidates[0].family)
        trees = np.arange(len(self.trained.trees))
        starts = np.arange(len(rows))[:, None] * rows.shape[1]
        nodes = np.zeros((len(rows), len(trees)), int)
        for _ in range(DEPTH):
            at = nodes + trees * _SPLITS
            goes_right = rows.take(starts + columns.take(at)) >= self._thresholds.take(at)
            nodes = 2 * nodes + 1 + goes_right
        return np.asarray(self._leaves.take(nodes - _SPLITS + trees * (_SPLITS + 1)).sum(1))


def one_shot_scores(candidates: Sequence[Candidate]) -> Array:
    return np.log([candidate.estimate for candidate in candidates])


@cache
def shipped_prior() -> Prior:
    return decode((files(__package__) / "shipped.json").read_bytes(), "the shipped prior")


def read_prior(path: Path) -> Prior:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"{path}: {(error.strerror or 'cannot be read').lower()}") from None


def decode(data: bytes, name: str) -> Prior:
    try:
        trained = decode_stored(data, Trained, FORMAT_VERSION, f"{name}: the prior")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name}: this is no prior, or a damaged one ({error})") from None
    known = {name for family in families().values() for name in coordinate_names(family)}
    if unknown := {*trained.features, *trained.kernel.weights} - known:
        raise InputError(f"{name}: the prior reads {min(unknown)!r}, and needs a newer tilestep")
    if any(not 0 <= i < len(trained.features) for tree in trained.trees for i in tree.features):
        raise InputError(f"{name}: the prior is damaged: a tree reads a feature that it lacks")
    return Prior(trained)
