"""Softmax, the norms and attention as single kernels, against ONNX Runtime."""

import math
from dataclasses import replace

import numpy as np
import pytest
from onnx_support import (
    assert_same,
    parse_model,
    random_feeds,
    results_of,
    session_of,
    with_constants,
)

import tilestep
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.rehearsal.calls import script_of
from tilestep.passes.mlir.rehearsal.timing import race
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.schedules.schedule import Schedule

RNG = np.random.default_rng(0)
TARGETS = [None, *["avx2"] * (host_target().isa.name == "avx512")]


class Built:
    def __init__(self, text, constants=(), **options):
        self.model = with_constants(parse_model(text), **dict(constants))
        self.compiled = tilestep.apply(self.model, **options).compile()
        self.session = session_of(self.model)

    def check(self, *shapes, change=lambda feeds: None, bound=2e-5):
        """Returns the kinds of the kernels that ran."""
        feeds = random_feeds(self.model, shapes)
        change(feeds)
        expected = self.session.run(None, feeds)
        for self.compiled.threads in (1, 3):
            assert_same(results_of(self.compiled, feeds), expected, bound)
        times = self.compiled.profile(*feeds.values(), seconds=0)
        return [op.kernel.split()[0] for op in times[:-1]]


def normal(*shape):
    return RNG.standard_normal(shape).astype("f")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("axis", [1, 2])
def test_a_softmax_takes_any_sizes_masks_and_large_logits(axis, target):
    built = Built(f"g (float[A,B,C] x) => (y) {{y = Softmax<axis={axis}>(x)}}", target=target)

    def spoil(feeds):
        feeds["x"] *= np.float32([1, 1e4])[:, None, None]
        feeds["x"][RNG.random(feeds["x"].shape) < 0.3] = -np.inf
        feeds["x"][:, 0, :] = feeds["x"][:, :, 0] = 0.5

    for shape in ((2, 1, 1), (2, 7, 16), (2, 70, 37), (2, 3, 9001), (2, 700, 65)):
        assert built.check(shape) == built.check(shape, change=spoil) == ["softmax"]
    assert built.compiled(np.zeros((2, 0, 5), "f")).shape == (2, 0, 5)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_without_a_softmax_is_nan_and_spoils_no_other(bad):
    x = normal(6, 21)
    x[2, slice(None) if bad < 0 else 19] = bad
    y = Built("g (float[6,21] x) => (y) {y = Softmax(x)}").compiled(x)
    assert np.isnan(y[2]).all() and np.allclose(np.delete(y, 2, 0).sum(1), 1)


NORMS = {
    "operator": "y = LayerNormalization(x, s, b)",
    "spelled": """m = ReduceMean(x, last)  c = Sub(x, m)  p = Pow(c, two)  v = ReduceMean(p, last)
        e = Add(v, tiny)  r = Sqrt(e)  n = Div(c, r)  t = Mul(n, s)  y = Add(t, b)""",
    "root mean square": """p = Mul(x, x)  v = ReduceMean(p, last)  e = Add(v, tiny)  r = Sqrt(e)
        i = Reciprocal(r)  n = Mul(x, i)  y = Mul(s, n)""",
    "between others": "a = Add(x, b)  n = LayerNormalization(a, s)  y = Gelu(n)",
    "logarithm": "y = LogSoftmax(x)",
    "unit": "y = LpNormalization(x)",
    "extremes": """h = ReduceMax(x, last)  c = Sub(h, x)  l = ReduceMax(c, last)  y = Div(c, l)""",
}


@pytest.mark.parametrize(
    ("name", "width"), list(zip(NORMS, (40, 384, 8, 19, 33, 4, 100), strict=True))
)
def test_a_norm_is_one_kernel_however_it_is_spelled(name, width):
    built = Built(
        f"""g (float[N,L,{width}] x, float[{width}] s, float[{width}] b) => (y)
        <int64[1] last = {{-1}}, float two = {{2}}, float tiny = {{1e-5}}> {{{NORMS[name]}}}""",
        {"s": normal(width), "b": normal(width)},
    )
    for rows in ((1, 1), (3, 7), (2, 1031)):
        assert built.check((*rows, width)) == ["norm"]


@pytest.mark.parametrize("shape", [(5, 384), (2, 300_000)])
def test_a_large_mean_does_not_swamp_the_variance(shape):
    x, text = normal(*shape) + np.float32(1000), "x".join(map(str, shape)).replace("x", ",")
    built = Built(f"g (float[{text}] x) => (y) {{y = MeanVarianceNormalization<axes=[1]>(x)}}")
    wide = x.astype(np.float64)
    exact = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    assert np.abs(built.compiled(x) - exact).max() < 5e-4


AFTER_A_LAYER = {
    "instance": "n = InstanceNormalization(c, s, b)",
    "groups of 4": "n = GroupNormalization<num_groups=10>(c, s, b)",
    "groups of 20": "n = GroupNormalization<num_groups=2>(c, s, b)",
    "channels": "n = Softmax<axis=1>(c)",
    "exported groups": """size = Shape(c)  f = Reshape(c, grouped)
        i = InstanceNormalization(f, ones, zeros)  n = Reshape(i, size)""",
}


