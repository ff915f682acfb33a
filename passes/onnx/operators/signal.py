"""Fourier transforms. A short one is a product with its matrix, which is tuned as any other."""

import math
from collections.abc import Sequence

import numpy as np

from tilestep.passes.onnx.language.broadcasting import added
from tilestep.passes.onnx.language.elements import F64, arithmetic_type
from tilestep.passes.onnx.language.folding import evaluate
from tilestep.passes.onnx.language.fourier import Complex, transform
from tilestep.passes.onnx.language.loops import compute, new_axis
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    equal,
    lift,
    minimum,
    product,
    settled,
    where,
)
from tilestep.passes.onnx.language.statements import Buffer
from tilestep.passes.onnx.language.tensors import Tensor, bounded, conform, constant, require
from tilestep.passes.onnx.language.views import cut, move_axis, reshape
from tilestep.passes.onnx.node import OnnxNode, axis_of, known_integer, operator, sizes_in
from tilestep.passes.onnx.operators.products import matmul

# Of a matrix. Passes take about four times as long for a length that is no power of two.
_MOST_ENTRIES, _MOST_OTHER_ENTRIES = 1 << 16, 1 << 18


def _transform(x: Tensor, length: Size, *, is_one_sided: bool, is_inverse: bool) -> Tensor:
    """Along the last axis but one. The last holds a real part, and maybe an imaginary one."""
    is_real_result, half = is_one_sided and is_inverse, length // 2 + 1
    *rows, count, parts = x.shape
    require((lift(parts) > 0) & (parts <= 2), "its last axis is neither real nor complex")
    require(length > 0, "its length is not positive")
    used = settled(minimum(count, half if is_real_result else length))
    results = [half if is_one_sided and not is_inverse else length, 1 if is_real_result else 2]
    way = _by_matrix if _is_short(length, product([used, parts, *results])) else _by_passes
    samples = reshape(cut(x, x.rank - 2, 0, used), [product(rows), used, parts])
    return reshape(way(samples, length, results, is_inverse=is_inverse), [*rows, *results])


def _is_short(length: Size, entries: Size) -> bool:
    if not (isinstance(length, int) and isinstance(entries, int)):
        return False
    return entries <= (_MOST_ENTRIES if length.bit_count() == 1 else _MOST_OTHER_ENTRIES)


def _weight(i: Scalar, length: Size, results: Sequence[Size], *, is_inverse: bool) -> Scalar:
    """Of a sample. For a real result, a frequency that has a mirror image stands for both."""
    weight = where((i > 0) & (2 * i < length) & (results[1] == 1), lift(2, F64), 1)
    return weight / cast(length, F64) if is_inverse else weight


def _by_matrix(x: Tensor, length: Size, results: Sequence[Size], *, is_inverse: bool) -> Tensor:
    def entry(i: Scalar, part: Scalar, k: Scalar, out: Scalar) -> Scalar:
        turns = cast(i * k % length, F64) / cast(length, F64) * (1 if is_inverse else -1)
        value = apply("cos", (turns + cast(part - out, F64) / 4) * (2 * math.pi))
        return value * _weight(i, length, results, is_inverse=is_inverse)

    sizes = [known_integer(size, "size") for size in (*x.shape[1:], *results)]
    axes = list(map(new_axis, sizes))
    entries = evaluate(entry(*axes), axes, sizes).astype(arithmetic_type(x.dtype))
    whole, depth, lean = known_integer(length, "length"), product(x.shape[1:]), None
    if sizes[1] == 1 and not is_inverse and whole.bit_count() > 1:
        # PyTorch gives a negative real bin the phase +π. Its exports do so only if the imaginary
        # part is above 0. At such lengths ONNX Runtime's is noise, so ours may be a tiny constant.
        is_zero = np.outer(2 * np.arange(sizes[2]) % whole == 0, [False, True])
        entries[..., is_zero] = 0
        lean = constant(is_zero.ravel() * np.finfo(entries.dtype).tiny ** 0.8, entries.dtype)
    matrix = reshape(constant(entries), [depth, product(results)])
    return added(matmul(reshape(x, [x.shape[0], depth]), matrix), lean)


def _by_passes(x: Tensor, length: Size, results: Sequence[Size], *, is_inverse: bool) -> Tensor:
    """The inverse transform is the forward one between two conjugations."""
    (rows, used, parts), dtype = x.shape, arithmetic_type(x.dtype)
    y = Buffer([rows, *results], dtype)

    def read(row: Scalar, i: Scalar) -> Complex:
        value = Complex(x[row, i, 0], where(equal(parts, 2), x[row, i, parts - 1], 0))
        weight = cast(_weight(i, length, results, is_inverse=is_inverse), dtype)
        return value.conjugate().mapped(lambda part: part * weight) if is_inverse else value

    def write(row: Scalar, k: Scalar, value: Complex) -> None:
        y[row, k, 0] = value.real
        if results[1] == 2:
            y[row, k, 1] = -value.imaginary if is_inverse else value.imaginary

    transform(rows, length, (used, results[0]), dtype, read, write)
    return y.finished()


@operator("DFT")
def fourier(node: OnnxNode) -> Tensor:
    x, given = node[0], node.optional(1)
    (axis,) = node.integers("axis", 2) or [1 if node.opset < 20 else -2]
    axis = axis_of(axis, x.rank)
    is_one_sided, is_inverse = (bool(node.get(name, 0)) for name in ("onesided", "inverse"))
    usual = 2 * (x.shape[axis] - 1) if is_one_sided and is_inverse else x.shape[axis]
    length = usual if given is None else settled(bounded(lift(sizes_in(given)[0])))
    moved = move_axis(x, axis, x.rank - 2)
    y = _transform(moved, length, is_one_sided=is_one_sided, is_inverse=is_inverse)
    return move_axis(y, x.rank - 2, axis)


@operator("STFT")
def short_time_fourier(node: OnnxNode) -> Tensor:
    x, (step,), window, given = node[0], sizes_in(node[1]), node.optional(2), node.optional(3)
    x = x if x.rank == 3 else reshape(x, [*x.shape, 1])
    length = sizes_in(given)[0] if given else window.size if window else x.shape[1]
    window = window and conform(window, [length], "its window is not as long as its frames")
    require((lift(step) > 0) & (length <= x.shape[1]), "its signal is shorter than a frame")

    def sample(n: Scalar, frame: Scalar, i: Scalar, part: Scalar) -> Scalar:
        value = x[n, frame * step + i, part]
        return value if window is None else value * window[i]

    frames = compute([x.shape[0], (x.shape[1] - length) // step + 1, length, x.shape[2]], sample)
    return _transform(frames, length, is_one_sided=bool(node.get("onesided", 1)), is_inverse=False)
