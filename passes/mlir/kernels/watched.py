"""A result whose range is noted as it is stored, by two instructions a vector.

As a signed integer, the greatest float is the largest positive one. As an unsigned integer, it is
the largest negative one. A NaN outranks both.

Each routine keeps its own ends in registers, and compares them with the shared ones as it returns.
They seldom lie further out, so threads seldom write to that cache line.
"""

from dataclasses import KW_ONLY, dataclass

from mlir import ir
from mlir.dialects import arith, llvm, memref

from tilestep.passes.mlir.kernels.arithmetic import first, lanes_of, reduced
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Value,
    Values,
    constant,
    current_frame,
    once_a_call,
    op,
    type_of,
    value_of,
    when,
)
from tilestep.passes.mlir.kernels.view import View

_SIGN = -(2**31)


def no_ends(lanes: int) -> Values:
    """The bits of the two zeros."""
    return [constant(bits, "i32", lanes) for bits in (0, _SIGN)]


def wider(ends: Values, value: Value) -> Values:
    bits = op("arith.bitcast", ends[0].type, value)
    return [arith.maxsi(ends[0], bits), arith.maxui(ends[1], bits)]


def distances(ends: Values) -> Values:
    """The bits of how far they lie from zero, which are in the order of those floats."""
    return [ends[0], arith.xori(ends[1], constant(_SIGN, "i32", lanes_of(ends[1])))]


@dataclass(frozen=True, eq=False)
class Watched(View):
    """Only routines may store to it, and only values that stay."""

    _: KW_ONLY
    ends: View  # two `distances`

    def store(self, vector: Value, axis: str, valid: Ix) -> None:
        super().store(vector, axis, valid)
        self.note(vector, valid)

    def note(self, vector: Value, valid: Ix) -> None:
        cells = self._cells(lanes := lanes_of(vector))
        kept = vector if valid == lanes else first(vector, valid, 0)
        for cell, end in zip(cells, wider(self._own(lanes), kept), strict=True):
            llvm.store(end, cell)

    def _own(self, lanes: int) -> Values:
        return [llvm.load(type_of("i32", lanes), cell) for cell in self._cells(lanes)]

    def _cells(self, lanes: int) -> Values:
        """LLVM turns them into registers."""
        frame, keys = current_frame(), [(side, "end", lanes) for side in ("above", "below")]
        if keys[0] not in frame.constants:
            pointer, one = ir.Type.parse("!llvm.ptr"), constant(1, "i32")
            for key, zero in zip(keys, no_ends(lanes), strict=True):
                with once_a_call():
                    frame.constants[key] = llvm.alloca(pointer, one, zero.type)
                    llvm.store(zero, frame.constants[key])
            frame.endings.append(lambda: self._share(self._own(lanes)))
        return [frame.constants[key] for key in keys]

    def _share(self, ends: Values) -> None:
        for side, own in enumerate(distances(ends)):
            shared = self.ends + side
            known = op("vector.broadcast", own.type, shared.scalar())  # a stale one does no harm
            for _ in when(reduced("or", arith.cmpi(arith.CmpIPredicate.sgt, own, known))):
                place = shared.buffer, [value_of(shared.offset)]
                memref.atomic_rmw(arith.AtomicRMWKind.maxs, reduced("maxsi", own), *place)
