"""Saved libraries, from Python and from C."""

import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import INPUTS, ROOT, RPATH, assert_close, parse, random_arguments, run_stock

import tilestep
from tilestep.passes.mlir.library.link import link

TEXT = (ROOT / "examples" / "conv.mlir").read_text()
ARGUMENTS = random_arguments(TEXT)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a folder")
    tilestep.apply(parse(TEXT), threads=2, db=folder / "none.db").save(folder / "conv.so")
    return folder / "conv.so"


def test_a_library_runs_without_a_compiler_in_the_process(library):
    code = f"""
import sys, numpy, tilestep
shapes = {[a.shape for a in ARGUMENTS]}
print(tilestep.load(sys.argv[1])(*(numpy.ones(shape, "f") for shape in shapes))[0, 0, 3, 3])
print(*{{"mlir", "llvm", "tvm", "sklearn", "onnx"}} & set(sys.modules))"""
    output = subprocess.check_output([sys.executable, "-P", "-c", code, library], text=True).split()
    assert list(map(float, output)) == pytest.approx([145], rel=1e-4)
    needed = subprocess.check_output(["readelf", "-d", library], text=True)
    assert not any(word in needed.lower() for word in ("mlir", "llvm", "python", "gomp"))
    assert "soname: [conv.so]" in needed


def test_the_c_example(library):
    program = library.with_name("run_conv")
    source = ROOT / "examples" / "run_conv.c"
    flags = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run(
        ["cc", *flags, source, "-I", library.parent, library, RPATH, "-o", program], check=True
    )
    assert subprocess.check_output([program], text=True) == "corner 65.0, centre 145.0\n"


def test_arrays_in_any_memory_order_and_by_name(library):
    model, (image, weights, bias) = tilestep.load(library), ARGUMENTS
    expected = run_stock(TEXT, *ARGUMENTS)
    frozen = weights.copy()
    frozen.flags.writeable = False
    assert_close(model(np.asfortranarray(image), frozen, np.repeat(bias, 2)[::2]), expected)
    assert_close(model(image, arg2=bias, arg1=weights), expected)


def test_wrong_shapes_types_and_counts_are_refused(library):
    model, (image, weights, bias) = tilestep.load(library), ARGUMENTS
    with pytest.raises(
        ValueError, match=r"arg0 must be 1x16x14x14xf32, not of shape \(16, 14, 14\)"
    ):
        model(image[0], weights, bias)
    with pytest.raises(TypeError, match="arg2 must be float32, not float64"):
        model(image, weights, bias.astype(float))
    with pytest.raises(TypeError, match="takes 3 inputs"):
        model(image)


def test_calls_are_re_entrant(library):
    model, (image, *rest) = tilestep.load(library), ARGUMENTS
    expected = [model(image * scale, *rest) for scale in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda call: model(image * (call % 4), *rest), range(200)))
    assert all(np.array_equal(output, expected[call % 4]) for call, output in enumerate(outputs))


def test_a_rebuilt_file_is_loaded_anew(tmp_path):
    for name, shape in (("torch_conv1d", (1, 32, 50)), ("torch_conv2d_1x1", (1, 32, 14, 14))):
        tilestep.apply(INPUTS / f"{name}.mlir").save(tmp_path / "same.so")
        arguments = random_arguments((INPUTS / f"{name}.mlir").read_text())
        assert tilestep.load(tmp_path / "same.so")(*arguments).shape == shape


@pytest.mark.skipif(platform.machine() != "x86_64", reason="NEON is on every Arm CPU")
def test_a_cpu_without_the_instructions_is_refused(tmp_path):
    program = tilestep.apply(parse(TEXT)).program
    # No CPU has both AMD's old XOP and AVX-512.
    isa = replace(program.target.isa, features=("xop", "avx512f"))
    path, _ = link(replace(program, target=replace(program.target, isa=isa)), "future", tmp_path)
    with pytest.raises(tilestep.TilestepError, match="this CPU lacks one of xop, avx512f"):
        tilestep.load(path)


def test_what_is_no_library_is_refused(tmp_path):
    (tmp_path / "text.so").write_text("not a library")
    for name, cause in (
        ("text.so", "no library that tilestep saved"),
        ("absent.so", "no such file"),
    ):
        with pytest.raises(tilestep.InputError, match=cause):
            tilestep.load(tmp_path / name)


def test_odd_names_stay_text_and_several_results_form_a_tuple(tmp_path):
    text = """
    func.func @"*/ evil\\22; $(rm x)"(%x: tensor<4xf32>, %n: i32) -> (tensor<4xf32>, i32) {
      return %x, %n : tensor<4xf32>, i32
    }
    func.func @free(%x: memref<2x?xf64, strided<[?, 1]>>) {
      %one = arith.constant 1.0 : f64
      linalg.fill ins(%one : f64) outs(%x : memref<2x?xf64, strided<[?, 1]>>)
      return
    }"""
    tilestep.apply(parse(text)).save(tmp_path / "9 odd;name.so")
    subprocess.run(["cc", "-fsyntax-only", "-Werror", tmp_path / "9 odd;name.h"], check=True)
    model = tilestep.load(tmp_path / "9 odd;name.so")
    same, number = model['*/ evil"; $(rm x)'](np.arange(4, dtype="f"), 7)
    assert (same.tolist(), number) == ([0, 1, 2, 3], 7)
    memory = np.zeros((2, 6))
    model["free"](memory[:, 1:3])
    model["free"](memory[:, 3::2])
    assert memory.tolist() == [[0, 1, 1, 1, 0, 1]] * 2


def test_a_wrong_module_is_never_written(tmp_path, monkeypatch):
    def without_bias(graph):
        return graph.with_layers(lambda n: n.with_epilogue(n.problem.epilogue[:1], n.extras))

    monkeypatch.setattr("tilestep.passes.mlir.network.shorten_epilogues", without_bias)
    (tmp_path / "old.so").write_text("old")
    with pytest.raises(tilestep.TilestepError, match="differs from the stock lowering"):
        tilestep.apply(parse(TEXT)).save(tmp_path / "old.so")
    assert [path.name for path in tmp_path.iterdir()] == ["old.so"]
    assert (tmp_path / "old.so").read_text() == "old"
