"""Tries symbolic sizes on many values, where their algebra cannot tell whether they are equal."""

import numpy as np

from tilestep.passes.onnx.language.folding import evaluate_with
from tilestep.passes.onnx.language.scalars import Scalar

_SAMPLES = 1 << 13
_SMALL, _LARGE = 4, 1 << 16


def may_differ(a: Scalar, b: Scalar) -> bool:
    """`max(n - 5, 0) + min(n, 5)` and `n` do not. That is no proof: a call still compares them."""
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
    left, right = (evaluate_with(size, values) for size in (a, b))
    return bool((left != right).any())
