"""Our passes in Python's PassManager, in tilestep-opt and in the stock mlir-opt."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlir import ir
from mlir.passmanager import PassManager
from support import INPUTS, ROOT, assert_close, cli, command, parse, random_arguments, run_stock

import tilestep
from tilestep.plugin.pipelines.mlir_opt.build import bundled_tool, plugin_path

CONV = INPUTS / "torch_conv2d_bias.mlir"
KEPT = """
module attributes {model.version = 3 : i32} {
  func.func @main(%x: tensor<1x5x2xf32>, %init: tensor<1x5x1xf32>) -> (tensor<1x5x1xf32>, tensor<2xf32>)
      attributes {note = "a;b $(c)"} {
    %w = arith.constant dense_resource<filter_1> : tensor<1x2x1xf32>
    %other = arith.constant dense_resource<table> : tensor<2xf32> loc("kept.py":7:1)
    %y = linalg.conv_1d_nwc_wcf ins(%x, %w : tensor<1x5x2xf32>, tensor<1x2x1xf32>)
      outs(%init : tensor<1x5x1xf32>) -> tensor<1x5x1xf32>
    return %y, %other : tensor<1x5x1xf32>, tensor<2xf32>
  }
}
{-# dialect_resources: {builtin: {filter_1: "0x040000000000803F00000040", table: "0x040000000000404000008040"}} #-}
"""
ON_MEMREFS = """
func.func @main(%x: memref<34xf32>, %w: memref<3xf32>, %y: memref<32xf32>) {
  linalg.conv_1d ins(%x, %w : memref<34xf32>, memref<3xf32>) outs(%y : memref<32xf32>)
  return
}
"""
needs_headers = pytest.mark.skipif(
    not (bundled_tool().parents[1] / "include" / "mlir").exists() and "CI" not in os.environ,
    reason="needs the extra `mlir-opt`",
)


def assert_lowered_and_right(lowered, source):
    assert "linalg.conv" not in lowered
    arguments = random_arguments(source)
    actual, expected = (
        run_stock(text, *(a.copy() for a in arguments)) for text in (lowered, source)
    )
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)


def test_passes_in_pythons_pass_manager():
    module = parse(CONV.read_text())
    manager = PassManager("builtin.module", module.context)
    manager.add(tilestep.TunePass(trials=2))
    manager.run(module.operation)
    assert_lowered_and_right(str(module), CONV.read_text())

    again = parse(CONV.read_text())
    tilestep.pass_manager("builtin.module(tilestep-apply{threads=1})", again.context).run(
        again.operation
    )
    assert str(again) == str(module)


@pytest.mark.parametrize(
    ("step", "text"),
    [
        ('tilestep-lower{schedule="tile(k,8)"}', CONV.read_text()),
        ("tilestep-apply{shape=2x16x14x14}", (INPUTS / "torch_dynbatch.mlir").read_text()),
        ("tilestep-apply", ON_MEMREFS),
    ],
)
def test_passes_that_run_upstream_passes_inside(step, text):
    module = parse(text)
    tilestep.pass_manager(f"builtin.module({step})", module.context).run(module.operation)
    assert "tilestep" in str(module)
    ours, theirs = random_arguments(text, 2), random_arguments(text, 2)
    actual, expected = run_stock(str(module), *ours), run_stock(text, *theirs)
    assert_close(*((ours[-1], theirs[-1]) if expected is None else (actual, expected)))


def test_a_pass_nested_under_functions_keeps_its_place_among_the_others():
    def after(passes):
        module = parse(CONV.read_text())
        tilestep.pass_manager(f"builtin.module({passes})", module.context).run(module.operation)
        return str(module)

    passes = "linalg-generalize-named-ops,tilestep-lower{schedule=reorder(k,h)},canonicalize"
    assert after(f"func.func({passes})") == after(passes)
    assert "linalg.conv" not in after(passes)


def test_a_failing_pass_is_a_diagnostic():
    module = parse(CONV.read_text())
    manager = tilestep.pass_manager(
        'builtin.module(tilestep-lower{schedule="tile(k,99)"})', module.context
    )
    with pytest.raises(ir.MLIRError, match=r"tile\(k,99\): the size along k"):
        manager.run(module.operation)


def test_tilestep_opt_mixes_passes_and_splits_its_input():
    pipeline = "--pass-pipeline=builtin.module(canonicalize,tilestep-apply{algorithms=direct,winograd},cse)"
    text = f"{CONV.read_text()}\n// -----\n{KEPT}"
    done = cli(
        pipeline, "-split-input-file", "--mlir-print-ir-after-all", name="tilestep-opt", input=text
    )
    assert done.stderr.count("IR Dump After") == 6
    for lowered, source in zip(
        done.stdout.split("// -----"), (CONV.read_text(), KEPT), strict=True
    ):
        assert_lowered_and_right(lowered, source)


def test_tilestep_opt_steps_through_a_schedule(tmp_path):
    done = cli(
        CONV,
        '--tilestep-lower=schedule="tile(k,8)"',
        "--canonicalize",
        "-o",
        tmp_path / "out.mlir",
        name="tilestep-opt",
    )
    assert done.returncode == 0, done.stderr
    assert "-> tensor<1x8x7x7xf32>" in (tmp_path / "out.mlir").read_text()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--no-such-pass", "no-such-pass"),
        ("--tilestep-apply=trials=3", "no option 'trials'"),
        ("--pass-pipeline=builtin.module(gpu.module(tilestep-apply))", "write builtin.module("),
        ("--pass-pipeline=builtin.module(cse{)", "lacks a closing }"),
    ],
)
def test_a_bad_pipeline_gets_one_line(flag, cause):
    done = cli(CONV, flag, name="tilestep-opt")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert cause in done.stderr


def mlir_opt(pipeline, text, *flags, plugin=None, tool=None, **options):
    words = [tool or bundled_tool(), f"--load-pass-plugin={plugin or plugin_path()}", *flags]
    words.append(f"--pass-pipeline=builtin.module({pipeline})")
    return subprocess.run(words, input=text, capture_output=True, text=True, check=False, **options)


@needs_headers
@pytest.mark.parametrize("tool", [None, "mlir-opt-22"])
def test_the_example_in_a_stock_tool(tool):
    if tool and not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    environment = os.environ | {"PATH": f"{Path(command()).parent}:{os.environ['PATH']}"}
    lowered = subprocess.check_output(
        [ROOT / "examples" / "mlir_opt.sh", *filter(None, [tool])], text=True, env=environment
    )
    assert_lowered_and_right(lowered, CONV.read_text())


@needs_headers
def test_all_else_survives_and_the_bytes_repeat(tmp_path):
    store = tmp_path / "a b; $(touch hacked).db"
    assert mlir_opt(f'tilestep-tune{{trials=2 db="{store}"}}', KEPT, cwd=tmp_path).returncode == 0
    assert [path.name for path in tmp_path.iterdir()] == [store.name]
    first, second = (
        mlir_opt(f'tilestep-apply{{db="{store}"}}', KEPT, "--mlir-print-debuginfo").stdout
        for _ in "12"
    )
    assert first == second
    for kept in ("model.version = 3", '"a;b $(c)"', '"kept.py":7:1', "dense_resource<table>"):
        assert kept in first
    assert_lowered_and_right(first, KEPT)


@needs_headers
def test_a_decision_outlives_an_upstream_pass_in_a_stock_tool():
    passes = 'tilestep-lower{schedule="unroll(c,4)"},linalg-generalize-named-ops,tilestep-lower'
    assert 'tilestep.schedule = "unroll(c,4)"' in mlir_opt(passes, CONV.read_text()).stdout
    lowered = mlir_opt("tilestep-apply", mlir_opt(passes, CONV.read_text()).stdout)
    assert (lowered.returncode, "tilestep.decided" in lowered.stdout) == (0, False)


@needs_headers
def test_a_bad_option_is_a_diagnostic():
    done = mlir_opt("tilestep-tune{time=soon}", KEPT)
    assert (done.returncode, done.stdout) == (1, "")
    assert "error: tilestep-tune: time must be a positive duration" in done.stderr


@needs_headers
def test_a_nested_pass_in_a_stock_tool_says_what_to_write():
    done = mlir_opt("func.func(tilestep-apply)", KEPT)
    assert (done.returncode, done.stdout) == (1, "")
    assert "write it outside func.func(...)" in done.stderr


@needs_headers
def test_a_dead_child_and_an_empty_answer_fail_with_the_cause(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    python = tmp_path / "python"
    python.touch(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    plugin = plugin_path()
    for script, cause in (("kill -9 $$", "died: Killed"), ("exit 0", "gave an empty answer")):
        python.write_text(f"#!/bin/sh\n{script}\n")
        done = mlir_opt("tilestep-apply", KEPT, plugin=plugin)
        assert (done.returncode, done.stdout) == (1, "")
        assert cause in done.stderr


@needs_headers
def test_a_plugin_for_another_tool_is_refused(tmp_path):
    other = Path(shutil.copy(bundled_tool(), tmp_path))
    home = bundled_tool().parents[1]
    libraries = os.environ | {"LD_LIBRARY_PATH": f"{home}/lib:{home.parent}/llvm/lib"}
    done = mlir_opt("tilestep-apply", KEPT, tool=other, env=libraries)
    assert done.returncode == 1
    assert "built for another mlir-opt" in done.stderr


def test_missing_headers_are_named(tmp_path):
    (tmp_path / "mlir-opt").touch(0o755)
    done = cli("plugin-path", "--mlir-opt", tmp_path / "mlir-opt")
    assert done.returncode == 1
    assert "needs the header mlir/Pass/Pass.h" in done.stderr


def test_the_example_of_tilestep_opt():
    path = f"{Path(command()).parent}{os.pathsep}{os.environ['PATH']}"
    script = ROOT / "examples" / "tilestep_opt.sh"
    output = subprocess.check_output([script], env=os.environ | {"PATH": path}, text=True)
    steps = output.split("// after")[1:]
    assert ["linalg.conv" in step for step in steps] == [True, True, False]
