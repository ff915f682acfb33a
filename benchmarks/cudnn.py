"""Tunes layers or whole networks on an NVIDIA GPU, and races them against cuDNN through PyTorch.

Both sides are replayed as CUDA graphs and timed by the device's clock, in f32. cuDNN picks its own
fastest algorithm, and the faster of two layouts counts.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from networks import with_random_weights
from onnx import helper, numpy_helper
from torch.nn import functional

import tilestep
from tilestep.passes.gpu.candidates import compile_layer
from tilestep.passes.gpu.hosts import host_of
from tilestep.passes.gpu.measuring import load_kernel
from tilestep.passes.gpu.session import Loaded, room_for
from tilestep.passes.measure.timing import alternate
from tilestep.plugin.importers.layers import layers_as_source
from tilestep.plugin.importers.table import parse_table
from tilestep.plugin.options import Options
from tilestep.plugin.tuning import network_of, recorded_choices, tuned_choices

TABLES = Path(__file__).parent / "tables"
LAYOUTS = torch.channels_last, torch.contiguous_format


def graph_timer(function, tf32=False):
    @cache
    def graph_of(calls):
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, tf32
        function()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(calls):
                function()
        graph.replay()
        return graph

    def timer(calls):
        graph, (start, end) = graph_of(calls), (torch.cuda.Event(enable_timing=True) for _ in "ab")
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return 1e-3 * start.elapsed_time(end) / calls

    return timer


def race(name, ours, peers):
    """Prints a row, and returns its ratios: tuned, not tuned, and tuned against TF32."""
    timers = [graph_timer(peer, tf32) for tf32 in (False, True) for peer in peers]
    tuned, guessed, *theirs = alternate([*ours, *timers], 0.3)
    exact, rounded = min(theirs[: len(peers)]), min(theirs[len(peers) :])
    ratios = exact / tuned, exact / guessed, rounded / tuned
    cells = [name, f"{1e6 * tuned:.1f}", f"{1e6 * exact:.1f}", *(f"{r:.2f}" for r in ratios)]
    print(f"| {' | '.join(cells)} |", flush=True)
    return ratios


def cudnn_layer(problem, layout):
    windows = problem.windows[1:]
    shapes = (
        (problem.batch, problem.groups * problem.channels, *(w.size for w in windows)),
        (problem.groups * problem.filters, problem.channels, *(w.kernel for w in windows)),
    )
    tensors = [torch.randn(s, device="cuda").contiguous(memory_format=layout) for s in shapes]
    steps = [[getattr(w, name) for w in windows] for name in ("stride", "pad", "dilation")]
    return partial(functional.conv2d, *tensors, None, *steps, problem.groups)


def race_layers(name, batch, options):
    table = parse_table((TABLES / f"{name}.csv").read_text(), name)
    source = layers_as_source([replace(layer, batch=batch) for layer in table], name, options)
    tasks = [site.task for site in network_of(source, options, True).sites]
    guesses = recorded_choices(tasks, replace(options, db=Path(options.db).with_name("empty")))
    winners = tuned_choices([[(task, 1)] for task in tasks], options)
    rows = []
    for task in tasks:
        schedules = (choices[task].schedule for choices in (winners, guesses))
        ours = [load_kernel(task, s, compile_layer(task, s)).device_timer(1) for s in schedules]
        peers = [cudnn_layer(task.problem, layout) for layout in LAYOUTS]
        rows.append(race(str(task.problem), ours, peers))
    means = " | ".join(f"{geometric_mean(column):.2f}" for column in zip(*rows, strict=True))
    print(f"| {name} at batch {batch}, geomean | | | {means} |", flush=True)


def torch_network(model, image, layout):
    """The file's nodes, one call of PyTorch each."""

    def placed(array):
        tensor = torch.tensor(array, device="cuda")
        return tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor

    operators = {
        "Conv": lambda a, x, w, b=None: functional.conv2d(
            x, w, b, a["strides"], a["pads"][:2], a["dilations"], a["group"]
        ),
        "MaxPool": lambda a, x: functional.max_pool2d(
            x, a["kernel_shape"], a["strides"], a["pads"][:2]
        ),
        "Relu": lambda a, x: x.relu(),
        "Clip": lambda a, x, low, high: x.clamp(float(low), float(high)),
        "Constant": lambda a: numpy_helper.to_array(a["value"]),
        "Identity": lambda a, x: x,
        "Add": lambda a, x, y: x + y,
        "GlobalAveragePool": lambda a, x: x.mean((2, 3), keepdim=True),
        "Flatten": lambda a, x: x.flatten(1),
        "Gemm": lambda a, x, w, b: functional.linear(x, w, b),
    }
    known = {each.name: placed(numpy_helper.to_array(each)) for each in model.graph.initializer}
    known[model.graph.input[0].name] = placed(image)

    def run():
        values = dict(known)
        for node in model.graph.node:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            inputs = (values[name] for name in node.input)
            values[node.output[0]] = operators[node.op_type](attributes, *inputs)
        return values[model.graph.output[0].name]

    return run


def program_timer(program):
    host = host_of("cuda", 0)
    buffers = [host.allocate(room_for(buffer.size)) for buffer in program.buffers]
    for buffer, own in zip(program.buffers, buffers, strict=True):
        noise = np.random.default_rng(0).standard_normal(buffer.size // 4, np.float32)
        host.write(own, np.frombuffer(buffer.data, np.uint8) if buffer.data else noise)
    recording = Loaded(host, program).record(program.bodies[0].launches, buffers)
    return lambda calls: recording(calls) / calls


def race_network(name, batch, options):
    model = with_random_weights(name)
    for end in (model.graph.input[0], model.graph.output[0]):
        end.type.tensor_type.shape.dim[0].dim_value = batch
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    image = np.random.default_rng(0).standard_normal(shape, np.float32)
    guessed = tilestep.apply(model, device="cuda", db=Path(options.db).with_name("empty"))
    tuned = tilestep.tune(model, device="cuda", db=options.db, time=options.time)
    peers = [torch_network(model, image, layout) for layout in LAYOUTS]
    torch.backends.cudnn.allow_tf32 = False
    expected = peers[0]().cpu().numpy()
    error = np.abs(tuned.compile()(image) - expected).max() / np.abs(expected).max()
    assert error < 1e-3, error
    ours = [program_timer(result.program) for result in (tuned, guessed)]
    race(f"{name} at batch {batch}, within {error:.0e} of PyTorch", ours, peers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("layers", "networks"))
    parser.add_argument("names", nargs="*", default=["resnet18"])
    parser.add_argument("--batches", default="1,32")
    parser.add_argument("--time", type=float, default=60, help="seconds for each name and batch")
    parser.add_argument("--db", type=Path, help="keep the records in this store")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}")
    print(
        "| Work | Ours, µs | cuDNN, µs | Ratio | Not tuned | Against TF32 |\n|---"
        + "|--:" * 5
        + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        store = arguments.db or Path(folder, "records.db")
        options = Options.of(device="cuda", time=arguments.time, db=store)
        for name in arguments.names:
            for batch in map(int, arguments.batches.split(",")):
                (race_layers if arguments.kind == "layers" else race_network)(name, batch, options)


if __name__ == "__main__":
    main()
