"""Winograd's minimal filtering, with paired products at each point."""

from dataclasses import dataclass

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.family import ConvFamily
from tilestep.schedules.conv.paired import PairedNest
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.conv.winograd import Winograd, WinogradNest, undominated, usable_nests
from tilestep.schedules.schedule import Syntax

_MOST_VARIANTS = 4


@dataclass(frozen=True)
class PairedWinograd(Winograd):
    """As `Winograd`, and three channels are summed in two multiplications."""

    family = "paired_winograd"

    def __str__(self) -> str:
        return f"paired_winograd({self.height},{self.width})"


class PairedWinogradNest(WinogradNest, PairedNest):
    def objection(self) -> str | None:
        return WinogradNest.objection(self) or PairedNest.objection(self)


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    nests = [nest for nest in usable_nests(task, PairedWinograd) if isinstance(nest, PairedNest)]
    paying = [nest for nest in nests if nest.may_pay]
    chosen = undominated(paying, _MOST_VARIANTS) or nests[:is_forced]
    return [nest.algorithm for nest in chosen]


_SYNTAX = Syntax(PairedWinograd, "[0-9]{1,9},[0-9]{1,9}", "paired_winograd(4,4)")
_WORDS = {"paired_winograd": _SYNTAX}
# Winograd's own rounding leaves too little of the bound for uneven channels: so no default.
FAMILY = ConvFamily("paired_winograd", PairedWinogradNest, _WORDS, _variants, is_default=False)
