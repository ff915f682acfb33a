"""How far apart two schedules of one task are. Each function gives a matrix, rows by columns."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilestep.schedules.cpu.features import COORDINATES, FEATURES, OPTIONS, coordinates
from tilestep.schedules.elements import Array
from tilestep.schedules.space import Candidate

_DECIDED = ["rows", "columns", "vector_axis", "lanes", "vectors", "row", "height", "unroll_c"]
_DECIDED += ["unroll_taps", "packs_image", "packs_weights", "channel_shares", "channel_loop"]
_DECIDED += ["outer_pixels", "outer_filters", "channel_blocks"]
_DECIDED += ["fetches_weights", "fetches_image", "fetches_output"]


def gaps(rows: Sequence[Candidate], columns: Sequence[Candidate], names: Sequence[str]) -> Array:
    """The absolute difference in each named coordinate, on the last axis."""
    chosen = np.array([COORDINATES.index(name) for name in names], int)
    apart = np.abs(coordinates(rows)[:, None, chosen] - coordinates(columns)[None, :, chosen])
    limits = np.where(chosen < len(FEATURES), np.inf, 1).astype(np.float32)
    return np.asarray(np.minimum(apart, limits, out=apart))


def hamming(rows: Sequence[Candidate], columns: Sequence[Candidate]) -> Array:
    """The number of stages that they decide differently."""
    return np.asarray(gaps(rows, columns, OPTIONS).sum(-1))


def euclidean(rows: Sequence[Candidate], columns: Sequence[Candidate]) -> Array:
    """Between the decisions' own numbers, each scaled by how much it varies here."""
    squares = gaps(rows, columns, _DECIDED) ** 2
    return np.asarray(np.sqrt((squares / (squares.mean((0, 1)) + 1e-9)).sum(-1)))


def weighted(
    rows: Sequence[Candidate], columns: Sequence[Candidate], weights: Mapping[str, float]
) -> Array:
    """The weighted sum of the differences in what they do to the core and the caches."""
    return np.asarray(
        gaps(rows, columns, list(weights)) @ np.array([*weights.values()], "f"), float
    )
