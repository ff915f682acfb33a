"""Paired products: their accuracy, their guard, and where they are offered."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from generators import runnable_targets
from support import dense_task
from test_accuracy import (
    BOUND,
    ROWS,
    assert_accurate,
    assert_channels_within_bound,
    compiled,
    convolved,
    loud_channel_half_unused,
    module,
    operands,
    with_epilogue,
)

from tilestep import IllegalDecision, Paired
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.measure.buffers import Fenced
from tilestep.passes.mlir.build import build_kernel, tile_assemblies
from tilestep.passes.mlir.kernels import paired_stages, panels
from tilestep.passes.mlir.kernels.balance import Balanced
from tilestep.passes.mlir.machine_code import inner_loop
from tilestep.passes.tvm import rules as tvm_rules
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.prior.guesses import ranked_pool
from tilestep.search.prior.prior import shipped_prior

PAIRED, ZEN4 = Schedule((Paired(),)), KNOWN_CPUS["znver4"]
SIDE, CHANNELS, FILTERS = 7, 200, 40
each_target = pytest.mark.parametrize("target", runnable_targets(), ids=lambda t: t.isa.name)


@cache
def pointwise_kernel(target):
    return build_kernel(dense_task(CHANNELS, FILTERS, SIDE, 1, target=target), PAIRED)


def pointwise_operands(distort=None):
    return operands((1, SIDE, SIDE, CHANNELS), (1, 1, CHANNELS, FILTERS), distort)


def pointwise(image, weights, target=None):
    kernel, output = pointwise_kernel(target), np.empty((1, SIDE, SIDE, FILTERS), np.float32)
    packed = kernel.prepack(weights.transpose(3, 2, 0, 1)[None, :, :, None])
    scratch = Fenced(kernel.scratch, "f32")
    kernel.run(1, [image.ctypes.data, packed.ctypes.data, output.ctypes.data, scratch.address])
    return output


@pytest.mark.parametrize("distort", ROWS)
@pytest.mark.parametrize(
    ("schedule", "kernel", "stride"),
    [("paired", 1, 1), ("paired", 3, 2), ("paired_winograd(4,4)", 3, 1)],
)
def test_each_channel_is_accurate_on_badly_scaled_data(distort, schedule, kernel, stride):
    image, weights = operands((1, 15, 15, 256), (kernel, kernel, 256, 40), distort)
    assert_accurate(image, weights, schedule, stride)


@pytest.mark.parametrize("loudness", [10, 100, 1000, 1e6])
@pytest.mark.parametrize("count", [1, 10, 100])
@pytest.mark.parametrize("use", [0, 0.04])
def test_filters_that_ignore_the_loud_channels_are_accurate(loudness, count, use):
    image, weights = pointwise_operands()
    image[..., :count] *= loudness
    weights[..., :count, ::2] *= use
    assert_channels_within_bound(pointwise(image, weights), convolved(image, weights))


def test_a_filter_that_picks_one_faint_channel_is_accurate():
    image, weights = pointwise_operands()
    image[..., 7] *= 1e-5
    weights[..., 20] = np.arange(CHANNELS) == 7
    assert_channels_within_bound(pointwise(image, weights), convolved(image, weights))


@each_target
@pytest.mark.parametrize("size", [1e-30, 1e-18, 1e-15, 1e15, 1e18, 1e30])
def test_pixels_of_any_size_are_accurate(size, target):
    image, weights = pointwise_operands()
    image *= np.float32(size)
    assert_channels_within_bound(pointwise(image, weights, target), convolved(image, weights))


def test_a_pixel_of_zeros_gives_zeros():
    image, weights = pointwise_operands()
    image[0, 2] = 0
    assert not pointwise(image, weights)[0, 2].any()


@each_target
def test_infinities_and_nans_appear_where_the_source_has_them(target):
    image, weights = pointwise_operands()
    weights[..., 4, :3] = weights[..., 9, :] = weights[..., 11] = 0
    image[0, 0, 1, 4], image[0, 2, 3, 5], image[0, 3, 3, 9] = np.inf, -np.inf, np.inf
    image[0, 6, 6, CHANNELS - 1] = np.nan
    with np.errstate(invalid="ignore"):
        expected = (image[..., None].astype(np.float64) * weights[0, 0]).sum(3)
    np.testing.assert_allclose(pointwise(image, weights, target), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("op", "shapes", "schedule"),
    [
        ("matmul", [(20, 100), (100, 48), (20, 48)], "paired"),
        ("conv_2d_nhwc_hwcf", [(3, 5, 5, 32), (3, 3, 32, 32), (3, 3, 3, 32)], "paired"),
        ("conv_1d_nwc_wcf", [(3, 21, 64), (3, 64, 64), (3, 19, 64)], "paired_winograd(1,4)"),
    ],
)
def test_a_guarded_sample_changes_no_bit_of_another(op, shapes, schedule):
    image, weights = operands(*shapes[:2])
    model = compiled(module(op, image, weights, shapes[2]), schedule)
    clean = model(image).copy()
    for value in (1e6, 1e30, np.nan, np.inf):
        image[1, ..., 3] = value
        np.testing.assert_array_equal(np.delete(model(image), 1, 0), np.delete(clean, 1, 0))
    alone = model(image)[1].copy()
    image[:] = image[1]
    np.testing.assert_array_equal(model(image)[1], alone)


def test_the_guard_takes_outliers_and_leaves_usual_pixels_paired(monkeypatch):
    usual, loud = pointwise_operands(), pointwise_operands(loud_channel_half_unused)
    np.maximum(usual[0], 0, out=usual[0])
    guarded = pointwise(*usual)
    monkeypatch.setattr(panels, "_SPARE_INPUTS", -CHANNELS)
    np.testing.assert_array_equal(pointwise(*usual), guarded)
    with pytest.raises(AssertionError):
        assert_channels_within_bound(pointwise(*loud), convolved(*loud))


def test_the_check_refuses_pairs_that_are_neither_balanced_nor_guarded(monkeypatch):
    task = with_epilogue(dense_task(64, 64, 6, 1), "relu")
    kernel, ones = build_kernel(task, PAIRED), np.ones(64, np.float32)
    assert ConvBench(task).check(kernel) < BOUND / 10
    monkeypatch.setattr(panels, "balance", lambda weights: Balanced(weights, ones, ones))
    monkeypatch.setattr(panels, "_SPARE_INPUTS", -64)
    assert ConvBench(task).check(kernel).kind == "wrong"


@pytest.mark.parametrize(
    "schedule",
    [
        "paired parallel(t=2) prefetch(image) prefetch(output) prefetch(weights)",
        "paired parallel(k=2) tile(t,25) unroll(c,2)",
        "paired_winograd(2,3) parallel(k=2) prefetch(weights)",
    ],
)
def test_threads_padding_and_deep_sums(schedule):
    task = with_epilogue(dense_task(301, 37, 9, 3, 2, threads=2), "relu")
    assert ConvBench(task).check(build_kernel(task, Schedule.parse(schedule))) < BOUND


def test_a_step_is_two_fmas_and_two_adds_with_no_broadcast_of_its_own():
    (assembly,) = tile_assemblies(dense_task(96, 16, 4, 1, target=ZEN4), PAIRED)
    names = [instruction.split()[0][:6] for instruction in inner_loop(assembly)]
    assert [names.count(name) for name in ("vfmadd", "vaddps", "vbroad")] == [32, 32, 0]


def families_offered(task, families=None):
    return {algorithm.family for algorithm in Space(task, families).algorithms}


@pytest.mark.parametrize(
    ("cpu", "is_offered", "is_guessed"),
    [
        ("znver4", True, True),
        ("znver5", True, False),
        ("znver3", False, False),
        ("sapphirerapids", False, False),
        ("avx512", False, False),
        ("neoverse-v2", False, False),
    ],
)
def test_it_is_offered_and_guessed_only_where_the_core_has_the_adders(cpu, is_offered, is_guessed):
    task = dense_task(448, 352, 18, 1, target=KNOWN_CPUS[cpu])
    assert ("paired" in families_offered(task)) == is_offered
    for guess in (Space(task).first_guess(), ranked_pool(Space(task), shipped_prior().scores)[0]):
        assert (guess.schedule.family == "paired") == is_guessed
    assert families_offered(task, ["direct"]) == {"direct"}
    assert families_offered(task, ["paired"]) == {"paired"}


def test_paired_winograd_is_offered_only_on_request():
    task = dense_task(64, 64, 28, 3, target=ZEN4)
    assert families_offered(task) == {"direct", "winograd", "paired"}
    assert families_offered(task, ["direct", "paired_winograd"]) == {"direct", "paired_winograd"}


def test_what_it_cannot_do_is_refused():
    task = dense_task(64, 64, 8, 1, target=ZEN4)
    given = replace(task, problem=replace(task.problem, constant_weights=False))
    for refused, rules, text, reason in (
        (given, resolve, "paired", "constant weights"),
        (dense_task(64, 64, 8, 1, groups=2), resolve, "paired", "grouped"),
        (task, resolve, "paired registers(k=32,t=8)", "one vector of 16"),
        (task, resolve, "paired registers(k=16,t=17)", "at most 16 rows"),
        (task, tvm_rules.resolve, "paired", "TVM"),
    ):
        with pytest.raises(IllegalDecision, match=reason):
            rules(refused, Schedule.parse(text))


def sparse_operands():
    """A dense image with sparse pixels, so that a register tile holds pixels of every kind."""
    image, weights = pointwise_operands()
    number = np.arange(SIDE * SIDE).reshape(1, SIDE, SIDE, 1)
    live = np.where(number % 5 < 2, number * 7 % (CHANNELS // 5), CHANNELS)
    places = np.random.default_rng(0).random(image.shape).argsort(3)
    return np.where(places < live, image, 0), weights


@each_target
def test_sparse_pixels_are_accurate_and_depend_on_no_other(target):
    image, weights = sparse_operands()
    image[0, 1, :, 3], image[0, 2, :2] = 1e6, image[0, 2, :2] * 1e-30
    result, expected = pointwise(image, weights, target), convolved(image, weights)
    assert (np.abs(result - expected) <= BOUND * np.abs(expected).max(3, keepdims=True)).all()
    image[0, ::2], image[0, 1, 1, 5], image[0, 1, 2, 0] = 1, np.nan, np.inf
    changed = pointwise(image, weights, target)
    np.testing.assert_array_equal(changed[0, 3::2], result[0, 3::2])
    assert np.isnan(changed[0, 1, 1]).all()
    np.testing.assert_array_equal(changed[0, 1, 2], weights[0, 0, 0] * np.inf)


def spoiling(weights, own):
    """A result is NaN if it read the weights of one channel."""
    factors = panels.pack_filters(weights, own)
    own[:, panels.HEADER + 7] = np.nan
    return factors


def test_sparse_pixels_and_images_read_no_weight_of_their_zeros(monkeypatch):
    image, weights = sparse_operands()
    image[..., 7] = 0
    monkeypatch.setattr(paired_stages, "pack_filters", spoiling)
    is_spared = np.isfinite(pointwise(image, weights)).all(3)
    np.testing.assert_array_equal(is_spared, np.count_nonzero(image, 3) <= CHANNELS // 10)
    image *= np.random.default_rng(0).random(image.shape) < 0.5
    assert np.isfinite(pointwise(image, weights)).all()


def test_blank_weights_skip_nothing_so_that_a_network_is_timed_as_if_it_were_dense(monkeypatch):
    image, weights = pointwise_operands()
    monkeypatch.setattr(paired_stages, "pack_filters", spoiling)
    assert not pointwise(0 * image, weights).any()
    assert np.isnan(pointwise(0 * image, 0 * weights)).all()


def test_each_image_of_a_batch_is_judged_alone():
    """Register tiles span two images. The filters are groups of eight, two and one vectors."""
    image, weights = operands((3, 5, 5, 129), (1, 1, 129, 11 * 16 - 5))
    image *= np.random.default_rng(0).random(image.shape) < 0.3
    model = compiled(module("conv_2d_nhwc_hwcf", image, weights, (3, 5, 5, 171)), "paired")
    sparse = model(image).copy()
    assert_channels_within_bound(sparse, convolved(image, weights))
    image[1] += 1
    mixed = model(image)
    assert_channels_within_bound(mixed, convolved(image, weights))
    np.testing.assert_array_equal(mixed[::2], sparse[::2])


def test_the_model_does_not_prefer_a_block_that_overflows_l2():
    task = replace(dense_task(256, 64, 56, 1, target=ZEN4), cold=True)
    assert Space(task, ["paired"]).first_guess().plan.inner_trips("t") * 16 <= 128


@pytest.mark.parametrize("schedule", ["paired", "paired_winograd(2,2)"])
def test_sparse_images_under_wider_filters_are_accurate(schedule):
    image, weights = operands((1, 7, 7, 128), (3, 3, 128, 20))
    image *= np.random.default_rng(0).random(image.shape) < 0.02
    assert_accurate(image, weights, schedule, 1)
