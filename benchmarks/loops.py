"""Operators that no kernel takes, against ONNX Runtime, at static and at dynamic sizes."""

import argparse
from functools import partial

import numpy as np
import onnx
import onnxruntime
from racing import race

import tilestep

RNG = np.random.default_rng(0)
SHAPE = 1, 32, 96, 96
INPUTS = {
    "x": ("float", RNG.standard_normal(SHAPE, np.float32)),
    "d": ("double", RNG.standard_normal(SHAPE)),
    "i": ("int64", RNG.integers(1, 96, SHAPE)),
    "b": ("bool", RNG.random(SHAPE) < 0.5),
    "grid": ("float", RNG.uniform(-1, 1, (1, 96, 96, 2)).astype("f")),
}
CONSTANTS = """int64[8] pads = {0, 0, 1, 2, 0, 0, 1, 2}, float[4] twice = {1, 1, 2, 2},
    int64 two = {2}, int64 three = {3}, int64[4] repeats = {1, 1, 2, 2}, int64[1] five = {5},
    int64[1] last = {-1}, int64[1] before = {-1000}"""
# The type of each one's result, and its node.
CASES = {
    "ArgMax": ("int64", "y = ArgMax<axis = 1>(x)"),
    "CumSum of rows": ("float", "y = CumSum(x, three)"),
    "CumSum of columns": ("float", "y = CumSum(x, two)"),
    "Div of integers": ("int64", "y = Div(i, i)"),
    "GatherElements": ("float", "y = GatherElements<axis = 3>(x, i)"),
    "GridSample": ("float", "y = GridSample(x, grid)"),
    "MaxPool's indices": ("int64", "_, y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)"),
    "Pad with zeros": ("float", "y = Pad(x, pads)"),
    "Pad by reflection": ("float", 'y = Pad<mode = "reflect">(x, pads)'),
    "Resize, cubic": ("float", 'y = Resize<mode = "cubic">(x, "", twice)'),
    "ScatterElements": ("float", "y = ScatterElements<axis = 3>(x, i, x)"),
    "Sin of doubles": ("double", "y = Sin(d)"),
    "Slice backwards": ("float", "y = Slice(x, last, before, last, last)"),
    "Tan": ("float", "y = Tan(x)"),
    "Tile": ("float", "y = Tile(x, repeats)"),
    "TopK": ("float", "y, _ = TopK(x, five)"),
    "Trilu": ("float", "y = Trilu(x)"),
    "Where": ("float", "y = Where(b, x, x)"),
}


def model_of(result, node, is_dynamic):
    words = node.replace("(", " ").replace(",", " ").replace(")", " ").split()
    feeds = {name: array for name, (_, array) in INPUTS.items() if name in words}

    def declared(name):
        first, *others, last = feeds[name].shape
        sizes = ["n", *(f"s{n}" for n in others)] if is_dynamic else [first, *others]
        return f"{INPUTS[name][0]}[{', '.join(map(str, [*sizes, last]))}] {name}"

    text = f"({', '.join(map(declared, feeds))}) => ({result}[?, ?, ?, ?] y) <{CONSTANTS}>"
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    return onnx.parser.parse_model(f"{header} main {text} {{ {node} }}"), feeds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""], help="operators, such as Pad")
    parser.add_argument("--seconds", type=float, default=0.3, help="of each race")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--dynamic", action="store_true")
    given = parser.parse_args()
    print("| Operator | Threads | tilestep, ms | ONNX Runtime ÷ ours |\n|---|--:|--:|--:|")
    for name in (name for name in CASES if name.startswith(tuple(given.names))):
        source, feeds = model_of(*CASES[name], given.dynamic)
        ours = tilestep.apply(source, inputs=[feeds]).compile()  # which checks the results
        for threads in given.threads:
            options = onnxruntime.SessionOptions()
            ours.threads = options.intra_op_num_threads = threads
            options.log_severity_level = 3
            session = onnxruntime.InferenceSession(source.SerializeToString(), options)
            runners = {"ours": partial(ours, **feeds), "theirs": partial(session.run, None, feeds)}
            own, theirs = race(runners, threads, given.seconds).values()
            print(f"| {name} | {threads} | {1e3 * own:.3f} | {theirs / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
