"""Bands of a large op, and the repeating data that makes its reference short."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from generators import random_task
from support import dense_task

from tilestep.passes.measure import repeats
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir.build import build_kernel
from tilestep.schedules.conv import probe
from tilestep.schedules.elements import size_of
from tilestep.schedules.measurement import Failed
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space


@pytest.mark.parametrize("schedule", ["winograd(4,4) tile(t,24)", "direct pack(image) tile(h,8)"])
def test_a_band_has_the_real_strides_and_the_whole_schedule(schedule):
    task = dense_task(64, 64, 600, 3)
    plan = resolve(task, Schedule.parse(schedule))
    part = plan.family.part(plan, "band")
    band = part.task.problem
    assert (band.image, band.output) == (task.problem.image, task.problem.output)
    assert part.schedule == plan.family.spell_out(plan)
    assert part.scale == pytest.approx(600 / band.extents["h"])
    assert part.scale > 8


@pytest.mark.parametrize("seed", range(12))
def test_a_band_stays_inside_the_buffers_at_every_place(seed, monkeypatch):
    monkeypatch.setattr(probe, "_BAND_SECONDS", 1e-9)
    random = Random(seed)
    task = random_task(random)
    candidate = Space(task).draw(random)
    part = candidate.family.part(candidate.plan, "band")
    whole, band = task.problem, part.task.problem
    shifts = ConvBench(task)._shifts(part) if part.places else []
    for image, _, output, *_ in shifts:
        for shift, own, theirs in (
            (image, band.operands[0], whole.operands[0]),
            (output, (band.output, band.output_extents), (whole.output, whole.output_extents)),
        ):
            size = size_of(own[0].type)
            assert shift + own[0].span(own[1]) * size <= theirs[0].span(theirs[1]) * size
    assert not isinstance(
        ConvBench(part.task).check(build_kernel(part.task, part.schedule)), Failed
    )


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
