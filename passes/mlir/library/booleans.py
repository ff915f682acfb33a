"""Makes buffers of booleans buffers of bytes. MLIR's lowering asserts on narrower loads."""

import re

import numpy as np
from mlir import ir
from mlir.dialects import arith

from tilestep.passes.mlir.reader.access import operations_in, producer
from tilestep.passes.mlir.reader.shapes import public_functions

_BOOLEAN_BUFFER = re.compile(r"(memref<(?:[0-9?*]+x)*)i1\b")


def pass_booleans_as_bytes(module: ir.Operation) -> None:
    """The ONNX importer converts them at both ends, which would be copies that change nothing."""
    called = {x.attributes["callee"].value for x in operations_in(module) if x.name == "func.call"}
    for function in (f for f in public_functions(module) if f.name.value not in called):
        *_, end = function.entry_block.operations
        for argument in function.arguments:
            users = [use.owner.operation for use in argument.uses]
            if [op.name for op in users] == ["arith.extui"]:
                argument.set_type(users[0].result.type)
                users[0].result.replace_all_uses_with(argument)
                users[0].erase()
        for place, value in enumerate(end.operands):
            if (op := producer(value)) is not None and op.name == "arith.trunci":
                end.operands[place] = op.operands[0]
                op.erase()
        kinds = ([value.type for value in each] for each in (function.arguments, end.operands))
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*kinds))


def widen_booleans(module: ir.Operation) -> None:
    """For a module on memrefs whose linalg ops are loops already."""
    if not _BOOLEAN_BUFFER.search(module.get_asm(large_elements_limit=0, assume_verified=True)):
        return
    byte = ir.IntegerType.get_signless(8)
    for op in list(operations_in(module)):
        if op.name == "memref.load" and str(op.result.type) == "i1":
            op.result.set_type(byte)
            with ir.InsertionPoint.after(op):
                test = arith.CmpIOp(arith.CmpIPredicate.ne, op.result, arith.constant(byte, 0))
            op.result.replace_all_uses_except(test.result, test.operation)
        elif op.name == "memref.store" and str(op.operands[0].type) == "i1":
            with ir.InsertionPoint(op):
                op.operands[0] = arith.extui(byte, op.operands[0])
        elif op.name == "memref.global" and str(op.attributes["type"].value.element_type) == "i1":
            _widen_global(op, byte)
        elif op.name == "func.func":
            kind = op.attributes["function_type"].value
            op.attributes["function_type"] = ir.TypeAttr.get(_widened(kind))
        blocks = (block for region in op.regions for block in region)
        for value in (*op.results, *(each for block in blocks for each in block.arguments)):
            if isinstance(value.type, ir.MemRefType | ir.UnrankedMemRefType):
                value.set_type(_widened(value.type))


def _widened(kind: ir.Type) -> ir.Type:
    text, count = _BOOLEAN_BUFFER.subn(r"\1i8", str(kind))
    return ir.Type.parse(text) if count else kind


def _widen_global(op: ir.Operation, byte: ir.Type) -> None:
    attributes = op.attributes
    shape = attributes["type"].value.shape
    attributes["type"] = ir.TypeAttr.get(_widened(attributes["type"].value))
    if "initial_value" in attributes and isinstance(
        attributes["initial_value"], ir.DenseElementsAttr
    ):
        values = np.array(list(ir.DenseIntElementsAttr(attributes["initial_value"])), bool)
        kind = ir.RankedTensorType.get(shape, byte)
        attributes["initial_value"] = ir.DenseElementsAttr.get(values.astype(np.int8), type=kind)