@pytest.mark.parametrize("sizes", ["2,5,9,11", "N,5,H,W"])
@pytest.mark.parametrize("name", AFTER_A_LAYER)
def test_a_norm_follows_the_layout_of_the_layers_around_it(name, sizes):
    built = Built(
        f"""g (float[{sizes}] x, float[40,5,1,1] v, float[6,40,1,1] w, float[40] s, float[40] b)
        => (y{", n" * (name == "channels")}) <int64[3] grouped = {{0, 5, -1}},
        float[5] ones = {{1, 1, 1, 1, 1}}, float[5] zeros = {{0, 0, 0, 0, 0}}>
        {{c = Conv(x, v)  {AFTER_A_LAYER[name]}  y = Conv(n, w)}}""",
        {"v": normal(40, 5, 1, 1), "w": normal(6, 40, 1, 1), "s": normal(40), "b": normal(40)},
    )
    for shape in [(2, 5, 9, 11), *[(1, 5, 33, 20)] * ("N" in sizes)]:
        kinds = built.check(shape)
        assert len(kinds) == 3 and kinds[1] in ("norm", "softmax")


def test_a_spelled_out_gelu_is_one_kernel():
    built = Built("""g (float[N,70] x) => (y) <float a = {0.5}, float b = {0.0447}, float c = {1}> {
        h = Mul(x, a)  s = Mul(x, x)  u = Mul(s, x)  v = Mul(u, b)  w = Add(x, v)  t = Tanh(w)
        o = Add(t, c)  y = Mul(h, o)}""")
    assert built.check() == ["elementwise"]


def test_a_value_that_is_also_a_result_is_still_written():
    built = Built("""g (float[9,20] x, float[20] s) => (a, m, y) {
        a = Tanh(x)  y, m = LayerNormalization(a, s)}""")
    built.check()


def attention(mask, *, sizes="N,H,L,K", depth=15, features=20, after="", results="y", kind="float"):
    n, h, queries, keys = sizes.split(",")
    return f"""g ({kind}[{n},{h},{queries},{depth}] q, {kind}[{n},{h},{keys},{depth}] k,
        {kind}[{n},{h},{keys},{features}] v, {kind}[{mask}] m) => ({results})
        <float root = {{3.9}}, float zero = {{0}}> {{
        t = Transpose<perm=[0,1,3,2]>(k)  s = MatMul(q, t)  r = CastLike(root, q)  d = Div(s, r)
        a = Add(d, m)  {after or "p = Softmax(a)"}  o = MatMul(p, v)
        y = Transpose<perm=[0,2,1,3]>(o)}}"""


def attention_shapes(n, h, queries, keys, mask):
    return (n, h, queries, 15), (n, h, keys, 15), (n, h, keys, 20), mask


