"""The instructions that sum products of narrow integers into lanes of 32 bits. None saturates."""

from dataclasses import dataclass

from tilestep.schedules.cpu.target import Target


@dataclass(frozen=True)
class Instruction:
    name: str
    channels: int  # in each lane
    sets: tuple[str, ...]  # the instruction sets that may have it
    extensions: tuple[str, ...] = ()  # which it also needs
    is_signed: bool = True  # the image's values; weights always are


# The fastest first. AVX2's own `vpmaddubsw` is missing, as its sums saturate.
_INSTRUCTIONS = (
    Instruction("vpdpbusd", 4, ("avx512",), ("avx512vnni",), is_signed=False),
    Instruction("vpdpbusd", 4, ("avx2",), ("avxvnni",), is_signed=False),
    Instruction("sdot", 4, ("neon",), ("dotprod",)),
    Instruction("vpdpwssd", 2, ("avx512",), ("avx512vnni",)),
    Instruction("vpdpwssd", 2, ("avx2",), ("avxvnni",)),
    Instruction("pmaddwd", 2, ("avx512", "avx2", "sse2")),
)


def dot_instruction(target: Target, channels: int) -> Instruction | None:
    usable = (
        each
        for each in _INSTRUCTIONS
        if target.isa.name in each.sets and {*each.extensions} <= {*target.extensions}
    )
    return next((each for each in usable if each.channels == channels), None)
