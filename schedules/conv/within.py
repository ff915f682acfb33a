"""A smaller tile of Winograd's, on the weights that were transformed for a larger one.

Those are the filter's values at the larger tile's points. The smaller tile takes the first few
points and infinity, and leaves the other weights unread.
"""

from dataclasses import dataclass
from functools import cached_property

from tilestep.schedules.conv.decisions import Prefetch, RegisterTile, Vectorize
from tilestep.schedules.conv.defaults import fill_in
from tilestep.schedules.conv.plan import Plan, registers_needed
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.conv.winograd import Filtering, PartFiltering, Winograd, WinogradNest
from tilestep.schedules.schedule import Schedule


@dataclass(frozen=True)
class WinogradWithin(Winograd):
    whole: Winograd


class WithinNest(WinogradNest):
    @cached_property
    def whole(self) -> WinogradNest:
        assert isinstance(self.algorithm, WinogradWithin)
        return WinogradNest(self.task, self.algorithm.whole)

    @cached_property
    def filterings(self) -> tuple[Filtering, Filtering]:
        pairs = zip(super().filterings, self.whole.filterings, strict=True)
        rows, columns = (PartFiltering(own.window, own.outputs, x) for own, x in pairs)
        return rows, columns

    @property
    def packed_products(self) -> int:
        return self.whole.products

    @property
    def unread(self) -> tuple[int, int, int]:
        whole = self.whole
        down, across = whole.points[0] - self.points[0], whole.points[1] - self.points[1]
        row = sum(whole.phases(0, at) for at in range(whole.points[1])) * self.channels
        return across, across * whole.phases(0, 0) * self.channels, down * row


def halved(plan: Plan, task: Task) -> Plan:
    """Tiles with half the sides of the plan's, on its packing."""
    whole, width = plan.nest.algorithm, plan.covers["k"].size
    assert isinstance(whole, Winograd)
    sides = (min(side, max(2, side // 2)) for side in (whole.height, whole.width))
    nest = WithinNest(task, WinogradWithin(next(sides), next(sides), whole))
    rows = min(nest.extents["t"], nest.most_rows)
    while registers_needed({"k": width, "t": rows}, "k", plan.lanes) > task.target.isa.registers:
        rows -= 1
    tile = RegisterTile(k=width, t=rows)
    return fill_in(nest, Schedule().then(Vectorize("k", plan.lanes), tile, Prefetch()))
