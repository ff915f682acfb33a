"""Kernels that take their loops at run time, and the bands that they run."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from differential import STEERED, mismatches
from support import dense_task

from tilestep.passes.measure import bands
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.measure.buffers import Fenced
from tilestep.passes.mlir import objects
from tilestep.passes.mlir.steering import steer
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.prior.guesses import ranked_pool
from tilestep.search.prior.prior import shipped_prior

OUTER_STAGES = "parallel", "order", "tiles", "prefetch"


@pytest.mark.parametrize("first", [0, 20])
def test_a_steered_kernel_is_right_under_any_schedule(first):
    assert list(mismatches(range(first, first + 20), compiler=STEERED)) == []


@pytest.mark.parametrize(
    ("algorithm", "kernel", "groups"),
    [("direct", 3, 1), ("direct", 3, 96), ("winograd", 3, 1), ("paired", 1, 1), ("strassen", 1, 1)],
)
def test_one_compiled_kernel_runs_every_loop_and_prefetch_rightly(algorithm, kernel, groups):
    task = replace(dense_task(96, 96, 40, kernel, groups=groups, threads=2), cold=True)
    space, bench = Space(task, [algorithm]), ConvBench(task)
    best = ranked_pool(space, shipped_prior().scores)[0]
    outer = [number for number, stage in enumerate(space.stages) if stage.name in OUTER_STAGES]
    others = {c for stage in outer for c in space.alternatives(best, stage)}
    alike = [candidate for candidate in others if candidate.band_code == best.band_code]
    assert len(alike) > 6
    assert all(c.plan.channel_blocks + best.plan.channel_blocks > 2 for c in others - {*alike})
    code, compiled = steer(task, best.schedule).code, objects._compile.cache_info().misses
    for candidate in alike:
        steered = steer(task, candidate.schedule)
        assert steered.code == code
        assert bench.check(steered.whole) < 1e-4, candidate.text
    assert objects._compile.cache_info().misses == compiled


@pytest.mark.parametrize(
    "text",
    [
        "direct reorder(h,w,k)",
        "direct registers(k=8,w=4) reorder(k,h,w) tile(h,8)",
        "winograd(4,4) registers(k=8,t=4) tile(t,8)",
        "winograd(4,4) registers(k=8,t=4) tile(t,64)",
    ],
)
def test_a_band_computes_its_share_of_the_outputs_and_bands_sweep_the_op(text):
    task, schedule = dense_task(16, 64, 32, 3), Schedule.parse(text)
    steered, bench = steer(task, schedule), ConvBench(task)
    weights = Fenced(steered.whole.packed_size, "f32")
    weights.array[:] = steered.whole.prepack(bench._logical_weights())
    addresses = bench._addresses(weights.address, scratch := Fenced(steered.whole.scratch, "f32"))
    steered.whole.run(1, addresses)
    output, start = bench._output.array, 0.0
    expected, swept = output.copy(), np.zeros(output.shape, bool)
    assert not resolve(task, schedule).packs_image
    for _ in range(2):
        band, shares = steered.band_from(start, False), []
        output[:] = scratch.array[:] = np.nan
        for half in (band.first, band.second):
            half(addresses)()
            shares.append((written := ~np.isnan(output)).mean())
        assert np.array_equal(output[written], expected[written])
        assert shares[1] <= 0.5
        assert shares[0] + band.repeats * (shares[1] - shares[0]) == pytest.approx(1, rel=0.05)
        start, swept = band.end, swept | written
    assert swept.mean() > 0.9


def test_a_race_of_bands_sees_through_spikes_and_slow_phases_and_drops_losers():
    truth, calls, random = [1.0, 0.95, 1.02, 2.0], [0] * 4, np.random.default_rng(0)

    def timer(number):
        def seconds(is_long):
            calls[number] += 1
            phase = 1.5 if calls[0] in range(5, 8) else 1
            return truth[number] * phase * (3 if random.random() < 0.1 else 1)

        return seconds

    assert bands.race(list(map(timer, range(4)))) == pytest.approx(truth, rel=0.01)
    assert all(a > b for a, b in product(calls[:2], calls[2:]))
