"""The IR of a convolution that is lowered only part of the way.

Until a register tile is decided the arithmetic stays a linalg op, inside loops that upstream's
tiling makes. The decisions so far stand on it as the attribute `tilestep.schedule`,
and each of those loops has the attribute `tilestep.loop`.
"""

from mlir import ir
from mlir.dialects import builtin, transform
from mlir.dialects.transform import structured

from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.mlir.objects import run_passes
from tilestep.passes.mlir.reader.access import operations_in
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.schedule import Schedule

ATTRIBUTE = "tilestep.schedule"
LOOP = "tilestep.loop"
OPERANDS = "tilestep.operands"  # on each loop: the types that the op had before it was tiled
_TARGET = "tilestep.target"


def needs_kernel(schedule: Schedule) -> bool:
    return schedule.first(d.RegisterTile) is not None


def decided(op: ir.Operation) -> Schedule:
    """What an earlier partial lowering left on the op."""
    return Schedule.parse(op.attributes[ATTRIBUTE].value if ATTRIBUTE in op.attributes else "")


def note(op: ir.Operation, schedule: Schedule) -> None:
    op.attributes[ATTRIBUTE] = ir.StringAttr.get(str(schedule), op.context)


def tile_in_place(
    module: ir.Operation, op: ir.Operation, node: Convolution, schedule: Schedule
) -> None:
    ranks = 1 + max(node.loops.values())
    op.attributes[_TARGET] = ir.UnitAttr.get()
    # Other algorithms number their pixels in ways that the source op has no loop for.
    shared = node.loops if not schedule.algorithm or schedule.algorithm.keeps_axes else "gkc"
    loops = {axis: loop for axis, loop in node.loops.items() if axis in shared}

    def sizes(**along: int) -> list[int]:
        by_loop = {loops[axis]: size for axis, size in along.items() if axis in loops}
        return [by_loop.get(loop, 0) for loop in range(ranks)]

    # The interpreter's Python entry empties a module that has no parent, so its pass is used.
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        script, handle_type = builtin.ModuleOp(), transform.AnyOpType.get()
    script.operation.attributes["transform.with_named_sequence"] = ir.UnitAttr.get()
    with ir.InsertionPoint(script.body):
        sequence = transform.NamedSequenceOp(
            "__transform_main",
            [handle_type],
            [],
            arg_attrs=[{"transform.readonly": ir.UnitAttr.get()}],
        )
    with ir.InsertionPoint(sequence.body):
        marked = ir.DictAttr.get({_TARGET: ir.UnitAttr.get()})
        handle = structured.MatchOp(handle_type, sequence.bodyTarget, op_attrs=marked).result
        for parallel in schedule.all(d.Parallel):
            shares = sizes(
                **{a: ceil_div(node.typical_extents.get(a, 1), n) for a, n in parallel.sizes}
            )
            if any(shares):
                division = structured.TileUsingForallOp(handle, tile_sizes=shares)
                transform.AnnotateOp(division.forall_op, LOOP)
                handle = division.tiled_op
        for tile in schedule.all(d.Tile):
            if tile.axis in loops:
                tiling = structured.TileUsingForOp(handle, sizes=sizes(**{tile.axis: tile.size}))
                transform.AnnotateOp(tiling.loops[0], LOOP)
                handle = tiling.tiled_linalg_op
        transform.YieldOp()
    whole = ir.ArrayAttr.get([ir.TypeAttr.get(operand.type) for operand in op.operands])
    run_passes(module, "transform-interpreter")
    script.erase()
    for inner in operations_in(module):
        if _TARGET in inner.attributes:
            del inner.attributes[_TARGET]
        elif LOOP in inner.attributes and _holds_target(inner):
            inner.attributes[OPERANDS] = whole


def _holds_target(loop: ir.Operation) -> bool:
    return any(_TARGET in op.attributes for op in operations_in(loop))
