"""Networks that are small enough to tune in a test."""

import numpy as np
from onnx import numpy_helper
from onnx_support import parse_model

from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of


def with_weights(text, **shapes):
    model, rng = parse_model(text), np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    return model


def chain(length=3):
    """Pointwise layers that all differ."""
    layers = "\n".join(f"x{i + 1} = Conv(x{i}, w{i})" for i in range(length))
    head = f"chain (float[1,8,8,8] x0) => (float[1,{8 * length + 8},8,8] x{length})"
    shapes = {f"w{i}": (8 * i + 16, 8 * i + 8, 1, 1) for i in range(length)}
    return with_weights(f"{head} {{ {layers} }}", **shapes)


def branching(batch=1):
    """It has a residual, a concatenation, a pooling, a resize, and results of 3 to 128 channels."""
    text = f"""branching (float[{batch},3,12,12] x) => (float[{batch},5] y)
        <float[4] twice = {{1, 1, 2, 2}}> {{
        a = Conv <pads = [1, 1, 1, 1]> (x, wa, ba)
        b = Conv(a, wb)
        c = Relu(b)
        d = Conv <pads = [1, 1, 1, 1], group = 128> (c, wd)
        e = Conv(d, we)
        f = Add(e, c)
        g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
        h = Conv(g, wh)
        i = Resize <mode = "nearest"> (h, , twice)
        j = Concat <axis = 1> (i, a)
        k = Conv <strides = [3, 3]> (j, wk)
        l = Flatten(k)
        y = MatMul(l, wy)
    }}"""
    shapes = {"wa": (8, 3, 3, 3), "ba": (8,), "wb": (128, 8, 1, 1), "wd": (128, 1, 3, 3)}
    shapes |= {"we": (128, 128, 1, 1), "wh": (3, 128, 1, 1), "wk": (8, 11, 3, 3), "wy": (128, 5)}
    return with_weights(text, **shapes)


def network_for(model, threads=1, is_whole=True):
    options = Options(threads=threads)
    return network_of(read_input(model, options), options, is_whole)
