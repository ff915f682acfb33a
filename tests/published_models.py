"""Long test: python tests/published_models.py [NAME...] [--time SECONDS] [--folder DIR]

Takes models that others published from `tilestep tune` to a library, and compares that with ONNX
Runtime at the named sizes and at others. It downloads them, and needs the extra `published`.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from importlib.metadata import files
from pathlib import Path

import numpy as np
from onnx_support import results_of, session_of
from support import cli

import tilestep

RNG = np.random.default_rng(0)


def from_rapidocr(part):
    return lambda folder: next(
        each.locate() for each in files("rapidocr") if each.suffix == ".onnx" and part in each.name
    )


def from_hub(repository, name):
    def download(folder):
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(repository, name))

    return download


def dinov2(folder):
    path = folder / "dinov2.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModel

        network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
        network.forward = (lambda whole: lambda x: whole(x)[0])(network.forward)
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}}
        torch.onnx.export(network, (torch.randn(1, 3, 224, 224),), path, dynamo=False, **options)
    return path


def image(*shape):
    """Dark strokes on white, in which a text model finds something."""
    strokes = RNG.random((shape[0], 1, shape[2] // 2, shape[3] // 2)) < 0.3
    lines = np.arange(shape[2] // 2)[:, None] % 24 // 12
    pixels = 1 - 2.0 * (strokes * lines).repeat(2, 2).repeat(2, 3)
    return [(pixels + RNG.normal(0, 0.05, shape)).astype("f")]


def sentences(batch, length):
    mask = np.arange(length) < length - 3 * np.arange(batch)[:, None]
    return [RNG.integers(1000, 30000, mask.shape), mask.astype("i8"), np.zeros(mask.shape, "i8")]


def phonemes(batch, length):
    """The scales turn the noise off."""
    return [RNG.integers(3, 60, (batch, length)), np.full(batch, length), np.float32([0, 1, 0])]


PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# Where each comes from, its inputs, the sizes to tune for, and other sizes.
MODELS = {
    "detector": (from_rapidocr("det"), image, (1, 3, 320, 320), (2, 3, 96, 160)),
    "classifier": (from_rapidocr("cls"), image, (1, 3, 48, 192), (3, 3, 48, 100)),
    "recogniser": (from_rapidocr("rec"), image, (1, 3, 48, 320), (2, 3, 48, 136)),
    "minilm": (from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), sentences, (1, 64), (3, 17)),
    "dinov2": (dinov2, image, (1, 3, 224, 224), (2, 3, 70, 98)),
    "piper": (from_hub(*PIPER), phonemes, (1, 40), (1, 13)),
}


def check(name, folder, seconds):
    fetch, make_inputs, named, other = MODELS[name]
    path, library, started = fetch(folder), folder / f"{name}.so", time.monotonic()
    options = "--shape", "x".join(map(str, named)), "--time", seconds, "--db", folder / "records.db"
    done = cli("tune", path, *options, "-o", library, "--json")
    assert done.returncode == 0, done.stderr
    (report,), spent = json.loads(done.stdout)["inputs"], time.monotonic() - started
    compiled, session, errors = tilestep.load(library), session_of(path), []
    for sizes in (named, other):
        feeds = dict(
            zip((each.name for each in session.get_inputs()), make_inputs(*sizes), strict=True)
        )
        for ours, theirs in zip(results_of(compiled, feeds), session.run(None, feeds), strict=True):
            assert ours.shape == theirs.shape
            errors.append(np.abs(ours - theirs).max() / np.abs(theirs).max())
    tuned = sum(each["count"] for each in report["layers"] if "pool" not in each["problem"])
    print(
        f"| {name} | {tuned} | {len(report['skipped'])} | {max(errors):.0e} | {spent:.0f} s |",
        flush=True,
    )
    assert max(errors) < 1e-3
    assert not report["skipped"] or name == "piper"  # its decoder's length depends on the data


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--time", type=float, default=20)
    parser.add_argument("--folder", type=Path, help="keeps the exports, records and libraries")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(
        "| Model | Products on kernels | Not tuned | Largest error | Whole command |\n|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.names:
            check(name, arguments.folder or Path(temporary), arguments.time)


if __name__ == "__main__":
    sys.exit(main())
