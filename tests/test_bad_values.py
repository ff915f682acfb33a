"""A divisor of zero, or a length or an index out of range, fails the call and names its cause."""

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, random_feeds, results_of, session_of

import tilestep

LONG, NEGATIVE = "more than the steps in its input", "length of a sequence is negative"
# Each node reads one input of integers. For that: good values, and bad ones with their messages.
NODES = {
    "Div(seven, N)": ("int32[2]", [2, -1], {(1, 0): "divides an integer by zero"}),
    "Mod(seven, N)": ("int32[2]", [2, -3], {(0, 1): "divides an integer by zero"}),
    "Div(size, N)": ("int64[2]", [2, -1], {(1, 0): "divides an integer by zero"}),
    **{
        f"{kind}<hidden_size=1>(steps, {weights}, {weights}, , N)": (
            "int32[2]",
            [3, 1],
            {(4, 1): LONG, (1, -1): NEGATIVE},
        )
        for kind, weights in (("RNN", "w1"), ("GRU", "w3"), ("LSTM", "w4"))
    },
    "ReverseSequence(steps, N)": ("int64[2]", [3, 0], {(4, 1): LONG, (1, -1): NEGATIVE}),
    "RoiAlign(images, boxes, N)": (
        "int64[2]",
        [1, 0],
        {(2, 0): "batch index", (0, -1): "batch index"},
    ),
    "MaxUnpool<kernel_shape=[2], strides=[2]>(pooled, N)": (
        "int64[1,1,2]",
        [0, 3],
        {(0, 4): "index is out of range for 4", (-1, 2): "index is out of range"},
    ),
    "Gather(steps, N)": ("int64[2]", [2, -3], {(3, 0): "index is out of range for 3 entries"}),
    "com.microsoft.EmbedLayerNormalization(N, , table, table, , row, row)": (
        "int32[1,2]",
        [4, 0],
        {(5, 0): "a token is out of range for 5", (0, -1): "a token is out of range"},
    ),
    "com.microsoft.RotaryEmbedding(tokens, N, table, table)": (
        "int64[2,1]",
        [4, 0],
        {(5, 0): "position in the sequence", (0, -1): "position in the sequence"},
    ),
    "com.microsoft.MultiHeadAttention<num_heads=1>(tokens, tokens, tokens, , N)": (
        "int32[2]",
        [1, 1],
        {(2, 1): LONG, (1, -1): NEGATIVE},
    ),
}
FLOATS = """float[3,2,1] steps, float[1,1,1] w1, float[1,3,1] w3, float[1,4,1] w4, float[2,1,4,4] images,
    float[2,4] boxes, float[1,1,2] pooled, float[5,2] table, float[2] row, float[2,1,4] tokens"""


@pytest.fixture(scope="module")
def every_node():
    inputs = ", ".join(f"{kind} n{i}" for i, (kind, *_) in enumerate(NODES.values()))
    nodes = (
        f"[node{i}] y{i} = " + text.replace("N)", f"n{i})").replace("N, ", f"n{i}, ")
        for i, text in enumerate(NODES)
    )
    outputs = ", ".join(f"y{i}" for i in range(len(NODES)))
    model = parse_model(f"""g ({FLOATS}, {inputs}) => ({outputs})
        <int32 seven = {{-7}}> {{size = Size(steps)  {" ".join(nodes)}}}""")
    for node in model.graph.node:
        node.output.extend(["counts"] * (node.op_type == "EmbedLayerNormalization"))
    feeds = random_feeds(model)
    for i, (_, good, _) in enumerate(NODES.values()):
        feeds[f"n{i}"].flat = good
    compiled = tilestep.apply(model).compile()
    assert_same(results_of(compiled, feeds), session_of(model).run(None, feeds))
    return compiled, feeds


@pytest.mark.parametrize(("number", "text"), list(enumerate(NODES)))
def test_the_error_names_the_node_and_the_cause(every_node, number, text):
    compiled, feeds = every_node
    for values, cause in NODES[text][2].items():
        bad = feeds[f"n{number}"].copy()
        bad.flat = values
        with pytest.raises(tilestep.InputError, match=rf"node{number}\b.*{cause}"):
            results_of(compiled, feeds | {f"n{number}": bad})


def test_the_least_integer_over_minus_one_wraps():
    model = parse_model(
        "g (int32[2] a, int32[2] b) => (y) <int32 two = {2}> {c = Sub(b, two)  y = Div(a, c)}"
    )
    lowest, compiled = np.iinfo(np.int32).min, tilestep.apply(model).compile()
    assert compiled(np.int32([-7, lowest]), np.int32([4, 1])).tolist() == [-3, lowest]


def test_a_bad_token_a_long_sequence_and_a_wrong_mask_read_differently():
    model = parse_model("""g (int64[batch,length] ids, float[batch,masked] mask, float[9] words, float[1,4] places) => (y)
        <int64[1] zero = {0}, int64[1] one = {1}> {
        [embed] e = Gather(words, ids)  n = Shape<start=1>(ids)  p = Slice(places, zero, n, one)
        [place] s = Add(e, p)  [hide] y = Mul(s, mask)}""")
    compiled = tilestep.apply(model).compile()
    for token, length, masked, message in (
        (9, 3, 3, "embed.*an index is out of range for 9 entries"),
        (0, 5, 5, r"place.*do not broadcast: \[batch x length\] and \[1 x \?\]"),
        (0, 3, 2, r"hide.*do not broadcast: .* and \[batch x masked\]"),
    ):
        with pytest.raises(tilestep.InputError, match=message):
            compiled(
                np.full((1, length), token),
                np.ones((1, masked), "f"),
                np.ones(9, "f"),
                np.ones((1, 4), "f"),
            )
