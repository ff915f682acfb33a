"""What the TVM flow takes over, which options reach it, and how it names the rest."""

import ml_dtypes
import numpy as np
import pytest
import tvm
import tvm_differential
from tvm import relax, tirx, topi

from tilestep.passes.onnx.node import OPERATORS
from tilestep.passes.tvm.plain_ops import with_plain_ops
from tilestep.passes.tvm.regions import find_regions
from tilestep.plugin import tvm as flow

op, nn, const = relax.op, relax.op.nn, relax.const
RNG = np.random.default_rng(0)
FIRST, SECOND = RNG.standard_normal((2, 8, 8), np.float32)


def module_of(make, shape=(2, 8), element="float32"):
    builder, symbols = relax.BlockBuilder(), {n: tirx.Var(n, "int64") for n in ("n", "m")}
    x = relax.Var("x", relax.TensorType([symbols.get(n, n) for n in shape], element))
    with builder.function("main", [x]):
        with builder.dataflow():
            result = builder.emit_output(make(builder, x))
        builder.emit_func_output(result)
    return builder.get()


def built(module, **options):
    steps = flow.pipeline(measure=False, **options)
    executable = tvm.compile(module, tvm_differential.TARGET, relax_pipeline=steps)
    function = relax.VirtualMachine(executable, tvm.cpu())["main"]
    return lambda x: function(tvm.runtime.tensor(x)).numpy()


def two_regions(builder, x):
    """The second gets `n * m` rows, and needs `n` and `m` themselves."""
    n, m, _ = x.ty.shape
    rows = op.atan(op.reshape(op.matmul(x, const(FIRST)), [n * m, 8]))
    return op.reshape(op.matmul(rows, const(SECOND)), [m, n, 8])


@pytest.fixture
def given(monkeypatch):
    """The options of each region. Nothing is built."""
    found = []

    def note(options, measure):
        found.extend(options.values())
        raise RuntimeError("noted")

    def run(module, **options):
        found.clear()
        with pytest.raises(RuntimeError, match="noted"):
            flow.tune_pass(measure=False, **options)(module)
        return found

    monkeypatch.setattr(flow, "_programs", note)
    return run


def test_a_few_ops_of_each_kind_against_tvms_own_build():
    def cases(emit, x, n, w):
        yield next(tvm_differential.layers(emit, x, n, w))
        yield next(tvm_differential.quantised(emit, x, n, w))
        query = emit(
            nn.layer_norm(op.permute_dims(x, [0, 3, 1, 2]), *map(const, FIRST[:2, :6]), -1)
        )
        yield nn.attention(query, query, query, causal_mask="TopLeft")

    tvm_differential.compare(cases)


def test_regions_run_at_any_sizes():
    with pytest.warns(UserWarning, match="not tuned: atan"):
        run = built(module_of(two_regions, ("n", "m", 8)), shapes="2x3x8")
    for n, m in (2, 3), (1, 17), (0, 4):
        x = RNG.standard_normal((n, m, 8), np.float32)
        right = (np.arctan(x @ FIRST) @ SECOND).reshape(m, n, 8)
        np.testing.assert_allclose(run(x), right, atol=1e-4, strict=True)


def test_shapes_and_precision_reach_each_region(given):
    module = module_of(two_regions, ("n", "m", 8))
    first, second = given(module, shapes=["x=2x3x8", "?x5x8"], precision="bf16")
    assert first.shapes == ("input0=2x3x8", "input0=?x5x8")
    assert second.shapes == ("input0=6x8,input1=3,input2=2", "input0=5x8,input1=5,input2=1")
    assert first.precision == second.precision == "bf16"
    assert [own.shapes for own in given(module)] == [(), ("input0=128x8,input1=128,input2=1",)]


def test_a_later_region_gets_what_a_sample_leads_to(given):
    x = RNG.standard_normal((2, 3, 8), np.float32)
    first, second = given(module_of(two_regions, ("n", "m", 8)), inputs=[{"x": x}])
    assert first.shapes == second.shapes == ()
    np.testing.assert_array_equal(first.inputs[0].arrays["input0"], x)
    inner = np.arctan(x @ FIRST).reshape(6, 8)
    np.testing.assert_allclose(second.inputs[0].arrays["input0"], inner, atol=1e-5)


