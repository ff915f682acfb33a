"""Loops that no kernel took, on several threads."""

import os

import numpy as np
import pytest
from onnx_support import assert_same, parse_model, session_of
from support import parse

import tilestep

RNG = np.random.default_rng(0)


def test_independent_trips_are_shared_and_the_others_keep_their_order(tmp_path):
    """Each scatter's rivals for an element lie along another axis, and the last of them wins."""
    model = parse_model("""g (float[A,B,C] x, int64[A,B,C] i) => (t, sums, first, last)
        <int64 two = {2}> { t = Trilu(x)  sums = CumSum(x, two)
        first = ScatterElements<axis=0>(x, i, x)  last = ScatterElements<axis=2>(x, i, x) }""")
    feeds = {"x": np.ones((2, 2, 2), "f"), "i": np.ones((2, 2, 2), "i8")}
    tilestep.apply(model, inputs=[feeds]).save(tmp_path / "a.so")
    compiled, session = tilestep.load(tmp_path / "a.so", threads=3), session_of(model)
    before = set(os.listdir("/proc/self/task"))
    for shape, helpers in (((2, 3, 4), 0), ((0, 3, 4), 0), ((70, 9, 65), 2), ((2, 1, 30001), 2)):
        feeds = {"x": RNG.standard_normal(shape, "f"), "i": RNG.integers(0, 2, shape)}
        assert_same(compiled(**feeds), session.run(None, feeds), 1e-5)
        assert len(set(os.listdir("/proc/self/task")) - before) == helpers


def quotients(kind):
    result = f"-> {kind}<?xi32>" * (kind == "tensor")
    return parse(f"""func.func @main(%a: {kind}<?xi32>, %b: {kind}<?xi32>) {result} {{
      {"%c =" if result else ""} linalg.generic {{iterator_types = ["parallel"],
          indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>]}}
          ins(%a : {kind}<?xi32>) outs(%b : {kind}<?xi32>) {{
        ^bb0(%x: i32, %y: i32):
          %z = arith.divsi %x, %y : i32
          linalg.yield %z : i32
      }} {result}
      return {"%c : tensor<?xi32>" if result else ""}
    }}""")


@pytest.mark.filterwarnings("ignore:.*checked")
def test_any_thread_can_fail_the_call():
    compiled, count = tilestep.apply(quotients("tensor"), threads=3).compile(), 90_000
    a = np.arange(count, dtype="i")
    for place in (0, count // 2, count - 1):
        with pytest.raises(tilestep.InputError, match="divided by zero"):
            compiled(a, np.int32(a != place))
    np.testing.assert_array_equal(compiled(a, np.full(count, 7, "i")), a // 7)


@pytest.mark.filterwarnings("ignore:.*checked")
def test_memrefs_may_overlap_so_their_loops_stay_in_order():
    compiled, chain = tilestep.apply(quotients("memref"), threads=3).compile(), np.ones(90_000, "i")
    chain[0] = 5
    compiled(chain[:-1], chain[1:])
    assert (chain == 5).all()


def test_columns_and_slices_are_shared(tmp_path):
    """Of the updates that name one slice, the last wins. Long columns are summed in f64."""
    model = parse_model("""g (float[A,B,C] x, int64[N,2] at, float[N,C] new) => (sums, a, b, c)
        <int64 zero = {0}> { sums = CumSum<reverse=1, exclusive=1>(x, zero)  c = GatherND(x, at)
        a = ScatterND(x, at, new)  b = ScatterND<reduction="add">(x, at, new) }""")

    def draw(shape, count):
        x, new = (RNG.integers(0, 99, each).astype("f") for each in (shape, (count, shape[2])))
        return {"x": x, "at": RNG.integers(-2, 2, (count, 2)), "new": new}

    compiled = tilestep.apply(model, inputs=[draw((2, 2, 2), 2)], threads=3).compile()
    for shape, count in (((2, 3, 0), 2), ((2, 2, 1), 0), ((3, 2, 9001), 9), ((5000, 2, 3), 9)):
        x, at, new = draw(shape, count).values()
        x[-1] += 2**24 * (len(x) > 3)
        sums, replaced, added = np.cumsum(x[::-1], 0, "d")[::-1] - x, x.copy(), x.copy()
        for place, row in zip(map(tuple, at), new, strict=True):
            replaced[place], added[place] = row, added[place] + np.float64(row)
        results = compiled(x, at, new)
        np.testing.assert_array_equal(results[0], np.float32(sums))
        assert_same(results[1:], [replaced, added, x[tuple(at.T)]], 1e-6)
    with pytest.raises(tilestep.InputError, match="out of range"):
        compiled(x, at * 0 + [0, 2], new)
