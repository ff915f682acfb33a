"""Long sums that no kernel took are kept in f64, since upstream's loops add term by term."""

from math import inf, prod

from mlir import ir
from mlir.dialects import arith, linalg, memref, tensor

from tilestep.passes.mlir.reader.access import DYNAMIC, is_structured, operations_in, producer
from tilestep.schedules.elements import LONGEST_PLAIN_SUM


def widen_long_sums(module: ir.Operation) -> None:
    for op in [op for op in operations_in(module) if is_structured(op)]:
        block = op.regions[0].blocks[0]
        yielded = list(block.operations[len(block.operations) - 1].operands)
        first = len(op.operands) - len(yielded)
        pairs = enumerate(zip(yielded, list(block.arguments)[first:], strict=False), first)
        sums = {i: producer(value) for i, (value, total) in pairs if _is_sum(value, total)}
        # A product on memrefs is left to loops where they overlap, and then its order matters.
        may_feed_itself = not op.results and first > 1
        if sums and not may_feed_itself and _terms_of(op) > LONGEST_PLAIN_SUM:
            with op.location:
                _widen(op, first, sums)


def _is_sum(yielded: ir.Value, total: ir.Value) -> bool:
    step = producer(yielded)
    if step is None or step.name != "arith.addf" or str(total.type) != "f32":
        return False
    return total in list(step.operands) and len([*total.uses, *yielded.uses]) == 2


def _kinds_of_loops(op: ir.Operation) -> list[str]:
    written = linalg.get_indexing_maps(op)[len(op.operands) - 1].value
    kept = {word for index in written.results for word in str(index).split()}
    return ["parallel" if f"d{loop}" in kept else "reduction" for loop in range(written.n_dims)]


def _terms_of(op: ir.Operation) -> float:
    extents: dict[str, float] = {}
    for operand, indexing in zip(op.operands, linalg.get_indexing_maps(op), strict=True):
        pairs = zip(indexing.value.results, getattr(operand.type, "shape", ()), strict=True)
        extents |= {str(index): size for index, size in pairs if size != DYNAMIC}
    loops = enumerate(_kinds_of_loops(op))
    return prod(extents.get(f"d{loop}", inf) for loop, kind in loops if kind == "reduction")


def _widen(op: ir.Operation, first: int, sums: dict[int, ir.Operation]) -> None:
    """`first` is the position of its first output, and `sums` has the add of each that sums."""
    operands = list(op.operands)
    kinds = [ir.Attribute.parse(f"#linalg.iterator_type<{kind}>") for kind in _kinds_of_loops(op)]
    with ir.InsertionPoint(op):
        outputs = {
            i: _copied(operands[i], _wide_like(operands[i])) if i in sums else operands[i]
            for i in range(first, len(operands))
        }
        widened = linalg.GenericOp(
            [output.type for output in outputs.values() if op.results],
            operands[:first],
            list(outputs.values()),
            linalg.get_indexing_maps(op),
            ir.ArrayAttr.get(kinds),
        )
        outputs |= enumerate(widened.results, first)
        outputs |= {i: _copied(outputs[i], operands[i]) for i in sums}
    op.regions[0].blocks[0].append_to(widened.regions[0])
    for position, step in sums.items():
        _add_widely(step, widened.regions[0].blocks[0].arguments[position])
    for result, output in zip(op.results, outputs.values(), strict=False):
        result.replace_all_uses_with(output)
    op.erase()


def _add_widely(step: ir.Operation, total: ir.Value) -> None:
    (term,) = (operand for operand in step.operands if operand != total)
    total.set_type(ir.F64Type.get())
    with ir.InsertionPoint(step):
        step.result.replace_all_uses_with(arith.addf(total, arith.extf(total.type, term)))
    step.erase()


def _wide_like(value: ir.Value) -> ir.Value:
    shape, wide = value.type.shape, ir.F64Type.get()
    dialect = memref if isinstance(value.type, ir.MemRefType) else tensor
    dynamic = (axis for axis, size in enumerate(shape) if size == DYNAMIC)
    sizes = [dialect.dim(value, arith.constant(ir.IndexType.get(), axis)) for axis in dynamic]
    if dialect is memref:
        return memref.alloc(ir.MemRefType.get(shape, wide), sizes, [])
    result = ir.RankedTensorType.get(shape, wide)
    return ir.Operation.create("tensor.empty", [result], sizes).result


def _copied(source: ir.Value, target: ir.Value) -> ir.Value:
    """The copy converts between the two types."""
    result = linalg.copy(source, outs=[target])
    return target if isinstance(target.type, ir.MemRefType) else result
