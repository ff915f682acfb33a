"""Lowering a step at a time: the IR after each kind of decision, commits and rollbacks."""

import re
from random import Random

import numpy as np
import pytest
from generators import random_schedule
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    INPUTS,
    assert_close,
    filecheck,
    parse,
    random_arguments,
    run_stock,
    single_op,
    tensor,
    window,
)

import tilestep
from tilestep import Pack, RegisterTile, Tile, Unroll, Vectorize, Winograd
from tilestep.schedules.transaction import TransactionError

CONV = INPUTS / "tosa_conv2d_bias.mlir"
TILE = "vectorize(k,4) registers(w=2,k=8)"
CHECKS = {
    "tile(k,8)": """
        CHECK: scf.for {{.*}} step %c8
        CHECK:   linalg.conv_2d_nhwc_fhwc
        CHECK-SAME: -> tensor<1x14x14x8xf32>""",
    "tile(h,7) tile(c,4)": """
        CHECK: scf.for {{.*}} step %c7
        CHECK:   scf.for {{.*}} step %c4
        CHECK:     linalg.conv_2d_nhwc_fhwc {{.*}} : tensor<1x9x16x4xf32>, tensor<32x3x3x4xf32>""",
    "parallel(h=2)": """
        CHECK: scf.forall ({{.*}}) in (2)
        CHECK:   linalg.conv_2d_nhwc_fhwc {{.*}} -> tensor<1x7x14x32xf32>""",
    "vectorize(k,4)": """
        CHECK: call @tilestep_partial{{.*}} {tilestep.schedule = "vectorize(k,4)"}
        CHECK: scf.for {{.*}} step %c4
        CHECK:   linalg.conv_2d_nhwc_fhwc {{.*}} -> tensor<1x14x14x4xf32>""",
    "reorder(w,k,h)": """
        CHECK: scf.for {{.*}} to %c14
        CHECK:   tensor.extract_slice {{.*}} to tensor<1x14x1x32xf32>
        CHECK:   scf.for {{.*}} to %c32
        CHECK:     scf.for {{.*}} to %c14
        CHECK:       linalg.conv_2d_nhwc_fhwc {{.*}} -> tensor<1x1x1x1xf32>""",
    "unroll(c,4)": """
        CHECK: scf.for {{.*}} to %c16 step %c4
        CHECK-COUNT-4: linalg.conv_2d_nhwc_fhwc {{.*}} tensor<32x3x3x1xf32>
        CHECK: tilestep.loop = "unroll(c,4)\"""",
    "pack(image)": """
        CHECK: %[[COPY:.*]] = linalg.copy {{.*}} -> tensor<1x16x16x16xf32>
        CHECK: linalg.conv_2d_nhwc_fhwc {{.*}} ins(%[[COPY]],""",
    "vectorize(k,4) pack(weights)": """
        CHECK: linalg.transpose {{.*}} : tensor<3x3x16x32xf32>) permutation
        CHECK: linalg.generic {{.*}} tensor<3x3x16x4xf32>""",
    "winograd(4,4) tile(t,8)": """
        CHECK: tensor<6x6x16x1x1x16xf32>) attrs = {tilestep.stage = "input transform"}
        CHECK: tensor<6x6x1x1x16x32xf32>) attrs = {tilestep.stage = "filter transform"}
        CHECK: scf.for {{.*}} step %c8
        CHECK:   tensor<6x6x8x32xf32>) attrs = {tilestep.stage = "product"}
        CHECK: tensor<16x4x4x32xf32>) attrs = {tilestep.stage = "output transform"}""",
    TILE: """
        CHECK-NOT: linalg.conv
        CHECK-LABEL: func.func private @tilestep_register_tile
        CHECK: scf.for {{.*}} to %c16 {{.*}} -> (vector<4xf32>, vector<4xf32>, vector<4xf32>, vector<4xf32>)
        CHECK-COUNT-4: vector.fma
        CHECK: scf.yield""",
    f"{TILE} unroll(c,4)": """
        CHECK-LABEL: func.func private @tilestep_register_tile
        CHECK: scf.for {{.*}} to %c16 step %c4
        CHECK-COUNT-16: vector.fma""",
    f"{TILE} reorder(w,k,h)": """
        CHECK-LABEL: func.func private @tilestep_direct
        CHECK: scf.for {{.*}} to %c7
        CHECK-NEXT: scf.for {{.*}} to %c4
        CHECK-NEXT: scf.for {{.*}} to %c14""",
    f"{TILE} tile(k,16) reorder(h,w,k)": """
        CHECK-LABEL: func.func private @tilestep_direct
        CHECK: scf.for {{.*}} to %c4 step %c2
        CHECK: scf.for {{.*}} to %c14""",
    f"{TILE} pack(output)": """
        CHECK-LABEL: func.func private @tilestep_convolution
        CHECK: call @tilestep_direct
        CHECK: call @tilestep_elementwise""",
    f"{TILE} prefetch(weights)": """
        CHECK-LABEL: func.func private @tilestep_register_tile
        CHECK: memref.prefetch""",
    "winograd(4,4) vectorize(k,4) registers(t=2,k=8)": """
        CHECK-LABEL: func.func private @tilestep_staged
        CHECK: call @tilestep_transform_input
        CHECK: call @tilestep_register_tile
        CHECK: call @tilestep_transform_output""",
}


