"""One model that holds several kernels for a layer, and that a table switches between them.

Trying other precisions on real data then costs a run, and no build.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilestep.passes.launch.plan import Launch, LaunchPlan
from tilestep.passes.loader.model import Model
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.kernels.builder import Index, is_equal, op, type_of, when
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.passes.mlir.reader.rewrite import Rewriter
from tilestep.schedules.elements import Array

SWITCH = "switch "  # a profile names a layer so, with its entry in the table
_UNSET = -0x5717C4ED  # which tells the table from every other constant


@dataclass(frozen=True)
class _Branch(Launch):
    """It runs if this entry of the table holds this number."""

    entry: int
    number: int


@dataclass(frozen=True)
class Switched:
    program: Program

    def load(self) -> tuple[Model, Array]:
        """With its table, which must be filled before a call."""
        tables = (x for x in self.program.data.values() if x.dtype == "i4" and x[-1] == _UNSET)
        return self.program.load(), next(tables)[:-1]


def build_switched(
    device: CpuDevice, reading: Reading, plans: Sequence[LaunchPlan], entries: Mapping[int, int]
) -> Switched:
    """The plans differ only in the kernels of the nodes that have `entries` in the table."""
    table = np.full(max(entries.values()) + 2, _UNSET, np.int32)

    class Branching(Rewriter):
        def _launch(self, launch: Launch) -> None:
            if not isinstance(launch, _Branch):
                return super()._launch(launch)
            entry = (self._constant(table.copy, "i32", table.size) + launch.entry).scalar()
            for _ in when(
                is_equal(Index(op("arith.index_cast", type_of("index"), entry)), launch.number)
            ):
                super()._launch(launch)

    groups = list(plans[0].groups)
    for at, group in enumerate(groups):
        if group.node is not None and group.node in entries:
            own = [plan.groups[at].launches[-1] for plan in plans]
            is_shared = [*entries.values()].count(entries[group.node]) > 1  # so any number may come
            branches = [
                _Branch(each.kernel, each.arguments, entries[group.node], number)
                for number, each in enumerate(own)
                if not number or is_shared or each.kernel != own[0].kernel
            ]
            groups[at] = replace(
                group,
                launches=tuple(branches),
                op=replace(group.op, name=f"{SWITCH}{entries[group.node]}"),
            )
    plan = replace(plans[0], groups=tuple(groups))
    return Switched(replace(device, rewriter=Branching).build(plan, reading, None))
