"""Shows the decisions for one layer.

Cache tiles and threads are loops around the op, where it stands. Any other decision changes the op
beyond recognition. The layer then becomes a call, and a second function keeps the op as it was
written. Upstream's passes treat both alike, so `untile.py` can put the second in the call's place.
"""

from math import prod

from mlir import ir
from mlir.dialects import func

from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.mlir import generics, partial
from tilestep.passes.mlir.kernels.builder import Frame, emitting
from tilestep.passes.mlir.kernels.pipelines import UPSTREAM
from tilestep.passes.mlir.kernels.routine import keep_out_of_line
from tilestep.passes.mlir.reader.access import operations_in
from tilestep.passes.mlir.reader.constants import enclosing_module
from tilestep.passes.mlir.reader.outline import outlined
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.passes.mlir.unfolding import winograd
from tilestep.passes.mlir.unfolding.loops import loops_of, tile
from tilestep.passes.mlir.unfolding.nest import LabelledOp
from tilestep.passes.mlir.unfolding.operands import flattened, packed
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import is_open


def unfold(op: ir.Operation, node: Convolution, task: Task, schedule: Schedule) -> None:
    """The op may be erased."""
    plan, filterings = resolve(task, schedule), winograd.filterings_of(schedule, node.problem)
    nest = plan.nest if isinstance(plan, Plan) else None
    loops = loops_of(schedule, plan, node.typical_extents | (nest.extents if nest else {}))
    own, pixels = _own_loops(Structured(op), node, nest if schedule.algorithm else None)
    packs, vector = [x.operand for x in schedule.all(d.Pack)], schedule.first(d.Vectorize)
    is_changed = filterings or packs or len(pixels) > 1
    if not is_changed and all(isinstance(x.decision, d.Tile | d.Parallel) for x in loops):
        tile(enclosing_module(op), LabelledOp(op, own), loops)
        return

    apart = ir.Module.create()
    shown, arguments = _function_of(op, "tilestep_partial", apart.operation)
    whole, end = (each.operation for each in list(shown.entry_block.operations)[-2:])
    for name in [name for name in whole.attributes if name.startswith("tilestep.")]:
        del whole.attributes[name]
    products: list[LabelledOp] = []

    def multiply(product: LabelledOp) -> ir.Value:
        products.append(product)
        return generics.written(product.op)

    def compute(layer: LabelledOp) -> ir.Value:
        if filterings:
            return winograd.WinogradStages(layer, filterings, new).emit(multiply)
        layer = LabelledOp(layer.op, own)
        return flattened(layer, pixels, new, multiply) if len(pixels) > 1 else multiply(layer)

    frame = Frame(shown.entry_block, task.target.isa, UPSTREAM)
    with op.location, emitting(frame, whole), generics.temporaries(generics.written(op)) as new:
        result = packed(
            LabelledOp(whole, node.loops), packs, vector.axis if vector else "", new, compute
        )
    if op.results:
        end.operands[0] = result
    whole.erase()
    tile(apart.operation, products[0], loops)
    for each in operations_in(shown):
        for name in {partial.OPERANDS, partial.COPY}.intersection(each.attributes):
            del each.attributes[name]
    _call_instead(op, shown, arguments, schedule)


def _own_loops(
    source: Structured, node: Convolution, nest: Nest | None
) -> tuple[dict[str, int], list[str]]:
    """The op's loop for each axis, and those of its loops that the algorithm counts as one."""
    sizes = node.typical_extents
    moved = [a for a in "ndhw" if nest and nest.extents.get(a) != sizes[a] and a in node.loops]
    own = {axis: loop for axis, loop in node.loops.items() if axis not in moved}
    pixels = [str(node.loops[axis]) for axis in moved if sizes[axis] != 1]
    if not (nest and pixels and nest.extents[nest.row_axis] == prod(sizes[a] for a in moved)):
        return own, []
    has_them = [source.axes_of(i).intersection(pixels) for i in range(len(source.maps))]
    if sum(map(bool, has_them)) > 2 or sum(is_open(node.extents[a]) for a in moved) > 1:
        return own, []
    return own | {nest.row_axis: int(pixels[-1])}, pixels


def _function_of(
    op: ir.Operation, name: str, module: ir.Operation
) -> tuple[func.FuncOp, list[ir.Value]]:
    function, arguments = outlined(op, name, module)
    *_, copy, end = function.entry_block.operations
    with ir.InsertionPoint(end):
        func.ReturnOp(copy.results)
    end.erase()
    kind = ir.FunctionType.get(function.type.inputs, [each.type for each in op.results])
    function.attributes["function_type"] = ir.TypeAttr.get(kind)
    return function, arguments


def _call_instead(
    op: ir.Operation, shown: func.FuncOp, arguments: list[ir.Value], schedule: Schedule
) -> None:
    table = ir.SymbolTable(module := enclosing_module(op))
    shown = shown.clone(ir.InsertionPoint(module.regions[0].blocks[0]))
    table.insert(shown)  # which makes its name unique
    source, _ = _function_of(op, "tilestep_source", module)
    shown.attributes[partial.SOURCE] = ir.FlatSymbolRefAttr.get(table.insert(source).value)
    keep_out_of_line(shown)
    with ir.InsertionPoint(op), op.location:
        call = func.CallOp(shown, arguments)
    partial.note(call, schedule)
    for old, new in zip(op.results, call.results, strict=True):
        old.replace_all_uses_with(new)
    op.erase()
