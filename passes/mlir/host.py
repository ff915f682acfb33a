"""Detects the CPU that this process runs on."""

import ctypes
import re
from functools import cache
from pathlib import Path

from tilestep.passes.mlir.llvm import host_cpu
from tilestep.schedules.cpu.target import EXTENSIONS, INSTRUCTION_SETS, Target
from tilestep.schedules.errors import TilestepError

# LLVM reports neither on Linux. For each: the word of the kernel's auxiliary vector, and its bit.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM_FEATURES = {"dotprod": (_AT_HWCAP, 20), "bf16": (_AT_HWCAP2, 14)}


@cache
def host_target() -> Target:
    architecture, cpu, features = host_cpu()
    if architecture == "aarch64":
        features |= {
            name for name, (word, bit) in _ARM_FEATURES.items() if _auxiliary(word) >> bit & 1
        }
    for isa in INSTRUCTION_SETS.values():
        if isa.architecture == architecture and features.issuperset(isa.features):
            extensions = tuple(name for name in EXTENSIONS if name in features)
            return Target(cpu, isa, model=_model_name(), extensions=extensions, **_cache_sizes())
    raise TilestepError(f"tilestep generates code for x86_64 and aarch64, not {architecture}")


def _auxiliary(word: int) -> int:
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    return int(getauxval(word))


def _cache_sizes() -> dict[str, int]:
    """Some virtual machines describe no caches; the target's modest defaults then hold."""
    sizes = {}
    for size in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        level, kind = (size.with_name(name).read_text().strip() for name in ("level", "type"))
        if kind != "Instruction" and level in "123":
            sizes[f"l{level}"] = int(size.read_text().strip().removesuffix("K")) << 10
    return sizes


def _model_name() -> str:
    found = re.search(r"^model name\s*:(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1].strip() if found else ""
