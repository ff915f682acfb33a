"""This tree and any commit, each run through its own command."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Every commit has a script of the same name, so its entry point is looked up in its own checkout.
_COMMAND = """
import importlib, pathlib, sys, tomllib, tilestep
root = pathlib.Path(sys.argv.pop(1))
assert pathlib.Path(tilestep.__file__).is_relative_to(root), f"not from {root}: {tilestep.__file__}"
scripts = tomllib.loads((root / "pyproject.toml").read_text())["project"]["scripts"]
module, function = scripts["tilestep"].split(":")
sys.exit(getattr(importlib.import_module(module), function)())
"""


def checkout(revision, folder):
    archive = subprocess.run(
        ["git", "archive", revision], cwd=ROOT, check=True, capture_output=True
    )
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def run_from(root, words, output):
    """Runs the `tilestep` command of a checkout."""
    command = [sys.executable, "-P", "-c", _COMMAND, root, *words]
    environment = os.environ | {"PYTHONPATH": str(root / "src")}
    subprocess.run(list(map(str, command)), check=True, env=environment, stdout=output)
