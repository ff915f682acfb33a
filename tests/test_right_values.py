"""NaN, ties and the corners of ONNX's operators, each against a value worked out by itself."""

import json
import math
from itertools import product

import numpy as np
import pytest
from onnx_support import (
    ROUNDINGS,
    TRANSFORMS,
    assert_same,
    nearest_places,
    parse_model,
    random_feeds,
    results_of,
    session_of,
    with_constants,
)
from small_networks import network_for

import tilestep
from tilestep.passes.mlir.host import host_target

NAN, INF = np.nan, np.inf


def built(model, **options):
    return tilestep.apply(
        parse_model(model) if isinstance(model, str) else model, **options
    ).compile()


KEEPING_NAN = [
    *("Clip(X, zero, six)", "Clip(X, zero)", "Clip(X, , six)", "Relu(X)", "LeakyRelu(X)"),
    *("HardSigmoid(X)", "HardSwish(X)", "Elu(X)", "Selu(X)", "Celu(X)", "Softplus(X)", "Sign(X)"),
    *("PRelu(X, six)", "Max(X, zero)", "Min(six, X)", "ReduceMax(X)", "ReduceMin(X, channels)"),
    *("MaxPool<kernel_shape=[2,2]>(X)", "GlobalMaxPool(X)", "AveragePool<kernel_shape=[2,2]>(X)"),
]


@pytest.mark.parametrize("source", ["Identity(x)", "Conv(x, w)"])
def test_a_nan_stays_alone_and_in_a_layer(source):
    nodes = (
        f"x{i} = {source}  y{i} = {op.replace('X', f'x{i}')}" for i, op in enumerate(KEEPING_NAN)
    )
    outputs = ", ".join(f"y{i}" for i in range(len(KEEPING_NAN)))
    model = parse_model(f"""g (float[1,4,3,3] x, float[16,4,1,1] w) => ({outputs})
        <float zero = {{0}}, float six = {{6}}, int64[1] channels = {{1}}> {{{" ".join(nodes)}}}""")
    model = with_constants(model, w=np.random.default_rng(0).standard_normal((16, 4, 1, 1), "f"))
    x = 4 * random_feeds(model)["x"]
    compiled, clean = built(model), session_of(model).run(None, {"x": x})
    x[0, :, 1, 1] = NAN
    for op, actual, expected in zip(KEEPING_NAN, compiled(x), clean, strict=True):
        expected[(..., 1, 1) if expected.shape[-1] == 3 else ...] = NAN
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=op)


def test_a_layer_with_a_clip_keeps_the_key_of_its_records():
    model = parse_model("""g (float[1,1,3,3] x, float[2,1,1,1] w) => (y)
        <float zero = {0}, float six = {6}> {c = Conv(x, w)  y = Clip(c, zero, six)}""")
    steps = [
        ("input", "f32", [], "0"),
        ("const", "f32", [], "0.0"),
        ("arith.cmpf", "i1", [0, 1], "11"),
        ("arith.select", "f32", [2, 1, 0], ""),
        ("const", "f32", [], "6.0"),
        ("arith.cmpf", "i1", [3, 4], "9"),
        ("arith.select", "f32", [5, 4, 3], ""),
    ]
    (site,) = network_for(model).sites
    assert [tuple(step.values()) for step in json.loads(site.task.problem.key)["epilogue"]] == steps


def test_the_position_of_an_extreme_passes_over_a_nan_unless_it_is_first():
    compiled = built("""g (float[N,4] x) => (a, b, c, d) {
        a = ArgMax<axis=1, keepdims=0>(x)  b = ArgMax<axis=1, keepdims=0, select_last_index=1>(x)
        c = ArgMin<axis=1, keepdims=0>(x)  d = ArgMin<axis=1, keepdims=0, select_last_index=1>(x)}""")
    x = np.float32([[NAN, 1, 3, 2], [1, NAN, 3, 3], [3, 1, 1, NAN], [-INF, NAN, -INF, NAN]])
    expected = [[0, 2, 0, 0], [0, 3, 0, 2], [0, 0, 1, 0], [0, 0, 2, 2]]
    assert [each.tolist() for each in compiled(x)] == expected


