"""Takes a partial lowering back, so that a later pass sees the whole convolution.

Nothing is lost: its loops and stages are a function of the decisions, which stay on the op. The
convolution gets its padding, its epilogue and its records back.
"""

from itertools import chain

from mlir import ir
from mlir.dialects import func

from tilestep.passes.mlir import partial
from tilestep.passes.mlir.generics import clone_into, last_emitted
from tilestep.passes.mlir.reader.access import is_structured, operations_in, producer
from tilestep.passes.mlir.reader.constants import enclosing_module
from tilestep.passes.mlir.reader.structured import is_in_loop
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.schedule import Schedule

_VIEWS = ("tensor.extract_slice", "tensor.cast", "memref.subview", "memref.cast")
_WRITTEN_BY_TILING = (
    *_VIEWS,
    *("tensor.insert_slice", "tensor.parallel_insert_slice", "tensor.dim", "memref.dim"),
    *("affine.apply", "affine.min", "affine.max", "arith.constant"),
    *("scf.yield", "scf.forall.in_parallel"),
)


def untile(module: ir.Operation) -> None:
    for shown in [op for op in operations_in(module) if partial.SOURCE in op.attributes]:
        _restore_source(shown)
    for op in [op for op in operations_in(module) if _was_lowered(op)]:
        loops, inner = [], op
        while partial.LOOP in inner.parent.attributes and _holds_only(inner.parent, inner):
            loops.append(inner := inner.parent)
        is_whole = loops and _replace(loops, op)
        if not is_whole and partial.decided(op) and is_in_loop(op) and _is_tile(op):
            # Another pass has changed the loops. They stay, and must not be made a second time.
            kept = (x for x in partial.decided(op) if not isinstance(x, d.Tile | d.Parallel))
            partial.note(op, Schedule(tuple(kept)))


def _restore_source(shown: ir.Operation) -> None:
    """If a pass has made the two functions differ, the calls stay, and the ledger complains."""
    table = ir.SymbolTable(module := shown.parent)
    name = getattr(shown.attributes[partial.SOURCE], "value", None)
    source = table[name] if isinstance(name, str) and name in table else None
    if not isinstance(source, func.FuncOp) or len(source.body.blocks) != 1:
        return
    if source.attributes["function_type"] != shown.attributes["function_type"]:
        return
    callee = ir.FlatSymbolRefAttr.get(shown.attributes["sym_name"].value)
    calls = (op for op in operations_in(module) if op.name == "func.call")
    for call in [op for op in calls if op.attributes["callee"] == callee]:
        if enclosing_module(call) == module:
            with ir.InsertionPoint(call) as point:
                clone_into(point, source.entry_block, list(call.operands))
                end = last_emitted()
            for old, new in zip(call.results, end.operands, strict=True):
                old.replace_all_uses_with(new)
            end.erase()
            call.erase()
    shown.erase()
    source.erase()


def _was_lowered(op: ir.Operation) -> bool:
    """A pass that rebuilds the op drops its attribute, but leaves it in its loops."""
    is_marked = partial.LOOP in op.parent.attributes or partial.ATTRIBUTE in op.attributes
    return is_marked and is_structured(op)


def _is_tile(op: ir.Operation) -> bool:
    source = producer(op.operands[len(op.operands) - 1])
    return source is not None and source.name in _VIEWS


def _holds_only(loop: ir.Operation, inner: ir.Operation) -> bool:
    body = (op.operation for op in loop.regions[0].blocks[0].operations)
    return all(op == inner or op.name in _WRITTEN_BY_TILING for op in body)


def _replace(loops: list[ir.Operation], op: ir.Operation) -> bool:
    """Put the op on its whole operands in the place of its loops, if it has them all."""
    outermost = loops[-1]
    operands = [_whole(value, loops) for value in op.operands]
    kinds = [result.type for result in outermost.results]
    is_indexed = any(inner.name == "linalg.index" for inner in operations_in(op))
    if is_indexed or any(v is None for v in operands) or len(kinds) != len(op.results):
        return False
    if not _have_their_old_sizes(operands, op, outermost):
        return False
    with ir.InsertionPoint(outermost):
        whole = op.clone().operation
    for position, value in enumerate(operands):
        whole.operands[position] = value
    for result, old in zip(whole.results, outermost.results, strict=True):
        result.set_type(old.type)
        old.replace_all_uses_with(result)
    outermost.erase()
    return True


def _have_their_old_sizes(wholes: list[ir.Value], op: ir.Operation, loop: ir.Operation) -> bool:
    """A pass may have merged the tiling's slices with the user's own, or dropped axes in them."""
    shapes = [_shape(value.type) for value in wholes]
    if list(map(len, shapes)) != [len(_shape(value.type)) for value in op.operands]:
        return False
    if partial.OPERANDS not in loop.attributes:
        return True
    old = [_shape(kind.value) for kind in loop.attributes[partial.OPERANDS]]
    return list(map(len, old)) == list(map(len, shapes)) and all(
        then == now or then == ir.ShapedType.get_dynamic_size()
        for then, now in zip(chain(*old), chain(*shapes), strict=True)
    )


def _shape(kind: ir.Type) -> list[int]:
    return list(kind.shape) if isinstance(kind, ir.ShapedType) else []


def _whole(value: ir.Value, loops: list[ir.Operation]) -> ir.Value | None:
    """What a value inside the loops is a part of. None if it is no part of anything."""
    while True:
        source = producer(value)
        parent = value.owner.owner.operation if source is None else source.parent
        if parent not in loops:
            return value
        if source is None:  # the tensor that a loop carries
            if not parent.results:
                return None
            value = parent.operands[len(parent.operands) - 1]
        elif source.name in _VIEWS:
            value = source.operands[0]
        else:
            return None
