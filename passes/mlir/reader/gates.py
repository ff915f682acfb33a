"""Which elementwise ops become kernels though they lie in a loop."""

from mlir import ir

from tilestep.passes.mlir.reader.access import is_ranked, is_structured, operations_in

_COSTLY = "math.exp", "math.tanh", "math.roundeven"


def is_gate(op: ir.Operation) -> bool:
    """In a recurrent layer, LLVM would call the C library for each element of such an op."""
    if not (is_structured(op) and all(is_ranked(x) and x.type.rank for x in op.results)):
        return False
    return any(inner.name in _COSTLY for inner in operations_in(op))
