"""Whole models from ONNX and from torch-mlir, against ONNX Runtime and the stock lowering."""

import re
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import INPUTS, ROOT, assert_close, cli

import tilestep
from tilestep.passes.mlir.reader.access import operations_in
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of

sys.path.append(str(ROOT / "benchmarks"))
import networks


class Builder:
    """Arrays among a node's inputs become initialisers; a tuple is the shape of a random one."""

    def __init__(self, **inputs):
        self.inputs, self.nodes, self.constants = inputs, [], []
        self.rng = np.random.default_rng(0)

    def __call__(self, kind, *inputs, **attributes):
        names = []
        for given in inputs:
            if isinstance(given, tuple):
                given = (
                    self.rng.uniform(0.2, 1, given)
                    if len(given) == 1
                    else self.rng.normal(0, 0.3, given)
                )
                given = given.astype(np.float32)
            if not isinstance(given, str):
                self.constants.append(
                    numpy_helper.from_array(np.asarray(given), f"c{len(self.constants)}")
                )
            names.append(given if isinstance(given, str) else self.constants[-1].name)
        name = f"{kind.lower()}{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def model(self, *outputs, opset=17):
        values = [
            helper.make_tensor_value_info(n, TensorProto.FLOAT, s) for n, s in self.inputs.items()
        ]
        results = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
            for name in outputs or [self.nodes[-1].name]
        ]
        graph = helper.make_graph(self.nodes, "test", values, results, self.constants)
        model = helper.make_model(
            graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]
        )
        return onnx.shape_inference.infer_shapes(model)


def assert_matches_onnx_runtime(model, compiled, dynamic=2):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    rng = np.random.default_rng(1)
    feeds = {
        value.name: rng.standard_normal(
            [n if isinstance(n, int) else dynamic for n in value.shape], np.float32
        )
        for value in session.get_inputs()
    }
    actual = compiled(**feeds)
    for ours, theirs in zip(
        actual if isinstance(actual, tuple) else [actual], session.run(None, feeds), strict=True
    ):
        assert_close(ours, theirs)


def left_over(model):
    """The ops on tensors that no kernel has taken."""
    network = network_of(read_input(model, Options()), Options(), True)
    taken = network.reading.obsolete
    names = (op.name for op in operations_in(network.module) if op not in taken)
    return network, {
        name for name in names if name.startswith(("linalg.", "tensor.")) and name != "tensor.empty"
    }


@pytest.mark.parametrize(
    ("name", "threads", "distinct"), [("resnet18", 1, 18), ("mobilenetv2", 2, 32)]
)
def test_a_whole_network(name, threads, distinct, tmp_path):
    model = networks.with_random_weights(name)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights.bin")
    result = tilestep.apply(tmp_path / "model.onnx", threads=threads)
    result.save(tmp_path / "model.so")
    assert (len(result.layers), result.skipped) == (distinct, [])
    assert result.proof.error < 1e-4
    assert_matches_onnx_runtime(
        networks.with_random_weights(name), tilestep.load(tmp_path / "model.so")
    )


def test_a_network_whose_weights_are_arguments_matches_its_stock_lowering():
    result = tilestep.apply(INPUTS / "torch_resnet18_args.mlir")
    result.compile()
    assert sum(layer.count for layer in result.layers if layer.problem.startswith("conv")) == 20
    assert 0 < result.proof.error < 1e-4


def small_network(batch=1, size=12):
    add = Builder(x=[batch, 3, size, size])
    x = add("Conv", "x", (16, 3, 3, 3), (16,), pads=[1] * 4)
    x = add("Relu", add("BatchNormalization", x, (16,), (16,), (16,), (16,)))
    x = add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    x = add("Add", add("Conv", x, (16, 1, 3, 3), group=16, pads=[1] * 4), x)
    add("Gemm", add("Flatten", add("GlobalAveragePool", x)), (10, 16), (10,), transB=1)
    return add


