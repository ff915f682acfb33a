"""Dividing a model among devices."""

import json
from itertools import product
from math import inf, isfinite
from random import Random

import onnx
import pytest
from gpu_support import only
from onnx_support import assert_same, random_feeds, session_of
from small_networks import branching, chain, with_weights
from support import INPUTS, assert_close, cli, random_arguments, run_stock

import tilestep
from tilestep.plugin.machines.place import place
from tilestep.plugin.options import Options
from tilestep.search.placement import Division, Link, OpGroup, PlacedValue, best_places

pytestmark = pytest.mark.usefixtures("fixed_host")


def random_division(random):
    count, devices = random.randint(1, 6), random.randint(1, 3)
    steps = [
        OpGroup(
            [random.choice([inf, *[random.uniform(1, 9)] * 9]) for _ in range(devices)],
            *([random.randint(0, most) for _ in range(devices)] for most in (5, 3)),
        )
        for _ in range(count)
    ]
    values = [PlacedValue(random.randint(1, 9), None, [0])]
    for i in range(count):
        readers = [j for j in range(i + 1, count) if random.random() < 0.4]
        values.append(PlacedValue(random.randint(1, 9), i, readers, not readers))
    pairs = [(a, b) for a in range(devices) for b in range(a) if random.random() < 0.8]
    links = [Link(*pair, random.uniform(2, 20), random.uniform(0, 1)) for pair in pairs]
    return Division(steps, values, [random.choice([inf, 8, 14]) for _ in range(devices)], links)


@pytest.mark.parametrize("is_pipeline", [False, True])
def test_the_plan_is_as_good_as_exhaustive_search(is_pipeline):
    kinds = set()
    for seed in range(120):
        division = random_division(Random(seed))
        every = product(range(len(division.memories)), repeat=len(division.steps))
        best = min(division.cost(places, is_pipeline=is_pipeline) for places in every)
        found = best_places(division, is_pipeline=is_pipeline)
        cost = division.cost(found[0], is_pipeline=is_pipeline) if found else inf
        assert cost == pytest.approx(best, rel=1e-3), seed
        kinds.add(len({*found[0]}) if isfinite(best) else 0)
    assert kinds == {0, 1, 2, 3}


def test_the_cost_of_a_plan_by_hand():
    steps = [OpGroup([4, 9, 1], [1] * 3, [2] * 3), OpGroup([5, 9, 2], [1] * 3, [3] * 3)]
    values = [
        PlacedValue(10, None, [0]),
        PlacedValue(20, 0, [1]),
        PlacedValue(30, 1, [], is_output=True),
    ]
    division = Division(steps, values, [inf, inf, 4], [Link(0, 1, 10, 1), Link(1, 2, 5, 0)])
    there, back = (1 + 2) + 4, 6 + (1 + 3)
    assert division.cost([0, 2], is_pipeline=False) == 4 + there + 2 + back
    assert division.cost([0, 2], is_pipeline=True) == max(4 + back, there + 2)
    assert division.cost([2, 2], is_pipeline=False) == inf


def devices(folder, first="", second="", link="bandwidth = 1000\nlatency = 0"):
    text = f'[[device]]\nname = "a"\n{first}\n[[device]]\nname = "b/../b"\n{second}\n'
    (folder / "m.toml").write_text(text + f'[[link]]\nbetween = ["a", "b/../b"]\n{link}')
    return folder / "m.toml"


def chained(folder, feeds, devices=None):
    plan, values = json.loads((folder / "plan.json").read_text()), dict(feeds)
    for part in plan["parts"]:
        model = tilestep.apply(
            folder / part["file"], device=(devices or {}).get(part["device"], "cpu")
        )
        results = model.compile()(*(values[name] for name in part["inputs"]))
        values |= zip(
            part["outputs"], results if isinstance(results, tuple) else [results], strict=True
        )
    return [values[name] for name in plan["outputs"]]


@only("vulkan")
def test_the_parts_on_a_cpu_and_a_gpu_give_the_whole_result(api, tmp_path):
    onnx.save(model := branching(), tmp_path / "net.onnx")
    file = devices(tmp_path, 'memory = "200K"', 'kind = "vulkan"')
    done = cli("place", tmp_path / "net.onnx", "--machine", file, "-o", tmp_path / "parts")
    assert "best single device: b/../b" in done.stdout, done.stderr
    plan = json.loads((tmp_path / "parts" / "plan.json").read_text())
    assert {part["device"] for part in plan["parts"]} == {"a", "b/../b"}
    assert plan["devices"][0]["memory"] <= 200 << 10
    feeds = random_feeds(model)
    assert_same(
        chained(tmp_path / "parts", feeds, {"b/../b": api}), session_of(model).run(None, feeds)
    )


