"""Whole models on a GPU: as `.tsgpu` files, and as modules of upstream's `gpu` ops."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from emulated_cuda.mlir_runtime import MlirRuntime
from gpu_support import only, spilled_bytes, tool
from onnx_support import assert_same, check_model, parse_model, random_feeds, session_of
from small_networks import branching, chain, with_weights
from support import INPUTS, STOCK_PIPELINE, assert_close, cli, random_arguments, run_stock
from test_pipelines import ON_MEMREFS

import tilestep
from tilestep.passes.gpu.program import read_program

STORED = INPUTS.with_name("stored")


def encoder_block():
    """Norms, a softmax, products of two results, and the functions that an API may round badly."""
    text = """block (float[2,7,12] x) => (float[2,7,12] y, float[2,7] z)
        <int64[1] last = {2}, float one = {1}> {
        a = LayerNormalization(x, scale, shift)
        t = Transpose <perm = [0, 2, 1]> (a)
        s = MatMul(a, t)
        p = Softmax(s)
        v = MatMul(p, x)
        h = MatMul(v, w)
        g = Gelu(h)
        u = Tanh(g)
        y = Add(u, x)
        m = ReduceMax <keepdims = 0> (y, last)
        e = Softplus(m)
        n = ReduceL2 <keepdims = 0> (x, last)
        z = Div(e, n)
    }"""
    return with_weights(text, scale=(12,), shift=(12,), w=(12, 12))


@pytest.mark.parametrize("model", [branching(2), encoder_block()], ids=["branching", "encoder"])
def test_a_model_matches_onnx_runtime(api, model):
    compiled = check_model(model, device=api)
    feeds = [random_feeds(model, seed=seed)["x"] for seed in range(4)]
    with ThreadPoolExecutor(2) as pool:
        for x, ours in zip(feeds, pool.map(compiled, feeds), strict=True):
            ours = ours if isinstance(ours, tuple) else [ours]
            assert_same(ours, session_of(model).run(None, {"x": x}))


@pytest.mark.filterwarnings("ignore:.*not checked")
def test_every_kernel_of_a_model_passes_its_apis_tools(tmp_path):
    for kernel in tilestep.apply(encoder_block(), device="cuda", target="sm_90").program.kernels:
        assert spilled_bytes(kernel.binary, tmp_path) == 0
    for kernel in tilestep.apply(encoder_block(), device="vulkan").program.kernels:
        command = [tool("spirv-val"), "--target-env", "vulkan1.1", "-"]
        subprocess.run(command, input=kernel.binary, check=True)


@only("vulkan")
def test_a_saved_model_runs_without_a_compiler_and_only_its_ends_cross(api, tmp_path):
    onnx.save(model := chain(), tmp_path / "net.onnx")
    done = cli("apply", "net.onnx", "--device", "Vulkan:0", "-o", "net.tsgpu", cwd=tmp_path)
    assert "of ONNX Runtime" in done.stdout, done.stderr
    (body,) = read_program(tmp_path / "net.tsgpu").bodies
    assert (len(body.uploads), len(body.downloads)) == (1, 1)
    np.save(tmp_path / "x", (feeds := random_feeds(model))["x0"])
    script = """if True:
        import sys, numpy, tilestep
        numpy.save("y", tilestep.load("net.tsgpu")(numpy.load("x.npy")))
        assert "mlir" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same([np.load(tmp_path / "y.npy")], session_of(model).run(None, feeds))
    profile = cli("profile", "net.tsgpu", "--json", "--time", "0.05", cwd=tmp_path)
    assert len(json.loads(profile.stdout)["ops"]) == 3, profile.stderr


