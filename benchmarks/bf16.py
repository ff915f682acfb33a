"""f32 models that multiply in bf16, beside OpenVINO's bf16. It needs a CPU that has bf16."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import peers
from checkouts import ROOT, run_from
from models import ALL_MODELS, feeds_of
from quantised import distance
from racing import race

import tilestep
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.cpu.dots import has_bf16


def compare(path, feeds, seconds, threads):
    """The seconds of each runner, and how far its result is from ONNX Runtime's in f32."""
    library, store = path.with_suffix(f".{threads}.so"), path.with_suffix(".db")
    options = ["--time", seconds, "--threads", threads, "--precision", "bf16", "--db", store]
    run_from(ROOT, ["tune", path, "-o", library, *options], subprocess.DEVNULL)
    model, expected = tilestep.load(library), peers.onnx_runtime(path, feeds, 1)()
    runners = {"tilestep": lambda: model(*feeds.values())}
    runners["OpenVINO"] = peers.openvino(path, feeds, threads, precision="bf16")
    errors = [distance(np.array(run()), expected) for run in runners.values()]
    return list(race(runners, threads, 6).values()), errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50", "convnext"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", type=float, default=120, help="seconds of tuning a model")
    parser.add_argument("--anyway", action="store_true", help="run without bf16, in f32")
    arguments, ratios = parser.parse_args(), []
    if not (has_bf16(host_target()) or arguments.anyway):
        sys.exit(f"{host_target().key} has no bf16")
    print(f"{host_target().key}, {arguments.time:g} s of tuning\n")
    print("| model | threads | tilestep ms | OpenVINO ms | ratio | error | OpenVINO's error |")
    print(f"|---|{'--:|' * 6}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        paths = {}  # these come first, as a copy of a process whose peers have threads may hang
        for name in arguments.models:
            (folder := Path(temporary, name)).mkdir()
            (paths[name],) = isolated([partial(ALL_MODELS[name][0], folder)], name, 900)
        for name, path in paths.items():
            for threads in arguments.threads:
                feeds = feeds_of(path, ALL_MODELS[name][1])
                times, errors = compare(path, feeds, arguments.time, threads)
                ratios.append(times[1] / times[0])
                cells = [name, str(threads), *(f"{t * 1e3:.2f}" for t in times)]
                cells += [f"{ratios[-1]:.2f}", *(f"{error:.1e}" for error in errors)]
                print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\ngeomean {geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}")


if __name__ == "__main__":
    main()
