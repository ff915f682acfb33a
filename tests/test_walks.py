"""Norms and elementwise kernels, which the search of a network may send another way."""

from dataclasses import replace

import pytest
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import network_for, with_weights
from test_arrangements import first_position, record

from tilestep import Schedule
from tilestep.passes.launch.walks import WALKS
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.rehearsal.runner import Rehearsal
from tilestep.plugin.build import recorded_build
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.schedules.arrangement import Way
from tilestep.search.network import moves

MODEL = with_weights(
    """walked (float[3,131,24] x) => (y, z) {
        a = MatMul(x, wa)
        b = LayerNormalization(a, scale)
        c = MatMul(b, wc)
        y = Softmax <axis = 1> (c)
        d = Transpose <perm = [0, 2, 1]> (b)
        z = Tanh(d)
    }""",
    wa=(24, 50),
    scale=(50,),
    wc=(50, 45),
)


def network():
    device = CpuDevice(replace(host_target(), l2=128 << 10), 2)
    return Network(read_input(MODEL, Options()), device, is_whole=True)


@pytest.mark.parametrize("name", WALKS)
def test_each_walk_is_other_code_with_the_right_result(name):
    own, feeds = network(), random_feeds(MODEL)
    position = first_position(own)
    ways = {
        node: x for move in moves.walks(position) for node, x in move.ways.items() if x.walk == name
    }
    assert len(ways) == (3 if name in ("backwards", "on one thread") else 2)
    walked, rehearsal = position.after(ways, {}), Rehearsal(own, None)
    old, new = (rehearsal.script(each).calls for each in (position.arrangement, walked))
    assert {node for node, calls in enumerate(old) if calls != new[node]} == set(ways)
    compiled = own.compile(lambda _: Schedule(), walked.ways).load()
    assert_same(results_of(compiled, feeds), session_of(MODEL).run(None, feeds))


def test_walks_and_bands_come_back_from_the_store(store):
    own, ways = network(), {0: Way(bands="whole"), 1: Way(walk="backwards")}
    record(store, own, arrangement := first_position(own).after(ways, {}))
    assert recorded_build(own, {}, Options(threads=2)).ways == arrangement.ways


def test_a_pool_is_walked_by_its_schedule_which_moves_change():
    text = """pooled (float[1,8,96,96] x) => (y) {
        a = Conv(x, wa)
        b = MaxPool <kernel_shape = [3, 3], strides = [2, 2]> (a)
        y = Conv(b, wy)
    }"""
    model = with_weights(text, wa=(128, 8, 1, 1), wy=(8, 128, 1, 1))
    position = first_position(network_for(model, threads=2))
    tried = [*moves.cache_decisions(position), *moves.divisions(position)]
    plans = [position.space(1).complete(x.schedules[1]).plan for x in tried if 1 in x.schedules]
    assert position.tasks[1].problem.weights is None
    assert len({tuple(plan.order) for plan in plans}) > 1
    assert len({tuple(plan.shares.items()) for plan in plans}) > 1
