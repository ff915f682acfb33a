"""The algorithms that do every product of the plain sum."""

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.gpu.decisions import WORDS
from tilestep.schedules.gpu.depthwise import Depthwise, DepthwiseNest
from tilestep.schedules.gpu.family import GpuFamily
from tilestep.schedules.gpu.products import ImplicitGemm, Pointwise, PointwiseNest, ProductNest
from tilestep.schedules.schedule import Syntax

# With fewer filters in a group, a product has little to reuse.
_FEW_FILTERS = 8


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    problem = task.problem
    if problem.weights is None or problem.channels == problem.filters == 1:
        return [Depthwise()]
    product: Algorithm = Pointwise() if problem.as_matmul else ImplicitGemm()
    return [product, Depthwise()] if problem.filters <= _FEW_FILTERS else [product]


_NESTS = {ImplicitGemm: ProductNest, Pointwise: PointwiseNest, Depthwise: DepthwiseNest}
_WORDS = {str(kind()): Syntax(kind, "", str(kind())) for kind in _NESTS}
FAMILY = GpuFamily("direct", dict(_NESTS.items()), _WORDS | WORDS, _variants)
