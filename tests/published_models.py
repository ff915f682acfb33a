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
from pathlib import Path

import numpy as np
import onnx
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


def kokoro_without_phases(folder):
    """It takes the phases of a spectrum's empty bins, so that no two runners give one waveform.

    With the magnitudes in their place, all the rest of it can be compared.
    """
    model = onnx.load(kokoro(folder))
    (spectrum,) = (x for x in model.graph.node if x.name.endswith("generator/Concat_3"))
    spectrum.input[1] = spectrum.input[0]
    onnx.save(model, path := folder / "kokoro_without_phases.onnx")
    return path


# Where each comes from, its inputs, the sizes to tune for, and other sizes.
MODELS = {
    "detector": (from_rapidocr("det"), image, (1, 3, 320, 320), (2, 3, 96, 160)),
    "classifier": (from_rapidocr("cls"), image, (1, 3, 48, 192), (3, 3, 48, 100)),
    "recogniser": (from_rapidocr("rec"), image, (1, 3, 48, 320), (2, 3, 48, 136)),
    "minilm": (minilm, sentences, (1, 64), (3, 17)),
    "dinov2": (dinov2, image, (1, 3, 224, 224), (2, 3, 70, 98)),
    "piper": (piper, phonemes, (1, 40), (1, 13)),
    "minilm_int8": (minilm_int8, sentences, (1, 64), (3, 17)),
    "kokoro": (kokoro, utterance, (1, 16), (1, 9)),
    "kokoro_without_phases": (kokoro_without_phases, utterance, (1, 16), (1, 9)),
}
# Of the largest output, for those whose own rounding moves it by more than a thousandth.
BOUNDS = {"minilm_int8": 0.2, "kokoro": np.inf, "kokoro_without_phases": 0.02}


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
    assert np.max(errors) < BOUNDS.get(name, 1e-3) and report["check"]
    assert not report["skipped"]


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
