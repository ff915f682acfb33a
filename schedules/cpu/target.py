"""The CPU that code is generated for."""

import re
from dataclasses import dataclass, field
from typing import ClassVar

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

    @property
    def variant(self) -> str:
        """Its name, with the extensions among its features."""
        return "+".join([self.name, *(name for name in EXTENSIONS if name in self.features)])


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

# Under LLVM's names, each with a pattern for those of `KNOWN_CPUS` that have it.
EXTENSIONS = {
    "avx512vnni": "cascadelake|icelake|rapids|znver[45]",
    "avxvnni": "alderlake|raptorlake|rapids|znver5",
    "avx512bf16": "rapids|znver[45]",
    "bf16": "neoverse-(n2|v1|v2)|apple-m[23]",
    "dotprod": "cortex-a76|neoverse|apple",
}


@dataclass(frozen=True)
class Target:
    kind: ClassVar[str] = "cpu"  # which decides the families of algorithms
    cpu: str  # LLVM's name for the core, which instructions are scheduled for
    isa: InstructionSet
    l1: int = 32 << 10
    l2: int = 512 << 10
    l3: int = 8 << 20
    model: str = ""  # the vendor's name: two models of one core differ in clock and memory
    # Features beyond its instruction set's, which only kernels that need them may use.
    extensions: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def lanes(self, element: str) -> int:
        return self.isa.vector_bytes // size_of(element)

    @property
    def key(self) -> str:
        """Times are comparable only between runs with the same key."""
        caches = "/".join(f"{size >> 10}K" for size in (self.l1, self.l2, self.l3))
        return f"{self.model} {self.cpu} {self.isa.name} {caches}".strip()

    @staticmethod
    def from_key(key: str) -> "Target | None":
        found = re.fullmatch(r"(?:(.*) )?([\w.-]+) (\w+) (\d{1,7})K/(\d{1,7})K/(\d{1,7})K", key)
        if (
            found is None
            or found[3] not in INSTRUCTION_SETS
            or not all(map(int, found.groups()[3:]))
        ):
            return None
        l1, l2, l3 = (int(size) << 10 for size in found.groups()[3:])
        known = KNOWN_CPUS.get(found[2])
        extensions = known.extensions if known else ()
        return Target(found[2], INSTRUCTION_SETS[found[3]], l1, l2, l3, found[1] or "", extensions)


def _typical(isa: str, l1: int, l2: int, l3: int, *names: str) -> dict[str, Target]:
    """Caches in KiB, KiB and MiB: L3 is the part that one core can count on."""
    sizes = l1 << 10, l2 << 10, l3 << 20
    return {
        name: Target(name, INSTRUCTION_SETS[isa], *sizes, extensions=_extensions_of(name))
        for name in names
    }


def _extensions_of(cpu: str) -> tuple[str, ...]:
    return tuple(name for name, cpus in EXTENSIONS.items() if re.search(cpus, cpu))


# Under LLVM's names, and then by instruction set alone.
KNOWN_CPUS = {
    **_typical("avx2", 32, 256, 8, "haswell", "broadwell", "skylake"),
    **_typical("avx2", 48, 1280, 24, "alderlake", "raptorlake"),
    **_typical("avx2", 32, 512, 16, "znver2"),
    **_typical("avx2", 32, 512, 32, "znver3"),
    **_typical("avx512", 32, 1024, 32, "skylake-avx512", "cascadelake", "znver4"),
    **_typical("avx512", 48, 1280, 32, "icelake-server"),
    **_typical("avx512", 48, 2048, 32, "sapphirerapids", "emeraldrapids", "graniterapids"),
    **_typical("avx512", 48, 1024, 32, "znver5"),
    **_typical("neon", 32, 512, 2, "cortex-a72"),
    **_typical("neon", 64, 512, 2, "cortex-a76"),
    **_typical("neon", 64, 1024, 32, "neoverse-n1", "neoverse-n2", "neoverse-v1", "neoverse-v2"),
    **_typical("neon", 128, 4096, 8, "apple-m1", "apple-m2", "apple-m3"),
}
KNOWN_CPUS |= {
    name: Target(isa.baseline, isa)
    for isa in INSTRUCTION_SETS.values()
    for name in (isa.name, isa.baseline)
    if name != "generic"
}
