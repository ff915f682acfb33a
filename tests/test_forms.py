"""Every spelling of a convolution, against what upstream's own lowering computes."""

import inspect

import numpy as np
import pytest
from mlir.dialects import linalg
from support import (
    INPUTS,
    assert_close,
    check_lowering,
    network_of,
    parse,
    random_arguments,
    run_stock,
    single_op,
    tensor,
    window,
)

import tilestep
from tilestep.schedules.elements import dtype_of

NAMED = sorted(
    op.OPERATION_NAME.removeprefix("linalg.")
    for name, op in inspect.getmembers(linalg, inspect.isclass)
    if "Conv" in name and hasattr(op, "OPERATION_NAME")
)
EXPORTS = sorted(path.name for path in INPUTS.glob("*.mlir") if "resnet" not in path.name)


def named_op(name, element="f32", result=None):
    """Operand shapes follow from the layout letters in the op's name."""
    words = name.removesuffix("_q").split("_")
    rank = int(next(word for word in words if word[0].isdigit())[0])
    spatial = "dhw"[-rank:]
    is_bare = words[-1][0].isdigit()
    image, weights = (spatial, spatial) if is_bare else words[-2:]
    strides, dilations = ([1] * rank,) * 2 if is_bare else ([1, 2, 2][-rank:], [2, 2, 1][-rank:])
    kernel, out = dict(zip("dhw", (2, 3, 2), strict=True)), dict(zip("dhw", (3, 4, 7), strict=True))
    size = {
        a: (out[a] - 1) * s + (kernel[a] - 1) * d + 1
        for a, s, d in zip(spatial, strides, dilations, strict=True)
    }
    others = {"n": 2, "g": 3, "c": 5, "f": 6, "m": 2}
    output = image + "m" * ("m" in weights) if "depthwise" in name else image.replace("c", "f")
    if name.endswith("_q"):
        element, result = "i8", "i32"
    shapes = (
        tensor(*((others | sizes)[letter] for letter in layout), element=kind)
        for layout, sizes, kind in (
            (image, size, element),
            (weights, kernel, element),
            (output, out, result or element),
        )
    )
    attributes = "" if is_bare else window(strides, dilations)
    return single_op(name, *shapes, attributes=attributes, scalars=(3, -2) * name.endswith("_q"))


def test_the_bindings_define_the_named_ops_that_we_expect():
    assert len(NAMED) >= 30


@pytest.mark.parametrize("name", NAMED)
def test_named_convolution(name):
    check_lowering(named_op(name))


@pytest.mark.parametrize("name", EXPORTS)
def test_exported_file(name):
    check_lowering((INPUTS / name).read_text())


@pytest.mark.parametrize(
    "types", [("f64", "f64"), ("f16", "f32"), ("i16", "i32"), ("i8", "i8"), ("i32", "i64")]
)
def test_element_types(types):
    lowered = check_lowering(
        named_op("conv_2d_nhwc_hwcf", *types), bound=1e-12 if "f64" in types else 1e-4
    )
    assert "vector.load" in lowered or "vector.maskedload" in lowered


@pytest.mark.parametrize(("element", "bound"), [("f16", 4e-3), ("bf16", 3e-2)])
def test_16_bit_floats_are_summed_in_f32(element, bound):
    text = named_op("conv_2d_nchw_fchw", element)
    arguments = random_arguments(text)
    expected = run_stock(named_op("conv_2d_nchw_fchw"), *(a.astype(np.float32) for a in arguments))
    actual = tilestep.apply(parse(text)).compile()(*arguments)
    assert actual.dtype == dtype_of(element)
    assert_close(actual, expected, bound)


@pytest.mark.parametrize(
    ("op", "shapes"),
    [
        ("matmul", [(13, 20), (20, 35), (13, 35)]),
        ("batch_matmul", [(3, 7, 20), (3, 20, 18), (3, 7, 18)]),
        ("matvec", [(33, 20), (20,), (33,)]),
        ("vecmat", [(20,), (20, 33), (33,)]),
    ],
)
def test_matrix_products_take_the_same_path(op, shapes):
    assert "linalg.mat" not in check_lowering(single_op(op, *(tensor(*shape) for shape in shapes)))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("schedule", ["direct", "winograd(2,4)"])
def test_threads_appear_as_forall(schedule, threads):
    text = (INPUTS / "torch_conv2d.mlir").read_text()
    assert ("scf.forall" in check_lowering(text, schedule=schedule, threads=threads)) == (
        threads > 1
    )


def test_a_transposed_convolution_skips_the_inserted_zeros():
    (site,) = network_of((INPUTS / "torch_transposed.mlir").read_text()).sites
    assert [w.spread for w in site.task.problem.windows] == [1, 2, 2]
    assert site.task.problem.flops == 2 * 14 * 14 * 16 * 8 * 4 * 4


def test_a_dynamic_batch_is_tuned_once_for_any_batch():
    text = (INPUTS / "torch_dynbatch.mlir").read_text()
    result = tilestep.tune(parse(text), trials=2)
    model = result.compile()
    assert len(result.layers) == 1
    for batch in (0, 1, 5):
        arguments = random_arguments(text, batch)
        assert model(*arguments).shape == (batch, 32, 14, 14)
    assert_close(model(*arguments), run_stock(text, *arguments))


def test_a_named_batch_fills_a_result_whose_type_stays_dynamic():
    text = (INPUTS / "torch_dynbatch.mlir").read_text()
    model = tilestep.apply(parse(text), shapes="4x16x14x14").compile()
    for batch in (4, 3):
        arguments = random_arguments(text, batch)
        assert_close(model(*arguments), run_stock(text, *arguments))


