"""Every prefetch stays inside its buffer: as a load, it meets no unreadable page."""

from contextlib import closing
from dataclasses import replace
from random import Random

import loading_prefetches
import pytest
from generators import in_random_blocks
from support import dense_task

from tilestep import IllegalDecision, Schedule
from tilestep.passes.measure.backend import LocalBackend
from tilestep.passes.mlir.build import MLIR
from tilestep.schedules.measurement import Failed
from tilestep.schedules.rules import resolve

ALL = "prefetch(image) prefetch(weights) prefetch(output)"


@pytest.fixture(scope="module")
def backend():
    compiler = replace(MLIR, build=loading_prefetches.build, halves=None)
    with closing(LocalBackend(compiler, 1)) as opened:
        yield opened


@pytest.mark.parametrize(
    ("task", "schedule"),
    [
        (
            dense_task(128, 128, 28, 3),
            "winograd(4,4) vectorize(k,8) registers(k=32,t=3) tile(t,12)",
        ),
        (dense_task(256, 32, 30, 3, 2), "winograd(4,4)"),
        (dense_task(64, 64, 14, 3), "direct vectorize(k,4)"),
        (dense_task(64, 64, 14, 3, 2), "direct vectorize(k,4) tile(c,16)"),
        (dense_task(64, 64, 14, 3, groups=64), "direct vectorize(g,4)"),
        (in_random_blocks(Random(0), dense_task(128, 64, 14, 1)), "matmul"),
        (dense_task(96, 64, 15, 1), "strassen"),
        (dense_task(96, 64, 15, 1), "paired"),
        (dense_task(48, 32, 15, 3), "paired_winograd(4,4)"),
    ],
)
def test_prefetches_stay_inside(backend, task, schedule):
    try:
        resolve(task, Schedule.parse(schedule))
    except IllegalDecision as refusal:
        if "paired" not in schedule:
            raise
        pytest.skip(str(refusal))
    outcome = backend.verify(task, Schedule.parse(f"{schedule} {ALL}"))
    assert not isinstance(outcome, Failed), outcome