@pytest.mark.parametrize("schedule", CHECKS)
def test_the_ir_after_each_kind_of_decision(schedule, tmp_path):
    with tilestep.Lowering(CONV).transaction() as step:
        step.apply(schedule)
        filecheck(step.ir, CHECKS[schedule], tmp_path)


def test_matmul_shows_all_pixels_as_one_loop(tmp_path):
    text = single_op(
        "conv_2d_nhwc_hwcf", tensor(2, 3, 5, 6), tensor(1, 1, 6, 8), tensor(2, 3, 5, 8)
    )
    with tilestep.Lowering(parse(text)).transaction() as step:
        step.apply("matmul tile(w,10)")
        filecheck(step.ir, "CHECK: scf.for {{.*}} to %c30 step %c10", tmp_path)
        arguments = random_arguments(text)
        assert_close(run_stock(step.ir, *map(np.copy, arguments)), run_stock(text, *arguments))


def test_winograd_on_bytes_is_exact():
    text = single_op(
        "conv_2d_nhwc_hwcf",
        tensor(1, 9, 8, 32, element="i8"),
        tensor(3, 3, 32, 16, element="i8"),
        tensor(1, 7, 6, 16, element="i32"),
    )
    x, w, init = random_arguments(text)
    weights = f'%w = arith.constant dense<"0x{w.tobytes().hex()}"> : tensor<3x3x32x16xi8>'
    text = text.replace("%w: tensor<3x3x32x16xi8>, ", "").replace("%y =", f"{weights}\n%y =")
    with tilestep.Lowering(parse(text)).transaction() as step:
        try:
            step.apply("dot_winograd(2,2)")
        except tilestep.IllegalDecision as reason:
            pytest.skip(str(reason))
        assert "output transform" in step.ir
        assert_close(run_stock(step.ir, x, init.copy()), run_stock(text, x, init))


def test_an_index_with_a_constant_is_not_shifted_twice():
    text = """func.func @main(%x: tensor<12xf32>, %w: tensor<3xf32>, %o: tensor<8xf32>) -> tensor<8xf32> {
      %y = linalg.generic {iterator_types = ["parallel", "reduction"], indexing_maps = [
          affine_map<(i, j) -> (i + j + 2)>, affine_map<(i, j) -> (j)>, affine_map<(i, j) -> (i)>]}
          ins(%x, %w : tensor<12xf32>, tensor<3xf32>) outs(%o : tensor<8xf32>) {
        ^bb0(%a: f32, %b: f32, %c: f32):
          %term = arith.mulf %a, %b : f32
          %sum = arith.addf %c, %term : f32
          linalg.yield %sum : f32
      } -> tensor<8xf32>
      return %y : tensor<8xf32>
    }"""
    x, w, init = random_arguments(text)
    for schedule in ("tile(w,2)", "winograd(1,4)"):
        with tilestep.Lowering(parse(text)).transaction() as step:
            step.apply(schedule)
            assert_close(run_stock(step.ir, x, w, init.copy()), init + np.correlate(x[2:], w))


def test_the_final_ir_names_a_schedule_that_repeats_it():
    lowered = tilestep.apply(CONV).ir
    (schedule,) = re.findall(r'call @.*tilestep.schedule = "(.*?)"', lowered)
    with tilestep.Lowering(CONV).transaction() as step:
        step.apply(schedule)
        assert step.ir == lowered


