"""A library whose weights lie in a file, and are folded and packed when it loads them."""

import json
import os
import pickle
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from external_differential import check_packing, check_rounding
from onnx_support import assert_same, parse_model, session_of, with_constants
from support import ROOT, cli, run_c

import tilestep
from tilestep.passes.loader.safetensors import encoded
from tilestep.passes.mlir.kernels.late_packing import PACKERS
from tilestep.schedules.elements import dtype_of

ODD_NAME = 'fc/"é\U0001f600"\n'
TEXT = """g (float[n,8,10,10] x) => (y, twice) {
    a = Conv<pads=[1,1,1,1]>(x, w)  b = BatchNormalization(a, gain, shift, mean, variance)
    c = Relu(b)  d = ConvTranspose(c, up)  e = Resize(d, , scales)  f = Reshape(e, shape)
    g = Gemm<transB=1>(f, fc, bias)  h = Mul(g, half)  y = LeakyRelu<alpha=0.25>(h)
    twice = Concat<axis=0>(bias, bias) }"""
IMAGE = np.random.default_rng(9).standard_normal((2, 8, 10, 10), np.float32)


def tensors_of(seed):
    rng = np.random.default_rng(seed)
    shapes = {"w": (20, 8, 3, 3), "up": (20, 3, 2, 2), ODD_NAME: (5, 3 * 11 * 22), "bias": (5,)}
    shapes |= dict.fromkeys(("gain", "shift", "mean", "variance"), (20,))
    found = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    found["variance"] **= 2
    fixed = {"scales": np.float32([1, 1, 1, 2]), "shape": np.int64([0, -1])}
    return found | fixed | {"half": np.array(0.5, "f")}


def model_of(tensors, text=TEXT):
    model = with_constants(parse_model(text), **tensors)
    next(node for node in model.graph.node if node.op_type == "Gemm").input[1] = ODD_NAME
    return model


def assert_has(model, tensors):
    assert_same(model(IMAGE), session_of(model_of(tensors)).run(None, {"x": IMAGE}))


def write(path, tensors):
    path.write_bytes(b"".join(encoded(tensors)))
    return path


