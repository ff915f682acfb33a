"""What a module's types and calls say about its buffers is used, and used rightly."""

import subprocess

import numpy as np
import pytest
from onnx_support import parse_model
from support import INPUTS, RPATH, assert_close, parse, random_arguments, run_stock

import tilestep


def test_an_affine_layout_is_passed_with_its_strides():
    a, b = (np.random.default_rng(0).random(shape, "f") for shape in ((4, 8), (8, 4)))
    compiled, c = (
        tilestep.apply(INPUTS / "faults/affine_layout.mlir").compile(),
        np.zeros((4, 4), "f"),
    )
    compiled(a, b, c)
    assert_close(c, a @ b)
    assert compiled["main"].inputs[0].strides == (1, 4)


def test_a_layout_that_has_no_strides_is_refused():
    module = parse(
        "func.func @main(%a: memref<8xf32, affine_map<(i) -> (i floordiv 2 + (i mod 2) * 4)>>) { return }"
    )
    with pytest.raises(tilestep.InputError, match="is not one of strides"):
        tilestep.apply(module).compile()


def test_sizes_that_a_caller_knows_are_used():
    path = INPUTS / "faults/sizes_in_caller.mlir"
    result = tilestep.apply(path)
    assert ([x.problem for x in result.layers], result.skipped) == (
        ["conv 3x3 16->32 at 18x18"],
        [],
    )
    ours, theirs = (random_arguments(path.read_text()) for _ in range(2))
    result.compile()(*ours)
    run_stock(path.read_text(), *theirs)
    assert_close(ours[2], theirs[2])


def test_sizes_pass_from_one_call_to_the_next():
    text = """
    !any = tensor<?x?xf32>
    func.func private @square(%x: !any) -> !any {
      %y = linalg.matmul ins(%x, %x : !any, !any) outs(%x : !any) -> !any
      return %y : !any
    }
    func.func private @twice(%x: !any) -> !any {
      %0 = call @square(%x) : (!any) -> !any
      %1 = call @square(%0) : (!any) -> !any
      return %1 : !any
    }
    func.func @main(%x: tensor<8x8xf32>) -> !any {
      %0 = tensor.cast %x : tensor<8x8xf32> to !any
      %1 = call @twice(%0) : (!any) -> !any
      return %1 : !any
    }"""
    result, (x,) = tilestep.apply(parse(text)), random_arguments(text)
    assert (len(result.layers), result.skipped) == (1, [])
    y = x @ x + x
    assert_close(result.compile()(x), y @ y + y)


def test_a_slice_between_dynamic_strides_is_returned_without_gaps():
    module = parse("""func.func @main(%x: tensor<?x?xf32>, %n: index) -> (tensor<2x?xf32>, tensor<?x?xf32>) {
      %y = math.absf %x : tensor<?x?xf32>
      %part = tensor.extract_slice %y[0, 0] [2, %n] [1, 1] : tensor<?x?xf32> to tensor<2x?xf32>
      return %part, %y : tensor<2x?xf32>, tensor<?x?xf32>
    }""")
    compiled = tilestep.apply(module).compile()
    x = np.arange(12, dtype="f").reshape(3, 4)
    assert [each.tolist() for each in compiled(x, 3)] == [x[:2, :3].tolist(), x.tolist()]


def test_cpp_written_against_signed_bytes_still_compiles(tmp_path):
    tilestep.apply(parse_model("g (uint8[2] x) => (y) {y = Add(x, x)}")).save(tmp_path / "twice.so")
    (tmp_path / "main.cpp").write_text("""#include "twice.h"
        int main() {
          int8_t old[2] = {1, 2}, old_sums[2];
          uint8_t now[2] = {100, 2}, sums[2];
          return twice_run(old, old_sums) || twice_run(now, sums) || old_sums[1] + sums[0] != 204;
        }""")
    subprocess.run(
        ["c++", "-Wall", "-Werror", "main.cpp", "twice.so", RPATH], cwd=tmp_path, check=True
    )
    assert subprocess.run(["./a.out"], cwd=tmp_path, check=False).returncode == 0
