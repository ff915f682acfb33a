"""Whole models whose sizes are known only when they are called."""

import numpy as np
import pytest
from onnx_support import assert_same, check_model, parse_model, session_of, with_constants
from support import assert_close, cli, parse, random_arguments, run_stock
from test_forms import DYNAMIC_IMAGE

import tilestep

ENCODER = """g (float[N,3,H,W] x, float[16,3,3,3] a, float[16,16,3,3] b, float[16,1,3,3] c,
        float[16,16,4,4] d, float[16,5] e) => (y, scores) {
    p = Conv<pads=[1,1,1,1], strides=[2,2]>(x, a)  q = Relu(p)
    r = Conv<pads=[2,2,2,2], dilations=[2,2]>(q, b)  s = Add(r, q)
    t = Conv<pads=[1,1,1,1], group=16>(s, c)
    u = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(t)
    y = ConvTranspose<pads=[1,1,1,1], strides=[2,2]>(u, d)
    v = GlobalAveragePool(u)  w = Flatten(v)  scores = MatMul(w, e)}"""
VOCODER = """g (float[N,16,L] x, float[16,16,16] a, float[16,16,5] b) => (y) {
    p = ConvTranspose<pads=[4,4], strides=[8]>(x, a)
    q = Conv<pads=[12,12], dilations=[6]>(p, b)  y = Add(p, q)}"""


def trained(text):
    """All inputs but the first become constants."""
    model, rng = parse_model(text), np.random.default_rng(0)
    shapes = {
        each.name: [dim.dim_value for dim in each.type.tensor_type.shape.dim]
        for each in model.graph.input[1:]
    }
    return with_constants(model, **{n: rng.standard_normal(s, "f") / 8 for n, s in shapes.items()})


@pytest.mark.parametrize("threads", [1, 2])
def test_a_network_takes_any_size_down_to_one_pixel(threads):
    sizes = np.random.default_rng(threads).integers(1, 70, (6, 2)).tolist()
    shapes = [[(1 + i % 3, 3, *size)] for i, size in enumerate([[1, 1], [32, 32], *sizes])]
    model = check_model(trained(ENCODER), *shapes, shapes="1x3x32x32", threads=threads)
    assert [y.shape for y in model(np.zeros((0, 3, 8, 8), "f"))] == [(0, 16, 4, 4), (0, 5)]
    kernels = [each.kernel for each in model.profile(np.ones((2, 3, 9, 50), "f"), seconds=0)]
    assert not [kernel for kernel in kernels if kernel.startswith("loops")]


def test_dilated_and_transposed_filters_take_any_length():
    lengths = [[(1 + length % 2, 16, length)] for length in (1, 2, 3, 7, 40, 61)]
    check_model(trained(VOCODER), *lengths, shapes="1x16x40", algorithms="winograd")
    layers = tilestep.apply(trained(VOCODER), algorithms="winograd").layers
    assert [layer.algorithm for layer in layers] == ["direct", "winograd"]


@pytest.mark.parametrize(
    ("shapes", "chosen"),
    [((), (1, 3, 224, 224)), ("?x3x48x?", (1, 3, 48, 224)), ("2x3x48x64", None)],
)
def test_open_sizes_are_chosen_and_told(shapes, chosen):
    result = tilestep.apply(trained(ENCODER), shapes=shapes)
    assert result.chosen_shapes == ([{"x": chosen}] if chosen else [])
    assert not result.skipped
    assert len(result.layers) == 7


def test_the_table_says_which_sizes_were_chosen(tmp_path):
    (tmp_path / "image.mlir").write_text(DYNAMIC_IMAGE)
    done = cli("apply", tmp_path / "image.mlir", "-o", tmp_path / "out.mlir")
    assert "arg0=1x224x224x8" in done.stdout
    assert "--shape" not in cli("apply", tmp_path / "image.mlir", "--shape", "1x9x9x8").stdout


