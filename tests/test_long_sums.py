"""Equal terms round the same way at every step, so they are the worst case of a long sum."""

import numpy as np
import pytest
from onnx_support import parse_model, with_constants
from support import network_of, single_op, tensor

import tilestep
from tilestep.schedules.space import Space

TERM = np.float32(0.7)


def flat(*shape):
    return np.full(shape, TERM)


def assert_all_near(actual, expected, name=""):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("declared", "shape"),
    [("1,1,1080,1920", None), ("1,16,250,250", None), ("1,16,H,W", (1, 16, 1, 300_000))],
)
def test_reductions_pools_and_norms(declared, shape):
    shape = shape or tuple(map(int, declared.split(",")))
    channels, count, term = shape[1], shape[2] * shape[3], float(TERM)
    expected = {
        "ReduceMean(x)": term,
        "ReduceSum(x, pixels)": term * count,
        "ReduceL2(x, pixels)": term * count**0.5,
        "ReduceLogSum(x, pixels)": np.log(term * count),
        "GlobalAveragePool(x)": term,
        "GlobalLpPool(x)": term * count**0.5,
        "InstanceNormalization<epsilon=1.0>(x, ones, ones)": 1,
        "RMSNormalization<axis=2, epsilon=0.0>(x, one)": 1,
        "LpNormalization<p=1>(rows)": 1 / count,
        "CumSum(rows, last)": term * np.arange(1, count + 1),
    }
    nodes = " ".join(f"y{i} = {node}" for i, node in enumerate(expected))
    model = parse_model(f"""<ir_version: 10, opset_import: ["" : 23]>
        g (float[{declared}] x) => ({", ".join(f"y{i}" for i in range(len(expected)))})
        <int64[2] pixels = {{2, 3}}, int64 last = {{-1}}, float one = {{1}}> {{
        rows = Flatten<axis=2>(x)  {nodes}}}""")
    compiled = tilestep.apply(with_constants(model, ones=np.ones(channels, "f"))).compile()
    for (node, value), actual in zip(expected.items(), compiled(flat(*shape)), strict=True):
        assert_all_near(actual, np.broadcast_to(value, actual.shape), node)


def test_softmax_and_attention_over_many_keys():
    compiled = tilestep.apply(
        parse_model("""g (float[1,2,4] q, float[1,4,K] k, float[1,K,4] v, float[K,16] x) => (y, p) {
            s = MatMul(q, k)  w = Softmax(s)  y = MatMul(w, v)  p = Softmax<axis=0>(x)}""")
    ).compile()
    count = 100_000
    x = np.zeros((count, 16), "f")
    x[0] = 0.35
    y, p = compiled(flat(1, 2, 4), flat(1, 4, count), flat(1, count, 4), x)
    assert_all_near(y, TERM)
    assert_all_near(p[1:], 1 / (np.exp(0.35) + count - 1))


def test_many_updates_scattered_onto_one_element():
    compiled = tilestep.apply(
        parse_model("""g (float[2] x, int64[N] places, float[N] updates) => (y) {
            y = ScatterElements<reduction="add">(x, places, updates)}""")
    ).compile()
    assert_all_near(compiled(flat(2), np.ones(199_999, "i8"), flat(199_999)), [TERM, 140_000])


def run(text, *arrays, schedule=None):
    def choose(site):
        return (
            tilestep.Schedule.parse(schedule)
            if schedule
            else Space(site.task).first_guess().schedule
        )

    return network_of(text).compile(choose).load()(*arrays)


@pytest.mark.parametrize(
    ("declared", "schedule"), [(400_001, None), (400_001, "direct tile(c,4)"), ("?", None)]
)
def test_a_deep_product(declared, schedule):
    text = single_op("matmul", tensor(3, declared), tensor(declared, 16), tensor(3, 16))
    arrays = flat(3, 400_001), np.ones((400_001, 16), "f"), np.zeros((3, 16), "f")
    assert_all_near(run(text, *arrays, schedule=schedule), 400_001 * float(TERM))


def test_stretches_of_a_window_take_each_term_once():
    text = single_op(
        "conv_2d_nhwc_hwcf", tensor(1, 41, 40, 7), tensor(40, 37, 7, 16), tensor(1, 2, 4, 16)
    )
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, shape).astype("f") for shape in ((1, 41, 40, 7), (40, 37, 7, 16)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (40, 37), (1, 2))
    expected = np.einsum("nhwcrs,rsck->nhwk", windows, w)
    np.testing.assert_array_equal(run(text, x, w, np.zeros((1, 2, 4, 16), "f")), expected)


def test_sums_that_are_left_to_loops():
    text = """func.func @main(%x: tensor<?x?xf32>, %init: tensor<?xf32>, %m: memref<200000xf32>,
                              %total: memref<f32>) -> (tensor<?xf32>, tensor<?xf32>) {
      linalg.reduce { arith.addf } ins(%m : memref<200000xf32>) outs(%total : memref<f32>) dimensions = [0]
      %sum, %top = linalg.generic {iterator_types = ["parallel", "reduction"], indexing_maps = [
          affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>]}
        ins(%x : tensor<?x?xf32>) outs(%init, %init : tensor<?xf32>, tensor<?xf32>) {
        ^bb0(%a: f32, %s: f32, %t: f32):
          %more = arith.addf %a, %s : f32
          %larger = arith.maximumf %a, %t : f32
          linalg.yield %more, %larger : f32, f32
      } -> (tensor<?xf32>, tensor<?xf32>)
      return %sum, %top : tensor<?xf32>, tensor<?xf32>
    }"""
    total = np.array(1000, "f")
    sums, tops = run(text, flat(2, 200_000), np.float32([0, 500]), flat(200_000), total)
    assert_all_near([*sums, total, *tops], [140_000, 140_500, 141_000, TERM, 500])
