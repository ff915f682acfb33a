"""Reductions along axes."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from tilestep.passes.onnx.language.broadcasting import astype, pointwise
from tilestep.passes.onnx.language.control import branch
from tilestep.passes.onnx.language.elements import F64, is_float
from tilestep.passes.onnx.language.loops import holds_for_all, reduce
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    apply,
    cast,
    equal,
    product,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, require
from tilestep.passes.onnx.language.views import replaced, reshape
from tilestep.passes.onnx.node import OnnxNode, operator
from tilestep.passes.onnx.operators.arithmetic import FUNCTIONS
from tilestep.passes.onnx.operators.shapes import marked_axes, without_axes

Marks = Sequence[Scalar | bool]  # for each axis, whether it is reduced
_Term = Callable[[Scalar], Operand]


def marks_of(axes: Collection[int], rank: int) -> Marks:
    return [axis in axes for axis in range(rank)]


def reduced(operation: str, x: Tensor, marks: Marks, term: _Term = lambda value: value) -> Tensor:
    """The reduced axes stay, with size 1."""
    shape = [where(mark, 1, size) for mark, size in zip(marks, x.shape, strict=True)]
    inner = [axis for axis, mark in enumerate(marks) if mark != 0]

    def element(*at: Scalar) -> Operand:
        place = list(at[: x.rank])
        for axis, i in zip(inner, at[x.rank :], strict=True):
            place[axis] = where(marks[axis], i, place[axis])
        return term(x[place])

    if not inner:
        return pointwise(term, x)
    return reduce(operation, shape, [where(marks[a], x.shape[a], 1) for a in inner], element)


def mean(x: Tensor, marks: Marks, term: _Term = lambda value: value) -> Tensor:
    count = product([where(mark, size, 1) for mark, size in zip(marks, x.shape, strict=True)])
    return pointwise(lambda value: value / cast(count, value.dtype), reduced("add", x, marks, term))


def _real(value: Scalar) -> Scalar:
    return value if is_float(value.dtype) else cast(value, F64)


def _then(name: str, x: Tensor) -> Tensor:
    return pointwise(lambda value: apply(name, _real(value)), x)


def _log_sum_exp(x: Tensor, marks: Marks) -> Tensor:
    largest = reduced("maximum", x, marks, _real)
    shift = pointwise(lambda top: where(apply("abs", top) < np.inf, top, 0), largest)
    powers = pointwise(lambda value, top: apply("exp", _real(value) - top), x, shift)
    return pointwise(lambda s, top: apply("log", s) + top, reduced("add", powers, marks), shift)


_REDUCTIONS: dict[str, Callable[[Tensor, Marks], Tensor]] = {
    "ReduceSum": lambda x, marks: reduced("add", x, marks),
    "ReduceProd": lambda x, marks: reduced("multiply", x, marks),
    "ReduceMax": lambda x, marks: reduced("maximum", x, marks),
    "ReduceMin": lambda x, marks: reduced("minimum", x, marks),
    "ReduceMean": mean,
    "ReduceSumSquare": lambda x, marks: reduced("add", x, marks, lambda v: v * v),
    "ReduceL1": lambda x, marks: reduced("add", x, marks, FUNCTIONS["Abs"]),
    "ReduceL2": lambda x, marks: _then("sqrt", reduced("add", x, marks, lambda v: v * v)),
    "ReduceLogSum": lambda x, marks: _then("log", reduced("add", x, marks)),
    "ReduceLogSumExp": _log_sum_exp,
}


def reduce_as(kind: str, node: OnnxNode, x: Tensor, axes: Sequence[Size] | None) -> Tensor:
    is_noop = node.get("noop_with_empty_axes", 0)
    axes = axes or ([] if is_noop else range(x.rank))
    result = astype(_REDUCTIONS[kind](x, marked_axes(axes, x.rank)), x.dtype)
    return result if node.get("keepdims", 1) else without_axes(result, axes)


@operator(*_REDUCTIONS)
def reduction(node: OnnxNode) -> Tensor:
    return reduce_as(node.kind, node, node[0], node.sizes("axes", 1))


def position_of_extreme(x: Tensor, axis: int, operation: str, *, takes_last: bool) -> Tensor:
    """The axis stays. As in ONNX Runtime, a NaN is passed over unless it comes first."""
    marks = marks_of([axis], x.rank)
    extreme = rough = reduced(operation, x, marks)
    if is_float(x.dtype):
        # Only the reduction that keeps a NaN has a kernel.
        careful = "greatest_number" if operation == "maximum" else "least_number"
        has_numbers = holds_for_all(rough, lambda value: equal(value, value))
        (extreme,) = branch(has_numbers, lambda: [rough], lambda: [reduced(careful, x, marks)])

    def candidate(*at: Scalar) -> Scalar:
        first, value = (x[replaced(at[:-1], axis, i)] for i in (0, at[-1]))
        is_found = equal(value, extreme[at[:-1]])
        if is_float(x.dtype):
            is_found = where(equal(first, first), is_found, equal(at[-1], 0))
        return where(is_found, at[-1], 0 if takes_last else x.shape[axis] - 1)

    return reduce("maximum" if takes_last else "minimum", rough.shape, [x.shape[axis]], candidate)


@operator("ArgMax", "ArgMin")
def arg_extreme(node: OnnxNode) -> Tensor:
    x, operation = node[0], "maximum" if node.kind == "ArgMax" else "minimum"
    axis, takes_last = node.axis(x.rank, 0), bool(node.get("select_last_index", 0))
    require(x.shape[axis] > 0, "its axis is empty")
    found = position_of_extreme(x, axis, operation, takes_last=takes_last)
    return found if node.get("keepdims", 1) else reshape(found, replaced(x.shape, axis))
