"""This machine as the simulator sees it: its settings, and the correction that is learned on it.

Both take some seconds to measure, so they are kept in the user's cache.
"""

import sys
from contextlib import suppress
from dataclasses import replace
from math import ceil
from pathlib import Path
from statistics import median

import msgspec
from platformdirs import user_cache_path

from tilestep.passes.measure import busy
from tilestep.passes.measure.cores import whole_count
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir import microbenchmarks
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.kernels.convolution import GENERATOR_VERSION
from tilestep.passes.simulated.correction import Correction
from tilestep.plugin import files
from tilestep.plugin.machines.calibration import calibrate
from tilestep.schedules.cpu.machine import Machine
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.schedules.limits import MOST_COMPILE_SECONDS

FORMAT_VERSION = 2
_REPEATS, _MARGIN = 5, 0.08


class HostCalibration(msgspec.Struct, frozen=True):
    key: str  # of all that the measurements hold for
    machine: Machine
    correction: Correction


def measured_host(*, afresh: bool = False) -> HostCalibration:
    path = _cache_path()
    with suppress(OSError, msgspec.DecodeError):
        kept = msgspec.json.decode(path.read_bytes(), type=HostCalibration)
        if kept.key == _key() and not afresh:
            return kept
    if sys.stderr.isatty():
        print("measuring this machine once, to calibrate the simulator", file=sys.stderr)
    jobs = [lambda: (_measure(), busy.waited_share())]
    ((machine, waited),) = isolated(jobs, "measuring this machine", MOST_COMPILE_SECONDS)
    busy.warn_if_busy(waited)
    host = HostCalibration(_key(), machine, calibrate(replace(machine, cores=1)))
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(path, msgspec.json.encode(host))
    return host


def _cache_path() -> Path:
    return user_cache_path("tilestep") / "simulator.json"


def _key() -> str:
    return f"{FORMAT_VERSION} {GENERATOR_VERSION} {host_target().key} {whole_count()}"


def _measure() -> Machine:
    cpu, cores = host_target(), whole_count()
    pairs = [
        (microbenchmarks.measure_peak(cpu, "f32"), microbenchmarks.measure_clock(cpu))
        for _ in range(_REPEATS)
    ]
    operations = cpu.lanes("f32") * (1 if cpu.isa.name == "sse2" else 2)
    # A busy neighbour on the core hides a part of a unit, and never adds one.
    units = ceil(median(peak / clock for peak, clock in pairs) / operations - _MARGIN)
    clock = median(clock for _, clock in pairs)
    alone, together = (microbenchmarks.measure_memory(cpu, n) / 1e9 for n in (1, cores))
    together = max(alone, together)
    rates = round(together, 1), round(clock / 1e9, 2), round(alone / together, 3)
    core = cpu.cpu * (cpu.cpu in KNOWN_CPUS)
    return Machine(cpu.isa.name, max(1, units), cores, cpu.l1, cpu.l2, cpu.l3, *rates, core)
