"""A toy workload that is no convolution: the length of each row of a matrix, in NumPy."""

import ctypes
import json
import time
from dataclasses import asdict, dataclass
from math import ceil, log2
from types import MappingProxyType

import numpy as np

from tilestep.passes.measure.backend import Compiler
from tilestep.passes.measure.kernel import Kernel
from tilestep.schedules.conv.decisions import Algorithm, Tile
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.measurement import Failed
from tilestep.schedules.protocols import Cost, Features, Part, Stage
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule, Syntax
from tilestep.search.prior.prior import Covariance, Prior, Trained


@dataclass(frozen=True)
class RowNorms:
    rows: int
    width: int

    kind, compute = "row_norms", "f32"

    @classmethod
    def from_key(cls, key):
        return cls(*map(json.loads(key).get, ("rows", "width")))

    @property
    def key(self):
        return json.dumps({"kind": self.kind, **asdict(self)})

    @property
    def flops(self):
        return 2 * self.rows * self.width

    sizes_key, bench_elements = key, flops

    def unlikeness(self, other):
        return abs(log2(self.rows / other.rows)) + abs(log2(self.width / other.width))


@dataclass(frozen=True)
class Sweep(Algorithm):
    family = "sweep"

    def __str__(self):
        return "sweep"


@dataclass(frozen=True)
class SweepPlan:
    task: Task
    block: int  # of rows, for one call of NumPy

    @property
    def family(self):
        return FAMILY


class SweepFamily:
    name, workload, is_default, register_stage = "sweep", RowNorms, True, 1
    words = MappingProxyType({"sweep": Syntax(Sweep, "", "sweep")})
    stages = (
        Stage("algorithm", (Algorithm,)),
        Stage("block", (Tile,), lambda plan: [(Tile("r", size),) for size in (1, 4, 16, 48, 64)]),
    )
    features = Features(("toy_block",), lambda c: [log2(c.plan.block)], ("toy_block",), ())

    def stages_for(self, depth):
        return len(self.stages)

    def offers(self, task, is_forced):
        return [Sweep()]

    def resolve(self, task, schedule):
        for decision in schedule:
            if not isinstance(decision, Sweep | Tile):
                raise IllegalDecision(f"{decision}: a sweep has only a block of rows")
        return SweepPlan(task, (schedule.first(Tile) or Tile("r", 1)).size)

    def spell_out(self, plan):
        return Schedule((Sweep(), Tile("r", plan.block)))

    def carried_over(self, candidate, stage):
        return []

    def transferable(self, schedule):
        return schedule

    def suits_layouts(self, plan):
        return True

    def work(self, task, algorithm):
        return task.problem.flops

    def estimate(self, plan):
        return Cost(3e-6 * ceil(plan.task.problem.rows / plan.block), 0, 0, 0, 0, 0)

    def misses(self, plan):
        return None

    def part(self, plan, depth):
        return Part(plan.task, self.spell_out(plan), 1)


FAMILY = SweepFamily()
PRIOR = Prior(Trained(1, {}, [], Covariance(0.5, 0.02, {"toy_block": 0.5}), []))


def floats_at(address, *shape):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)


def build(task, schedule):
    """It forgets a last block that is not whole, for the check to find."""
    rows, width, block = task.problem.rows, task.problem.width, resolve(task, schedule).block

    def run(calls, addresses):
        matrix, norms = floats_at(addresses[0], rows, width), floats_at(addresses[1], rows)
        for _ in range(calls):
            for start in range(0, rows - block + 1, block):
                part = matrix[start : start + block]
                norms[start : start + block] = np.sqrt(np.einsum("rw,rw->r", part, part))

    return Kernel(run, 0, np.asarray, 0)


def is_vectorised(task, schedule):
    return True


def peak(target, element):
    return 1e11


COMPILER = Compiler("numpy", 1, build, is_vectorised, peak)


class NormsBench:
    def __init__(self, task):
        self._matrix = np.random.default_rng(0).random((task.problem.rows, task.problem.width), "f")
        self._norms = np.zeros(task.problem.rows, "f")

    def timer(self, kernel):
        def seconds_a_call(calls):
            start = time.perf_counter()
            kernel.run(calls, [self._matrix.ctypes.data, self._norms.ctypes.data])
            return (time.perf_counter() - start) / calls

        return seconds_a_call

    def check(self, kernel):
        self._norms[:] = 0
        self.timer(kernel)(1)
        error = float(abs(self._norms / np.linalg.norm(self._matrix.astype("d"), axis=1) - 1).max())
        return error if error < 1e-5 else Failed("wrong", f"error {error:.2g}")
