"""Each operator alone against ONNX Runtime, at static and at dynamic sizes."""

import argparse
import re
from functools import partial

import numpy as np
import onnx
import onnxruntime
from racing import race

import tilestep

RNG = np.random.default_rng(0)
SHAPE = 1, 32, 96, 96


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


INPUTS = {
    "x": noise(*SHAPE),
    "z": noise(*SHAPE),
    "p": RNG.uniform(0.01, 0.99, SHAPE).astype("f"),
    "d": RNG.standard_normal(SHAPE),
    "h": noise(*SHAPE).astype(np.float16),
    "i": RNG.integers(1, 96, SHAPE),
    "u": RNG.integers(0, 256, SHAPE, np.uint8),
    "b": RNG.random(SHAPE) < 0.5,
    "c": noise(32),
    "row": noise(96),
    "places": RNG.permutation(96)[:64],
    "planes": RNG.permutation(32)[:16],
    "pairs": np.stack([np.zeros(16, np.int64), RNG.permutation(32)[:16]], 1),
    "points": RNG.integers(0, SHAPE, (20000, 4)),
    "slabs": noise(16, 96, 96),
    "logits": noise(8, 32000),
    "tokens": RNG.integers(0, 96, 2048),
    "grid": RNG.uniform(-1, 1, (1, 96, 96, 2)).astype("f"),
    "theta": noise(1, 2, 3),
    "boxes": np.sort(RNG.uniform(0, 96, (100, 2, 2)), 1).reshape(100, 4).astype("f"),
    "images": np.zeros(100, np.int64),
    "filters": noise(32, 32, 3, 3),
    "offsets": noise(1, 18, 94, 94),
    "columns": noise(1, 72, 94 * 94),
    "angles": noise(1, 96, 48),
    "labels": RNG.integers(0, 32000, 8),
    "token": noise(1, 32, 1, 96),
    "lengths": RNG.integers(1, 33, 1),
    "long": noise(1, 500_000),
    "ends": np.int32([50, *RNG.integers(25, 51, 15)]),
    **{f"steps{n}x{width}": noise(50, n, width) for n in (1, 16) for width in (64, 256, 512)},
}
WEIGHTS = {}
CONSTANTS = """int64[8] pads = {0, 0, 1, 2, 0, 0, 1, 2}, float[4] twice = {1, 1, 2, 2},
    int64 two = {2}, int64 three = {3}, int64[4] repeats = {1, 1, 2, 2}, int64[1] five = {5},
    int64[1] last = {-1}, int64[1] before = {-1000}, int64[1] one = {1}, int64[1] many = {96},
    int64[1] second = {2}, float half = {0.5}, float power = {1.7}, uint8 zero = {128},
    float[2] flags = {0, 1}, int64[4] batch = {4, 32, 96, 96}, int64[2] sides = {96, 96},
    int64[2] taps = {3, 3}, float[4] less = {1, 1, 0.4, 0.4}, int64[4] wide = {1, 1, 384, 384},
    int64 ten = {10}"""
POOL = "kernel_shape = [2, 2], strides = [2, 2]"


def each(names, node):
    """The name of a case starts with its operator's, which `{}` stands for."""
    words, _, node = node.rpartition(": ")
    return {f"{name} {words}".strip(): node.format(name) for name in names.split()}


def recurrent(kind, batch, hidden, ways=1, options=""):
    """Over 50 steps. The sequences of a batch differ in length."""
    rows = {"RNN": 1, "GRU": 3}.get(kind, 4) * hidden
    own, more, domain = f"{kind}{hidden}x{ways}", "", ""
    weights = {name: noise(ways, rows, hidden) / hidden**0.5 for name in "wr"}
    if kind == "DynamicQuantizeLSTM":
        weights = {name: RNG.integers(-60, 60, (ways, hidden, rows), np.int8) for name in "wr"}
        weights |= {"s": np.full(ways, 0.03 / hidden**0.5, "f"), "z": np.zeros(ways, np.int8)}
        more, domain = ', "", "", ""' + f", s{own}, z{own}" * 2, "com.microsoft."
    weights["b"] = noise(ways, 2 * rows) / 10
    WEIGHTS.update({name + own: array for name, array in weights.items()})
    direction, lengths = "forward" if ways == 1 else "bidirectional", "ends" * (batch > 1) or '""'
    attributes = f'hidden_size = {hidden}, direction = "{direction}"{options}'
    inputs = f"steps{batch}x{hidden}, w{own}, r{own}, b{own}, {lengths}{more}"
    return {
        f"{kind} {batch} × {hidden}, {direction}": f"y = {domain}{kind}<{attributes}>({inputs})"
    }


