"""The attributes by which the IR says what a schedule has decided.

Until a register tile is decided the arithmetic stays in linalg ops: `unfolding/` writes those, and
`untile.py` takes them back.
"""

from mlir import ir

from tilestep.passes.launch.plan import Launch, LayerKernel
from tilestep.passes.mlir.generics import last_emitted
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.schedule import Schedule

ATTRIBUTE = "tilestep.schedule"
LEDGER = "tilestep.decided"  # on the module. The plugin for mlir-opt copies it by this name
COPY = "tilestep.copy"  # on a copy that becomes a kernel even where only layers do
LOOP = "tilestep.loop"  # the decision that made a loop
OPERANDS = "tilestep.operands"  # on each loop: the types that the op had before it was tiled
SOURCE = "tilestep.source"  # on a function: the one that holds the op as it was written


def needs_kernel(schedule: Schedule) -> bool:
    return schedule.first(d.RegisterTile) is not None


def decided(op: ir.Operation) -> Schedule:
    """What an earlier partial lowering left on the op."""
    return Schedule.parse(op.attributes[ATTRIBUTE].value if ATTRIBUTE in op.attributes else "")


def note(op: ir.Operation, schedule: Schedule) -> None:
    op.attributes[ATTRIBUTE] = ir.StringAttr.get(str(schedule), op.context)


def name_schedule(launch: Launch) -> None:
    """On the call that was just emitted for it, with nothing left to a default rule."""
    if isinstance(launch.kernel, LayerKernel):
        plan = launch.kernel.plan
        note(last_emitted(), plan.family.spell_out(plan))
