"""Depthwise layers and their neighbours, run a band of rows at a time."""

from dataclasses import replace

import pytest
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import with_weights
from test_arrangements import first_position

from tilestep import Schedule
from tilestep.passes.launch.bands import BANDS, SMALL_BANDS, WHOLE, BandLaunch
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.rehearsal import timing
from tilestep.passes.mlir.rehearsal.runner import Rehearsal
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.schedules.arrangement import Way
from tilestep.search.network import moves

SAME = "pads = [1, 1, 1, 1]"


def block(window=SAME, kernel=3, batch=1, height=61, last="y = Identity(d)", outputs="y"):
    text = f"""block (float[{batch},8,{height},6] x) => ({outputs}) {{
        a = Conv(x, wa, ba)
        b = Relu(a)
        c = Conv <{window}, group = 32> (b, wc)
        d = Conv(c, wd)
        {last}
    }}"""
    shapes = {"wa": (32, 8, 1, 1), "ba": (32,), "wc": (32, 1, kernel, 3), "wd": (8, 32, 1, 1)}
    return with_weights(text, **shapes)


def on_small_caches(model, threads=1):
    device = CpuDevice(replace(host_target(), l2=4096), threads)
    return Network(read_input(model, Options()), device, is_whole=True)


def unscheduled(site):
    return Schedule()


def banded_nodes(network, ways=()):
    groups = network.banded_plan(unscheduled, ways).groups
    return {x.node for group in groups for x in group.launches if isinstance(x, BandLaunch)}


@pytest.mark.parametrize(
    ("model", "threads"),
    [
        (block(last="y = Add(d, x)"), 2),
        (block("pads = [1, 0, 2, 0], strides = [2, 1]", kernel=5, batch=2), 1),
        (block("pads = [2, 0, 2, 0], dilations = [2, 1]", batch=11, height=4), 1),
    ],
    ids=["residual", "strided", "samples"],
)
def test_bands_give_the_right_result(model, threads):
    network, feeds = on_small_caches(model, threads), random_feeds(model)
    ways = Way(bands=BANDS), Way(bands=BANDS), Way()
    assert banded_nodes(network, ways) == {0, 1, 2}
    compiled = network.compile(unscheduled, ways).load()
    assert_same(results_of(compiled, feeds), session_of(model).run(None, feeds))


def test_the_rule_takes_joints_that_outgrow_the_cache_and_gives_them_less_room():
    network = on_small_caches(block())
    assert banded_nodes(network) == {0, 1, 2}
    whole, banded = (plan(unscheduled) for plan in (network.launch_plan, network.banded_plan))
    joint = whole.groups[0].result
    assert banded.rooms[joint].count < whole.rooms[joint].count / 3
    assert not banded_nodes(on_small_caches(block(height=20)))


@pytest.mark.parametrize(
    ("model", "nodes"),
    [
        (block(outputs="y, b"), {1, 2}),
        (block(last="y = Identity(d) z = Sigmoid(c)", outputs="y, z"), {0, 1}),
        (block(batch="N"), set()),
    ],
    ids=["returned", "read twice", "dynamic"],
)
def test_a_tensor_that_is_needed_whole_stays_so(model, nodes):
    assert banded_nodes(on_small_caches(model)) == nodes


def test_moves_change_the_bands_and_a_rehearsal_times_each_layer():
    position = first_position(network := on_small_caches(block()))
    offered = {move.text: move for move in moves.layouts(position) if move.nodes == [0]}
    assert {WHOLE, SMALL_BANDS} <= offered.keys()
    assert banded_nodes(network, position.after(offered[WHOLE].ways, {}).ways) == {1, 2}
    script = Rehearsal(network, None).script(position.arrangement)
    assert not script.calls[0]
    assert (timing.race([script], 1, 0) > 0).all()
