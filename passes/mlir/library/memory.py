"""Plans a bufferised function's memory: results go to the caller's, the rest to a workspace.

Buffers of static size share one arena in it. `c/workspace.c` places the others at run time.
"""

from collections.abc import Iterator
from functools import reduce
from math import prod

from mlir import ir
from mlir.dialects import arith, func, linalg, memref

from tilestep.passes.launch.packers import Packer, Stay
from tilestep.passes.mlir.kernels.pipelines import OURS
from tilestep.passes.mlir.kernels.view import buffer_type
from tilestep.passes.mlir.library.failures import BAD_SIZE, Failures
from tilestep.passes.mlir.reader.access import DYNAMIC, has_plain_layout, operations_in, producer
from tilestep.passes.mlir.reader.rewrite import MANUAL, reinterpret
from tilestep.schedules.elements import ELEMENTS, size_of

_RESHAPES = (
    "memref.reinterpret_cast",
    "memref.collapse_shape",
    "memref.expand_shape",
    "memref.cast",
)
# These look at no element, so the buffer need not be alive for them.
_BLIND = (*_RESHAPES, "memref.subview", "memref.dim")


def is_static_buffer(kind: ir.Type) -> bool:
    return isinstance(kind, ir.MemRefType) and DYNAMIC not in kind.shape


def is_dynamic_buffer(kind: ir.Type) -> bool:
    return isinstance(kind, ir.MemRefType) and DYNAMIC in kind.shape


def pass_results_in(function: func.FuncOp) -> None:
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
            func.ReturnOp([v for i, v in enumerate(end.operands) if i not in outputs])
        end.erase()
    kept = [kind for position, kind in enumerate(results) if position not in outputs]
    signature = ir.FunctionType.get([argument.type for argument in entry.arguments], kept)
    function.attributes["function_type"] = ir.TypeAttr.get(signature)
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]


def check_dynamic_sizes(module: ir.Operation, failures: Failures) -> None:
    """A size that is negative, or that makes a buffer's bytes overflow, fails the call."""
    index = ir.IndexType.get()
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        signature = [index, index, failures.text_type], [index]
        times = func.FuncOp("tilestep_times", signature, visibility="private")
    for op in [op for op in operations_in(module) if op.name == "memref.alloc"]:
        kind = op.result.type
        if is_dynamic_buffer(kind):
            with ir.InsertionPoint(op):
                one, size = arith.constant(index, 1), arith.constant(index, _static_bytes(kind))
                failure = failures.address(failures.placed(op, BAD_SIZE))
                for i in range(kind.shape.count(DYNAMIC)):
                    # Upstream would fold a constant size in, and drop the allocation's marks.
                    op.operands[i] = func.CallOp(times, [one, op.operands[i], failure]).result
                    size = func.CallOp(times, [size, op.operands[i], failure]).result


def place_dynamic_results(module: ir.Operation, bodies: list[func.FuncOp]) -> None:
    """They are computed in the memory that they end in."""
    index, raw = ir.IndexType.get(), buffer_type("i8", OURS)
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        result = func.FuncOp("tilestep_result", ([index, index], [raw]), visibility="private")
    result.attributes["llvm.bareptr"] = ir.UnitAttr.get()
    numbers = {op: number for body in bodies for op, number in _returned_allocations(body)}
    for op, number in numbers.items():
        kind, sizes = op.result.type, list(op.operands)
        with ir.InsertionPoint(op):
            size = reduce(arith.muli, sizes, arith.constant(index, _static_bytes(kind)))
            place = func.CallOp(result, [arith.constant(index, number), size]).result
            view = memref.ViewOp(kind, place, arith.constant(index, 0), sizes)
        op.result.replace_all_uses_with(view.result)
        op.erase()


def _static_bytes(kind: ir.Type) -> int:
    """The bytes of a buffer whose dynamic sizes are all 1."""
    return prod((size for size in kind.shape if size != DYNAMIC), start=_element_bytes(kind) or 1)


def _returned_allocations(function: func.FuncOp) -> Iterator[tuple[ir.Operation, int]]:
    """Each with its place among the results of dynamic shape. The entry copies the others."""
    if len(function.body.blocks) == 1:
        operations = function.entry_block.operations
        returned = operations[len(operations) - 1].operands
        for number, value in enumerate(v for v in returned if is_dynamic_buffer(v.type)):
            op = producer(_before_reshapes(value))
            if op is not None and op.name == "memref.alloc" and _element_bytes(op.result.type):
                yield op.operation, number


