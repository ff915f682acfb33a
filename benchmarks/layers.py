"""Each layer of the tables beside oneDNN, ONNX Runtime and the measured peak."""

import argparse
import ctypes
import re
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import peers
from racing import race

import tilestep
from search import descriptor
from tilestep.passes.measure.onnx_runtime import aligned, bound_run
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.importers.layers import StatedLayer
from tilestep.plugin.importers.table import parse_table
from tilestep.schedules.conv.reference import relative_error

TABLES = Path(__file__).parent / "tables"


@dataclass
class Row:
    table: str
    layer: StatedLayer
    times: dict

    @property
    def peer(self):
        return min(self.times["oneDNN"], self.times["ORT"])


def tuned(layer, arguments, folder, image, output, **options):
    """The saved library's C function, called on the same buffers as the peers."""
    settings = {"threads": arguments.threads, "layout": arguments.layout, "time": arguments.time}
    result = tilestep.tune(descriptor(layer), db=folder / "records.db", **settings | options)
    path = Path(tempfile.mkdtemp(dir=folder), "layer.so")
    result.save(path)
    function = ctypes.CDLL(str(path)).layer_run
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (image, output)]
    return result.layers[0], lambda buffers=(image, output): function(*pointers)


def measure(layer, arguments, folder):
    layout, threads = arguments.layout, arguments.threads
    image_shape, _, output_shape = layer.shapes(layout)
    image = aligned(np.random.default_rng(0).random(image_shape, np.float32))
    output = aligned(np.zeros(output_shape, np.float32))
    weights = layer.random_weights(layout)
    weights = np.ascontiguousarray(weights.transpose(0, 3, 1, 2) if layout == "nhwc" else weights)

    runners = {}
    rows = layer.windows[0]
    is_large_product = (
        rows.kernel == rows.stride == 1 and min(layer.in_channels, layer.out_channels) >= 96
    )
    has_other_algorithms = layer.groups == 1 and (rows.kernel > rows.stride or is_large_product)
    if has_other_algorithms and not arguments.scaling:
        _, runners["direct"] = tuned(layer, arguments, folder, image, output, algorithms="direct")
    found, runners["tilestep"] = tuned(layer, arguments, folder, image, output)
    runners["oneDNN"] = peers.onednn(layer, layout, image, weights, output, threads)
    runners["ORT"] = bound_run(peers.layer_as_onnx(layer, layout, weights), image, output, threads)
    if arguments.scaling == "threads":
        _, runners["one thread"] = tuned(layer, arguments, folder, image, output, threads=1)

    runners["oneDNN"]()
    expected = output.copy()
    for name, runner in runners.items():
        output[...] = np.nan
        runner()
        assert relative_error(output, expected) < 1e-4, f"{name} is wrong on {layer.name}"

    if arguments.scaling == "batch":
        single = replace(layer, batch=1)
        _, runners["batch 1"] = tuned(single, arguments, folder, image, output)
    if layout == "nhwc":
        # ONNX has no channels-last convolution, so ONNX Runtime also runs in its own layout.
        planes, sums = (aligned(np.zeros(s, np.float32)) for s in layer.shapes("nchw")[::2])
        runners["ORT nchw"] = bound_run(
            peers.layer_as_onnx(layer, "nchw", weights), planes, sums, threads
        )
    times = race(runners, threads, arguments.race)
    times["ORT"] = min(times["ORT"], times.pop("ORT nchw", np.inf))
    return found, {"direct": times["tilestep"]} | times


def summarise(rows, scaling):
    def show(title, ratios):
        if ratios:
            print(f"{title}: geomean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")

    def is_winograd_class(layer):
        window = layer.windows[0]
        is_dense = layer.groups == 1 and min(layer.in_channels, layer.out_channels) >= 32
        return is_dense and (window.kernel, window.stride) == (3, 1) and window.size >= 14

    if scaling == "threads":
        long = [row.times for row in rows if row.times["one thread"] > 1e-3]
        show(
            "against one thread, layers over 1 ms", [t["one thread"] / t["tilestep"] for t in long]
        )
    elif scaling == "batch":
        ratios = [r.times["batch 1"] * r.layer.batch / r.times["tilestep"] for r in rows]
        show("against batch 1, time an image", ratios)
    else:
        dense = [row.times for row in rows if row.table != "mobilenet_v1"]
        show(
            "direct against oneDNN, ResNet-18 and Yolo9000",
            [t["oneDNN"] / t["direct"] for t in dense],
        )
    print("against the faster peer:")
    show("  every layer", [row.peer / row.times["tilestep"] for row in rows])
    for title, chosen in (
        ("3x3 stride 1", is_winograd_class),
        ("depthwise", lambda x: x.groups > 1),
    ):
        show(f"  {title}", [r.peer / r.times["tilestep"] for r in rows if chosen(r.layer)])
    for table in dict.fromkeys(row.table for row in rows):
        own = [row for row in rows if row.table == table]
        peer = sum(row.peer * row.layer.count for row in own)
        best, direct = (
            peer / sum(r.times[k] * r.layer.count for r in own) for k in ("tilestep", "direct")
        )
        beside = "" if scaling else f" (direct only {direct:.2f})"
        print(f"  {table}, weighted by count: {best:.2f}{beside}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", type=Path, default=sorted(TABLES.glob("*.csv")))
    parser.add_argument("--only", default="", help="a pattern that the layer's name must hold")
    parser.add_argument(
        "--time", type=float, default=7, help="seconds of each of two searches a layer"
    )
    parser.add_argument("--race", type=float, default=1.5, help="seconds of racing a layer")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--layout", choices=("nhwc", "nchw"), default="nhwc")
    parser.add_argument(
        "--scaling", choices=("threads", "batch"), help="also race one thread, or batch 1"
    )
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*random ones are built in")

    print(
        f"{host_target().key}, {arguments.threads} thread(s), "
        f"batch {arguments.batch}, {arguments.layout}\n"
    )
    print(
        "| layer | tilestep µs | oneDNN µs | ORT µs | ratio "
        "| direct ÷ oneDNN | direct, of peak | error | algorithm |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|---|")
    rows = []
    for table in arguments.tables:
        for layer in parse_table(table.read_text(), str(table)):
            if not re.search(arguments.only, layer.name):
                continue
            layer = replace(layer, batch=arguments.batch)
            with tempfile.TemporaryDirectory() as folder:
                found, times = measure(layer, arguments, Path(folder))
            rows.append(row := Row(table.stem, layer, times))
            cells = [
                layer.name,
                *(f"{times[name] * 1e6:.0f}" for name in ("tilestep", "oneDNN", "ORT")),
            ]
            cells.append(f"{row.peer / times['tilestep']:.2f}")
            if arguments.scaling:
                other = times.get("one thread") or times["batch 1"] * layer.batch
                cells += [f"scales {other / times['tilestep']:.2f}", ""]
            else:
                share = found.share_of_peak * found.seconds / times["direct"]
                cells += [f"{times['oneDNN'] / times['direct']:.2f}", f"{share:.0%}"]
            cells += [
                f"{found.error:.0e}",
                found.schedule if arguments.only else found.schedule.split()[0],
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    print()
    summarise(rows, arguments.scaling)


if __name__ == "__main__":
    main()
