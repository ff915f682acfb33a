"""The reference of a layer, and the repeating data that makes that of a large one short."""

from dataclasses import replace

import numpy as np
import pytest
from support import dense_task

from tilestep.passes.measure import repeats
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir.build import build_kernel
from tilestep.schedules.conv.problem import Window
from tilestep.schedules.conv.reference import Reference
from tilestep.schedules.schedule import Schedule


@pytest.fixture
def always_repeating(monkeypatch):
    monkeypatch.setattr(repeats, "_DEAR_FLOPS", 0)


@pytest.mark.parametrize(("size", "kernel", "stride"), [(40, 3, 1), (61, 7, 2), (33, 1, 1)])
def test_repeating_data_passes_a_right_kernel_and_shows_any_wrong_row(
    size, kernel, stride, always_repeating
):
    task = dense_task(4, 8, size, kernel, stride)
    assert repeats.Repeats.of(task.problem).spared > 0
    bench, right = ConvBench(task), build_kernel(task, Schedule())
    assert bench.check(right) < 1e-5
    rows = bench._output.array.reshape(task.problem.extents["h"], -1)
    for row in range(len(rows)):

        def run(calls, addresses, row=row):
            right.run(calls, addresses)
            rows[row, -1] += np.float32(1)

        assert bench.check(replace(right, run=run)).kind == "wrong"


def test_the_reference_fills_the_gaps_of_a_spread_image_with_its_padding():
    dense = dense_task(1, 1, 3, 1).problem
    windows = Window(), Window(), Window(size=3, out=5, spread=2)
    pool = replace(dense, windows=windows, weights=None, combine="min", pad_value="inf")
    image = np.arange(1.0, 4, dtype="f").reshape(1, 1, 1, 1, 1, 3)
    assert Reference(pool, image, None, []).expected.ravel().tolist() == [1, np.inf, 2, np.inf, 3]
