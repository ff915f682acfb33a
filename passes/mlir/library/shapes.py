"""Cuts a bufferised function down to what computes the sizes of its results."""

from collections.abc import Iterable, Iterator

from mlir import ir
from mlir.dialects import arith, func, memref

from tilestep.passes.mlir.library.memory import is_dynamic_buffer
from tilestep.passes.mlir.objects import run_passes
from tilestep.passes.mlir.reader.access import has_plain_layout, operations_in, producer

# These take buffers, but read none of their elements.
_BLIND = {"arith.select", "func.return", "scf.condition", "scf.for", "scf.while", "scf.yield"} | {
    f"memref.{name}"
    for name in (
        *("cast", "collapse_shape", "dim", "expand_shape", "extract_strided_metadata", "rank"),
        *("reinterpret_cast", "subview", "view"),
    )
}


def add_shape_functions(module: ir.Operation, names: dict[str, str]) -> set[str]:
    """For each named function, add one that returns all sizes of its results of dynamic shape.

    It takes the same arguments, and reads only their sizes. It keeps the assertions that need no
    more. Returns the names of those added: there is none where a size depends on data.
    """
    if not names:
        return set()
    copy, added = module.clone(False).operation, set()
    for name in names:
        _return_sizes(ir.SymbolTable(copy)[name])
    run_passes(copy, "lower-affine,inline,canonicalize")  # affine ops are not inlined into branches
    for name, new_name in names.items():
        function = ir.SymbolTable(copy)[name]
        if len(function.body.blocks) == 1 and _cut_down(function):
            moved = function.clone(ir.InsertionPoint(module.regions[0].blocks[0]))
            moved.attributes["sym_name"] = ir.StringAttr.get(new_name)
            added.add(new_name)
    return added


def _return_sizes(function: func.FuncOp) -> None:
    index = ir.IndexType.get()
    for end in [op for op in operations_in(function) if op.name == "func.return"]:
        with ir.InsertionPoint(end):
            buffers = (value for value in end.operands if is_dynamic_buffer(value.type))
            func.ReturnOp(
                [
                    memref.dim(buffer, arith.constant(index, axis))
                    for buffer in buffers
                    for axis in range(buffer.type.rank)
                ]
            )
        end.erase()
    count = sum(kind.rank for kind in function.type.results if is_dynamic_buffer(kind))
    signature = ir.FunctionType.get(function.type.inputs, [index] * count)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    if "res_attrs" in function.attributes:
        del function.attributes["res_attrs"]


def _cut_down(function: func.FuncOp) -> bool:
    ops = [op.operation for op in operations_in(function)]
    scalars = {each for each in function.arguments if not isinstance(each.type, ir.MemRefType)}
    needed: set[ir.Operation] = set()

    def include(root: ir.Operation) -> bool:
        found, pending = {root}, [root]
        while pending:
            op = pending.pop()
            if _reads_data(op) or not scalars.isdisjoint(op.operands):
                return False
            new = set(_prerequisites(op)) - found - needed
            found |= new
            pending += new
        needed.update(found)
        return True

    if not include(ops[-1]):
        return False
    for op in ops:
        if op.name == "cf.assert":
            include(op)
    _keep_only(function.operation, needed)
    _hollow_out(op for op in needed if op.name == "memref.alloc")
    return True


def _reads_data(op: ir.Operation) -> bool:
    takes_buffer = any(isinstance(value.type, ir.MemRefType) for value in op.operands)
    has_branches = any(len(region.blocks) > 1 for region in op.regions)
    return (takes_buffer and op.name not in _BLIND) or op.name == "func.call" or has_branches


def _prerequisites(op: ir.Operation) -> Iterator[ir.Operation]:
    yield from (source.operation for source in map(producer, op.operands) if source is not None)
    if op.parent.name != "func.func":
        yield op.parent
    for block in (block for region in op.regions for block in region):
        yield block.operations[len(block.operations) - 1].operation


def _keep_only(parent: ir.Operation, needed: set[ir.Operation]) -> None:
    blocks = (block for region in parent.regions for block in region)
    for op in reversed([op.operation for block in blocks for op in block.operations]):
        if op in needed:
            _keep_only(op, needed)
        else:
            op.erase()


def _hollow_out(allocations: Iterable[ir.Operation]) -> None:
    """Only their sizes are read, so they need no memory."""
    nothing = ir.MemRefType.get([0], ir.IntegerType.get_signless(8))
    for op in list(allocations):
        kind = op.result.type
        if has_plain_layout(kind) and kind.memory_space is None:
            with ir.InsertionPoint(op):
                start = arith.constant(ir.IndexType.get(), 0)
                view = memref.ViewOp(kind, memref.AllocaOp(nothing, [], []), start, op.operands)
            op.result.replace_all_uses_with(view.result)
            op.erase()
