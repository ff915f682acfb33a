"""Models inside ONNX Runtime, beside the same models as libraries and as ONNX Runtime runs them.

The detector has an unsupported node in its middle, and its library is of the model without it.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import models
import numpy as np
import onnx
import onnxruntime
import published
from onnx import helper, numpy_helper
from racing import race

import tilestep
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.host import host_target

MODELS = {name: (fetch, arrays) for name, (fetch, arrays, _) in models.ALL_MODELS.items()}
MODELS["detector"] = published.from_rapidocr("det"), published.image(1, 3, 480, 640)
_PATIENCE = 900


def with_foreign_node(path, folder):
    """It follows the middle convolution, and its triangle is so large that it changes nothing."""
    model = onnx.load(path)
    places = [i for i, node in enumerate(model.graph.node) if node.op_type == "Conv"]
    middle = model.graph.node[place := places[len(places) // 2]]
    name, middle.output[0] = middle.output[0], "before"
    model.graph.initializer.append(numpy_helper.from_array(np.array(1 << 20), "diagonal"))
    foreign = helper.make_node(
        "Trilu", ["before", "diagonal"], [name], upper=0, domain="com.microsoft"
    )
    model.graph.node.insert(place + 1, foreign)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    model.ir_version = max(4, model.ir_version)
    onnx.save(model, changed := folder / "foreign.onnx")
    return changed


def session_of(path, threads, library=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    if library:
        options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def row(path, source, feeds, folder, threads, arguments):
    def run(verb, *words):
        options = ["--threads", threads, "--db", arguments.db or folder / "records.db"]
        command = [Path(sys.executable).with_name("tilestep"), verb, *words, *options]
        command += models.shape_options(path, feeds)
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)

    if arguments.time:
        run("tune", *{path, source}, "--time", arguments.time)
    run("apply", path, "-o", library := folder / f"library_{threads}.so")
    run("apply", source, "-o", inside := folder / f"inside_{threads}.onnx")
    sessions = {
        "inside": session_of(inside, threads, inside.with_suffix(".so")),
        "ORT": session_of(source, threads),
    }
    runners = {name: partial(session.run, None, feeds) for name, session in sessions.items()}
    runners["library"] = partial(tilestep.load(library), *feeds.values())
    # Before the race pins this thread: a pool sizes itself once, by the cores that it then sees.
    ours, expected, _ = (runner() for runner in runners.values())
    times = race(runners, threads, arguments.seconds)
    regions = sum(x.domain.startswith("tilestep") for x in onnx.load(inside).graph.node)
    return [
        str(regions),
        *(f"{times[name] * 1e3:.2f}" for name in ("library", "inside", "ORT")),
        *(f"{times[name] / times['inside']:.3f}" for name in ("library", "ORT")),
        f"{np.abs(ours[0] - expected[0]).max() / np.abs(expected[0]).max():.0e}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models", nargs="*", default=list(MODELS), help=f"{', '.join(MODELS)}, or ONNX files"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", type=float, default=0, help="seconds of tuning a model")
    parser.add_argument("--seconds", type=float, default=4, help="of each race")
    parser.add_argument("--db", type=Path, help="a store to keep; by default each run starts empty")
    arguments = parser.parse_args()
    print(f"{host_target().key}, ONNX Runtime {onnxruntime.__version__}\n")
    headings = ["model", "threads", "regions", "library ms", "inside ms", "ORT ms"]
    headings += ["of the library's speed", "of ORT's speed", "error"]
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        # All are fetched first: a copy of a process whose sessions have threads may hang.
        cases = []
        for number, name in enumerate(arguments.models):
            (folder := Path(temporary, str(number))).mkdir()
            fetch, arrays = MODELS.get(name, (None, None))
            (path,) = isolated([partial(fetch, folder)], name, _PATIENCE) if fetch else [Path(name)]
            source = with_foreign_node(path, folder) if name == "detector" else path
            cases.append((Path(name).stem, path, source, models.feeds_of(path, arrays), folder))
        for name, *case in cases:
            for threads in arguments.threads:
                cells = row(*case, threads, arguments)
                print(f"| {name} | {threads} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
