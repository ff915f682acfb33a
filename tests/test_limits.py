"""Input past a limit, and input at the edge of sense."""

import subprocess

import numpy as np
import onnx
import pytest
from onnx import helper
from support import assert_close, cli, parse, random_arguments, run_stock, single_op, tensor

import tilestep
from tilestep.schedules.limits import MOST_FILE_BYTES, MOST_NESTING, MOST_TABLE_LAYERS

HEADER = "in_channels,out_channels,height,kernel\n"


def refusal(source):
    with pytest.raises(tilestep.InputError) as caught:
        tilestep.apply(source)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.mlir", "module {" * 100_000, f"deeper than the limit of {MOST_NESTING}"),
        ("a.mlir", "module attributes {a.b = " + "[" * 100_000, "deeper than the limit"),
        ("a.mlir", "func.func private @f(" + "tuple<" * 100_000, "deeper than the limit"),
        ("a.mlir", "func.func private @f(tensor<99999x99999x9xf32>)", "over the limit of 64 GiB"),
        ("a.csv", HEADER + "1,1,1,1\n" * (MOST_TABLE_LAYERS + 1), "more than the limit of 10,000"),
        ("a.csv", HEADER + "20000,20000,1,1\n" * 9, "over the limit of 8 GiB"),
    ],
    ids=["regions", "arrays", "types", "tensor", "rows", "weights"],
)
def test_text_past_a_limit(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    assert cause in refusal(tmp_path / name)


def test_a_tensor_too_large_for_a_library_may_still_pass_through():
    large = tensor(50000, 50000)
    result = tilestep.apply(
        parse(f"func.func @f(%x: {large}) -> {large} {{ return %x : {large} }}")
    )
    assert large in result.ir
    with pytest.raises(tilestep.InputError, match="over the limit of 4 GiB"):
        result.compile()


def test_brackets_in_strings_and_comments_are_no_nesting(tmp_path):
    (tmp_path / "a.mlir").write_text(
        f'// {"(" * 999}\nmodule attributes {{a.b = "\\"{"{" * 999}"}} {{}}'
    )
    assert tilestep.apply(tmp_path / "a.mlir").layers == []


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "a.onnx").open("wb") as file:
        file.truncate(MOST_FILE_BYTES + 1)
    assert "larger than the limit of 4 GiB" in refusal(tmp_path / "a.onnx")


def test_weights_that_an_onnx_file_only_declares():
    weights = onnx.TensorProto(name="w", data_type=onnx.TensorProto.FLOAT, dims=[1 << 20, 1 << 20])
    result = helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(
        [helper.make_node("Relu", ["w"], ["y"])], "g", [], [result], [weights]
    )
    assert "over the limit of 8 GiB" in refusal(helper.make_model(graph))


@pytest.mark.parametrize(("batch", "channels", "filters"), [(0, 2, 4), (1, 0, 4), (1, 2, 0)])
def test_an_empty_dimension_gives_what_the_source_gives(batch, channels, filters):
    shapes = (
        tensor(batch, 5, 5, channels),
        tensor(3, 3, channels, filters),
        tensor(batch, 3, 3, filters),
    )
    text = single_op("conv_2d_nhwc_hwcf", *shapes)
    result, arguments = tilestep.tune(parse(text), trials=1), random_arguments(text)
    assert result.layers == []
    np.testing.assert_array_equal(result.compile()(*arguments), arguments[2])
    assert "linalg.conv" in result.ir


def test_an_unknown_dialect_passes_through_in_generic_form_and_is_named_in_its_own():
    text = single_op(
        "conv_2d_nhwc_hwcf", tensor(1, 5, 5, 2), tensor(3, 3, 2, 4), tensor(1, 3, 3, 4)
    )
    done = cli(
        "apply",
        "-",
        "-o",
        "-",
        input=text.replace("  return", '  "mine.note"() : () -> ()\n  return'),
    )
    assert ("mine.note" in done.stdout, "linalg.conv" in done.stdout) == (True, False)
    done = cli("apply", "-", "-o", "-", input=text.replace("  return", "  mine.note\n  return"))
    assert (done.returncode, "mine" in done.stderr) == (2, True)


def test_names_and_paths_stay_text_in_the_header_the_ir_and_the_linker(tmp_path):
    text = single_op(
        "conv_2d_nhwc_hwcf", tensor(1, 5, 5, 2), tensor(3, 3, 2, 4), tensor(1, 3, 3, 4)
    )
    name = r'@"*/ int x; /* \22 \0A#error $(touch made)"'
    (folder := tmp_path / "a földer; $(touch made)").mkdir()
    (folder / "é m.mlir").write_text(text.replace("@main", name) + text)
    library = folder / "-Wl,x '*ü.so"
    done = cli("apply", folder / "é m.mlir", "-o", library, "--db", folder / "é.db", cwd=folder)
    assert done.returncode == 0, done.stderr
    subprocess.run(
        ["cc", "-Wall", "-Werror", "-fsyntax-only", "-xc", library.with_suffix(".h")], check=True
    )
    arguments = random_arguments(text)
    for function in tilestep.load(library).functions.values():
        assert_close(function(*arguments), run_stock(text, *arguments))
    assert not (folder / "made").exists()
