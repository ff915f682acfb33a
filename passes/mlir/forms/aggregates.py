"""Has upstream spell out the linalg ops that have no indexing maps, and so no lowering to loops."""

from mlir import ir

from tilestep.passes.mlir.partial import COPY
from tilestep.passes.mlir.reader.access import DYNAMIC, operations_in
from tilestep.passes.mlir.reader.structured import is_in_loop

_TARGET = "tilestep.aggregate"
# The ops that each lowering gives a handle to.
_PACKED = "tensor.pad", "tensor.expand_shape", "linalg.transpose"
_UNPACKED = "tensor.empty", "linalg.transpose", "tensor.collapse_shape", "tensor.extract_slice"


def decompose(module: ir.Operation) -> None:
    """`linalg.softmax`, `linalg.pack` and `linalg.unpack`, on tensors."""
    ops = [op for op in operations_in(module) if _can_decompose(op)]
    if not ops:
        return
    # Their bindings are slow to import, and few modules have such ops.
    from mlir.dialects import transform
    from mlir.dialects.transform import structured

    from tilestep.passes.mlir.interpreter import transforming

    for number, op in enumerate(ops):
        op.attributes[_TARGET] = ir.StringAttr.get(str(number))
    with transforming(module) as root:
        for op in ops:
            marked = ir.DictAttr.get({_TARGET: op.attributes[_TARGET]})
            kind = transform.OperationType.get(op.name)
            handle = structured.MatchOp(kind, root, op_attrs=marked).result
            if op.name == "linalg.softmax":
                structured.DecomposeInterfaceOp(root.type, handle)
                continue
            is_pack = op.name == "linalg.pack"
            kinds = map(transform.OperationType.get, _PACKED if is_pack else _UNPACKED)
            if is_pack:
                made = structured.LowerPackOp(*kinds, handle, lowerPadLikeWithInsertSlice=False)
            else:
                made = structured.LowerUnPackOp(
                    *kinds, handle, lowerUnpadLikeWithExtractSlice=False
                )
            transform.AnnotateOp(made.transpose_op, COPY)
            transform.AnnotateOp(made.pad_op if is_pack else made.extract_slice_op, _TARGET)
    for op in [op for op in operations_in(module) if _TARGET in op.attributes]:
        _tidy(op)


def _tidy(op: ir.Operation) -> None:
    """Upstream pads before a pack, and slices and copies after an unpack, even for nothing."""
    del op.attributes[_TARGET]
    source = op.operands[0]
    is_idle = source.type == op.result.type and source.type.has_static_shape
    users = [use.owner.operation for use in op.result.uses] if "slice" in op.name else []
    for copy in users:
        copy.attributes[COPY] = ir.UnitAttr.get()
    if is_idle and not is_in_loop(op):
        for each in (*users, op):
            each.result.replace_all_uses_with(source)
            each.erase()


def _can_decompose(op: ir.Operation) -> bool:
    if op.name not in ("linalg.softmax", "linalg.pack", "linalg.unpack") or not op.results:
        return False
    return op.name == "linalg.softmax" or DYNAMIC not in op.attributes["static_inner_tiles"]
