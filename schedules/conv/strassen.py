"""One level of Strassen's algorithm: a 2×2 block product in seven multiplications.

The blocks are two neighbouring pixels, the halves of the channels and the halves of the filters.
Each matrix takes or gives the four quarters in row-major order.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.direct import NOT_A_MATMUL
from tilestep.schedules.conv.family import ConvFamily
from tilestep.schedules.conv.problem import Problem, Task, ceil_div, round_up
from tilestep.schedules.conv.transformed import Matrix, TransformedNest
from tilestep.schedules.schedule import Syntax

# The halves start on a whole vector of any instruction set.
ALIGNMENT = 16
_LEAST_SIDE = 96


@dataclass(frozen=True)
class Strassen(Algorithm):
    """Compute a 1×1 convolution with 7/8 of the multiplications.

    Pairs of pixels are numbered along the axis `t`, and `k` runs over half of the filters.
    """

    family = "strassen"


def _matrix(rows: str) -> Matrix:
    signs = {"+": 1, "-": -1, ".": 0}
    return tuple(tuple(Fraction(signs[sign]) for sign in row) for row in rows.split())


INPUT_MATRIX = _matrix("+..+ ..++ +... ...+ ++.. -.+. .+.-")  # pixel by channel half
FILTER_MATRIX = _matrix("+..+ +... .+.- -.+. ...+ ++.. ..++")  # channel half by filter half
OUTPUT_MATRIX = _matrix("+..+-.+ ..+.+.. .+.+... +-+..+.")  # pixel by filter half


def first_half(filters: int) -> int:
    """The second half is filled up to this many with zeros."""
    return round_up(filters, 2 * ALIGNMENT) // 2


class StrassenNest(TransformedNest):
    @cached_property
    def problem(self) -> Problem:
        return self.task.problem.as_matmul or self.task.problem

    @cached_property
    def extents(self) -> dict[str, int]:
        return {"t": ceil_div(self.problem.extents["w"], 2), "k": first_half(self.problem.filters)}

    @cached_property
    def points(self) -> tuple[int, int]:
        return 1, len(INPUT_MATRIX)

    def phases(self, i: int, j: int) -> int:
        return 1

    @property
    def channels(self) -> int:
        return self.problem.channels // 2

    def objection(self) -> str | None:
        problem, flat = self.task.problem, self.task.problem.as_matmul
        if flat is None:
            return NOT_A_MATMUL
        if not problem.constant_weights or problem.compute not in ("f32", "f64"):
            return "it needs constant floating-point weights"
        if problem.accumulate or any(flat.extents[axis] > 1 for axis in "ngdh"):
            return "it needs one matrix product, on tensors"
        if problem.channels % (2 * ALIGNMENT) or problem.filters < 2 * ALIGNMENT:
            return (
                f"it needs channels in multiples of {2 * ALIGNMENT}, and that many filters at least"
            )
        return None


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    nest, problem = StrassenNest(task, Strassen()), task.problem
    if nest.objection():
        return []
    # Its sums are saved for each pixel, channel and filter, so all three must be many.
    pays = min(problem.channels, problem.filters) >= _LEAST_SIDE and nest.flops < problem.flops
    return [Strassen()] if is_forced or pays else []


# It adds up pixels, which may be of different samples, and channels of any size: so no default.
_WORDS = {"strassen": Syntax(Strassen, "", "strassen")}
FAMILY = ConvFamily("strassen", StrassenNest, _WORDS, _variants, is_default=False)
