"""A graph is a value, and its launch plan is all that a device needs."""

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, random_feeds, session_of
from small_networks import with_weights
from toy.numpy_device import NumpyDevice

from tilestep import InputError, Schedule
from tilestep.passes.mlir.network import Network
from tilestep.passes.rewrites.precision import multiply_in_bf16
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.schedules.arrangement import Way

MODEL = with_weights(
    """g (float[2,8,6,7] x) => (y, z)
    <float[4] scales = {1, 1, 1.5, 1.5}, int64[8] pads = {0, 0, 1, 0, 0, 0, 0, 2}> {
    a = Conv <pads = [1, 1, 1, 1]> (x, w, b)
    r = Relu(a)
    d = Conv <group = 8, pads = [1, 1, 1, 1]> (r, v)
    e = Conv(r, u)
    c = Concat <axis = 1> (d, e)
    s = Resize(c, , scales)
    y = Pad(s, pads)
    m = GlobalAveragePool(c)
    z = Flatten(m)
    }""",
    w=(8, 8, 3, 3),
    b=(8,),
    v=(8, 1, 3, 3),
    u=(5, 8, 1, 1),
)


def network_of(model):
    return Network(read_input(model, Options()), NumpyDevice(), is_whole=True).checked()


@pytest.mark.parametrize("layout", [None, "channels first", "channels last, padded"])
def test_a_device_in_one_new_file_runs_a_model(layout):
    network, feeds = network_of(MODEL), random_feeds(MODEL)
    program = network.compile(lambda _: Schedule(), (Way(layout),) * len(network.graph.nodes))
    expected = session_of(MODEL).run(None, feeds)
    assert_same(program(feeds["x"]), list(map(np.ravel, expected)))


def test_what_a_device_lacks_is_refused_in_its_words():
    with pytest.raises(InputError, match="neither sums nor maps; the toy knows few kernels"):
        network_of(parse_model("g (float[4,9] x) => (y) {y = Softmax(x)}"))


def test_a_rewrite_leaves_its_graph_as_it_was():
    def types(graph):
        return [(node.result.type, [each.type for each in node.reads]) for node in graph.nodes]

    before = types(graph := network_of(MODEL).graph)
    assert types(multiply_in_bf16(graph, is_asked=True)) != before
    assert types(graph) == before
