"""Where a library and its peer differ, a run in f64 and the model's own rounding decide."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_support import parse_model, random_feeds, session_of, with_constants
from support import parse
from test_onnx_check import quantised_chain, spoil

import tilestep
from tilestep.passes.check.rule import Bits, judge, key_of, shaken
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network, stock_program
from tilestep.passes.mlir.wide import widened
from tilestep.passes.onnx.check.referee import Referee
from tilestep.passes.onnx.file import OnnxFile
from tilestep.plugin import api
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of

# Models on which ONNX Runtime is the worse, so that it cannot be their reference.
FAULTS = Path(__file__).parent / "inputs" / "peer_faults"
RNG = np.random.default_rng(0)


def fault(name):
    return onnx.parser.parse_model((FAULTS / f"{name}.onnxtxt").read_text())


def runs_of(model, feeds):
    return Referee(OnnxFile("model", model.SerializeToString(), Path()), Bits()).runs(feeds)


def faults_of(model, feeds, ours):
    return [each.fault for each in judge(ours, None, runs_of(model, feeds))]


@pytest.mark.parametrize(
    ("name", "most"),
    [("variance_cancels", 0.05), ("matmulnbits_accuracy_level", 2**-7), ("topk_unsorted", 1e-3)],
)
def test_a_model_on_which_the_peer_rounds_or_chooses_needs_one_build(name, most, monkeypatch):
    builds, real = [], Network.compile
    monkeypatch.setattr(Network, "compile", lambda *given: builds.append(1) or real(*given))
    result = tilestep.apply(fault(name))
    result.compile()
    assert result.proof.error < most
    assert len(builds) == 1


@pytest.mark.parametrize(
    ("name", "factor"), [("variance_cancels", 1.1), ("matmulnbits_accuracy_level", 1.02)]
)
def test_a_peer_that_rounds_excuses_no_fault(name, factor):
    assert_refused(fault(name), factor)


def test_only_accuracy_level_4_excuses_rounding_to_bytes():
    model = fault("matmulnbits_accuracy_level")
    next(x for x in model.graph.node[0].attribute if x.name == "accuracy_level").i = 3
    result = tilestep.apply(model)
    result.compile()
    assert result.proof.error < 1e-5
    assert_refused(model, 1.003)


def assert_refused(model, factor):
    feeds = random_feeds(model)
    (right,) = next(runs_of(model, feeds))
    assert "is off by" in faults_of(model, feeds, [right * np.float32(factor)])[0]


def test_a_small_output_is_judged_by_itself(monkeypatch):
    model = parse_model("""g (float[4,8] x) => (large, small) <float big = {1e6}> {
        large = Mul(x, big)  [bend] small = Tanh(x)}""")
    spoil(monkeypatch, "Tanh", lambda value: value * 1.01)
    with pytest.raises(tilestep.TilestepError, match=r"'small' is off by 0.01 .*'bend' \(Tanh\)"):
        tilestep.apply(model).compile()


def test_an_int8_model_that_is_off_by_a_tenth_is_refused(monkeypatch):
    model = quantised_chain(6)
    model.graph.node.append(onnx.helper.make_node("DequantizeLinear", ["q6", "s", "z"], ["y"]))
    model.graph.output[0].name = "y"
    tilestep.apply(model).compile()
    spoil(monkeypatch, "DequantizeLinear", lambda value: value * 1.1)
    with pytest.raises(tilestep.TilestepError, match=r"'y' is off by 0.1.*\(DequantizeLinear\)"):
        tilestep.apply(model).compile()


def test_a_wrong_gain_shows_beside_rounding_that_is_larger():
    exact, *rounded = RNG.normal(0, 1, 9999) + RNG.normal(0, 0.2, (6, 9999)) * np.c_[[0, *[1] * 5]]
    for gain, is_right in ((1, True), (1.1, False)):
        (verdict,) = judge([rounded[0] * gain], None, ([x] for x in (exact, *rounded[1:])))
        assert (verdict.fault is None) == is_right


def test_it_says_when_rounding_alone_decides_the_result():
    """The sum is long enough for the two runners to cut it differently."""
    model = parse_model("g (float[8,3000] x) => (y) {a = MatMul(x, w)  y = Sin(a)}")
    with pytest.warns(UserWarning, match="rounding alone decides the result"):
        tilestep.apply(
            with_constants(model, w=RNG.normal(0, 1e7, (3000, 16)).astype("f"))
        ).compile()


def test_a_choice_may_differ_only_where_it_is_a_near_tie():
    model = parse_model("g (float[2,4] x) => (y) {a = Exp(x)  y = ArgMax<axis=1, keepdims=0>(a)}")
    feeds = {"x": np.float32([[0.7, 0.7000001, 0, 0], [0.1, 0.2, 0.3, 0.4]])}
    assert faults_of(model, feeds, [np.int64([0, 3])]) == [None]
    assert faults_of(model, feeds, [np.int64([0, 0])]) != [None]


def test_a_lost_nan_a_wrong_shape_and_a_large_integer_are_faults():
    right = [np.float32([1, np.nan]), np.float32([1, 1]), np.int64([2**60])]
    ours = [np.float32([1, 0]), np.float32([[1, 1]]), np.int64([2**60 + 1])]
    assert all(each.fault for each in judge(ours, right, iter([right, right])))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_shakes_are_small_opposite_and_spare_what_is_exact(dtype):
    x, exact = RNG.normal(0, 1, 1000).astype(dtype), [0, 2.5, -7, np.inf]
    up, down = (shaken(x, 3, key_of(number)) for number in (4, 5))
    assert (np.minimum(up, down) <= x).all() and (x <= np.maximum(up, down)).all()
    assert 200 < (up > x).sum() < 600
    assert (abs(up - x) < 8 * abs(np.spacing(x))).all()
    assert shaken(np.array(exact, dtype), 3, key_of(0)).tolist() == exact
    assert all(np.isfinite(shaken(np.array(np.finfo(dtype).min), 3, key_of(n))) for n in (0, 1))


NAN = np.nan
# A node, its input, and the standard's result, which is not ONNX Runtime's.
DEPARTURES = [
    (
        'MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
        [1, 5, 2, 4, 3],
        [5, 2, 5, 3, 4],
    ),
    ("Slice(x, three, most, two, back)", [1, 2, 3, 4, 5], []),
    ("MaxPool<kernel_shape=[2]>(x)", [1, NAN, 2, 4], [NAN, NAN, 4]),
    ("ReduceMin(x)", [1, NAN, 2, 4], [NAN]),
    (
        'Resize<axes=[2], nearest_mode="floor", coordinate_transformation_mode="asymmetric">'
        "(x, , , two)",
        range(14),
        [0, 7],
    ),
]


@pytest.mark.parametrize(("node", "x", "expected"), DEPARTURES)
def test_the_referee_gives_the_standards_result(node, x, expected):
    model = parse_model(f"""g (float[1,1,N] x) => (y) <int64[1] two = {{2}}, int64[1] three = {{3}},
        int64[1] back = {{-1}}, int64[1] most = {{{2**63 - 1}}}> {{y = {node}}}""")
    (result,) = next(runs_of(model, {"x": np.float32([[x]])}))
    np.testing.assert_array_equal(result, np.float32([[expected]]), strict=True)


def test_the_referee_sums_in_f64_inside_functions_branches_and_loops():
    model = parse_model("""<ir_version: 10, opset_import: ["" : 21, "own" : 1]>
    g (float[65536,2] x) => (last, each) <int64 n = {2}, bool yes = {1}> {
        last, each = Loop(n, yes, x) <body = b (int64 i, bool c, float[65536,2] v) => (d, w, s) {
            d = Identity(c)  w = Add(v, x)
            s = If(c) <then_branch = t () => (a) {a = own.Mean(w)},
                else_branch = e () => (f) {f = own.Mean(x)}>}>}
    <domain: "own", opset_import: ["" : 21]>
    Mean (p) => (q) {k = Constant<value_ints=[0]>()  q = ReduceMean<keepdims=0>(p, k)}""")
    _, each = next(runs_of(model, {"x": np.full((65536, 2), 0.7, "f")}))
    np.testing.assert_allclose(each, [[1.4, 1.4], [2.1, 2.1]], rtol=2e-7)


def test_the_referee_agrees_with_onnx_runtime_on_random_graphs():
    from onnx_graphs import Graph

    for graph in map(Graph, range(40)):
        model, feeds = graph.model(), graph.feeds[0]
        theirs = session_of(model).run(None, feeds)
        assert not any(faults_of(model, feeds, theirs))


def test_a_random_operator_is_checked(monkeypatch):
    model = parse_model(
        "g (float[8,512] x) => (y) {n = RandomNormalLike(x)  a = MatMul(n, w)  y = Sin(a)}"
    )
    model = with_constants(model, w=RNG.normal(0, 300, (512, 16)).astype("f"))
    result = tilestep.apply(model)
    result.compile()
    assert result.proof.by_node
    spoil(monkeypatch, "Sin", lambda value: -value)
    with pytest.raises(tilestep.TilestepError, match="'y' is off by"):
        tilestep.apply(model).compile()


MODULE = """
func.func @main(%x: tensor<4x2048xT>) -> (tensor<4x8xT>, tensor<4x8xT>) {
  %w = arith.constant dense<WEIGHTS> : tensor<2048x8xT>
  %zero = arith.constant dense<0.0> : tensor<4x8xT>
  %gain = arith.constant dense<GAIN> : tensor<4x8xT>
  %size = arith.constant dense<SIZE> : tensor<4x8xT>
  %a = linalg.matmul ins(%x, %w : tensor<4x2048xT>, tensor<2048x8xT>) outs(%zero : tensor<4x8xT>) -> tensor<4x8xT>
  %b = arith.mulf %a, %gain : tensor<4x8xT>
  %c = BEND %b : tensor<4x8xT>
  %small = arith.mulf %c, %size : tensor<4x8xT>
  return %b, %small : tensor<4x8xT>, tensor<4x8xT>
}"""


def module(element, bend, gain, size):
    weights = np.random.default_rng(0).uniform(0, 0.1, (2048, 8)).round(3).tolist()
    text = MODULE.replace("xT", f"x{element}").replace("BEND", bend).replace("GAIN", gain)
    return parse(text.replace("SIZE", size).replace("WEIGHTS", str(weights)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("recipe", "wrong_size"),
    [
        (("f32", "math.sin", "5000.0"), "3.0e-2"),
        (("f16", "math.floor", "8.0"), "1.3e-2"),
        (("bf16", "math.absf", "1.0"), "1.3e-2"),
    ],
)
def test_a_module_that_rounds_coarsely_is_passed_or_refused(recipe, wrong_size, monkeypatch):
    result = tilestep.apply(module(*recipe, "1.0e-2"))
    result.compile()
    assert result.proof.against == "the stock lowering in f64"

    def other_network(source, *rest):
        network = network_of(api.read_input(module(*recipe, wrong_size), rest[0]), *rest)
        network.source = source
        return network

    monkeypatch.setattr(api, "network_of", other_network)
    with pytest.raises(tilestep.TilestepError, match="'result1' is off by"):
        tilestep.apply(module(*recipe, "1.0e-2")).compile()


def test_globals_and_weights_in_blobs_are_widened_too():
    source = api.read_input(
        parse("""
    memref.global "private" constant @tenths : memref<2xf32> = dense_resource<blob>
    memref.global "private" @spare : memref<2xf32> = uninitialized
    func.func @main(%x: f16) -> f32 {
      %one = arith.constant 1 : index
      %large = arith.constant 1.0e9 : f32
      %tenths = memref.get_global @tenths : memref<2xf32>
      %a = memref.load %tenths[%one] : memref<2xf32>
      %b = arith.extf %x : f16 to f32
      %c = arith.addf %a, %large : f32
      %d = arith.subf %c, %large : f32
      %y = arith.mulf %d, %b : f32
      return %y : f32
    }
    {-# dialect_resources: {builtin: {blob: "0x04000000CDCCCC3DCDCC4C3E"}} #-}"""),
        Options(),
    )
    model = stock_program(widened(source, Bits()), host_target()).load()
    assert model(2.0) == pytest.approx(0.4, rel=1e-6)
