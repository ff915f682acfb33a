"""Plans for sizes far from the tuned ones, which read the weights as the tuned plan packs them."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf, isqrt, prod
from typing import NamedTuple

from tilestep.schedules.conv.decisions import (
    Decision,
    Pack,
    Prefetch,
    RegisterTile,
    Reorder,
    Tile,
    Unroll,
    Vectorize,
)
from tilestep.schedules.conv.defaults import fill_in
from tilestep.schedules.conv.direct import Direct, DirectNest
from tilestep.schedules.conv.opening import FEWEST_SHARING_ROWS, at_typical_sizes, opened
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Operand, Problem, Task, Window, ceil_div
from tilestep.schedules.conv.resize import resized
from tilestep.schedules.conv.stepped import MOST_PAIRED_ROWS
from tilestep.schedules.conv.within import halved
from tilestep.schedules.cpu.cost import estimate
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.sizes import is_open, unknowns_in

TOKEN_ROWS, PROMPT_ROWS = 2, 128  # the most of the one, and typical ones of the other
_SMALLER_SIDES = 1, 0.7, 0.6, 0.45, 0.3, 0.2  # as shares of the typical ones
_CLEAR_GAIN, _NEAR_TIE = 0.9, 1.1


class Smaller(NamedTuple):
    plan: Plan
    most_pixels: int


def pixels_of(problem: Problem) -> int:
    return prod(problem.output_extents[axis] for axis in "ndhw")


def with_rows(problem: Problem, rows: int) -> Problem | None:
    """If it is a product by constant weights, in which nothing is open but one run of rows."""
    flat = problem.is_matrix_product and problem.constant_weights and problem.as_matmul
    if not flat or flat.batch != 1 or not is_open(flat.extents["w"]):
        return None

    def sized(rows: int) -> Problem:
        new = replace(flat, windows=(Window(), Window(), Window(rows, rows)))
        image = Operand.of(flat.image.type, new.image_extents, flat.image.strides)
        written = flat.output, *flat.extras
        output, *extras = (Operand.of(x.type, new.output_extents, x.strides) for x in written)
        return replace(new, image=image, output=output, extras=tuple(extras))

    return None if unknowns_in(sized(2)) else sized(rows)


def on_single_vectors(tuned: Plan, problem: Problem, threads: int) -> Plan:
    """For other rows of a product whose panels are one vector wide, and so suit any tile."""
    task = replace(tuned.nest.task, problem=at_typical_sizes(problem))
    start = Schedule().then(tuned.nest.algorithm, Vectorize("k", tuned.lanes))
    if (count := pixels_of(task.problem)) == pixels_of(tuned.nest.task.problem):
        return opened(tuned, problem, threads)
    if count <= TOKEN_ROWS:
        return opened(resolve(task, start), problem, threads)
    rest: list[Decision]
    if tuned.nest.is_transformed:
        rest = [RegisterTile(k=tuned.lanes, t=tuned.lanes), Tile("t", count), Prefetch()]
    else:
        # With few registers, a block's totals wait in memory, and each pixel meets two vectors.
        vectors, rows = (1, MOST_PAIRED_ROWS) if task.target.isa.registers > 16 else (2, 5)
        tile = RegisterTile(k=min(vectors * tuned.lanes, problem.filters), w=rows)
        rest = [tile, Unroll("c", 4), Reorder("k", "w"), Tile("w", count)]
    return opened(resolve(task, start.then(*rest, Prefetch("output"))), problem, threads)


def for_few_pixels(tuned: Plan, plan: Plan, *, may_share_points: bool) -> list[Smaller]:
    """For Winograd's opened plan: a smaller tile, and then the plain sum, where each is faster.

    Transformed weights are a few times larger, and a small image does little but wait for them.
    """
    problem, threads = plan.nest.task.problem, plan.nest.task.threads
    if not problem.constant_weights or not is_open(pixels_of(problem)):
        return []
    makers = [_as_tuned, *[halved] * may_share_points, _plain_sum]
    found: list[Smaller] = []
    before = 0
    for task in _smaller_tasks(tuned.nest.task, problem):
        times = [_seconds(make, plan, task) for make in makers]
        # Between the two others fewer weights win a near tie, as cores share the bandwidth.
        times[0] *= _CLEAR_GAIN if makers[0] is _as_tuned else _NEAR_TIE
        pixels = pixels_of(task.problem)
        if best := times.index(min(times)):
            makers = makers[best:]
            own = opened(makers[0](plan, task), problem, threads)
            found.insert(0, Smaller(own, isqrt(pixels * max(pixels, before))))
        before = pixels
    return [each for each in found if each.plan.nest.weight_type == plan.nest.weight_type]


def _seconds(make: Callable[[Plan, Task], Plan], plan: Plan, task: Task) -> float:
    try:
        return estimate(make(plan, task)).seconds
    except IllegalDecision:
        return inf


def _smaller_tasks(task: Task, problem: Problem) -> Iterator[Task]:
    has_open_image = any(window.is_open for window in problem.windows)
    batch = 1 / task.problem.batch if is_open(problem.batch) else 1
    for share in _SMALLER_SIDES if has_open_image else (1,):
        small = replace(task, problem=resized(task.problem, batch, share, 1, is_stem=False))
        if small != task and pixels_of(small.problem) > 0:
            yield small


def _as_tuned(plan: Plan, task: Task) -> Plan:
    return fill_in(replace(plan.nest, task=task), Schedule((Prefetch(),)))


def _plain_sum(plan: Plan, task: Task) -> Plan:
    """Narrow panels take a second row of pixels, so that the sums do not wait for each other."""
    width, extents = plan.covers["k"].size, task.problem.output_extents
    vectors = ceil_div(width, plan.lanes)
    columns = min(extents["w"], FEWEST_SHARING_ROWS)
    tile = RegisterTile(k=width, h=min(extents["h"], 2 if vectors == 1 else 1), w=columns)
    start = Schedule().then(Vectorize("k", plan.lanes), tile, Pack("image"))
    return fill_in(DirectNest(task, Direct()), start.then(Reorder(*"gkndhw"), Prefetch()))
