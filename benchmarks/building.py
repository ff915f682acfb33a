"""What `tilestep apply MODEL.onnx -o OUT.so` costs with no records, by a commit and by this tree.

It is timed on ResNet-18, and its memory is measured on distilgpt2. Both sides first build once,
so that they have Python's bytecode and the C run-time, but no compiled kernel is kept.
"""

import argparse
import os
import resource
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import networks
import psutil
from against_release import RELEASE, model_file
from checkouts import ROOT, checkout, run_from

from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.cache import cache_folder
from tilestep.passes.mlir.host import host_target

_PATIENCE = 900


def apply(root, model):
    """Its seconds on the clock, and those of all its processes on a CPU."""
    shutil.rmtree(cache_folder("kernels"))

    def clocks():
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        words = ["apply", model, "-o", Path(folder, "net.so"), "--db", Path(folder, "none.db")]
        before = clocks()
        run_from(root, words, subprocess.DEVNULL)
        return [end - start for start, end in zip(before, clocks(), strict=True)]


def living_children():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


def bytes_of_children():
    """A page that several of them share counts once (PSS). Zero if one ends meanwhile."""
    with suppress(psutil.Error):
        children = living_children()
        total = sum(child.memory_full_info().pss for child in children)
        if children == living_children():
            return total
    return 0


def peak_bytes(root, model):
    with ThreadPoolExecutor(1) as pool:
        running, peak = pool.submit(apply, root, model), 0
        while wait([running], 0.02).not_done:
            peak = max(peak, bytes_of_children())
        running.result()
    return peak


def print_row(name, old, new, digits):
    print(f"| {name} | {old:.{digits}f} | {new:.{digits}f} | {new / old:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--revision", default=RELEASE, help="the commit to compare with; by default the release")
    add("--rounds", type=int, default=5, help="of timing, in which the two sides take turns")
    add("--keep", type=Path, metavar="FOLDER", help="keeps the exported models for the next run")
    arguments = parser.parse_args()
    print(f"{host_target().key}, against {arguments.revision}\n")
    print("| | commit | this tree | ratio |\n|---|--:|--:|--:|", flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        (kept := (arguments.keep or Path(temporary)).resolve()).mkdir(parents=True, exist_ok=True)
        resnet, gpt = model_file("resnet18", kept), kept / "distilgpt2.onnx"
        if not gpt.exists():
            isolated([partial(networks.distilgpt2, kept)], gpt.name, _PATIENCE)
        os.environ["XDG_CACHE_HOME"] = str(Path(temporary, "cache"))
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.setdefault("PYTHONPYCACHEPREFIX", str(Path(temporary, "bytecode")))
        roots = checkout(arguments.revision, Path(temporary, "commit")), ROOT
        _, *rounds = ([apply(root, resnet) for root in roots] for _ in range(1 + arguments.rounds))
        for kind, name in enumerate(["ResNet-18, seconds", "ResNet-18, CPU seconds"]):
            print_row(name, *(median(each[side][kind] for each in rounds) for side in (0, 1)), 1)
        peaks, size = [peak_bytes(root, gpt) for root in roots], gpt.stat().st_size
        print_row("distilgpt2, peak MB", *(peak / 1e6 for peak in peaks), 0)
        print_row(f"in multiples of its {size / 1e6:.0f} MB", *(peak / size for peak in peaks), 2)


if __name__ == "__main__":
    main()