def test_the_index_of_a_pooled_nan_is_its_own():
    compiled = built("g (float[1,1,4] x) => (y, i) {y, i = MaxPool<kernel_shape=[2]>(x)}")
    assert compiled(np.float32([[[1, NAN, 3, 2]]]))[1].tolist() == [[[1, 1, 2]]]


@pytest.mark.parametrize("target", [None, *["avx2"] * (host_target().isa.name == "avx512")])
def test_ties_go_to_even_before_the_zero_point_is_added(target):
    """Each zero point gets a layer, and a second rounding after a residual in its epilogue."""
    zeros = [np.uint8(n) for n in (0, 1, 127, 128)] + [np.int8(n) for n in (-127, -4, 5)]
    nodes = (
        f"""a{i} = MatMul(d, wd)  y{i} = QuantizeLinear(a{i}, one, z{i})
        b{i} = MatMul(d, wd)  q{i} = QuantizeLinear(b{i}, one, z{i})  r{i} = DequantizeLinear(q{i}, one, z{i})
        s{i} = Add(r{i}, d)  t{i} = QuantizeLinear(s{i}, one, z{i})"""
        for i in range(len(zeros))
    )
    outputs = ", ".join(f"y{i}, t{i}" for i in range(len(zeros)))
    model = parse_model(f"""g (uint8[16,16] x) => ({outputs})
        <float half = {{0.5}}, float one = {{1}}, uint8 middle = {{128}}> {{
        d = DequantizeLinear(x, half, middle)  wd = DequantizeLinear(w, one)  {" ".join(nodes)}}}""")
    named = {f"z{i}": zero for i, zero in enumerate(zeros)}
    compiled = built(with_constants(model, w=5 * np.eye(16, dtype="i1"), **named), target=target)
    x = np.arange(256, dtype="u1").reshape(16, 16)
    real, expected = (x - 128.0) / 2, []
    for zero in zeros:
        low, high = np.iinfo(zero).min, np.iinfo(zero).max
        first = np.clip(np.rint(5 * real) + zero, low, high)
        second = np.clip(np.rint(first - zero + real) + zero, low, high)
        expected += [first.astype(zero.dtype), second.astype(zero.dtype)]
    assert_same(compiled(x), expected)


MODES = list(product(TRANSFORMS, ROUNDINGS))


def resizing(inputs, operands, constants="", first=""):
    nodes = (
        f'y{i} = Resize<coordinate_transformation_mode="{transform}", nearest_mode="{rounding}">(x, {operands})'
        for i, (transform, rounding) in enumerate(MODES)
    )
    outputs = ", ".join(f"y{i}" for i in range(len(MODES)))
    return built(f"g ({inputs}) => ({outputs}) {constants} {{{first} {' '.join(nodes)}}}")


def test_the_nearest_pixel_is_exact_for_sizes_that_come_at_run_time():
    compiled = resizing("float[A] x, float[B] like", ", , sizes", first="sizes = Shape(like)")
    for old, new in [*product(range(1, 30), repeat=2), (1080, 1918)]:
        results = compiled(np.arange(old, dtype="f"), np.zeros(new, "f"))
        for mode, actual in zip(MODES, results, strict=True):
            assert actual.tolist() == nearest_places(*mode, [old], [new]).tolist(), (mode, old, new)


@pytest.mark.parametrize("operands", [", , sizes", ", scales"])
def test_the_nearest_pixel_is_exact_for_static_sizes(operands):
    olds, news = (14, 24, 10, 14), (19, 28, 6, 2)
    scales = ", ".join(f"{new / old:.9f}" for old, new in zip(olds, news, strict=True))
    constants = f"<int64[4] sizes = {{19, 28, 6, 2}}, float[4] scales = {{{scales}}}>"
    x = np.arange(math.prod(olds), dtype="f").reshape(olds)
    results = resizing("float[14,24,10,14] x", operands, constants)(x)
    for mode, actual in zip(MODES, results, strict=True):
        np.testing.assert_array_equal(actual, nearest_places(*mode, olds, news), str(mode))


