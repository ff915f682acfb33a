"""Makes a call return a status and a reason where upstream's lowering would abort or trap."""

from mlir import ir
from mlir.dialects import arith, cf, func, llvm, scf

from tilestep.passes.loader.signature import BAD_SHAPE
from tilestep.passes.mlir.reader.bounds import constant_of, every_op
from tilestep.passes.mlir.reader.structured import location_of

BAD_SIZE = "a size is negative or too large"
_SIGNED = ("arith.divsi", "arith.remsi", "arith.floordivsi", "arith.ceildivsi")
_UNSIGNED = ("arith.divui", "arith.remui", "arith.ceildivui")


def c_string(text: str) -> bytes:
    return text.replace("\0", " ").encode(errors="replace") + b"\0"


class Failures:
    """The texts that say where and why a call failed, as constants of the module."""

    def __init__(self, module: ir.Operation, source_name: str) -> None:
        self.text_type = ir.Type.parse("!llvm.ptr")
        self._module, self._source_name = module, source_name
        self._symbols: dict[str, str] = {}

    def placed(self, op: ir.Operation, cause: str) -> str:
        """An importer's assertion names its node already."""
        place = f"{location_of(op, self._source_name)}: "
        return place + cause.removeprefix(place)

    def address(self, text: str) -> ir.Value:
        """At the insertion point."""
        if text not in self._symbols:
            name, data = f"tilestep_failure_{len(self._symbols)}", c_string(text)
            kind = ir.Type.parse(f"!llvm.array<{len(data)} x i8>")
            private = ir.Attribute.parse("#llvm.linkage<private>")
            with ir.InsertionPoint(self._module.regions[0].blocks[0]):
                llvm.GlobalOp(kind, name, private, constant=True, value=ir.StringAttr.get(data))
            self._symbols[text] = name
        return llvm.AddressOfOp(self.text_type, self._symbols[text]).result

    def complete_assertions(self) -> None:
        """Guards divisions and names each assertion's place, before equal ops share code."""
        for op in every_op(self._module):
            if op.name == "cf.assert":
                op.attributes["msg"] = ir.StringAttr.get(self.placed(op, _message(op)))
            elif op.name in _SIGNED + _UNSIGNED:
                self._guard_division(op)

    def replace_assertions(self) -> None:
        word, flag = ir.IntegerType.get_signless(32), ir.IntegerType.get_signless(1)
        with ir.InsertionPoint(self._module.regions[0].blocks[0]):
            fail = func.FuncOp("tilestep_fail", ([word, self.text_type], []), visibility="private")
        fail.attributes["passthrough"] = ir.Attribute.parse('["noreturn", "cold"]')
        for op in [op for op in every_op(self._module) if op.name == "cf.assert"]:
            with ir.InsertionPoint(op):
                branch = scf.IfOp(arith.xori(op.operands[0], arith.constant(flag, 1)))
            with ir.InsertionPoint(branch.then_block):
                func.CallOp(fail, [arith.constant(word, BAD_SHAPE), self.address(_message(op))])
                scf.YieldOp([])
            op.erase()

    def _guard_division(self, op: ir.Operation) -> None:
        """x86 traps on a divisor of 0, and on the least integer divided by -1."""
        dividend, divisor = op.operands
        kind = divisor.type
        if isinstance(kind, ir.VectorType) or (constant_of(divisor) or 0) > 0:
            return
        with ir.InsertionPoint(op):
            cf.AssertOp(_differs(divisor, 0), self.placed(op, "an integer is divided by zero"))
            if op.name in _SIGNED:
                least = -1 << (kind.width if isinstance(kind, ir.IntegerType) else 64) - 1
                fits = arith.ori(_differs(dividend, least), _differs(divisor, -1))
                cf.AssertOp(fits, self.placed(op, "an integer's quotient is out of range"))


def _message(assertion: ir.Operation) -> str:
    return str(assertion.attributes["msg"].value_bytes.decode(errors="replace"))


def _differs(value: ir.Value, number: int) -> ir.Value:
    return arith.cmpi(arith.CmpIPredicate.ne, value, arith.constant(value.type, number))