CASES = {
    **each(
        "Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Gelu HardSigmoid HardSwish IsInf IsNaN "
        "LeakyRelu Mish Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh "
        "Softmax LogSoftmax Hardmax LpNormalization MeanVarianceNormalization Trilu Transpose "
        "GlobalAveragePool GlobalMaxPool GlobalLpPool ReduceSum ReduceMax",
        "y = {}(x)",
    ),
    **each("Acos Asin Atanh Log Reciprocal Sqrt", "y = {}(p)"),
    **each("Acosh", "above = Reciprocal(p) y = {}(above)"),
    **each("Add Div Max Less PRelu", "y = {}(x, z)"),
    **each("Pow", "y = {}(p, x)"),
    **each("Pow", "by a number: y = {}(p, power)"),
    **each("Mod", "y = {}<fmod = 1>(x, p)"),
    **each("Add Div Mod Mul Equal BitwiseAnd", "of integers: y = {}(i, i)"),
    **each("Sin Exp Tanh Sqrt Softmax", "of doubles: y = {}(d)"),
    **each("Sigmoid Softmax", "of halves: y = {}(h)"),
    **each("And", "y = {}(b, b)"),
    **each("Not NonZero", "y = {}(b)"),
    **each("Cast", "to halves: y = {}<to = 10>(x)"),
    **each("Cast", "to integers: y = {}<to = 7>(x)"),
    **each("Cast", "of integers: y = {}<to = 1>(i)"),
    **each("Where", "y = {}(b, x, z)"),
    **each("ReduceMean ReduceMax ReduceProd ReduceL2 ReduceLogSumExp", "of rows: y = {}(p, last)"),
    **each("ReduceMean ReduceMax ReduceProd", "of channels: y = {}(p, one)"),
    **each("ReduceSum ReduceMax", "of integers: y = {}(i, last)"),
    **each("ReduceSum ReduceMax", "of doubles: y = {}(d, last)"),
    **each("ArgMax", "of channels: y = {}<axis = 1>(x)"),
    **each("ArgMax", "of rows: y = {}<axis = 3>(x)"),
    **each("ArgMax", "of logits: y = {}<axis = 1>(logits)"),
    **each("TopK", "of rows: y, _ = {}(x, five)"),
    **each("TopK", "of channels: y, _ = {}<axis = 1>(x, five)"),
    **each("TopK", "of logits: y, _ = {}(logits, many)"),
    **each("TopK", "of one row: y, _ = {}(long, five)"),
    **each("TopK", "that sorts: y, _ = {}(x, many)"),
    **each("CumSum", "of rows: y = {}(x, three)"),
    **each("CumSum", "of columns: y = {}(x, two)"),
    **each("LayerNormalization RMSNormalization", "y = {}(x, row)"),
    **each("InstanceNormalization", "y = {}(x, c, c)"),
    **each("GroupNormalization", "y = {}<num_groups = 8>(x, c, c)"),
    **each("LRN", "y = {}<size = 5>(x)"),
    **each("RotaryEmbedding", "y = {}(x, angles, angles)"),
    **each("MaxPool AveragePool LpPool", f"y = {{}}<{POOL}>(x)"),
    **each("MaxPool", f"with indices: _, y = {{}}<{POOL}>(x)"),
    **each("MaxUnpool", f"a, at = MaxPool<{POOL}>(x) y = {{}}<{POOL}>(a, at)"),
    **each("QuantizeLinear", "y = {}(x, half, zero)"),
    **each("DequantizeLinear", "y = {}(u, half, zero)"),
    **each("DynamicQuantizeLinear", "y, _, __ = {}(x)"),
    **each("Gather", "of planes: y = {}<axis = 1>(x, planes)"),
    **each("Gather", "of columns: y = {}<axis = 3>(x, places)"),
    **each("GatherElements", "y = {}<axis = 3>(x, i)"),
    **each("GatherND", "of planes: y = {}(x, pairs)"),
    **each("GatherND", "of points: y = {}(x, points)"),
    **each("ScatterElements", "y = {}<axis = 3>(x, i, z)"),
    **each("ScatterND", "y = {}(x, pairs, slabs)"),
    **each("OneHot", "y = {}(tokens, many, flags)"),
    **each("Compress", "kept = Greater(row, half) y = {}<axis = 2>(x, kept)"),
    **each("ReverseSequence", "y = {}<batch_axis = 0, time_axis = 1>(x, lengths)"),
    **each("Pad", "with zeros: y = {}(x, pads)"),
    **{f"Pad, {m}": f'y = Pad<mode = "{m}">(x, pads)' for m in ("reflect", "edge", "wrap")},
    **each("Slice", "backwards: y = {}(x, last, before, last, last)"),
    **each("Slice", "in steps: y = {}(x, one, many, last, second)"),
    **each("Concat", "y = {}<axis = 3>(x, z)"),
    **each("Split", "y, _ = {}<axis = 3, num_outputs = 2>(x)"),
    **each("Tile", "y = {}(x, repeats)"),
    **each("Expand", "y = {}(x, batch)"),
    **each("DepthToSpace SpaceToDepth", "y = {}<blocksize = 2>(x)"),
    **each("Transpose", "of bytes: y = {}<perm = [0, 2, 3, 1]>(u)"),
    **each("Col2Im", "y = {}(columns, sides, taps)"),
    **{
        f"Resize, {mode}": f'y = Resize<mode = "{mode}">(x, "", twice)'
        for mode in ("nearest", "linear", "cubic")
    },
    **each("Resize", 'with a filter: y = {}<mode = "linear", antialias = 1>(x, "", less)'),
    **{
        f"GridSample, {a}, {b}": f'y = GridSample<mode = "{a}", padding_mode = "{b}">(x, grid)'
        for a, b in (("linear", "zeros"), ("nearest", "border"), ("cubic", "reflection"))
    },
    **each("AffineGrid", "y = {}(theta, wide)"),
    **each("RoiAlign", "y = {}<output_height = 7, output_width = 7>(x, boxes, images)"),
    **each("DeformConv", "y = {}(x, filters, offsets)"),
    **each("ConvTranspose", "y = {}<strides = [2, 2]>(x, filters)"),
    **each("MatMul", "of doubles: y = {}(d, d)"),
    **each("MatMul", "of integers: y = {}(i, i)"),
    **each("Einsum", 'y = {}<equation = "abij,abkj->abik">(x, z)'),
    **each("BatchNormalization", "v = Abs(c) y = {}(x, c, c, c, v)"),
    **each("BitShift", 'y = {}<direction = "RIGHT">(u, u)'),
    **each("CenterCropPad", "y = {}(x, wide)"),
    **each("SoftmaxCrossEntropyLoss", "y = {}(logits, labels)"),
    **each("Attention", "y = {}<is_causal = 1>(x, z, p)"),
    **each("Attention", 'of one token: y, _, __ = {}(token, token, token, "", x, z)'),
    "Loop with a softmax": """y = Loop<body = trip (int64 n, bool on, float[1, 32, 96, 96] old)
        => (bool more, new) { soft = Softmax(old)  new = Add(soft, z)  more = Identity(on) }>
        (ten, "", x)""",
    **recurrent("LSTM", 1, 64),
    **recurrent("LSTM", 1, 256, ways=2),
    **recurrent("LSTM", 1, 512),
    **recurrent("LSTM", 16, 256),
    **recurrent("GRU", 1, 256, options=", linear_before_reset = 1"),
    **recurrent("GRU", 16, 64, ways=2),
    **recurrent("RNN", 1, 256),
    **recurrent("DynamicQuantizeLSTM", 1, 256, ways=2),
    **recurrent("DynamicQuantizeLSTM", 16, 64),
}


