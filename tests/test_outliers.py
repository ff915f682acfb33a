"""Under Winograd, a pixel changes only the outputs whose windows hold it."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from gpu_support import only
from onnx_support import session_of
from small_networks import with_weights
from support import dense_task
from test_accuracy import BOUND

import tilestep
from tilestep import Schedule
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir.build import build_kernel
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.rules import resolve

MARKS = np.nan, np.inf, -np.inf, 20, 50, 100, 1e3, 1e6, -9999, -3e30


def layer(shape, kernel, stride=1, dilation=1, pad=1, *, constant_weights=True):
    weights = 20, shape[1], *kernel
    given = "" if constant_weights else f", float{list(weights)} w"
    sizes = f"strides = {[stride] * 2}, dilations = {[dilation] * 2}, pads = {[pad] * 4}"
    text = (
        f"g (float[{', '.join(map(str, shape))}] x{given}) => (y) {{y = Conv <{sizes}> (x, w, b)}}"
    )
    return with_weights(text, b=(20,), **({"w": weights} if constant_weights else {}))


def built(model, schedule, **options):
    with tilestep.Lowering(model, algorithms="all", **options) as lowering:
        with lowering.transaction() as step:
            step.apply(*Schedule.parse(schedule))
            step.commit()
        return lowering.compile()


def marked_images(shape):
    """One value, one pixel or one patch of each image marks missing data."""
    random, rng = Random(0), np.random.default_rng(0)
    for mark in MARKS:
        for side, channels in ((1, 1), (1, shape[1]), (9, shape[1])):
            clean = rng.standard_normal(shape, np.float32)
            image, (h, w) = clean.copy(), map(random.randrange, shape[2:])
            image[0, -channels:, h : h + side, w : w + side] = mark
            yield clean, image


def assert_marks_stay_local(model, compiled, shape, **others):
    peer = session_of(model)
    for clean, image in marked_images(shape):
        usual, expected = (peer.run(None, {"x": x, **others})[0] for x in (clean, image))
        actual, is_apart = compiled(image, *others.values()), usual == expected
        assert (
            np.abs(actual[is_apart] - usual[is_apart]).max(initial=0) < BOUND * np.abs(usual).max()
        )
        finite = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=BOUND * finite)


@pytest.mark.parametrize(
    ("schedule", "shape", "window"),
    [
        ("winograd(6,6)", (2, 24, 21, 20), [(3, 3)]),
        ("winograd(4,3) parallel(k=2)", (1, 35, 19, 18), [(3, 3), 2]),
        ("winograd(2,4)", (1, 3, 20, 23), [(5, 5), 1, 2, 0]),
        ("winograd(4,4)", (1, 16, 9, 10), [(3, 3), 1, 1, 4]),
        ("winograd(4,4) pack(image)", (1, 3, 25, 30), [(7, 7), 2, 1, 3]),
        ("paired_winograd(4,4)", (1, 48, 14, 15), [(3, 3)]),
    ],
)
def test_a_mark_spoils_no_other_window(schedule, shape, window):
    model = layer(shape, *window)
    try:
        compiled = built(model, schedule, threads=1 + ("parallel" in schedule))
    except tilestep.IllegalDecision as refusal:
        if "paired" not in schedule:
            raise
        pytest.skip(str(refusal))
    assert_marks_stay_local(model, compiled, shape)


def test_with_weights_and_sizes_that_are_given_at_run_time():
    model = layer((1, 16, "H", "W"), (3, 3), constant_weights=False)
    compiled = built(model, "winograd(4,4)", shapes={"x": (1, 16, 16, 16)})
    weights = np.random.default_rng(1).standard_normal((20, 16, 3, 3), np.float32)
    for shape in ((1, 16, 13, 18), (1, 16, 2, 5)):
        assert_marks_stay_local(model, compiled, shape, w=weights)


@only("vulkan", "cuda")
def test_on_a_gpu(api):
    model = layer(shape := (1, 18, 10, 11), (3, 3))
    assert_marks_stay_local(model, built(model, "winograd(4,4)", device=api), shape)


@pytest.mark.parametrize(("channels", "kernel", "stride"), [(3, 7, 2), (16, 3, 1), (64, 3, 2)])
def test_the_bench_times_the_usual_path(channels, kernel, stride):
    """The plain sums are several times slower, so that a few would misjudge a schedule."""
    task = replace(dense_task(channels, 16, 48, kernel, stride), cold=True)
    schedule = Schedule.parse("winograd(4,4)")
    bench, tiles = ConvBench(task), resolve(task, schedule).nest.extents["t"]
    timer = bench.timer(kernel := build_kernel(task, schedule))
    assert bench.check(kernel) < BOUND
    for _ in range(8):
        timer(1)
        verdicts = bench._scratch.array[-round_up(tiles, 16) :][:tiles]
        assert (verdicts == 1).all()
