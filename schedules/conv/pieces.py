"""The code inside a plan's registers, as small problems that many layers have in common."""

from dataclasses import fields
from functools import lru_cache

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.probe import DEEP, Pooling, plain
from tilestep.schedules.conv.problem import SPATIAL_AXES, Task, Window, round_up
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import is_float, size_of
from tilestep.schedules.protocols import FamilyPlan, Piece
from tilestep.schedules.rules import resolve
from tilestep.schedules.schedule import Schedule

_LONGEST_SUM = 128
_MOST_TAPS = 128
_SHARING_FILTERS = 16  # vectors of filters, among which the packing of a tile's rows is lost
_TRANSFORMED_TILES, _TRANSFORMED_VECTORS = 4, 2

_Pairs = tuple[tuple[str, int], ...]

_resolved = lru_cache(maxsize=1)(resolve)  # a recorded piece is named, and then modelled


class TransformsAlone(Plan):
    """Its kernel leaves the products out."""

    multiplies = False


def pieces_of(plan: FamilyPlan) -> tuple[Piece, ...]:
    """Only a convolution in floats has any."""
    if not isinstance(plan, Plan) or plan.nest.instruction or not is_float(plan.problem.compute):
        return ()
    problem, nest, target = plan.problem, plan.nest, plan.nest.task.target
    has_taps = nest.reduction_axes != "c" and problem.channels < DEEP
    has_taps &= 1 < problem.taps <= _MOST_TAPS
    tile = _register_tile(
        target,
        problem.compute,
        None if problem.weights else problem.combine,
        d.Vectorize(plan.vector, plan.lanes),
        tuple((axis.replace("t", "w"), cover.size) for axis, cover in plan.covers.items()),
        tuple(plan.unroll.items()) if has_taps else (("c", plan.unroll.get("c", 1)),),
        (problem.channels, *(_unpadded(w, 1) for w in problem.windows)) if has_taps else None,
        nest.tile_algorithm,
    )
    if not (transforms := nest.transforms):
        return (tile,)
    rows, columns = (_unpadded(window, window.out) for window in transforms[1:])
    return tile, _transforms(target, problem.compute, transforms[0], rows, columns)


def piece_named(task: Task, schedule: Schedule) -> Piece:
    """Raises IllegalDecision."""
    is_transform = _resolved(task, schedule).nest.transforms
    return Piece(task, schedule, "transforms" if is_transform else "products")


def standard_piece(target: Target) -> Piece:
    """What the others are timed beside. It fits the registers of every instruction set."""
    lanes = target.lanes("f32")
    sizes = ("k", 2 * lanes), ("w", 6)
    return _register_tile(target, "f32", None, d.Vectorize("k", lanes), sizes, (("c", 2),))


def plan_of_piece(piece: Piece) -> Plan:
    plan: Plan = _resolved(piece.task, piece.schedule)
    if piece.term == "products":
        return plan
    return TransformsAlone(*(getattr(plan, field.name) for field in fields(plan)))


@lru_cache(maxsize=1 << 14)
def modelled_seconds(piece: Piece) -> float:
    plan = plan_of_piece(piece)
    cost = plan.family.estimate(plan)
    return cost.transforms + cost.products * plan.multiplies


@lru_cache(maxsize=2048)
def _register_tile(
    target: Target,
    compute: str,
    pooling: Pooling,
    vector: d.Vectorize,
    tile: _Pairs,
    unroll: _Pairs,
    shallow: tuple[int, *tuple[Window, ...]] | None = None,
    algorithm: d.Algorithm | None = None,
) -> Piece:
    """On resident data. A `shallow` layer gives its channels and windows. Others share one sum."""
    assert vector.lanes
    sizes = dict(tile)
    sizes[vector.axis] = round_up(sizes[vector.axis], vector.lanes)
    step = (sizes["k"] + sizes["w"]) * sizes.get("g", 1) * size_of(compute)
    resident = min(_LONGEST_SUM, max(DEEP, target.l1 * 3 // 4 // step // DEEP * DEEP))
    channels, *windows = shallow or (resident, Window(), Window(), Window())
    decisions: list[d.Decision] = [vector, *(d.Unroll(*each) for each in sorted(unroll))]
    if algorithm:
        decisions = [algorithm, *decisions, d.RegisterTile(k=sizes["k"], t=sizes["w"])]
        sizes["k"] *= _SHARING_FILTERS
    else:
        decisions += [d.RegisterTile(**{axis: n for axis, n in sizes.items() if n > 1})]
    depth, rows, columns = map(_unpadded, windows, (sizes.get(axis, 1) for axis in SPATIAL_AXES))
    counts = sizes.get("n", 1), sizes.get("g", 1), channels, sizes["k"]
    small = plain(compute, counts, (depth, rows, columns), vector.axis, pooling)
    return Piece(Task(small, target), Schedule(tuple(decisions)), "products")


@lru_cache(maxsize=256)
def _transforms(
    target: Target, compute: str, algorithm: d.Algorithm, rows: Window, columns: Window
) -> Piece:
    """Of a few tiles, each with the outputs of these windows."""
    lanes = target.lanes(compute)
    width, across = _TRANSFORMED_VECTORS * lanes, _TRANSFORMED_TILES * columns.out
    small = plain(compute, (1, 1, width, width), (Window(), rows, _unpadded(columns, across)), "k")
    tile = d.RegisterTile(k=width, t=_TRANSFORMED_TILES)
    decisions = algorithm, d.Vectorize("k", lanes), tile
    return Piece(Task(small, target), Schedule(decisions), "transforms")


def _unpadded(window: Window, outputs: int) -> Window:
    reach = (outputs - 1) * window.stride + window.kernel
    return Window(reach, outputs, window.kernel, window.stride)
