"""Models through `tvm.compile` with our pipeline, beside our own library and ONNX Runtime."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import networks
import onnx
import peers
import published
import tvm
from models import IMAGE
from quantised import distance, quantised_file
from racing import race
from tvm.relax.frontend.onnx import from_onnx

import tilestep
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.tvm import pipeline


def dynamic_resnet(folder):
    model = networks.pretrained_resnet(18)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.save(model, path := folder / "resnet18.onnx")
    return path


# Where each comes from, its inputs, and the typical shape of the first if that is dynamic.
MODELS = {
    "resnet18_dynamic": (dynamic_resnet, IMAGE, "1x3x224x224"),
    "mobilenetv2_int8": (partial(quantised_file, "mobilenetv2", activations="u8"), IMAGE, None),
    "minilm": (published.minilm, published.sentences(1, 128), "1x128"),
}


def compare(path, arrays, shape, arguments, folder):
    """The seconds of each, and how far TVM's result is from the library's.

    The two share their records, so that the luck of a search does not count.
    """
    options = {"shapes": shape, "threads": arguments.threads, "db": folder / "records.db"}
    search = partial(tilestep.tune, time=arguments.time) if arguments.time else tilestep.apply
    search(path, **options).save(saved := folder / f"{Path(path).stem}.so")
    library, model = tilestep.load(saved), onnx.load(path)
    budget = {"time": arguments.time} if arguments.backend == "tvm" and arguments.time else {}
    flow = pipeline(measure=bool(budget), backend=arguments.backend, **budget, **options)
    target = tvm.target.Target.from_device(tvm.cpu())
    built = tvm.compile(from_onnx(model), target, relax_pipeline=flow)
    function = tvm.relax.VirtualMachine(built, tvm.cpu())["main"]
    tensors = list(map(tvm.runtime.tensor, arrays))
    feeds = {each.name: array for each, array in zip(model.graph.input, arrays, strict=True)}
    runners = {"TVM": lambda: function(*tensors), "library": lambda: library(*arrays)}
    runners["ORT"] = peers.onnx_runtime(path, feeds, arguments.threads)
    apart = distance(function(*tensors).numpy(), library(*arrays))
    return race(runners, arguments.threads, arguments.seconds), apart


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    add("--time", type=float, default=120, help="seconds of tuning a model; 0 for first guesses")
    add("--seconds", type=float, default=5, help="of racing")
    add("--threads", type=int, default=1)
    add("--backend", choices=("mlir", "tvm"), default="mlir")
    arguments = parser.parse_args()
    print(f"{host_target().key}, {arguments.time:g} s of tuning\n")
    print("| model | through TVM ms | library ms | ORT ms | against the library ", end="")
    print(f"| against ORT | distance from the library |\n|---|{'--:|' * 6}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A copy of a process whose peers have threads may hang, so these come first.
        paths = [isolated([partial(MODELS[m][0], folder)], m, 900)[0] for m in arguments.models]
        for model, path in zip(arguments.models, paths, strict=True):
            times, apart = compare(path, *MODELS[model][1:], arguments, folder)
            cells = [f"{seconds * 1e3:.2f}" for seconds in times.values()]
            cells += [f"{times[peer] / times['TVM']:.2f}" for peer in ("library", "ORT")]
            print(f"| {model} | {' | '.join(cells)} | {apart:.0e} |", flush=True)


if __name__ == "__main__":
    main()