DYNAMIC_IMAGE = """
func.func @main(%x: tensor<1x?x?x8xf32>, %w: tensor<3x3x8x16xf32>) -> tensor<1x?x?x16xf32> {
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c1 : tensor<1x?x?x8xf32>
  %columns = tensor.dim %x, %c2 : tensor<1x?x?x8xf32>
  %padded = tensor.pad %x low[0, 1, 1, 0] high[0, 1, 1, 0] {
  ^bb0(%a: index, %b: index, %c: index, %d: index):
    tensor.yield %zero : f32
  } : tensor<1x?x?x8xf32> to tensor<1x?x?x8xf32>
  %empty = tensor.empty(%rows, %columns) : tensor<1x?x?x16xf32>
  %init = linalg.fill ins(%zero : f32) outs(%empty : tensor<1x?x?x16xf32>) -> tensor<1x?x?x16xf32>
  %y = linalg.conv_2d_nhwc_hwcf ins(%padded, %w : tensor<1x?x?x8xf32>, tensor<3x3x8x16xf32>)
    outs(%init : tensor<1x?x?x16xf32>) -> tensor<1x?x?x16xf32>
  return %y : tensor<1x?x?x16xf32>
}
"""


def test_each_named_shape_is_tuned_for_and_all_others_run_right():
    result = tilestep.apply(parse(DYNAMIC_IMAGE), shapes=["1x9x9x8", "arg0=1x12x12x8"])
    assert sorted(layer.problem for layer in result.layers) == [
        "conv 3x3 8->16 at 12x12",
        "conv 3x3 8->16 at 9x9",
    ]
    model, lowered = result.compile(), result.ir
    for size in (9, 12, 10):
        arguments = random_arguments(DYNAMIC_IMAGE, size)
        expected = run_stock(DYNAMIC_IMAGE, *arguments)
        assert_close(model(*arguments), expected)
        assert_close(run_stock(lowered, *arguments), expected)


@pytest.mark.parametrize(
    ("shape", "cause"),
    [("1x9x9x7", "does not fit"), ("y=1x9x9x8", "names no input"), ("9 by 9", "write it like")],
)
def test_a_shape_that_does_not_fit_is_refused(shape, cause):
    with pytest.raises(tilestep.InputError, match=cause):
        tilestep.apply(parse(DYNAMIC_IMAGE), shapes=shape)


def test_what_is_not_tuned_stays_and_is_listed_with_the_reason():
    text = """func.func @main(%x: tensor<9xf32>, %w: tensor<3xf32>, %init: tensor<7xf32>) -> tensor<7xf32> {
      %y = linalg.generic {iterator_types = ["parallel", "reduction"], indexing_maps = [
          affine_map<(i, j) -> (i + j)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i)>]}
          ins(%x, %w : tensor<9xf32>, tensor<3xf32>) outs(%init : tensor<7xf32>) {
        ^bb0(%a: f32, %b: f32, %c: f32):
          %sum = arith.addf %a, %b : f32
          %best = arith.maximumf %c, %sum : f32
          linalg.yield %best : f32
      } -> tensor<7xf32>
      return %y : tensor<7xf32>
    }"""
    result = tilestep.apply(parse(text))
    (skipped,) = result.skipped
    assert (skipped.location, skipped.reason) == ("module:2:12", "its body is no sum of products")
    assert result.ir == str(parse(text))


def test_an_op_that_stays_may_not_overwrite_what_a_later_kernel_reads():
    text = """func.func @main(%x: tensor<1x9x4xf32>, %w: tensor<1x4x4xf32>, %init: tensor<1x9x4xf32>)
        -> (tensor<1x9x4xf32>, tensor<1x9x4xf32>) {
      %c0 = arith.constant 0 : index
      %large = arith.constant 100.0 : f32
      %a = linalg.conv_1d_nwc_wcf ins(%x, %w : tensor<1x9x4xf32>, tensor<1x4x4xf32>)
        outs(%init : tensor<1x9x4xf32>) -> tensor<1x9x4xf32>
      %changed = tensor.insert %large into %a[%c0, %c0, %c0] : tensor<1x9x4xf32>
      %b = linalg.conv_1d_nwc_wcf ins(%a, %w : tensor<1x9x4xf32>, tensor<1x4x4xf32>)
        outs(%init : tensor<1x9x4xf32>) -> tensor<1x9x4xf32>
      return %changed, %b : tensor<1x9x4xf32>, tensor<1x9x4xf32>
    }"""
    check_lowering(text, convolutions=2)


def test_a_convolution_inside_a_loop():
    text = """func.func @main(%x: tensor<1x9x4xf32>, %w: tensor<1x4x4xf32>) -> tensor<1x9x4xf32> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %y = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %x) -> tensor<1x9x4xf32> {
        %b = linalg.conv_1d_nwc_wcf ins(%a, %w : tensor<1x9x4xf32>, tensor<1x4x4xf32>)
          outs(%a : tensor<1x9x4xf32>) -> tensor<1x9x4xf32>
        scf.yield %b : tensor<1x9x4xf32>
      }
      return %y : tensor<1x9x4xf32>
    }"""
    x, w = random_arguments(text)
    expected = x
    for _ in range(3):
        expected = expected + expected @ w[0]
    result = tilestep.apply(parse(text))
    assert_close(run_stock(result.ir, x.copy(), w), expected)
    assert_close(result.compile()(x, w), expected)
