"""Gets the standard's result from ONNX Runtime, for the nodes on which it departs from that."""

from collections.abc import Callable
from fractions import Fraction
from math import ceil, floor
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tilestep.schedules.elements import Array

Inputs = dict[int, Array]  # by position

# For each: the positions of its operands of bytes with their zero points', and of the result's.
_INTEGER_PRODUCTS: dict[str, tuple[dict[int, int], int | None]] = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), ({0: 2, 3: 5}, 7)),
    **dict.fromkeys(("ConvInteger", "MatMulInteger"), ({0: 2, 1: 3}, None)),
    "QGemm": ({0: 2, 3: 5}, 8),
    "MatMulIntegerToFloat": ({0: 4, 1: 5}, None),
    "DynamicQuantizeMatMul": ({1: 3}, None),
}
_EXTREMES = {"MaxPool": 1, "GlobalMaxPool": 1, "ReduceMax": 1, "ReduceMin": -1}
_HALF = Fraction(1, 2)
_NEAREST: dict[bytes, Callable[[Fraction], int]] = {
    b"floor": floor,
    b"ceil": ceil,
    b"round_prefer_floor": lambda x: ceil(x - _HALF),
    b"round_prefer_ceil": lambda x: floor(x + _HALF),
}


def by_standard(
    node: onnx.NodeProto,
    inputs: Inputs,
    opset: int,
    run: Callable[[Inputs], list[Array]],
    *,
    may_round: bool = False,
) -> list[Array]:
    """It changes the node, which `run` then runs. If it `may_round`, as far as the node permits."""
    kind, given = node.op_type, {a.name: helper.get_attribute_value(a) for a in node.attribute}
    changed: dict[str, Any] = {"accuracy_level": None}  # which only permits less precision
    if may_round and given.get("accuracy_level") == 4:
        inputs[0] = _as_bytes(inputs[0], given["block_size"])
    if kind == "TopK":  # any order is right, so ours is
        changed["sorted"] = None
    if kind == "Slice" and 2 in inputs:  # it takes the largest end for the far side of a step back
        inputs[2] = inputs[2] - np.isin(inputs[2], (2**31 - 1, 2**63 - 1))
    is_same = given.get("auto_pad", b"").startswith(b"SAME") and "Transpose" not in kind
    if is_same and "dilations" in given:  # it pads as if there were no dilation
        weights = inputs.get(3 if kind == "QLinearConv" else 1, inputs[0])
        spans = (np.array(given.get("kernel_shape", weights.shape[2:])) - 1) * given["dilations"]
        pads = np.maximum(0, spans - (np.array(inputs[0].shape[2:]) - 1) % given.get("strides", 1))
        before = (pads + (given["auto_pad"] == b"SAME_LOWER")) // 2
        changed |= {"auto_pad": None, "ceil_mode": None, "pads": [*before, *pads - before]}
    kept = [each for each in node.attribute if each.name not in changed]
    del node.attribute[:]
    node.attribute.extend(kept + [helper.make_attribute(*x) for x in changed.items() if x[1]])

    if kind in _INTEGER_PRODUCTS:
        # Without VNNI, its sums of unsigned times signed bytes saturate. Adding 128 changes no sum.
        operands, result_zero = _INTEGER_PRODUCTS[kind]
        inputs = {zero: np.zeros((), inputs[at].dtype) for at, zero in operands.items()} | inputs
        moved = {at: np.asarray(x.view("u1") ^ 128) for at, x in inputs.items() if x.dtype == "i1"}
        (result,) = run(inputs | moved)
        return [(result ^ 128).view("i1") if result_zero in moved else result]
    if kind in _EXTREMES and (is_nan := inputs[0] != inputs[0]).any():  # it drops most NaNs
        has_nan = run(inputs | {0: is_nan.astype("f") * _EXTREMES[kind]})[0] != 0
        held, *places = run(inputs | {0: np.where(is_nan, np.inf * _EXTREMES[kind], inputs[0])})
        return [np.where(has_nan, np.nan, held), *places]
    results = run(inputs)
    if kind in ("Resize", "Upsample") and given.get("mode", b"nearest") == b"nearest":
        return [_nearest(given, inputs, opset, results[0])]
    return results


def _as_bytes(x: Array, block: int) -> Array:
    """Each block of the last axis, rounded to 127 steps of its largest magnitude."""
    largest = np.maximum.reduceat(np.abs(x.astype("d")), np.arange(0, x.shape[-1], block), -1)
    step = np.repeat(np.where(largest, largest, 1) / 127, block, -1)[..., : x.shape[-1]]
    return np.asarray(np.rint(x / step) * step, x.dtype)


def _nearest(given: dict[str, Any], inputs: Inputs, opset: int, theirs: Array) -> Array:
    """It finds the positions in f32, and so misses some ties."""
    x, scales = inputs[0], given.get("scales", inputs.get(1 if opset < 11 else 2, ()))
    mode = given.get("coordinate_transformation_mode", b"half_pixel").decode()
    if "crop" in mode or given.get("keep_aspect_ratio_policy", b"stretch") != b"stretch":
        return theirs
    for place, axis in enumerate(given.get("axes", range(x.ndim)) if theirs.size else ()):
        old, new = x.shape[axis], theirs.shape[axis]
        scale = Fraction(float(scales[place])) if len(scales) else Fraction(new, old)
        if len(scales) and np.float32(float(simple := scale.limit_denominator(2048))) == scale:
            scale = simple
        step, start = 1 / scale, _HALF / scale - _HALF
        pick = _NEAREST[given.get("nearest_mode", b"round_prefer_floor")]
        if opset < 11:
            start, pick = Fraction(0), ceil if scale < 1 else floor
        elif mode == "asymmetric" or (mode == "pytorch_half_pixel" and new == 1):
            start = Fraction(0)
        elif mode == "align_corners":
            step, start = Fraction(old - 1, max(1, new - 1)), Fraction(0)
        else:
            start += _HALF * ((old - new / scale) * ("symmetric" in mode) + ("for_nn" in mode))
        x = x.take([pick(start + i * step) for i in range(new)], axis, mode="clip")
    return x if theirs.size else theirs
