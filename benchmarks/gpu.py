"""Tuned GPU kernels beside ones with a thread for each output, and the code that the APIs share."""

import argparse
from pathlib import Path
from statistics import geometric_mean

from tilestep.passes import gpu
from tilestep.plugin.options import Options
from tilestep.plugin.reports.compare import compare
from tilestep.schedules import gpu as gpu_schedules

TABLE = Path(__file__).parent / "tables" / "resnet18.csv"


def lines_in(*folders):
    texts = (path.read_text() for folder in folders for path in folder.glob("*.py"))
    return sum(bool(line.strip()) for text in texts for line in text.splitlines())


def print_shared_code():
    """For each API, the lines that it shares with the others, against those and its own exit."""
    passes, schedules = (Path(package.__file__).parent for package in (gpu, gpu_schedules))
    own = {
        api: sum(map(bool, (passes / "exits" / f"{api}.py").read_text().splitlines()))
        for api in ("cuda", "opencl", "vulkan")
    }
    for name, folders in (("generator", []), ("generator and its schedules", [schedules])):
        total = lines_in(passes / "kernels", passes / "exits", *folders)
        print(f"{name}: {total} lines, {1 - sum(own.values()) / total:.1%} shared; exits {own}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", type=Path, default=TABLE)
    parser.add_argument("--devices", default="vulkan,opencl")
    parser.add_argument("--time", type=float, default=120, help="seconds for all layers")
    arguments = parser.parse_args()
    print_shared_code()
    for device in filter(None, arguments.devices.split(",")):
        ratios = []
        print(f"\n{device}: ms tuned, not tuned, and with one thread for each output")
        for layer in compare(arguments.table, Options.of(device=device, time=arguments.time), 0):
            tuned, guessed, plain = (each.seconds for each in layer.standings)
            ratios.append((plain / tuned, plain / guessed))
            times = "".join(f"{1e3 * each:10.3f}" for each in (tuned, guessed, plain))
            print(f"{layer.layer:<40}{times}{plain / tuned:7.1f}  {layer.standings[0].note}")
        for name, each in zip(("tuned", "not tuned"), zip(*ratios, strict=True), strict=True):
            print(f"{name}: geomean {geometric_mean(each):.1f}, lowest {min(each):.1f}", flush=True)


if __name__ == "__main__":
    main()
