"""`tilestep doctor`: what this machine has, and whether all of it works."""

import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tilestep.passes.loader.opening import load
from tilestep.passes.measure.cores import usable_count
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library.link import c_compiler
from tilestep.plugin import files
from tilestep.plugin.api import tune
from tilestep.plugin.commands.devices import listed_gpus
from tilestep.plugin.machines.file import machine_text
from tilestep.plugin.machines.host import measured_host
from tilestep.plugin.options import Options
from tilestep.plugin.progress import duration
from tilestep.schedules.errors import TilestepError

_PACKAGES = ("tilestep", "xtc-mlir-python-bindings", "onnx", "onnxruntime", "apache-tvm")
_TINY = "mb1ic16ih14oc32kh3ph1"


def examine(machine_file: Path | None = None) -> None:
    def show(subject: str, finding: object) -> None:
        print(f"{subject:<12}{finding}", flush=True)

    if machine_file:
        files.check_output(machine_file, (".toml",))
    target, cores = host_target(), usable_count()
    isa = target.isa
    show("CPU", f"{target.model} ({target.cpu}), {cores} usable cores")
    show("vectors", f"{isa.name}: {isa.registers} registers of {isa.vector_bytes * 8} bits")
    show("caches", f"L1 {target.l1 >> 10} KiB, L2 {target.l2 >> 10} KiB, L3 {target.l3 >> 10} KiB")
    show("toolchain", ", ".join(f"{name} {version(name)}" for name in _PACKAGES))
    for each in listed_gpus():
        show(each.device, each.description)
    show("records", Options().store_path)
    if machine_file:
        text = machine_text(measured_host(afresh=True).machine, target.model or target.cpu)
        files.write_atomically(machine_file, text.encode())
        show("machine", f"measured, and written to {machine_file}")
    with tempfile.TemporaryDirectory() as folder:
        store, library = Path(folder, "records.db"), Path(folder, "tiny.so")
        for threads in range(1, min(2, cores) + 1):
            result = tune(_TINY, trials=3, threads=threads, weights="argument", db=store)
            (layer,) = result.layers
            if threads == 1 and layer.gflops and layer.share_of_peak:
                show("peak", f"{layer.gflops / layer.share_of_peak:.0f} GFLOP/s a core in f32")
            time = duration(layer.seconds)
            show("tiny tune", f"{layer.problem} on {threads} thread(s): {time}, verified")
        show("C compiler", " ".join(c_compiler()))
        result.save(library)
        ones = np.ones((1, 14, 14, 16), np.float32), np.ones((32, 3, 3, 16), np.float32)
        if not np.allclose(load(library)(*ones)[0, 1:-1, 1:-1], 3 * 3 * 16, rtol=1e-4):
            raise TilestepError("a saved library gave a wrong result")
        show("library", "saved, loaded and right")
