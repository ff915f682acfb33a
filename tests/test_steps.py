"""Weights that stay packed, and layers that multiply in steps of 16 or 8 bits."""

import differential
import numpy as np
import onnx
import open_differential
import pytest
from ml_dtypes import int4
from onnx_support import (
    assert_same,
    check_model,
    parse_model,
    random_feeds,
    session_of,
    with_constants,
)

import tilestep
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.cpu.dots import dot_instruction

RNG = np.random.default_rng(0)
needs_pairs = pytest.mark.skipif(
    not dot_instruction(host_target(), 2), reason="this CPU cannot multiply pairs of 16 bits"
)


def test_random_stepped_layers_are_right_at_any_size():
    assert [
        *differential.mismatches([*range(-12, 0), -709957]),  # the last has one loud channel
        *open_differential.mismatches(range(-17, -12)),
    ] == []


def packed_product(bits, block, depth, level=0, has_zeros=False, columns=37):
    blocks, zeros = -(-depth // block), ", z" * has_zeros
    model = parse_model(f"""g (float[n,{depth}] x) => (float[n,{columns}] y) {{
        y = com.microsoft.MatMulNBits <K={depth}, N={columns}, bits={bits}, block_size={block},
            accuracy_level={level}> (x, w, s{zeros}) }}""")
    arrays = {
        "w": RNG.integers(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        "s": RNG.normal(size=(columns, blocks)).astype("f"),
        "z": RNG.integers(0, 256, (columns, -(-blocks * bits // 8)), np.uint8),
    }
    return with_constants(model, **{n: x for n, x in arrays.items() if n != "z" or has_zeros})


@pytest.mark.parametrize(
    ("bits", "block", "depth", "has_zeros"),
    [(4, 32, 100, False), (4, 16, 48, True), (8, 128, 200, True)],
)
def test_packed_weights_give_the_f32_result(bits, block, depth, has_zeros):
    model = packed_product(bits, block, depth, has_zeros=has_zeros)
    assert tilestep.apply(model).layers[0].problem.endswith(f"f32 by int{bits}")
    check_model(model, [(1, depth)], [(19, depth)], shapes=f"1x{depth}")


@needs_pairs
def test_only_accuracy_level_4_rounds_the_input_and_weights_stay_4_bits():
    rounding, x = packed_product(4, 32, 512, level=4, columns=256), RNG.normal(size=(5, 512))
    result = tilestep.apply(rounding)
    assert result.layers[0].problem.endswith("int8 by int4")
    assert sum(each.nbytes for each in result.program.data.values()) < 512 * 256 * 0.7
    rounding.graph.node[0].attribute.pop()  # to the level that is exact
    expected = session_of(rounding).run(None, {"x": x.astype("f")})
    assert_same([result.compile()(x.astype("f"))], expected, 1e-2)


@pytest.mark.parametrize(
    ("use", "axis", "is_packed"),
    [
        ("MatMul(x, w)", 0, True),
        ("Gemm <transB=1> (x, w)", 1, True),
        ("MatMul(x, w)", 1, False),
        ("Gather(w, i)", 1, None),
    ],
)
def test_a_blocked_dequantisation_stays_packed_along_the_depth(use, axis, is_packed):
    model = parse_model(f"""g (float[3,64] x, int64[3] i) => (float[3,64] y) {{
        w = DequantizeLinear <axis={axis}, block_size=32> (q, s, z)  y = {use} }}""")
    shape = (2, 64) if axis == 0 else (64, 2)
    steps, zeros = (RNG.integers(-8, 8, own).astype(int4) for own in ((64, 64), shape))
    model = with_constants(model, q=steps, s=RNG.random(shape, "f"), z=zeros)
    assert [x.algorithm == "stepped" for x in tilestep.apply(model).layers] == [is_packed] * (
        is_packed is not None
    )
    check_model(model)


def test_rows_are_gathered_from_packed_embeddings():
    model = parse_model("""g (int64[2,n] i) => (float[2,n,64] y) {
        y = com.microsoft.GatherBlockQuantized <bits=4, block_size=16> (q, i, s, z) }""")
    steps, zeros = (RNG.integers(0, 256, (9, n), np.uint8) for n in (32, 2))
    check_model(with_constants(model, q=steps, s=RNG.random((9, 4), "f"), z=zeros), [(2, 5)])


def dense(weights):
    depth, columns = weights.shape
    text = f"g (float[n,{depth}] x) => (float[n,{columns}] y) {{ y = MatMul(x, w) }}"
    return with_constants(parse_model(text), w=weights.astype("f"))


@needs_pairs
@pytest.mark.parametrize(("precision", "bound"), [("int16", 4e-4), ("int8", 2e-2)])
def test_each_pixel_has_its_own_scales_and_no_sum_overflows(precision, bound):
    weights = np.concatenate([RNG.normal(size=(200, 30)), np.ones((200, 2)) * [1, -1]], 1)
    x = np.concatenate([RNG.normal(size=(5, 200)), np.ones((2, 200)) * [[1], [-1]]])
    x = (x * 10.0 ** np.array([-20, -5, 0, 5, 20, 9, 0])[:, None]).astype("f")
    result = tilestep.apply(dense(weights), precision=precision, shapes="64x200")
    assert result.layers[0].problem.endswith(f"{precision} by {precision}")
    model, expected = result.compile(), x.astype("d") @ weights
    errors = np.abs(model(x) - expected).max(1) / np.abs(expected).max(1)
    assert 0 < errors.max() < bound
    x[:4, 7], x[4] = [np.nan, -np.nan, np.inf, -np.inf], 0
    y = model(x)
    assert not np.isfinite(y[:4]).any() and not y[4].any() and np.isfinite(y[5:]).all()


@needs_pairs
def test_paired_words_are_exact_at_the_ends_of_their_range():
    """So few signs fill the range of both operands, and are not rounded."""
    weights, x = RNG.choice([-1.0, 1.0], (16, 20)), RNG.choice([-1.0, 1.0], (30, 16))
    x[:20] = weights.T * np.tile([[1], [-1]], (10, 1))
    model = tilestep.apply(dense(weights), precision="int16-paired", shapes="30x16").compile()
    np.testing.assert_allclose(model(x.astype("f")), x @ weights, rtol=5e-5, atol=1e-6)


def test_4_bit_weights_keep_all_the_accuracy_of_f32_inputs():
    model = packed_product(4, 256, 512)
    steps, scales = (onnx.numpy_helper.to_array(x) for x in model.graph.initializer)
    steps = np.stack([steps & 15, steps >> 4], -1).reshape(37, 2, 256) - 8.0
    x = RNG.normal(size=(8, 512)) * 10.0 ** np.array([-25, 0, 0, 25, 0, 0, 0, 0])[:, None]
    x[1, ::97] *= 1000
    x[2], x[5:, 3] = np.sign(steps[0]).ravel(), [np.nan, np.inf, -np.inf]
    y = tilestep.apply(model, shapes="8x512").compile()(x := x.astype("f"))
    expected = x[:5].astype("d") @ (steps * scales[..., None]).reshape(37, -1).T
    assert (np.abs(y[:5] - expected).max(1) < 2e-6 * np.abs(expected).max(1)).all()
    assert not np.isfinite(y[5:]).any()


@needs_pairs
def test_winograd_in_int16_is_right_at_any_size():
    model = parse_model("""g (float[n,72,h,w] x) => (float[n,20,h,w] y) {
        c = Conv <pads=[1,1,1,1]> (x, k)  y = Relu(c) }""")
    model = with_constants(model, k=RNG.normal(size=(20, 72, 3, 3)).astype("f"))
    result = tilestep.apply(model, precision="int16-winograd", shapes="1x72x9x9", threads=2)
    assert result.layers[0].problem.endswith("in tiles")
    compiled, session = result.compile(), session_of(model)
    for shape in (1, 72, 1, 2), (2, 72, 23, 18):
        x = RNG.normal(size=shape).astype("f")
        assert_same([compiled(x)], session.run(None, {"x": x}), 1e-2)
    (usual,) = session.run(None, {"x": x})
    for mark in np.nan, -9999, 3e30:  # which may change only the windows that hold it
        x[1, 5, 9, 9] = x[0, :, 22, 0] = mark
        y, is_near = compiled(x), np.zeros(usual.shape, bool)
        is_near[1, :, 8:11, 8:11] = is_near[0, :, 21:, :2] = True
        assert_same([y[~is_near]], [usual[~is_near]], 1e-2)
        if np.isnan(mark):
            assert np.isnan(y[is_near]).all()
        else:
            assert_same([y], session.run(None, {"x": x}), 1e-2)


def attention_in_int16(masks, score):
    model = parse_model(f"""g (float[2,n,24] q, float[2,24,m] k, float[2,m,21] v {masks})
        => (float[2,n,21] y) {{
        p = MatMul(q, k)  s = {score}  w = Softmax(s)  y = MatMul(w, v) }}""")
    shapes = "q=2x80x24,k=2x24x80,v=2x80x21" + ",hide=2x80x80" * bool(masks)
    result = tilestep.apply(model, precision="int16-paired", shapes=shapes, threads=2)
    return model, result.compile(), session_of(model)


@needs_pairs
def test_attention_in_int16_is_right_at_any_length_for_faint_and_bright_features():
    model, compiled, session = attention_in_int16("", "Identity(p)")
    for n, m in (1, 1), (70, 203):
        feeds = random_feeds(model, [(2, n, 24), (2, 24, m), (2, m, 21)])
        feeds["v"] *= 10 ** RNG.uniform(-9, 9, 21).astype("f")
        (expected,), y = session.run(None, feeds), compiled(**feeds)
        errors = np.abs(y - expected).max((0, 1)) / np.abs(feeds["v"]).max((0, 1))
        assert errors.max() < 2e-3
    assert errors.max() > 1e-5
    feeds["q"][0, 3, 4] = np.nan
    assert (np.isnan(compiled(**feeds)).sum(-1) == 21 * np.isnan(feeds["q"]).any(-1)).all()


@needs_pairs
def test_in_int16_a_hidden_key_changes_no_bit_of_an_attention():
    model, compiled, session = attention_in_int16(", float[2,n,m] hide", "Add(p, hide)")
    feeds = random_feeds(model, [(2, 70, 24), (2, 24, 203), (2, 203, 21), (2, 70, 203)])
    hide = feeds["hide"]
    hide[0, :, :101], hide[1, :, 102:] = -np.inf, np.finfo("f").min  # padding, at either end
    hide[0, :, 110:113], hide[1, :, 7] = -np.inf, -1e4  # holes
    hide[:, :37, 150:] = hide[:, :37, 60:90] = -np.inf  # from some queries only
    (expected,), y = session.run(None, feeds), compiled(**feeds)
    assert 1e-5 < np.abs(y - expected).max() / np.abs(feeds["v"]).max() < 2e-3

    def with_garbage(value, *places):
        k, v = feeds["k"].copy(), feeds["v"].copy()
        for sample, keys in places:
            k[sample, :, keys], v[sample, keys] = min(value, 50), value
        return compiled(**feeds | {"k": k, "v": v})

    ends, holes = [(0, np.s_[:101]), (1, np.s_[102:])], [(0, np.s_[110:113]), (1, 7)]
    for value in np.nan, -np.inf:
        np.testing.assert_array_equal(with_garbage(value, *ends), y)
    for value in 0, 3e38:
        np.testing.assert_array_equal(with_garbage(value, *ends, *holes), y)
    later = with_garbage(1e9, (0, np.s_[150:]), (1, np.s_[60:90]))
    np.testing.assert_array_equal(later[:, :37], y[:, :37])
    assert later[:, 37:].max() > 1e8
    for value in np.nan, np.inf:
        feeds["v"][1, 5, 3] = value
        assert not np.isfinite(compiled(**feeds)[1, :, 3]).any()


def test_a_padded_layer_with_a_computed_zero_point_runs_on_bytes():
    model = parse_model("""g (float[1,16,h,9] x) => (int32[1,8,h,9] y) {
        q, s, z = DynamicQuantizeLinear(x)  y = ConvInteger <pads=[1,1,1,1]> (q, w, z) }""")
    model = with_constants(model, w=RNG.integers(-63, 64, (8, 16, 3, 3), np.int8))
    (layer,) = tilestep.apply(model).layers
    assert layer.problem.endswith("i8")
    check_model(model, [(1, 16, 7, 9)], [(1, 16, 1, 9)])


@pytest.mark.parametrize("kind", ["ReduceSum", "ReduceMin", "ReduceSumSquare"])
def test_a_total_of_a_whole_tensor_is_a_kernel(kind):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g (float[2,h,3,5,w] x) => (float[1,1,1,1,1] y) {{ y = {kind}(x) }}""")
    compiled = check_model(model, [(2, 1, 3, 5, 1)], [(2, 9, 3, 5, 150)], threads=2)
    x = np.ones((2, 2, 3, 5, 7), "f")
    assert not [op for op in compiled.profile(x, seconds=0) if op.kernel.startswith("loops")]
    x[1, 0, 2, 3, 6] = np.nan
    assert np.isnan(compiled(x))


@needs_pairs
@pytest.mark.parametrize(("left", "right"), [("uint8", "uint8"), ("int8", "int8")])
def test_two_computed_tensors_of_bytes_are_multiplied_in_pairs(left, right):
    model = parse_model(f"""g ({left}[3,m,d] a, {right}[3,d,n] b, {left} p, {right} q)
        => (int32[3,m,n] y) {{ y = MatMulInteger(a, b, p, q) }}""")
    shapes = "a=3x40x33,b=3x33x40"
    assert tilestep.apply(model, shapes=shapes).layers[0].algorithm == "dot"
    check_model(
        model,
        [(3, 5, 33), (3, 33, 70)],
        [(3, 41, 8), (3, 8, 1)],
        [(3, 2, 1), (3, 1, 9)],
        shapes=shapes,
    )


def test_sines_and_cosines_are_kernels_that_are_right_at_every_angle():
    model = tilestep.apply(
        parse_model("g (float[n] x) => (y, z) {y = Sin(x)  z = Cos(x)}")
    ).compile()
    near_zeros = np.arange(-3800, 3800) * np.pi / 2
    x = np.concatenate([np.linspace(-7, 7, 999), near_zeros, 10 ** np.arange(-30, 38, 0.1)]).astype(
        "f"
    )
    for ours, right in zip(model(x), (np.sin, np.cos), strict=True):
        np.testing.assert_allclose(ours, right(x.astype("d")), rtol=1e-5, atol=1e-11)
    assert np.isnan(model(np.float32([np.inf, np.nan, -np.inf]))).all()
    assert not [op for op in model.profile(x, seconds=0) if op.kernel.startswith("loops")]


@needs_pairs
@pytest.mark.parametrize("precision", ["int16", "int16-paired", "int8", "int8-weights"])
def test_external_weights_are_rounded_at_load_as_built_in_ones_are(precision):
    model = parse_model("""g (float[1,80,2,2] x) => (float[1,42,2,2] y) {
        y = Conv <group=2, pads=[0,0,1,1]> (x, w) }""")
    weights = RNG.normal(size=(42, 40, 2, 2)) * 2.0 ** RNG.integers(-4, 4, (40, 1, 1))
    model, x = with_constants(model, w=weights.astype("f")), RNG.normal(size=(1, 80, 2, 2))
    results = [tilestep.apply(model, precision=precision, weights=w) for w in (None, "external")]
    assert [each.layers[0].algorithm for each in results] == ["stepped"] * 2
    assert_same(*([each.compile()(x.astype("f"))] for each in results), 1e-5)


def test_a_token_and_a_prompt_share_one_copy_of_the_weights():
    model = dense(RNG.normal(size=(512, 640)))
    result = tilestep.apply(model, shapes=["1x512", "40x512"])
    copies = {x.ctypes.data: x.nbytes for x in result.program.data.values()}
    assert sum(copies.values()) < 1.2 * 512 * 640 * 4
    x = RNG.normal(size=(33, 512)).astype("f")
    assert_same([result.compile()(x)], session_of(model).run(None, {"x": x}))
