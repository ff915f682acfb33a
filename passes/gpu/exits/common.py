"""Small rewrites that several exits need."""

from collections.abc import Callable, Mapping

from mlir import ir
from mlir.dialects import gpu

from tilestep.passes.mlir.kernels.builder import Value, integer
from tilestep.passes.mlir.reader.access import operations_in


def attribute_shared_memory(function: ir.Operation) -> None:
    """Workgroup memory becomes an attribution. An allocation would be a call of `malloc`."""
    block = function.regions[0].blocks[0]
    allocations = [op for op in block.operations if op.operation.name == "memref.alloc"]
    for allocation in allocations:
        argument = block.add_argument(allocation.result.type, function.location)
        allocation.result.replace_all_uses_with(argument)
        allocation.erase()
    function.attributes["workgroup_attributions"] = integer(len(allocations))


def replace_ops(function: ir.Operation, replacements: Mapping[str, Callable[..., Value]]) -> None:
    """Each takes the operands of the op of that name."""
    for op in [op for op in operations_in(function) if op.name in replacements]:
        with ir.InsertionPoint(op):
            op.result.replace_all_uses_with(replacements[op.name](*op.operands))
        op.erase()


def binary_in(module: ir.Module) -> bytes:
    (binary,) = (op for op in module.body.operations if op.operation.name == "gpu.binary")
    return bytes(gpu.ObjectAttr(binary.attributes["objects"][0]).object)
