"""Element types, under their MLIR names, and the accuracy promised for each."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_NUMPY_NAMES = {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)} | {"bf16": "bfloat16"}
_NUMPY_NAMES |= {f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)} | {
    "i1": "bool",
    "index": "int64",
}
ELEMENTS = tuple(_NUMPY_NAMES)

# Relative to a channel's largest value. The 16-bit bounds allow a few roundings of the result.
_FLOAT_BOUNDS = {"f64": 1e-12, "f32": 1e-4, "f16": 4e-3, "bf16": 3e-2}
# So many equal terms, added one after another in f32, still keep that bound.
LONGEST_PLAIN_SUM = 4608


@cache
def dtype_of(element: str) -> np.dtype[Any]:
    if element == "bf16":
        import_module("ml_dtypes")  # which teaches NumPy the name, and takes most of a second
    return np.dtype(_NUMPY_NAMES[element])


def is_float(element: str) -> bool:
    return element in _FLOAT_BOUNDS


def size_of(element: str) -> int:
    return dtype_of(element).itemsize


def error_bound(element: str) -> float:
    """The largest error allowed, as a share of the channel's size. Integers are exact."""
    return _FLOAT_BOUNDS.get(element, 0.0)


def compute_type(element: str) -> str:
    """The type in which sums of `element` are kept. Narrow integers wrap the same in 32 bits."""
    if is_float(element):
        return "f64" if element == "f64" else "f32"
    return "i64" if size_of(element) == 8 else "i32"
