"""Element types, under their MLIR names, and the accuracy promised for each."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i64": np.dtype(np.int64),
    "i32": np.dtype(np.int32),
    "i16": np.dtype(np.int16),
    "i8": np.dtype(np.int8),
    "i1": np.dtype(np.bool_),
    "index": np.dtype(np.int64),
}

# Relative to the largest output. The 16-bit bounds allow a few roundings of the stored result.
_FLOAT_BOUNDS = {"f64": 1e-12, "f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}


def is_float(element: str) -> bool:
    return element in _FLOAT_BOUNDS


def size_of(element: str) -> int:
    return DTYPES[element].itemsize


def error_bound(element: str) -> float:
    """The largest error allowed, as a share of the largest output. Integers are exact."""
    return _FLOAT_BOUNDS.get(element, 0.0)


def compute_type(element: str) -> str:
    """The type in which sums of `element` are kept. Narrow integers wrap the same in 32 bits."""
    if is_float(element):
        return "f64" if element == "f64" else "f32"
    return "i64" if size_of(element) == 8 else "i32"
