"""A steered kernel takes its loops as data: for each worker, a list of boxes of register tiles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Concatenate, NamedTuple, ParamSpec

import numpy as np

from tilestep.passes.mlir.kernels.builder import Index, Ix, loop, op, type_of
from tilestep.passes.mlir.kernels.routine import in_parallel
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.elements import Array

_P = ParamSpec("_P")
ELEMENT = "i64"


class Side(NamedTuple):
    start: int
    stop: int
    origin: int = 0  # what the kernel counts from


Box = dict[str, Side]
# For each worker. All workers finish one phase before any begins the next.
Phase = list[list[Box]]


def table_of(phases: Sequence[Phase], axes: str) -> Array:
    """The count of phases, where each worker's boxes begin in each, and then the boxes."""
    lists = [boxes for phase in phases for boxes in phase]
    starts = 2 + len(lists) + 3 * len(axes) * np.cumsum([0, *map(len, lists)])
    sides = (n for boxes in lists for box in boxes for axis in axes for n in box[axis])
    return np.array([len(phases), *starts, *sides], np.int64)


def in_phases(
    workers: int,
    table: View,
    body: Callable[Concatenate[Ix, Ix, View, _P], None],
    *arguments: _P.args,
    **_: _P.kwargs,
) -> None:
    """Run `body(worker, first_list, table, *arguments)` for each worker in each phase."""
    for phase in loop(0, _number(table)):
        in_parallel(workers, body, phase * workers, table, *arguments, **_)


def boxes_in(table: View, number: Ix, axes: str) -> Iterator[Mapping[str, tuple[Ix, Ix, Ix]]]:
    """A loop over the boxes of one list."""
    for row in loop(_number(table + (number + 1)), _number(table + (number + 2)), 3 * len(axes)):
        numbers = (_number(table + (row + column)) for column in range(3 * len(axes)))
        yield dict(zip(axes, zip(numbers, numbers, numbers, strict=True), strict=True))


def _number(place: View) -> Index:
    return Index(op("arith.index_cast", type_of("index"), place.scalar()))
