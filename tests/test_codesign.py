"""The simulated device, and sweeps over machines."""

import json
from itertools import product

import numpy as np
import onnx
import pytest
from onnx_support import parse_model, with_constants
from simulated_host import UNLEARNED
from small_networks import branching
from support import cli

from tilestep.passes.mlir.build import peak_operations_a_cycle
from tilestep.passes.simulated.correction import Correction
from tilestep.passes.simulated.terms import Terms
from tilestep.plugin.machines.codesign import codesign
from tilestep.plugin.machines.settings import read_sweep
from tilestep.plugin.options import Options
from tilestep.schedules.cpu.machine import Machine
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.search.sweep import next_machines, pareto_front

pytestmark = pytest.mark.usefixtures("fixed_host")
DENSE, STREAMING = "mb1ic256ih28oc256kh1", "g64mb1ic64ih400oc64kh3ph1"


def times(layer, *varied):
    outcomes, _ = codesign(layer, read_sweep(varied), None, 48, Options())
    return np.array([each.seconds for each in outcomes]), outcomes


def test_a_dense_layer_follows_the_arithmetic():
    seconds, outcomes = times(DENSE, "isa=avx2", "fma=1,2", "clock=1.5,3")
    flops = 2 * 256 * 256 * 28 * 28
    at_peak = [flops / (16 * fma * clock * 1e9) for fma, clock in product((1, 2), (1.5, 3))]
    assert ((seconds / at_peak > 0.8) & (seconds / at_peak < 1.5)).all()
    assert {each.layers[0].bound for each in outcomes} == {"arithmetic"}
    narrow, wide, arm = times(DENSE, "isa=sse2,avx512,neon")[0]
    assert (narrow / arm, arm / wide) == pytest.approx((2, 4), rel=0.2)


def test_a_tile_of_scalars_is_timed_by_its_products_without_an_fma_too():
    text = "g (float[1,24,40,40] x, float[24,1,2,2] k) => (y) {r = Relu(x)  y = ConvTranspose"
    model = parse_model(text + "<strides = [2, 2]>(r, k)}")
    (without, fused), outcomes = times(
        with_constants(model, k=np.ones((24, 1, 2, 2), "f")), "isa=sse2,avx2"
    )
    assert "vectorize(k,1)" in outcomes[0].layers[0].schedule
    assert 1 < without / fused < 4.5


def test_a_streaming_layer_follows_the_bandwidth_and_the_cache():
    """With narrow vectors its arithmetic would count too."""
    (slow, cached, fast, _), outcomes = times(
        STREAMING, "isa=avx512", "bandwidth=5,10", "l3=4M,512M"
    )
    assert slow / fast == pytest.approx(2, rel=0.1)
    assert cached <= slow
    assert outcomes[0].layers[0].bound == "activations beyond L2"
    few, many = times(STREAMING, "isa=avx512", "fma=1,4")[0]
    assert few / many < 1.15


def test_retuning_shrinks_winograd_tiles_whose_weights_memory_cannot_deliver():
    starved, same = times("mb1ic256ih28oc256kh3ph1", "bandwidth=1,20")[1]
    assert 1 <= same.retuning_gain < 1.3
    assert starved.retuning_gain > 1.5
    assert starved.layers[0].schedule != same.layers[0].schedule


@pytest.mark.parametrize(("cpu", "units"), [("neoverse-n2", 2), ("neoverse-v2", 4), ("haswell", 2)])
def test_the_loop_that_measures_the_peak_fills_every_unit(cpu, units):
    assert peak_operations_a_cycle(KNOWN_CPUS[cpu]) == pytest.approx(units, rel=0.3)


def test_one_wide_unit_is_two_narrow_ones():
    machine = Machine("avx512", 1, 1, 32 << 10, 1 << 20, 8 << 20, 20, 3)
    assert [machine.changed(isa="avx2", **x).fma for x in ({}, {"fma": 1})] == [2, 1]


def test_the_command_labels_its_results_and_leaves_no_record(tmp_path, store):
    onnx.save(branching(), path := tmp_path / "<b>net.onnx")
    (tmp_path / "m.toml").write_text('isa = "avx2"\nl3 = "4M"')
    words = "--vary", "cores=1,2", "--machine", tmp_path / "m.toml", "-o", tmp_path / "sweep.html"
    done = cli("codesign", path, *words, "--json")
    assert done.returncode == 0, done.stderr
    machines = json.loads(done.stdout)["machines"]
    assert [each["settings"] for each in machines] == [{"cores": 1}, {"cores": 2}]
    for each in machines:
        assert (each["simulated"], each["machine"]["isa"], each["machine"]["l3"]) == (
            True,
            "avx2",
            "4M",
        )
        assert each["interval"][0] < each["seconds"] < each["interval"][1]
    page = (tmp_path / "sweep.html").read_text()
    assert ("Simulated time against cores" in page, "<b>net" in page) == (True, False)
    assert not store.exists()


def test_of_a_large_sweep_the_optimiser_chooses_some():
    sweep = read_sweep(["clock=1,1.5,2,3,4", "bandwidth=2,4,8,16,32", "fma=1,2"])
    outcomes, swept = codesign("mb1ic16ih8oc16kh1", sweep, None, 9, Options())
    assert (len({str(each.settings) for each in outcomes}), swept) == (9, 50)


def test_the_chosen_machines_show_more_of_the_front_than_random_ones():
    amounts = np.array(list(product(*[2.0 ** np.arange(6)] * 3)))
    seconds = np.maximum(1 / amounts[:, 0], 1 / amounts[:, 1])  # the third buys nothing
    known = {}
    while len(known) < 26:
        known |= {i: seconds[i] for i in next_machines(amounts, known, 6)}
    front = pareto_front(amounts, seconds)
    assert amounts[front].tolist() == [[n, n, 1] for n in 2.0 ** np.arange(6)]
    assert front[[*known]].mean() > 2 * front.mean()


def test_the_correction_learns_each_term_and_grows_surer():
    rng = np.random.default_rng(0)
    terms = [Terms(products=a, transforms=b, fixed=0) for a, b in rng.uniform(0, 1e-3, (40, 2))]
    learned = Correction.learned(terms, [1.2 * x.products + 2 * x.transforms for x in terms])
    unseen = [Terms(products=1, fixed=0), Terms(transforms=1, fixed=0)]
    assert learned.seconds(unseen) == pytest.approx([1.2, 2], rel=0.06)
    before, after = (x.total(unseen, [1, 1]).deviation for x in (UNLEARNED, learned))
    assert after < before / 2 < learned.total([Terms(weights=1)], [1]).deviation
