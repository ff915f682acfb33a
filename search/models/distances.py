"""How far apart two schedules of one task are. Each function gives a matrix, rows by columns."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate
from tilestep.search.models.coordinates import coordinate_names, coordinates, option_names


def gaps(rows: Sequence[Candidate], columns: Sequence[Candidate], names: Sequence[str]) -> Array:
    """The absolute difference in each named coordinate, on the last axis."""
    family = rows[0].family
    chosen = np.array([coordinate_names(family).index(name) for name in names], int)
    apart = np.abs(coordinates(rows)[:, None, chosen] - coordinates(columns)[None, :, chosen])
    limits = np.where(chosen < len(family.features.names), np.inf, 1).astype(np.float32)
    return np.asarray(np.minimum(apart, limits, out=apart))


def hamming(rows: Sequence[Candidate], columns: Sequence[Candidate]) -> Array:
    """The number of stages that they decide differently."""
    return np.asarray(gaps(rows, columns, option_names(rows[0].family)).sum(-1))


def euclidean(rows: Sequence[Candidate], columns: Sequence[Candidate]) -> Array:
    """Between the decisions' own numbers, each scaled by how much it varies here."""
    squares = gaps(rows, columns, rows[0].family.features.decided) ** 2
    return np.asarray(np.sqrt((squares / (squares.mean((0, 1)) + 1e-9)).sum(-1)))


def weighted(
    rows: Sequence[Candidate], columns: Sequence[Candidate], weights: Mapping[str, float]
) -> Array:
    """The weighted sum of the differences in what they do to the core and the caches."""
    return np.asarray(
        gaps(rows, columns, list(weights)) @ np.array([*weights.values()], "f"), float
    )
