"""Makes a call return a status where upstream's lowering would abort, trap or wrap around."""

from typing import Any

from mlir import ir
from mlir.dialects import arith, cf, func, scf

from tilestep.passes.loader.signature import BAD_SHAPE
from tilestep.passes.mlir.graph.access import producer
from tilestep.passes.mlir.graph.structured import operations_in

_SIGNED = ("arith.divsi", "arith.remsi", "arith.floordivsi", "arith.ceildivsi")
_UNSIGNED = ("arith.divui", "arith.remui", "arith.ceildivui")


def guard_divisions(module: Any) -> None:
    """x86 traps on a divisor of 0, and on the least integer divided by -1."""
    for op in [op for op in operations_in(module) if op.name in _SIGNED + _UNSIGNED]:
        dividend, divisor = op.operands
        kind, source = divisor.type, producer(divisor)
        is_constant = source is not None and source.name == "arith.constant"
        if isinstance(kind, ir.VectorType) or (
            is_constant and source.attributes["value"].value > 0
        ):
            continue
        with ir.InsertionPoint(op):
            is_safe = _differs(divisor, 0)
            if op.name in _SIGNED:
                least = -1 << (kind.width if isinstance(kind, ir.IntegerType) else 64) - 1
                fits = arith.ori(_differs(dividend, least), _differs(divisor, -1))
                is_safe = arith.andi(is_safe, fits)
            cf.AssertOp(is_safe, "the division has no result")


def _differs(value: Any, number: int) -> Any:
    return arith.cmpi(arith.CmpIPredicate.ne, value, arith.constant(value.type, number))


def return_on_failure(module: Any) -> None:
    word, flag = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(1)
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        fail = func.FuncOp("tilestep_fail", ([word], []), visibility="private")
    fail.attributes["passthrough"] = ir.Attribute.parse('["noreturn", "cold"]')
    for op in [op for op in operations_in(module) if op.name == "cf.assert"]:
        with ir.InsertionPoint(op):
            branch = scf.IfOp(arith.xori(op.operands[0], arith.constant(flag, 1)))
        with ir.InsertionPoint(branch.then_block):
            func.CallOp(fail, [arith.constant(word, BAD_SHAPE)])
            scf.YieldOp([])
        op.erase()