def with_shape_arithmetic(batch):
    text = f"""net (float[{batch},8,6,6] x) => (y, b) <int64[1] rest = {{-1}}> {{
        a = Conv(x, wa)
        b = Conv(a, wb)
        n = Shape <end = 1> (x)
        s = Concat <axis = 0> (n, rest)
        f = Reshape(b, s)
        t = Transpose(wy)
        y = MatMul(f, t)
    }}"""
    return with_weights(text, wa=(32, 8, 1, 1), wb=(8, 32, 1, 1), wy=(40, 288))


@pytest.mark.parametrize("batch", [2, "N"])
def test_a_pipeline_of_a_model_that_reads_its_own_shape(batch, tmp_path):
    model, options = with_shape_arithmetic(batch), Options.of(shapes="2x8x6x6")
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True)
    plan = place(tmp_path / "net.onnx", devices(tmp_path), "pipeline", tmp_path / "parts", options)
    assert len(plan.parts) == 2
    assert plan.seconds < min(device.alone for device in plan.devices) <= plan.latency
    for part in plan.parts:
        onnx.checker.check_model(tmp_path / "parts" / part.file)
    model = with_shape_arithmetic(batch)
    feeds = random_feeds(model)
    assert_same(chained(tmp_path / "parts", feeds), session_of(model).run(None, feeds))


TWO_LAYERS = """
func.func @main(%x: tensor<16x32xf32>, %w: tensor<32x32xf32>) -> tensor<16x32xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<16x32xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<16x32xf32>) -> tensor<16x32xf32>
  %a = linalg.matmul ins(%x, %w : tensor<16x32xf32>, tensor<32x32xf32>) outs(%init : tensor<16x32xf32>) -> tensor<16x32xf32>
  %b = linalg.matmul ins(%a, %w : tensor<16x32xf32>, tensor<32x32xf32>) outs(%init : tensor<16x32xf32>) -> tensor<16x32xf32>
  %y = linalg.add ins(%b, %x : tensor<16x32xf32>, tensor<16x32xf32>) outs(%empty : tensor<16x32xf32>) -> tensor<16x32xf32>
  return %y : tensor<16x32xf32>
}
"""


def test_an_mlir_module_is_divided_too(tmp_path):
    (tmp_path / "net.mlir").write_text(TWO_LAYERS)
    plan = place(
        tmp_path / "net.mlir", devices(tmp_path), "pipeline", tmp_path / "parts", Options()
    )
    assert len(plan.parts) == 2
    arguments = random_arguments(TWO_LAYERS)
    (result,) = chained(tmp_path / "parts", dict(zip(plan.inputs, arguments, strict=True)))
    assert_close(result, run_stock(TWO_LAYERS, *arguments))


def test_recorded_times_are_used_where_the_device_is_real(tmp_path):
    layer = INPUTS / "torch_conv2d_1x1.mlir"
    recorded = tilestep.tune(layer, trials=1).layers[0].seconds
    file = devices(tmp_path, second="clock = 0.1", link='bandwidth = 1\nlatency = "1s"')
    (part,) = place(layer, file, "latency", None, Options()).parts
    assert part.seconds * (1 - part.simulated_share) == pytest.approx(recorded)
    (tmp_path / "m.toml").write_text("clock = 0.1")
    assert place(layer, file, "latency", None, Options()).parts[0].simulated_share == 1


def test_an_op_that_a_gpu_cannot_run_stays_off_it(tmp_path):
    text = "g (float[1,64,64,64] x) => (y) {a = Conv(x, w)  b = Tan(a)  y = Conv(b, w)}"
    model = with_weights(text, w=(64, 64, 1, 1))
    file = devices(tmp_path, second='kind = "cuda"\ntarget = "sm_90"')
    plan = place(model, file, "latency", None, Options())
    assert [(part.device, part.ops) for part in plan.parts][1] == ("a", ["Tan_1"])
    assert plan.parts[0].flags == "--device cuda --target sm_90"
    assert plan.devices[1].alone is None


@pytest.mark.parametrize(
    ("memory", "cause"),
    [
        ("2K", "no device takes Conv_0: on a it needs .* of memory"),
        ("18K", "no division keeps within"),
    ],
)
def test_a_model_that_fits_nowhere_gets_the_cause(memory, cause, tmp_path):
    model = with_weights(
        "g (float[1,48] x) => (y) {a = MatMul(x, u)  b = MatMul(a, v)  y = MatMul(b, w)}",
        **dict.fromkeys("uvw", (48, 48)),
    )
    file = devices(tmp_path, *[f'memory = "{memory}"'] * 2)
    with pytest.raises(tilestep.InputError, match=cause):
        place(chain() if memory == "2K" else model, file, "latency", tmp_path / "parts", Options())
    assert not (tmp_path / "parts").exists()
