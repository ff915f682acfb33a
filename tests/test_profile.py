"""The time of each op of a built model."""

import json

import numpy as np
import onnx
import pytest
from onnx_support import parse_model
from support import ROOT, cli

import tilestep

MODEL = parse_model("""g (float[N,8,12,12] x, float[4,8,3,3] w) => (y) {
    [layer] c = Conv(x, w)  [activation] r = Relu(c)  [wave] y = Tan(r)}""")
FEEDS = {"x": np.ones((2, 8, 12, 12), "f"), "w": np.ones((4, 8, 3, 3), "f")}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "model.so"
    tilestep.apply(MODEL, db=path.with_name("none.db")).save(path)
    return path


def test_a_profile_names_the_kernels_and_the_loops_that_ran(library):
    times = tilestep.load(library).profile(**FEEDS, seconds=0)
    assert [op.name for op in times] == ["layer", "wave", "(call)"]
    assert times[0].kernel.startswith("conv 3x3 8->4") and times[1].kernel.startswith("loops:")
    assert sum(op.share for op in times) == pytest.approx(1)


def test_a_branch_that_is_not_taken_is_left_out(tmp_path):
    model = parse_model("""g (bool c, float[99] x) => (y) {y = If(c) <
        then_branch = a () => (float[99] s) {[sine] s = Tan(x)},
        else_branch = b () => (float[99] t) {[cosine] t = Cos(x)}>}""")
    compiled = tilestep.apply(model, db=tmp_path / "none.db").compile()
    for flag, name in ((True, "sine"), (False, "cosine")):
        times = compiled.profile(np.array(flag), np.ones(99, "f"), seconds=0)
        assert {op.name for op in times} & {"sine", "cosine"} == {name}


def test_the_command_takes_shapes_or_arrays_and_a_library_or_a_model(library, tmp_path):
    np.savez(arrays := tmp_path / "feeds.npz", **FEEDS)
    done = cli("profile", library, "--inputs", arrays, "--time", "0.01", "--threads", 2, "--json")
    report = json.loads(done.stdout)
    assert (report["threads"], report["ops"][0]["name"]) == (2, "layer")
    onnx.save(MODEL, source := tmp_path / "model.onnx")
    assert "conv 3x3" in cli("profile", source, "--shape", "1x8x12x12", "--time", "0.01").stdout
    for arguments, advice in (((), "give --shape"), (("--inputs", source), "numpy.savez")):
        refused = cli("profile", library, *arguments)
        assert refused.returncode == 2 and advice in refused.stderr


def test_an_earlier_library_says_that_it_has_no_profile():
    with pytest.raises(tilestep.InputError, match="build it again"):
        next(iter(tilestep.load(ROOT / "tests/stored/library_2.so").functions.values())).profile()
