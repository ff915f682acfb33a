"""Convolutions that other compilers got wrong. The ONNX ones are in test_onnx.py."""

import numpy as np
import pytest
from support import (
    assert_close,
    check_lowering,
    parse,
    random_arguments,
    run_stock,
    single_op,
    tensor,
    window,
)

import tilestep

NCHW_PAD_1 = ([0, 0, 1, 1], [0, 0, 1, 1])
NAMED_CASES = {
    "depthwise at the padded edge": single_op(
        "depthwise_conv_2d_nchw_chw",
        tensor(1, 256, 112, 112),
        tensor(256, 3, 3),
        tensor(1, 256, 56, 56),
        attributes=window([2, 2]),
        pads=NCHW_PAD_1,
    ),
    "odd rows of a strided stem": single_op(
        "conv_2d_nhwc_hwcf",
        tensor(1, 225, 225, 3),
        tensor(3, 3, 3, 32),
        tensor(1, 112, 112, 32),
        attributes=window([2, 2]),
    ),
    "quantised groups": single_op(
        "conv_2d_ngchw_gfchw_q",
        tensor(1, 2, 8, 3, 3, element="i8"),
        tensor(2, 8, 8, 3, 3, element="i8"),
        tensor(1, 2, 8, 1, 1, element="i32"),
        scalars=(0, 0),
    ),
    "quantised groups with zero points": single_op(
        "conv_2d_ngchw_gfchw_q",
        tensor(1, 2, 8, 3, 3, element="i8"),
        tensor(2, 8, 8, 3, 3, element="i8"),
        tensor(1, 2, 8, 3, 3, element="i32"),
        scalars=(3, -2),
        pads=([0, 0, 0, 1, 1],) * 2,
    ),
    "filters before groups": single_op(
        "conv_2d_ngchw_fgchw", tensor(1, 4, 3, 6, 6), tensor(4, 4, 3, 3, 3), tensor(1, 4, 4, 4, 4)
    ),
    "four different pads": single_op(
        "conv_2d_nchw_fchw",
        tensor(1, 4, 7, 7),
        tensor(8, 4, 3, 3),
        tensor(1, 8, 7, 9),
        pads=([0, 0, 0, 1], [0, 0, 2, 3]),
    ),
    "a vector wider than the output": single_op(
        "conv_2d", tensor(5, 5), tensor(3, 3), tensor(3, 3)
    ),
}


@pytest.mark.parametrize("name", NAMED_CASES)
def test_named_case(name):
    check_lowering(NAMED_CASES[name])


@pytest.mark.parametrize("schedule", ["winograd(2,2)", "winograd(4,4)", "winograd(6,6)"])
def test_winograd_keeps_the_init(schedule):
    text = single_op(
        "conv_2d_nchw_fchw",
        tensor(1, 16, 9, 9),
        tensor(16, 16, 3, 3),
        tensor(1, 16, 9, 9),
        pads=NCHW_PAD_1,
    )
    check_lowering(text, schedule=schedule)


def test_winograd_without_padding_or_whole_tiles():
    text = single_op(
        "conv_2d_nhwc_hwcf", tensor(1, 73, 73, 80), tensor(3, 3, 80, 192), tensor(1, 71, 71, 192)
    )
    check_lowering(text, schedule="winograd(4,4)")


def generic(maps, kinds, operands, body):
    loops = ", ".join(maps[0])
    indexing = ", ".join(f"affine_map<({loops}) -> ({indices})>" for indices in maps[1:])
    iterators = ", ".join({"p": '"parallel"', "r": '"reduction"'}[kind] for kind in kinds)
    image, weights, output = operands
    return f"""func.func @main(%x: {image}, %w: {weights}, %init: {output}) -> {output} {{
      %y = linalg.generic {{indexing_maps = [{indexing}], iterator_types = [{iterators}]}}
        ins(%x, %w : {image}, {weights}) outs(%init : {output}) {{ {body} }} -> {output}
      return %y : {output}
    }}"""


def test_a_filter_layout_is_read_not_assumed():
    body = """^bb0(%a: f32, %b: f32, %c: f32):
      %p = arith.mulf %b, %a : f32
      %s = arith.addf %p, %c : f32
      linalg.yield %s : f32"""
    operands = tensor(1, 3, 2), tensor(2, 2, 2), tensor(1, 2, 2)
    check_lowering(generic(["nwfsc", "n, w + s, c", "c, s, f", "n, w, f"], "ppprr", operands, body))


def test_unsigned_operands_are_widened_as_unsigned():
    body = """^bb0(%a: i8, %b: i8, %c: i32):
      %wide_a = arith.extui %a : i8 to i32
      %wide_b = arith.extui %b : i8 to i32
      %p = arith.muli %wide_a, %wide_b : i32
      %s = arith.addi %c, %p : i32
      linalg.yield %s : i32"""
    operands = (
        tensor(1, 9, 4, element="i8"),
        tensor(3, 4, 8, element="i8"),
        tensor(1, 7, 8, element="i32"),
    )
    check_lowering(generic(["nwfsc", "n, w + s, c", "s, c, f", "n, w, f"], "ppprr", operands, body))


