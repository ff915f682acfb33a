"""TVM build flows, against TVM's own default build."""

import subprocess
import sys

import numpy as np
import pytest
import tvm
from support import ROOT, assert_close
from tvm import relax

from tilestep.plugin.tvm import pipeline, tune_pass

TARGET = tvm.target.Target.from_device(tvm.cpu())
RUN_ALONE = """
import sys, numpy, tvm
machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cpu())
numpy.save(sys.argv[2], machine["main"](tvm.runtime.tensor(numpy.load(sys.argv[2])))[0].numpy())
assert not any("tilestep" in name or name == "mlir" for name in sys.modules)
"""


def network():
    """Two regions with an op of TVM's between them, both layouts, and two results."""
    rng, builder, nn = np.random.default_rng(0), relax.BlockBuilder(), relax.op.nn

    def constant(*shape):
        return relax.const(
            rng.uniform(0.1 if len(shape) == 1 else -0.3, 0.3, shape).astype(np.float32)
        )

    image = relax.Var("image", relax.TensorType((1, 3, 32, 32), "float32"))
    with builder.function("main", [image]):
        with builder.dataflow():
            x = builder.emit(nn.conv2d(image, constant(16, 3, 3, 3), padding=(0, 1, 2, 1)))
            x = builder.emit(
                nn.batch_norm(x, *(constant(16) for _ in range(4)), axis=1, training=False)
            )[0]
            early = builder.emit(relax.op.clip(x, 0.0, 6.0))
            x = builder.emit(relax.op.atan(nn.max_pool2d(early, 2, 2)))
            x = builder.emit(relax.op.permute_dims(x, [0, 2, 3, 1]))
            layouts = {"data_layout": "NHWC", "kernel_layout": "HWIO"}
            y = builder.emit(nn.conv2d(x, constant(3, 3, 1, 16), padding=1, groups=16, **layouts))
            x = builder.emit(relax.op.mean(relax.op.concat([nn.relu(y), x], axis=3), axis=[1, 2]))
            result = builder.emit_output((relax.op.matmul(x, constant(32, 10)), early))
        builder.emit_func_output(result)
    return builder.get()


def run(executable, image):
    outputs = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(image))
    return [output.numpy() for output in outputs]


@pytest.mark.parametrize("threads", [1, 2])
def test_the_pipeline_in_process_and_exported(threads, tmp_path):
    image = np.random.default_rng(1).standard_normal((1, 3, 32, 32), np.float32)
    expected = run(tvm.compile(network(), TARGET), image)
    executable = tvm.compile(
        network(), TARGET, relax_pipeline=pipeline(measure=False, threads=threads)
    )
    for actual, right in zip(run(executable, image), expected, strict=True):
        assert_close(actual, right)
    executable.export_library(str(tmp_path / "net.so"))
    np.save(tmp_path / "io.npy", image)
    subprocess.run(
        [sys.executable, "-c", RUN_ALONE, tmp_path / "net.so", tmp_path / "io.npy"], check=True
    )
    assert_close(np.load(tmp_path / "io.npy"), expected[0])
    assert "libgomp" not in subprocess.check_output(
        ["readelf", "-d", tmp_path / "net.so"], text=True
    )


def test_the_module_pass_leaves_other_ops_to_tvm():
    with pytest.warns(UserWarning, match="not tuned: atan at .*: tilestep has no such op"):
        script = tune_pass(measure=False)(network())["main"].script()
    assert (script.count("R.call_tir"), "R.atan" in script, "R.nn.conv2d" in script) == (
        2,
        True,
        False,
    )


def test_ops_that_stay_with_tvm_are_vectorised():
    with TARGET:
        assert "T.vectorized" in pipeline(measure=False)(network())["tir_atan"].script()


def test_the_example(tmp_path):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / "tvm_flow.py", tmp_path / "net.so"], text=True
    )
    assert output == "the probabilities of a pixel add up to 1.000\n"


def test_the_pipeline_with_our_schedules_in_tvms_own_primitives():
    image = np.random.default_rng(1).standard_normal((1, 3, 32, 32), np.float32)
    flow = pipeline(backend="tvm", trials=2)
    actual = run(tvm.compile(network(), TARGET, relax_pipeline=flow), image)
    for ours, right in zip(actual, run(tvm.compile(network(), TARGET), image), strict=True):
        assert_close(ours, right)
    module = tune_pass(backend="tvm", measure=False)(network())
    script = module["main"].script()
    assert (script.count("tilestep_convolution"), "R.clip" in script or "R.minimum" in script) == (
        2,
        False,
    )
    assert "external_mods" not in (module.attrs or {})
