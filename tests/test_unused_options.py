"""An option that cannot apply gets a warning with its name, and the run goes on."""

import re
import shutil
import warnings
from contextlib import contextmanager

import pytest
from onnx import parser
from support import INPUTS, parse

import tilestep
from tilestep.plugin.commands.cli import tilestep as commands
from tilestep.plugin.pipelines.opt import tilestep_opt
from tilestep.plugin.reports import compare, report, scale

LAYER, STATIC = "mb1ic8ih8oc8kh1", "func.func @main(%x: tensor<2xf32>) { return }"
MODEL = """<ir_version: 8, opset_import: ["" : 17]>
g (float[1,1,2,2] x) => (float[1,1,2,2] y) <float[1,1,1,1] w = {2}> { y = Conv(x, w) }"""


@contextmanager
def ignored(*names):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    found = (re.match(r"--(\S+) is ignored, as \S", str(each.message)) for each in caught)
    assert sorted(match[1] for match in found if match) == sorted(names)


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("apply static.mlir -o o.mlir", ""),
        ("apply static.mlir -o o.mlir --layout nhwc --weights argument", "layout weights"),
        ("tune static.mlir --shape 2", "shape"),
        ("apply dynamic.mlir -o o.mlir --shape 2x16x14x14", ""),
        ("apply t.csv -o o.mlir --shape 9x9 --layout nchw --weights argument", "shape"),
        ("apply static.mlir -o o.mlir --backend tvm --algorithms direct,winograd", "algorithms"),
        ("apply static.mlir -o o.mlir --backend tvm --algorithms direct", ""),
        ("report -o r.html", ""),
        ("report -o r.html --threads 1 --target znver3 --algorithms direct", "threads target"),
        (f"report {LAYER} -o r.html --threads 2", ""),
        (f"compare {LAYER} --db a.db", "db"),
        (f"scale {LAYER} --json --vary threads=1,2,3 --threads 2", "threads"),
        (f"scale {LAYER} --json --vary batch --threads 2", ""),
        ("study a.space.gz --parts spaces", ""),
        ("study a.space.gz --parts spaces --trials 3 --prior none", "trials prior"),
        ("plugin-path --tool --mlir-opt other", "mlir-opt"),
        ("opt static.mlir -o o --emit-bytecode --mlir-print-op-generic", "mlir-print-op-generic"),
        ("opt static.mlir -o o --tilestep-apply=shape=2", "shape"),
    ],
)
def test_on_the_command_line(line, names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "static.mlir").write_text(STATIC)
    (tmp_path / "t.csv").write_text("in_channels,out_channels,height,kernel\n8,8,8,1\n")
    shutil.copy(INPUTS / "torch_dynbatch.mlir", "dynamic.mlir")
    shutil.copy(INPUTS.with_name("stored") / "recorded_1.space.gz", "a.space.gz")
    # These would measure for a long time.
    monkeypatch.setattr(report, "write_report", lambda *_: None)
    monkeypatch.setattr(compare, "compare", lambda *_: [])
    monkeypatch.setattr(scale, "scale", lambda *_: type("Scaling", (), {"as_json": dict}))
    name, *words = line.split()
    command, words = (tilestep_opt, words) if name == "opt" else (commands, [name, *words])
    with ignored(*names.split()):
        assert not command.main(words, standalone_mode=False)


def test_in_python_the_result_is_that_of_the_defaults():
    with ignored():
        usual = tilestep.apply(parser.parse_model(MODEL), layout="nhwc", weights="constant")
    with ignored("weights", "layout"):
        other = tilestep.apply(parser.parse_model(MODEL), layout="nchw", weights="argument")
    assert other.ir == usual.ir


def test_a_shape_that_contradicts_a_static_input_is_still_refused():
    with ignored(), pytest.raises(tilestep.InputError, match="does not fit"):
        tilestep.apply(parse(STATIC), shapes="3")


def test_a_lowering_makes_no_search():
    with ignored("trials", "target"):
        tilestep.Lowering(LAYER, trials=3, target="znver3", layout="nchw").close()


def test_the_tvm_pass():
    from tilestep.plugin.tvm import tune_pass

    with ignored("layout"):
        tune_pass(trials=3, layout="nchw")
    with ignored("trials"):
        tune_pass(trials=3, measure=False)
