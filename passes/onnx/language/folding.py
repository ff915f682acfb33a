"""Evaluates a scalar expression in NumPy, over all values of its axes at once."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from tilestep.passes.onnx.language.elements import OPERATIONS, Refusal
from tilestep.passes.onnx.language.scalars import Scalar
from tilestep.schedules.elements import Array


def evaluate(expression: Scalar, axes: Sequence[Scalar], extents: Sequence[int]) -> Array:
    """One dimension an axis. Along one that it does not use, the result is not copied."""
    values = dict(zip((axis.key for axis in axes), np.indices(extents, sparse=True), strict=True))
    return np.broadcast_to(evaluate_with(expression, values), extents)


def evaluate_with(expression: Scalar, leaves: Mapping[bytes, Array]) -> Array:
    """`leaves` holds, by key, the values of all that is not constant in it."""
    values = dict(leaves)

    def value_of(part: Scalar) -> Array:
        if part.key not in values:
            result = _step(part, [value_of(arg) for arg in part.args])
            values[part.key] = np.asarray(result).astype(part.dtype, copy=False)
        return values[part.key]

    with np.errstate(all="ignore"):
        return value_of(expression)


def _step(part: Scalar, args: list[Array]) -> Any:
    match part.op:
        case "constant":
            return part.literal
        case "load":
            return part.tensor.array[tuple(args)]
        case "product":
            return reduce(np.multiply, args, np.array(1))
        case "polynomial":
            return sum(n * term for n, term in zip(part.literal, args, strict=True))
        case "where":
            return np.where(*args)
        case "broadcast":
            return reduce(lambda a, b: np.where(a == 1, b, a), args)
        case "cast":
            return args[0]
        case "bitcast":
            return args[0].view(part.dtype)
        case "checked":
            if not args[1].all():
                raise Refusal(part.literal)
            return args[0]
    return OPERATIONS[part.op].evaluate(*args)
