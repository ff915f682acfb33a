"""Whole models, tuned by the release and by this tree, and raced side by side."""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx
from checkouts import RELEASE, ROOT, checkout, run_from
from models import MODELS
from racing import race

import tilestep
from tilestep.passes.measure.onnx_runtime import aligned
from tilestep.passes.mlir.host import host_target


def tuned(root, model, library, seconds, threads):
    """The library, tuned from an empty store unless it is there already."""
    if not library.exists():
        store = library.with_suffix(".db")
        store.unlink(missing_ok=True)
        words = ["tune", model, "-o", library, "--time", seconds, "--threads", threads]
        with library.with_suffix(".txt").open("w") as table:
            run_from(root, [*words, "--db", store], table)
    return library


def compare(libraries, threads, seconds):
    """The seconds of a call of each, and the largest difference between their results."""
    models = {name: tilestep.load(library) for name, library in libraries.items()}
    shape = models["release"]["main"].inputs[0].shape
    image = aligned(np.random.default_rng(0).standard_normal(shape, np.float32))
    old, new = (model(image) for model in models.values())
    runners = {name: lambda model=model: model(image) for name, model in models.items()}
    return race(runners, threads, seconds), np.abs(old - new).max() / np.abs(old).max()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(MODELS), help=f"{', '.join(MODELS)}, or ONNX files")
    add("--threads", type=int, default=2)
    add("--time", type=float, default=120, help="seconds of tuning a model, for each side")
    add("--race", type=float, default=15, help="seconds of racing a model")
    add("--revision", default=RELEASE, help="the release, in git")
    add("--release", type=Path, help="an existing checkout of the release, in place of git")
    add("--libraries", type=Path, help="a folder that keeps the libraries; those in it are reused")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    threads, seconds, ratios = arguments.threads, arguments.time, []
    print(f"{host_target().key}, {threads} threads, {seconds:g} s of tuning\n")
    print("| model | release ms | this tree ms | ratio | difference of the results |")
    print("|---|--:|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.libraries or Path(temporary)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        release = arguments.release or checkout(arguments.revision, Path(temporary, "release"))
        for name in arguments.models:
            path = Path(name)
            if name in MODELS:
                onnx.save(MODELS[name][0](), path := Path(temporary, f"{name}.onnx"))
            libraries = {}
            for side, root in (("release", release.resolve()), ("tree", ROOT)):
                library = folder / f"{path.stem}_{side}_{threads}_{seconds:g}s.so"
                libraries[side] = tuned(root, path, library, seconds, threads)
            times, difference = compare(libraries, threads, arguments.race)
            ratios.append(times["release"] / times["tree"])
            cells = (f"{times[side] * 1e3:.2f}" for side in libraries)
            row = path.stem, *cells, f"{ratios[-1]:.3f}", f"{difference:.0e}"
            print(f"| {' | '.join(row)} |", flush=True)
    print(f"\ngeomean {geometric_mean(ratios):.3f}, lowest {min(ratios):.3f}")


if __name__ == "__main__":
    main()
