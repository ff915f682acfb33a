"""A layer table's columns, as each framework spells them."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_support import session_of
from support import assert_close

import tilestep
from tilestep.plugin.importers.table import parse_table
from tilestep.schedules.conv.problem import Window
from tilestep.schedules.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def layer_with(**cells):
    cells = {"in_channels": 4, "out_channels": 8, "height": 10, "kernel": 3} | cells
    cells = {title: f'"{text}"' for title, text in cells.items() if text is not None}
    (layer,) = parse_table(f"{','.join(cells)}\n{','.join(cells.values())}\n", "t.csv")
    return layer


@pytest.mark.parametrize(
    ("cells", "height", "width"),
    [
        ({"pads": "1,1,1,1"}, Window(10, 10, 3, pad=1), None),
        ({"padding": "(1, 1)"}, Window(10, 10, 3, pad=1), None),
        ({"Padding": "SAME", "dilations": "[2 2]"}, Window(10, 10, 3, 1, 2, 2), None),
        ({"padding": "same", "strides": "2x2"}, Window(10, 5, 3, 2, pad=0), None),
        ({"auto_pad": "SAME_LOWER", "strides": 2}, Window(10, 5, 3, 2, pad=1), None),
        ({"auto_pad": "NOTSET", "pads": 1}, Window(10, 10, 3, pad=1), None),
        ({"padding": "valid", "dilation_rate": 2}, Window(10, 6, 3, 1, 2), None),
        ({"pads": "[0, 1, 2, 3]"}, Window(10, 10, 3), Window(10, 12, 3, pad=1)),
        ({"padding": "((0, 2), (1, 3))"}, Window(10, 10, 3), Window(10, 12, 3, pad=1)),
        ({"padding": "0,1"}, Window(10, 8, 3), Window(10, 10, 3, pad=1)),
        ({"pad": "1,0", "in_channels": "4,0"}, Window(10, 10, 3, pad=1), None),
        ({"kernel": None, "kernel_shape": "1×7"}, Window(10, 10, 1), Window(10, 4, 7)),
        ({"kernel": None, "kH": 1, "kW": 7}, Window(10, 10, 1), Window(10, 4, 7)),
        ({"stride_y": 1, "Stride X": 2}, Window(10, 8, 3), Window(10, 4, 3, 2)),
        ({"pad_h": 0, "pad_w": 1}, Window(10, 8, 3), Window(10, 10, 3, pad=1)),
        (
            {"pad_top": 0, "pad_bottom": 2, "pad_left": 1, "pad_right": 3},
            Window(10, 10, 3),
            Window(10, 12, 3, pad=1),
        ),
        ({"height": None, "input_size": "10x6"}, Window(10, 8, 3), Window(6, 4, 3)),
        ({"height": None, "size": 10, "W_in": 6, "out_h": 8, "ow": 4}, Window(10, 8, 3), Window(6, 4, 3)),
        ({"type": "Conv2d", "bias": "False", "padding_mode": "zeros"}, Window(10, 8, 3), None),
    ],
)  # fmt: skip
def test_the_usual_spellings_give_their_windows(cells, height, width):
    assert layer_with(**cells).windows == (height, width or height)


def test_the_usual_spellings_give_their_channels():
    (layer,) = parse_table("op,mb,C_in,# filters,group,H,ksize,repeats\nconv dw,2,4,8,4,9,3,5", "t")
    assert (layer.batch, layer.in_channels, layer.out_channels) == (2, 4, 8)
    assert (layer.groups, layer.count) == (4, 5)


@pytest.mark.parametrize(
    "title",
    ["pad_begin", "stirde", "dialation", "dh", "S", "n", "kd", "depth", "input_shape", "layout"],
)
def test_an_unknown_parameter_is_refused(title):
    with pytest.raises(InputError, match=f"t.csv:1: the column '{title}' looks like a layer's"):
        layer_with(**{title: 2})


@pytest.mark.parametrize(
    "title", ["id", "notes", "GFLOPs", "kernel time (ms)", "bandwidth", "size (KB)", "stage", "#"]
)
def test_a_remark_is_ignored(title):
    with pytest.warns(UserWarning, match="ignoring the columns"):
        assert layer_with(**{title: 2}) == layer_with()


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"padding": "0,1,2,3"}, "name the column pads"),
        ({"pad": "1,0"}, r"write 1 for all sides, or \(1, 0\)"),
        ({"pad": "causal"}, "write numbers, same"),
        ({"pad": "1,1,1"}, "four for the sides"),
        ({"pad": "(-1, 1)"}, "write a whole number"),
        ({"pad": 1, "auto_pad": "VALID"}, "but pad is '1'"),
        ({"pad_top": 1}, "it gives no pad_left, pad_bottom, pad_right"),
        ({"stride_h": 2}, "it gives no stride_w"),
        ({"kernel_w": 1}, "but kernel is '3'"),
        ({"kernel": "(3,)"}, "write a whole number"),
        ({"kernel": "3x3x3"}, "two for the height and the width"),
        ({"height": None, "size": "1,120"}, "write a whole number"),
        ({"output_size": 10}, "given as 10x10, but its other sizes make 8x8"),
        ({"type": "ConvTranspose2d"}, "2-d convolutions"),
        ({"type": "depthwise"}, "as many groups as in_channels"),
        ({"bias": "True"}, "plain f32 convolutions"),
    ],
)
def test_what_is_ambiguous_or_another_layer_is_refused(cells, cause):
    with pytest.raises(InputError, match=f"t.csv:2: .*{cause}"):
        layer_with(**cells)


def test_a_table_of_onnx_attributes_computes_what_onnx_runtime_does(tmp_path):
    rows = {
        "a": {"kernel_shape": [3, 2], "pads": [0, 1, 2, 3], "dilations": [2, 1], "group": 2},
        "b": {"kernel_shape": [3, 4], "auto_pad": "SAME_UPPER", "strides": [2, 3]},
        "c": {"kernel_shape": [3, 4], "auto_pad": "SAME_LOWER", "strides": [2, 1]},
    }
    titles = ["kernel_shape", "pads", "auto_pad", "strides", "dilations", "group"]
    lines = [["name", "in_channels", "out_channels", "height", "width", *titles]]
    lines += [[name, 4, 8, 10, 7, *(row.get(t, "") for t in titles)] for name, row in rows.items()]
    (tmp_path / "t.csv").write_text("\n".join(";".join(map(str, line)) for line in lines))
    model = tilestep.apply(tmp_path / "t.csv", layout="nchw", weights="argument").compile()
    random = np.random.default_rng(0)
    for name, row in rows.items():
        x = random.normal(size=(1, 4, 10, 7)).astype("f4")
        w = random.normal(size=(8, 4 // row.get("group", 1), *row["kernel_shape"])).astype("f4")
        *inputs, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "xwy")
        graph = helper.make_graph([helper.make_node("Conv", "xw", "y", **row)], "g", inputs, [y])
        peer = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        assert_close(model[name](x, w), session_of(peer).run(None, {"x": x, "w": w})[0])
