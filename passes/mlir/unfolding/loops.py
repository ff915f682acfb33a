"""The loops of a schedule, as upstream's tiling makes them."""

from collections.abc import Mapping
from typing import NamedTuple

from mlir import ir
from mlir.dialects import transform
from mlir.dialects.transform import loop as loop_transforms
from mlir.dialects.transform import structured

from tilestep.passes.mlir import partial
from tilestep.passes.mlir.interpreter import transforming
from tilestep.passes.mlir.reader.access import operations_in
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.passes.mlir.unfolding.nest import LabelledOp
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.protocols import FamilyPlan
from tilestep.schedules.schedule import Schedule

_TARGET = "tilestep.target"


class Loop(NamedTuple):
    decision: d.Decision
    steps: Mapping[str, int]


def loops_of(schedule: Schedule, plan: FamilyPlan, extents: Mapping[str, int]) -> list[Loop]:
    """Outermost first."""
    loops = [
        Loop(x, {axis: ceil_div(extents.get(axis, 1), n) for axis, n in x.sizes})
        for x in schedule.all(d.Parallel)
    ]
    loops += [Loop(x, {x.axis: x.size}) for x in schedule.all(d.Tile)]
    if isinstance(plan, Plan):
        vector, order = schedule.first(d.Vectorize), schedule.first(d.Reorder)
        lanes = {plan.vector: plan.lanes} if vector else {}
        if order:
            axes = (axis for axis in plan.order if axis in order.axes or extents.get(axis, 1) > 1)
            loops += [Loop(order, {axis: lanes.get(axis, 1)}) for axis in axes]
        elif vector:
            loops.append(Loop(vector, lanes))
    unrolled = sorted(schedule.all(d.Unroll), key=lambda x: "qrsc".find(x.axis))
    return loops + [Loop(x, {x.axis: 1}) for x in unrolled]


def tile(module: ir.Operation, nest: LabelledOp, loops: list[Loop]) -> None:
    op, source = nest.op, Structured(nest.op)
    # Upstream would add an index's constant twice, to the slice and inside it.
    shifted = {axis for dims in source.maps for dim in dims if dim.offset for axis in dim.terms}
    axes = {str(loop): axis for axis, loop in nest.loops.items() if str(loop) not in shifted}
    whole = ir.ArrayAttr.get([ir.TypeAttr.get(operand.type) for operand in op.operands])
    op.attributes[_TARGET] = ir.UnitAttr.get()
    with transforming(module) as root:
        marked = ir.DictAttr.get({_TARGET: ir.UnitAttr.get()})
        handle, unrolled = structured.MatchOp(root.type, root, op_attrs=marked).result, []
        for decision, steps in loops:
            sizes = [steps.get(axes.get(loop, ""), 0) for loop in source.axes]
            if not any(sizes):
                continue
            if isinstance(decision, d.Parallel):
                division = structured.TileUsingForallOp(handle, tile_sizes=sizes)
                handle, made = division.tiled_op, division.forall_op
            else:
                tiling = structured.TileUsingForOp(handle, sizes=sizes)
                handle, made = tiling.tiled_linalg_op, tiling.loops[0]
            _annotate(made, partial.LOOP, ir.StringAttr.get(str(decision)))
            _annotate(made, partial.OPERANDS, whole)
            if isinstance(decision, d.Unroll):
                unrolled.append((made, decision.factor))
        for made, factor in reversed(unrolled):
            loop_transforms.LoopUnrollOp(made, factor=factor)
    for inner in operations_in(module):
        if _TARGET in inner.attributes:
            del inner.attributes[_TARGET]


def _annotate(handle: ir.Value, name: str, value: ir.Attribute) -> None:
    constant = transform.ParamConstantOp(transform.AnyParamType.get(), value)
    transform.AnnotateOp(handle, name, param=constant.result)
