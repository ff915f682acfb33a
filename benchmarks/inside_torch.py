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

from racing import race

from tilestep.passes.mlir.host import host_target

BASIC = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
MODELS = {
    "resnet18": ("ResNet", BASIC),
    "resnet50": ("ResNet", {}),
    "mobilenetv2": ("MobileNetV2", {"tf_padding": False}),
}


def network(name):
    """Its weights are random, and its batch norms have seen one batch."""
    import torch
    import transformers

    family, settings = MODELS[name]
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(num_labels=1000, **settings)
    module = getattr(transformers, f"{family}ForImageClassification")(config).train()
    for each in module.modules():
        if isinstance(each, torch.nn.BatchNorm2d):
            each.momentum = 1.0
    module(torch.randn(2, 3, 224, 224))
    return module.eval()


def measure(name, threads, arguments):
    """The seconds of a call and of the first call by name, and our error."""
    import torch
    from torch._inductor import config

    from tilestep.plugin.torch import backend

    torch.compiler.reset()
    torch.set_num_threads(threads)
    eager, image = network(name), torch.randn(1, 3, 224, 224)
    options = {"db": arguments.db, "time": arguments.time}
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
        found, expected = ours(image).logits, eager(image).logits
        error = (found - expected).abs().max() / expected.abs().max()
        return race(runners, threads, arguments.seconds), firsts, error


def main(temporary):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--time", type=float, help="seconds of tuning; by default first guesses")
    parser.add_argument("--seconds", type=float, default=4, help="of each race")
    parser.add_argument("--db", type=Path, default=temporary / "records.db", help="a store to keep")
    parser.add_argument("--cache", type=Path, default=temporary)
    arguments = parser.parse_args()
    os.environ["XDG_CACHE_HOME"] = str(arguments.cache.absolute())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(arguments.cache.absolute() / "inductor")
    import torch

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
