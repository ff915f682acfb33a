"""Reads assembly: whether it computes in vectors, its hottest loop, and what llvm-mca predicts."""

import json
import re
from functools import cache
from importlib.resources import files

from tilestep.passes.measure.children import run_child
from tilestep.passes.mlir.llvm import CompileError
from tilestep.schedules.cpu.target import Target

_VECTOR_ARITHMETIC = re.compile(
    r"^\s*(v?fn?m(add|sub)\d*p[sd]|v?(add|mul|max|min)p[sd]|v?padd[dq]|v(pdp|dpbf16)\w+)\s"
    r"|^\s*(fmla|fadd|fmul|mla|add|[su]dot|bfdot|fcmgt)\s+v\d+\.",
    re.MULTILINE,
)
_ITERATIONS = 100
_MCA_SECONDS = 60


def computes_in_vectors(assembly: str) -> bool:
    return _VECTOR_ARITHMETIC.search(assembly) is not None


def vector_operations(instructions: list[str]) -> int:
    return sum(map(computes_in_vectors, instructions))


def inner_loop(assembly: str) -> list[str]:
    """The instructions of the innermost loop with the most vector arithmetic.

    Code whose reduction is wholly unrolled has no such loop, and is given whole.
    """
    instructions: list[str] = []
    labels: dict[str, int] = {}
    loops: list[list[str]] = []
    end = 0  # of the last loop: one that starts before it is no innermost loop
    for line in assembly.splitlines():
        text = " ".join(re.split(r"# |//", line)[0].split())
        if text.endswith(":"):
            labels[text[:-1]] = len(instructions)
        elif text and not text.startswith((".", "#")):
            instructions.append(text)
            if (start := labels.get(text.split()[-1], -1)) >= end:
                loops.append(instructions[start:])
                end = len(instructions)
    best = max(loops, key=vector_operations, default=[])
    return best if vector_operations(best) else instructions


def cycles_a_trip(instructions: list[str], target: Target) -> float:
    """In steady state, by llvm-mca, which takes every load for a hit."""
    return _summary(instructions, target)["TotalCycles"] / _ITERATIONS


@cache
def issue_width(target: Target) -> float:
    """How many instructions llvm-mca lets the core start in a cycle."""
    return _summary(["nop"], target)["DispatchWidth"]


def _summary(instructions: list[str], target: Target) -> dict[str, float]:
    command = [
        str(files("llvm") / "bin" / "llvm-mca"),
        f"-mtriple={target.isa.architecture}-unknown-linux-gnu",
        f"-mcpu={target.cpu}",
        f"-iterations={_ITERATIONS}",
        "-skip-unsupported-instructions=any",
        "-all-views=false",
        "-summary-view",
        "-json",
    ]
    done = run_child(command, _MCA_SECONDS, text="\n".join(instructions))
    if done.returncode:
        raise CompileError(f"llvm-mca: {done.stderr.strip()}")
    (region,) = json.loads(done.stdout)["CodeRegions"]
    return dict(region["SummaryView"])
