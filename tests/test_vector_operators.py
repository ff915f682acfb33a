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
