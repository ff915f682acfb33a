"""Plans a bufferised function's memory: results go to the caller's, the rest to one arena."""

from math import prod
from typing import Any

from mlir import ir
from mlir.dialects import arith, func, linalg, memref

from tilestep.passes.mlir.graph.access import DYNAMIC, has_plain_layout, producer
from tilestep.passes.mlir.graph.rewrite import MANUAL, reinterpret
from tilestep.passes.mlir.library.packers import Packer, Stay
from tilestep.schedules.elements import ELEMENTS, size_of

_RESHAPES = (
    "memref.reinterpret_cast",
    "memref.collapse_shape",
    "memref.expand_shape",
    "memref.cast",
)
ARENA = "tilestep.arena"  # marks the allocation and the release of an arena


def is_static_buffer(kind: Any) -> bool:
    return isinstance(kind, ir.MemRefType) and DYNAMIC not in kind.shape


def pass_results_in(function: Any) -> None:
    """Static results become trailing arguments, which the kernels write to directly."""
    entry = function.entry_block
    exits = [block.operations[len(block.operations) - 1] for block in function.body]
    exits = [op for op in exits if isinstance(op, func.ReturnOp)]
    results = list(function.type.results)
    outputs = {
        position: entry.add_argument(kind, function.location)
        for position, kind in enumerate(results)
        if is_static_buffer(kind)
    }
    for end in exits:
        for position, output in outputs.items():
            allocation = _allocation_of(end.operands[position])
            if allocation is not None and len(exits) == 1 and allocation.block == entry:
                with ir.InsertionPoint(allocation):
                    kind = allocation.result.type
                    allocation.result.replace_all_uses_with(
                        reinterpret(output, kind, list(kind.shape))
                    )
                allocation.erase()
            else:
                with ir.InsertionPoint(end):
                    memref.CopyOp(end.operands[position], output)
        with ir.InsertionPoint(end):
            func.ReturnOp(_unshared([v for i, v in enumerate(end.operands) if i not in outputs]))
        end.erase()
    kept = [kind for position, kind in enumerate(results) if position not in outputs]
    signature = ir.FunctionType.get([argument.type for argument in entry.arguments], kept)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]


def _unshared(results: list[Any]) -> list[Any]:
    """The caller frees each buffer, so one that may lie in an earlier one is copied."""
    roots, returned = [], []
    for value in results:
        if isinstance(value.type, ir.MemRefType):
            roots.append(producer(_before_reshapes(value)))
            are_own = all(root is not None and root.name == "memref.alloc" for root in roots)
            if len(roots) > 1 and not (are_own and len(set(roots)) == len(roots)):
                value = _copied(value, value.type)
        returned.append(value)
    return returned


def close_gaps(cast: Any) -> None:
    """Bufferisation casts a slice to a plain memref if the strides of both are dynamic. Copy it."""
    source, kind = cast.operands[0], cast.result.type
    if not (isinstance(source.type, ir.MemRefType) and isinstance(kind, ir.MemRefType)):
        return
    if has_plain_layout(kind) and not has_plain_layout(source.type) and DYNAMIC in kind.shape[1:]:
        with cast.location, ir.InsertionPoint(cast):
            cast.result.replace_all_uses_with(_copied(source, kind))
        cast.erase()


def _copied(value: Any, kind: Any) -> Any:
    dynamic = (dim for dim, size in enumerate(kind.shape) if size == DYNAMIC)
    sizes = [memref.dim(value, arith.constant(ir.IndexType.get(), dim)) for dim in dynamic]
    copy = memref.AllocOp(kind, sizes, [], alignment=64).result
    memref.CopyOp(value, copy)
    return copy


def _before_reshapes(value: Any) -> Any:
    while (op := producer(value)) is not None and op.name in _RESHAPES:
        value = op.operands[0]
    return value


def _allocation_of(value: Any) -> Any:
    count, value = prod(value.type.shape), _before_reshapes(value)
    op = producer(value)
    is_whole = op is not None and op.name == "memref.alloc" and _bytes(value.type) is not None
    return op if is_whole and prod(value.type.shape) == count else None


def expand_copies(op: Any) -> None:
    """A strided `memref.copy` would call MLIR's runtime, which a library must not need."""
    with op.location, ir.InsertionPoint(op):
        if not all(has_plain_layout(value.type) for value in op.operands):
            linalg.copy(op.operands[0], outs=[op.operands[1]])
            op.erase()


def plan_arena(function: Any, pack: Packer) -> int:
    """Buffers that are never alive together share bytes of one allocation. Returns its size."""
    if len(function.body.blocks) != 1:
        return 0
    ops = [op.operation for op in function.entry_block.operations]
    positions = {op: position for position, op in enumerate(ops)}
    allocations = (op for op in ops if op.name == "memref.alloc")
    stays = {op: stay for op in allocations if (stay := _lifetime(op, positions))}
    if not stays:
        return 0
    total = pack(list(stays.values()))
    with ir.InsertionPoint(ops[0]):
        arena = memref.AllocOp(ir.MemRefType.get([total], ir.IntegerType.get_signless(8)), [], [])
    with ir.InsertionPoint(ops[-1]):
        release = memref.DeallocOp(arena)
    for op in (arena, release):
        op.attributes[MANUAL] = op.attributes[ARENA] = ir.UnitAttr.get()
    for allocation, stay in stays.items():
        with ir.InsertionPoint(allocation):
            old, offset = allocation.result, arith.constant(ir.IndexType.get(), stay.offset)
            old.replace_all_uses_with(memref.ViewOp(old.type, arena, offset, []).result)
        allocation.erase()
    return total


def _bytes(kind: Any) -> int | None:
    is_plain = is_static_buffer(kind) and has_plain_layout(kind)
    if not is_plain or kind.memory_space is not None or str(kind.element_type) not in ELEMENTS:
        return None
    return prod(kind.shape) * size_of(str(kind.element_type))


def _lifetime(allocation: Any, positions: dict[Any, int]) -> Stay | None:
    """None if the buffer may outlive the call, or is freed by the source itself."""
    size = _bytes(allocation.result.type)
    if size is None:
        return None
    aliases, used = [allocation.result], []
    seen = set(aliases)
    while aliases:
        for use in aliases.pop().uses:
            user = top = use.owner.operation
            if user.name in ("func.return", "memref.dealloc"):
                return None
            while top not in positions:
                top = top.parent
            # Whatever memref comes out of an op that takes this one in may be this one.
            results = [
                r for op in {user, top} for r in op.results if isinstance(r.type, ir.MemRefType)
            ]
            aliases += [result for result in results if result not in seen]
            seen.update(results)
            if user.name not in (*_RESHAPES, "memref.subview") or top != user:
                used.append(positions[top])
    return Stay(size, min(used, default=0), max(used, default=0))
