"""Each output channel against its own size, on badly scaled data; and the check that holds this."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from support import dense_task, network_of, tensor, window

import tilestep
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.mlir.build import MLIR, build_kernel
from tilestep.passes.mlir.kernels import strassen
from tilestep.passes.mlir.kernels.balance import Balanced, balance
from tilestep.schedules.conv.problem import Operand
from tilestep.schedules.conv.reference import Reference
from tilestep.schedules.formula import FormulaBuilder
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.store import Store
from tilestep.search.trial import Trial

BOUND = 1e-4


def faint_filters(image, weights):
    weights[..., 3] *= 1e-4
    weights[..., 5] = 0


def traded_channel(image, weights):
    image[..., 1] *= 1e4
    weights[..., 1, :] *= 1e-4


def large_mean(image, weights):
    image *= 4
    image += 128
    weights -= weights.mean((0, 1, 2))


def loud_channel(image, weights):
    image[..., 1] *= 1e4


def loud_channel_half_unused(image, weights):
    loud_channel(image, weights)
    weights[..., 1, ::2] = 0


ROWS = [faint_filters, traded_channel, large_mean, loud_channel, loud_channel_half_unused]


def operands(image_shape, weight_shape, distort=None):
    """Channels last, and the filters after them."""
    rng = np.random.default_rng(0)
    image, weights = rng.normal(size=image_shape), rng.normal(size=weight_shape)
    if distort:
        distort(image, weights)
    return image.astype(np.float32), weights.astype(np.float32)


def convolved(image, weights, stride=1):
    patches = np.lib.stride_tricks.sliding_window_view(image, weights.shape[:2], (1, 2))
    patches = patches[:, ::stride, ::stride].astype(np.float64)
    return np.tensordot(patches, weights.astype(np.float64), [(4, 5, 3), (0, 1, 2)])


def module(op, image, weights, output_shape, attributes=""):
    x, w, y = tensor(*image.shape), tensor(*weights.shape), tensor(*output_shape)
    return f"""func.func @main(%x: {x}) -> {y} {{
      %w = arith.constant dense<"0x{weights.tobytes().hex()}"> : {w}
      %zero = arith.constant dense<0.0> : {y}
      %y = linalg.{op} {attributes} ins(%x, %w : {x}, {w}) outs(%zero : {y}) -> {y}
      return %y : {y}
    }}"""


def compiled(text, schedule=None, threads=1):
    def choose(site):
        return Schedule.parse(schedule) if schedule else Space(site.task).first_guess().schedule

    return network_of(text, threads=threads).compile(choose).load()


def assert_accurate(image, weights, schedule, stride=1, threads=1):
    expected = convolved(image, weights, stride)
    text = module("conv_2d_nhwc_hwcf", image, weights, expected.shape, window([stride] * 2))
    assert_channels_within_bound(compiled(text, schedule, threads)(image), expected)


def assert_channels_within_bound(actual, expected):
    pixels = tuple(range(expected.ndim - 1))
    errors, sizes = np.abs(actual - expected).max(pixels), np.abs(expected).max(pixels)
    assert np.flatnonzero(~(errors <= BOUND * sizes)).tolist() == []


@pytest.mark.parametrize("distort", ROWS)
@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 1), (3, 2)])
def test_the_default_choice_keeps_each_channel_accurate(distort, kernel, stride):
    image, weights = operands((1, 27, 27, 256), (kernel, kernel, 256, 128), distort)
    assert_accurate(image, weights, None, stride)


def test_subnormal_weights_are_dropped_unless_their_filter_has_nothing_larger():
    image, weights = operands((1, 4, 4, 8), (1, 1, 8, 16))
    image[..., 1:] = 0
    image *= 1e30
    weights[..., 0, :] = weights[..., 3] = 1e-40
    text = module("conv_2d_nhwc_hwcf", image, weights, (1, 4, 4, 16), window([1, 1]))
    actual = compiled(text, "direct")(image)
    np.testing.assert_allclose(actual[..., 3], convolved(image, weights)[..., 3], rtol=1e-6)
    assert not np.delete(actual, 3, -1).any()


def test_a_winograd_tile_that_overhangs_the_image_bears_a_large_mean():
    assert_accurate(*operands((1, 15, 15, 256), (3, 3, 256, 64), large_mean), "winograd(6,6)")


def test_a_deep_winograd_sum_bears_a_loud_channel():
    assert_accurate(*operands((1, 14, 14, 1024), (3, 3, 1024, 128), loud_channel), "winograd(6,6)")


@pytest.mark.parametrize(("channels", "stride"), [(131, 1), (75, 2)])
def test_winograd_sums_in_parts_that_do_not_divide_the_channels(channels, stride):
    image, weights = operands((2, 15, 15, channels), (3, 3, channels, 21))
    assert_accurate(image, weights, "winograd(6,6) unroll(c,3)", stride)


@pytest.mark.parametrize("distort", [faint_filters, traded_channel, large_mean])
@pytest.mark.parametrize("schedule", ["strassen", "strassen parallel(k=2) tile(t,25)"])
def test_strassen_on_request_is_balanced(distort, schedule):
    assert_accurate(*operands((1, 7, 7, 128), (1, 1, 128, 77), distort), schedule, threads=2)


def test_balancing_is_exact_over_the_whole_range():
    _, weights = operands(1, (6, 8))
    weights *= np.float32([1e-42, 1e-20, 1, 1e20, 1e38, 0])[:, None]
    weights[:, 2] = 0
    balanced, channel_scales, filter_scales = balance(weights)
    restored = balanced.astype(np.float64) * channel_scales * filter_scales[:, None]
    np.testing.assert_array_equal(restored, weights)
    assert np.sqrt(np.square(balanced[:5]).mean(1)) == pytest.approx(1.5, abs=0.5)


@pytest.mark.parametrize(
    ("op", "shapes", "schedule"),
    [
        ("matmul", [(64, 512), (512, 512), (64, 512)], None),
        ("conv_2d_nhwc_hwcf", [(3, 7, 7, 512), (1, 1, 512, 512), (3, 7, 7, 512)], None),
        ("conv_2d_nhwc_hwcf", [(3, 9, 9, 32), (3, 3, 32, 32), (3, 7, 7, 32)], "winograd(4,6)"),
        ("conv_1d_nwc_wcf", [(3, 21, 64), (3, 64, 64), (3, 19, 64)], "winograd(1,6)"),
    ],
)
def test_one_sample_never_changes_another(op, shapes, schedule):
    image, weights = operands(*shapes[:2])
    model = compiled(module(op, image, weights, shapes[2]), schedule)
    clean = model(image).copy()
    for value in (1e30, np.nan, np.inf):
        image[1] = value
        np.testing.assert_array_equal(np.delete(model(image), 1, 0), np.delete(clean, 1, 0))


def test_a_recorded_strassen_winner_is_used_only_on_request(store, tmp_path):
    image, weights = operands((1, 8, 8, 256), (1, 1, 256, 256), loud_channel_half_unused)
    source = tmp_path / "layer.mlir"
    source.write_text(module("conv_2d_nhwc_hwcf", image, weights, image.shape))
    (task,) = tilestep.apply(source).tasks
    plain, fast = (Space(task).complete(Schedule.parse(s)).schedule for s in ("matmul", "strassen"))
    trials = [Trial("measure", plain, Timed(2e-4, 1e-6)), Trial("measure", fast, Timed(1e-4, 1e-6))]
    with closing(Store(store)) as records:
        records.add(task, MLIR.name, 1, trials)
    for algorithms, winner in ((None, plain), ("strassen", fast), ("all", fast)):
        (layer,) = tilestep.apply(source, algorithms=algorithms).layers
        assert (layer.schedule, layer.origin) == (str(winner), "measured")
    model = tilestep.tune(source, trials=2).compile()
    assert_channels_within_bound(model(image), convolved(image, weights))


def with_epilogue(task, name, element="f32"):
    """A bias and an activation, in the type of the result."""
    problem, steps = task.problem, FormulaBuilder()

    def step(op, *args):
        return steps.add(op, element, *args)

    zero, one = (steps.add("const", element, literal=number) for number in (0.0, 1.0))
    x = step("arith.addf", steps.cast(steps.input("f32", 0), element), steps.input(element, 1))
    result = {
        "bias": x,
        "relu": step("arith.maximumf", x, zero),
        "expm1": step("arith.subf", step("math.exp", step("arith.minimumf", x, zero)), one),
        "gelu": step("arith.mulf", x, step("arith.addf", step("math.erf", x), one)),
        "floor": step("math.floor", x),
    }[name]
    changed = replace(
        problem,
        epilogue=steps.finish(result),
        extras=(Operand(element, (("k", 1),)),),
        output=replace(problem.output, type=element),
    )
    return replace(task, problem=changed)


@pytest.mark.parametrize("epilogue", [None, "bias", "relu"])
@pytest.mark.parametrize("size", [1, 6])
def test_the_check_refuses_strassen_without_its_balancing(epilogue, size, monkeypatch):
    task = dense_task(64, 64, size, 1)
    task = with_epilogue(task, epilogue) if epilogue else task
    kernel = build_kernel(task, Schedule.parse("strassen"))
    assert ConvBench(task).check(kernel) < BOUND / 10
    ones = np.ones(64, np.float32)
    monkeypatch.setattr(strassen, "balance", lambda weights: Balanced(weights, ones, ones))
    outcome = ConvBench(task).check(kernel)
    assert isinstance(outcome, Failed)
    assert outcome.kind == "wrong"


def test_the_check_sees_a_small_fault_in_the_faintest_filter():
    task = with_epilogue(dense_task(16, 32, 6, 3), "bias")
    kernel = build_kernel(task, Schedule())

    def spoiled(weights):
        weights = weights.copy()
        weights[0, np.abs(weights[0]).sum((1, 2, 3, 4)).argmin()] *= 1.01
        return kernel.prepack(weights)

    assert ConvBench(task).check(kernel) < BOUND / 10
    assert ConvBench(task).check(replace(kernel, prepack=spoiled)).kind == "wrong"


@pytest.mark.parametrize("element", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("epilogue", ["bias", "relu", "expm1", "gelu"])
def test_the_check_passes_a_right_kernel_with_one_output_a_channel(epilogue, element):
    task = with_epilogue(dense_task(512, 4000, 1, 1), epilogue, element)
    assert not isinstance(ConvBench(task).check(build_kernel(task, Schedule())), Failed)


def test_the_reference_allows_a_jump_only_where_the_sum_is_at_one():
    problem = with_epilogue(dense_task(1, 2, 1, 1), "floor").problem
    weights = np.float32([3, 3.5]).reshape(1, 2, 1, 1, 1, 1)
    bias = np.zeros((1, 1, 2, 1, 1, 1), np.float32)
    reference = Reference(problem, np.ones([1] * 6, np.float32), weights, [bias])
    errors = [reference.error_of(np.float32(y).reshape(bias.shape)) for y in ([2, 3], [3, 2])]
    assert errors[0] <= BOUND < errors[1]