def test_a_model_of_format_1_loads_and_runs(api):
    text = (INPUTS / "torch_conv2d_bias.mlir").read_text()
    arguments = random_arguments(text)
    model = tilestep.load(STORED / f"model_1_{api}.tsgpu")
    assert_close(model(*arguments), run_stock(text, *arguments))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-9], "truncated or damaged"),
        (lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:], "truncated or damaged"),
        (lambda data: data[:8] + b"\x63" + data[9:], "format 99"),
        (lambda data: b"", "no GPU model"),
    ],
)
def test_a_damaged_file_is_named(change, cause, tmp_path):
    (tmp_path / "net.tsgpu").write_bytes(change((STORED / "model_1_vulkan.tsgpu").read_bytes()))
    with pytest.raises(tilestep.InputError, match=cause):
        tilestep.load(tmp_path / "net.tsgpu")


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        ("g (float[N,4] x) => (y) {y = Relu(x)}", "the input x has a dynamic size"),
        ("g (double[4] x) => (y) {y = Relu(x)}", "Relu_0 cannot run on a GPU, as it works on f64"),
        ("g (float[4] x) => (y) {a = Relu(x) y = Tan(a)}", "Tan_1 .* no GPU kernel"),
    ],
)
def test_what_has_no_kernel_is_refused_by_name(graph, cause):
    with pytest.raises(tilestep.InputError, match=cause):
        tilestep.apply(parse_model(graph), device="vulkan").compile()


def test_without_a_driver_apply_builds_and_the_rest_say_what_is_missing(tmp_path):
    nothing = {"VK_ICD_FILENAMES": "none", "OCL_ICD_VENDORS": str(tmp_path)}
    bare = {"env": os.environ | nothing, "cwd": tmp_path}
    listed = json.loads(cli("devices", "--json", **bare).stdout)["devices"]
    for each in (each for each in listed if each["device"] in ("vulkan", "opencl")):
        assert not each["is_usable"]
        assert "install" in each["description"]
    assert {"cpu", "vulkan", "opencl"} <= {each["device"] for each in listed}
    layer = INPUTS / "torch_conv2d_bias.mlir"
    built = cli("apply", layer, "--device", "vulkan", "-o", "net.tsgpu", **bare)
    assert (built.returncode, "not checked" in built.stderr) == (0, True)
    tuned = cli("tune", layer, "--device", "vulkan", **bare)
    assert (tuned.returncode, "install" in tuned.stderr) == (2, True)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"device": "metal"}, "cpu or one of cuda, opencl, vulkan"),
        ({"device": "cuda", "target": "sm_9"}, "choose from sm_70"),
        ({"target": "sm_90"}, "add --device cuda"),
        ({"device": "vulkan", "precision": "bf16"}, "is for a CPU"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, cause):
    with pytest.raises(tilestep.InputError, match=cause):
        tilestep.apply(chain(), **options)


# As docs/gpu.md gives it.
TO_CUDA = STOCK_PIPELINE.replace("buffer-deallocation-pipeline,", "").replace(
    "convert-scf-to-cf,",
    """func.func(gpu-async-region),convert-scf-to-cf,nvvm-attach-target{chip=sm_90 features=+ptx80},
    gpu.module(convert-gpu-to-nvvm{index-bitwidth=32 use-bare-ptr-memref-call-conv=1},
               reconcile-unrealized-casts),
    gpu-to-llvm{use-bare-pointers-for-kernels=1},gpu-module-to-binary{format=isa},""",
)


def run_on_the_emulator(text, *arrays):
    runtime = MlirRuntime()
    result = run_stock(text, *arrays, pipeline=TO_CUDA, functions=runtime.functions)
    assert (runtime.faults, runtime.buffers, runtime.launches > 0) == ([], set(), True)
    return result


def test_a_module_of_gpu_ops_runs_through_upstreams_passes(tmp_path):
    model = branching()
    tilestep.apply(model, device="cuda", target="sm_90").save(tmp_path / "net.mlir")
    text, feeds = (tmp_path / "net.mlir").read_text(), random_feeds(model)
    assert "linalg." not in text
    assert_same([run_on_the_emulator(text, *feeds.values())], session_of(model).run(None, feeds))


@pytest.mark.parametrize("text", [(INPUTS / "torch_conv2d_bias.mlir").read_text(), ON_MEMREFS])
def test_the_passes_give_gpu_ops(text):
    done = cli("--tilestep-apply=device=cuda target=sm_90", name="tilestep-opt", input=text)
    assert "gpu.launch_func" in done.stdout, done.stderr
    ours, theirs = random_arguments(text), random_arguments(text)
    actual, expected = run_on_the_emulator(done.stdout, *ours), run_stock(text, *theirs)
    assert_close(*((ours[-1], theirs[-1]) if expected is None else (actual, expected)))
