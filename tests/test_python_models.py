"""What a Python program can do with a loaded model, and how little it needs for that."""

import os
import pickle
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest
from onnx_support import parse_model, with_constants

import tilestep
from tilestep.passes.loader.foreign import from_dlpack

X = np.arange(6, dtype="f").reshape(2, 3)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    text = """g (float[n,3] x) => (y, total, noise) {
        y = Mul(x, w)  total = ReduceSum<keepdims=0>(x)  noise = RandomUniform<shape=[2]>() }"""
    model = with_constants(parse_model(text), w=np.float32([1, 2, 3]))
    onnx.helper.set_model_props(model, {"labels": 'cat, "dog" */'})
    path = tmp_path_factory.mktemp("models") / "net.so"
    tilestep.apply(model, weights="external", db=path.with_name("none")).save(path)
    return path


@pytest.fixture
def copy(library, tmp_path):
    shutil.copy(library.with_suffix(".safetensors"), tmp_path)
    return Path(shutil.copy(library, tmp_path))


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


class Foreign:
    """It speaks only DLPack, and of that only the form before version 1."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self):
        return self.array.__dlpack__()


class Versioned(Foreign):
    def __dlpack__(self, **wishes):
        return self.array.__dlpack__(**wishes)


def test_a_model_describes_itself(library):
    model = tilestep.load(library)
    assert [(p.name, p.shape, p.dtype) for p in model.inputs] == [("x", (None, 3), np.float32)]
    assert [(p.name, p.shape) for p in model.outputs][:2] == [("y", (None, 3)), ("total", ())]
    assert model.metadata == {"labels": 'cat, "dog" */'}


def test_closing_unloads_the_library_but_keeps_its_results(copy):
    descriptors = len(os.listdir("/proc/self/fd"))
    with tilestep.load(copy, threads=2) as model:
        function, other, y = model["main"], tilestep.load(copy), model(X)[0]
    assert other(X)[1] == 15
    other.close()
    other.close()
    assert not is_mapped(copy)
    assert len(os.listdir("/proc/self/fd")) == descriptors
    assert np.array_equal(y, X * [1, 2, 3])
    for use in (lambda: model(X), lambda: function(X), lambda: model.seed(1)):
        with pytest.raises(tilestep.InputError, match="closed"):
            use()


def test_closing_waits_for_running_calls(copy):
    def call_until_closed(model):
        with pytest.raises(tilestep.InputError, match="closed"):
            while True:
                assert model(large)[1] == large.size

    large = np.ones((50_000, 3), "f")
    with ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            with tilestep.load(copy) as model:
                calls = [pool.submit(call_until_closed, model) for _ in range(3)]
                model(large)
            for call in calls:
                call.result()
    assert not is_mapped(copy)


def test_a_pickle_keeps_threads_and_seed_and_notices_another_file(copy):
    model = tilestep.load(copy, threads=3)
    model.seed(5)
    twin = pickle.loads(pickled := pickle.dumps(model))
    assert twin.threads == 3
    assert np.array_equal(twin(X)[2], model(X)[2])
    os.utime(copy.with_suffix(".safetensors"), (0, 0))
    with pytest.raises(tilestep.InputError, match="has changed since"):
        pickle.loads(pickled)


@pytest.mark.parametrize("kind", [Foreign, Versioned])
def test_dlpack_tensors_go_in_and_take_results(library, kind):
    model, out = tilestep.load(library), [kind(np.zeros_like(X)), kind(np.zeros((), "f")), None]
    y, total, _ = model(kind(np.asfortranarray(X)), out=out)
    assert (y, total) == (out[0], out[1])
    assert np.array_equal(y.array, X * [1, 2, 3])
    assert total.array == 15
    with pytest.raises(tilestep.InputError, match="overlaps"):
        model(kind(y.array), out={"y": y})
    y.array.flags.writeable = False
    with pytest.raises((TypeError, tilestep.InputError), match=r"out for y"):
        model(X, out={"y": y})


def test_a_view_keeps_its_dlpack_tensor_and_then_lets_it_go():
    array = X.copy()
    before = sys.getrefcount(array)
    view = from_dlpack(array)[1:, ::-1]
    assert sys.getrefcount(array) > before
    assert np.array_equal(view, X[1:, ::-1])
    del view
    assert sys.getrefcount(array) == before


def test_numpy_and_msgspec_are_all_that_a_library_needs(library, tmp_path):
    """As after `pip install --no-deps`, which `tests/installs` really does."""
    venv.create(tmp_path)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for package in (np, msgspec, tilestep):
        home = Path(package.__file__).parent
        for folder in (home, *home.parent.glob(f"{home.name}.libs")):
            (packages / folder.name).symlink_to(folder)
    code = """import importlib.util, pickle, sys, numpy, tilestep
assert not importlib.util.find_spec("mlir")
with pickle.loads(sys.stdin.buffer.read()) as model:
    model.load_weights({"w": numpy.float32([4, 5, 6])})
    print(model(numpy.ones((1, 3), "f"))[0], len(model.profile(numpy.ones((1, 3), "f"), seconds=0)) > 0)"""
    words, pickled = (
        [tmp_path / "bin" / "python", "-I", "-c", code],
        pickle.dumps(tilestep.load(library)),
    )
    assert subprocess.check_output(words, input=pickled) == b"[[4. 5. 6.]] True\n"
