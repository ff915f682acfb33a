"""How fast one core multiplies and reads, in round figures that order the first trials well."""

from dataclasses import dataclass

from tilestep.schedules.cpu.target import Target


@dataclass(frozen=True)
class Pace:
    """Seconds for one FMA of 64 bytes and of fewer, and for each byte from each place."""

    wide_slot: float = 0.3e-9
    narrow_slot: float = 0.16e-9
    l2: float = 1 / 100e9
    l3: float = 1 / 55e9
    memory: float = 1 / 22e9

    def slot(self, target: Target) -> float:
        return self.wide_slot if target.isa.vector_bytes == 64 else self.narrow_slot


@dataclass(frozen=True)
class PacedTarget(Target):
    """One whose pace is stated, as that of a machine that does not exist."""

    pace: Pace = Pace()


# Intel's server cores issue two wide FMAs a cycle, and reach L3 and memory through a slow mesh.
_XEON = Pace(wide_slot=0.18e-9, l3=1 / 18e9, memory=1 / 10e9)
_XEONS = ("skylake-avx512", "cascadelake", "cooperlake", "icelake-server", "sapphirerapids")
_PACES = dict.fromkeys((*_XEONS, "emeraldrapids", "graniterapids"), _XEON)
_PACES["znver5"] = Pace(wide_slot=0.16e-9)  # it no longer takes a wide FMA in two halves


def pace_of(target: Target) -> Pace:
    """The defaults are those of a Zen 4 near 3 GHz."""
    return target.pace if isinstance(target, PacedTarget) else _PACES.get(target.cpu, Pace())
