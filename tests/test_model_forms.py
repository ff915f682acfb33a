"""Small pieces of published models that were once refused or slow."""

import pytest
from onnx_support import check_model, parse_model, random_feeds, with_constants

import tilestep
from tilestep.passes.mlir.reader.bounds import every_op
from tilestep.schedules.space import Space


def with_weights(text, *names):
    model = parse_model(text)
    feeds = random_feeds(model, seed=2)
    return with_constants(model, **{name: feeds[name] for name in names})


def problems_of(model):
    return [task.problem for task in tilestep.apply(model).tasks]


def coded(kind, codes):
    return f"""g (float[2,21] x, uint8[{codes}] w, float[7] s) => (y) {{
        y = com.microsoft.MatMulBnb4<K=21, N=5, block_size=16, quant_type={kind}>(x, w, s) }}"""


@pytest.mark.parametrize("kind", [0, 1], ids=["fp4", "nf4"])
def test_weights_of_bitsandbytes(kind):
    check_model(with_weights(coded(kind, 53), "w", "s"))


def test_coded_weights_must_be_constant_and_complete():
    with pytest.raises(tilestep.InputError, match="fewer than its attributes say"):
        tilestep.apply(with_weights(coded(1, 52), "w", "s"))
    with pytest.raises(tilestep.InputError, match="must be constant"):
        tilestep.apply(with_weights(coded(1, 53), "s"))


def test_a_product_of_constants_is_computed_once():
    model = with_weights(
        """g (float[2,3,40] x, float[2,40,50] a, float[50,60] b, int8[30,90] p, uint8[90,40] q)
        => (y, z) { w = MatMul(a, b)  y = MatMul(x, w)  z = MatMulInteger(p, q) }""",
        *"abpq",
    )
    assert len(problems_of(model)) == 1
    check_model(model)


def test_a_reduction_after_a_layer_has_its_lanes_along_the_channels():
    model = with_weights(
        """g (float[1,3,40,5] x, float[16,3,1,1] w) => (y, z) <int64[1] last = {3}> {
        c = Conv(x, w)  y = ReduceMax(c, last)  e = Mul(c, c)  z = ReduceSum(e, last) }""",
        "w",
    )
    assert [problem.groups for problem in problems_of(model)] == [1, 16, 16]
    check_model(model)


def test_a_repeated_axis_keeps_its_place_in_a_concatenation():
    model = with_weights(
        """g (float[6,1,8] u, float[6,5,8] k, float[16,4] w) => (y) <int64[3] all = {6, 5, 8}> {
        q = Relu(u)  r = Expand(q, all)  c = Concat<axis=2>(r, k)  y = MatMul(c, w) }""",
        "w",
    )
    (problem,) = problems_of(model)
    assert sorted(problem.image.strides.values()) == [1, 16, 80]
    check_model(model)


@pytest.mark.filterwarnings("ignore:.*checked")
def test_a_region_is_placed_outside_the_loop_over_its_channels():
    """LLVM would not vectorise a loop that reads the boxes between its stores."""
    model = parse_model("""g (float[1,24,5,5] x, float[R,4] boxes, int64[R] images) => (y) {
        y = RoiAlign<sampling_ratio=2>(x, boxes, images) }""")
    module = tilestep.apply(model).lower()
    loops = [op for op in every_op(module) if op.name == "scf.for"]
    bodies = [{inner.name for inner in every_op(loop)[:-1]} for loop in loops]
    assert {"scf.for" in body for body in bodies if "math.floor" in body} == {True}


def test_a_negative_real_bin_has_the_phase_that_pytorch_gives_it():
    """Its export tells +π from -π by `imaginary > 0`. With -π, Kokoro is far too loud."""
    model = parse_model("g (float[40,20,1] x) => (y) { y = DFT<onesided=1>(x) }")
    (x,) = random_feeds(model).values()
    x[0] = 1  # its last bin is 0, and 0 / 0 would make the whole sound NaN
    imaginary = check_model(model)(x)[:, [0, 10], 1]
    assert ((imaginary > 0) & (imaginary < 1e-30)).all()


def test_a_number_for_each_sample_leaves_the_batch_outermost():
    model = with_weights(
        """g (float[4,6,8] x, float[4,1,1] s, float[8,5] w) => (y) {
        e = Exp(s)  t = Tanh(e)  u = Mul(x, t)  v = Add(u, t)  y = MatMul(v, w) }""",
        "w",
    )
    (problem,) = problems_of(model)
    assert problem.image.stride("c") == 1
    check_model(model)


def test_planes_that_share_the_sets_of_the_cache_are_copied():
    def schedule(side):
        text = f"""g (float[1,64,{side},{side}] x, float[64,32,3,3] w) => (y) {{
            y = ConvTranspose<strides = [2, 2]>(x, w) }}"""
        task = tilestep.apply(with_weights(text, "w"), target="avx2").tasks[0]
        return Space(task).first_guess().text

    assert "pack(image)" in schedule(64)
    assert "pack(image)" not in schedule(63)


@pytest.mark.parametrize("opset", [18, 19])
def test_a_window_larger_than_its_input_is_averaged_as_in_onnx_runtime(opset):
    model = parse_model("""g (float[2,3,2,2] x) => (y) {
        y = AveragePool<kernel_shape = [3, 3], strides = [2, 2], count_include_pad = 1>(x) }""")
    model.opset_import[0].version = opset
    check_model(model)
