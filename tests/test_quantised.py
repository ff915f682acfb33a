"""Quantised models stay in bytes, multiply by dot products, and give the standard's steps."""

import logging
import platform
import re
import shutil
from dataclasses import replace
from random import Random

import numpy as np
import onnx
import open_differential
import pytest
from differential import mismatches
from generators import random_quantised_task, random_schedule
from onnx_support import (
    assert_same,
    check_model,
    parse_model,
    random_feeds,
    results_of,
    session_of,
    with_constants,
)
from onnxruntime import quantization
from small_networks import network_for, with_weights
from support import parse, run_c, run_stock

import tilestep
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.measure.contest import Scheduled
from tilestep.passes.mlir.build import build_kernel, tile_assemblies
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.options import Options
from tilestep.plugin.reports.compare import compare
from tilestep.schedules.conv.problem import Operand, Task
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.schedules.measurement import Failed
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space

HAS_DOTS = host_target().isa.architecture == "x86_64" or "dotprod" in host_target().extensions
needs_dots = pytest.mark.skipif(not HAS_DOTS, reason="this CPU has no dot products of bytes")
LAYERS = {
    "padded": ("Conv <pads = [1, 1, 1, 1]>", (24, 16, 3, 3)),
    "pointwise": ("Conv", (40, 16, 1, 1)),
    "depthwise": ("Conv <pads = [1, 1, 1, 1], group = 16>", (16, 1, 3, 3)),
    "grouped": ("Conv <pads = [0, 2, 1, 0], strides = [2, 1], group = 8>", (24, 2, 2, 3)),
    "product": ("MatMul", (9, 20)),
}


def layer(name, image="uint8", weights="int8", *, is_per_filter=True, zero=0, batch=2):
    """One layer in the QDQ form, from bytes to bytes."""
    (operator, shape), rng = LAYERS[name], np.random.default_rng(0)
    axis, bias = (1, "") if name == "product" else (0, ", b")
    model = parse_model(f"""layer ({image}[{batch},16,7,9] x) => ({image}[?,?,?,?] y) {{
        real = DequantizeLinear(x, xs, xz)
        filter = DequantizeLinear <axis = {axis}> (w, ws, wz)
        sums = {operator} (real, filter{bias})
        kept = Relu(sums)
        y = QuantizeLinear(kept, ys, yz)
    }}""")
    limits, each = np.iinfo(weights), shape[axis : axis + is_per_filter]
    depth = np.prod(shape) / shape[axis]
    return with_constants(
        model,
        xs=np.float32(0.037),
        xz=np.array(zero, image),
        w=rng.integers(limits.min, limits.max, shape, weights, endpoint=True),
        ws=rng.uniform(0.5, 1, each).astype("f") / 100,
        wz=rng.integers(0, 256 if weights == "uint8" else 1, each).astype(weights),
        b=rng.standard_normal(shape[0]).astype("f"),
        ys=np.float32(0.05 * np.sqrt(depth)),
        yz=np.array(np.iinfo(image).min + 21, image),
    )


def assert_within_a_step(actual, model, feeds):
    (expected,) = session_of(model).run(None, feeds)
    assert len(np.unique(expected)) > 30
    assert_same([actual], [expected], steps=1)
    assert (actual != expected).mean() < 0.002


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("image", "weights", "is_per_filter", "zero"),
    [
        ("uint8", "int8", True, 0),
        ("uint8", "uint8", True, 131),
        ("int8", "int8", False, -7),
        ("int8", "uint8", False, 0),
    ],
)
def test_a_layer_is_within_a_step_of_the_standard(name, image, weights, is_per_filter, zero):
    model = layer(name, image, weights, is_per_filter=is_per_filter, zero=zero)
    result, feeds = tilestep.apply(model), random_feeds(model)
    assert_within_a_step(result.compile()(feeds["x"]), model, feeds)
    if not HAS_DOTS:
        pytest.skip("the result is right, but this CPU has no dot products of bytes to check")
    assert result.layers[0].schedule.startswith("dot")