def hide_keys(feeds):
    """The first blocks of keys are hidden from every query, and the logits are large."""
    feeds["q"] *= 10
    feeds["m"][RNG.random(feeds["m"].shape) < 0.3] = np.finfo("f").min
    feeds["m"][..., : feeds["m"].shape[-1] * 2 // 3] = -np.inf
    feeds["m"][..., -1] = 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("by_query", [False, True])
def test_attention_takes_any_sizes_and_masks(by_query, target):
    built = Built(attention("N,1,L,K" if by_query else "N,1,1,K", sizes="N,3,L,K"), target=target)
    for n, queries, keys in (
        (1, 1, 1),
        (1, 3, 2000),
        (2, 17, 5),
        (1, 64, 96),
        (2, 45, 301),
        (1, 130, 97),
    ):
        shapes = attention_shapes(n, 3, queries, keys, (n, 1, queries if by_query else 1, keys))
        assert built.check(*shapes) == built.check(*shapes, change=hide_keys) == ["attention"]
    built.check(*attention_shapes(2, 3, 40, 50, (2, 1, 1, 1)))
    for queries in (0, 2, 9):
        empty = [np.ones(shape, "f") for shape in attention_shapes(1, 3, queries, 0, (1, 1, 1, 0))]
        assert not built.compiled(*empty).any()


@pytest.mark.parametrize(("kind", "kernel"), [("float", "attention"), ("float16", "softmax")])
def test_attention_of_static_sizes(kind, kernel):
    built = Built(attention("2,33,100", sizes="1,2,33,100", depth=64, features=8, kind=kind))
    assert kernel in built.check()


@pytest.mark.skipif(host_target().isa.name != "avx512", reason="it needs AVX-512")
def test_paired_scores_are_used_only_where_they_are_accurate():
    model = parse_model(attention("N,1,1,K", sizes="N,2,L,K", depth=32))
    source, target = read_input(model, Options()), replace(host_target(), cpu="znver4")
    plain, paired = (
        Network(source, CpuDevice(target, may_pair=flag), is_whole=True)
        .compile(lambda _: Schedule())
        .load()
        for flag in (False, True)
    )
    for queries, keys in ((70, 200), (1, 1), (16, 33)):
        shapes = (2, 2, queries, 32), (2, 2, keys, 32), (2, 2, keys, 20), (2, 1, 1, keys)
        q, k, v, m = (normal(*shape) for shape in shapes)
        q[:, :, 0] = 0
        for scale in (1, 1e4, 1e-4):
            inputs = q * np.float32(scale), k / np.float32(scale), v, m
            assert_same([paired(*inputs)], [plain(*inputs)], 5e-6)
        assert keys == 1 or not np.array_equal(paired(q, k, v, m), plain(q, k, v, m))
        for outlier in (1e4, np.inf, np.nan):
            k[:, :, 0, 3], m[..., 0] = outlier, -1e9
            np.testing.assert_allclose(paired(q, k, v, m), plain(q, k, v, m), atol=1e-6)


@pytest.mark.parametrize("queries", [5, 20])
def test_a_query_that_sees_no_key_is_nan_unless_the_model_guards_it(queries):
    guard = "w = Softmax(a)  n = IsNaN(w)  p = Where(n, zero, w)"
    for after, expected in (("", np.nan), (guard, 0)):
        built = Built(attention(f"{queries},30", sizes=f"1,2,{queries},30", after=after))
        assert built.check() == ["attention"]
        feeds = random_feeds(built.model)
        feeds["m"][4] = -np.inf
        y = built.compiled(**feeds)
        np.testing.assert_array_equal(y[0, 4], expected)
        assert np.isfinite(np.delete(y, 4, 1)).all()


@pytest.mark.parametrize("results", ["y, p", "y, s", "y, d"])
def test_attention_whose_scores_are_needed_elsewhere_writes_them(results):
    assert "attention" not in Built(attention("30", sizes="2,2,20,30", results=results)).check()


def test_embeddings_are_copied_by_a_kernel_and_their_indices_checked():
    text = "g (int64[N,L] i, float[50,24] table) => (y) {y = Gather(table, i)}"
    built = Built(text, {"table": normal(50, 24)})
    indices = RNG.integers(-50, 50, (3, 400))
    assert "gather" in built.check(change=lambda feeds: feeds.update(i=indices))
    with pytest.raises(tilestep.InputError):
        built.compiled(np.array([[3, 50]]))


@pytest.mark.parametrize("target", TARGETS)
def test_erf_and_exp_keep_their_digits_over_the_whole_range(target):
    built = Built("g (float[N] x) => (y, z) {y = Erf(x)  z = Exp(x)}", target=target)
    small = np.geomspace(1e-30, 87, 20_000)
    x = np.float32([*small, *-small, *np.linspace(-6, 6, 50_001)])
    erf, exp = built.compiled(x)
    np.testing.assert_allclose(erf, np.vectorize(math.erf)(x.astype("d")), rtol=3e-6)
    np.testing.assert_allclose(exp, np.exp(x.astype("d")), rtol=4e-7)
    erf, exp = built.compiled(np.float32([np.nan, np.inf, -np.inf, -1e30, 0]))
    np.testing.assert_array_equal(erf, [np.nan, 1, -1, -1, 0])
    np.testing.assert_array_equal(exp, [np.nan, np.inf, 0, 0, 1])


@pytest.mark.parametrize("target", TARGETS)
def test_log_keeps_its_digits_over_the_whole_range(target):
    built = Built("g (float[N] x) => (y) {y = Log(x)}", target=target)
    x = np.float32([*np.geomspace(2e-45, 3e38, 20_000), *np.linspace(0.5, 2, 50_001)])
    np.testing.assert_allclose(built.compiled(x), np.log(x.astype("d")), rtol=4e-7)
    ends = built.compiled(np.float32([np.nan, np.inf, -np.inf, -1, 0, -0.0]))
    np.testing.assert_array_equal(ends, [np.nan, np.inf, np.nan, np.nan, -np.inf, -np.inf])


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_a_border_of_any_size_is_copied_by_a_kernel(mode):
    built = Built(f"""g (float[N,5,H,W] x) => (y) <int64[8] pads = {{0, 0, 1, 2, 0, 0, 2, 1}}>
        {{y = Pad<mode="{mode}">(x, pads)}}""")
    assert all("gather" in built.check(shape) for shape in ((1, 5, 3, 4), (2, 5, 40, 51)))


def test_a_network_with_fused_kernels_can_be_rehearsed():
    model = parse_model("""g (float[1,L,32] x, float[32,32] v, float[32,32] w, float[32] s) => (y) {
        a = MatMul(x, v)  n = LayerNormalization(a, s)  t = Transpose<perm=[0,2,1]>(n)
        p = MatMul(n, t)  e = Softmax(p)  o = MatMul(e, a)  y = MatMul(o, w)}""")
    model = with_constants(model, v=normal(32, 32), w=normal(32, 32), s=normal(32))
    network = Network(read_input(model, Options()), CpuDevice(host_target(), 2), is_whole=True)
    plan = network.launch_plan(lambda _: Schedule())
    seconds = race([script_of(plan, network.target, 2, "tight")], rounds=1, seconds=0)
    assert [str(node).split()[0] for node in network.graph.nodes][1:3] == ["norm", "attention"]
    assert seconds.shape == (1, 1, 4)
