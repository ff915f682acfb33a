"""The meaning of ONNX's operators, against ONNX Runtime and the standard's own tests."""

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx_differential import check_graph
from onnx_suite import outcome
from onnx_support import (
    assert_same,
    check_model,
    parse_model,
    random_array,
    random_feeds,
    results_of,
    session_of,
    with_constants,
)
from support import INPUTS

import tilestep
from tilestep.plugin.commands.profile import profile

FAULTS = sorted((INPUTS / "faults").glob("*.onnxtxt"))


@pytest.mark.parametrize("path", FAULTS, ids=lambda path: path.stem)
def test_a_known_fault(path):
    model = onnx.parser.parse_model(path.read_text())
    listed = "".join(entry.value for entry in model.metadata_props).split()
    check_model(model, *([tuple(map(int, text.split("x")))] for text in listed))


# 23 and 57 return two views of one dynamic buffer, and 129 pools less than a window.
# 38 and 81 round sums to bytes with an odd zero point.
@pytest.mark.parametrize("seed", [*range(10), 23, 38, 57, 81, 129, 209])
def test_a_random_graph(seed):
    check_graph(seed)


def suite_cases(*modules):
    """Importing a module of the suite registers its cases."""
    from importlib import import_module

    for module in modules:
        import_module(f"onnx.backend.test.case.node.{module}")
    return {case.name: case for case in import_module("onnx.backend.test.case.node")._NodeTestCases}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("attention", "attention_3d_gqa_causal"),
        ("lstm", "lstm_with_peepholes"),
        ("loop", "loop11"),
        ("scan", "scan9_sum"),
        ("nonmaxsuppression", "nonmaxsuppression_two_classes"),
        ("roialign", "roialign_aligned_true"),
        ("reducesum", "reduce_sum_do_not_keepdims_random"),
        ("unsqueeze", "unsqueeze_unsorted_axes"),
        ("negativeloglikelihoodloss", "nllloss_NC"),
        ("stft", "stft_with_window"),
        ("tfidfvectorizer", "tfidfvectorizer_tf_batch_uniandbigrams_skip5"),
    ],
)
def test_a_case_of_the_standard(module, name, variable):
    assert outcome(suite_cases(module)[f"test_{name}"], variable=variable) == ("passed", "")


Q = "float s = {0.03}, uint8 z = {120}, float t = {0.02}, uint8 u = {90}"
# The inputs after the first become random constants.
OF_ONNX_RUNTIME = {
    "QLinearAdd": f"(uint8[2,9] x, uint8[9] b) => (y) <{Q}> {{y = OP(x, s, z, b, t, u, s, u)}}",
    "QLinearMul": f"(uint8[2,9] x, uint8[9] b) => (y) <{Q}> {{y = OP(x, s, z, b, t, u, s, u)}}",
    "QLinearSigmoid": f"(uint8[2,9] x) => (y) <{Q}> {{y = OP(x, s, z, t, u)}}",
    "QLinearLeakyRelu": f"(uint8[2,9] x) => (y) <{Q}> {{y = OP<alpha=0.2>(x, s, z, t, u)}}",
    "QLinearConcat": f"(uint8[2,9] x, uint8[2,3] b) => (y) <{Q}> {{y = OP<axis=1>(s, u, x, s, z, b, t, u)}}",
    "QLinearWhere": f"(uint8[2,9] x, bool[9] c) => (y) <{Q}> {{y = OP(c, x, s, z, x, t, u, s, u)}}",
    "QLinearSoftmax": "(uint8[2,9] x) => (y) <float s = {0.03}, float t = {0.00390625}, uint8 z = {0}> {y = OP<axis=1, opset=13>(x, s, z, t, z)}",
    "QLinearGlobalAveragePool": f"(uint8[1,3,4,5] x) => (y) <{Q}> {{y = OP<channels_last=1>(x, s, z, t, u)}}",
    "QLinearAveragePool": f"(uint8[1,3,6,5] x) => (y) <{Q}> {{y = OP<kernel_shape=[3,2], pads=[1,0,1,1]>(x, s, z, t, u)}}",
    "QGemm": f"(uint8[2,9] x, uint8[4,9] w, int32[4] c) => (y) <{Q}, float o = {{0.3}}> {{y = OP<transB=1>(x, s, z, w, t, u, c, o, z)}}",
    "DynamicQuantizeMatMul": f"(float[2,9] x, uint8[9,4] w, float[4] c) => (y) <{Q}> {{y = OP(x, w, s, z, c)}}",
    "MatMulIntegerToFloat": f"(uint8[2,9] x, uint8[9,4] w) => (y) <{Q}> {{y = OP(x, w, s, t, z, u)}}",
    "MatMulNBits": "(float[2,40] x, uint8[5,3,8] w, float[15] s, uint8[10] z) => (y) {y = OP<K=40, N=5, bits=4, block_size=16>(x, w, s, z)}",
    "BiasGelu": "(float[2,9] x, float[9] b) => (y) {y = OP(x, b)}",
    "FastGelu": "(float[2,9] x, float[9] b) => (y) {y = OP(x, b)}",
    "QuickGelu": "(float[2,9] x) => (y) {y = OP(x)}",
    "FusedConv": '(float[1,2,5,5] x, float[3,2,3,3] w) => (y) {y = OP<activation="LeakyRelu", activation_params=[0.2]>(x, w)}',
    "FusedGemm": '(float[2,9] x, float[9,4] w, float[4] c) => (y) {y = OP<activation="Relu">(x, w, c)}',
    "FusedMatMul": "(float[3,2,4] x, float[2,5,4] w) => (y) {y = OP<transBatchA=1, transB=1, alpha=0.5>(x, w)}",
    "SkipLayerNormalization": "(float[1,2,8] x, float[1,2,8] k, float[8] g, float[8] b) => (y, r) {y, , , r = OP(x, k, g, b, g)}",
    "SkipSimplifiedLayerNormalization": "(float[1,2,8] x, float[1,2,8] k, float[8] g) => (y) {y = OP(x, k, g)}",
    "EmbedLayerNormalization": "(int32[2,3] x, float[5,8] w, float[4,8] p, float[2,8] s, float[8] g) => (y, m) {y, m = OP(x, x, w, p, s, g, g)}",
    "Attention": "(float[2,5,8] x, float[8,24] w, float[24] b) => (y) <int32[2] m = {5, 3}> {y = OP<num_heads=2, unidirectional=1>(x, w, b, m)}",
    "MultiHeadAttention": "(float[1,4,8] x, float[24] b) => (y) <int32[1,4] m = {1, 1, 0, 1}> {y = OP<num_heads=2>(x, x, x, b, m)}",
    "RotaryEmbedding": "(float[1,3,8] x, int64[1,3] p, float[4,2] c, float[4,2] s) => (y) {y = OP(x, p, c, s)}",
}


