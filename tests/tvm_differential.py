"""Each Relax op that a region may hold, at two sizes, against TVM's own default build.

A case is an op, or where TVM cannot build that, a pair of it and an equal of it that TVM can.
"""

import sys
import warnings

import numpy as np
import tvm
from tvm import relax, tirx

from tilestep.plugin.tvm import pipeline

TARGET = tvm.target.Target.from_device(tvm.cpu())
op, nn, const = relax.op, relax.op.nn, relax.const


def weights(*shape, element="float32"):
    values = np.random.default_rng(len(shape)).uniform(-1, 1, shape)
    return const((values * (100 if "int" in element else 1)).astype(element), element)


def elements(emit, x, n, w):
    positive, flag, other = emit(op.abs(x) + const(0.5)), emit(x > const(0.1)), emit(x < const(1.0))
    names = "exp erf tanh sin cos sigmoid floor ceil round negative square isfinite isnan isinf"
    yield from (getattr(op, name)(x) for name in names.split())
    yield from (f(positive) for f in (op.log, op.sqrt, op.rsqrt))
    yield from (f(x) for f in (nn.relu, nn.gelu, nn.gelu_tanh, nn.selu, nn.silu, nn.leakyrelu))
    names = "subtract divide power maximum minimum equal not_equal less_equal greater_equal"
    yield from (getattr(op, name)(positive, emit(x + const(2.0))) for name in names.split())
    yield from (f(flag, other) for f in (op.logical_and, op.logical_or, op.logical_xor))
    yield from (op.where(op.logical_not(flag), x, positive), op.clip(x, 0, 0.5))
    yield from (nn.prelu(x, weights(4)), op.divide(op.astype(x * const(9.0), "int32"), const(4)))


def shapes(emit, x, n, w):
    yield from (op.reshape(x, [n * 2, 12, w]), op.flatten(x), op.permute_dims(x))
    yield op.reshape(op.reshape(x, [n * w, 24]), [w, 24, n])
    yield from (op.concat([x, x], -1), op.stack([x, x], 2), op.split(x, [1, 3], 1)[1])
    yield op.strided_slice(x, [2, 3], [-1, 1], [0, w], [-2, 1], assume_inbound=False)
    places = const([[-7, 9], [1, 2]], "int32")
    yield from (op.take(x, places, 2, mode) for mode in ("wrap", "clip"))
    yield from (op.repeat(x, 2, 2), op.tile(x, [2, 1]), op.triu(x, 1))
    yield op.index_tensor(op.permute_dims(x, [2, 1, 0, 3]), [const([[5], [2]]), const([0, 3, 1])])
    spread = op.permute_dims(op.reshape(x, [n, 2, 2, 6, w]), [0, 3, 1, 4, 2])
    yield nn.pixel_shuffle(x, 2), op.reshape(spread, [n, 1, 12, 2 * w])
    for mode in ("constant", "reflect", "replicate", "circular"):
        yield nn.pad(x, [0, 0, 0, 0, 1, 2, 2, 0], mode, 0.5)
    yield x + op.astype(op.arange(3, 3 + 2 * w, 2), "float32") + op.full([n, 1, 1, 1], const(2.0))
    yield op.broadcast_to(x, [2, n, 4, 6, w]) + op.ones_like(x)


def rows(emit, x, n, w):
    yield from (f(x, [1, -1]) for f in (op.sum, op.mean, op.max, op.min, op.variance))
    yield from (nn.log_softmax(x, 1), nn.softmax(op.reshape(x, [n * 24, w])))
    scale, shift = weights(4), const(np.arange(4, dtype="f4"))
    yield nn.layer_norm(x, scale, shift, [1], 0.1)
    yield nn.rms_norm(op.permute_dims(x, [0, 2, 3, 1]), scale, [-1], 0.1)
    yield nn.group_norm(x, scale, shift, 2, 1, [2, 3], 0.1)
    yield nn.instance_norm(x, scale, shift, 1, [2, 3], 0.1)
    yield nn.instance_norm(x, scale, shift, 1, [0, 2, 3], 0.1)
    yield op.max(op.astype(x > const(1.0), "int8"), 2)
    query = emit(op.permute_dims(x, [0, 3, 1, 2]))
    key = emit(op.mean(query, 1, keepdims=True) + weights(7, 4, 6))
    yield nn.attention(query, key, key, causal_mask="BottomRight")
    yield nn.attention(query, key, key, scale=tirx.FloatImm("float32", 0.9), causal_mask="TopLeft")
    yield nn.attention(query, query, query, op.reshape(op.sum(x, 2), [n, 4, 1, w]))
    shared = emit(op.strided_slice(key, [2], [0], [2]))
    each = emit(op.repeat(shared, 2, 2))
    yield nn.attention(query, shared, shared), nn.attention(query, each, each)


