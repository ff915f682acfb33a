"""Sigmoid, SiLU and hard swish, which kernels compute by cheaper steps than the source's."""

import numpy as np
import pytest
from generators import runnable_targets
from onnx_support import parse_model

from tilestep import Schedule
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.kernels.gates import with_cheap_gates
from tilestep.passes.mlir.network import Network
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options

SPECIAL = [0, -0.0, 1e-30, -1e-30, 3, -3, 200, -200, 1e30, -1e30, 3e38, -3e38, np.inf, -np.inf]
X = np.array([*SPECIAL, np.nan, *np.linspace(-80, 80, 4001)], np.float32)


@pytest.mark.parametrize("target", runnable_targets(), ids=lambda t: t.isa.name)
def test_they_are_accurate_and_keep_special_values(target):
    model = parse_model(f"""gates (float[{X.size}] x) => (sigmoid, silu, swish) {{
        sigmoid = Sigmoid(x)
        minus = Neg(x)
        gate = Sigmoid(minus)
        silu = Mul(gate, minus)
        swish = HardSwish(x)
    }}""")
    network = Network(read_input(model, Options()), CpuDevice(target), is_whole=True)
    for node in network.graph.nodes[-3:]:
        assert with_cheap_gates(node.formula) != node.formula
    results, x = network.compile(lambda _: Schedule()).load()(X), X.astype(np.float64)
    with np.errstate(all="ignore"):
        exact = 1 / (1 + np.exp(-x)), -x / (1 + np.exp(x)), x * np.clip(x + 3, 0, 6) / 6
    is_near = np.abs(x) < 3
    for result, expected in zip(results, exact, strict=True):
        np.testing.assert_allclose(result, expected, rtol=6e-6, atol=1e-37)
        np.testing.assert_allclose(result[is_near], expected[is_near], rtol=4e-7)
    assert results[0][0] == 0.5
    np.testing.assert_array_equal(results[2][X >= 3], X[X >= 3])