def test_tuning_a_model_prints_its_layers_worst_first_and_its_proof(tmp_path):
    onnx.save(model := small_network().model(), tmp_path / "net.onnx")
    done = cli("tune", tmp_path / "net.onnx", "--trials", 3, "-o", tmp_path / "net.so")
    assert done.returncode == 0, done.stderr
    found = (re.search(r"([\d.]+) ([um])s", line) for line in done.stdout.splitlines()[2:7])
    times = [float(each[1]) * {"u": 1, "m": 1000}[each[2]] for each in found]
    assert times == sorted(times, reverse=True)
    assert "whole module:" in done.stdout
    assert_matches_onnx_runtime(model, tilestep.load(tmp_path / "net.so"))


def test_batch_norm_is_folded_and_channels_lie_last_between_kernels():
    network, left = left_over(small_network().model())
    stem, pool = (site.task.problem for site in network.sites[:2])
    assert left == set()
    assert [step.op for step in stem.epilogue if step.args] == [
        "arith.addf",
        "arith.cmpf",
        "arith.select",
    ]
    assert (stem.image.stride("w"), stem.output.stride("k"), pool.image.stride("g")) == (1, 1, 1)


def test_a_dynamic_batch():
    model = small_network(batch="N").model()
    result = tilestep.apply(model)
    assert (len(result.layers), result.skipped) == (5, [])
    for batch in (1, 3):
        assert_matches_onnx_runtime(model, result.compile(), batch)


def test_a_dynamic_size_with_a_typical_shape():
    model = small_network(size="S").model()
    result = tilestep.apply(model, shapes="x=1x3x12x12")
    assert "conv 3x3 3->16 at 12x12" in [layer.problem for layer in result.layers]
    for size in (12, 8):
        assert_matches_onnx_runtime(model, result.compile(), size)


def test_an_old_opset_with_initialisers_as_inputs_and_several_inputs_and_outputs():
    add = Builder(a=[1, 4, 8, 8], b=[1, 8, 6, 6])
    y = add("Conv", "a", (8, 4, 3, 3), (8,))
    model = add.model(y, add("Clip", add("Mul", y, "b"), min=0.0, max=1.0), opset=8)
    model.graph.input.extend(
        helper.make_tensor_value_info(c.name, c.data_type, c.dims) for c in add.constants
    )
    model.ir_version = 3
    assert_matches_onnx_runtime(model, tilestep.apply(model).compile())


def concatenation(add, x):
    branches = [add("Conv", x, (n, 16, 1, 1)) for n in (5, 16)]
    return add("Concat", *branches, x, branches[0], axis=1), 42


def channel_shuffle(add, x):
    x = add("Transpose", add("Reshape", x, np.array([1, 2, 8, 9, 9])), perm=[0, 2, 1, 3, 4])
    return add("Reshape", x, np.array([1, 16, 9, 9])), 16


def squeeze_and_excite(add, x):
    gate = add("Sigmoid", add("Conv", add("GlobalAveragePool", x), (16, 16, 1, 1)))
    return add("Mul", add("HardSwish", x), gate), 16


def resize(mode):
    return lambda add, x: (add("Resize", x, "", np.array([1, 1, 2, 1.5], "f"), mode=mode), 16)