def close_gaps(cast: ir.Operation) -> None:
    """Bufferisation casts a slice to a plain memref if the strides of both are dynamic. Copy it."""
    source, kind = cast.operands[0], cast.result.type
    if not (isinstance(source.type, ir.MemRefType) and isinstance(kind, ir.MemRefType)):
        return
    if has_plain_layout(kind) and not has_plain_layout(source.type) and DYNAMIC in kind.shape[1:]:
        with cast.location, ir.InsertionPoint(cast):
            cast.result.replace_all_uses_with(_copied(source, kind))
        cast.erase()


def _copied(value: ir.Value, kind: ir.Type) -> ir.Value:
    dynamic = (dim for dim, size in enumerate(kind.shape) if size == DYNAMIC)
    sizes = [memref.dim(value, arith.constant(ir.IndexType.get(), dim)) for dim in dynamic]
    copy = memref.AllocOp(kind, sizes, [], alignment=64).result
    memref.CopyOp(value, copy)
    return copy


def _before_reshapes(value: ir.Value) -> ir.Value:
    """And before the loops that update it in place."""
    while (op := producer(value)) is not None and op.name in (*_RESHAPES, "memref.reshape"):
        value = op.operands[0]
    if op is not None and op.name == "scf.for":
        body, number = op.regions[0].blocks[0], ir.OpResult(value).result_number
        yielded = body.operations[len(body.operations) - 1].operands[number]
        if _before_reshapes(yielded) == body.arguments[1 + number]:
            return _before_reshapes(op.operands[3 + number])
    return value


def _allocation_of(value: ir.Value) -> ir.Operation | None:
    count, value = prod(value.type.shape), _before_reshapes(value)
    op = producer(value)
    is_whole = op is not None and op.name == "memref.alloc" and _bytes(value.type) is not None
    return op if is_whole and prod(value.type.shape) == count else None


def expand_copies(op: ir.Operation) -> None:
    """A strided `memref.copy` would call MLIR's runtime, which a library must not need."""
    with op.location, ir.InsertionPoint(op):
        if not all(has_plain_layout(value.type) for value in op.operands):
            linalg.copy(op.operands[0], outs=[op.operands[1]])
            op.erase()


def plan_arena(function: func.FuncOp, pack: Packer) -> None:
    """Static buffers that are never alive together share bytes of one allocation.

    Each dynamic one is given back right after its last use, while it is still in the cache.
    """
    if len(function.body.blocks) != 1:
        return
    ops = [op.operation for op in function.entry_block.operations]
    positions = {op: position for position, op in enumerate(ops)}
    allocations = (op for op in ops if op.name == "memref.alloc")
    lives = {op: life for op in allocations if (life := _lifetime(op, positions))}
    stays = {}
    for allocation, (first, last) in lives.items():
        if (size := _bytes(allocation.result.type)) is not None:
            stays[allocation] = Stay(size, first, last)
        else:
            _free_before(ops[last + 1], allocation)
    if not stays:
        return
    kind = ir.MemRefType.get([pack(list(stays.values()))], ir.IntegerType.get_signless(8))
    with ir.InsertionPoint.at_block_begin(function.entry_block):
        arena = memref.AllocOp(kind, [], [], alignment=64)
    _free_before(ops[-1], arena)
    for allocation, stay in stays.items():
        with ir.InsertionPoint(allocation):
            old, offset = allocation.result, arith.constant(ir.IndexType.get(), stay.offset)
            old.replace_all_uses_with(memref.ViewOp(old.type, arena, offset, []).result)
        allocation.erase()


def _free_before(op: ir.Operation, allocation: ir.Operation | ir.OpView) -> None:
    with ir.InsertionPoint(op):
        release = memref.DeallocOp(allocation.result)
    for each in (allocation, release):
        each.attributes[MANUAL] = ir.UnitAttr.get()


def _element_bytes(kind: ir.Type) -> int | None:
    """None unless the buffer can be a view of plain bytes."""
    element = str(kind.element_type)
    is_plain = has_plain_layout(kind) and kind.memory_space is None and element in ELEMENTS
    return size_of(element) if is_plain else None


def _bytes(kind: ir.Type) -> int | None:
    element = _element_bytes(kind) if is_static_buffer(kind) else None
    return element and element * prod(kind.shape)


def _lifetime(
    allocation: ir.Operation, positions: dict[ir.Operation, int]
) -> tuple[int, int] | None:
    """The places of its first and last use. None if it may be returned, or the source frees it."""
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
            if user.name not in _BLIND or top != user:
                used.append(positions[top])
    used = used or [positions[allocation]]
    return min(used), max(used)
