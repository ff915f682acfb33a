"""Long test: python tests/published_models.py [NAME...] [--time SECONDS] [--folder DIR]

Takes models that others published from `tilestep tune` to a library, and compares that with ONNX
Runtime at the named sizes and at others. It downloads them, and needs the extra `published`.

Some models magnify the last bit of a tensor, so that no two runners agree on their results. Such
tensors become results too, and ONNX Runtime goes on from our values of them.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_support import results_of, session_of
from support import cli

import tilestep

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from published import (
    dinov2,
    from_rapidocr,
    image,
    kokoro,
    minilm,
    minilm_int8,
    phonemes,
    piper,
    sentences,
    utterance,
)

FLOAT = onnx.TensorProto.FLOAT


def kokoro_cuts(graph):
    """Its pitch, the huge angles that it sums from that, a spectrum, and the phases of its bins."""
    ends = "decoder/Unsqueeze", "l_sin_gen/Transpose_3", "generator/STFT", "generator/Concat_3"
    return [node.output[0] for node in graph.node if node.name.endswith(ends)]


def before_rounding(graph):
    return [node.input[0] for node in graph.node if node.op_type == "DynamicQuantizeLinear"]


# Where each comes from, its inputs, the sizes to tune for, and other sizes.
MODELS = {
    "detector": (from_rapidocr("det"), image, (1, 3, 320, 320), (2, 3, 96, 160)),
    "classifier": (from_rapidocr("cls"), image, (1, 3, 48, 192), (3, 3, 48, 100)),
    "recogniser": (from_rapidocr("rec"), image, (1, 3, 48, 320), (2, 3, 48, 136)),
    "minilm": (minilm, sentences, (1, 64), (3, 17)),
    "dinov2": (dinov2, image, (1, 3, 224, 224), (2, 3, 70, 98)),
    "piper": (piper, phonemes, (1, 40), (1, 13)),
    "minilm_int8": (minilm_int8, sentences, (1, 64), (3, 17)),
    "minilm_int8_by_parts": (minilm_int8, sentences, (1, 64), (3, 17)),
    "minilm_int8_through_tvm": (minilm_int8, sentences, (1, 128), (3, 17)),
    "kokoro": (kokoro, utterance, (1, 16), (1, 9)),
}
CUTS = {"kokoro": kokoro_cuts}
CUTS |= dict.fromkeys(("minilm_int8_by_parts", "minilm_int8_through_tvm"), before_rounding)
# Of the largest output. Other models get a thousandth.
BOUNDS = {"minilm_int8": 0.2, "minilm_int8_by_parts": 2e-5, "minilm_int8_through_tvm": 2e-5}


def session_by_parts(model, cuts):
    """Whoever reads one of the cuts reads the input `given NAME` instead."""
    graph = model.graph
    for node in graph.node:
        node.input[:] = [f"given {name}" if name in cuts else name for name in node.input]
    for name in cuts:
        graph.input.append(helper.make_tensor_value_info(f"given {name}", FLOAT, None))
    # Without VNNI its sums of signed weights saturate. Adding 128 to these and their zero does not.
    products = (node for node in graph.node if node.op_type == "MatMulInteger")
    steps = {name for node in products for name in node.input[1::2]}
    for tensor in graph.initializer:
        if tensor.name in steps and (array := numpy_helper.to_array(tensor)).dtype == np.int8:
            tensor.CopyFrom(
                numpy_helper.from_array(np.asarray(array.view("u1") ^ 128), tensor.name)
            )
    return session_of(model)


def tuned_library(path, shape, folder, seconds):
    """What runs it, and how many products it has on kernels."""
    library = folder / f"{Path(path).stem}.so"
    options = "--shape", shape, "--time", seconds, "--db", folder / "records.db"
    done = cli("tune", path, *options, "-o", library, "--json")
    assert done.returncode == 0, done.stderr
    (report,) = json.loads(done.stdout)["inputs"]
    assert report["check"] and not report["skipped"]
    tuned = sum(each["count"] for each in report["layers"] if "pool" not in each["problem"])
    return partial(results_of, tilestep.load(library)), tuned


def through_tvm(path, shape, folder, seconds):
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    from tilestep.plugin.tvm import pipeline

    flow = pipeline(time=seconds, shapes=shape, db=folder / "records.db")
    target = tvm.target.Target.from_device(tvm.cpu())
    built = tvm.compile(from_onnx(onnx.load(path)), target, relax_pipeline=flow)
    main = tvm.relax.VirtualMachine(built, tvm.cpu())["main"]
    return lambda feeds: [x.numpy() for x in main(*map(tvm.runtime.tensor, feeds.values()))], "-"


def check(name, folder, seconds):
    fetch, make_inputs, named, other = MODELS[name]
    model = onnx.load(path := fetch(folder))
    inputs = [each.name for each in model.graph.input]
    if cuts := list(dict.fromkeys(CUTS[name](model.graph))) if name in CUTS else []:
        model.graph.output.extend(helper.make_tensor_value_info(cut, FLOAT, None) for cut in cuts)
        onnx.save(model, path := folder / f"{name}.onnx")
    build, started = through_tvm if name.endswith("tvm") else tuned_library, time.monotonic()
    run, tuned = build(path, "x".join(map(str, named)), folder, seconds)
    spent, session, errors = time.monotonic() - started, session_by_parts(model, cuts), []
    for sizes in (named, other):
        feeds = dict(zip(inputs, make_inputs(*sizes), strict=True))
        results = run(feeds)
        given = {f"given {cut}": x for cut, x in zip(cuts[::-1], results[::-1], strict=False)}
        for ours, theirs in zip(results, session.run(None, feeds | given), strict=True):
            assert ours.shape == theirs.shape
            errors.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
    print(f"| {name} | {tuned} | {np.max(errors):.0e} | {spent:.0f} s |", flush=True)
    assert np.max(errors) < BOUNDS.get(name, 1e-3), errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--time", type=float, default=20)
    parser.add_argument("--folder", type=Path, help="keeps the exports, records and libraries")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Model | Products on kernels | Largest error | Whole command |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.names:
            check(name, arguments.folder or Path(temporary), arguments.time)


if __name__ == "__main__":
    sys.exit(main())
