"""Whole models, tuned by the command line, beside ONNX Runtime and OpenVINO."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import networks
import numpy as np
import onnx
import peers
from racing import race

import tilestep
from tilestep.passes.measure.onnx_runtime import aligned, bound_run
from tilestep.passes.mlir.host import host_target

# How each is made, and its seconds of tuning.
MODELS = {
    "resnet18": (lambda: networks.pretrained_resnet(18), 120),
    "resnet50": (lambda: networks.pretrained_resnet(50), 240),
    "mobilenetv2": (lambda: networks.with_random_weights("mobilenetv2"), 120),
}
_OTHER_SECONDS = 90
_PEAK_OF_CHILDREN = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_RUN = {
    "tilestep": "import sys, numpy, tilestep; run = tilestep.load(sys.argv[1])",
    "ORT": """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
run = lambda image: session.run(None, {session.get_inputs()[0].name: image})""",
}


def seconds_and_megabytes(*command):
    """Of a command, with the peak memory of its largest process."""
    started = time.perf_counter()
    measured = [sys.executable, "-c", _PEAK_OF_CHILDREN, *map(str, command)]
    kilobytes = int(subprocess.run(measured, check=True, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - started, kilobytes / 1024


def benchmark(path, seconds, threads, folder, store):
    library = folder / f"model_{threads}.so"
    command, options = (
        Path(sys.executable).with_name("tilestep"),
        ("--threads", threads, "--db", store),
    )
    if seconds:
        seconds_and_megabytes(command, "tune", path, "--time", seconds, *options)
    build_seconds, build_peak = seconds_and_megabytes(
        command, "apply", path, "-o", library, *options
    )

    model = tilestep.load(library)
    shape = model["main"].inputs[0].shape
    image = aligned(np.random.default_rng(0).standard_normal(shape, np.float32))
    logits = model(image)
    expected = np.empty_like(logits)
    runners = {
        "tilestep": lambda: model(image),
        "ORT": bound_run(onnx.load(path), image, expected, threads),
        "OpenVINO": peers.openvino(path, image, threads),
    }
    # Before the race pins this thread: a pool sizes itself once, by the cores that it then sees.
    for runner in runners.values():
        runner()
    times = race(runners, threads, 8)
    call = f"; [run(numpy.ones({shape}, 'f')) for _ in range(3)]"
    peaks = [
        seconds_and_megabytes(sys.executable, "-c", _RUN[name] + call, file)[1]
        for name, file in (("tilestep", library), ("ORT", path))
    ]
    error = np.abs(logits - expected).max()
    return [
        *(f"{times[name] * 1e3:.2f}" for name in runners),
        f"{min(times['ORT'], times['OpenVINO']) / times['tilestep']:.2f}",
        f"{error:.0e} of {np.abs(expected).max():.3g}",
        f"{build_seconds:.0f} s, {build_peak:.0f} MB",
        "{:.0f} / {:.0f}".format(*peaks),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=list(MODELS), help=f"{', '.join(MODELS)}, or ONNX files"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", type=float, help="seconds of tuning a model; 0 for first guesses")
    parser.add_argument("--db", type=Path, help="a store to keep; by default each run starts empty")
    arguments = parser.parse_args()
    print(f"{host_target().key}\n")
    print(
        "| model | threads | tuning | tilestep ms | ORT ms | OpenVINO ms | ratio "
        "| largest logit error | import and build | running MB, ours / ORT |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as temporary:
            folder, path, seconds = Path(temporary), Path(name), _OTHER_SECONDS
            if name in MODELS:
                make, seconds = MODELS[name]
                onnx.save(make(), path := folder / f"{name}.onnx")
            seconds = seconds if arguments.time is None else arguments.time
            for threads in arguments.threads:
                cells = benchmark(
                    path, seconds, threads, folder, arguments.db or folder / "records.db"
                )
                print(
                    f"| {path.stem} | {threads} | {seconds:.0f} s | {' | '.join(cells)} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
