"""The GPU that code is generated for, as one API sees it."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

from tilestep.schedules.cpu.target import InstructionSet, Target
from tilestep.schedules.gpu.apis import APIS

# For the chip of a device that is no CUDA one. The second runs on the CPU, as lavapipe does.
HARDWARE, SOFTWARE = "gpu", "software"
_KEY = re.compile(
    rf"(?:(.*) )?(\w+) ({'|'.join(APIS)}) ([1-9]\d{{0,5}})u/([1-9]\d{{0,5}})t/([1-9]\d{{0,5}})K"
)
# All that a kernel may declare in CUDA, and more than a good schedule needs elsewhere.
_MOST_SHARED, _MOST_THREADS = 48 << 10, 1024
_NEWEST_PTX_CHIP = 90


@dataclass(frozen=True)
class Gpu(Target):
    """`cpu` is its chip, `isa` its API, and `l1` the memory that a workgroup may share."""

    kind: ClassVar[str] = "gpu"
    units: int = 1  # that each run whole workgroups
    most_threads: int = 128  # of a workgroup
    most_buffer_bytes: int = field(default=2 << 30, compare=False, repr=False)
    number: int | None = field(default=None, compare=False, repr=False)  # None if it is not here

    @staticmethod
    def of(api: str, model: str, chip: str, units: int, threads: int, shared: int) -> "Gpu":
        isa = InstructionSet(api, "gpu", chip, (), vector_bytes=16, registers=255)
        shared, threads = min(shared, _MOST_SHARED), min(threads, _MOST_THREADS)
        name = " ".join(model.split())
        return Gpu(chip, isa, shared >> 10 << 10, model=name, units=units, most_threads=threads)

    @property
    def api(self) -> str:
        return self.isa.name

    @property
    def is_software(self) -> bool:
        return self.cpu == SOFTWARE

    @property
    def ptx_chip(self) -> int:
        """That which its PTX is written for, and 0 for another API. Later chips run it too."""
        return min(int(self.cpu[3:]), _NEWEST_PTX_CHIP) if re.fullmatch(r"sm_\d+", self.cpu) else 0

    def runs_code_of(self, other: "Gpu") -> bool:
        return self.api == other.api and self.ptx_chip >= other.ptx_chip

    @property
    def key(self) -> str:
        limits = f"{self.units}u/{self.most_threads}t/{self.l1 >> 10}K"
        return f"{self.model} {self.cpu} {self.api} {limits}".strip()

    @staticmethod
    def from_key(key: str) -> "Gpu | None":
        if (found := _KEY.fullmatch(key)) is None:
            return None
        units, threads, shared = map(int, found.groups()[3:])
        return Gpu.of(found[3], found[1] or "", found[2], units, threads, shared << 10)


# Each with the multiprocessors of a card that has it.
_CUDA_UNITS = {70: 80, 75: 40, 80: 108, 86: 82, 87: 16, 89: 128, 90: 132, 100: 148, 120: 170}
CUDA_CHIPS = {
    f"sm_{chip}": Gpu.of("cuda", "", f"sm_{chip}", units, _MOST_THREADS, _MOST_SHARED)
    for chip, units in _CUDA_UNITS.items()
}
# For a build without a device: limits that desktop GPUs and the software devices all meet.
PORTABLE = {api: Gpu.of(api, "", HARDWARE, 32, 256, 32 << 10) for api in APIS} | {
    "cuda": CUDA_CHIPS["sm_75"]
}
