"""What was written against a release, or stored by it, must work in every later one."""

import ctypes.util
import json
import platform
import re
import shutil
from importlib import import_module

import numpy as np
import public_api
import pytest
from support import INPUTS, assert_close, cli, random_arguments, run_stock

import tilestep
from tilestep.search.prior.prior import read_prior, shipped_prior
from tilestep.search.strategies.stepwise import Stepwise
from tilestep.search.study.recording import read_recording
from tilestep.search.study.replay import RecordedSpace, replay

STORED = INPUTS.with_name("stored")


@pytest.mark.parametrize("release", ["1", "1_with_misses"])
def test_a_store_and_an_export_open_whole(release, tmp_path):
    exported, old = (STORED / f"export_{release}.jsonl").read_text(), tmp_path / "old.db"
    shutil.copy(STORED / f"store_{release}.db", old)
    assert cli("db", "export", "--db", old).stdout == exported
    assert cli("db", "import", STORED / f"export_{release}.jsonl").returncode == 0
    assert cli("db", "export").stdout == exported
    assert "conv 3x3 16->32 at 14x14 stride 2" in cli("db", "list").stdout
    assert cli("tune", "mb1ic8ih8oc8kh1", "--trials", 1, "--db", old).returncode == 0
    assert cli("db", "export", "--db", old).stdout.startswith(exported)


def test_a_prior_scores_a_recorded_space_as_it_did():
    space = RecordedSpace(read_recording(STORED / "recorded_1.space.gz"))
    scores = read_prior(STORED / "prior_1.json").scores(space.members)
    np.testing.assert_allclose(
        scores, json.loads((STORED / "scores_1.json").read_text()), atol=1e-3
    )


@pytest.mark.parametrize(("version", "has_bands"), [(1, False), (2, True)])
def test_a_recorded_space_of_each_format_is_replayed(version, has_bands):
    space = RecordedSpace(read_recording(STORED / f"recorded_{version}.space.gz"))
    assert any(entry.bands for entry in space.entries.values()) == has_bands
    assert len(replay(space, Stepwise, shipped_prior(), 4, 0).shares) == 4


@pytest.mark.parametrize("path", sorted(STORED.glob("api_*.json")), ids=lambda path: path.name)
def test_every_call_that_worked_still_binds(path):
    today = public_api.interface()
    for name, old in json.loads(path.read_text()).items():
        new = {parameter[0]: parameter for parameter in today[name]}
        positional = [parameter[0] for parameter in old if "POSITIONAL" in parameter[1]]
        assert [p[0] for p in today[name] if "POSITIONAL" in p[1]][
            : len(positional)
        ] == positional, name
        assert all(
            new[own][1] == kind and new[own][2] >= is_optional for own, kind, is_optional in old
        ), name
        assert all(p[2] for p in new.values() if p[0] not in [own[0] for own in old]), name


def test_every_import_in_the_manual_works():
    code = public_api.manual()
    for module, names in re.findall(r"^from (tilestep\S*) import (.+)", code, re.MULTILINE):
        assert all(hasattr(import_module(module), name) for name in names.split(", ")), module
    classes_and_calls = re.findall(r"\btilestep\.([A-Z]\w+|\w+(?=\())", code)
    assert {"load", "Lowering"} <= set(classes_and_calls) <= set(tilestep.__all__)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are for SSE2")
@pytest.mark.parametrize("name", ["library_1", "library_1_threaded", "library_2", "library_3"])
def test_a_library_loads_and_runs(name):
    """Each was built from `library.mlir`."""
    if "threaded" in name and not ctypes.util.find_library("gomp"):
        pytest.skip("a threaded library of format 1 needs the system's libgomp")
    model, text = tilestep.load(STORED / f"{name}.so"), (STORED / "library.mlir").read_text()
    inputs = random_arguments(text)
    expected = run_stock(text, *map(np.copy, inputs))
    assert_close(model(*inputs), expected)
    out = np.zeros_like(expected)
    assert model.run(*inputs, out=out)["result0"] is out
    assert_close(out, expected)
    with pytest.raises(tilestep.InputError, match="out does not fit"):
        model(*inputs, out=out[:1])
    assert model.threads == (None if "_1" in name else 2)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the sample is for SSE2")
def test_a_library_loads_its_external_weights():
    """It multiplies by the matrix `w`, which counted from 0."""
    matrix, x = np.arange(6, dtype="f").reshape(2, 3), np.float32([[1, 10]])
    with tilestep.load(STORED / "external_3.so") as model:
        assert np.array_equal(model(x), x @ matrix)
        model.load_weights({"w": -matrix})
        assert np.array_equal(model(x), x @ -matrix)


@pytest.mark.parametrize(("function", "keyword"), [("apply", "time"), ("tune", "thread")])
def test_a_keyword_that_a_function_lacks_is_a_type_error(function, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        getattr(tilestep, function)("mb1ic8ih8oc8kh1", **{keyword: 1})
