"""Results whose channels lie in blocks, as in NCHW16c."""

from dataclasses import replace

import numpy as np
import pytest
from differential import mismatches
from onnx_support import assert_same, random_feeds, results_of, session_of
from small_networks import branching, network_for, with_weights
from support import run_stock
from test_arrangements import first_position, record

import tilestep
from tilestep.passes.measure.bench import ConvBench
from tilestep.passes.measure.buffers import in_blocks, logical_view
from tilestep.passes.mlir.build import build_kernel
from tilestep.schedules.arrangement import BLOCKED, Way
from tilestep.schedules.conv.problem import Operand
from tilestep.schedules.measurement import Failed
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.search.network import moves


def bottleneck(shape="1,3,14,14"):
    """Its blocked results are read by each kind of layer, by a resize and by a plain product."""
    text = f"""bottleneck (float[{shape}] x) => (float[?,?,?,?] y)
        <float[4] twice = {{1, 1, 2, 2}}> {{
        a = Conv <pads = [1, 1, 1, 1]> (x, wa)
        b = Conv <pads = [1, 1, 1, 1]> (a, wb)
        c = Conv(b, wc)
        d = Conv <pads = [1, 1, 1, 1], group = 64> (c, wd)
        e = Conv(d, we)
        f = Add(e, a)
        g = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (f)
        h = Resize <mode = "nearest"> (g, , twice)
        i = Mul(h, h)
        y = Conv(i, wy)
    }}"""
    shapes = {"wa": (32, 3, 3, 3), "wb": (32, 32, 3, 3), "wc": (64, 32, 1, 1)}
    return with_weights(text, **shapes, wd=(64, 1, 3, 3), we=(32, 64, 1, 1), wy=(5, 32, 1, 1))


def all_in_blocks(network):
    offered = enumerate(network.outline.ways)
    return first_position(network).after(
        {n: Way(BLOCKED) for n, ways in offered if Way(BLOCKED) in ways}, {}
    )


@pytest.mark.parametrize(
    ("shape", "threads", "sizes"),
    [
        ("1,3,14,14", 1, (1, 3, 14, 14)),
        ("2,3,10,6", 2, (2, 3, 10, 6)),
        ("N,3,H,W", 2, (3, 3, 9, 22)),
    ],
)
def test_a_network_in_blocks_gives_the_right_result(shape, threads, sizes, store):
    model = bottleneck(shape)
    network = network_for(model, threads)
    arrangement = all_in_blocks(network)
    assert arrangement.layouts.count(BLOCKED) == 6
    record(store, network, arrangement)
    result = tilestep.apply(model, threads=threads)
    assert [layer.layout for layer in result.layers].count(BLOCKED) == 6
    feeds = {"x": np.random.default_rng(0).standard_normal(sizes, np.float32)}
    assert_same(results_of(result.compile(), feeds), session_of(model).run(None, feeds))


def test_a_module_in_blocks_gives_the_right_result(store):
    model = branching()
    network, feeds = network_for(model, is_whole=False), random_feeds(model)
    arrangement = all_in_blocks(network)
    assert BLOCKED in arrangement.layouts
    record(store, network, arrangement)
    lowered = tilestep.apply(model).ir
    assert_same([run_stock(lowered, *feeds.values())], session_of(model).run(None, feeds))


@pytest.mark.parametrize(
    ("node", "algorithm"), [(1, "winograd(4,4)"), (1, "direct"), (3, "direct")]
)
def test_blocks_are_read_and_written_in_place(node, algorithm):
    network = network_for(bottleneck())
    task = network.tasks(all_in_blocks(network).layouts)[node]
    plan = resolve(task, Schedule.parse(algorithm))
    assert task.problem.image.block and task.problem.output.block
    assert not plan.packs_image and not plan.packs_output
    assert ConvBench(task).check(build_kernel(task, Schedule.parse(algorithm))) < 1e-4


def test_a_kernel_that_ignores_the_blocks_fails_its_check():
    network = network_for(bottleneck())
    plain, blocked = (network.tasks(each)[2] for each in ((), all_in_blocks(network).layouts))
    misread = replace(blocked, problem=replace(blocked.problem, image=plain.problem.image))
    assert isinstance(ConvBench(blocked).check(build_kernel(misread, Schedule())), Failed)


def test_the_checked_layout_is_nchw4c():
    operand = Operand("f32", (("c", 1), ("c/4", 12), ("n", 24), ("w", 4)))
    extents, flat = {"n": 2, "c": 8, "w": 3}, np.arange(48, dtype="f")
    values = logical_view(flat, operand, extents).copy()
    assert operand.span(extents) == flat.size
    with in_blocks([(flat, operand, extents)]):
        assert (flat == values.reshape(2, 2, 4, 3).transpose(0, 1, 3, 2).ravel()).all()
    assert (logical_view(flat, operand, extents) == values).all()


def test_no_blocks_where_a_reader_cannot_follow_them():
    text = """readers (float[1,8,6,6] x) => (float[1,32,6,6] y, float[1,32,6,6] z, float[1,8,6,6] u)
        <int64[1] start = {8}, int64[1] stop = {40}, int64[1] one = {1}> {
        a = Conv(x, wa)
        y = Conv <group = 2> (a, wg)
        b = Conv(x, wb)
        z = Softmax <axis = 1> (b)
        c = Conv(x, wc)
        d = Slice(c, start, stop, one)
        u = Conv(d, wu)
    }"""
    shapes = {"wa": (32, 8, 1, 1), "wb": (32, 8, 1, 1), "wc": (48, 8, 1, 1), "wu": (8, 32, 1, 1)}
    network = network_for(with_weights(text, **shapes, wg=(32, 16, 1, 1)))
    assert not any(Way(BLOCKED) in ways for ways in network.outline.ways)


def test_a_move_puts_a_whole_stretch_in_blocks_and_divides_it_by_them():
    position = first_position(network_for(bottleneck(), threads=2))
    plain, divided = moves.blocked_stretches(position)
    assert plain.ways == divided.ways == dict.fromkeys(range(5), Way(BLOCKED))
    assert divided.schedules and not plain.schedules


def test_random_problems_in_blocks():
    assert list(mismatches(range(9000, 9030), blocked_share=1)) == []
