"""Models of f16 and bf16, and f32 models that multiply in bf16."""

import re
import shutil
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import network_for, with_weights
from support import cli, run_c, run_stock

import tilestep
from tilestep.passes.mlir.build import tile_assemblies
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.plugin import tuning
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.schedules.cpu.dots import has_bf16
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space


def residual_block():
    text = """block (float[1,3,10,10] x) => (float[1,16,10,10] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, wa)
        b = Conv(a, wb, bb)
        c = Relu(b)
        d = Conv <pads = [1, 1, 1, 1]> (c, wd)
        e = Add(d, a)
        y = Conv(e, wy)
    }"""
    shapes = {"wa": (32, 3, 3, 3), "wb": (47, 32, 1, 1), "bb": (47,), "wd": (32, 47, 3, 3)}
    return with_weights(text, **shapes, wy=(16, 32, 1, 1))


def retyped(model, dtype):
    """With all of its floats in that type."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for each in model.graph.initializer:
        each.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(each).astype(dtype), each.name))
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    model.opset_import[0].version = 22
    return model


def assert_costs_bf16(actual, model, feeds):
    (expected,) = session_of(model).run(None, feeds)
    assert 5e-4 < np.abs(actual - expected).max() / np.abs(expected).max() < 2e-2


def in_bf16(model, target=None, is_whole=True):
    source = read_input(model, Options())
    return Network(source, CpuDevice(target or host_target()), is_whole=is_whole, precision="bf16")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_16_bit_model_keeps_its_weights_so_and_rounds_only_its_result(dtype):
    model = retyped(residual_block(), dtype)
    x = random_feeds(residual_block())["x"].astype(dtype)
    result = tilestep.apply(model, algorithms="direct")
    beyond_biases = {array.itemsize for array in result.program.data.values() if array.size > 64}
    assert beyond_biases == {2} or host_target().isa.name == "sse2"
    (exact,) = session_of(retyped(model, np.float32)).run(None, {"x": x.astype("f")})
    step = float(ml_dtypes.finfo(dtype).eps) * (4 if has_bf16(host_target()) else 0.51)
    assert_same([result.compile()(x).astype("f")], [exact], bound=step)
    inner = [node.result.type for node in network_for(model).layout(()).nodes[:-1]]
    assert inner == ["f32"] * 3 or (has_bf16(host_target()) and dtype != np.float16)


def test_a_cast_to_16_bits_still_rounds():
    model = with_weights("""g (float[4] x) => (float[4] y) {
        a = Cast <to = 10> (x)  b = Add(a, a)  y = Cast <to = 1> (b) }""")
    x = np.array([1.0001, 4e4, 1e-9, -3.3333], "f")
    expected = np.array([2, np.inf, 0, 2 * np.float16(-3.3333)], "f")
    np.testing.assert_array_equal(tilestep.apply(model).compile()(x), expected)


@pytest.mark.parametrize("algorithm", ["dot(2)", "direct"])
def test_tensors_between_layers_of_bf16_are_held_in_it(algorithm):
    model = residual_block()
    network, feeds = in_bf16(model), random_feeds(model)
    problems = [site.task.problem for site in network.sites]
    assert [p.is_of_bf16 for p in problems] == [False, True, True, True]
    assert [p.output.type for p in problems] == ["bf16", "bf16", "bf16", "f32"]

    def choose(site):
        return Schedule.parse(algorithm if site.task.problem.is_of_bf16 else "")

    assert_costs_bf16(results_of(network.compile(choose).load(), feeds)[0], model, feeds)
    lowered = str(in_bf16(model, is_whole=False).lower(choose))
    assert_costs_bf16(run_stock(lowered, feeds["x"]), model, feeds)


def test_the_cost_of_bf16_is_printed_and_a_ruinous_one_refused(monkeypatch):
    monkeypatch.setattr(tuning, "has_bf16", lambda target: True)
    result = tilestep.apply(residual_block(), precision="bf16")
    result.compile()
    assert 5e-4 < result.proof.error < 2e-2
    assert f"multiplying in bf16 costs {result.proof.error:.2%}" in str(result.proof)
    cancelling = with_weights(
        """g (float[4,32] x) => (float[4,32] y) <float big = {3000}> {
        a = Add(x, big)  b = MatMul(a, w)  c = Sub(a, x)  d = MatMul(c, w)  y = Sub(b, d) }""",
        w=(32, 32),
    )
    with pytest.raises(tilestep.TilestepError, match="leave --precision out"):
        tilestep.apply(cancelling, precision="bf16").compile()


def test_a_cpu_without_bf16_says_so_and_keeps_f32(tmp_path):
    onnx.save(residual_block(), tmp_path / "model.onnx")
    options = "--precision", "BF16", "--target", host_target().isa.name
    done = cli("apply", tmp_path / "model.onnx", *options, "-o", tmp_path / "net.so")
    assert (done.returncode, done.stderr.count("has no bf16 instructions")) == (0, 1)
    feeds = random_feeds(residual_block())
    expected = session_of(residual_block()).run(None, feeds)
    assert_same(results_of(tilestep.load(tmp_path / "net.so"), feeds), expected)


@pytest.mark.parametrize(
    ("cpu", "wanted"), [("znver4", r"vdpbf16ps.*%zmm"), ("neoverse-v2", r"bfdot\s+v\d+\.4s")]
)
def test_each_cpu_gets_its_own_instruction(cpu, wanted):
    task = in_bf16(residual_block(), KNOWN_CPUS[cpu]).sites[1].task
    assembly = "\n".join(tile_assemblies(task, Space(task).first_guess().schedule))
    assert len(re.findall(wanted, assembly)) >= 8
    without = replace(task, target=replace(task.target, cpu="generic", extensions=()))
    assert all(algorithm.family != "dot" for algorithm in Space(without).algorithms)


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_bfdot_is_right_under_emulation(tmp_path):
    if not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-gcc")):
        pytest.skip("needs qemu-aarch64 and aarch64-linux-gnu-gcc")
    model = residual_block()
    feeds = random_feeds(model)
    result = tilestep.apply(model, target="neoverse-v2", precision="bf16", algorithms="direct,dot")
    assert [layer.algorithm for layer in result.layers].count("dot") == 3
    result.save(tmp_path / "net.so")
    feeds["x"].tofile(tmp_path / "x")
    source = """#include "net.h"
        int main(void) {
          static float x[300], y[1600];
          CHECK(fread(x, sizeof x, 1, fopen("x", "r")));
          printf("%d", net_run(x, y));
          CHECK(fwrite(y, sizeof y, 1, fopen("y", "w")));
        }"""
    for cpu, status in (("neoverse-n1", "1"), ("max", "0")):
        runner = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu]
        tools = {"compiler": "aarch64-linux-gnu-gcc", "runner": runner}
        assert run_c(source, tmp_path, "net.so", **tools) == status
    assert_costs_bf16(np.fromfile(tmp_path / "y", "f").reshape(1, 16, 10, 10), model, feeds)
