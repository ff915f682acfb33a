"""Ways to run tilestep, and ways to run MLIR without it."""

import ctypes
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
from mlir import ir, runtime
from mlir.execution_engine import ExecutionEngine
from mlir.passmanager import PassManager

import tilestep
from tilestep.passes.mlir.device import CpuDevice
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import Network
from tilestep.passes.mlir.source import parse_mlir
from tilestep.schedules.conv.problem import Operand, Problem, Task, Window
from tilestep.schedules.elements import dtype_of, is_float
from tilestep.schedules.space import Space

INPUTS = Path(__file__).parent / "inputs"
ROOT = Path(__file__).parents[1]
RPATH = "-Wl,-rpath,$ORIGIN"  # a program finds a library beside it by its SONAME
MLIR_HOME = Path(ir.__file__).parent
STOCK_PIPELINE = """builtin.module(canonicalize,
  one-shot-bufferize{bufferize-function-boundaries
                     function-boundary-type-conversion=identity-layout-map},
  buffer-deallocation-pipeline,convert-bufferization-to-memref,scf-forall-to-for,
  convert-linalg-to-loops,convert-vector-to-scf,expand-strided-metadata,lower-affine,
  convert-scf-to-cf,convert-vector-to-llvm,convert-to-llvm,reconcile-unrealized-casts)"""


def command(name="tilestep"):
    return str(Path(sys.executable).with_name(name))


