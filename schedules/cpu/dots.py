"""The instructions that sum products of narrow numbers into lanes of 32 bits."""

from dataclasses import dataclass

from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.cpu.target import INSTRUCTION_SETS, Target


@dataclass(frozen=True)
class Instruction:
    name: str
    channels: int  # in each lane
    sets: tuple[str, ...]  # the instruction sets that may have it
    extensions: tuple[str, ...] = ()  # which it also needs
    is_signed: bool = True  # the image's values; weights always are
    is_float: bool = False  # it multiplies bf16, and sums in f32
    saturates: bool = False  # it first sums two products in 16 bits, so one factor must be small


PMADDWD = Instruction("pmaddwd", 2, ("avx512", "avx2", "sse2"))
# The fastest first.
_INSTRUCTIONS = (
    Instruction("vpdpbusd", 4, ("avx512",), ("avx512vnni",), is_signed=False),
    Instruction("vpdpbusd", 4, ("avx2",), ("avxvnni",), is_signed=False),
    Instruction("sdot", 4, ("neon",), ("dotprod",)),
    Instruction("pmaddubsw", 4, ("avx512", "avx2"), is_signed=False, saturates=True),
    Instruction("vpdpwssd", 2, ("avx512",), ("avx512vnni",)),
    Instruction("vpdpwssd", 2, ("avx2",), ("avxvnni",)),
    PMADDWD,
    Instruction("vdpbf16ps", 2, ("avx512",), ("avx512bf16",), is_float=True),
    Instruction("bfdot", 2, ("neon",), ("bf16",), is_float=True),
    Instruction("two FMAs", 2, tuple(INSTRUCTION_SETS), is_float=True),
)


def dot_instruction(
    target: Target, channels: int, *, is_float: bool = False, is_small: bool = False
) -> Instruction | None:
    usable = (
        each
        for each in _INSTRUCTIONS
        if target.isa.name in each.sets and {*each.extensions} <= {*target.extensions}
        if is_small or not each.saturates
    )
    return next(
        (each for each in usable if (each.channels, each.is_float) == (channels, is_float)), None
    )


def has_bf16(target: Target) -> bool:
    instruction = dot_instruction(target, 2, is_float=True)
    return bool(instruction and instruction.extensions)


def products_a_lane(task: Task) -> int:
    """By how much the peak of its types exceeds that of f32."""
    problem, target = task.problem, task.target
    if problem.kind != Problem.kind:
        return 1
    if problem.compute == "i32" and problem.image.type == "i8":
        return 4 if dot_instruction(target, 4) else 1 + bool(dot_instruction(target, 2))
    return 2 if problem.is_of_bf16 and has_bf16(target) else 1
