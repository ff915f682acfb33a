"""The plain sum of products, which applies to every problem."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod

from tilestep.schedules.conv.blocks import Block
from tilestep.schedules.conv.decisions import Algorithm, Parallel, RegisterTile, Reorder, Tile
from tilestep.schedules.conv.family import ConvFamily
from tilestep.schedules.conv.loop_nest import cache_loop, inside, register_tile, tile_loop
from tilestep.schedules.conv.nest import Nest, Work
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import OUTPUT_AXES, SPATIAL_AXES, Problem, Task, ceil_div
from tilestep.schedules.cpu.cost import traffic
from tilestep.schedules.cpu.stages import even_tile, ladder
from tilestep.schedules.elements import is_float, size_of
from tilestep.schedules.formula import inputs_of
from tilestep.schedules.protocols import Option
from tilestep.schedules.schedule import Schedule, Syntax
from tilestep.schedules.sizes import is_open

NOT_A_MATMUL = "it needs a 1x1 filter, stride 1, no padding and rows without gaps"
_INTEGER_SLOTS = 3  # of a multiplication and an addition in 32 bits
_LEAST_PIECE = 128  # pixels, which pay for a pass over weights that come from memory


@dataclass(frozen=True)
class Direct(Algorithm):
    """The plain sum of products."""

    family = "direct"


@dataclass(frozen=True)
class Matmul(Algorithm):
    """The plain sum of products of a 1×1 convolution, with all its pixels along `w`."""

    family = "direct"


class DirectNest(Nest):
    is_transformed = False
    row_axis, vector_axes, reduction_axes = "w", "kgw", "cqrs"
    store_slots = 2

    @cached_property
    def problem(self) -> Problem:
        flat = self.task.problem.as_matmul if isinstance(self.algorithm, Matmul) else None
        return flat or self.task.problem

    @cached_property
    def extents(self) -> dict[str, int]:
        return {axis: self.problem.extents[axis] for axis in OUTPUT_AXES}

    @cached_property
    def flops(self) -> int:
        return self.problem.flops

    @property
    def weight_type(self) -> str:
        """Constants of 16 bits are widened as they are loaded. SSE2 has no instruction for that."""
        problem = self.problem
        is_half = problem.weights and problem.weights.type in ("f16", "bf16")
        is_kept = is_half and problem.constant_weights and self.task.target.isa.name != "sse2"
        return problem.weights.type if problem.weights and is_kept else problem.compute

    def reduction(self, plan: Plan) -> dict[str, int]:
        return {axis: self.problem.extents[axis] for axis in "qrs"} | {"c": plan.channel_block}

    def objection(self) -> str | None:
        is_misplaced = isinstance(self.algorithm, Matmul) and self.task.problem.as_matmul is None
        return NOT_A_MATMUL if is_misplaced else None

    @property
    def tileable(self) -> dict[str, int]:
        return self.extents | {"c": self.channels}

    def needs_packed_image(self, plan: Plan) -> bool:
        problem = self.problem
        is_padded = any(window.is_padded and window.spread == 1 for window in problem.windows)
        if is_padded and not problem.may_skip_padding:
            return True
        if plan.vector == "w":
            return problem.window("w").is_padded or problem.image.stride("w") > 1
        return plan.vector == "g" and problem.image.stride("g") > 1

    def widens_in_place(self, plan: Plan) -> bool:
        """A depthwise layer uses each pixel too seldom to pay for a copy."""
        problem = self.problem
        return (
            plan.vector == "g" and problem.channels == 1 and inputs_of(problem.widen_image) == [0]
        )

    def follows_blocks(self, plan: Plan, block: Block) -> bool:
        if block.axis != "c":
            return plan.has_vectors_of(block)
        return plan.channel_block % block.size == 0 and block.size % plan.unroll.get("c", 1) == 0

    def default_order(self, vector: str) -> tuple[str, ...]:
        """Stream the larger of image and weights past the smaller."""
        if vector == "g":
            return tuple("ndhwgk")
        if self.problem.weight_bytes <= self.task.target.l2 // 4:
            return tuple("ngdhwk" if vector == "w" else "ndhwgk")
        return tuple("gkndhw")

    def open_tiles(self, plan: Plan, tuned: Plan) -> tuple[Tile, ...]:
        """Where filters or channels pass over all pixels, a larger image is taken in pieces."""
        tiles = [t for t in tuned.tiles if t.axis != "c" or not is_open(self.channels)]
        loops = [*(tile.axis for tile in tiles), *plan.order]
        passes = [i for i, axis in enumerate(loops) if axis in "gkc" and self.tileable[axis] != 1]
        inner = [a for a in plan.order if a not in "gk" and passes and loops.index(a) > passes[0]]
        pieces = [
            Tile(axis, max(3 * tuned.nest.extents[axis] // 2, _LEAST_PIECE * (axis == "w"), 1))
            for axis in inner
            if plan.is_open(axis)
        ]
        return *pieces, *tiles

    def dials(self, plan: Plan) -> dict[str, int]:
        """The `passes` that one block of weights serves, and how each axis numbers them."""
        steps, passes = dict.fromkeys((f"pass_along_{axis}" for axis in "ndhw"), 0), 1
        for axis in reversed(plan.order):
            if axis in "gk" and plan.inner_trips(axis) > 1:
                break
            if axis not in "gk":
                steps[f"pass_along_{axis}"], passes = passes, passes * plan.inner_trips(axis)
        return super().dials(plan) | steps | {"passes": passes}

    def tile_options(self, plan: Plan) -> Iterator[Option]:
        problem, target = plan.problem, self.task.target
        element, covers = size_of(problem.compute), plan.covers
        yield ()
        row = next((axis for axis in "hw" if covers[axis].count > 1), None)
        per_filter = problem.channels * problem.taps * covers["g"].size * element
        image = prod(problem.image_extents.values()) * element
        filters, rows, channels = [], [], []
        for capacity in (target.l1 // 2, target.l2 // 8, target.l2 // 2):
            filters += even_tile(plan, "k", capacity / per_filter)
            if row:
                rows += even_tile(plan, row, self.extents[row] * capacity / image)
            block = capacity // (problem.taps * covers["k"].size * covers["g"].size * element)
            chunks = ceil_div(problem.channels, max(block, 16))
            channels += [Tile("c", ceil_div(problem.channels, 16 * chunks) * 16)] * (chunks > 1)
        if plan.vector == "g":
            per_group = problem.windows[2].size * (problem.windows[1].kernel + 1) * element
            filters += even_tile(plan, "g", target.l1 * 0.75 / per_group)
            if covers["h"].count > 1:
                rows += even_tile(plan, "w", covers["w"].size)
        for tile in (*filters, *rows, *channels):
            yield (tile,)
        for block_of_channels in channels:
            outer = "k" if covers["k"].count > 1 else None
            yield from ((tile, block_of_channels) for tile in rows[-1:])
            yield from [(Tile(outer, covers[outer].size), block_of_channels)] if outer else []

    def finer_tiles(self, plan: Plan) -> Iterator[Option]:
        """Each axis alone, and blocks of pixels by filters."""
        kept = [tile for tile in plan.tiles if tile.axis == "c"]
        steps = {axis: ladder(plan, axis, extent) for axis, extent in self.extents.items()}
        yield from ((tile, *kept) for tiles in steps.values() for tile in tiles[-5:])
        pixels, filters = steps["h"] or steps["w"], steps["k"] or steps["g"]
        for pair in product(pixels[-4::2], filters[-3:]):
            yield from ((*pair, *kept), (*pair[::-1], *kept))

    def may_read_padding_in_place(self) -> bool:
        return True

    def may_deal_small_shares(self) -> bool:
        return True

    def work(self, plan: Plan) -> Work:
        problem, target = self.problem, self.task.target
        products = prod(_live_share(plan, axis) for axis in SPATIAL_AXES)
        products *= 1 if is_float(problem.compute) or self.instruction else _INTEGER_SLOTS
        # Each further block of channels takes the sums out to memory and back.
        products *= 1 + 5 * (1 / plan.channel_block - 1 / problem.channels) / problem.taps
        *activations, weights = traffic(plan, target.l2).values()
        return Work(products, 0, sum(traffic(plan, target.l1).values()), sum(activations), weights)

    def bytes_into_caches(self, plan: Plan) -> list[float]:
        target = self.task.target
        return [sum(traffic(plan, size).values()) for size in (target.l1, target.l2, target.l3)]

    def weight_passes(self, plan: Plan, filters_are_inside: bool) -> float:
        return prod(
            cover.count / (1 if filters_are_inside else plan.inner_trips(axis))
            for axis, cover in plan.covers.items()
            if axis not in "gk"
        )

    def loops(self, plan: Plan, finish: str) -> str:
        loops = [cache_loop(plan, tile.axis, tile.size) for tile in plan.tiles]
        loops += [loop for axis in plan.order for loop in tile_loop(plan, axis)]
        return inside(loops, register_tile(plan, finish))


def _live_share(plan: Plan, axis: str) -> float:
    """Of all taps, those that are not skipped as padding or as inserted zeros."""
    window = plan.windows[SPATIAL_AXES.index(axis)]
    skipped = window.pad * (window.pad + 1) / window.stride / window.dilation
    return max(0.5, 1 - skipped / (window.out * window.kernel)) / window.spread


class _DirectFamily(ConvFamily):
    def unnamed_algorithm(self, task: Task, schedule: Schedule) -> Algorithm:
        """Direct, whose axes are those of the source, unless no decision depends on the axes."""
        on_axes = Tile | RegisterTile | Parallel | Reorder
        names_axes = any(isinstance(decision, on_axes) for decision in schedule)
        return Direct() if names_axes else _variants(task, True)[0]


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    return [Direct() if task.problem.as_matmul is None else Matmul()]


_WORDS = {"direct": Syntax(Direct, "", "direct"), "matmul": Syntax(Matmul, "", "matmul")}
FAMILY = _DirectFamily("direct", DirectNest, _WORDS, _variants)
