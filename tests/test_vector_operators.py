"""Operators that kernels compute in vectors and on all threads, though none is theirs alone."""

import os

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, results_of, session_of

import tilestep

RNG = np.random.default_rng(0)
ODD = [0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1e-40, 89.4, 3e38, -3e38, np.inf, -np.inf, np.nan]


def kernels_of(compiled, *inputs):
    return [op.kernel.split()[0] for op in compiled.profile(*inputs, seconds=0)[:-1]]


def assert_digits(ours, exact, bound):
    with np.errstate(all="ignore"):
        wanted = exact.astype(ours.dtype)
    np.testing.assert_allclose(ours, wanted, bound, 2 * np.finfo(ours.dtype).smallest_subnormal)
    np.testing.assert_array_equal(*(np.signbit(x[wanted == wanted]) for x in (ours, wanted)))


@pytest.mark.filterwarnings("ignore:.*nothing is finite")
@np.errstate(all="ignore")
def test_elementary_functions_keep_their_digits_and_their_special_values():
    names = ["Atan", "Asin", "Acos", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh", "Tanh"]
    nodes = " ".join(f"y{name} = {name}(x)" for name in names)
    compiled = tilestep.apply(
        parse_model(f"""g (float[N] x, float[N] e, double[M] d) => (y{", y".join(names)}, p, a, b, c)
        {{ {nodes}  p = Pow(x, e)  a = Exp(d)  b = Log(d)  c = Tanh(d) }}""")
    ).compile()
    sizes = np.r_[np.geomspace(1e-38, 3e38, 9000), np.linspace(0, 4, 9001), np.linspace(4, 90, 999)]
    x = np.float32([*np.repeat(ODD, len(ODD)), *sizes, *-sizes])
    e = np.float32(
        [*ODD * len(ODD), *RNG.normal(0, 4, len(sizes)), *RNG.integers(-9, 9, len(sizes))]
    )
    d = np.r_[x, np.geomspace(5e-324, 1e308, 9000), np.linspace(-750, 712, 9000)]
    *results, powers, exp, log, tanh = compiled(x, e, d)
    for name, result in zip(names, results, strict=True):
        exact = getattr(np, name.replace("A", "arc").lower())(x.astype("d"))
        assert_digits(result, exact, 6e-7)
    assert_digits(powers, np.power(x.astype("d"), e.astype("d")), 1e-7)
    for result, function in ((exp, np.exp), (log, np.log), (tanh, np.tanh)):
        assert_digits(result, function(d), 2e-15)
    assert set(kernels_of(compiled, x, e, d)) == {"elementwise"}


@np.errstate(all="ignore")
def test_remainders_are_exact():
    model = parse_model("g (float[N] a, float[N] b) => (y) { y = Mod<fmod=1>(a, b) }")
    compiled, b = tilestep.apply(model).compile(), RNG.lognormal(0, 20, 9000).clip(0, 1e20)
    near = np.float32(b * (RNG.integers(-(2**25), 2**25, 9000) >> RNG.integers(0, 25, 9000)))
    for pair in ((near, np.float32(b)), np.float32(np.meshgrid(ODD, ODD)).reshape(2, -1)):
        assert_digits(compiled(*pair), np.fmod(*pair), 0)


@pytest.mark.filterwarnings("ignore:.*checked")
def test_images_are_sampled_for_all_channels_at_once():
    model = parse_model("""g (float[N,6,H,W] x, float[N,2,3] theta, int64[4] size, float[R,4] boxes,
        int64[R] images) => (grid, a, b, c, d) { grid = AffineGrid(theta, size)
        a = GridSample(x, grid)  b = GridSample<mode="cubic", padding_mode="reflection">(x, grid)
        c = RoiAlign<output_height=2, output_width=3>(x, boxes, images)
        d = RoiAlign<mode="max", sampling_ratio=2>(x, boxes, images) }""")
    compiled, session = tilestep.apply(model).compile(), session_of(model)
    for batch, height, width in ((1, 9, 20), (2, 30, 7)):
        feeds = {
            "x": RNG.standard_normal((batch, 6, height, width), "f"),
            "theta": RNG.standard_normal((batch, 2, 3), "f"),
            "size": np.array([batch, 6, 33, 21]),
            "boxes": np.float32([[1, 1, 6, 8], [-4, -3, 25, 40], [3, 3, 3, 3]]),
            "images": np.array([0, batch - 1, 0]),
        }
        assert_same(results_of(compiled, feeds), session.run(None, feeds), 2e-5)
    assert kernels_of(compiled, *feeds.values()).count("gather") == 2
    outside = {"x": np.full_like(feeds["x"], np.inf), "theta": np.float32([[[0, 0, 9]] * 2] * 2)}
    assert not compiled(**feeds | outside)[1].any()


def test_the_range_of_a_tensor_is_found_in_one_pass():
    model = parse_model("g (float[A,B] x) => (y, s, z) { y, s, z = DynamicQuantizeLinear(x) }")
    compiled, session = tilestep.apply(model, threads=3).compile(), session_of(model)
    for shape in ((1, 1), (3, 7), (5, 8195)):
        for place, low, high in ((0, -1, 1), (-1, 1, 2), (shape[1] // 2, -2, -1), (0, 0, 0)):
            x = RNG.uniform(low, high, shape).astype("f")
            x.flat[place] *= 9
            assert_same(compiled(x), session.run(None, {"x": x}), 0)
    assert kernels_of(compiled, x).count("range") == 1
    for x.flat[-1] in (np.nan, -np.nan):
        assert np.isnan(compiled(x)[1])


def test_the_rows_of_top_k_are_shared_among_threads(tmp_path):
    model = parse_model("g (float[R,N] x, int64[1] k) => (y, i) { y, i = TopK(x, k) }")
    feeds = {"x": np.ones((2, 2), "f"), "k": np.array([1])}
    tilestep.apply(model, inputs=[feeds]).save(tmp_path / "a.so")
    compiled, session = tilestep.load(tmp_path / "a.so", threads=3), session_of(model)
    before = set(os.listdir("/proc/self/task"))
    for rows, k in ((67, 5), (33, 200)):
        feeds = {"x": RNG.integers(0, 99, (rows, 300)).astype("f"), "k": np.array([k])}
        assert_same(compiled(**feeds), session.run(None, feeds), 0)
        assert len(set(os.listdir("/proc/self/task")) - before) == 2


def test_one_long_row_of_top_k_is_shared_and_keeps_the_first_of_equals(tmp_path):
    model = parse_model("g (float[R,N] x, int64[1] k) => (y, i) { y, i = TopK(x, k) }")
    feeds = {"x": np.ones((2, 2), "f"), "k": np.array([1])}
    tilestep.apply(model, inputs=[feeds]).save(tmp_path / "a.so")
    compiled, before = tilestep.load(tmp_path / "a.so", threads=3), os.listdir("/proc/self/task")
    for rows, length, k in ((1, 70001, 7), (1, 70001, 0), (3, 9000, 4), (2, 2048, 1), (2, 0, 0)):
        noise = RNG.integers(0, 5000, (rows, length)).astype("f")
        for x in (noise, np.sort(noise), noise * 0 - np.inf, np.where(noise == 7, np.nan, noise)):
            order = np.argsort(-np.nan_to_num(x, nan=np.inf), kind="stable")[:, :k]
            values, indices = compiled(x, np.array([k]))
            np.testing.assert_array_equal(indices, order)
            np.testing.assert_array_equal(values, np.take_along_axis(x, order, 1))
            assert len(set(os.listdir("/proc/self/task")) - set(before)) == 2


@np.errstate(all="ignore")
def test_waves_of_doubles_keep_their_digits_near_their_zeros():
    compiled = tilestep.apply(parse_model("g (double[N] x) => (s, c) { s = Sin(x)  c = Cos(x) }"))
    zeros = np.pi / 2 * np.r_[1:2000, np.sort(RNG.integers(0, 4e7, 4000))]
    x = np.r_[zeros, -zeros, np.geomspace(1e-320, 1e308, 4000), np.linspace(-9, 9, 4001), ODD]
    for result, function in zip(compiled.compile()(x), (np.sin, np.cos), strict=True):
        assert_digits(result, function(x), 1e-15)


@pytest.mark.filterwarnings("ignore:.*checked")
@np.errstate(all="ignore")
def test_doubles_are_reduced_by_kernels():
    model = parse_model("""g (double[A,B] x) => (sums, most, all) <int64[1] last = {1}>
        { sums = ReduceSum(x, last)  most = ReduceMax(x, last)  all = ReduceSum(x) }""")
    compiled = tilestep.apply(model, threads=3).compile()
    for shape in ((2, 0), (0, 2), (1, 1), (5, 37), (3, 20001)):
        x = RNG.uniform(-2, -1, shape)
        for x.flat[x.size // 2 :: max(1, x.size)] in (-1, np.inf, np.nan):
            wanted = x.sum(1), x.max(1, initial=-np.inf), x.sum()
            for result, exact in zip(compiled(x), wanted, strict=True):
                np.testing.assert_allclose(result.ravel(), exact, 1e-14)
    assert kernels_of(compiled, x) == ["sum", "max", "sum"]


def test_booleans_of_any_length_pass_in_and_out():
    model = parse_model("""g (bool[N] a, bool[N] b, bool[3,70] c) => (both, same, other, again)
        { both = And(a, b)  same = Identity(a)  other = Not(c)  again = Identity(other) }""")
    compiled = tilestep.apply(model).compile()
    for count in (0, 1, 63, 64, 201):
        a, b, c = (RNG.random(shape) < 0.5 for shape in (count, count, (3, 70)))
        for result, wanted in zip(compiled(a, b, c), (a & b, a, ~c, ~c), strict=True):
            np.testing.assert_array_equal(result.view("u1"), wanted)


def test_the_body_of_a_loop_gets_the_kernels_that_it_would_get_outside():
    """Its values are swapped, read after their successors exist, and still needed afterwards."""
    model = parse_model("""g (float[N,40] x, float[40] w, int64 trips) => (p, q, tops, kept) {
        first = Exp(x)  p, q, tops = Loop<body = b (int64 i, bool c, float[N,40] u, float[N,40] v)
            => (bool more, s, t, top) { soft = Softmax(v)  sum = Add(soft, first)
            s = LayerNormalization(sum, w)  t = Identity(u)  both = Mul(u, s)
            top = ReduceMax(both)  more = Identity(c) }>(trips, "", first, x)
        kept = Add(first, p) }""")
    feeds = {"x": RNG.standard_normal((3, 40), "f"), "w": RNG.standard_normal(40, "f")}
    compiled = tilestep.apply(model, inputs=[feeds | {"trips": np.array(2)}]).compile()
    for trips in (1, 2, 5):
        feeds["trips"] = np.array(trips)
        assert_same(results_of(compiled, feeds), session_of(model).run(None, feeds), 1e-5)
    assert {"softmax", "max"} <= set(kernels_of(compiled, *feeds.values()))
