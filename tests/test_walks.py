"""Norms and elementwise kernels, which the search of a network may send another way."""

from dataclasses import replace

import pytest
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import with_weights
from test_arrangements import first_position

from tilestep import Schedule
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.rehearsal.runner import Rehearsal
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.schedules.arrangement import WALKS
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
    layouts = {
        node: x for move in moves.walks(position) for node, x in move.layouts.items() if x == name
    }
    assert len(layouts) == (3 if name in ("backwards", "on one thread") else 2)
    walked, rehearsal = position.after(layouts, {}), Rehearsal(own, None)
    old, new = (rehearsal.script(each).calls for each in (position.arrangement, walked))
    assert {node for node, calls in enumerate(old) if calls != new[node]} == set(layouts)
    compiled = own.compile(lambda _: Schedule(), walked.layouts).load()
    assert_same(results_of(compiled, feeds), session_of(MODEL).run(None, feeds))
