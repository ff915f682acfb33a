"""Weights are held once on their way from an ONNX file to a library, and arrive unchanged."""

import pickle
import subprocess
from importlib.resources import files
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx_support import parse_model, with_constants

import tilestep
from tilestep.passes.loader.aligned import frozen_copy, is_aligned
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.measure.sharing import first_come
from tilestep.passes.mlir.library import gathering, link
from tilestep.passes.mlir.library.gathering import gathered
from tilestep.passes.onnx.file import OnnxFile

RNG = np.random.default_rng(0)
TABLE, MATRIX = (RNG.integers(-4, 5, shape).astype("f") for shape in ((301, 67), (67, 259)))
ROWS = np.array([300, 0, 17])
MODEL = with_constants(
    parse_model("g (int64[3] rows) => (y) { x = Gather(table, rows)  y = MatMul(x, matrix) }"),
    table=TABLE,
    matrix=MATRIX,
)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return tilestep.apply(MODEL, db=tmp_path_factory.mktemp("weights") / "none").program


def assert_right(model):
    assert np.array_equal(model(ROWS), TABLE[ROWS] @ MATRIX)


def test_a_file_holds_its_large_weights_once():
    file = OnnxFile.read("model", MODEL.SerializeToString, Path())
    assert len(file.data) < 1000
    for tensor, given in zip(file.model.graph.initializer, (TABLE, MATRIX), strict=True):
        assert np.array_equal(file.array(tensor), given)
        assert np.shares_memory(file.array(tensor), file.array(tensor))


def test_large_weights_that_are_cut_short_are_refused():
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    model.graph.initializer[0].raw_data = TABLE.tobytes()[:-4]
    with pytest.raises(tilestep.InputError, match="data of table is truncated"):
        tilestep.apply(model)


def test_a_program_runs_in_place_and_after_a_journey(program):
    assert all(map(is_aligned, program.data.values()))
    assert_right(program.load())
    assert_right(pickle.loads(pickle.dumps(program)).load())


@pytest.mark.parametrize("stripper", ["strip", str(files("llvm") / "bin" / "llvm-strip")])
def test_appended_weights_survive_the_tools_that_package_a_library(
    program, stripper, tmp_path, monkeypatch
):
    monkeypatch.delenv("CC", raising=False)
    library, _ = link.link(program, "net", tmp_path)
    subprocess.run([stripper, library, "-o", stripped := tmp_path / "stripped.so"], check=True)
    assert_right(tilestep.load(library))
    assert_right(tilestep.load(stripped))


def test_only_equal_constants_share_their_memory():
    """The third differs in one bit, which a sample of its bytes misses."""
    for place in (1, 1 << 18, (1 << 19) - 1):
        first, other = np.zeros((2, 1 << 19), "f")
        other[place] = -0.0
        found = gathered({"first": first, "copy": first.copy(), "other": other}.items())
        assert found["first"] is found["copy"]
        assert found["other"].tobytes() == other.tobytes() != found["first"].tobytes()


def test_a_huge_constant_is_read_in_place_only_if_nothing_can_change_it(monkeypatch):
    monkeypatch.setattr(gathering, "HUGE", 4096)
    frozen, open_to_change = (frozen_copy(np.full(1024, n, "f")) for n in (1, 2))
    open_to_change.flags.writeable = True
    given = {"frozen": frozen, "open": open_to_change, "askew": frozen_copy(np.ones(1025))[1:]}
    found = gathered([*given.items(), ("small", np.arange(3)[1:])])
    assert [found[name] is array for name, array in given.items()] == [True, False, False]
    assert all(np.array_equal(found[name], array) for name, array in given.items())
    assert all(map(is_aligned, found.values()))


def test_each_part_of_shared_work_is_claimed_by_one_process():
    with first_come() as claim:

        def take():
            return [number for number in range(300) if claim(str(number))]

        shares = isolated([take] * 3, "claiming", 60)
    assert sorted(number for share in shares for number in share) == list(range(300))
