"""What a call from Python costs, on models whose kernels take next to no time."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from racing import race

import tilestep

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
GRAPHS = {
    "one input": "g (float[1,8] a) => (float[1,8] y) { y = Relu(a) }",
    "dynamic size": "g (float[n,8] a) => (float[n,8] y) { y = Relu(a) }",
    "three inputs, two results": """g (float[1,8] a, float[1,8] b, float[1,8] c)
        => (float[1,8] y, float[1,8] z) { y = Add(a, b)  z = Mul(y, c) }""",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--time", type=float, default=2, help="seconds of each race")
    seconds = parser.parse_args().time
    for name, text in GRAPHS.items():
        source = onnx.parser.parse_model(HEADER + text)
        with tempfile.TemporaryDirectory() as folder:
            tilestep.apply(source, shapes="1x8" if "n," in text else None).save(
                Path(folder, "a.so")
            )
            model = tilestep.load(Path(folder, "a.so"))
        session = onnxruntime.InferenceSession(source.SerializeToString())
        feeds = {p.name: np.ones((1, 8), "f") for p in model.inputs}
        runners = {
            "by position": partial(model, *feeds.values()),
            "by name": partial(model.run, **feeds),
            "with out": partial(model, *feeds.values(), out=model(**feeds)),
            "ONNX Runtime": partial(session.run, None, feeds),
        }
        times = race(runners, 1, seconds)
        print(f"{name}: {', '.join(f'{way} {1e6 * own:.1f} µs' for way, own in times.items())}")


if __name__ == "__main__":
    main()
