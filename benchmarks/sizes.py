"""Models with dynamic sizes, tuned for one shape and raced at others."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

import networks
import numpy as np
import onnx
import onnxruntime
import openvino
import published
from racing import race

import tilestep
from tilestep.passes.mlir.host import host_target


def made_dynamic(name, make):
    def save(folder):
        model = make()
        del model.graph.value_info[:]
        for value in (model.graph.input[0], *model.graph.output):
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if axis != 1:
                    dim.dim_param = f"{value.name}{axis}"
        onnx.save(model, path := folder / f"{name}.onnx")
        return path

    return save


def images(*sizes):
    return published.image, [(batch, 3, height, width) for batch, height, width in sizes]


# Where each comes from, its inputs, and its shapes. It is tuned for the first.
MODELS = {
    "recogniser": (
        published.from_rapidocr("rec"),
        *images((1, 48, 320), (1, 48, 160), (1, 48, 632), (6, 48, 328)),
    ),
    "detector": (
        published.from_rapidocr("det"),
        *images((1, 320, 320), (1, 160, 192), (1, 640, 608), (4, 288, 352)),
    ),
    "piper": (published.piper, published.phonemes, [(1, 40), (1, 21), (1, 79), (2, 33)]),
    "resnet18": (
        made_dynamic("resnet18", lambda: networks.pretrained_resnet(18)),
        *images((1, 224, 224), (1, 112, 128), (1, 448, 400), (8, 200, 250)),
    ),
    "unet": (
        made_dynamic("unet", lambda: networks.with_random_weights("unet")),
        *images((1, 256, 256), (1, 128, 144), (1, 512, 480), (3, 208, 240)),
    ),
}


def text_of(shape):
    return "x".join(map(str, shape))


def built(path, library, arguments, *options):
    """Tuned from an empty store, unless the library is there already."""
    if not library.exists():
        verb = ("tune", "--time", arguments.time) if arguments.time else ("apply",)
        words = [*verb, path, "-o", library, "--db", library.with_suffix(".db"), *options]
        command = [Path(sys.executable).with_name("tilestep"), *words]
        command += ["--threads", arguments.threads]
        with library.with_suffix(".txt").open("w") as table:
            subprocess.run(list(map(str, command)), check=True, stdout=table, stderr=table)
    return tilestep.load(library)


def made_static(path, inputs, copy):
    model = onnx.load(path)
    for value, array in zip(model.graph.input, inputs, strict=True):
        for dim, size in zip(value.type.tensor_type.shape.dim, array.shape, strict=True):
            dim.dim_value = size
    onnx.save(model, copy)
    return copy


def peers_of(path, threads):
    """Each takes the list of inputs. OpenVINO would lower the precision if it were not told."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(str(path), "CPU", settings).create_infer_request()
    return {
        "ORT": lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0],
        "OpenVINO": lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True),
    }


def rows_of(name, folder, arguments):
    """For each shape, the seconds of each runner."""
    fetch, make_inputs, shapes = MODELS[name]
    path, stem = fetch(folder), f"{name}_{arguments.threads}_{arguments.time:g}s"
    model = built(path, folder / f"{stem}.so", arguments, "--shape", text_of(shapes[0]))
    shared = {"tilestep": lambda inputs: model(*inputs)} | peers_of(path, arguments.threads)
    for shape in shapes:
        inputs, calls = make_inputs(*shape), dict(shared)
        if arguments.static:
            copy = made_static(path, inputs, folder / "static.onnx")
            static = built(copy, folder / f"{stem}_{text_of(shape)}.so", arguments)
            calls["static"] = lambda inputs, static=static: static(*inputs)
        results = {who: call(inputs) for who, call in calls.items()}
        error = np.abs(results["tilestep"] - results["ORT"]).max() / np.abs(results["ORT"]).max()
        runners = {who: lambda call=call, given=inputs: call(given) for who, call in calls.items()}
        yield shape, race(runners, arguments.threads, arguments.race), error


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    add("--threads", type=int, default=1)
    add("--time", type=float, default=60, help="seconds of tuning a library; 0 for first guesses")
    add("--race", type=float, default=3, help="seconds of racing at one shape")
    add("--static", action="store_true", help="also race a static build for each shape")
    add("--libraries", type=Path, help="a folder that keeps the libraries; those in it are reused")
    return parser.parse_args()


def main():
    arguments, unnamed = parse_arguments(), []
    print(f"{host_target().key}, {arguments.threads} threads, {arguments.time:g} s of tuning\n")
    print("| model | shape | tilestep ms | ORT ms | OpenVINO ms | ratio | of static | error |")
    print("|---|---|--:|--:|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.libraries or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.models:
            for number, (shape, times, error) in enumerate(rows_of(name, folder, arguments)):
                ratio = min(times["ORT"], times["OpenVINO"]) / times["tilestep"]
                unnamed += [ratio] * (number > 0)
                share = f"{times['static'] / times['tilestep']:.0%}" if arguments.static else "-"
                cells = (f"{times[who] * 1e3:.1f}" for who in ("tilestep", "ORT", "OpenVINO"))
                label = text_of(shape) + " (hint)" * (number == 0)
                row = name, label, *cells, f"{ratio:.2f}", share, f"{error:.0e}"
                print(f"| {' | '.join(row)} |", flush=True)
    print(f"\nat unnamed shapes: geomean {geometric_mean(unnamed):.2f}, lowest {min(unnamed):.2f}")


if __name__ == "__main__":
    main()
