"""Weights of a few bits with a scale for each block. They stay packed for products and lookups."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tilestep.passes.mlir.reader.blockwise import MAY_ROUND
from tilestep.passes.onnx.language.broadcasting import added, astype
from tilestep.passes.onnx.language.elements import F32, I8, U8, Refusal
from tilestep.passes.onnx.language.loops import compute
from tilestep.passes.onnx.language.origins import Blockwise
from tilestep.passes.onnx.language.scalars import Scalar, Size, apply, cast, ceil_divide
from tilestep.passes.onnx.language.tensors import Tensor, conform, constant, empty
from tilestep.passes.onnx.language.views import replaced, reshape, transpose
from tilestep.passes.onnx.language.writer import current_writer
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, Operator, axis_of, operator
from tilestep.passes.onnx.operators.bytes import widened
from tilestep.passes.onnx.operators.gathers import position
from tilestep.passes.onnx.operators.on_steps import Outputs, wraps
from tilestep.passes.onnx.operators.products import matmul
from tilestep.schedules.elements import Array

_IN_BYTES = 4  # the accuracy level that lets a product round its input to bytes


def _in_place(weights: Blockwise, *, may_round: bool = False) -> Tensor:
    """A matrix as the one op that a product's kernel does by itself: see `reader/blockwise.py`."""
    shift = 128 * (weights.steps.dtype == U8)
    steps = (weights.steps - weights.steps.dtype.type(shift)).view(I8)
    zeros = np.broadcast_to(weights.zeros.astype(F32) - shift, weights.scales.shape)
    operands = [constant(each) for each in (steps, zeros, weights.scales.astype(F32))]
    writer, result, blocked = current_writer(), empty(steps.shape, F32), ["i", "j"]
    blocked[weights.axis] += f" floordiv {weights.block}"
    orders = "i, j", ", ".join(blocked), ", ".join(blocked), "i, j"
    maps = ", ".join(f"affine_map<(i, j) -> ({order})>" for order in orders)
    values, kinds = (", ".join(getattr(x, n) for x in operands) for n in ("value", "type"))
    mark = f"attrs = {{{MAY_ROUND}}}" * may_round
    text = f"""linalg.generic
{{indexing_maps = [{maps}], iterator_types = ["parallel", "parallel"]}}
ins({values} : {kinds}) outs({result.value} : {result.type}) {mark} {{
^bb0(%step: i8, %zero: f32, %scale: f32, %unused: f32):
%wide = arith.sitofp %step : i8 to f32
%centred = arith.subf %wide, %zero : f32
%weight = arith.mulf %centred, %scale : f32
linalg.yield %weight : f32
}} -> {result.type}"""
    return Tensor(steps.shape, F32, writer.emit(text))


@wraps("MatMul", "Gemm")
def _product(node: OnnxNode, plain: Operator) -> Outputs:
    weights = node[1]
    if not isinstance(weights.origin, Blockwise) or weights.rank != 2:
        return plain(node)
    return plain(replace(node, inputs=[node[0], _in_place(weights.origin), *node.inputs[2:]]))


def _fields_of(x: Tensor, bits: int) -> Callable[..., Scalar]:
    """Reads numbers that lie side by side in the bytes of the last axis."""
    if x.dtype != U8 or bits == 8:
        return lambda *at: x[at]
    count = 8 // bits
    return lambda *at: (
        apply("shift_right", x[(*at[:-1], at[-1] // count)], cast(at[-1] % count * bits, U8))
        & (2**bits - 1)
    )


def _unpacked(rows: Array, bits: int, count: int) -> Array:
    if rows.dtype == U8 and bits < 8:
        fields = rows[..., None] >> np.arange(0, 8, bits, dtype=U8) & np.uint8(2**bits - 1)
        rows = fields.reshape(len(rows), -1)
    if rows.shape[1] < count:
        raise Refusal("its weights or zero points are fewer than its attributes say")
    return rows[:, :count]


@operator("MatMulNBits", domain=MICROSOFT)
def product_with_packed_weights(node: OnnxNode) -> Tensor:
    depth, columns, block = node.get("K"), node.get("N"), node.get("block_size")
    bits, blocks = node.choice("bits", 4, 8, 2), -(-depth // block)
    if node.optional(4) is not None:
        raise Refusal("its input g_idx is not supported")
    given = node.optional(3) or constant(np.full((columns, blocks), 2 ** (bits - 1), F32))
    stored, zeros = (reshape(x, [columns, x.size // columns]) for x in (node[1], given))
    scales, level = reshape(node[2], [columns, blocks]), node.get("accuracy_level", 0)
    if stored.array is not None and zeros.array is not None and scales.array is not None:
        parts = _unpacked(stored.array, bits, depth), _unpacked(zeros.array, bits, blocks)
        weights = _in_place(Blockwise(*parts, scales.array, block, 1), may_round=level == _IN_BYTES)
    else:
        weights = compute([columns, depth], _reader(stored, zeros, scales, bits, 1, block))
    return added(matmul(node[0], transpose(weights, [1, 0])), node.optional(5))


def _looked_up(
    table: Callable[..., Scalar], shape: Sequence[Size], axis: int, indices: Tensor
) -> Tensor:
    def element(*at: Scalar) -> Scalar:
        row = position(indices[at[axis : axis + indices.rank]], shape[axis])
        return table(*at[:axis], row, *at[axis + indices.rank :])

    return compute(replaced(shape, axis, *indices.shape), element)


def _reader(
    steps: Tensor, zeros: Tensor, scales: Tensor, bits: int, axis: int, block: int
) -> Callable[..., Scalar]:
    step, zero = _fields_of(steps, bits), _fields_of(zeros, bits)

    def read(*at: Scalar) -> Scalar:
        own = replaced(at, axis, at[axis] // block)
        return (cast(step(*at), F32) - cast(zero(*own), F32)) * scales[own]

    return read


@wraps("Gather")
def _rows_of_blocks(node: OnnxNode, plain: Operator) -> Outputs:
    if not isinstance(table := node[0].origin, Blockwise):
        return plain(node)
    zeros = np.broadcast_to(table.zeros, table.scales.shape)
    steps, zero, scales = map(constant, (table.steps, zeros, table.scales))
    read = _reader(steps, zero, scales, 8, table.axis, table.block)
    return astype(_looked_up(read, steps.shape, node.axis(steps.rank, 0), node[1]), node[0].dtype)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_of_blocks(node: OnnxNode) -> Tensor:
    """Unsigned bytes hold several numbers each. The narrow types hold one."""
    steps, scales, given = widened(node[0]), node[2], node.optional(3)
    bits, block = node.choice("bits", 4, 8, 2), node.get("block_size", 128)
    along = axis_of(node.get("quantize_axis", 1), steps.rank, "quantize_axis")
    count = 8 // bits if steps.dtype == U8 else 1
    whole = [*steps.shape[:-1], steps.shape[-1] * count]
    shape = replaced(whole, along, ceil_divide(whole[along], block))
    scales = conform(scales, shape, "its scales do not fit its attribute block_size")
    if given is None:
        zeros = compute(shape, lambda *_: 2 ** (bits - 1) * (steps.dtype == U8), F32)
    else:
        packed = [*shape[:-1], ceil_divide(shape[-1], count)]
        zeros = conform(widened(given), packed, "its zero points do not fit its scales")
    read = _reader(steps, zeros, scales, bits, along, block)
    axis = node.axis(steps.rank, 0, "gather_axis")
    return astype(_looked_up(read, whole, axis, node[1]), scales.dtype)