def test_causal_attention_over_other_lengths_is_onnx_runtimes():
    model = parse_model("""g (float[1,Q,8] q, float[1,K,8] k) => (y) {
        y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, k)}""")
    compiled, session = built(model), session_of(model)
    for queries, keys in (3, 7), (7, 3), (1, 4), (5, 5):
        feeds = random_feeds(model, [(1, queries, 8), (1, keys, 8)])
        assert_same(results_of(compiled, feeds), session.run(None, feeds))


def test_only_rotary_embedding_dim_features_turn():
    model = parse_model("""g (float[1,3,16] x, int64[1,3] p, float[5,4] c, float[5,2] s) => (a, b, d) {
        a = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, p, c, c)
        b = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4, interleaved=1>(x, p, c, c)
        d = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=4>(x, p, s, s)}""")
    feeds = random_feeds(model) | {"p": np.int64([[4, 0, 3]])}
    assert_same(results_of(built(model), feeds), session_of(model).run(None, feeds))


def test_the_standard_holds_where_onnx_runtime_departs_from_it():
    compiled = built("""g (float[1,1,6] x) => (largest, mean, none)
        <int64[1] last = {-1}, int64[1] most = {9223372036854775807}> {
        largest = MaxPool<kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER">(x)
        mean = AveragePool<kernel_shape=[2], dilations=[3], auto_pad="SAME_LOWER">(x)
        none = Slice(x, last, most, last, last)}""")
    largest, mean, none = compiled(np.float32([[[1, 6, 2, 5, 3, 4]]]))
    assert (largest.tolist(), none.shape) == ([[[2, 6, 3, 6, 3, 5]]], (1, 1, 0))
    assert mean.tolist() == [[[6, 2, 3, 4.5, 3, 5]]]


def test_squeeze_without_axes_takes_a_dynamic_size_of_one():
    model = parse_model("""g (float[N,5,1] x, float[5,4] w, float[4] b) => (y) {
        s = Squeeze(x)  m = MatMul(s, w)  a = Add(m, b)  y = Softmax(a)}""")
    compiled = built(model)
    for batch in 3, 1:
        feeds = random_feeds(model, [(batch, 5, 1)])
        (expected,) = session_of(model).run(None, feeds)
        assert_same(results_of(compiled, feeds), [expected.reshape(batch, 4)])


def test_squeezed_indices_may_be_one_by_the_data():
    compiled = built("""g (float[4] x, float[3,4,2] table) => (y) <int64[1] last = {-1}> {
        r = Relu(x)  n = NonZero(r)  i = Squeeze(n)  g = Gather<axis=1>(table, i)
        s = ReduceSum<keepdims=0>(g, last)  y = Unsqueeze(s, last)}""")
    table = np.arange(24, dtype="f").reshape(3, 4, 2)
    for x in np.float32([[1, 0, 1, 1], [0, 0, 1, 0]]):
        assert compiled(x, table).tolist() == table[:, x > 0].sum(-1, keepdims=True).tolist()


def test_an_operator_that_counts_from_the_first_axis_does_not_run_without_it():
    model = parse_model(
        "g (float[N,5,1] x) => (y) {s = Squeeze(x)  r = Relu(s)  y = Softmax<axis=0>(r)}"
    )
    compiled = network_for(model).compile(lambda site: tilestep.Schedule()).load()
    assert compiled(np.ones((2, 5, 1), "f")).tolist() == [[0.5] * 5] * 2
    with pytest.raises(tilestep.InputError, match=r"Softmax_2.*Squeeze"):
        compiled(np.ones((1, 5, 1), "f"))
