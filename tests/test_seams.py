"""An algorithm is added in new files alone, and stored keys outlive changes to the code."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, fields

import msgspec
import numpy as np
import onnx
from support import INPUTS, assert_close, cli, dense_task

from tilestep.schedules.conv.problem import Problem

APPLY_AND_RUN = """
import sys, numpy, tilestep
result = tilestep.apply(sys.argv[1], algorithms="negated")
print(result.layers[0].origin, result.layers[0].schedule)
numpy.save(sys.argv[3], result.compile()(numpy.load(sys.argv[2])))
"""


def test_a_new_algorithm_is_tuned_stored_applied_and_run(tmp_path):
    rng = np.random.default_rng(0)
    image, weights = rng.random((1, 16, 5, 7), "f") - 0.5, rng.random((32, 16, 1, 1), "f") - 0.5
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        "main (float[1,16,5,7] x) => (float[1,32,5,7] y) { y = Conv(x, w) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    source, given, found = (tmp_path / name for name in ("conv.onnx", "x.npy", "y.npy"))
    onnx.save(model, source)
    np.save(given, image)
    paths = filter(None, [str(INPUTS.with_name("toy")), os.environ.get("PYTHONPATH")])
    with_toy = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}

    tuned = cli("tune", source, "--algorithms", "negated", "--trials", 3, "--json", env=with_toy)
    assert tuned.returncode == 0, tuned.stderr
    (layer,) = json.loads(tuned.stdout)["inputs"][0]["layers"]
    assert (layer["algorithm"], layer["trials"]) == ("negated", 3)
    records = [json.loads(line) for line in cli("db", "export").stdout.splitlines()]
    assert {(r["schedule"].split()[0], r["status"]) for r in records} == {("negated", "ok")}

    words = [sys.executable, "-c", APPLY_AND_RUN, source, given, found]
    applied = subprocess.run(words, env=with_toy, capture_output=True, text=True)
    assert applied.stdout.strip() == f"measured {layer['schedule']}", applied.stderr
    assert_close(np.load(found), np.einsum("nchw,kc->nkhw", image, weights[:, :, 0, 0]))

    # Without the package its records are passed over, and the store stays usable.
    assert cli("apply", source, "-o", tmp_path / "out.mlir").returncode == 0


def test_a_key_is_the_stored_text_and_a_new_field_does_not_change_it():
    line = (INPUTS.with_name("stored") / "export_1.jsonl").read_text().splitlines()[0]
    assert f'"problem":{msgspec.convert(json.loads(line)["problem"], Problem).key},' in line

    @dataclass(frozen=True)
    class Later(Problem):
        novelty: int = 0

    problem = dense_task(8, 16, 9, 3).problem
    later = Later(*(getattr(problem, field.name) for field in fields(problem)))
    assert (later.key, later.sizes_key) == (problem.key, problem.sizes_key)