BETWEEN = {
    "concatenation": concatenation,
    "channel shuffle": channel_shuffle,
    "squeeze and excite": squeeze_and_excite,
    "nearest resize": resize("nearest"),
    "linear resize": resize("linear"),
    "average pool": lambda add, x: (add("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4), 16),
    "ceiling pool": lambda add, x: (
        add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        16,
    ),
    "slice": lambda add, x: (add("Slice", x, *(np.array([n]) for n in (3, 14, 1, 2))), 6),
    "transcendentals": lambda add, x: (add("Add", add("Tanh", x), add("Erf", add("Exp", x))), 16),
    "softmax": lambda add, x: (add("Softmax", x, axis=1), 16),
    "other ops": lambda add, x: (
        add("Sin", add("Pad", x, np.array([0, 0, 1, 1] * 2), mode="reflect")),
        16,
    ),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_what_lies_between_convolutions(name):
    add = Builder(x=[1, 4, 9, 9])
    x, channels = BETWEEN[name](add, add("Conv", "x", (16, 4, 1, 1)))
    add("Conv", x, (8, channels, 3, 3))
    model = add.model()
    assert_matches_onnx_runtime(model, tilestep.apply(model, threads=2).compile())
    if name not in ("softmax", "other ops"):
        assert left_over(model)[1] == set()


def test_kernels_write_straight_into_a_concatenation():
    add = Builder(x=[1, 16, 9, 9])
    add("Conv", concatenation(add, "x")[0], (8, 42, 1, 1))
    network, _ = left_over(add.model())
    assert [site.task.problem.output.stride("w") for site in network.sites[:2]] == [42, 42]


def test_weights_that_are_broadcast_over_a_batch_are_kept_once():
    add = Builder(x=[2, 5, 7, 16])
    add("MatMul", "x", (16, 24))
    network, _ = left_over(model := add.model())
    assert network.sites[0].task.problem.weight_bytes == 16 * 24 * 4
    assert_matches_onnx_runtime(model, tilestep.apply(model).compile())


def test_dilation_with_same_upper():
    add = Builder(x=[1, 2, 16, 16])
    add("Conv", "x", (4, 2, 3, 3), dilations=[2, 2], auto_pad="SAME_UPPER")
    explicit = Builder(x=[1, 2, 16, 16])
    explicit("Conv", "x", (4, 2, 3, 3), dilations=[2, 2], pads=[2] * 4)
    assert_matches_onnx_runtime(explicit.model(), tilestep.apply(add.model()).compile())


def test_a_depthwise_transposed_convolution_with_a_bias_and_uneven_pads():
    add = Builder(x=[1, 20, 5, 5])
    add("ConvTranspose", "x", (20, 1, 4, 4), (20,), group=20, strides=[2, 2], pads=[1, 0, 2, 1])
    assert_matches_onnx_runtime(add.model(), tilestep.apply(add.model()).compile())


def test_pads_in_onnx_order():
    add = Builder(x=[1, 2, 7, 7])
    add("Conv", "x", (4, 2, 3, 3), pads=[0, 1, 2, 3])
    assert_matches_onnx_runtime(add.model(), tilestep.apply(add.model()).compile())


def test_a_full_addend_is_not_taken_for_a_bias():
    add = Builder(x=[1, 8, 5, 5])
    add("Add", add("Conv", "x", (8, 4, 1, 1), group=2), (1, 8, 5, 5))
    assert_matches_onnx_runtime(add.model(), tilestep.apply(add.model()).compile())


def backend_cases():
    """Importing a module of the suite registers its cases, beside those of other tests."""
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import conv, convtranspose  # noqa: F401

    return [
        case
        for case in node._NodeTestCases
        if {each.op_type for each in case.model.graph.node} <= {"Conv", "ConvTranspose"}
    ]


def test_the_convolutions_of_onnxs_backend_suite():
    cases = backend_cases()
    assert len(cases) >= 15
    for case in cases:
        result = tilestep.apply(case.model)
        assert result.layers, case.name
        for inputs, (expected,) in case.data_sets:
            np.testing.assert_allclose(
                result.compile()(*inputs), expected, case.rtol, 1e-3, err_msg=case.name
            )


def test_damaged_files_get_their_cause_named(tmp_path):
    model = small_network().model()
    data = model.SerializeToString()
    (tmp_path / "cut.onnx").write_bytes(data[: len(data) // 2])
    (tmp_path / "pointer.onnx").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    )
    onnx.save(model, tmp_path / "alone.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "weights.bin").unlink()
    for name, cause in (
        ("cut", "truncated"),
        ("pointer", "Git LFS pointer"),
        ("alone", "weights.bin is missing"),
    ):
        with pytest.raises(tilestep.InputError, match=f"{name}.onnx: .*{cause}"):
            tilestep.apply(tmp_path / f"{name}.onnx")


def test_an_operator_that_cannot_be_imported_is_named_with_its_node():
    add = Builder(x=[1, 4, 4, 4])
    add("Mystery", add("Relu", "x"), domain="com.example")
    model = Builder(x=[1, 4, 4, 4]).model("x")
    model.graph.node.extend(add.nodes)
    model.graph.output[0].name = "mystery1"
    model.opset_import.append(helper.make_opsetid("com.example", 1))
    with pytest.raises(tilestep.InputError, match="operator Mystery of node 'mystery1'"):
        tilestep.apply(model)
