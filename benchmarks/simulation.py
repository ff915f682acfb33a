"""The simulator against the machines that this CPU can act as, and the time of a sweep.

One network alone takes a few minutes: benchmarks/run simulation detector --time 0 --no-sweep
"""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import combinations, product
from pathlib import Path

import networks
import numpy as np
import onnx
from published import from_rapidocr
from racing import race

import tilestep
from tilestep.passes.measure.cores import whole_count
from tilestep.passes.mlir.host import host_target
from tilestep.plugin.machines.codesign import codesign
from tilestep.plugin.machines.host import measured_host
from tilestep.plugin.options import Options
from tilestep.schedules.cpu.target import INSTRUCTION_SETS

HOST = host_target().isa
SWEEP = {
    "isa": [
        isa.name
        for isa in INSTRUCTION_SETS.values()
        if isa.architecture == HOST.architecture and {*isa.features} <= {*HOST.features}
    ],
    "cores": [1, 2][: whole_count()],
}
BOUND = 0.2
NAMES = "resnet18", "resnet50", "mobilenetv2", "convnext_atto", "unet", "detector"
SHAPES = {"detector": (1, 3, 320, 320)}  # of the dynamic ones


def model_file(name, folder):
    if name == "detector":
        return from_rapidocr("det")(folder)
    if not (path := folder / f"{name}.onnx").exists():
        is_trained = name == "resnet50"
        model = networks.pretrained_resnet(50) if is_trained else networks.with_random_weights(name)
        onnx.save(model, path)
    return path


def library(path, folder, shapes, isa, cores, seconds):
    if not (saved := folder / f"{path.stem}_{isa}_{cores}.so").exists():
        options = {"threads": cores, "db": folder / "records.db", "shapes": shapes}
        options |= {} if isa == HOST.name else {"target": isa}
        build = partial(tilestep.tune, time=seconds) if seconds else tilestep.apply
        build(path, **options).save(saved)
    return tilestep.load(saved)


def validate(name, folder, seconds):
    """The errors, and whether each pair that differs by more than the bound is in order."""
    path, machines = model_file(name, folder), list(product(*SWEEP.values()))
    declared = onnx.load(path).graph.input[0].type.tensor_type.shape.dim
    shape = SHAPES.get(name) or [each.dim_value for each in declared]
    shapes = ("x".join(map(str, shape)),) if name in SHAPES else ()
    models = {machine: library(path, folder, shapes, *machine, seconds) for machine in machines}
    image = np.random.default_rng(0).standard_normal(shape, np.float32)
    # Just before the race, since the pace of a shared machine drifts.
    measured_host(afresh=True)
    runners = {machine: partial(model, image) for machine, model in models.items()}
    real = race(runners, max(SWEEP["cores"]), 8)
    options = Options(db=folder / "none.db", shapes=shapes)
    outcomes, _ = codesign(path, SWEEP, None, len(machines), options)
    simulated = dict(zip(machines, outcomes, strict=True))
    for machine, each in simulated.items():
        holds = each.interval[0] < real[machine] < each.interval[1]
        print(
            f"{name:<14}{machine[0]:<7}{machine[1]} cores {1e3 * real[machine]:8.2f} ms, simulated "
            f"{1e3 * each.seconds:8.2f}, {each.seconds / real[machine] - 1:+.0%}"
            + ", outside its interval"
            * (not holds),
            flush=True,
        )
    pairs = (sorted(pair, key=real.get) for pair in combinations(machines, 2))
    apart = [(a, b) for a, b in pairs if real[b] > (1 + BOUND) * real[a]]
    errors = [abs(simulated[machine].seconds / real[machine] - 1) for machine in machines]
    return errors, [simulated[a].seconds < simulated[b].seconds for a, b in apart]


def time_sweep(folder):
    varied = "isa=sse2,avx2,avx512", "cores=1,2,4,8", "l2=512K,2M"
    command = [
        Path(sys.executable).with_name("tilestep"),
        "codesign",
        model_file("resnet18", folder),
    ]
    started = time.perf_counter()
    subprocess.run([*command, *(f"--vary={x}" for x in varied)], check=True, capture_output=True)
    print(f"ResNet-18 on 24 machines: {time.perf_counter() - started:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--time", type=float, default=10, help="of tuning each; 0 for `apply`")
    parser.add_argument("--keep", type=Path, help="a folder for the libraries, to race them again")
    parser.add_argument("--no-sweep", action="store_true")
    parser.add_argument("--isa", nargs="+", default=SWEEP["isa"], choices=SWEEP["isa"])
    parser.add_argument("--cores", nargs="+", type=int, default=SWEEP["cores"])
    arguments = parser.parse_args()
    SWEEP.update(isa=arguments.isa, cores=arguments.cores)
    with tempfile.TemporaryDirectory() as temporary:
        (folder := arguments.keep or Path(temporary)).mkdir(exist_ok=True)
        found = [validate(name, folder, arguments.time) for name in arguments.names]
        errors, in_order = (np.concatenate(each) for each in zip(*found, strict=True))
        print(
            f"{(errors <= BOUND).sum()} of {len(errors)} within {BOUND:.0%}, "
            f"mean {errors.mean():.0%}, worst {errors.max():.0%}; "
            f"{in_order.sum()} of {len(in_order)} pairs in order"
        )
        if not arguments.no_sweep:
            time_sweep(folder)


if __name__ == "__main__":
    main()
