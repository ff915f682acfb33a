"""ResNet-18's layers by a stock mlir-opt under our transform script, beside our own direct code.

Both compile the same module: a padding, a fill and one named convolution. Only upstream's programs
touch the scripted one: mlir-opt, mlir-translate, opt and llc. A script reads constant weights where
they lie, so it always gets them as an argument. Our direct code may pack them ahead of time.
"""

import argparse
import csv
import ctypes
import platform
import subprocess
import tempfile
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from mlir import ir, runtime

import tilestep
from tilestep.passes.measure.contest import race
from tilestep.passes.mlir.source import bind_arguments, parse_mlir

TABLE = Path(__file__).parent / "tables" / "resnet18.csv"
MLIR, LLVM = Path(ir.__file__).parent / "bin", files("llvm") / "bin"
# That of the manual.
LOWERING = (
    "builtin.module(canonicalize,one-shot-bufferize{bufferize-function-boundaries "
    "function-boundary-type-conversion=identity-layout-map},buffer-deallocation-pipeline,"
    "convert-bufferization-to-memref,convert-linalg-to-loops,convert-vector-to-scf,"
    "expand-strided-metadata,lower-affine,convert-scf-to-cf,convert-vector-to-llvm,"
    "convert-to-llvm,reconcile-unrealized-casts)"
)
MODULE = """func.func @layer(%x: {x}, %w: {w}) -> {y} attributes {{llvm.emit_c_interface}} {{
  %zero = arith.constant 0.0 : f32
  %padded = tensor.pad %x low{pads} high{pads} {{
  ^bb0(%a: index, %b: index, %c: index, %d: index):
    tensor.yield %zero : f32
  }} : {x} to {padded}
  %empty = tensor.empty() : {y}
  %init = linalg.fill ins(%zero : f32) outs(%empty : {y}) -> {y}
  %y = linalg.conv_2d_{form} {{strides = dense<{stride}> : tensor<2xi64>}}
    ins(%padded, %w : {padded}, {w}) outs(%init : {y}) -> {y}
  return %y : {y}
}}"""


def module_of(row, form):
    """Its text, and its inputs."""
    names = "in_channels", "out_channels", "height", "kernel", "stride", "pad"
    c, f, size, kernel, stride, pad = (int(row[name]) for name in names)
    activations, filters = form.split("_")

    def shape(order, channels, side):
        return [{"n": 1, "f": f, "c": channels}.get(axis, side) for axis in order]

    shapes = {
        "x": shape(activations, c, size),
        "w": shape(filters, c, kernel),
        "padded": shape(activations, c, size + 2 * pad),
        "y": shape(activations, f, (size + 2 * pad - kernel) // stride + 1),
    }
    types = {name: f"tensor<{'x'.join(map(str, own))}xf32>" for name, own in shapes.items()}
    rng = np.random.default_rng(0)
    pads = [pad * (axis in "hw") for axis in activations]
    text = MODULE.format(**types, form=form, stride=stride, pads=pads)
    return text, [aligned(rng.uniform(-1, 1, shapes[name]).astype("f")) for name in "xw"]


def aligned(array):
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start + array.nbytes].view("f").reshape(array.shape)
    copy[...] = array
    return copy


def direct_call(text, inputs, is_constant, options):
    source = parse_mlir(text.encode(), "layer.mlir")
    if is_constant:
        bind_arguments(source, ir.SymbolTable(source.module)["layer"], inputs[1:])
    model = tilestep.tune(source.module, algorithms="direct", **options).compile()
    return partial(model, *inputs[: 2 - is_constant])


def stock_library(module, script):
    preload = f"--transform-preload-library=transform-library-paths={script}"
    text = module.read_bytes()
    for words in (
        [MLIR / "mlir-opt", preload, "--transform-interpreter"],
        [MLIR / "mlir-opt", f"--pass-pipeline={LOWERING}"],
        [MLIR / "mlir-translate", "--mlir-to-llvmir"],
        [LLVM / "opt", "-O2", "-mcpu=native", f"-mtriple={platform.machine()}-linux-gnu"],
        [LLVM / "llc", "-O2", "-mcpu=native", "-relocation-model=pic", "-filetype=obj"],
    ):
        text = subprocess.check_output(words, input=text)
    module.with_suffix(".o").write_bytes(text)
    library = module.with_suffix(".so")
    subprocess.run(["cc", "-shared", module.with_suffix(".o"), "-o", library], check=True)
    return ctypes.CDLL(str(library))


def stock_call(library, inputs):
    """A call that frees its result, and a copy of one result."""
    result = runtime.make_nd_memref_descriptor(4, ctypes.c_float)()
    descriptors = [result, *map(runtime.get_ranked_memref_descriptor, inputs)]
    run = partial(library._mlir_ciface_layer, *map(ctypes.pointer, descriptors))
    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("free", ctypes.CDLL(None)))

    def call():
        run()
        free(result.allocated)

    run()
    return call, runtime.ranked_memref_to_numpy(ctypes.pointer(result)).copy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=30, help="a layer, on each backend")
    parser.add_argument("--form", default="nhwc_hwcf", help="or nhwc_fhwc, or nchw_fchw")
    parser.add_argument("--weights", default="constant", choices=["constant", "argument"])
    parser.add_argument("--layers", type=int, nargs="*", help="their rows in the table, from 0")
    parser.add_argument("--db", type=Path, help="a store that keeps the trials for the next run")
    arguments = parser.parse_args()
    rows, ratios = list(csv.DictReader(TABLE.read_text().splitlines())), []
    print("| layer | direct | script | its speed | schedule |\n|---|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        options = {"trials": arguments.trials, "db": arguments.db or Path(folder, "records.db")}
        for row in (rows[number] for number in arguments.layers or range(len(rows))):
            text, inputs = module_of(row, arguments.form)
            (module := Path(folder, f"{row['name']}.mlir")).write_text(text)
            direct = direct_call(text, inputs, arguments.weights == "constant", options)
            scripted = tilestep.tune(module, backend="transform", **options)
            scripted.save(script := module.with_suffix(".transform.mlir"))
            call, result = stock_call(stock_library(module, script), inputs)
            assert abs(result - direct()).max() < 1e-4 * abs(result).max()
            times = race({"direct": direct, "script": call}, 0.5)
            ratios.append(times["direct"] / times["script"])
            cells = [row["name"], *(f"{1e6 * seconds:.0f} us" for seconds in times.values())]
            cells += [f"{ratios[-1]:.2f}", scripted.layers[0].schedule]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"script's speed ÷ direct's: geomean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"
    )


if __name__ == "__main__":
    main()