def random_source(random):
    sizes = {"n": random.randint(1, 2), "c": random.choice([1, 3, 8]), "f": random.choice([2, 17])}
    image, weights = random.choice([("nhwc", "hwcf"), ("nhwc", "fhwc"), ("nchw", "fchw")])
    strides, dilations = ([random.choice([1, 1, 2]) for _ in "hw"] for _ in range(2))
    kernel, out = (
        {axis: random.choice(choices) for axis in "hw"} for choices in ([1, 3, 3], [4, 5, 9])
    )
    low, high = ({axis: random.randint(0, 1) for axis in "hw"} for _ in range(2))
    size = {
        a: (out[a] - 1) * s + (kernel[a] - 1) * d + 1 - low[a] - high[a]
        for a, s, d in zip("hw", strides, dilations, strict=True)
    }
    layouts = (image, size), (weights, kernel), (image.replace("c", "f"), out)
    return single_op(
        f"conv_2d_{image}_{weights}",
        *(tensor(*((sizes | spatial)[letter] for letter in layout)) for layout, spatial in layouts),
        attributes=window(strides, dilations),
        pads=[[pads.get(letter, 0) for letter in image] for pads in (low, high)],
    )


@settings(max_examples=12)
@given(st.integers(0, 1 << 32))
def test_every_prefix_is_right_and_rollback_restores_every_byte(seed):
    random = Random(seed)
    text = random_source(random)
    arguments = random_arguments(text)
    expected = run_stock(text, *(argument.copy() for argument in arguments))
    lowering = tilestep.Lowering(parse(text), threads=random.randint(1, 2))
    opened = []
    for decision in random_schedule(random, lowering.task):
        before = opened[-1][0].ir if opened else lowering.ir
        step = lowering.transaction()
        step.apply(decision)
        opened.append((step, before))
        assert_close(run_stock(step.ir, *(argument.copy() for argument in arguments)), expected)
    for step, before in reversed(opened):
        step.rollback()
        assert step.ir == before
    assert lowering.ir == str(parse(text))


def test_only_a_commit_changes_the_lowering():
    lowering = tilestep.Lowering(CONV)
    untouched = lowering.ir
    with lowering.transaction() as step:
        step.apply(Tile("k", 16))
        assert step.ir != untouched
    with pytest.raises(ZeroDivisionError), lowering.transaction() as step:
        step.apply(Tile("k", 16))
        step.commit()
        raise ZeroDivisionError
    assert lowering.ir == untouched
    with lowering.transaction() as step:
        step.apply(Tile("k", 16))
        step.commit()
    assert (str(lowering.schedule), lowering.ir) == ("tile(k,16)", step.ir)


def test_an_outer_rollback_undoes_an_inner_commit():
    lowering = tilestep.Lowering(CONV)
    with lowering.transaction() as outer:
        with outer.transaction() as inner:
            inner.apply(Tile("h", 2))
            with pytest.raises(TransactionError, match="still open"):
                outer.commit()
            inner.commit()
        assert str(outer.schedule) == "tile(h,2)"
    assert len(lowering.schedule) == 0
    with pytest.raises(TransactionError, match="has ended"):
        outer.apply(Tile("h", 2))


@pytest.mark.parametrize(
    ("decisions", "reason"),
    [
        ([Tile("x", 4)], "none of the axes"),
        ([Tile("k", 0)], "from 1 to its extent, 32"),
        ([Tile("k", 8), Tile("k", 16)], "does not fit inside"),
        ([Vectorize("c")], "vectors lie along"),
        ([Vectorize("k", 3)], "power of two"),
        ([Vectorize("k", 4), RegisterTile(k=6)], "whole vectors"),
        ([RegisterTile(h=4, w=14, k=32)], "registers and the CPU has"),
        ([Unroll("c", 2), Unroll("c", 4)], "has decided this already"),
        ([Winograd(8, 8)], "within the error bound"),
        ([Winograd(2, 2), Tile("h", 2)], "none of the axes"),
        ([tilestep.Matmul()], "needs a 1x1 filter"),
        ([Pack("bias")], "one of image, weights, output"),
        ([42], "is no decision"),
    ],
)
def test_an_illegal_decision_is_refused_with_the_reason(decisions, reason):
    with tilestep.Lowering(CONV).transaction() as step:
        step.apply(*decisions[:-1])
        before = step.ir
        with pytest.raises(tilestep.IllegalDecision, match=reason):
            step.apply(decisions[-1])
        assert step.ir == before


@pytest.mark.parametrize(
    "schedule", ["", TILE, f"{TILE} tile(h,2) tile(c,8)", "winograd(2,2) tile(t,7)"]
)
def test_a_measurement_is_verified_and_a_probe_is_not(schedule):
    with tilestep.Lowering(CONV) as lowering, lowering.transaction() as step:
        step.apply(schedule)
        probed, measured = step.probe(), step.measure()
    assert isinstance(probed, tilestep.Timed)
    assert not probed.verified
    assert 0 < measured.error < 1e-4