def test_a_second_shape_adds_no_weights():
    text = """g (float[N,128,H,W] x, float[128,128,3,3] a, float[400,128,1,1] b) => (y) {
        p = Conv<pads=[1,1,1,1]>(x, a)  y = Conv(p, b)}"""
    model, named = trained(text), ["1x128x7x7", "1x128x12x16"]
    one, two = (tilestep.apply(model, shapes=named[:count]) for count in (1, 2))
    assert len(two.layers) == 2 * len(one.layers)
    held = [{x.ctypes.data: x.nbytes for x in each.program.data.values()} for each in (one, two)]
    assert sorted(held[0].values()) == sorted(held[1].values())
    x = np.random.default_rng(0).standard_normal((1, 128, 12, 15), "f")
    assert_same([two.compile()(x)], session_of(model).run(None, {"x": x}))


def test_a_hint_that_the_model_cannot_take_is_refused():
    model = trained("g (float[N,3,H,W] x, float[8,3,5,5] a) => (y) {y = Conv(x, a)}")
    with pytest.raises(tilestep.InputError, match=r"--shape 1x3x4x9.*smaller than its filter"):
        tilestep.apply(model, shapes="1x3x4x9")
    with pytest.raises(tilestep.InputError):
        tilestep.apply(model).compile()(np.ones((1, 3, 4, 9), "f"))


PRODUCT = """
func.func @main(%a: tensor<?x8xf32>, %b: tensor<8x16xf32>, %c: tensor<?x16xf32>) -> tensor<?x16xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x8xf32>, tensor<8x16xf32>)
    outs(%c : tensor<?x16xf32>) -> tensor<?x16xf32>
  return %y : tensor<?x16xf32>
}
"""


def test_sizes_of_an_mlir_function_that_do_not_agree_are_a_bad_shape():
    model, (a, b, c) = tilestep.apply(parse(PRODUCT)).compile(), random_arguments(PRODUCT, 5)
    with pytest.raises(tilestep.InputError):
        model(a, b, c[:4])
    assert_close(model(a, b, c), a @ b + c)


def test_mlir_output_takes_any_size():
    result = tilestep.apply(parse(DYNAMIC_IMAGE), shapes="1x16x16x8", threads=2)
    assert "linalg.conv" not in result.ir
    for size in (1, 23):
        arguments = random_arguments(DYNAMIC_IMAGE, size)
        assert_close(run_stock(result.ir, *arguments), run_stock(DYNAMIC_IMAGE, *arguments))


def test_sizes_that_are_equal_by_a_detour_need_no_general_broadcast():
    text = """g (float[N,4,L] x) => (y) <int64[1] zero = {0}, int64[1] five = {5},
            int64[1] end = {9999999999999}, int64[1] axis = {2}> {
        a = Slice(x, zero, five, axis)  b = Slice(x, five, end, axis)
        joined = Concat<axis=2>(b, a)  y = Add(joined, x)}"""
    check_model(parse_model(text), [(2, 4, 1)], [(1, 4, 5)], [(3, 4, 9)])
    assert "arith.ori" not in tilestep.apply(parse_model(text)).ir  # of "equal, or one is 1"


ON_MEMREFS = """
func.func @main(%x: memref<?x?x?x8xf32>, %w: memref<3x3x8x16xf32>, %y: memref<?x?x?x16xf32>) {
  linalg.conv_2d_nhwc_hwcf ins(%x, %w : memref<?x?x?x8xf32>, memref<3x3x8x16xf32>)
    outs(%y : memref<?x?x?x16xf32>)
  return
}
"""


def test_memrefs_take_any_size():
    result, rng = tilestep.apply(parse(ON_MEMREFS)), np.random.default_rng(0)
    assert len(result.layers) == 1
    x, w, y = (rng.standard_normal(s, "f") for s in ((2, 7, 12, 8), (3, 3, 8, 16), (2, 5, 10, 16)))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    expected = y + np.einsum("nhwcrs,rsck->nhwk", windows, w)
    result.compile()(x, w, y)
    assert_close(y, expected)
