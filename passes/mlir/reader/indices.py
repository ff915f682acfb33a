"""Reads the indices that an op's body computes, where they are linear in its loops."""

from collections.abc import Mapping

from mlir import ir

from tilestep.passes.graph.access import Linear
from tilestep.passes.mlir.reader.access import is_inside, producer
from tilestep.passes.mlir.reader.dimensions import current_dimensions
from tilestep.schedules.sizes import is_open


def linear_index(value: ir.Value, body: ir.Block, extents: Mapping[str, int]) -> Linear | None:
    """Its factors and its offset may be open."""
    dimensions, op = current_dimensions.get(), producer(value)
    if str(value.type) not in ("index", "i64"):
        return None
    if not is_inside(value, body):
        return Linear({}, dimensions.size(value))
    if op is None:
        return None
    if op.name == "arith.constant":
        return Linear({}, int(op.attributes["value"].value))
    if op.name == "linalg.index":
        axis = str(op.attributes["dim"].value)
        return Linear() if extents[axis] == 1 else Linear.of(axis)
    if op.name == "arith.index_cast":
        return linear_index(op.operands[0], body, extents)
    if op.name not in ("arith.addi", "arith.subi", "arith.muli", "arith.select"):
        return None
    a, b = (linear_index(operand, body, extents) for operand in list(op.operands)[-2:])
    if a is None or b is None:
        return None
    if op.name == "arith.select":
        # As for an axis that is broadcast if its size turns out to be 1.
        is_settled = a == Linear() and not is_inside(op.operands[0], body)
        return b * dimensions.leaf(op.operands[0]) if is_settled else None
    if op.name == "arith.muli":
        return None if a.terms and b.terms else a * b.offset if a.terms else b * a.offset
    return a + (b if op.name == "arith.addi" else b * -1)


def runs_forward(index: Linear) -> bool:
    return all(is_open(n) or n > 0 for n in index.terms.values())


def before_casts(value: ir.Value, body: ir.Block) -> ir.Value:
    while is_inside(value, body) and (op := producer(value)) and op.name == "arith.index_cast":
        value = op.operands[0]
    return value
