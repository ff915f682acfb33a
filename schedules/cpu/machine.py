"""A CPU as an architect states it. It need not exist."""

from dataclasses import dataclass, replace
from typing import Any

from tilestep.schedules.cpu.pace import Pace, PacedTarget, pace_of
from tilestep.schedules.cpu.target import INSTRUCTION_SETS, KNOWN_CPUS

RESOURCES = "isa", "fma", "cores", "l1", "l2", "l3", "bandwidth", "clock"
SIMULATED = "simulated"
_USUAL_CORES = {"avx512": "icelake-server", "avx2": "skylake", "sse2": "skylake"}
_USUAL_CORES["neon"] = "neoverse-n2"
_USUAL_CLOCK = 3.0  # at which the paces of the caches are stated


@dataclass(frozen=True)
class Machine:
    isa: str
    fma: int  # units of one core, each as wide as a vector
    cores: int
    l1: int  # bytes of one core, as L2
    l2: int
    l3: int  # bytes of all cores
    bandwidth: float  # GB/s from memory, to all cores together
    clock: float  # GHz
    core_share: float = 1.0  # of that bandwidth, that one core alone can draw
    core: str = ""  # LLVM's name for the pipeline that it is like

    def changed(self, **settings: Any) -> "Machine":
        """A single wide unit works as two on narrower vectors, as in real cores."""
        new, old = (INSTRUCTION_SETS[name] for name in (settings.get("isa", self.isa), self.isa))
        units = max(2, self.fma) if new.vector_bytes < old.vector_bytes else self.fma
        return replace(replace(self, fma=units), **settings)

    def amount(self, resource: str) -> float:
        """For an instruction set, the bits of a vector."""
        is_isa = resource == "isa"
        return 8 * INSTRUCTION_SETS[self.isa].vector_bytes if is_isa else getattr(self, resource)

    @property
    def target(self) -> "SimulatedCpu":
        isa, like = INSTRUCTION_SETS[self.isa], KNOWN_CPUS.get(self.core)
        is_able = like and like.isa.architecture == isa.architecture
        if not (like and is_able and {*isa.features} <= {*like.isa.features}):
            like = KNOWN_CPUS[_USUAL_CORES[self.isa]]
        usual, cycle = pace_of(like), 1e-9 / self.clock
        l2, l3 = (each * _USUAL_CLOCK / self.clock for each in (usual.l2, usual.l3))
        together = 1e9 * self.bandwidth * min(1, self.cores * self.core_share)
        # The cost model takes n cores to draw n ** 0.4 times as much as one.
        memory = self.cores**0.4 / together
        narrow = max(2, self.fma) if isa.vector_bytes == 64 else self.fma
        pace = Pace(cycle / self.fma, cycle / narrow, l2, min(l3, memory), memory)
        extensions = like.extensions if like.isa == isa else ()
        caches = self.l1, self.l2, self.l3
        return SimulatedCpu(like.cpu, isa, *caches, SIMULATED, extensions, pace, self)


@dataclass(frozen=True)
class SimulatedCpu(PacedTarget):
    machine: Machine | None = None
