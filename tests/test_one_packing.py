"""Kernels that a call picks by its sizes, over one copy of the weights."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, session_of, with_constants
from test_steps import packed_product

import tilestep
from tilestep.passes.mlir import launches
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.kernels.packing import prepack_weights
from tilestep.plugin.build import Build, recorded_build
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of
from tilestep.schedules.conv import other_sizes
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
PROMPT = f"matmul registers(k={2 * LANES},w=5)"


def read(count):
    options = Options.of(shapes=[f"1x{rows}x301" for rows in (1, 20, 300)[:count]])
    return network_of(read_input(PRODUCT, options), options, True)


def chosen_as(*texts, measured=1):
    """The last so many are measured winners."""
    network, origins = read(len(texts)), ["guessed"] * (len(texts) - measured)
    own = zip(network.sites, texts, origins + ["measured"] * measured, strict=True)
    choices = {s.task: Choice(Schedule.parse(text), origin, None, 1) for s, text, origin in own}
    return network, Build(choices, None)


def packings(network, build):
    groups = network.launch_plan(build.schedule_of).groups
    plans = [launches.plan_of(launch.kernel, 1) for g in groups for launch in g.launches]
    weights = WEIGHTS.T.reshape(1, 523, 301, 1, 1, 1)
    return len({prepack_weights(plan, weights).tobytes() for plan in plans})


@pytest.mark.parametrize(
    "texts",
    [
        (TOKEN, f"{PROMPT} tile(w,10)"),
        (TOKEN, f"{PROMPT} tile(c,64)"),
        (TOKEN, TOKEN, f"{PROMPT} tile(k,{2 * LANES}) tile(c,64)"),
        (TOKEN, f"matmul registers(k={LANES},w=5)", "paired"),
    ],
)
def test_smaller_shapes_take_the_packing_of_the_largest_ones_winner(texts):
    network, build = chosen_as(*texts)
    assert packings(network, build) == 1
    assert build.schedule_of(network.sites[-1]) == Schedule.parse(texts[-1])


def test_the_winners_of_an_earlier_release_stay_on_their_own_packings():
    network, build = chosen_as(TOKEN, PROMPT, measured=2)
    assert [str(build.schedule_of(site)) for site in network.sites] == [TOKEN, PROMPT]
    assert packings(network, build) == 2


def test_only_the_largest_shape_of_a_product_is_tuned():
    layers = tilestep.tune(PRODUCT, shapes=["1x1x301", "1x20x301"], trials=1).layers
    origins = {layer.problem.split()[1]: layer.origin for layer in layers}
    assert origins == {"1x301": "guessed", "20x301": "measured"}


def test_a_lone_token_takes_the_packing_that_is_guessed_for_a_prompt(monkeypatch):
    def guesses(tasks, *_):
        texts = {task: TOKEN if task.problem.extents["w"] == 1 else "paired" for task in tasks}
        return {task: Choice(Schedule.parse(x), "guessed", None, 0) for task, x in texts.items()}

    monkeypatch.setattr("tilestep.plugin.build.recorded_choices", guesses)
    network = read(1)
    assert recorded_build(network, {}, Options()).schedule_of(network.sites[0]).family == "direct"
    site = replace(network.sites[0], task=replace(network.sites[0].task, cold=True))
    network.sites = site.copies[:] = [site]
    assert recorded_build(network, {}, Options()).schedule_of(site).family == "paired"
    winner = {site.task: Choice(Schedule.parse(TOKEN), "measured", None, 1)}
    assert str(recorded_build(network, winner, Options()).schedule_of(site)) == TOKEN


def test_a_token_runs_on_the_panels_of_a_paired_prompt():
    network, build = chosen_as("paired prefetch(weights)")
    program = replace(network.compile(build.schedule_of), threads=3)
    assert any(b"few_rows" in code for code in program.objects)
    compiled, session = program.load(), session_of(PRODUCT)
    for shape in ((1, 1), (1, 2), (2, 1), (0, 1), (3, 1), (1, 17), (2, 37)):
        x = RNG.standard_normal((*shape, 301), "f")
        assert_same([compiled(x)], session.run(None, {"x": x}), 1e-5)


def test_small_images_take_smaller_tiles_and_plain_sums_on_winograds_packing(monkeypatch):
    """On whole numbers the plain sum is exact, and Winograd's is not."""

    def estimate(plan):  # a real gain needs megabytes of weights
        side, name = plan.problem.windows[2].size, type(plan.nest).__name__
        best = "DirectNest" if side < 8 else "WithinNest" if side < 20 else "WinogradNest"
        return SimpleNamespace(seconds=1 + (name != best))

    monkeypatch.setattr(other_sizes, "estimate", estimate)
    model = parse_model("""g (float[N,20,H,W] x, float[40,20,3,3] w) => (y)
        {y = Conv<pads=[1,1,1,1], strides=[1,2]>(x, w)}""")
    model = with_constants(model, w=RNG.integers(-9, 9, (40, 20, 3, 3)).astype("f"))
    options = Options.of(shapes="1x20x24x24")
    network = network_of(read_input(model, options), options, True)
    schedule = Schedule.parse(f"winograd(4,5) registers(k={LANES},t=3) prefetch(weights)")
    program = network.compile(lambda _: schedule)
    assert sum(b"tilestep_transform_output" in code for code in program.objects) >= 4
    compiled, session = program.load(), session_of(model)
    for n, h, w in ((1, 1, 1), (1, 5, 7), (3, 3, 3), (1, 11, 14), (2, 9, 10), (1, 24, 24)):
        x = RNG.integers(1, 9, (n, 20, h, w)).astype("f")
        (expected,) = session.run(None, {"x": x})
        assert_same([compiled(x)], [expected], 1e-5)
        assert np.array_equal(compiled(x), expected) == (n * h * w < 50)


@pytest.mark.parametrize(
    ("block", "depth", "has_zeros", "columns"), [(32, 100, False, 3), (64, 128, True, 37)]
)
def test_a_prompt_by_4_bits_keeps_the_precision_of_a_token(block, depth, has_zeros, columns):
    """One row is summed in plain digits, and on a Zen 4 many rows in paired ones."""
    model = packed_product(4, block, depth, has_zeros=has_zeros, columns=columns)
    steps = next(each for each in model.graph.initializer if each.name == "w")
    extremes = len(steps.raw_data) // columns
    steps.raw_data = bytes(extremes) + b"\xff" * extremes + steps.raw_data[2 * extremes :]
    weights = session_of(model).run(None, {"x": np.eye(depth, dtype="f")})[0].astype("d")
    compiled = tilestep.apply(model, shapes=f"1x{depth}").compile()
    x = RNG.standard_normal((21, depth), "f")
    x[0], x[1], x[2] = 1, -3, 0
    for rows in (0, 1, 2, 3, 21):
        error = np.abs(compiled(x[:rows]) - x[:rows] @ weights)
        assert (5e-8 * np.abs(x[:rows]).sum(1) * np.abs(weights).max() >= error.T).all()