def with_random_constants(model):
    return with_constants(model, **dict(list(random_feeds(model, seed=2).items())[1:]))


@pytest.mark.parametrize("name", OF_ONNX_RUNTIME)
def test_an_operator_of_onnx_runtime(name):
    model = parse_model("g " + OF_ONNX_RUNTIME[name].replace("OP", f"com.microsoft.{name}"))
    check_model(with_random_constants(model), steps=int(name.startswith("Q")))


def test_symbolic_sizes_keep_a_dynamic_batch_on_kernels():
    model = parse_model("""g (float[N,4,6,6] x, float[8,4,3,3] w, float[128,5] v) => (y)
        <int64[1] first = {0}, int64[1] rest = {-1}> {
        c = Conv(x, w)  s = Shape(c)  n = Gather(s, first)  flat = Concat<axis=0>(n, rest)
        r = Reshape(c, flat)  y = MatMul(r, v)}""")
    model = with_random_constants(model)
    result = tilestep.apply(model)
    assert (len(result.layers), result.skipped) == (2, [])
    assert check_model(model, [(1, 4, 6, 6)], [(3, 4, 6, 6)])["main"].results[0].shape == (None, 5)


def test_a_dynamic_size_of_one_broadcasts():
    model = parse_model("g (float[A,B] x, float[C,D] m) => (y) {y = Add(x, m)}")
    compiled = check_model(model, [(2, 1), (1, 5)], [(3, 4), (3, 4)])
    with pytest.raises(tilestep.InputError, match="shapes 2x3, 2x4"):
        compiled(np.ones((2, 3), "f"), np.ones((2, 4), "f"))


def test_a_sequence_rests_past_its_length():
    model = parse_model("""g (float[T,3,4] x, float[2,20,4] w, float[2,20,5] r) => (y, h, c)
        <int32[3] lengths = {4, 1, 2}> {
        y, h, c = LSTM<hidden_size=5, direction="bidirectional", clip=1.5>(x, w, r, , lengths)}""")
    check_model(with_random_constants(model), [(4, 3, 4)], [(6, 3, 4)])


def test_a_loop_may_grow_what_it_carries():
    check_model(
        parse_model("""g (float[2] x) => (y) <int64 most = {9}, bool yes = {1}, int64 limit = {7}> {
        y = Loop<body = b (int64 i, bool c, float[?] v) => (bool more, float[?] w) {
            w = Concat<axis=0>(v, x)  n = Size(w)  more = Less(n, limit)}>(most, yes, x)}""")
    )


def test_unsigned_and_boolean_tensors_come_back_as_such(tmp_path):
    model = parse_model("""g (uint8[N] x, bool[N] m) => (uint8[N] y, bool[N] big)
        <uint8 half = {127}> {big = Greater(x, half)  y = Where(m, x, half)}""")
    tilestep.apply(model).save(tmp_path / "bytes.so")
    y, big = tilestep.load(tmp_path / "bytes.so")(np.uint8([200, 3]), np.array([True, False]))
    assert (y.dtype, y.tolist(), big.dtype, big.tolist()) == ("u1", [200, 127], "?", [True, False])
    assert "const uint8_t *x" in (tmp_path / "bytes.h").read_text()


