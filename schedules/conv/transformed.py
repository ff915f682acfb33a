"""What algorithms share that transform tiles, multiply at each point, and transform back.

The tiles of all images are numbered along the axis `t`, which replaces `n`, `h` and `w`.
"""

from abc import abstractmethod
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from math import inf, prod

from tilestep.schedules.conv.decisions import Tile
from tilestep.schedules.conv.loop_nest import cache_loop, inside, register_tile, tile_loop
from tilestep.schedules.conv.nest import Nest, Work
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import ceil_div, round_up
from tilestep.schedules.cpu.stages import even_tile, ladder
from tilestep.schedules.elements import LONGEST_PLAIN_SUM, size_of
from tilestep.schedules.protocols import Option
from tilestep.schedules.sizes import typical

Matrix = tuple[tuple[Fraction, ...], ...]


class TransformedNest(Nest):
    is_transformed = True
    row_axis, vector_axes, reduction_axes = "t", "k", "c"
    store_slots = 4  # the products go out to L2 and come back

    @abstractmethod
    def phases(self, i: int, j: int) -> int:
        """How many sets of `channels` are summed at a point."""

    @cached_property
    def products(self) -> int:
        rows, columns = self.points
        return sum(self.phases(i, j) for i in range(rows) for j in range(columns))

    @property
    def longest_sum(self) -> int:
        """The channels to sum in one run, for accuracy's sake."""
        return min(self.depth, LONGEST_PLAIN_SUM)

    def reduction(self, plan: Plan) -> dict[str, int]:
        return {"q": 1, "r": 1, "s": 1, "c": self.channels}

    def may_nest(self, outer: Tile, inner: Tile) -> bool:
        return False

    def order_objection(self, axes: tuple[str, ...]) -> str | None:
        if axes in ((), ("k",), ("t", "k")):
            return None
        return "tiles are transformed once for all filters, so t lies outside k"

    def needs_packed_image(self, plan: Plan) -> bool:
        is_padded = any(window.is_padded and window.spread == 1 for window in self.problem.windows)
        return (is_padded and self.packs_padding()) or self.problem.image.stride("c") > 1

    def needs_packed_weights(self) -> bool:
        return True

    def packs_padding(self) -> bool:
        """The transforms fill in zeros by themselves."""
        return float(self.problem.pad_value) != 0

    def default_order(self, vector: str) -> tuple[str, ...]:
        return "t", "k"

    def with_default_tiles(
        self, tiles: tuple[Tile, ...], sizes: dict[str, int]
    ) -> tuple[Tile, ...]:
        if any(tile.axis == "t" for tile in tiles):
            return tiles
        return Tile("t", default_tile_block(self, sizes)), *tiles

    def free_axes(self, plan: Plan) -> list[str]:
        return []

    def whole_tile(self, axis: str) -> Tile | None:
        """Left out, it would mean the default block."""
        return Tile(axis, self.extents[axis])

    def open_tiles(self, plan: Plan, tuned: Plan) -> tuple[Tile, ...]:
        """The workspace holds one block, so no count of threads or tiles may make that larger."""
        trips, cover = tuned.inner_trips("t"), tuned.covers["t"]
        block = trips * cover.size
        if plan.is_open("t") and trips * tuned.shares.get("t", 1) >= cover.count:
            block = max(block, _ample_block(self, plan.registers))
        others = (tile for tile in tuned.tiles if tile.axis != "t")
        return Tile("t", round_up(block, plan.covers["t"].size)), *others

    def dials(self, plan: Plan) -> dict[str, int]:
        """A block of tiles takes `turns` with the filters, each of `passes` over its weights."""
        passes, tiles = plan.inner_trips("t"), typical(self.extents["t"])
        block = min(passes * plan.covers["t"].size, tiles if plan.is_open("t") else inf)
        # Then the transformed inputs leave L2 before the next filters need them again.
        overflows = block * self.depth * size_of(self.problem.compute) > self.task.target.l2 // 2
        return super().dials(plan) | {
            "passes": passes,
            "turns": ceil_div(plan.covers["k"].count, plan.shares.get("k", 1)),
            "fetches_inputs": int(overflows and "image" in plan.prefetches),
        }

    def roomy_tiles(self, plan: Plan) -> tuple[Tile, ...]:
        row, width = (plan.covers[axis].size for axis in "tk")
        offered = {"t": 4 * max(row, default_tile_block(self, plan.registers)), "k": 4 * width}
        for tile in self.with_default_tiles((), plan.registers):
            offered[tile.axis] = max(offered[tile.axis], tile.size)
        own = {t.axis: plan.inner_trips(t.axis) * plan.covers[t.axis].size for t in plan.tiles}
        sizes = {axis: max(size, own.get(axis, 0)) for axis, size in offered.items()}
        return tuple(Tile(axis, min(size, self.extents[axis])) for axis, size in sizes.items())

    def tile_options(self, plan: Plan) -> Iterator[Option]:
        extents, row, width = self.extents, plan.covers["t"].size, plan.covers["k"].size
        usual = default_tile_block(self, plan.registers)
        limits = [row, 2 * row, 3 * row, usual / 2, usual, usual * 1.5, usual * 2, usual * 4]
        whole = Tile("t", extents["t"])
        for block in dict.fromkeys(next(iter(even_tile(plan, "t", n)), whole) for n in limits):
            yield (block,)
            for wider in {min(extents["k"], n * width) for n in (2, 4)} - {width}:
                if wider * block.size <= 4096:
                    yield block, Tile("k", wider)

    def finer_tiles(self, plan: Plan) -> Iterator[Option]:
        (rows, filters), extents = self.roomy_tiles(plan), self.extents
        for block in ladder(plan, "t", rows.size) or [Tile("t", extents["t"])]:
            yield (block,)
            yield from ((block, wide) for wide in ladder(plan, "k", filters.size)[1:])

    def work(self, plan: Plan) -> Work:
        return Work(1, self._transform_slots(plan), *self._traffic(plan))

    def bytes_into_caches(self, plan: Plan) -> list[float]:
        problem = self.problem
        near, far, streamed = self._traffic(plan)
        elements = prod(problem.image_extents.values()) + prod(problem.output_extents.values())
        everything = elements * size_of(problem.compute) + self.weight_bytes
        return [near, far + streamed, everything / plan.workers]

    def weight_passes(self, plan: Plan, filters_are_inside: bool) -> float:
        return plan.covers["t"].count / plan.inner_trips("t")

    def loops(self, plan: Plan, finish: str) -> str:
        filters = plan.covers["k"]
        blocks = {"k": filters.size} | {tile.axis: tile.size for tile in plan.tiles}
        loops = tile_loop(plan, "k") if blocks["k"] > filters.size else []
        loops += ["for each of {}×{} points:".format(*self.points)] * (self.points != (1, 1))
        products = inside([*loops, *tile_loop(plan, "t")], register_tile(plan, "store"))
        before, after = self._around_products(finish)
        return inside(
            [cache_loop(plan, "t", blocks["t"])],
            before,
            inside([cache_loop(plan, "k", blocks["k"])], products, after),
        )

    def _around_products(self, finish: str) -> tuple[str, str]:
        before = f"transform these tiles of the image by {self.algorithm}"
        return before, f"transform back, {finish}"

    def _transform_slots(self, plan: Plan) -> float:
        lanes = self.task.target.lanes(plan.problem.compute)
        per_point = 1.5 + 0.3 * sum(self.points)
        inputs = self.phases(0, 0) * ceil_div(self.channels, lanes)
        inputs *= 1 if shares_inputs(plan) else plan.shares.get("k", 1)
        outputs = ceil_div(self.extents["k"], plan.lanes)
        return self.extents["t"] * (prod(self.points) * per_point * (inputs + 0.8 * outputs) + 100)

    def _traffic(self, plan: Plan) -> tuple[float, float, float]:
        """Bytes from L2, activations from further away, and weights from further away."""
        problem, element = plan.problem, size_of(plan.problem.compute)
        cover, target = plan.covers["t"], self.task.target
        tiles, filters = (self.extents[axis] / plan.shares.get(axis, 1) for axis in "tk")
        block = plan.inner_trips("t") * cover.size
        blocks = ceil_div(ceil_div(cover.count, plan.shares.get("t", 1)), plan.inner_trips("t"))
        width = next((tile.size for tile in plan.tiles if tile.axis == "k"), plan.covers["k"].size)
        points = prod(self.points)
        weights = self.depth * filters * element
        inputs, sums = self.depth * element, points * element
        between = block * (inputs + sums * width)
        panel = self.channels * plan.covers["k"].size * element
        near = weights * (blocks if panel < target.l1 / 2 else tiles / cover.size)
        near += tiles * (inputs * (1 + filters / width) + 2 * sums * filters)
        spilled = min(1.0, max(0.0, between / target.l2 - 0.5))
        far = spilled * tiles * (inputs * (1 + filters / width) + sums * filters)
        activations = prod(problem.image_extents.values()) + prod(problem.output_extents.values())
        far += activations * element / plan.workers
        return near, far, weights * (1 if weights + between < 0.8 * target.l2 else blocks)


def shares_inputs(plan: Plan) -> bool:
    """Whether threads that divide the filters first transform all tiles together."""
    is_divided = plan.workers > 1 and plan.shares.get("k", 1) > 1
    return is_divided and plan.inner_trips("t") == plan.covers["t"].count


def default_tile_block(nest: Nest, sizes: dict[str, int]) -> int:
    """Tiles to transform at a time, in even blocks."""
    row = sizes.get("t", 1)
    tiles = ceil_div(nest.extents["t"], row)
    blocks = max(1, tiles // ceil_div(_ample_block(nest, sizes), row))
    return min(nest.extents["t"], ceil_div(tiles, blocks) * row)


def _ample_block(nest: Nest, sizes: dict[str, int]) -> int:
    """The tiles that L2 holds, or enough to pay for the weights."""
    weights, target = nest.weight_bytes, nest.task.target
    per_tile = nest.products * (nest.channels + sizes.get("k", 1)) * size_of(nest.problem.compute)
    least = 12 if weights < target.l2 else 24 if weights < target.l3 / 4 else 48
    return max(least, target.l2 // 4 // per_tile)
