"""The CPU that code is generated for."""

from dataclasses import dataclass

from tilestep.schedules.elements import size_of


@dataclass(frozen=True)
class InstructionSet:
    name: str
    architecture: str
    baseline: str  # LLVM's name for the least CPU that has it
    features: tuple[str, ...]  # what a CPU must report to run the code
    vector_bytes: int
    registers: int
    has_masks: bool = False


_AVX2_FEATURES = ("avx2", "fma", "bmi2")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512vl", "avx512bw", "avx512dq", "avx512cd")

# Widest first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512", "x86_64", "x86-64-v4", _AVX512_FEATURES, 64, 32, has_masks=True),
        InstructionSet("avx2", "x86_64", "x86-64-v3", _AVX2_FEATURES, 32, 16),
        InstructionSet("sse2", "x86_64", "x86-64", (), 16, 16),
        InstructionSet("neon", "aarch64", "generic", (), 16, 32),
    )
}


@dataclass(frozen=True)
class Target:
    cpu: str  # LLVM's name for the core, which instructions are scheduled for
    isa: InstructionSet
    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20
    model: str = ""  # the vendor's name: two models of one core differ in clock and memory

    def lanes(self, element: str) -> int:
        return self.isa.vector_bytes // size_of(element)

    @property
    def key(self) -> str:
        """Times are comparable only between runs with the same key."""
        caches = "/".join(f"{size >> 10}K" for size in (self.l1, self.l2, self.l3))
        return f"{self.model} {self.cpu} {self.isa.name} {caches}".strip()
