"""A copy of the image that holds its padding, laid out as a plan reads it."""

from tilestep.passes.mlir.kernels.builder import as_size, least
from tilestep.passes.mlir.kernels.elementwise import elementwise
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES
from tilestep.schedules.formula import bind_first_input
from tilestep.schedules.sizes import is_at_most, typical


def pack_image(plan: Plan, image: View, extras: list[View], packed: View) -> None:
    """Widen the image into the middle of its copy, and fill the border that is left."""
    extents, inside = fill_border(plan, [image, *extras], packed)
    elementwise(extents, inside, plan.problem.widen_image, [image, *extras], plan.workers)


def fill_border(plan: Plan, sources: list[View], packed: View) -> tuple[dict[str, int], View]:
    """Returns the extents and the place of what lies inside."""
    problem, threads = plan.problem, plan.workers
    extents = plan.packed_image_extents
    border = bind_first_input(problem.widen_image, problem.pad_value)
    for axis, source, window in zip(SPATIAL_AXES, problem.windows, plan.windows, strict=True):
        before = _least_size(source.pad - window.pad, window.size, f"before_{axis}")
        inside = _least_size(source.size, window.size - before, f"inside_{axis}")
        for start, stop in ((0, before), (before + inside, window.size)):
            slab = extents | {axis: stop - start}
            elementwise(slab, packed.at({axis: start}), border, sources, threads)
        extents[axis], packed = inside, packed.at({axis: before})
    return extents, packed


def _least_size(a: int, b: int, name: str) -> int:
    """Of two sizes that are not negative."""
    if a == 0 or is_at_most(a, b) or is_at_most(b, a):
        return a if a == 0 or is_at_most(a, b) else b
    return as_size(least(a, b), name, max(1, min(typical(a), typical(b))))
