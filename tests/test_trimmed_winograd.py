"""Winograd's last tiles compute only the outputs that exist, on the weights of the whole ones."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from onnx_support import assert_same, session_of
from support import dense_task
from test_outliers import assert_marks_stay_local, built, layer

from tilestep import Schedule, TrimmedWinograd, Winograd
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir.build import build_kernel
from tilestep.passes.mlir.steering import steer
from tilestep.schedules.conv.problem import Window
from tilestep.schedules.conv.winograd import MAX_POINTS, Filtering, LastFiltering
from tilestep.schedules.rules import resolve
from tilestep.schedules.space import Space


@pytest.mark.parametrize("taps", [1, 2, 3, 5, 7])
def test_every_last_tile_filters_exactly_with_the_weights_of_the_whole(taps):
    for outputs in range(2, MAX_POINTS + 2 - taps):
        whole = Filtering(Window(40, 41 - taps, taps), outputs)
        for last in (LastFiltering(whole.window, rest, whole) for rest in range(1, outputs)):
            weights = [whole.filter_matrix[place] for place in last.places]
            for output, tap, source in product(*map(range, (last.outputs, taps, last.points))):
                terms = zip(last.output_matrix[output], weights, last.input_matrix, strict=True)
                assert sum(a * g[tap] * b[source] for a, g, b in terms) == (output + tap == source)


@pytest.mark.parametrize(
    ("size", "stride", "text"),
    [
        (14, 1, "trimmed_winograd(4,3) registers(k=8,t=3) tile(t,6) parallel(t=2)"),
        (13, 2, "trimmed_winograd(3,2) registers(k=8,t=5) tile(t,12) parallel(k=2)"),
    ],
)
def test_threads_and_steered_kernels_agree_on_where_tiles_lie(size, stride, text):
    task, schedule = dense_task(16, 32, size, 3, stride, threads=2), Schedule.parse(text)
    for kernel in (build_kernel(task, schedule), steer(task, schedule).whole):
        assert ConvBench(task).check(kernel) < 2e-5


def test_blocks_run_across_a_batch_of_any_size_and_marks_stay_local():
    model = layer(("N", 16, 7, 10), (3, 3))
    schedule = "trimmed_winograd(3,4) registers(k=8,t=4) tile(t,8)"
    compiled = built(model, schedule, shapes={"x": (2, 16, 7, 10)})
    for batch in (1, 5):
        x = np.random.default_rng(batch).standard_normal((batch, 16, 7, 10), "f")
        assert_same([compiled(x)], session_of(model).run(None, {"x": x}))
    assert_marks_stay_local(model, compiled, (2, 16, 7, 10))


def test_it_is_offered_and_preferred_only_where_it_saves_products():
    task = replace(dense_task(256, 256, 14, 3), cold=True)
    whole, trimmed = (resolve(task, Schedule((x(4, 4),))) for x in (Winograd, TrimmedWinograd))
    assert (whole.nest.flops, trimmed.nest.flops) == (2 * 256**2 * 24**2, 2 * 256**2 * 22**2)
    assert trimmed.family.estimate(trimmed).seconds < whole.family.estimate(whole).seconds
    assert TrimmedWinograd in map(type, Space(task, ["winograd"]).algorithms)
    assert TrimmedWinograd not in map(type, Space(dense_task(16, 16, 300, 3)).algorithms)
