"""The time that subnormal numbers add to a simulated model."""

import numpy as np
import pytest
from onnx_support import parse_model, with_constants

from tilestep.passes.mlir.host import host_target
from tilestep.plugin.machines import stalls
from tilestep.plugin.machines.codesign import codesign
from tilestep.plugin.machines.settings import read_sweep
from tilestep.plugin.options import Options

pytestmark = [
    pytest.mark.usefixtures("fixed_host"),
    pytest.mark.skipif(host_target().isa.architecture != "x86_64", reason="only x86 is measured"),
]


def outcomes(dead_weight, *varied):
    weights = np.ones((8, 8, 1, 1), "f")
    weights[3] = dead_weight
    model = parse_model("g (float[1, 8, h, w] x, float[8, 8, 1, 1] k) => (y) { y = Conv(x, k) }")
    options = Options(shapes=("1x8x40x40", "1x8x6x6"))
    return codesign(with_constants(model, k=weights), read_sweep(varied), None, 48, options)[0]


def test_a_model_with_faint_weights_gets_the_stalls_that_its_library_shows(monkeypatch):
    measure = stalls._stalls_of

    def one_second_a_layer(program, shapes):
        assert shapes == {"main": [[1, 8, 6, 6]]}
        assert all(seconds > 0 for seconds in measure(program, shapes).values())
        return {(op.name, op.kernel): 1.0 for op in program.ops if "conv" in op.kernel}

    monkeypatch.setattr(stalls, "_stalls_of", one_second_a_layer)
    found = outcomes(1e-40, "isa=sse2,neon", "clock=3,1.5")
    assert [each.seconds for each in found] == pytest.approx([1, 2, 0, 0], abs=0.01)
    assert found[0].layers[0].bound == "subnormal numbers"
    assert outcomes(0, "isa=sse2")[0].seconds < 0.01


def test_numbers_are_flushed_only_for_a_while():
    tiny = np.float32([1e-40])
    with stalls._control_bits(stalls._FLUSH):
        flushed = tiny * 2
    assert (flushed[0], (tiny * 2)[0]) == (0, 2 * tiny[0])
    assert tiny[0] > 0
