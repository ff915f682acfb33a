"""Weights of 4 bits that number the entries of a table, as bitsandbytes stores them."""

import numpy as np

from tilestep.passes.onnx.language.elements import F32, U8, Refusal
from tilestep.passes.onnx.language.tensors import Tensor, constant
from tilestep.passes.onnx.node import MICROSOFT, OnnxNode, operator
from tilestep.passes.onnx.operators.products import matmul

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
_TABLES = np.array([[*_FP4, *-_FP4], _NF4], F32)


@operator("MatMulBnb4", domain=MICROSOFT)
def product_with_coded_weights(node: OnnxNode) -> Tensor:
    """The weights are widened once, here. Their blocks run on from one row into the next."""
    node.ignore("training_mode")
    node.choice("transB", 1)
    depth, columns, block = node.get("K"), node.get("N"), node.get("block_size")
    table, codes, scales = _TABLES[node.choice("quant_type", 1, 0)], node[1].array, node[2].array
    if codes is None or scales is None or codes.dtype != U8:
        raise Refusal("its weights must be constant bytes, and its scales constants")
    count = depth * columns
    if min(depth, columns, block) < 1 or count > min(2 * codes.size, block * scales.size):
        raise Refusal("its weights or scales are fewer than its attributes say")
    values = table[np.stack([codes >> 4, codes & 15], -1).ravel()[:count]]
    weights = values * np.repeat(scales, min(block, count))[:count]
    return matmul(node[0], constant(weights.reshape(columns, depth).T, node[0].dtype))
