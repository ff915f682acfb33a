"""Every module of a release, and every public name in it, can still be imported from there."""

import json
import pickle
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest
from support import INPUTS

import tilestep

RELEASES = sorted(INPUTS.with_name("stored").glob("modules_*.json"))
NEEDS = {"tilestep.search.models.neural": "torch"}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_released_name_is_importable(release):
    missing = []
    for path, names in json.loads(release.read_text()).items():
        if path not in NEEDS or find_spec(NEEDS[path]):
            module = import_module(path)
            missing += [f"{path}.{name}" for name in names if not hasattr(module, name)]
    assert missing == []


def test_an_old_path_gives_the_same_module_in_every_form_of_import():
    import tilestep.plugin.tvm
    from tilestep.passes.runtime import model

    assert model is import_module("tilestep.passes.loader.model")
    assert tilestep.plugin.tvm is import_module("tilestep.plugin.pipelines.tvm")
    with pytest.raises(ImportError):
        from tilestep.plugin.pipeline import never_there  # noqa: F401


def test_a_pickle_that_names_an_old_path_loads():
    assert pickle.loads(b"ctilestep.schedules.decisions\nUnroll\n.") is tilestep.Unroll


def test_an_old_path_runs_as_a_program(tmp_path):
    """A plugin for mlir-opt that an earlier release built starts this module."""
    child = [sys.executable, "-P", "-m", "tilestep.plugin.mlir_opt.child"]
    words = ["tilestep-lower", tmp_path / "remarks"]
    done = subprocess.run([*child, *words], input="module {}", capture_output=True, text=True)
    assert '"builtin.module"' in done.stdout, done.stderr
