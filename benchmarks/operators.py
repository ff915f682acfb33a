"""The operators whose time is an algorithm's, against ONNX Runtime, on one thread."""

import argparse
from functools import partial
from itertools import cycle

import numpy as np
import onnx
import onnxruntime
from racing import race

import tilestep

RNG = np.random.default_rng(0)
INPUTS = 8  # that are taken in turn, so that the CPU cannot learn the branches of one


def noise(*shape):
    return RNG.standard_normal(shape, np.float32)


def detections(classes, boxes, most, least):
    """Clusters of boxes around 50 objects, with mostly low scores."""
    text = f"""(float[1, {boxes}, 4] b, float[1, {classes}, {boxes}] s) => (int64[?, 3] y)
        <int64[1] most = {{{most}}}, float[1] overlap = {{0.5}}, float[1] least = {{{least}}}>
        {{ y = NonMaxSuppression<center_point_box = 1>(b, s, most, overlap, least) }}"""

    def draw():
        objects = RNG.uniform([0, 0, 20, 20], [640, 640, 120, 120], (50, 4))
        placed = RNG.choice(objects, (1, boxes)) + 5 * noise(1, boxes, 4)
        return placed.astype("f"), RNG.random((1, classes, boxes), np.float32) ** 16

    return f"NonMaxSuppression, {boxes:,} boxes, {classes} class{'es' * (classes > 1)}", text, draw


def top(rows, length, k):
    text = f"""(float[{rows}, {length}] x) => (float[{rows}, {k}] v, int64[{rows}, {k}] i)
        <int64[1] k = {{{k}}}> {{ v, i = TopK(x, k) }}"""
    return f"TopK, {k:,} of {rows:,} × {length:,}", text, lambda: [noise(rows, length)]


def fourier(length, size=None):
    text = (
        f"(float[1, {size or length}, 2] x) => (float[1, {size or length}, 2] y) {{ y = DFT(x) }}"
    )
    name = f"DFT, {length:,} points" + ", dynamic" * bool(size)
    return name, text, lambda: [noise(1, length, 2)]


def spectrogram(samples, frame):
    text = f"""(float[1, {samples}, 1] x, float[{frame}] w) => (float[1, ?, ?, 2] y)
        <int64 hop = {{160}}> {{ y = STFT(x, hop, w) }}"""
    name = f"STFT, {samples:,} samples, frames of {frame}"
    return name, text, lambda: (noise(1, samples, 1), noise(frame))


def loop(trips, width):
    text = f"""(float[{width}] x, int64 last) => (float[{width}] y, float[?, {width}] rows)
        <bool yes = {{1}}> {{
        y, rows = Loop<body = b (int64 i, bool c, float[{width}] a)
                => (bool more, float[{width}] next, float[{width}] row) {{
            next = Add(a, x)  row = Neg(next)  more = Less(i, last) }}>("", yes, x) }}"""
    name = f"Loop, {trips:,} trips, rows of {width:,}"
    return name, text, lambda: (noise(width), np.array(trips - 1))


def cases(scale):
    return [
        detections(80, 8400 * scale, 100, 0.25),
        detections(1, 1000 * scale, 1000 * scale, 0),
        top(1, 50257 * scale, 50),
        top(1, 8400 * scale, 300 * scale),
        top(64 * scale, 1000, 5),
        fourier(8192 * scale),
        fourier(1009 if scale == 1 else 10007, "n"),
        spectrogram(16000 * scale, 512),
        loop(500 * scale, 256),
    ]


def measure(text, draw, seconds):
    """`compile` has checked the results."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> main {text}')
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    ours, names = tilestep.apply(model, threads=1).compile(), [x.name for x in model.graph.input]

    def theirs(*inputs):
        return session.run(None, dict(zip(names, inputs, strict=True)))

    samples = [draw() for _ in range(INPUTS)]
    runners = {
        name: partial(lambda run, inputs: run(*next(inputs)), run, cycle(samples))
        for name, run in (("ours", ours), ("theirs", theirs))
    }
    times = race(runners, 1, seconds)
    return times["ours"], times["theirs"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="operators, such as TopK")
    parser.add_argument("--seconds", type=float, default=1, help="of each race")
    arguments = parser.parse_args()
    print("| Operator | tilestep, ms | ONNX Runtime, ms | Ours ÷ theirs |\n|---|--:|--:|--:|")
    for pair in zip(cases(1), cases(10), strict=True):
        for name, text, draw in pair:
            if name.startswith(tuple(arguments.names)):
                ours, theirs = measure(text, draw, arguments.seconds)
                row = f"| {name} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {ours / theirs:.2f} |"
                print(row, flush=True)


if __name__ == "__main__":
    main()
