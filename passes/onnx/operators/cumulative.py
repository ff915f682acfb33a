"""Running sums and products."""

from functools import partial, reduce

import numpy as np

from tilestep.passes.onnx.language.elements import F64, I64, arithmetic_type, is_float
from tilestep.passes.onnx.language.scalars import Scalar, Size, apply, cast, lift
from tilestep.passes.onnx.language.statements import Buffer, Variable, each, each_position
from tilestep.passes.onnx.language.tensors import MOST_LISTED, Tensor, listed
from tilestep.passes.onnx.language.views import replaced
from tilestep.passes.onnx.node import OnnxNode, axis_of, known_integer, operator


@operator("CumSum", "CumProd")
def cumulative(node: OnnxNode) -> Tensor:
    """Floats are summed in f64, so that the error does not grow with the length."""
    x, operation = node[0], "add" if node.kind == "CumSum" else "multiply"
    axis = axis_of(known_integer(cast(node[1].only(), I64), "axis"), x.rank)
    is_exclusive, is_reversed = (bool(node.get(name, 0)) for name in ("exclusive", "reverse"))
    wide, size, inner = F64 if is_float(x.dtype) else x.dtype, x.shape[axis], x.shape[axis + 1 :]
    neutral = lift(int(operation == "multiply"), wide)

    def in_order(i: Size) -> Size:
        return size - 1 - i if is_reversed else i

    def known_total(at: tuple[int, ...]) -> Scalar:
        count = known_integer(in_order(at[axis]), "size") + (not is_exclusive)
        terms = (cast(x[replaced(at, axis, in_order(i))], wide) for i in range(count))
        return reduce(partial(apply, operation), terms, neutral)

    if x.known is not None and x.known.size <= MOST_LISTED:  # it may be shape arithmetic
        return listed(list(map(known_total, np.ndindex(x.known.shape))), x.dtype, x.known.shape)

    y, totals = Buffer(x.shape, x.dtype), Buffer(inner, wide)

    def step(before: Scalar, *at: Size) -> Scalar:
        after = apply(operation, before, cast(x[at], wide))
        y[at] = cast(before if is_exclusive else after, arithmetic_type(x.dtype))
        return after

    with each_position(x.shape[:axis]) as outer:
        if inner:
            with each_position(inner) as at:
                totals[at] = neutral
            with each(size) as i, each_position(inner) as at:
                totals[at] = step(totals[at], *outer, in_order(i), *at)
        else:
            total = Variable(neutral)
            with each(size) as i:
                total.set(step(total.value, *outer, in_order(i)))
    return y.finished()