def test_names_stay_text():
    model = parse_model("g (float[1,1,3,3] x, float[2,1,2,2] w) => (y) {y = Conv(x, w)}")
    model.graph.node[0].name = name = 'a") %v1 \\ }\n×'
    assert tilestep.apply(model).layers[0].name == name
    check_model(model)


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (
            '(float[4] x) => (y) {[edge] y = Pad<mode="mirror">(x, x)}',
            "Pad of node 'edge': .*mode = 'mirror'",
        ),
        ("(float[4] x) => (y) {y = Relu<leak=1>(x)}", "Relu of node 'Relu_0': .*attribute leak"),
        ("(float[4] x) => (y) {y = Cast<to=17>(x)}", "Cast of node .*float8_e4m3fn"),
        ("(string[4] x) => (y) {y = Identity(x)}", "input 'x': the type string"),
        ("(float[4] x, int64[1] a) => (y) {y = CumSum(x, a)}", "CumSum .*axis must be a constant"),
        ("(float[1,3,4] x, float[2,2,1] w) => (y) {y = Conv(x, w)}", "Conv .*take 2 channels"),
        ("(float[4] x) => (y) <int64 i = {4}> {y = Gather(x, i)}", "Gather .*out of range"),
        ("(float[4] x) => (y) {a = Add(x, y)  y = Relu(a)}", "depends on itself"),
        ("(float[4] x) => (y) {y = Add(x, lost)}", "Add .*nothing defines the value 'lost'"),
        (
            "(float[4] x) => (y) <int64[2] p = {0, 99999999999999}> {y = Pad(x, p)}",
            "over the limit",
        ),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(graph, cause):
    with pytest.raises(tilestep.InputError, match=cause):
        tilestep.apply(parse_model(f"g {graph}"))


def test_a_function_that_calls_itself_is_refused():
    model = parse_model("""<ir_version: 10, opset_import: ["" : 17, "own" : 1]>
        g (float[4] x) => (y) {y = own.F(x)}
        <domain: "own", opset_import: ["own" : 1]> F (a) => (b) {b = own.F(a)}""")
    with pytest.raises(tilestep.InputError, match="nest deeper than the limit"):
        tilestep.apply(model)


def test_weights_behind_a_link_are_read_and_others_outside_the_folder_are_not(tmp_path):
    model = parse_model("g (float[2,40] x, float[40,30] w) => (y) {y = MatMul(x, w)}")
    model = with_constants(model, w=random_array(np.random.default_rng(0), (40, 30), "f"))
    feeds = random_feeds(model)
    expected = session_of(model).run(None, feeds)
    (tmp_path / "snapshot").mkdir()
    onnx.save(model, path := tmp_path / "snapshot/m.onnx", save_as_external_data=True, location="w")
    path.with_name("w").rename(tmp_path / "blob")
    path.with_name("w").symlink_to("../blob")
    result = tilestep.apply(path)
    assert_same(results_of(result.compile(), feeds), expected)
    assert result.proof.against.startswith("ONNX Runtime")
    model.graph.initializer[0].external_data[0].value = "../blob"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(tilestep.InputError, match="outside its folder"):
        tilestep.apply(path)


@pytest.mark.parametrize(
    ("given", "made"),
    [("uint8", "DequantizeLinear(x, s)"), ("float16", "Exp(x)")],
)
def test_a_squeezed_size_of_one_is_noticed_whatever_the_tensor_was_made_of(given, made):
    model = parse_model(f"""g ({given}[N,3] x) => (y) <float s = {{2}}> {{
        d = {made}  q = Squeeze(d)  y = Softmax<axis = 0>(q)}}""")
    with pytest.raises(tilestep.TilestepError, match="lost an axis"):
        tilestep.apply(model).compile()(np.ones((1, 3), given))


def test_quantisation_with_one_scale_takes_a_squeezed_size_of_one():
    model = parse_model("""g (uint8[N,3] x) => (y) <float s = {2}> {
        d = DequantizeLinear(x, s)  e = Squeeze(d)  q = QuantizeLinear(e, s)  y = DequantizeLinear(q, s)}""")
    assert check_model(model)(np.ones((1, 3), "u1")).tolist() == [[2, 2, 2]]


def test_a_model_of_unsigned_bytes_is_profiled(tmp_path):
    onnx.save(parse_model("g (uint8[4] x) => (y) {y = Add(x, x)}"), path := tmp_path / "m.onnx")
    done = CliRunner().invoke(profile, [str(path), "--time", "10ms"])
    assert done.exit_code == 0, done.exception
