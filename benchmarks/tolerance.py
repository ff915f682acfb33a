"""Trained models within a tolerance, beside their own f32 and the peers' narrow settings."""

import argparse
import logging
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnx
import peers
import published
import real_inputs
from models import ALL_MODELS, feeds_of
from racing import race
from runtimes import MOBILE, from_timm, kept

import tilestep
from tilestep.passes.mlir.host import host_target
from tilestep.schedules.conv.reference import relative_error

MODELS = {
    "resnet50": (ALL_MODELS["resnet50"][0], real_inputs.photographs),
    "mobilenetv3_224": (from_timm(MOBILE["mobilenetv3"], 224), real_inputs.photographs),
    "minilm": (published.minilm, real_inputs.sentences),
    "whisper": (ALL_MODELS["whisper"][0], real_inputs.speech),
}


def narrow_peers(path, samples, folder):
    """Each as a function from inputs to a call."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        left = iter(samples)

        def get_next(self):
            return next(self.left, None)

    static, dynamic, unsigned = (
        folder / "static.onnx",
        folder / "dynamic.onnx",
        quantization.QuantType.QUInt8,
    )
    model = onnx.load(path)
    if model.opset_import[0].version < 13:  # the first with a scale for each channel
        model = onnx.version_converter.convert_version(model, 13)
    quantization.quantize_static(
        model, static, Reader(), per_channel=True, activation_type=unsigned
    )
    has_convolutions = any(node.op_type == "Conv" for node in onnx.load(path).graph.node)
    quantization.quantize_dynamic(
        path, dynamic, **{"weight_type": unsigned} if has_convolutions else {}
    )
    return {
        "ORT static": lambda feeds: peers.onnx_runtime(static, feeds, 1),
        "ORT dynamic": lambda feeds: peers.onnx_runtime(dynamic, feeds, 1),
        "OpenVINO bf16": lambda feeds: peers.openvino(path, feeds, 1, "bf16"),
    }


def errors_of(run, feeds, unseen, expected):
    """`run` reads `feeds`, which each input is copied into."""
    found = []
    for sample, right in zip(unseen, expected, strict=False):
        for name, array in sample.items():
            feeds[name][...] = array
        found.append(relative_error(np.asarray(run()), right))
    return np.array(found)


def compare(path, inputs, given, folder):
    rng, store = np.random.default_rng(0), folder / "db"
    names = list(feeds := feeds_of(path, next(inputs(rng, 1))))
    samples, unseen = (
        [dict(zip(names, arrays, strict=True)) for arrays in inputs(rng, count)]
        for count in (given.samples, given.unseen)
    )
    peer, expected = peers.onnx_runtime(path, feeds, 1), []
    for sample in unseen:
        for name, array in sample.items():
            feeds[name][...] = array
        expected.append(peer().copy())
    plain = tilestep.apply(path, inputs=samples[:1], db=store).compile()
    runners, notes = {"f32": lambda: plain(**feeds)}, {}
    for tolerance in given.tolerances:
        started = time.perf_counter()
        result = tilestep.apply(path, inputs=samples, tolerance=tolerance, db=store)
        seconds, model = time.perf_counter() - started, result.compile()
        runners[tolerance] = lambda model=model: model(**feeds)
        errors = errors_of(runners[tolerance], feeds, unseen, expected)
        within = f"{(errors <= tolerance).sum()} of {len(errors)} within"
        notes[tolerance] = (
            f"{errors.max():.1e} | {within}; search {seconds:.0f} s; {result.precisions}"
        )
    for name, make in narrow_peers(path, samples, folder).items() if given.peers else ():
        runners[name] = make(feeds)
        notes[name] = f"{errors_of(runners[name], feeds, unseen[:8], expected).max():.1e} |"
    times = race(runners, 1, 3)
    for name, note in notes.items():
        print(f"| {path.stem} | {name} | {times['f32'] / times[name]:.2f} | {note} |", flush=True)
    return {tolerance: times["f32"] / times[tolerance] for tolerance in given.tolerances}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--tolerances", type=float, nargs="+", default=[1e-3, 3e-2])
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--unseen", type=int, default=100)
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models")
    given, ratios = parser.parse_args(), []
    logging.disable(logging.WARNING)
    print(host_target().key)
    print("| Model | Setting | Speed ÷ our f32 | Largest error | |\n|---|---|--:|--:|---|")
    for name in given.models:
        with tempfile.TemporaryDirectory() as temporary:
            make, inputs = MODELS[name]
            path = kept(name, given.keep or Path(temporary), make)
            ratios.append(compare(path, inputs, given, Path(temporary)))
    for tolerance in given.tolerances:
        print(f"geomean at {tolerance:g}: {geometric_mean(x[tolerance] for x in ratios):.2f}")


if __name__ == "__main__":
    main()
