"""A library is compared with the user's own file: it must fail on a wrong one, and only on that."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx_support import parse_model, with_constants
from support import cli

import tilestep
from tilestep.passes.onnx.check import memory
from tilestep.passes.onnx.language.broadcasting import pointwise
from tilestep.passes.onnx.language.scalars import equal, where
from tilestep.passes.onnx.module import import_onnx  # noqa: F401  (it fills the table)
from tilestep.passes.onnx.node import OPERATORS
from tilestep.passes.rewrites import scales


def network(size="8,8", element="float"):
    model = parse_model(f"""g ({element}[N,4,{size}] x) => (y) {{
        [first] a = Conv<pads=[1,1,1,1]>(x, w)  [bend] b = Tanh(a)
        [second] c = Conv<pads=[1,1,1,1]>(b, w)  [double] y = Add(c, c)}}""")
    weights = np.random.default_rng(0).normal(0, 0.3, (4, 4, 3, 3))
    return with_constants(model, w=weights.astype("e" if element == "float16" else "f"))


def spoil(monkeypatch, name, change):
    right = OPERATORS["", name]

    def wrong(node):
        return pointwise(change, right(node))

    monkeypatch.setitem(OPERATORS, ("", name), wrong)


@pytest.mark.parametrize(("element", "factor"), [("float", 1.01), ("float16", 1.05)])
def test_a_wrong_operator_is_named_and_nothing_is_written(element, factor, monkeypatch, tmp_path):
    spoil(monkeypatch, "Tanh", lambda value: value * factor)
    with pytest.raises(tilestep.TilestepError, match=r"first node that differs is 'bend' \(Tanh\)"):
        tilestep.apply(network(element=element)).save(tmp_path / "net.so")
    assert not list(tmp_path.glob("net.*"))


@pytest.mark.parametrize("wrong_at", ["1x4x9x7", "2x4x37x45"])
def test_the_named_sizes_and_the_others_are_both_checked(wrong_at, monkeypatch):
    right, width = OPERATORS["", "Tanh"], int(wrong_at.split("x")[-1])

    def wrong(node):
        return pointwise(lambda v: where(equal(node[0].shape[3], width), -v, v), right(node))

    monkeypatch.setitem(OPERATORS, ("", "Tanh"), wrong)
    with pytest.raises(tilestep.TilestepError, match=f"at {wrong_at} .*'bend'"):
        tilestep.apply(network("H,W"), shapes="1x4x9x7").compile()


def test_a_fault_that_only_fusion_has_is_refused(monkeypatch):
    """Where every value is a result, nothing is fused, and each node is right."""

    def swapped(node):
        steps = node.problem.epilogue
        bent = [replace(s, op="math.erf") if s.op == "math.tanh" else s for s in steps]
        return replace(node, problem=replace(node.problem, epilogue=tuple(bent)))

    monkeypatch.setattr(scales, "_folded", swapped)
    with pytest.raises(tilestep.TilestepError, match="though each node agrees by itself"):
        tilestep.apply(network()).compile()


def test_the_output_says_what_was_compared(tmp_path):
    onnx.save(network("H,W"), tmp_path / "net.onnx")
    done = cli("apply", tmp_path / "net.onnx", "-o", tmp_path / "net.so")
    assert done.returncode == 0, done.stderr
    assert "of ONNX Runtime" in done.stdout
    assert "on random inputs of 2x4x37x45 and 1x4x21x18" in done.stdout


def test_sizes_are_found_that_the_model_takes():
    """Its channels are dynamic in name alone, and its skip connection needs even sizes."""
    model = parse_model("""g (float[N,C,H,W] x) => (y) <float[4] twice = {1, 1, 2, 2}> {
        a = Conv<strides=[2,2]>(x, w)  b = Resize(a, , twice)  y = Concat<axis=1>(b, x)}""")
    result = tilestep.apply(with_constants(model, w=np.ones((2, 5, 1, 1), "f")))
    result.compile()
    assert result.proof.shapes == ("2x5x64x96", "1x5x96x32")


def test_onnx_reference_stands_in_where_onnx_runtime_cannot_run():
    model = parse_model(
        'g (double[1,1,5,5] x, double[2,1,2,2] w) => (y) {c = Conv<dilations=[2,2], auto_pad="SAME_UPPER">(x, w)  y = Erf(c)}'
    )
    result = tilestep.apply(model)
    result.compile()
    assert result.proof.against.startswith("onnx.reference")


def test_it_says_why_nothing_could_be_compared():
    model = parse_model("g (float[2,6] x, int64[2] s) => (y) {y = Reshape<allowzero=1>(x, s)}")
    result = tilestep.apply(model)
    with pytest.warns(UserWarning, match="not checked, as nothing could run it .*Reshape"):
        compiled = result.compile()
    assert result.proof is None
    assert compiled(np.ones((2, 6), "f"), np.array([-1, 4])).shape == (3, 4)


def quantised_chain(layers):
    """Its full-range weights also saturate ONNX Runtime's sums on a CPU without VNNI."""
    rng = np.random.default_rng(0)
    lines = [
        f"q{i + 1} = QLinearConv<pads=[1,1,1,1]>(q{i}, s, z, w, t, o, s, z)" for i in range(layers)
    ]
    model = parse_model(f"""g (float[1,16,12,12] x) => (q{layers})
        <float s = {{0.011}}, uint8 z = {{128}}, float t = {{0.0013}}, int8 o = {{0}}> {{
        c = Conv<pads=[1,1,1,1]>(x, v)  q0 = QuantizeLinear(c, s, z)  {"  ".join(lines)}}}""")
    v = rng.normal(0, 0.1, (16, 16, 3, 3)).astype("f")
    return with_constants(model, v=v, w=rng.integers(-127, 128, (16, 16, 3, 3)).astype("i1"))


