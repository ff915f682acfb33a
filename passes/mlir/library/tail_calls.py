"""Finds the functions whose results another hands on, as it does with a copy for each shape."""

from collections import Counter
from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import func

from tilestep.passes.mlir.library.memory import is_dynamic_buffer
from tilestep.passes.mlir.reader.access import operations_in, producer


def with_tail_callees(module: ir.Operation, bodies: Sequence[func.FuncOp]) -> list[func.FuncOp]:
    """Each returns its body's results of dynamic shape, in their order, and has no other caller."""
    ops = operations_in(module)
    calls = Counter(op.attributes["callee"].value for op in ops if op.name == "func.call")
    names = (name for f in bodies if len(f.body.blocks) == 1 for name in _callees(f.entry_block))
    return [*bodies, *(ir.SymbolTable(module)[name] for name in names if calls[name] == 1)]


def _callees(block: ir.Block) -> Iterator[str]:
    ends = block.operations[len(block.operations) - 1].operands
    handed = [value for value in ends if is_dynamic_buffer(value.type)]
    op = producer(handed[0]) if handed else None
    if op is None or handed != [value for value in op.results if is_dynamic_buffer(value.type)]:
        return
    if op.name == "func.call":
        yield op.attributes["callee"].value
    elif op.name == "scf.if":
        for region in op.regions:
            yield from _callees(region.blocks[0])