def test_two_integer_depthwise_convolutions_in_a_row():
    text = """func.func @main(%x: tensor<1x4x4x1xi32>, %v: tensor<3x1x1xi32>, %h: tensor<1x3x1xi32>,
                    %a: tensor<1x2x4x1xi32>, %b: tensor<1x2x2x1xi32>) -> tensor<1x2x2x1xi32> {
      %0 = linalg.depthwise_conv_2d_nhwc_hwc ins(%x, %v : tensor<1x4x4x1xi32>, tensor<3x1x1xi32>)
        outs(%a : tensor<1x2x4x1xi32>) -> tensor<1x2x4x1xi32>
      %1 = linalg.depthwise_conv_2d_nhwc_hwc ins(%0, %h : tensor<1x2x4x1xi32>, tensor<1x3x1xi32>)
        outs(%b : tensor<1x2x2x1xi32>) -> tensor<1x2x2x1xi32>
      return %1 : tensor<1x2x2x1xi32>
    }"""
    check_lowering(text, convolutions=2)


def test_one_channel_with_a_bias_of_length_one():
    text = """func.func @main(%x: tensor<1x1x4x4xf32>, %w: tensor<1x1x2x2xf32>, %b: tensor<1xf32>) -> tensor<1x1x3x3xf32> {
      %e = tensor.empty() : tensor<1x1x3x3xf32>
      %init = linalg.broadcast ins(%b : tensor<1xf32>) outs(%e : tensor<1x1x3x3xf32>) dimensions = [0, 2, 3]
      %y = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<1x1x4x4xf32>, tensor<1x1x2x2xf32>)
        outs(%init : tensor<1x1x3x3xf32>) -> tensor<1x1x3x3xf32>
      return %y : tensor<1x1x3x3xf32>
    }"""
    check_lowering(text)


def test_a_result_in_a_strided_view():
    view = "memref<1x1024x14x14xf32, strided<[266240, 256, 16, 1], offset: 2065>>"
    check_lowering(f"""func.func @main(%x: memref<1x256x14x14xf32>, %w: memref<1024x256x1x1xf32>,
                        %all: memref<1x1040x16x16xf32>) {{
      %y = memref.subview %all[0, 8, 1, 1] [1, 1024, 14, 14] [1, 1, 1, 1] : memref<1x1040x16x16xf32> to {view}
      linalg.conv_2d_nchw_fchw ins(%x, %w : memref<1x256x14x14xf32>, memref<1024x256x1x1xf32>) outs(%y : {view})
      return
    }}""")


def views_of_one_buffer(start):
    image, output = "memref<34xf32, strided<[1]>>", f"memref<32xf32, strided<[1], offset: {start}>>"
    return f"""func.func @main(%all: memref<80xf32>, %w: memref<3xf32>) {{
      %x = memref.subview %all[0] [34] [1] : memref<80xf32> to {image}
      %y = memref.subview %all[{start}] [32] [1] : memref<80xf32> to {output}
      linalg.conv_1d ins(%x, %w : {image}, memref<3xf32>) outs(%y : {output})
      return
    }}"""


def test_disjoint_views_of_one_buffer_are_tuned():
    check_lowering(views_of_one_buffer(40))


def test_overlapping_views_of_one_buffer_stay_as_they_are():
    result = tilestep.apply(parse(views_of_one_buffer(2)))
    assert "overlaps" in result.skipped[0].reason
    assert "linalg.conv_1d" in result.ir


def test_arguments_that_overlap_at_run_time_get_the_sources_order():
    text = """func.func @main(%x: memref<34xf32>, %w: memref<3xf32>, %y: memref<32xf32>) {
      linalg.conv_1d ins(%x, %w : memref<34xf32>, memref<3xf32>) outs(%y : memref<32xf32>)
      return
    }"""
    expected, weights, _ = random_arguments(text)
    actual = expected.copy()
    run_stock(text, expected, weights, expected[2:])
    tilestep.apply(parse(text)).compile()(actual, weights, actual[2:])
    assert_close(actual, expected)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("schedule", ["direct", "direct pack(image)", "direct vectorize(w)"])
def test_an_infinite_weight_meets_the_padding_as_a_real_zero(schedule, is_constant):
    text = single_op(
        "conv_2d_nchw_fchw",
        tensor(1, 1, 6, 6),
        tensor(1, 1, 3, 3),
        tensor(1, 1, 6, 6),
        pads=NCHW_PAD_1,
    )
    arguments = random_arguments(text)
    arguments[1][0, 0, 0, 0] = -np.inf
    if is_constant:
        constant = f'%known = arith.constant dense<"0x{arguments[1].tobytes().hex()}"> : {tensor(1, 1, 3, 3)}'
        text = text.replace("%zero =", f"{constant}\n%zero =").replace(
            "%padded, %w", "%padded, %known"
        )
    assert np.isnan(run_stock(text, *(a.copy() for a in arguments))[0, 0, 0]).all()
    check_lowering(text, schedule=schedule, arguments=arguments)
