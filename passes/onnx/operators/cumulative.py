"""Running sums and products."""

from functools import partial, reduce

import numpy as np

from tilestep.passes.onnx.language.elements import F64, I64, arithmetic_type, is_float
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    equal,
    lift,
    product,
    where,
)
from tilestep.passes.onnx.language.statements import Buffer, Variable, each, each_position, when
from tilestep.passes.onnx.language.tensors import MOST_LISTED, Tensor, listed
from tilestep.passes.onnx.language.views import replaced, reshape
from tilestep.passes.onnx.node import OnnxNode, axis_of, known_integer, operator
from tilestep.schedules.elements import LONGEST_PLAIN_SUM


@operator("CumSum", "CumProd")
def cumulative(node: OnnxNode) -> Tensor:
    """Floats are summed in f64, so that the error does not grow. Short columns need none."""
    x, operation = node[0], "add" if node.kind == "CumSum" else "multiply"
    axis = axis_of(known_integer(cast(node[1].only(), I64), "axis"), x.rank)
    is_exclusive, is_reversed = (bool(node.get(name, 0)) for name in ("exclusive", "reverse"))
    wide = F64 if is_float(x.dtype) else x.dtype
    size, width = x.shape[axis], product(x.shape[axis + 1 :])
    neutral = lift(int(operation == "multiply"), wide)

    def in_order(i: Size) -> Size:
        return size - 1 - i if is_reversed else i

    def known_total(at: tuple[int, ...]) -> Scalar:
        count = known_integer(in_order(at[axis]), "size") + (not is_exclusive)
        terms = (cast(x[replaced(at, axis, in_order(i))], wide) for i in range(count))
        return reduce(partial(apply, operation), terms, neutral)

    if x.known is not None and x.known.size <= MOST_LISTED:  # it may be shape arithmetic
        return listed(list(map(known_total, np.ndindex(x.known.shape))), x.dtype, x.known.shape)

    rows = reshape(x, [product(x.shape[:axis]), size, width])
    y = Buffer(rows.shape, x.dtype)

    def step(before: Scalar, row: Scalar, i: Scalar, column: Size) -> Scalar:
        at = row, in_order(i), column
        after = apply(operation, before, cast(rows[at], before.dtype))
        y[at] = cast(before if is_exclusive else after, arithmetic_type(x.dtype))
        return after

    if width == 1:
        with each(rows.shape[0]) as row:
            total = Variable(neutral)
            with each(size) as i:
                total.set(step(total.value, row, i, 0))
    else:  # in one plain nest, whose rows or columns threads can share
        narrow, is_long = arithmetic_type(x.dtype), lift(size) > LONGEST_PLAIN_SUM
        for kind, applies in ((narrow, ~is_long), (wide, is_long)):
            totals = Buffer([where(applies, rows.shape[0], 0), width], kind)
            with when(applies), each_position(rows.shape) as (row, i, column):
                before = where(equal(i, 0), cast(neutral, kind), totals[row, column])
                totals[row, column] = step(before, row, i, column)
    return reshape(y.finished(), x.shape)
