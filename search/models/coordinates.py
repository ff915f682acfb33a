"""Candidates as rows of numbers: their family's features, then each stage's option."""

from collections.abc import Sequence
from functools import cache
from zlib import crc32

import numpy as np

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate, Family


def option_names(family: Family) -> tuple[str, ...]:
    """An option's number means nothing but equal or not."""
    return tuple(f"{stage.name}_option" for stage in family.stages)


@cache
def coordinate_names(family: Family) -> tuple[str, ...]:
    return (*family.features.names, *option_names(family))


def coordinates(candidates: Sequence[Candidate]) -> Array:
    for candidate in candidates:
        if "coordinates" not in candidate.notes:
            options = (crc32(repr(part).encode()) & 0xFFFFFF for part in candidate.parts)
            row = [*candidate.family.features.of(candidate), *options]
            candidate.notes["coordinates"] = np.array(row, np.float32)
    return np.array([candidate.notes["coordinates"] for candidate in candidates])


def features(candidates: Sequence[Candidate]) -> Array:
    count = len(candidates[0].family.features.names)
    return np.ascontiguousarray(coordinates(candidates)[:, :count])
