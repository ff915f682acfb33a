"""Scaling formulas."""

import json
import math
from itertools import product
from random import Random

import pytest
from support import cli, dense_task

from tilestep.schedules.conv.resize import resized
from tilestep.search.scaling import fit, sample_until_satisfied


@pytest.mark.parametrize(
    ("grid", "degrees", "law"),
    [
        ({"batch": [1, 2, 3, 4, 6]}, [1], lambda b: 3 + 5 * b),
        ({"size": [8, 12, 16, 24, 32]}, [2], lambda s: s * s * math.log2(2 * s)),
        ({"batch": [1, 2, 3, 4], "size": [8, 16, 24, 32]}, [1, 2], lambda b, s: 200 + b * s * s),
        (
            {"channels": [16, 32, 48, 64], "threads": [1, 2, 4]},
            [2, -1],
            lambda c, t: c * c / t + 3 * c,
        ),
    ],
)
def test_a_law_is_found_through_noise_and_holds_four_times_further(grid, degrees, law):
    random = Random(0)
    formula = fit(
        dict(zip(grid, degrees, strict=True)),
        {p: law(*p) * random.gauss(1, 0.01) for p in product(*grid.values())},
    )
    far = tuple(values[-1] * (1 if name == "threads" else 4) for name, values in grid.items())
    assert formula(far) == pytest.approx(law(*far), rel=0.15)


def test_sampling_starts_cheap_and_stops_once_satisfied():
    grid = {"batch": [1, 2, 3, 4, 6, 8], "size": [8, 12, 16, 24, 32, 48]}

    def law(point):
        return 1e-6 * point[0] * point[1] ** 2

    formula, samples = sample_until_satisfied(grid, law, law, 0.05)
    assert str(formula) == "1 us × batch × size^2"
    assert sum(samples.values()) < sum(map(law, product(*grid.values()))) / 3


def test_a_resized_layer_is_the_one_that_would_be_written():
    assert (
        resized(dense_task(16, 32, 14, 3, 2).problem, 1, 2, 3, False)
        == dense_task(48, 96, 28, 3, 2).problem
    )
    depthwise = dense_task(8, 8, 6, 3, groups=8).problem
    assert resized(depthwise, 1, 1, 2, False) == dense_task(16, 16, 6, 3, groups=16).problem
    assert resized(depthwise, 4, 1, 1, False).output.stride("n") == 8 * 6 * 6


def test_the_command_predicts_and_warns_at_a_cache_boundary():
    done = cli(
        "scale",
        "mb1ic32ih8oc32kh1",
        "--vary",
        "batch=1,2,3,4",
        "--predict",
        "batch=5",
        "--predict",
        "batch=900000",
        "--json",
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    near, far = found["predictions"]
    assert "batch" in found["formula"]
    assert (near["warning"], "outgrow L3" in far["warning"]) == (None, True)
    assert far["seconds"] > near["seconds"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--vary", "colour"], "no parameter"),
        (["--vary", "batch=1,2"], "three values"),
        (["--vary", "batch=1,x"], "whole number"),
        (["--predict", "size=9"], "--vary does not"),
        (["--vary", "size=8,9,999999"], "too large"),
    ],
)
def test_bad_parameters(arguments, cause):
    done = cli("scale", "mb1ic8ih8oc8kh3", *arguments)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