def cli(*arguments, name="tilestep", **options):
    words = [command(name), *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


def run_c(source, folder, *libraries, compiler="cc", runner=()):
    """Build and run a C program beside the libraries. `CHECK(x)` ends it if x is false."""
    (folder / "main.c").write_text(f"""#define _GNU_SOURCE
        #include <stdint.h>
        #include <stdio.h>
        #include <stdlib.h>
        #include <string.h>
        #define CHECK(x) if (!(x)) exit((fprintf(stderr, "failed: %s\\n", #x), 1))
        {source}""")
    flags = ["-Wall", "-Werror", "-pthread", RPATH, "-o", "main", "-ldl"]
    subprocess.run([compiler, "main.c", *libraries, *flags], cwd=folder, check=True)
    return subprocess.check_output([*runner, "./main"], cwd=folder, text=True, timeout=120)


def parse(text):
    return ir.Module.parse(text, ir.Context())


def run_stock(text, *arrays, pipeline=STOCK_PIPELINE, functions=()):
    """Lower `@main` by upstream's passes and run it in upstream's engine. Memrefs change in place."""
    with ir.Context():
        module = ir.Module.parse(text)
        main = ir.SymbolTable(module.operation)["main"]
        main.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        kinds = [(kind.rank, dtype_of(str(kind.element_type))) for kind in main.type.results]
        PassManager.parse(" ".join(pipeline.split())).run(module.operation)
        utilities = [str(MLIR_HOME / "lib" / "libmlir_c_runner_utils.so")]
        engine = ExecutionEngine(module, 1, utilities)
    for name, function in dict(functions).items():
        engine.raw_register_runtime(name, ctypes.cast(function, ctypes.c_void_p))
    engine.initialize()

    def descriptor(array):
        return runtime.get_ranked_memref_descriptor(array.view(f"i{array.itemsize}"))

    fields = [
        (f"r{i}", type(descriptor(np.zeros([1] * rank, dtype))))
        for i, (rank, dtype) in enumerate(kinds)
    ]
    results = type("Results", (ctypes.Structure,), {"_fields_": fields})()
    arguments = [results] * bool(kinds) + [descriptor(array) for array in arrays]
    engine.invoke("main", *(ctypes.pointer(ctypes.pointer(argument)) for argument in arguments))
    values = [
        runtime.ranked_memref_to_numpy(ctypes.pointer(getattr(results, name))).copy().view(dtype)
        for (name, _), (_, dtype) in zip(fields, kinds, strict=True)
    ]
    return values[0] if len(values) == 1 else tuple(values) or None


def random_arguments(text, dynamic=3):
    module, rng = parse(text), np.random.default_rng(0)
    arrays = []
    for kind in ir.SymbolTable(module.operation)["main"].type.inputs:
        shape, element = [dynamic if n < 0 else n for n in kind.shape], str(kind.element_type)
        values = rng.uniform(-1, 1, shape) if is_float(element) else rng.integers(-128, 128, shape)
        arrays.append(values.astype(dtype_of(element)))
    return arrays


def assert_close(actual, expected, bound=1e-4):
    assert actual.shape == expected.shape
    if actual.dtype.kind in "iub":
        np.testing.assert_array_equal(actual, expected)
    else:
        expected = expected.astype(np.float64)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(
            actual.astype(np.float64), expected, rtol=0, atol=bound * largest
        )


def network_of(text, *, is_whole=True, threads=1):
    return Network(
        parse_mlir(text.encode(), "test.mlir"), CpuDevice(host_target(), threads), is_whole=is_whole
    )


def check_lowering(text, *, convolutions=1, schedule=None, threads=1, bound=1e-4, arguments=None):
    """Both outputs, the library and the module, must give what the untouched source gives."""
    arguments = random_arguments(text) if arguments is None else arguments

    def choose(site):
        return (
            tilestep.Schedule.parse(schedule)
            if schedule
            else Space(site.task).first_guess().schedule
        )

    def outputs(run):
        copies = [argument.copy() for argument in arguments]
        results = run(*copies)
        return copies if results is None else results if isinstance(results, tuple) else [results]

    portable = network_of(text, is_whole=False, threads=threads)
    assert (len(portable.sites), portable.skipped) == (convolutions, [])
    lowered = str(portable.lower(choose))
    assert "linalg.conv" not in lowered
    model = network_of(text, threads=threads).compile(choose).load()
    expected = outputs(lambda *arrays: run_stock(text, *arrays))
    for run in (model, lambda *arrays: run_stock(lowered, *arrays)):
        for actual, right in zip(outputs(run), expected, strict=True):
            assert_close(actual, right, bound)
    return lowered


def filecheck(text, checks, tmp_path):
    (tmp_path / "checks").write_text(checks)
    tool = files("llvm") / "bin" / "FileCheck"
    done = subprocess.run(
        [tool, tmp_path / "checks"], input=text, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def dense_task(channels, filters, size, kernel, stride=1, *, groups=1, target=None, threads=1):
    """Channels last, constant weights, and the padding that keeps the size."""
    window = Window(size, (size - 1) // stride + 1, kernel, stride, pad=kernel // 2)
    unset = Operand("f32", ())
    sizes = 1, groups, channels // groups, filters // groups
    sized = Problem(*sizes, (Window(), window, window), unset, unset, unset, constant_weights=True)
    problem = replace(
        sized,
        image=Operand.dense("f32", sized.image_extents, "ndhwgc"),
        weights=Operand.dense("f32", sized.weight_extents, "gkcqrs"),
        output=Operand.dense("f32", sized.output_extents, "ndhwgk"),
    )
    return Task(problem, target or host_target(), threads)


def tensor(*shape, element="f32"):
    return f"tensor<{''.join(f'{n}x' for n in shape)}{element}>"


def single_op(op, image, weights, output, *, attributes="", pads=None, scalars=()):
    """`@main(image, weights, init)` around one named op. `pads` is its low and its high padding."""
    padded, lines = image, []
    *sizes, element = image.removeprefix("tensor<").removesuffix(">").split("x")
    if pads:
        padded = tensor(
            *(n if n == "?" else int(n) + a + b for n, a, b in zip(sizes, *pads, strict=True)),
            element=element,
        )
        indices = ", ".join(f"%i{i}: index" for i in range(len(sizes)))
        lines += [
            f"%zero = arith.constant {'0.0' if is_float(element) else 0} : {element}",
            f"%padded = tensor.pad %x low{list(pads[0])} high{list(pads[1])} {{",
            f"^bb0({indices}): tensor.yield %zero : {element} }} : {image} to {padded}",
        ]
    lines += [f"%z{i} = arith.constant {value} : i32" for i, value in enumerate(scalars)]
    values = ", ".join(
        ["%padded" if pads else "%x", "%w", *(f"%z{i}" for i in range(len(scalars)))]
    )
    types = ", ".join([padded, weights, *["i32"] * len(scalars)])
    lines.append(
        f"%y = linalg.{op} {attributes} ins({values} : {types}) outs(%init : {output}) -> {output}"
    )
    body = "\n  ".join([*lines, f"return %y : {output}"])
    return f"func.func @main(%x: {image}, %w: {weights}, %init: {output}) -> {output} {{\n  {body}\n}}\n"


def window(strides, dilations=None):
    def dense(values):
        return f"dense<{list(values)}> : tensor<{len(values)}xi64>"

    return f"{{strides = {dense(strides)}, dilations = {dense(dilations or [1] * len(strides))}}}"