def test_a_right_int8_model_is_not_refused_and_a_wrong_one_is(monkeypatch):
    tilestep.apply(quantised_chain(4)).compile()
    spoil(monkeypatch, "QLinearConv", lambda value: value + 2)
    with pytest.raises(tilestep.TilestepError, match=r"'QLinearConv_2' \(QLinearConv\)"):
        tilestep.apply(quantised_chain(4)).compile()


@pytest.mark.parametrize(
    "node",
    [
        "com.microsoft.QGemm(x, s, z, w, s, o, , t, z)",
        "QLinearMatMul(x, s, z, w, s, o, t, z)",
        "MatMulInteger(x, w)",
    ],
)
@pytest.mark.parametrize("element", ["uint8", "int8"])
def test_sums_that_saturate_in_onnx_runtime_are_no_cause_for_refusal(node, element):
    model = parse_model(f"""g ({element}[4,64] x) => (y)
        <float s = {{0.01}}, float t = {{0.3}}, {element} z = {{100}}, int8 o = {{0}}> {{y = {node}}}""")
    weights = np.random.default_rng(0).choice(np.int8([-127, 127]), (64, 8))
    result = tilestep.apply(with_constants(model, w=weights))
    result.compile()
    assert result.proof is not None


def test_rounding_that_grows_is_accepted_and_reported():
    """The two sums differ in their last digits, and the sine makes those the first."""
    model = parse_model("g (float[8,3000] x) => (y) {a = MatMul(x, w)  y = Sin(a)}")
    weights = np.random.default_rng(0).normal(0, 2000, (3000, 16)).astype("f")
    result = tilestep.apply(with_constants(model, w=weights))
    result.compile()
    assert result.proof.by_node
    assert result.proof.error > 0.01


def test_a_guessed_size_that_takes_too_much_memory_gives_way_to_a_smaller_one(monkeypatch):
    monkeypatch.setattr(memory, "_ROOM", 64 << 20)
    result = tilestep.apply(
        parse_model("""g (float[n,4,h,w] x) => (y) {a = Flatten<axis=0>(x)
        b = Transpose(a)  c = Mul(a, b)  y = ReduceMax(c)}""")
    )
    result.compile()
    assert result.proof.shapes[0] == "1x4x21x18"  # and not 2x4x37x45, which takes 700 MB
