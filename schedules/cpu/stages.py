"""The stages of a convolution's schedule on a CPU, and the decisions worth trying at each."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, permutations, product
from math import prod

from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.defaults import default_unroll, share_options
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.cpu import registers
from tilestep.schedules.elements import size_of
from tilestep.schedules.protocols import Option, Stage


def even_tile(plan: Plan, axis: str, limit: float) -> list[d.Tile]:
    """A cache tile of about `limit`, sized so that the last one is no sliver. None if all fits."""
    cover = plan.covers[axis]
    count = ceil_div(cover.count, plan.shares.get(axis, 1))
    blocks = ceil_div(count, max(1, int(limit) // cover.size))
    return [d.Tile(axis, ceil_div(count, blocks) * cover.size)] if blocks > 1 else []


def ladder(plan: Plan, axis: str, most: int) -> list[d.Tile]:
    """Cache tiles of one register tile, of two, of four and so on."""
    size = plan.covers[axis].size
    limits = (size << doublings for doublings in range((most // size).bit_length()))
    return list(dict.fromkeys(tile for limit in limits for tile in even_tile(plan, axis, limit)))


def _any_of(decisions: Sequence[d.Decision]) -> Iterator[Option]:
    """Each subset, the empty one first."""
    for chosen in product((False, True), repeat=len(decisions)):
        yield tuple(compress(decisions, chosen))


def _vectors(plan: Plan) -> list[Option]:
    return [(vector,) for vector in registers.vector_options(plan.nest)]


def _register_tiles(plan: Plan) -> list[Option]:
    options = registers.tile_options(plan.nest, plan.vector, plan.lanes)
    return [(d.RegisterTile(**sizes),) for sizes in options]


def _unrolls(plan: Plan) -> Iterator[Option]:
    extents = plan.problem.extents
    default = default_unroll(plan.nest, plan.vector, plan.lanes, plan.registers)
    options = [default, {"c": 1}]
    if extents["c"] > 4:
        factors = (n for n in (2, 4) if n * plan.nest.multiply.channels <= 4)
        options += [{"c": factor} for factor in factors if extents["c"] % factor == 0]
    elif "s" in plan.nest.reduction_axes and extents["s"] <= 7:
        row = {"c": extents["c"], "s": extents["s"]}
        options.append(row)
        if prod(row.values()) * extents["r"] <= 49:
            options.append(row | {"r": extents["r"]})
    for option in options:
        yield tuple(d.Unroll(axis, factor) for axis, factor in option.items())


def _packs(plan: Plan) -> Iterator[Option]:
    problem = plan.problem
    optional = []
    is_scattered = plan.vector == "k" and problem.image.stride("c") > 1
    if is_scattered or any(w.is_padded for w in problem.windows):
        optional += ["image"] * plan.nest.may_read_padding_in_place()
    if problem.weights and not problem.constant_weights:
        optional.append("weights")
    return _any_of([d.Pack(name) for name in optional])


def _shares(plan: Plan) -> Iterator[Option]:
    if plan.nest.task.threads == 1:
        return
    options = share_options(plan.nest, plan.registers)[:6]
    for shares in options:
        yield (d.Parallel(**shares),)
    for axis, count in options[0].items():
        if 4 * count <= plan.covers[axis].count and plan.nest.may_deal_small_shares():
            yield (d.Parallel(**options[0] | {axis: 4 * count}),)


def _orders(plan: Plan) -> Iterator[Option]:
    live = [axis for axis in "gkndhw" if axis in plan.nest.free_axes(plan)]
    for order in permutations(live) if live else ():
        pixels, channels = ([a for a in order if a in axes] for axes in ("ndhw", "gk"))
        in_order = pixels == [a for a in live if a in "ndhw"] and channels != ["k", "g"]
        if in_order:
            yield (d.Reorder(*order),)


def worth_fetching(plan: Plan) -> list[str]:
    """Only what does not stay in L2 from one call to the next is worth fetching."""
    problem, target, element = plan.problem, plan.nest.task.target, size_of(plan.problem.compute)
    weights = plan.nest.weight_bytes
    activations = element * sum(
        prod(e.values()) for e in (problem.image_extents, problem.output_extents)
    )
    operands = []
    if plan.packs_weights and (plan.nest.task.cold or weights > target.l2 // 8):
        operands.append("weights")
    if plan.vector == "k" and activations + weights > target.l2 // 2:
        operands += ["image"] * (plan.packs_image or problem.image.stride("c") == 1) + ["output"]
    if plan.vector == "g" and activations > target.l3 // 4:
        operands += ["image"] * (problem.channels == 1) + ["output"]
    return operands


def _prefetches(plan: Plan) -> Iterator[Option]:
    return _any_of([d.Prefetch(name) for name in worth_fetching(plan)])


def _nothing(plan: Plan) -> None:
    return None


def _weight_blocks(plan: Plan) -> tuple[int, bool]:
    return plan.channel_block, plan.filters_follow_channels


def _tiles(plan: Plan) -> Iterable[Option]:
    return plan.nest.tile_options(plan)


def _finer_tiles(plan: Plan) -> Iterable[Option]:
    return plan.nest.finer_tiles(plan)


STAGES = (
    Stage("algorithm", (d.Algorithm,), surprise=0.1, attention=2),
    Stage("vector", (d.Vectorize,), _vectors, surprise=0.1, attention=0.7),
    Stage("registers", (d.RegisterTile,), _register_tiles, attention=4),
    Stage("unroll", (d.Unroll,), _unrolls, attention=1.5),
    Stage("pack", (d.Pack,), _packs, surprise=0.06),
    Stage("parallel", (d.Parallel,), _shares, surprise=0.06, attention=2, compiled=_nothing),
    Stage("order", (d.Reorder,), _orders, attention=2, compiled=_nothing),
    Stage("tiles", (d.Tile,), _tiles, attention=3, compiled=_weight_blocks, finer=_finer_tiles),
    Stage("prefetch", (d.Prefetch,), _prefetches, surprise=0.06, attention=3, compiled=_nothing),
)
REGISTER_STAGE, UNROLL_STAGE = 2, 3
