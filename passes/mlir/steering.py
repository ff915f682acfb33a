"""Builds a convolution once for all its loops and prefetches, and steers it through bands."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import cache, partial

from tilestep.passes.measure.kernel import Band, Binder, SteeredKernel
from tilestep.passes.mlir import objects
from tilestep.passes.mlir.kernels import boxes
from tilestep.passes.mlir.kernels.emitter import emitter_of
from tilestep.passes.mlir.kernels.routes import Route
from tilestep.passes.mlir.standalone import as_kernel, entry
from tilestep.schedules.conv.problem import Task, ceil_div
from tilestep.schedules.conv.steering import steered
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

# Each half of a band lasts about this long, and is at most this share of the op.
_HALF_SECONDS, _LARGEST_HALF = 4e-4, 1 / 4
_LONGER = 3  # a long band is so many times as long
_MOST_FOR_ALL = 14  # halves of an op whose long band is all its loops: a part would save little
_MOST_LOADED = 96

_Caller = Callable[[list[boxes.Phase]], Binder]
_loaded: OrderedDict[str, Callable[..., None]] = OrderedDict()


def compile_steered(task: Task, schedule: Schedule) -> list[bytes]:
    root = entry(steered(resolve(task, schedule)), is_steered=True)
    return list(objects.compile_routines([root], task.target).values())


def steer(task: Task, schedule: Schedule, code: list[bytes] | None = None) -> SteeredKernel | None:
    """None if its algorithm's kernel cannot be steered. `code` spares compiling it."""
    plan = resolve(task, schedule)
    if (route := emitter_of(plan).route()) is None:
        return None
    shared = steered(plan)
    root = entry(shared, is_steered=True)
    function = _loaded.pop(root.name, None) or objects.load_entry(root, task.target, code)
    _loaded[root.name] = function
    while len(_loaded) > _MOST_LOADED:
        _loaded.popitem(last=False)

    def call_of(phases: Sequence[boxes.Phase], copies: int = 0) -> Binder:
        table, dials = boxes.table_of(phases, route.axes), plan.dials | {"copies": copies}
        last = [table.ctypes.data, 0, *(dials[name] for name in root.unknowns)]

        def bound(addresses: Sequence[int], keep_alive: object = table) -> Callable[[], None]:
            return partial(function, 1, *(word for at in addresses for word in (at, 0)), *last)

        return bound

    def whole(calls: int, addresses: Sequence[int]) -> None:
        legs = [route.legs(shares, 1) for shares in route.shares]
        bind = call_of(route.phases(legs, resumes=False), 1)
        for _ in range(calls):
            bind(addresses)()

    kernel = as_kernel(shared, whole)
    return SteeredKernel(root.name, kernel, call_of([], 1), call_of([]), _bands(route, call_of))


def _bands(route: Route, call_of: _Caller) -> Callable[[float, bool], Band]:
    seconds = route.plan.family.estimate(route.plan).seconds
    halves = round(1 / min(_LARGEST_HALF, _HALF_SECONDS / seconds))
    all_legs = [route.legs(shares, halves) for shares in route.shares]
    legs = [_without_sliver(route, own) for own in all_legs]
    totals = [sum(map(route.work, shares)) for shares in route.shares]
    busiest = totals.index(max(totals))

    @cache
    def band_at(place: int, places: int, halves: int) -> Band:
        first, second = zip(
            *(_halves(own, place / max(1, places - 1), halves) for own in legs), strict=True
        )
        done, next_work = (sum(map(route.work, half[busiest])) for half in (first, second))
        return Band(
            call_of(route.phases(first, resumes=False)),
            call_of(route.phases(second, resumes=True)),
            (totals[busiest] - done) / next_work if next_work else 0,
            (place + 1) / places,
        )

    @cache
    def all_loops() -> Band:
        return Band(call_of(route.phases(all_legs, resumes=False)), call_of([]), 0, 0)

    def band_from(start: float, is_long: bool) -> Band:
        own, count = halves // _LONGER if is_long else halves, len(legs[busiest])
        if is_long and halves <= _MOST_FOR_ALL:
            return all_loops()
        places = ceil_div(count, 2 * max(1, count // own))
        return band_at(round(start * places) % places, places, own)

    return band_from


def _without_sliver(route: Route, legs: list[boxes.Box]) -> list[boxes.Box]:
    """A short last leg would be a poor measure of the others."""
    if len(legs) <= 2:
        return legs
    usual = route.work(legs[0])
    return [leg for leg in legs if 2 * route.work(leg) > usual]


def _halves(
    legs: list[boxes.Box], start: float, halves: int
) -> tuple[list[boxes.Box], list[boxes.Box]]:
    count = max(1, len(legs) // halves)
    first = round(start * max(0, len(legs) - 2 * count))
    return legs[first : first + count], legs[first + count : first + 2 * count]
