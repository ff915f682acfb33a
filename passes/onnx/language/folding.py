"""Evaluates a scalar expression in NumPy, over all values of its axes at once."""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from tilestep.passes.onnx.language.elements import OPERATIONS, Refusal
from tilestep.passes.onnx.language.scalars import Scalar
from tilestep.schedules.elements import Array

_SAMPLES = 1 << 13
_SMALL, _LARGE = 4, 1 << 16


def evaluate(expression: Scalar, axes: Sequence[Scalar], extents: Sequence[int]) -> Array:
    """One dimension an axis. Along one that it does not use, the result is not copied."""
    values = dict(zip((axis.key for axis in axes), np.indices(extents, sparse=True), strict=True))
    return np.broadcast_to(_evaluate(expression, values), extents)


def _evaluate(expression: Scalar, leaves: Mapping[bytes, Array]) -> Array:
    """`leaves` holds, by key, the values of all that is not constant in it."""
    values = dict(leaves)

    def value_of(part: Scalar) -> Array:
        if part.key not in values:
            result = _step(part, [value_of(arg) for arg in part.args])
            values[part.key] = np.asarray(result).astype(part.dtype, copy=False)
        return values[part.key]

    with np.errstate(all="ignore"):
        return value_of(expression)


def may_differ(a: Scalar, b: Scalar) -> bool:
    """Tries two sizes on many values. `max(n - 5, 0) + min(n, 5)` and `n` never differ.

    That is no proof, so a call still compares them.
    """
    unknowns = {part.key: part for size in (a, b) for part in size.walk() if part.tensor}
    if any(part.op in ("load", "axis", "checked") for size in (a, b) for part in size.walk()):
        return True
    rng, values = np.random.default_rng(0), {}
    for key, part in unknowns.items():
        least = int(part.literal[0] > 0)  # only a batch is empty in earnest
        small, large = (rng.integers(least, most, _SAMPLES) for most in (_SMALL, _LARGE))
        counted = np.arange(_SAMPLES) + least
        mixed = np.where(rng.random(_SAMPLES) < 0.5, small, large)
        values[key] = np.concatenate([counted, small, mixed])
    left, right = (_evaluate(size, values) for size in (a, b))
    return bool((left != right).any())


def _step(part: Scalar, args: list[Array]) -> object:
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
