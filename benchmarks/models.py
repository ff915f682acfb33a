"""Whole models, tuned by the command line, beside ONNX Runtime, OpenVINO, ncnn and MNN."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import networks
import numpy as np
import onnx
import peers
import published
from racing import race

import tilestep
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.host import host_target


def saved(make):
    def save(folder):
        onnx.save(make(), path := folder / "model.onnx")
        return path

    return save


def noise(*shape):
    return [np.random.default_rng(0).standard_normal(shape, np.float32)]


IMAGE = noise(1, 3, 224, 224)
# The networks for images: how each is made, and its seconds of tuning.
MODELS = {
    "resnet18": (lambda: networks.pretrained_resnet(18), 120),
    "resnet50": (lambda: networks.pretrained_resnet(50), 240),
    "mobilenetv2": (lambda: networks.with_random_weights("mobilenetv2"), 120),
}
# Where each comes from, its inputs, and its seconds of tuning.
ALL_MODELS = {
    **{name: (saved(make), IMAGE, seconds) for name, (make, seconds) in MODELS.items()},
    "convnext": (saved(lambda: networks.with_random_weights("convnext_atto")), IMAGE, 120),
    "whisper": (networks.whisper_encoder, noise(1, 80, 3000), 120),
    "dinov2": (published.dinov2, IMAGE, 120),
    "minilm": (published.minilm, published.sentences(1, 128), 120),
}
_AGREEMENT = 1e-2  # of the largest output; a peer that differs more runs another model
_PATIENCE = 900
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
run = lambda **feeds: session.run(None, feeds)""",
}
_THRICE = "; feeds = dict(numpy.load(sys.argv[2])); [run(**feeds) for _ in range(3)]"


def seconds_and_megabytes(*command):
    """Of a command, with the peak memory of its largest process."""
    started = time.perf_counter()
    measured = [sys.executable, "-c", _PEAK_OF_CHILDREN, *map(str, command)]
    kilobytes = int(subprocess.run(measured, check=True, stdout=subprocess.PIPE).stdout)
    return time.perf_counter() - started, kilobytes / 1024


def able_peers(path, feeds):
    """Those that run the model rightly. Each is tried in a process of its own, which it may end."""
    able, expected = [], None
    for name, peer in peers.OF_MODELS.items():
        try:
            job = partial(lambda peer: np.array(peer(path, feeds, 1)()).ravel(), peer)
            (result,) = isolated([job], name, _PATIENCE)
            expected = result if expected is None else expected
            if not (error := np.abs(result - expected).max() / np.abs(expected).max()) < _AGREEMENT:
                raise ValueError(f"its result differs by {error:.0e}")
            able.append(name)
        except Exception as error:  # the peers' errors have no common class
            print(f"{name} is left out: {' '.join(str(error).split())[-200:]}", file=sys.stderr)
    return able


def feeds_of(path, arrays):
    """Without arrays, noise in the shape that the model declares."""
    graph = onnx.load(path, load_external_data=False).graph
    arrays = arrays or noise(*(dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim))
    return {
        value.name: peers.aligned(array) for value, array in zip(graph.input, arrays, strict=False)
    }


def shape_options(path, feeds):
    """They name the sizes of the first input, if the model leaves any open."""
    first, array = next(iter(feeds.items()))
    declared = onnx.load(path, load_external_data=False).graph.input[0].type.tensor_type.shape
    is_static = all(dim.dim_value for dim in declared.dim)
    return [] if is_static else ["--shape", f"{first}={'x'.join(map(str, array.shape))}"]


def benchmark(path, feeds, able, seconds, threads, folder, store):
    library, command = folder / f"model_{threads}.so", Path(sys.executable).with_name("tilestep")
    options = ["--threads", threads, "--db", store, *shape_options(path, feeds)]
    if seconds:
        seconds_and_megabytes(command, "tune", path, "--time", seconds, *options)
    build_seconds, build_peak = seconds_and_megabytes(
        command, "apply", path, "-o", library, *options
    )

    model, result = tilestep.load(library), peers.first_result(path)
    runners = {"tilestep": lambda: model(*feeds.values())}
    runners |= {name: peers.OF_MODELS[name](path, feeds, threads) for name in able}
    # Before the race pins this thread: a pool sizes itself once, by the cores that it then sees.
    for runner in runners.values():
        runner()
    times = race(runners, threads, 8)
    np.savez(arrays := folder / "feeds.npz", **feeds)
    peaks = [
        seconds_and_megabytes(sys.executable, "-c", _RUN[name] + _THRICE, file, arrays)[1]
        for name, file in (("tilestep", library), ("ORT", path))
    ]
    expected = runners["ORT"]()
    error = np.abs(model.run(**feeds)[result] - expected).max()
    return [
        *(
            f"{times[name] * 1e3:.2f}" if name in times else "-"
            for name in ("tilestep", *peers.OF_MODELS)
        ),
        f"{min(times[name] for name in able) / times['tilestep']:.2f}",
        f"{error:.0e} of {np.abs(expected).max():.3g}",
        f"{build_seconds:.0f} s, {build_peak:.0f} MB",
        "{:.0f} / {:.0f}".format(*peaks),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=list(ALL_MODELS),
        help=f"{', '.join(ALL_MODELS)}, or ONNX files",
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", type=float, help="seconds of tuning a model; 0 for first guesses")
    parser.add_argument("--db", type=Path, help="a store to keep; by default each run starts empty")
    arguments = parser.parse_args()
    print(f"{host_target().key}\n")
    headings = ["model", "threads", "tuning", *(f"{n} ms" for n in ("tilestep", *peers.OF_MODELS))]
    headings += ["ratio", "largest error", "import and build", "running MB, ours / ORT"]
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        # All trials come first: a copy of a process whose peers have threads may hang.
        cases = []
        for number, name in enumerate(arguments.models):
            (folder := Path(temporary, str(number))).mkdir()
            fetch, arrays, seconds = ALL_MODELS.get(name, (None, None, _OTHER_SECONDS))
            (path,) = isolated([partial(fetch, folder)], name, _PATIENCE) if fetch else [Path(name)]
            feeds = feeds_of(path, arrays)
            seconds = seconds if arguments.time is None else arguments.time
            cases.append((Path(name).stem, path, feeds, able_peers(path, feeds), seconds, folder))
        for name, path, feeds, able, seconds, folder in cases:
            store = arguments.db or folder / "records.db"
            for threads in arguments.threads:
                cells = benchmark(path, feeds, able, seconds, threads, folder, store)
                print(f"| {name} | {threads} | {seconds:.0f} s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
