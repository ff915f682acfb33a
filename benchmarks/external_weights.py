"""A library with external weights: its size, its time to load, and its speed."""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import networks
import numpy as np
import onnx
import onnxruntime
from racing import race

import tilestep


def seconds_to_open(openers, rounds):
    """They take turns. Closing is not counted."""
    times = {name: [] for name in openers}
    for _ in range(rounds):
        for name, opener in openers.items():
            start = time.perf_counter()
            opened = opener()
            times[name].append(time.perf_counter() - start)
            del opened
    return {name: median(own) for name, own in times.items()}


def measure(path, folder, arguments):
    threads, libraries = arguments.threads, {}
    for weights in ("constant", "external"):
        libraries[weights] = folder / f"{weights}.so"
        tilestep.apply(path, weights=weights, threads=threads).save(libraries[weights])
    size = sum((folder / f"external{end}").stat().st_size for end in (".so", ".safetensors"))
    print(f"{path.stem}: the two files take {size / path.stat().st_size:.3f} of the ONNX file")

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    openers = {
        "ours": lambda: tilestep.load(libraries["external"]),
        "peer": lambda: onnxruntime.InferenceSession(path, options),
    }
    ours, peer = seconds_to_open(openers, arguments.rounds).values()
    print(f"  loading takes {1e3 * ours:.0f} ms, {ours / peer:.2f} of ONNX Runtime's time")

    models = {name: tilestep.load(library) for name, library in libraries.items()}
    rng = np.random.default_rng(0)
    inputs = [
        rng.uniform(0, 2, [n or 1 for n in p.shape]).astype(p.dtype)
        for p in models["external"].inputs
    ]
    runners = {name: lambda model=model: model(*inputs) for name, model in models.items()}
    built_in, external = race(runners, threads, arguments.time).values()
    print(f"  a call takes {1e3 * external:.2f} ms, at {built_in / external:.3f} of the speed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="ONNX files. [default: ResNet-18]")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=11, help="of loading")
    parser.add_argument("--time", type=float, default=8, help="seconds of each race")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not arguments.models:
            arguments.models = [folder / "resnet18.onnx"]
            onnx.save(networks.pretrained_resnet(18), arguments.models[0])
        for path in arguments.models:
            measure(path, folder, arguments)


if __name__ == "__main__":
    main()
