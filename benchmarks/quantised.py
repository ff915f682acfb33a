"""Models quantised by ONNX Runtime's `quantize_static`, beside ONNX Runtime and OpenVINO."""

import argparse
import logging
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx
import peers
from checkouts import ROOT, run_from
from models import MODELS, feeds_of
from racing import race

import tilestep
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.host import host_target

PEERS = {"ORT": peers.onnx_runtime, "OpenVINO": peers.openvino}
_SAMPLES = 4


def quantise(source, target, activations):
    """In the QDQ form, with a scale for each filter, calibrated on noise."""
    from onnxruntime import quantization

    logging.disable(logging.WARNING)
    quantization.quant_pre_process(str(source), str(target), skip_symbolic_shape=True)
    ((name, like),), rng = feeds_of(target, None).items(), np.random.default_rng(1)
    samples = ({name: rng.standard_normal(like.shape, np.float32)} for _ in range(_SAMPLES))

    class Noise(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    kind = quantization.QuantType["QUInt8" if activations == "u8" else "QInt8"]
    quantization.quantize_static(target, target, Noise(), per_channel=True, activation_type=kind)


def quantised_file(name, folder, activations):
    source, target = Path(name), folder / f"{Path(name).stem}_{activations}.onnx"
    if name in MODELS:
        onnx.save(MODELS[name][0](), source := folder / "f32.onnx")
    quantise(source, target, activations)
    return target


def distance(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compare(path, seconds, threads):
    """The seconds of each runner, and how far its result is from ONNX Runtime's."""
    library, feeds = path.with_suffix(f".{threads}.so"), feeds_of(path, None)
    command = ["tune", path, "--time", seconds] if seconds else ["apply", path]
    options = ["-o", library, "--threads", threads, "--db", path.with_suffix(".db")]
    run_from(ROOT, [*command, *options], subprocess.DEVNULL)
    model = tilestep.load(library)
    runners = {"tilestep": lambda: model(*feeds.values())}
    runners |= {name: peer(path, feeds, threads) for name, peer in PEERS.items()}
    results = {name: np.array(run()) for name, run in runners.items()}
    return race(runners, threads, 6), {n: distance(y, results["ORT"]) for n, y in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(MODELS), help=f"{', '.join(MODELS)}, or f32 ONNX files")
    add("--threads", type=int, nargs="+", default=[1, 2])
    add("--time", type=float, default=120, help="seconds of tuning a model; 0 for first guesses")
    add("--activations", choices=("u8", "s8"), default="u8", help="ONNX Runtime prefers u8")
    arguments = parser.parse_args()
    print(f"{host_target().key}, {arguments.time:g} s of tuning\n")
    print("| model | threads | tilestep ms | ORT ms | OpenVINO ms | ratio ", end="")
    print(f"| distance from ORT, ours and OpenVINO's |\n|---|{'--:|' * 6}", flush=True)
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        # A copy of a process whose peers have threads may hang, so these come first.
        make = partial(quantised_file, folder=Path(folder), activations=arguments.activations)
        paths = [isolated([partial(make, name)], name, 900)[0] for name in arguments.models]
        for name, path in zip(arguments.models, paths, strict=True):
            for threads in arguments.threads:
                times, distances = compare(path, arguments.time, threads)
                ratios.append(min(times[peer] for peer in PEERS) / times["tilestep"])
                cells = [Path(name).stem, threads, *(f"{t * 1e3:.2f}" for t in times.values())]
                cells += [f"{ratios[-1]:.2f}", "{tilestep:.3f}, {OpenVINO:.3f}".format(**distances)]
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print(f"\ngeomean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