@pytest.mark.parametrize(("axis", "turned"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_square_weights_are_scaled_along_the_axis_that_is_named(axis, turned):
    model = parse_model(f"""g (uint8[5,8] x) => (float[5,8] y) <float s = {{0.1}}> {{
        a = DequantizeLinear(x, s)
        b = DequantizeLinear <axis = {axis}> (w, ws, wz)
        y = Gemm <transB = {turned}, alpha = 0.5> (a, b, ws)
    }}""")
    rng = np.random.default_rng(0)
    w, wz = (rng.integers(0, 256, shape, "u1") for shape in ((8, 8), 8))
    check_model(with_constants(model, w=w, ws=rng.random(8, "f"), wz=wz))


def test_sizes_and_threads_may_be_given_at_run_time():
    model = layer("padded", zero=9, batch="N")
    compiled = tilestep.apply(model, threads=2).compile()
    for batch in (1, 5):
        feeds = random_feeds(model, [(batch, 16, 7, 9)])
        assert_within_a_step(compiled(feeds["x"]), model, feeds)


@pytest.mark.parametrize("name", ["padded", "depthwise"])
@pytest.mark.parametrize("target", [None, host_target().isa.name])
def test_the_lowered_module_runs_in_upstreams_engine(name, target):
    model = layer(name, "int8", zero=-128)
    feeds, lowered = random_feeds(model), tilestep.apply(model, target=target).ir
    assert ("llvm.inline_asm" in lowered) == bool(host_target().extensions and not target)
    assert_within_a_step(run_stock(lowered, feeds["x"]), model, feeds)


def quantised_network(folder, form, activations):
    text = """network (float[1,3,24,24] x) => (float[1,10] y) <float[4] twice = {1, 1, 2, 2}> {
        a = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, wa, ba)
        b = Relu(a)
        c = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (b)
        d = Conv(c, wd)
        e = Sigmoid(d)
        f = Mul(d, e)
        g = Conv <pads = [1, 1, 1, 1], group = 48> (f, wg)
        h = Conv(g, wh)
        i = Add(h, c)
        j = Resize <mode = "nearest"> (i, , twice)
        k = Concat <axis = 1> (j, b)
        l = Conv <pads = [1, 1, 1, 1]> (k, wl)
        m = GlobalAveragePool(l)
        n = Flatten(m)
        y = Gemm <transB = 1> (n, wy, by)
    }"""
    shapes = {"wa": (16, 3, 3, 3), "ba": (16,), "wd": (48, 16, 1, 1), "wg": (48, 1, 3, 3)}
    shapes |= {"wh": (16, 48, 1, 1), "wl": (32, 32, 3, 3), "wy": (10, 32), "by": (10,)}
    model = with_weights(text, **shapes)
    samples = (random_feeds(model, seed=seed) for seed in range(4))

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    logging.disable(logging.WARNING)
    kinds = {"quant_format": quantization.QuantFormat[form], "per_channel": True}
    kinds["activation_type"] = quantization.QuantType[activations]
    quantization.quantize_static(model, folder / "model.onnx", Samples(), **kinds)
    logging.disable(logging.NOTSET)
    return onnx.load(folder / "model.onnx")


def with_unsigned_weights(model):
    """The same sums. Without VNNI, ONNX Runtime saturates those of unsigned times signed bytes."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for each in model.graph.initializer:
        if (array := onnx.numpy_helper.to_array(each)).dtype == np.int8:
            moved = np.asarray(array.view(np.uint8) ^ 128)
            each.CopyFrom(onnx.numpy_helper.from_array(moved, each.name))
    return model


@pytest.mark.parametrize(
    ("form", "activations"), [("QDQ", "QUInt8"), ("QDQ", "QInt8"), ("QOperator", "QUInt8")]
)
def test_a_network_stays_in_bytes_between_its_layers(form, activations, tmp_path):
    model = quantised_network(tmp_path, form, activations)
    network, feeds = network_for(model), random_feeds(model)
    nodes = network.layout(()).nodes
    assert [node.result.type for node in nodes[:-1]] == ["i8"] * (len(nodes) - 1)
    assert [site.task.problem.image.type for site in network.sites] == ["i8"] * 8
    # Beside the layers: the input's steps, the resize and its copy, the concatenation, the output.
    assert len(nodes) <= 8 + 5
    (actual,), (expected,) = (
        results_of(tilestep.apply(model).compile(), feeds),
        session_of(with_unsigned_weights(model)).run(None, feeds),
    )
    assert np.abs(actual - expected).max() <= 0.02 * np.ptp(expected)


@needs_dots
def test_dynamic_quantisation_multiplies_bytes(tmp_path):
    model = with_weights("g (float[5,64] x) => (float[5,48] y) { y = MatMul(x, w) }", w=(64, 48))
    quantization.quantize_dynamic(model, tmp_path / "model.onnx", per_channel=True)
    model = onnx.load(tmp_path / "model.onnx")
    result, feeds = tilestep.apply(model), random_feeds(model)
    assert any(each.schedule.startswith("dot") for each in result.layers)
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    scale = np.ptp(feeds["x"]) / 255
    zero = np.rint(-feeds["x"].min() / scale)
    steps = np.clip(np.rint(feeds["x"] / scale) + zero, 0, 255) - zero
    expected = steps.astype(np.int64) @ weights["w_quantized"] * scale * weights["w_scale"]
    assert_same(results_of(result.compile(), feeds), [expected.astype("f")])


@pytest.mark.parametrize("zero", ["%zero", "%known"])
def test_linalgs_quantised_convolution_is_exact(zero):
    rng = np.random.default_rng(0)
    weights, image = (rng.integers(-128, 128, s, "i1") for s in ((3, 3, 8, 16), (1, 9, 9, 8)))
    text = f"""func.func @main(%x: tensor<1x9x9x8xi8>, %z: tensor<i32>) -> tensor<1x7x7x16xi32> {{
      %w = arith.constant dense<{weights.tolist()}> : tensor<3x3x8x16xi8>
      %zero = tensor.extract %z[] : tensor<i32>
      %known = arith.constant -5 : i32
      %init = arith.constant dense<0> : tensor<1x7x7x16xi32>
      %y = linalg.conv_2d_nhwc_hwcf_q
        ins(%x, %w, {zero}, %known : tensor<1x9x9x8xi8>, tensor<3x3x8x16xi8>, i32, i32)
        outs(%init : tensor<1x7x7x16xi32>) -> tensor<1x7x7x16xi32>
      return %y : tensor<1x7x7x16xi32>
    }}"""
    result, point = tilestep.apply(parse(text)), np.array(77, np.int32)
    np.testing.assert_array_equal(result.compile()(image, point), run_stock(text, image, point))
    if platform.machine() != "x86_64":
        pytest.skip("the result is right, but only x86 has dot products for these zero points")
    assert result.layers[0].schedule.startswith("dot")


@pytest.mark.parametrize(
    ("cpu", "wanted"),
    [
        ("znver4", r"vpdpbusd.*%zmm"),
        ("alderlake", r"\{vex\}\s+vpdpbusd.*%ymm"),
        ("skylake-avx512", r"vpmaddwd.*%zmm"),
        ("haswell", r"vpmaddwd.*%ymm"),
        ("neoverse-n1", r"sdot\s+v\d+\.4s"),
    ],
)
def test_each_cpu_gets_its_own_instruction(cpu, wanted):
    task = Task(network_for(layer("pointwise")).sites[0].task.problem, KNOWN_CPUS[cpu])
    whole_vectors = tilestep.Vectorize("k", task.target.lanes("i32"))
    schedule = Schedule((Space(task).first_guess().schedule.algorithm, whole_vectors))
    assembly = "\n".join(tile_assemblies(task, schedule))
    assert len(re.findall(wanted, assembly)) >= 4
    assert "vpmaddubsw" not in assembly


def test_a_dot_product_of_16_bits_is_one_instruction():
    task = Task(network_for(layer("pointwise")).sites[0].task.problem, KNOWN_CPUS["icelake-server"])
    assembly = "\n".join(tile_assemblies(task, Schedule.parse("dot(2) unroll(c,4)")))
    assert ("vpdpwssd" in assembly, "vpmaddwd" in assembly) == (True, False)


@pytest.mark.filterwarnings("ignore:.*not checked")
@pytest.mark.parametrize("image", ["uint8", "int8"])
def test_sdot_is_right_under_emulation_and_refused_without_it(image, tmp_path):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    model = layer("padded", image, zero=3)
    feeds = random_feeds(model)
    tilestep.apply(model, target="neoverse-n1").save(tmp_path / "net.so")
    feeds["x"].tofile(tmp_path / "x")
    source = f"""#include "net.h"
        int main(void) {{
          static {image}_t x[{feeds["x"].size}], y[2 * 24 * 63];
          CHECK(fread(x, sizeof x, 1, fopen("x", "r")));
          printf("%d", net_run(x, y));
          CHECK(fwrite(y, sizeof y, 1, fopen("y", "w")));
        }}"""
    for cpu, status in (("cortex-a72", "1"), ("neoverse-n1", "0")):
        runner = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu]
        tools = {"compiler": "aarch64-linux-gnu-gcc", "runner": runner}
        assert run_c(source, tmp_path, "net.so", **tools) == status
    assert_within_a_step(np.fromfile(tmp_path / "y", image).reshape(2, 24, 7, 9), model, feeds)


@pytest.mark.skipif(host_target().isa.architecture != "x86_64", reason="needs x86")
def test_a_named_instruction_set_uses_no_extension():
    model = layer("padded")
    result, feeds = tilestep.apply(model, target=host_target().isa.name), random_feeds(model)
    assert result.layers[0].schedule.startswith(("dot(2)", "dot_winograd"))
    assert result.program.target.isa == host_target().isa
    assert_within_a_step(result.compile()(feeds["x"]), model, feeds)


def test_the_check_sees_one_wrong_weight_through_the_rounding():
    task = network_for(layer("padded")).sites[0].task
    kernel = build_kernel(task, Space(task).first_guess().schedule)
    assert ConvBench(task).check(kernel) == 0

    def spoiled(weights):
        changed = weights.copy()
        changed[0, 5, 3, 0, 1, 1] ^= 8
        return kernel.prepack(changed)

    assert isinstance(
        ConvBench(task).check(type(kernel)(**vars(kernel) | {"prepack": spoiled})), Failed
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs dot products of 16 bits")
@pytest.mark.parametrize(("tile", "channels"), [("4,4", 114), ("3,4", 456), ("2,2", 1024)])
def test_winograd_is_exact_on_the_largest_values_that_it_accepts(tile, channels):
    def task_of(channels):
        model = parse_model(f"""g (uint8[1,{channels},9,9] x) => (int32[1,4,9,9] y) {{
            y = ConvInteger <pads = [1, 1, 1, 1]> (x, w) }}""")
        task = (
            network_for(with_constants(model, w=np.ones((4, channels, 3, 3), "i1"))).sites[0].task
        )
        image = Operand.dense("i8", task.problem.image_extents, "ndhwgc")
        return replace(task, problem=replace(task.problem, image=image))

    schedule, rng = Schedule.parse(f"dot_winograd({tile})"), np.random.default_rng(0)
    task = task_of(channels)
    signs = rng.choice([-128, 127], (2, 1, 1, 3, 3))
    weights = np.concatenate([np.full_like(signs[:1], n) for n in (-128, 127)] + [signs])
    weights = np.broadcast_to(weights, (4, channels, 1, 3, 3))[None].astype("i1")
    contestant = Scheduled(build_kernel, schedule)
    for pixels in (np.full((9, 9), 255), 255 * rng.integers(0, 2, (9, 9))):
        image = np.broadcast_to(pixels, (1, 1, channels, 1, 9, 9)).astype("u1")
        entry = contestant(task, image.view("i1"), weights)
        entry.run()
        under = np.lib.stride_tricks.sliding_window_view(np.pad(pixels, 1), (3, 3))
        expected = channels * np.einsum("hwrs,krs->khw", under, weights[0, :, 0, 0].astype(int))
        np.testing.assert_array_equal(entry.result().reshape(4, 9, 9), expected)
    with pytest.raises(tilestep.IllegalDecision, match="might not fit 32 bits"):
        build_kernel(task_of(2 * channels), schedule)


def test_compare_races_onnx_runtime_on_bytes():
    (comparison,) = compare(layer("padded"), Options(trials=2), 0)
    assert [each.contestant for each in comparison.standings] == ["tilestep", "ONNX Runtime"]
    ours, theirs = comparison.standings
    assert ours.error == 0 < ours.seconds
    if not host_target().extensions:
        pytest.skip("ours is right, but without VNNI the sums of ONNX Runtime saturate")
    assert theirs.error == 0


@needs_dots
def test_a_search_finds_a_verified_dot_product():
    (tuned,) = tilestep.tune(layer("padded"), trials=4).layers
    assert (tuned.origin, tuned.error) == ("measured", 0)
    assert Schedule.parse(tuned.schedule).family.startswith("dot")


def test_random_quantised_problems():
    assert list(mismatches(range(9000, 9040), quantised_share=1)) == []
    assert list(open_differential.mismatches(range(9000, 9010), quantised_share=1)) == []


@needs_dots
def test_those_problems_draw_dot_products():
    drawn = (random_schedule(r, random_quantised_task(r)) for r in map(Random, range(9000, 9040)))
    assert sum(schedule.family.startswith("dot") for schedule in drawn) > 10