OLD, NEW = tensors_of(0), tensors_of(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has net.so with its header and its weights, and the weights of a retrained model."""
    folder = tmp_path_factory.mktemp("external")
    onnx.save(model_of(OLD), folder / "old.onnx")
    onnx.save(model_of(NEW), folder / "new.onnx")
    options = "--weights", "external", "--shape", "2x8x10x10", "--db", "none.db"
    for words in (
        ("apply", "old.onnx", *options, "-o", "net.so"),
        ("weights", "new.onnx", "-o", "new.safetensors"),
    ):
        done = cli(*words, cwd=folder)
        assert done.returncode == 0, done.stderr
        assert "warning" not in done.stderr
    return folder


def test_the_loader_packs_as_the_compiler_does():
    found = {check_packing(seed) for seed in range(120)} | {*map(check_rounding, range(40))}
    assert found >= set(PACKERS) - {"strassen"}


def test_each_model_of_one_library_has_its_own_weights(folder):
    old = tilestep.load(folder / "net.so")
    new = tilestep.load(folder / "net.so", weights=folder / "new.safetensors")
    assert_has(old, OLD)
    assert_has(new, NEW)
    assert set(new.weight_names) == set(OLD) - {"scales", "shape", "half"}
    assert OLD["bias"].tobytes() not in (folder / "net.so").read_bytes()
    assert_has(pickle.loads(pickle.dumps(new)), NEW)
    new.load_weights({name: OLD[name] for name in new.weight_names})
    assert_has(new, OLD)
    with pytest.raises(TypeError, match="save it and its weights"):
        pickle.dumps(new)


def test_the_file_is_one_that_safetensors_reads_and_writes(folder, tmp_path):
    official = pytest.importorskip("safetensors.numpy")
    read = official.load_file(folder / "net.safetensors")
    assert read.keys() == OLD.keys()
    assert all(np.array_equal(read[name], OLD[name]) for name in OLD)
    official.save_file(NEW, tmp_path / "theirs")
    assert_has(tilestep.load(folder / "net.so", weights=tmp_path / "theirs"), NEW)


def test_layers_keep_the_problems_of_constant_weights():
    built_in, external = (
        tilestep.apply(model_of(OLD), weights=w) for w in ("constant", "external")
    )
    assert built_in.tasks == external.tasks


@pytest.mark.parametrize("algorithm", ["winograd", "paired_winograd"])
def test_scalings_are_chosen_again_for_new_weights(algorithm):
    """A loud channel of the image meets faint weights, but only in the new model."""
    graph = parse_model("g (float[1,32,12,12] x) => (y) { y = Conv<pads=[1,1,1,1]>(x, w) }")
    rng = np.random.default_rng(0)
    old, new, x = (rng.standard_normal(s, "f") for s in (*[(32, 32, 3, 3)] * 2, (1, 32, 12, 12)))
    new[:, :4] *= 1e-6
    x[:, :4] *= 1e6
    result = tilestep.apply(with_constants(graph, w=old), weights="external", algorithms=algorithm)
    if result.layers[0].algorithm != algorithm:
        pytest.skip(f"this CPU has no {algorithm}")
    model = pickle.loads(pickle.dumps(result.compile()))
    model.load_weights({"w": new})
    assert_same([model(x)], session_of(with_constants(graph, w=new)).run(None, {"x": x}))


@pytest.mark.parametrize("element", ["float16", "bfloat16"])
def test_weights_of_16_bits_and_in_constant_nodes(element):
    text = """g (float[3,8] x) => (y, all) {
        w = Constant<value = float[1] {0}>()  wide = Cast<to=1>(first)  a = MatMul(x, wide)
        b = CastLike(a, w)  c = MatMul(b, w)  y = Cast<to=1>(c)  all = Cast<to=1>(every) }"""
    dtype, rng = dtype_of({"float16": "f16", "bfloat16": "bf16"}[element]), np.random.default_rng(0)
    every = np.arange(1 << 16).astype("u2").view(dtype)
    every = every[np.isfinite(every.astype("f"))]
    old, new = (
        {name: rng.integers(-2, 3, (8, 8)).astype(dtype) for name in ("first", "w")} for _ in "12"
    )
    source = with_constants(parse_model(text), first=old["first"], every=np.ones_like(every))
    source.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(old["w"]))
    result = tilestep.apply(source, weights="external")
    assert all(task.problem.constant_weights for task in result.tasks)
    model = result.compile()
    model.load_weights(new | {"every": every})
    x = rng.integers(-1, 2, (3, 8)).astype("f")
    y, widened = model(x)
    assert np.array_equal(y, x @ new["first"].astype("f") @ new["w"].astype("f"))
    assert widened.tobytes() == every.astype("f").tobytes()


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"gain": None}, "'gain' is missing"),
        ({"shape": None}, "'shape' is missing"),
        ({"more": NEW["gain"]}, "no tensor 'more'"),
        (
            {"up": NEW["up"].reshape(3, 20, 2, 2)},
            r"'up' is F32 \[3,20,2,2\], and must be F32 \[20,3",
        ),
        ({"mean": NEW["mean"].view("i4")}, "'mean' is I32"),
        ({"w": NEW["w"] * np.float32(np.inf)}, "'w' holds a NaN or an infinity"),
        ({"bias": np.float32([0, 0, 0, 0, np.nan])}, "'bias' holds a NaN"),
        ({"variance": -NEW["variance"] - 1}, "'w' is not finite once"),
        ({"scales": np.float32([1, 1, 2, 1])}, "'scales' has changed"),
        ({"half": np.array(0.25, "f")}, "'half' has changed"),
    ],
)
def test_a_bad_tensor_is_named_and_the_old_weights_stay(folder, tmp_path, changes, complaint):
    model, tensors = tilestep.load(folder / "net.so"), NEW | changes
    with pytest.raises(tilestep.InputError, match=complaint):
        model.load_weights(
            write(tmp_path / "bad", {n: x for n, x in tensors.items() if x is not None})
        )
    assert_has(model, OLD)


def test_a_damaged_file_is_refused(folder, tmp_path):
    model, whole = tilestep.load(folder / "net.so"), (folder / "new.safetensors").read_bytes()
    (length,), path = struct.unpack_from("<Q", whole), tmp_path / "bad"
    header = whole[8 : 8 + length].rstrip()
    last = list(json.loads(header))[-1]
    path.write_bytes(whole[:-1])
    with pytest.raises(tilestep.InputError, match=f"'{last}' is cut short"):
        model.load_weights(path)
    for end in range(0, len(header), 7):
        for damaged in (whole[:end], struct.pack("<Q", end) + header[:end] + whole[8 + length :]):
            path.write_bytes(damaged)
            with pytest.raises(tilestep.InputError):
                model.load_weights(path)
    os.mkfifo(tmp_path / "pipe")
    for name, complaint in (("pipe", "no regular"), (".", "no regular"), ("none", "be opened")):
        with pytest.raises(tilestep.InputError, match=complaint):
            model.load_weights(tmp_path / name)
    assert_has(model, OLD)


def test_the_weights_of_another_structure_are_refused(folder, tmp_path):
    onnx.save(model_of(NEW, TEXT.replace("0.25", "0.5")), tmp_path / "other.onnx")
    assert cli("weights", "other.onnx", "-o", "other.safetensors", cwd=tmp_path).returncode == 0
    with pytest.raises(tilestep.InputError, match="other nodes or attributes"):
        tilestep.load(folder / "net.so", weights=tmp_path / "other.safetensors")


def test_a_call_sees_one_set_of_weights_while_others_are_loaded(folder):
    model, paths = tilestep.load(folder / "net.so"), ["new.safetensors", "net.safetensors"]
    answers = {
        tilestep.load(folder / "net.so", weights=folder / p)(IMAGE)[0].tobytes() for p in paths
    }

    def work(number):
        if number % 4 == 0:
            model.load_weights(folder / paths[number // 4 % 2])
        return {model(IMAGE)[0].tobytes() for _ in range(5)}

    def mapped_pages():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[0])

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(work, range(400))) == answers
    before = mapped_pages()
    for number in range(0, 800, 4):
        work(number)
    assert mapped_pages() - before < 200  # each set of weights takes several pages


def test_from_c(folder, tmp_path):
    for name in ("net.so", "net.h", "net.safetensors", "new.safetensors"):
        shutil.copy(folder / name, tmp_path)
    printed = run_c(
        """#include <unistd.h>
        #include "net.h"
        static float x[800], y[5], twice[10];
        static int run(void) {
          int64_t shape[2];
          return net_run_into(x, 1, y, 5, shape, twice);
        }
        int main(void) {
          CHECK(!rename("net.safetensors", "away") && run() == TILESTEP_BAD_WEIGHTS);
          CHECK(strstr(net_last_error(), "net.safetensors: it cannot be opened"));
          CHECK(!rename("away", "net.safetensors") && !run() && !*net_last_error());
          printf("%.9g ", twice[5]);
          CHECK(!net_load_weights("new.safetensors") && net_load_weights("net.h") && !run());
          printf("%.9g ", twice[5]);
          CHECK(!chdir("/") && !net_load_weights(NULL) && !run());
          printf("%.9g ", twice[5]);
        }""",
        tmp_path,
        "net.so",
    )
    assert list(map(np.float32, printed.split())) == [x["bias"][0] for x in (OLD, NEW, OLD)]


def test_what_cannot_have_external_weights_says_so(tmp_path):
    with pytest.raises(tilestep.InputError, match="is for ONNX"):
        tilestep.apply(ROOT / "examples" / "conv.mlir", weights="external")
    with pytest.raises(tilestep.InputError, match="cannot go with --precision"):
        tilestep.apply(model_of(OLD), weights="external", precision="bf16")
    with pytest.raises(tilestep.InputError, match="is for a library"):
        tilestep.apply(model_of(OLD), weights="external").save(tmp_path / "net.mlir")
    with pytest.raises(tilestep.InputError, match="built in"):
        tilestep.apply(parse_model("g (float x) => (y) { y = Relu(x) }")).compile().load_weights(
            NEW
        )


def test_a_checkpoint_of_the_same_name_is_not_replaced(folder, tmp_path):
    kept = write(tmp_path / "net.safetensors", NEW).read_bytes()
    done = cli("apply", folder / "old.onnx", "--weights", "external", "-o", tmp_path / "net.so")
    assert (done.returncode, "tilestep did not write" in done.stderr) == (2, True)
    assert (tmp_path / "net.safetensors").read_bytes() == kept
