"""TVM adds a sum term by term, which loses digits over a long one. These run in f64 instead."""

from math import inf, prod

import tvm
from tvm import relax

from tilestep.passes.tvm.expressions import Untranslatable, static_shape
from tilestep.schedules.elements import LONGEST_PLAIN_SUM

_REDUCTIONS = "sum", "mean", "variance", "std", *(f"nn.adaptive_avg_pool{n}d" for n in (1, 2, 3))
_ALONG_AN_AXIS = "nn.softmax", "nn.log_softmax"


def legalise_ops() -> tvm.transform.Pass:
    return relax.transform.LegalizeOps(
        {f"relax.{name}": _legalised for name in (*_REDUCTIONS, *_ALONG_AN_AXIS)}
    )


def _legalised(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr:
    if str(call.args[0].ty.dtype) != "float32" or _terms(call) <= LONGEST_PLAIN_SUM:
        return call.op.get_attr("FLegalize")(builder, call)
    wide = builder.emit(relax.op.astype(call.args[0], "float64"))
    return relax.op.astype(builder.emit(relax.Call(call.op, [wide], call.attrs)), "float32")


def _terms(call: relax.Call) -> float:
    try:
        source, result = static_shape(call.args[0]), static_shape(call)
    except Untranslatable:
        return inf
    if call.op.name.removeprefix("relax.") in _ALONG_AN_AXIS:
        return source[int(call.attrs.axis)]
    return prod(source) / max(1, prod(result))
