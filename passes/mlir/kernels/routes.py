"""The boxes that make a steered kernel run as a plan's own loops would, whole or for a band."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from math import prod

from tilestep.passes.mlir.kernels.boxes import Box, Phase, Side
from tilestep.schedules.conv.plan import Plan


class Route(ABC):
    """Each worker's work is a list of legs, which are the trips of its outermost loops."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @property
    @abstractmethod
    def axes(self) -> str:
        """The sides of a box that the kernel reads."""

    @abstractmethod
    def legs(self, shares: list[Box], least: int) -> list[Box]:
        """At least two if it can, and `least` if that would still show how the whole runs."""

    @abstractmethod
    def phases(self, legs: Sequence[Sequence[Box]], *, resumes: bool) -> list[Phase]:
        """For some legs of each worker. They `resume` if the legs before them have just run."""

    def work(self, leg: Box) -> float:
        return prod(self._length(axis, leg[axis]) for axis in self.plan.covers)

    @cached_property
    def shares(self) -> list[list[Box]]:
        """Of each worker. They are dealt in turn."""
        plan = self.plan
        counts = {axis: cover.count for axis, cover in plan.covers.items()}
        whole = {axis: Side(0, n) for axis, n in (counts | {"c": plan.channel_blocks}).items()}
        cuts = [
            [(axis, _share(counts[axis], part, parts)) for part in range(parts)]
            for axis, parts in reversed(plan.shares.items())
        ]
        shares = [whole | dict(sides) for sides in product(*cuts)]
        idle: list[list[Box]] = [[]] * (plan.nest.task.threads - plan.workers)
        dealt = (shares[worker :: plan.workers] for worker in range(plan.workers))
        return [[share for share in own if self.work(share)] for own in dealt] + idle

    def _length(self, axis: str, side: Side) -> float:
        cover = self.plan.covers[axis]
        return cover.start(side.stop) - cover.start(side.start)


def trips(box: Box, axis: str, step: int, *, moves_origin: bool) -> Iterator[Box]:
    start, stop, origin = box[axis]
    for first in range(start, stop, step):
        yield box | {axis: Side(first, min(first + step, stop), first if moves_origin else origin)}


def _share(count: int, part: int, parts: int) -> Side:
    return Side(part * count // parts, (part + 1) * count // parts, part * count // parts)