def model_of(node, is_dynamic):
    words = re.findall(r"\w+", node)
    feeds = {name: array for name, array in INPUTS.items() if name in words}

    def declared(name):
        *others, last = (array := feeds[name]).shape
        sizes = [f"s{n}" if is_dynamic and name != "filters" else n for n in others]
        kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype))
        return f"{kind.lower()}[{', '.join(map(str, [*sizes, last]))}] {name}"

    text = f"({', '.join(map(declared, feeds))}) => (y) <{CONSTANTS}>"
    opset = (
        23 if re.search("RMS|Rotary|Attention", node) else 21
    )  # ONNX Runtime lacks some newer versions
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} main {text} {{ {node} }}")
    weights = (onnx.numpy_helper.from_array(WEIGHTS[x], x) for x in WEIGHTS if x in words)
    model.graph.initializer.extend(weights)
    return model, feeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="operators, such as Pad")
    parser.add_argument("--seconds", type=float, default=0.3, help="of each race")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--dynamic", action="store_true")
    given = parser.parse_args()
    print("| Operator | Threads | tilestep, ms | ONNX Runtime ÷ ours |\n|---|--:|--:|--:|")
    for name in (name for name in CASES if name.startswith(tuple(given.names))):
        source, feeds = model_of(CASES[name], given.dynamic)
        ours = tilestep.apply(source, inputs=[feeds]).compile()  # which checks the results
        for threads in given.threads:
            options = onnxruntime.SessionOptions()
            ours.threads = options.intra_op_num_threads = threads
            options.log_severity_level = 3
            session = onnxruntime.InferenceSession(source.SerializeToString(), options)
            runners = {"ours": partial(ours, **feeds), "theirs": partial(session.run, None, feeds)}
            own, theirs = race(runners, threads, given.seconds).values()
            print(f"| {name} | {threads} | {1e3 * own:.3f} | {theirs / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