def layers(emit, x, n, w):
    yield nn.conv2d_transpose(x, weights(4, 3, 3, 2), (2, 3), (1, 0, 0, 1), (1, 2), groups=2)
    line = emit(op.reshape(x, [n, 24, w]))
    yield from (nn.conv1d_transpose(line, weights(24, 2, 3), 2), nn.max_pool1d(line, 2, 1))
    yield from (nn.adaptive_avg_pool1d(line, 1), nn.avg_pool2d(x, 3, 2, 1))
    yield op.image.resize2d(x, (12, 3 * w), method="nearest_neighbor")
    yield op.image.resize2d(x, (9, 11), coordinate_transformation_mode="align_corners")
    yield op.image.resize2d(x, (4, 2 * w))
    yield op.cumsum(x, 3, exclusive=True)
    yield op.einsum([x, weights(6, 4, 5)], "nchw,hck->nwk")


def quantised(emit, x, n, w):
    scales = const(np.array([0.25, 0.5, 0.125, 1], "f4"))
    halves = emit(op.round(x * const(8.0)) * const(0.125))  # so that there are ties
    steps = emit(op.quantize(halves, const(0.25), const(127, "uint8"), out_dtype="uint8"))
    signed = emit(op.quantize(halves, scales, const(-3, "int8"), 1, "int8"))
    filters = op.dequantize(weights(4, 4, 3, 3, element="int8"), scales, const(0, "int8"), 0)
    yield nn.conv2d(op.dequantize(steps, const(0.25), const(127, "uint8")), filters, padding=1)
    yield nn.conv2d(signed, weights(8, 4, 1, 1, element="int8"), out_dtype="int32")

    def centred(values, zero):
        return op.astype(values, "int32") - op.astype(zero, "int32")

    left = centred(op.permute_dims(steps, [0, 3, 1, 2]), const(127, "uint8"))
    yield op.matmul(left, centred(weights(6, 5, element="int8"), weights(1, 5, element="int8")))


GROUPS = {cases.__name__: cases for cases in (elements, shapes, rows, layers, quantised)}


def module_of(cases, side):
    builder, (n, w) = relax.BlockBuilder(), (tirx.Var(name, "int64") for name in "nw")
    x = relax.Var("x", relax.TensorType((n, 4, 6, w), "float32"))
    with builder.function("main", [x]):
        with builder.dataflow():
            start = builder.emit(nn.softmax(x, 1) * const(6.0) - const(1.5))
            made = cases(builder.emit, start, n, w)
            calls = [builder.emit(each[side] if type(each) is tuple else each) for each in made]
            results = builder.emit_output(calls)
        builder.emit_func_output(results)
    return builder.get()


def compare(cases):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "not tuned")
        flow = pipeline(measure=False, shapes="2x4x6x8")
        built = [tvm.compile(module_of(cases, 0), TARGET, relax_pipeline=flow)]
    built.append(tvm.compile(module_of(cases, 1), TARGET))
    ours, theirs = (relax.VirtualMachine(each, tvm.cpu())["main"] for each in built)
    for shape in (1, 4, 6, 5), (3, 4, 6, 8):
        x = tvm.runtime.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))
        for number, (a, b) in enumerate(zip(ours(x), theirs(x), strict=True)):
            actual, right = a.numpy(), b.numpy()
            np.testing.assert_allclose(actual, right, 1e-4, 1e-4, err_msg=str(number), strict=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or GROUPS:
        compare(GROUPS[name])
        print(f"{name}: equal")
