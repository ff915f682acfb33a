"""NaN and long sums on a GPU."""

import numpy as np
from onnx_support import parse_model, with_constants

import tilestep


def test_a_clip_keeps_nan(api):
    model = parse_model("""g (float[1,1,1,4] x, float[1,1,1,1] w) => (a, b)
        <float zero = {0}, float six = {6}> {
        a = Clip(x, zero, six)  c = Conv(x, w)  b = Clip(c, zero, six)}""")
    model = with_constants(model, w=np.ones((1, 1, 1, 1), "f"))
    for y in tilestep.apply(model, device=api).compile()(np.float32([[[[np.nan, -1, 2, 7]]]])):
        np.testing.assert_array_equal(y.ravel(), [np.nan, 0, 2, 6])


def test_long_sums_keep_the_bound(api):
    model = parse_model("""g (float[1,2,200,200] x, float[40000,8] w) => (mean, sums) {
        mean = GlobalAveragePool(x)  rows = Flatten<axis=2>(x)  sums = MatMul(rows, w)}""")
    compiled = tilestep.apply(
        with_constants(model, w=np.ones((40_000, 8), "f")), device=api
    ).compile()
    mean, sums = compiled(np.full((1, 2, 200, 200), 0.7, "f"))
    np.testing.assert_allclose(mean, 0.7, rtol=1e-4)
    np.testing.assert_allclose(sums, 28_000, rtol=1e-4)
