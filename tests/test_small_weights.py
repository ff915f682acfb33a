"""Without VNNI, bytes are multiplied only where their sums of 16 bits cannot saturate."""

from contextlib import closing

import numpy as np
import pytest
from generators import runnable_targets
from onnx_support import parse_model, with_constants

import tilestep
from tilestep.passes.mlir.build import MLIR
from tilestep.schedules.measurement import Timed
from tilestep.schedules.schedule import Schedule
from tilestep.search.store import Store
from tilestep.search.trial import Trial

SETS = [each.isa.name for each in runnable_targets() if each.isa.name in ("avx2", "avx512")]
pytestmark = pytest.mark.skipif(not SETS, reason="it needs AVX2")
RNG = np.random.default_rng(0)


def product(element, largest):
    weights = RNG.integers(-largest, largest + 1, (96, 35), np.int8)
    weights[:, :2] = largest, -largest
    text = f"g ({element}[7,96] x) => (int32[7,35] y) {{ y = MatMulInteger(x, w) }}"
    return with_constants(parse_model(text), w=weights), weights


@pytest.mark.parametrize("target", SETS)
@pytest.mark.parametrize(
    ("element", "largest", "algorithm"),
    [("uint8", 64, "dot(4)"), ("int8", 64, "dot(4)"), ("uint8", 65, "dot(2)")],
)
def test_sums_are_exact_at_the_ends_of_the_range(target, element, largest, algorithm):
    (model, weights), ends = product(element, largest), np.iinfo(element)
    x = RNG.integers(ends.min, ends.max + 1, (7, 96), element)
    x[:2] = [ends.min], [ends.max]
    result = tilestep.apply(model, target=target)
    assert result.layers[0].schedule.startswith(algorithm)
    np.testing.assert_array_equal(result.compile()(x), x.astype(int) @ weights)


def test_a_winner_serves_all_weights_that_it_is_right_for(store):
    small, large = (product("uint8", largest)[0] for largest in (64, 127))
    (task,) = tilestep.apply(large, target="avx2").tasks

    def chosen_after(schedule, seconds):
        trial = Trial("measure", Schedule.parse(schedule), Timed(seconds, 0))
        with closing(Store(store)) as records:
            records.add(task, MLIR.name, MLIR.version, [trial])
        layers = (tilestep.apply(model, target="avx2").layers[0] for model in (small, large))
        return [(layer.schedule[:6], layer.origin) for layer in layers]

    assert chosen_after("dot(2)", 2e-6) == [("dot(2)", "measured")] * 2
    assert chosen_after("dot(4)", 1e-6) == [("dot(4)", "measured"), ("dot(2)", "measured")]


@pytest.mark.parametrize("target", SETS)
@pytest.mark.parametrize("block", [16, 32, 128])
def test_a_block_of_the_largest_4_bit_weights_fits_its_halves(target, block):
    model = parse_model(f"""g (float[6,256] x) => (float[6,24] y) {{
        y = com.microsoft.MatMulNBits <K=256, N=24, bits=4, block_size={block}, accuracy_level=4>
            (x, w, s) }}""")
    codes = np.full((24, 256 // block, block // 2), 0xFF, np.uint8)
    model = with_constants(model, w=codes, s=np.ones(codes.shape[:2], "f"))
    x = np.float32([1, -1, 3, -3, 0, 127])[:, None].repeat(256, 1)
    result = tilestep.apply(model, target=target).compile()(x)
    np.testing.assert_allclose(result, 7 * 256 * x[:, :24], rtol=1e-6)
