"""Fourier transforms, as products with their matrices."""

import math

from tilestep.passes.onnx.language.elements import F64, arithmetic_type
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.scalars import (
    Scalar,
    Size,
    apply,
    cast,
    lift,
    minimum,
    product,
    where,
)
from tilestep.passes.onnx.language.tensors import Tensor, conform, require
from tilestep.passes.onnx.language.views import cut, move_axis, reshape
from tilestep.passes.onnx.node import Node, axis_of, operator, sizes_in
from tilestep.passes.onnx.operators.products import matmul


def _transform(x: Tensor, length: Size, *, is_one_sided: bool, is_inverse: bool) -> Tensor:
    """Along the last axis but one. The last holds a real part, and maybe an imaginary one."""
    is_real_result, half = is_one_sided and is_inverse, length // 2 + 1
    *rows, count, parts = x.shape
    require((lift(parts) > 0) & (parts <= 2), "its last axis is neither real nor complex")
    used = minimum(count, half if is_real_result else length)
    results = [half if is_one_sided and not is_inverse else length, 1 if is_real_result else 2]

    def entry(i: Scalar, part: Scalar, k: Scalar, out: Scalar) -> Scalar:
        turns = cast(i * k % length, F64) / cast(length, F64) * (1 if is_inverse else -1)
        value = apply("cos", (turns + cast(part - out, F64) / 4) * (2 * math.pi))
        # A frequency that has a mirror image stands for both.
        value = where((i > 0) & (2 * i < length) & is_real_result, 2 * value, value)
        return value / cast(length, F64) if is_inverse else value

    matrix = compute([used, parts, *results], entry, arithmetic_type(x.dtype))
    samples = reshape(cut(x, x.rank - 2, 0, used), [product(rows), used * parts])
    return reshape(
        matmul(samples, reshape(matrix, [used * parts, product(results)])), [*rows, *results]
    )


@operator("DFT")
def fourier(node: Node) -> Tensor:
    x, given = node[0], node.optional(1)
    (axis,) = node.integers("axis", 2) or [1 if node.opset < 20 else -2]
    axis = axis_of(axis, x.rank)
    is_one_sided, is_inverse = (bool(node.get(name, 0)) for name in ("onesided", "inverse"))
    usual = 2 * (x.shape[axis] - 1) if is_one_sided and is_inverse else x.shape[axis]
    length = usual if given is None else sizes_in(given)[0]
    moved = move_axis(x, axis, x.rank - 2)
    y = _transform(moved, length, is_one_sided=is_one_sided, is_inverse=is_inverse)
    return move_axis(y, x.rank - 2, axis)


@operator("STFT")
def short_time_fourier(node: Node) -> Tensor:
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
