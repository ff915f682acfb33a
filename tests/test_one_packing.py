"""Kernels that a call picks by its sizes, over one copy of the weights."""

from dataclasses import replace

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, session_of, with_constants

import tilestep
from tilestep.passes.mlir import launches
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.kernels.packing import prepack_weights
from tilestep.plugin.build import Build, recorded_build
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of
from tilestep.schedules.conv import opening
from tilestep.schedules.schedule import Schedule
from tilestep.search.choice import Choice

RNG = np.random.default_rng(0)
LANES = host_target().lanes("f32")
WEIGHTS = RNG.standard_normal((301, 523), "f")
PRODUCT = with_constants(
    parse_model("""g (float[B,N,301] x, float[301,523] w, float[523] b) => (y)
        {p = MatMul(x, w)  s = Add(p, b)  y = Relu(s)}"""),
    w=WEIGHTS,
    b=WEIGHTS[0],
)
TOKEN = f"matmul registers(k={3 * LANES}) tile(c,64)"


def tuned_as(*texts):
    options = Options.of(shapes=[f"1x{rows}x301" for rows in (1, 20, 300)[: len(texts)]])
    network = network_of(read_input(PRODUCT, options), options, True)
    winners = zip(network.sites, map(Schedule.parse, texts), strict=True)
    return network, Build({s.task: Choice(own, "measured", None, 1) for s, own in winners}, None)


@pytest.mark.parametrize(
    ("texts", "kept"),
    [
        ((TOKEN, f"matmul registers(k={2 * LANES},w=5) tile(w,10)"), [False, True]),
        ((TOKEN, f"matmul registers(k={2 * LANES},w=5) tile(c,64)"), [False, False]),
        ((TOKEN, f"matmul registers(k={LANES},w=5)", "paired"), [False, False, True]),
    ],
)
def test_measured_winners_share_a_packing(texts, kept):
    network, build = tuned_as(*texts)
    groups = network.launch_plan(build.schedule_of).groups
    plans = [launches.plan_of(launch.kernel, 1) for g in groups for launch in g.launches]
    weights = WEIGHTS.T.reshape(1, 523, 301, 1, 1, 1)
    assert len({prepack_weights(plan, weights).tobytes() for plan in plans}) == 1
    assert [build.choice_of([site]).origin == "measured" for site in network.sites] == kept


def test_the_winners_of_an_earlier_release_stay_until_the_model_is_tuned_again():
    network, build = tuned_as(TOKEN, f"matmul registers(k={2 * LANES},w=5) tile(w,10)")

    def origins():
        recalled = recorded_build(network, build._choices, Options())
        return [recalled.choice_of([site]).origin for site in network.sites]

    assert origins() == ["measured", "measured"]
    tilestep.tune(PRODUCT, shapes=["1x1x301", "1x20x301"], trials=1)
    assert origins() == ["guessed", "measured"]


def test_a_token_runs_on_the_panels_of_a_paired_prompt():
    network, build = tuned_as(TOKEN, "paired prefetch(weights)")
    program = replace(network.compile(build.schedule_of), threads=3)
    assert any(b"few_rows" in code for code in program.objects)
    compiled, session = program.load(), session_of(PRODUCT)
    for shape in ((1, 1), (1, 2), (2, 1), (0, 1), (3, 1), (2, 37)):
        x = RNG.standard_normal((*shape, 301), "f")
        assert_same([compiled(x)], session.run(None, {"x": x}), 1e-5)


def test_a_small_image_is_summed_on_the_plain_weights_that_winograd_keeps(monkeypatch):
    """On whole numbers the plain sum is exact, and Winograd's is not."""
    monkeypatch.setattr(opening, "_CLEAR_GAIN", np.inf)  # a real gain needs megabytes of weights
    model = parse_model("""g (float[N,20,H,W] x, float[40,20,3,3] w) => (y)
        {y = Conv<pads=[1,1,1,1]>(x, w)}""")
    model = with_constants(model, w=RNG.integers(-9, 9, (40, 20, 3, 3)).astype("f"))
    compiled = tilestep.apply(model, shapes="1x20x20x20", algorithms="winograd").compile()
    for n, h, w in ((1, 1, 1), (1, 5, 7), (3, 3, 9), (1, 20, 20), (9, 6, 6)):
        x = RNG.integers(1, 9, (n, 20, h, w)).astype("f")
        (expected,) = session_of(model).run(None, {"x": x})
        assert_same([compiled(x)], [expected], 1e-4)
        assert np.array_equal(compiled(x), expected) == (n * h * w < 100)
