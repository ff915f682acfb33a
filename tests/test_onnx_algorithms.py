"""The operators that are algorithms: ranking, suppression, Fourier transforms and scan outputs."""

from itertools import product

import numpy as np
import onnx
import pytest
from onnx_support import assert_same, check_model, parse_model, results_of, session_of
from support import INPUTS, run_stock

import tilestep

RNG = np.random.default_rng(0)


def built(text):
    model = parse_model(text)
    return tilestep.apply(model).compile(), session_of(model)


def assert_equal(runners, **feeds):
    ours, theirs = results_of(runners[0], feeds), runners[1].run(None, feeds)
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_top_k_with_ties_nans_and_any_k():
    runners = built("""main (float[r, n] x, int64[r, n] w, int64[1] j) =>
        (float[?, ?] a, int64[?, ?] b, float[?, ?] c, int64[?, ?] d, int64[?, ?] e, int64[?, ?] f,
         int64[?, ?] g, int64[?, ?] h) {
        k = Abs(j)
        a, b = TopK(x, k)
        c, d = TopK<largest = 0>(x, k)
        t = Transpose(w)
        e, f = TopK<axis = 0>(t, k)
        wide = Cast<to = 11>(x)
        unused, g = TopK(wide, k)
        narrow = Cast<to = 2>(w)
        spare, h = TopK<largest = 0>(narrow, k) }""")
    odd = np.float32([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, -1e-40])
    for rows, length in (1, 1), (0, 5), (3, 33), (2, 1500):
        few = RNG.integers(-9, 9, (rows, length))
        noise = RNG.standard_normal((rows, length), np.float32)
        mixed = np.where(few > 5, RNG.choice(odd, few.shape), few).astype("f")
        whole = RNG.choice([-(2**63), 2**63 - 1, -1, 0, 200, 2**40], few.shape)
        data = (noise, few), (np.sort(noise), np.sort(few)), (mixed, whole), (0 * noise, 0 * few)
        for (x, w), k in product(data, {0, 1, length // 30, length // 2, length}):
            assert_equal(runners, x=x, w=w, j=np.array([k]))
    with pytest.raises(tilestep.TilestepError):
        runners[0](x, w, np.array([length + 1]))


def test_top_k_of_constants_halves_and_nothing():
    check_model(
        parse_model("""main (float16[4, 70] x) => (float16[4, 3] a, int64[4, 3] b, int64[4, 0] c,
            float[3] d, int64[3] e) <int64[1] k = {3}, int64[1] none = {0},
            float[5] w = {2, 7, -1, 7, 3}> {
            a, b = TopK(x, k)  unused, c = TopK(x, none)  d, e = TopK(w, k) }""")
    )


def test_suppression_with_ties_flat_boxes_and_no_boxes():
    runners = built("""main (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most,
        float[1] given, float[1] least) => (int64[?, 3] x, int64[?, 3] y, int64[?, 3] z) {
        overlap = Sigmoid(given)
        x = NonMaxSuppression(boxes, scores, most, overlap, least)
        y = NonMaxSuppression<center_point_box = 1>(boxes, scores, most, overlap, least)
        known = IsNaN(scores)
        plain = Where(known, least, scores)
        z = NonMaxSuppression(boxes, plain, most) }""")
    shapes = (1, 1, 1), (2, 3, 600), (1, 2, 0), (0, 2, 5), (1, 0, 5)
    for (batch, classes, count), most, given in product(shapes, (-1, 0, 7, 2**62), (-2, 0, 99)):
        boxes = RNG.integers(-2, 12, (batch, count, 4)).astype("f")
        scores = RNG.integers(-3, 9, (batch, classes, count)).astype("f")
        scores[..., 5::17], boxes[:, 3::31, 1] = np.nan, np.nan
        limits = {"given": np.float32([given]), "least": np.float32([0])}
        assert_equal(runners, boxes=boxes, scores=scores, most=np.array([most]), **limits)


def test_an_overlap_threshold_out_of_range_is_refused():
    with pytest.raises(tilestep.InputError, match="between 0 and 1"):
        built("""main (float[1, 3, 4] b, float[1, 1, 3] s) => (int64[?, 3] y)
            <int64[1] k = {3}, float[1] overlap = {50}> {
            y = NonMaxSuppression(b, s, k, overlap) }""")


def test_true_positions():
    runners = built("""main (float[a, b, c] x, bool[n] keep) => (int64[3, ?] y, float[?] z) {
        y = NonZero(x)  z = Compress(x, keep) }""")
    for shape, share in product([(2, 3, 50), (1, 1, 1), (2, 0, 3), (2, 3, 0)], (0, 0.3, 1)):
        x = np.where(RNG.random(shape) < share, RNG.choice([1, -2, np.nan], shape), -0.0)
        assert_equal(runners, x=x.astype("f"), keep=RNG.random(x.size // 2) < share)


def test_running_sums_in_every_direction():
    runners = built("""main (float[a, b, c] x, int64[n] w) => (float[a, b, c] p, float[a, b, c] q,
        float[a, b, c] r, int64[n] s, int64[3] t) <int64 first = {0}, int64 last = {-1}> {
        p = CumSum<reverse = 1>(x, first)
        q = CumSum<exclusive = 1>(x, last)
        r = CumSum<exclusive = 1, reverse = 1>(x, last)
        s = CumSum(w, first)
        sizes = Shape(x)
        t = CumSum<exclusive = 1, reverse = 1>(sizes, first) }""")
    for shape in (1, 1, 1), (5, 2, 37), (2, 0, 3):
        x, w = RNG.integers(-9, 9, shape).astype("f"), RNG.integers(-(2**55), 2**55, shape[2])
        assert_equal(runners, x=x, w=w)


def as_pairs(z, dtype="f"):
    return np.stack([z.real, z.imag], -1).astype(dtype)


def test_fourier_transforms_of_any_length_agree_with_numpy():
    compiled, _ = built("""main (float[r, n, 2] x, float[r, n, 1] real, int64 more) =>
        (float[?, ?, 2] a, float[?, ?, 2] b, float[?, ?, 2] c, float[?, ?, 1] d) <int64 one = {1}> {
        extra = Abs(more)
        length = Add(extra, one)
        a = DFT(x, length)
        b = DFT<inverse = 1>(x)
        c = DFT<onesided = 1>(real, length)
        d = DFT<onesided = 1, inverse = 1>(c, length) }""")
    sizes = (1, 1, 1), (2, 2, 2), (0, 4, 4), (3, 5, 16), (17, 64, 7), (35, 97, 97), (2, 4099, 9000)
    for rows, count, length in sizes:
        x = RNG.standard_normal((rows, count, 2), np.float32)
        z = x.astype("f8") @ [1, 1j]
        forward = np.fft.fft(z, length), np.fft.ifft(z), np.fft.rfft(z.real, length)
        expected = [
            *map(as_pairs, forward),
            np.fft.irfft(forward[2], length)[..., None].astype("f"),
        ]
        assert_same(compiled(x, x[..., :1].copy(), np.array(length - 1)), expected, 2e-6)


def test_long_static_transforms_hold_no_matrix():
    model = parse_model("""main (float[1, 65536, 1] x, double[521, 3, 2] w, float[1000] window) =>
        (float[1, 65536, 2] a, double[521, 3, 2] b, float[1, 65, 501, 2] c)
        <int64 first = {0}, int64 hop = {1000}> {
        a = DFT(x)  b = DFT(w, "", first)  c = STFT(x, hop, window) }""")
    result = tilestep.apply(model)
    assert len(result.ir) < 1e6
    x, w = RNG.standard_normal((1, 65536, 1), np.float32), RNG.standard_normal((521, 3, 2))
    window = np.hanning(1000).astype("f")
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0].astype("f8"), 1000, 1)[:, ::1000]
    a, b, c = result.compile()(x, w, window)
    expected = np.fft.fft(x[..., 0].astype("f8")), np.fft.rfft(frames * window)
    assert_same([a, c], list(map(as_pairs, expected)), 2e-6)
    np.testing.assert_allclose(b, as_pairs(np.fft.fft(w @ [1, 1j], axis=0), "f8"), atol=1e-12)


def test_short_static_transforms_are_layers():
    model = parse_model("""main (float[2, 900, 1] x, float[400] window, float[3, 9, 2] half) =>
        (float[2, 4, 201, 2] a, float[3, 16, 1] b) <int64 hop = {160}> {
        a = STFT(x, hop, window)  b = DFT<onesided = 1, inverse = 1>(half) }""")
    assert len(tilestep.apply(model).layers) == 2
    check_model(model)


LOOP = """main (float[n] x, int64 last) => (float[n] y, float[?, n] a, bool[?] b, int64[?, 1, ?] c)
    <int64 zero = {0}> {
    starts = GreaterOrEqual(last, zero)
    y, a, b, c = Loop<body = b (int64 i, bool on, float[n] v) =>
            (bool more, float[n] next, float[n] row, bool flag, int64[1, ?] found) {
        next = Add(v, x)  row = Neg(v)  more = Less(i, last)  flag = Not(more)
        kept = Relu(x)  found = NonZero(kept) }>("", starts, x) }"""


def test_scan_outputs_of_a_loop_whose_end_depends_on_data():
    runners = built(LOOP)
    for size, last in product((1, 9), (0, 1, 2, 3, 6, 7, 1000)):
        assert_equal(runners, x=RNG.standard_normal(size, np.float32), last=np.array(last))
    shapes = [each.shape for each in runners[0](np.ones(3, "f"), np.array(-1))]
    assert shapes == [(3,), (0, 3), (0,), (0, 1, 0)]


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_a_scan_output_that_changes_its_shape_fails_the_call():
    compiled, _ = built("""main (float[1] x, bool twice) => (float[?] y, float[?, ?] rows)
        <int64 one = {1}> {
        extra = Cast<to = 7>(twice)  trips = Add(extra, one)
        y, rows = Loop<body = b (int64 i, bool on, float[?] v) => (bool on, float[?] w, float[?] r) {
            w = Concat<axis = 0>(v, x)  r = Neg(w) }>(trips, "", x) }""")
    assert compiled(np.ones(1, "f"), np.array(False))[1].tolist() == [[-1, -1]]
    with pytest.raises(tilestep.TilestepError):
        compiled(np.ones(1, "f"), np.array(True))


def test_scans_nest_and_run_backward():
    model = parse_model("""main (float[n, m] x) => (float[m, n] y) <float zero = {0}> {
        y = Scan<num_scan_inputs = 1, scan_output_axes = [1], scan_output_directions = [1],
                body = outer (float[m] row) => (float[m] sums) {
            last, sums = Scan<num_scan_inputs = 1, scan_input_directions = [1],
                body = inner (float s, float v) => (float t, float u) {
                    t = Add(s, v)  u = Neg(t) }>(zero, row) }>(x) }""")
    check_model(model, [(1, 1)], [(9, 4)])


def test_a_loop_without_a_condition_input_obeys_its_body():
    model = onnx.parser.parse_model((INPUTS / "faults/loop_without_condition.onnxtxt").read_text())
    np.testing.assert_array_equal(check_model(model)(np.ones((2, 4), "f")), np.full((2, 4), 1.5**3))


def test_they_run_inside_loops_and_branches():
    model = parse_model("""main (float[1, 1, n] x, float[1, n, 4] boxes) => (float[1, 1, n] y,
        int64[?, 1, 1, 1] best, int64[?, 1, 3] kept) <int64 trips = {5}, int64[1] k = {1},
        int64 axis = {2}, int64 two = {2}, int64[1] last = {3}> {
        y, best, kept = Loop<body = b (int64 i, bool on, float[1, 1, n] v) =>
                (bool on, float[1, 1, n] w, int64[1, 1, 1] at, int64[1, 3] box) {
            unused, at = TopK(v, k)
            box = NonMaxSuppression(boxes, v, k)
            early = Less(i, two)
            w = If(early) <
                then_branch = yes () => (float[1, 1, n] sums) { sums = CumSum(v, axis) },
                else_branch = no () => (float[1, 1, n] real) {
                    signal = Unsqueeze(v, last)  z = DFT(signal)
                    real = ReduceSum<keepdims = 0>(z, last) }> }>(trips, "", x) }""")
    check_model(model, [(1, 1, 11), (1, 11, 4)], [(1, 1, 32), (1, 32, 4)])


def test_upstream_lowers_them_too():
    model = parse_model("""main (float[1, 600, 1] x, float[1, 600, 4] boxes) =>
        (float[1, 600, 2] a, int64[1, 5, 1] b, int64[?, 3] c, float[1, 600, 1] d)
        <int64[1] k = {5}> {
        a = DFT(x)  unused, b = TopK<axis = 1>(x, k)
        scores = Transpose<perm = [0, 2, 1]>(x)  c = NonMaxSuppression(boxes, scores, k)
        d = Scan<num_scan_inputs = 1, body = b (float[600, 1] v) => (float[600, 1] w) {
            w = Neg(v) }>(x) }""")
    feeds = {"x": RNG.random((1, 600, 1), "f"), "boxes": RNG.random((1, 600, 4), "f")}
    ours = run_stock(tilestep.apply(model).ir, *feeds.values())
    assert_same(ours, session_of(model).run(None, feeds))