@pytest.mark.parametrize(
    "options, complaint",
    [
        ({"shapes": "y=2x2x8"}, "it names no input; the inputs are x"),
        ({"shapes": "2x3x8"}, "it makes n both 2 and 3"),
        ({"inputs": [{"y": np.ones(1)}]}, "'y' is none of the inputs"),
        ({"inputs": [{"x": np.ones((2, 2, 8))}]}, "'x' must be .*, not 2x2x8 of float64"),
    ],
)
def test_shapes_and_samples_that_do_not_fit(options, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        flow.tune_pass(measure=False, **options)(module_of(two_regions, ("n", "n", 8)))


@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats(kind):
    x, weights = FIRST.astype(kind), SECOND.astype(kind)
    filters = const(weights.reshape(8, 8, 1), name := np.dtype(kind).name)
    run = built(module_of(lambda _, x: nn.relu(nn.conv1d(x, filters)), ("n", 8, 8), name))
    right = np.maximum(weights.astype("f8") @ x.astype("f8"), 0).astype(kind)
    actual = run(x[None])[0]
    assert actual.dtype == kind
    np.testing.assert_allclose(actual.astype("f8"), right.astype("f8"), ml_dtypes.finfo(kind).eps)


def test_an_index_outside_its_table_fails_the_call():
    def embedded(_, x):
        return op.matmul(op.take(const(FIRST), x, 0), const(SECOND))

    run = built(module_of(embedded, ("n",), "int64"))
    np.testing.assert_allclose(run(np.array([7, 0])), FIRST[[7, 0]] @ SECOND, atol=1e-5)
    with pytest.raises(RuntimeError, match="a size or an index does not fit"):
        run(np.array([8]))


def test_weights_are_dequantised_in_the_region_that_multiplies_by_them():
    def make(builder, x):
        steps = const(np.ones((8, 8), "i1"))
        weights = builder.emit(op.dequantize(steps, const(0.5), const(0, "int8")))
        return op.matmul(op.atan(op.matmul(x, weights)), weights)

    regions = find_regions(module_of(make)["main"], {})
    assert [(len(each.inputs), len(each.outputs)) for each in regions] == [(1, 1), (1, 1)]


def test_a_region_spans_the_importers_loops_and_ops_that_need_nothing_of_it():
    def make(builder, x):
        y = builder.emit(op.matmul(x, const(FIRST)))
        y = builder.emit_te(topi.minimum, builder.emit_te(topi.maximum, y, 0.5), const(6.0))
        y = builder.emit_te(topi.nn.pad, y, [0, 1], [0, 2], 0.25)
        return op.matmul(y, const(np.ones((11, 8), "f4"))) + op.atan(x)

    module = with_plain_ops(module_of(make, ("n", 8)))
    (region,) = find_regions(module["main"], {})
    assert len(region.bindings) == 6
    assert 'pad_width=[0, 0, 1, 2], pad_value=0.25, pad_mode="constant"' in module["main"].script()


@pytest.mark.parametrize(
    "backend, reason", [("tvm", "takes only convolutions"), ("mlir", "its type is int16")]
)
def test_an_untuned_matrix_product_is_named(backend, reason):
    module = module_of(lambda _, x: op.matmul(x, const(np.ones((8, 8), "i2"))), element="int16")
    with pytest.warns(UserWarning, match=f"not tuned: matmul at gv: .*{reason}"):
        flow.tune_pass(measure=False, backend=backend)(module)


def test_an_op_that_the_importer_refuses_costs_no_other_its_place(monkeypatch):
    monkeypatch.delitem(OPERATORS, ("", "Erf"))
    module = module_of(lambda _, x: op.matmul(op.erf(op.matmul(x, const(FIRST))), const(SECOND)))
    regions = find_regions(module["main"], reasons := {})
    assert [len(each.bindings) for each in regions] == [1, 1]
    assert list(reasons.values()) == ["this operator is not supported"]
