"""`torch.compile` with tilestep, beside Inductor with freezing and max-autotune, and eager PyTorch.

Both compilers start with empty caches, unless --cache names a folder to keep.
"""

import argparse
import copy
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from racing import race
from torch import nn
from torch._inductor import config

from tilestep.passes.mlir.host import host_target
from tilestep.plugin.torch import backend


class Residual(nn.Module):
    def __init__(self, body, shortcut, after):
        super().__init__()
        self.body, self.shortcut, self.after = body, shortcut, after

    def forward(self, x):
        return self.after(self.body(x) + self.shortcut(x))


def layer(channels, filters, kernel, stride=1, after=nn.Identity, groups=1):
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters, momentum=1.0), after())


def resnet(counts, growth):
    """With a growth of 4 its blocks are bottlenecks."""
    parts, channels = [layer(3, 64, 7, 2, nn.ReLU), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in zip((64, 128, 256, 512), counts, strict=True):
        for stride in (1 + (width > 64), *[1] * (count - 1)):
            if growth == 1:
                body = layer(channels, width, 3, stride, nn.ReLU), layer(width, width, 3)
            else:
                body = (
                    layer(channels, width, 1, 1, nn.ReLU),
                    layer(width, width, 3, stride, nn.ReLU),
                )
                body += (layer(width, width * growth, 1),)
            is_same = channels == width * growth
            shortcut = nn.Identity() if is_same else layer(channels, width * growth, 1, stride)
            parts.append(Residual(nn.Sequential(*body), shortcut, nn.ReLU()))
            channels = width * growth
    return parts, channels


def mobilenet():
    parts, channels = [layer(3, 32, 3, 2, nn.ReLU6)], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for filters, count, first in stages:
        for stride in (first, *[1] * (count - 1)):
            wide = channels * (6 if filters > 16 else 1)
            body = nn.Sequential(
                *[layer(channels, wide, 1, 1, nn.ReLU6)] * (wide > channels),
                layer(wide, wide, 3, stride, nn.ReLU6, groups=wide),
                layer(wide, filters, 1),
            )
            parts.append(Residual(body, *[nn.Identity()] * 2) if channels == filters else body)
            channels = filters
    return [*parts, layer(channels, 1280, 1, 1, nn.ReLU6)], 1280


MODELS = {
    "resnet18": partial(resnet, (2, 2, 2, 2), 1),
    "resnet50": partial(resnet, (3, 4, 6, 3), 4),
    "mobilenetv2": mobilenet,
}


def network(name):
    """Its weights are random, and its batch norms have seen one batch."""
    torch.manual_seed(0)
    parts, channels = MODELS[name]()
    module = nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
    module(torch.randn(2, 3, 224, 224))
    return module.eval()


def measure(name, threads, arguments):
    """The seconds of a call and of the first call by name, and our error."""
    torch.compiler.reset()
    torch.set_num_threads(threads)
    eager, image = network(name), torch.randn(1, 3, 224, 224)
    options = {"db": arguments.db, "time": arguments.time, "frozen": arguments.frozen}
    ours = torch.compile(copy.deepcopy(eager), backend=backend, options=options, dynamic=False)
    theirs = torch.compile(copy.deepcopy(eager), mode="max-autotune", dynamic=False)
    modules = {"tilestep": ours, "Inductor": theirs, "eager": eager}
    runners, firsts = {key: partial(module, image) for key, module in modules.items()}, {}
    for key, run in runners.items():
        started = time.perf_counter()
        with config.patch(freezing=key == "Inductor"):
            run()
        firsts[key] = time.perf_counter() - started
    with torch.compiler.set_stance("fail_on_recompile"):
        found, expected = ours(image), eager(image)
        error = (found - expected).abs().max() / expected.abs().max()
        return race(runners, threads, arguments.seconds), firsts, error


def main(temporary):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", type=float, help="seconds of tuning; by default first guesses")
    parser.add_argument(
        "--frozen", action="store_true", help="do not hash the weights in each call"
    )
    parser.add_argument("--seconds", type=float, default=4, help="of each race")
    parser.add_argument("--db", type=Path, default=temporary / "records.db", help="a store to keep")
    parser.add_argument("--cache", type=Path, default=temporary)
    arguments = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = str(arguments.cache.absolute())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(arguments.cache.absolute() / "inductor")
    print(f"{host_target().key}, PyTorch {torch.__version__}\n")
    headings = ["model", "threads", "tilestep ms", "Inductor ms", "eager ms", "ratio"]
    headings += ["tilestep's compile s", "Inductor's compile s", "error"]
    print(f"| {' | '.join(headings)} |\n|---|{'--:|' * (len(headings) - 1)}", flush=True)
    ratios = []
    for name in arguments.models:
        for threads in arguments.threads:
            with torch.no_grad():
                times, firsts, error = measure(name, threads, arguments)
            ratios.append(times["Inductor"] / times["tilestep"])
            cells = [*(f"{each * 1e3:.2f}" for each in times.values()), f"{ratios[-1]:.2f}"]
            cells += [f"{firsts['tilestep']:.1f}", f"{firsts['Inductor']:.1f}", f"{error:.0e}"]
            print(f"| {name} | {threads} | {' | '.join(cells)} |", flush=True)
    print(f"\ngeomean: {geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
