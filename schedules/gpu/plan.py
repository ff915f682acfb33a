"""A GPU schedule with nothing left open, and the nest that an algorithm gives it to work on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod
from typing import ClassVar

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.problem import Problem, Task, ceil_div
from tilestep.schedules.elements import Array
from tilestep.schedules.families import families
from tilestep.schedules.gpu.decisions import STAGINGS
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.protocols import Family


@dataclass(frozen=True)
class StepWork:
    """What one thread does in one step of the reduction."""

    products: int
    loads: float  # instructions that read the device's memory
    loaded: float  # the values that they bring
    addressing: float  # integer instructions for those loads
    shared_accesses: float  # instructions on workgroup memory
    shared_values: float
    registers: int  # that it needs beside its sums


@dataclass(frozen=True)
class GpuNest(ABC):
    """An algorithm's main kernel: `batches` results of pixels by filters, of `depth` terms."""

    task: Task
    algorithm: Algorithm
    may_stage: ClassVar[bool] = True
    may_split: ClassVar[bool] = True

    @property
    def gpu(self) -> Gpu:
        assert isinstance(self.task.target, Gpu)
        return self.task.target

    @property
    def layer(self) -> Problem:
        """The task's problem, on the axes by which this algorithm walks its operands."""
        return self.task.problem

    @property
    def problem(self) -> Problem:
        """What the main kernel computes."""
        return self.layer

    @property
    def flops(self) -> int:
        return 2 * prod(self.problem.extents.values())

    @property
    def is_planar(self) -> bool:
        """Whether neighbouring threads had better take neighbouring pixels, and not filters."""
        return self.problem.output.stride("w") == 1

    @property
    def temporaries(self) -> dict[str, int]:
        """The elements of each buffer between its kernels, each of which costs a further kernel."""
        return {}

    @property
    @abstractmethod
    def extents(self) -> dict[str, int]:
        """The most that a register tile can hold along `p` and `k`."""

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @property
    @abstractmethod
    def batches(self) -> int: ...

    @abstractmethod
    def pixel_tiles(self, rows: int) -> int:
        """The register tiles of so many pixels that cover one batch."""

    @abstractmethod
    def objection(self) -> str | None:
        """Why the algorithm does not apply."""

    @abstractmethod
    def step_work(self, plan: "GpuPlan") -> StepWork: ...

    @abstractmethod
    def packed_count(self, plan: "GpuPlan") -> int:
        """The elements that `prepack` gives."""

    @abstractmethod
    def prepack(self, plan: "GpuPlan", weights: Array) -> Array:
        """From constant weights on their six logical axes to the flat array of the kernel."""


@dataclass(frozen=True)
class GpuPlan:
    nest: GpuNest
    vector: int
    rows: int  # pixels of a register tile
    columns: int  # its filters
    threads_p: int
    threads_k: int
    staging: str
    buffers: int
    step: int
    unroll: int
    split: int

    @property
    def problem(self) -> Problem:
        return self.nest.problem

    @property
    def family(self) -> Family:
        return families(Gpu.kind)[self.nest.algorithm.family]

    @property
    def staged(self) -> tuple[str, ...]:
        return STAGINGS[self.staging]

    @property
    def threads(self) -> int:
        return self.threads_p * self.threads_k

    @property
    def block_rows(self) -> int:
        return self.rows * self.threads_p

    @property
    def block_columns(self) -> int:
        return self.columns * self.threads_k

    @cached_property
    def grid(self) -> tuple[int, int, int, int]:
        """The workgroups along the filters, the pixels, the split and the batches."""
        along_k = ceil_div(self.nest.extents["k"], self.block_columns)
        along_p = ceil_div(self.nest.pixel_tiles(self.rows), self.threads_p)
        return along_k, along_p, self.split, self.nest.batches

    @property
    def workgroups(self) -> int:
        return prod(self.grid)

    @property
    def steps(self) -> int:
        """Of one workgroup."""
        return ceil_div(self.nest.depth, self.step * self.split)

    @property
    def padded_depth(self) -> int:
        return self.steps * self.step * self.split

    @property
    def depth_width(self) -> int:
        """The terms in a vector of the image."""
        return gcd(self.vector, self.step)

    @property
    def column_width(self) -> int:
        """The filters in a vector of the weights."""
        return gcd(self.vector, self.columns)

    @property
    def image_pitch(self) -> int:
        """Vectors from one staged pixel to the next. An odd number spreads them over the banks."""
        return self.step // self.depth_width | 1

    @property
    def shared_bytes(self) -> int:
        sizes = {
            "image": self.block_rows * self.image_pitch * self.depth_width,
            "weights": self.step * self.block_columns,
        }
        return 4 * self.buffers * sum(sizes[operand] for operand in self.staged)

    @cached_property
    def work(self) -> StepWork:
        return self.nest.step_work(self)

    @property
    def registers(self) -> int:
        return self.rows * self.columns + self.work.registers

    @property
    def temporaries(self) -> dict[str, int]:
        outputs = prod(self.problem.output_extents.values())
        return self.nest.temporaries | ({"sums": self.split * outputs} if self.split > 1 else {})
