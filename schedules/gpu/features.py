"""Describes a GPU candidate by numbers, and says how much each sets two candidates apart."""

from math import log2

from tilestep.schedules.gpu.cost import resident_workgroups
from tilestep.schedules.gpu.plan import GpuPlan
from tilestep.schedules.protocols import Candidate, Features

# Sizes count in doublings.
_OF_TILE = {"work": 0.6, "vector": 0.15, "tile_pixels": 0.2, "tile_filters": 0.2}
_DECIDED = _OF_TILE | {
    "threads_p": 0.08,
    "threads_k": 0.08,
    "stages_image": 0.5,
    "stages_weights": 0.5,
    "buffers": 0.15,
    "step": 0.08,
    "unroll": 0.04,
    "split": 0.12,
}
_DERIVED = {"threads": 0.08, "workgroups_a_unit": 0.03, "resident": 0.05}
WEIGHTS = _DECIDED | _DERIVED | {"algorithm_option": 0.5}
# How far the one-shot model is expected to be off, and a measurement, as shares of the time.
SPREAD, NOISE = 0.35, 0.03


def _describe(candidate: Candidate) -> list[float]:
    plan: GpuPlan = candidate.plan
    sizes = plan.vector, plan.rows, plan.columns, plan.threads_p, plan.threads_k
    counts = plan.buffers, plan.step, plan.unroll, plan.split, plan.threads
    return [
        log2(plan.nest.flops / plan.nest.task.problem.flops),
        *map(log2, sizes),
        *(operand in plan.staged for operand in ("image", "weights")),
        *map(log2, counts),
        log2(plan.workgroups / plan.nest.gpu.units),
        log2(resident_workgroups(plan)),
    ]


ON_A_GPU = Features((*_DECIDED, *_DERIVED), _describe, (*_DECIDED,), (*_OF_TILE,))
