"""A staged kernel's blocks of tiles and of filters, as boxes."""

from collections.abc import Callable, Sequence
from functools import cached_property

from tilestep.passes.mlir.kernels.boxes import Box, Phase, Side
from tilestep.passes.mlir.kernels.builder import Ix
from tilestep.passes.mlir.kernels.routes import Route, trips
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.transformed import shares_inputs

_NONE = Side(0, 0)


class StagedRoute(Route):
    """A box first prepares its units `u`. The origin of its `t` is 0 if the inputs are shared."""

    axes = "tku"

    def __init__(self, plan: Plan, units: Callable[[tuple[Ix, Ix]], tuple[Ix, Ix]]) -> None:
        super().__init__(plan)
        self._units_of = units
        self._is_shared = shares_inputs(plan) and plan.shares.get("t", 1) == 1

    def legs(self, shares: list[Box], least: int) -> list[Box]:
        blocks = [block for share in shares for block in self._trips(share, "t")]
        return self._trips(blocks[0], "k") if len(blocks) == 1 else blocks

    def phases(self, legs: Sequence[Sequence[Box]], *, resumes: bool) -> list[Phase]:
        main = [self._boxes(own, resumes) for own in legs]
        if resumes or not self._is_shared:
            return [main]
        count, workers = self._units(Side(0, self.plan.covers["t"].count)).stop, len(legs)
        cuts = (Side(i * count // workers, (i + 1) * count // workers) for i in range(workers))
        return [[[{"t": _NONE, "k": _NONE, "u": units}] for units in cuts], main]

    @cached_property
    def _steps(self) -> dict[str, int]:
        return {"k": 1} | {tile.axis: self.plan.tile_step(tile) for tile in self.plan.tiles}

    def _trips(self, box: Box, axis: str) -> list[Box]:
        return list(trips(box, axis, self._steps[axis], moves_origin=False))

    def _boxes(self, legs: Sequence[Box], resumes: bool) -> list[Box]:
        boxes: list[Box] = []
        for box in (box for leg in legs for box in self._trips(leg, "k")):
            is_new = box["k"].start == box["k"].origin or not (boxes or resumes)
            units = self._units(box["t"]) if is_new and not self._is_shared else _NONE
            tiles = box["t"]._replace(origin=int(not self._is_shared))
            boxes.append({"t": tiles, "k": box["k"], "u": units})
        return boxes

    def _units(self, tiles: Side) -> Side:
        first, stop = self._units_of(tiles[:2])
        assert isinstance(first, int) and isinstance(stop, int)
        return Side(first, stop, first)
