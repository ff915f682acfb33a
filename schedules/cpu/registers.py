"""The vector axes and register tiles worth trying on a CPU, the most promising first."""

from functools import lru_cache
from itertools import product
from math import prod

from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.decisions import Vectorize
from tilestep.schedules.conv.legality import vector_objection
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.plan import registers_needed, vectors_in

# In issue slots of one vector FMA. Current cores need about this many sums in flight.
_LATENCY = 8
# A transposing copy, for each vector.
TRANSPOSE_COST = 10


def lanes_for(nest: Nest, axis: str) -> int:
    """A full register, or the least power of two that holds the whole axis."""
    widest = nest.task.target.lanes(nest.problem.compute)
    return min(widest, 1 << (nest.extents[axis] - 1).bit_length())


@lru_cache(maxsize=1024)
def vector_options(nest: Nest) -> list[Vectorize]:
    axes = [a for a in "kgw" if not vector_objection(nest, a) and nest.extents[a] > 1] or ["k"]
    costs = {axis: _vector_cost(nest, axis) for axis in axes}
    axes.sort(key=costs.__getitem__)
    axes = [axis for axis in axes if costs[axis] < 1.6 * costs[axes[0]]]
    options = [Vectorize(axis, lanes_for(nest, axis)) for axis in axes]
    # Half a register can cover an awkward extent with fewer idle lanes.
    return options + [
        Vectorize(v.axis, v.lanes // 2)
        for v in options
        if v.lanes >= 16 and 0 < nest.extents[v.axis] % v.lanes <= v.lanes // 2
        if nest.extents[v.axis] < 4 * v.lanes
    ]


def _vector_cost(nest: Nest, axis: str) -> float:
    problem, lanes = nest.problem, lanes_for(nest, axis)
    cost = tile_cost(nest, axis, lanes, tile_options(nest, axis, lanes)[0])
    moved = prod(problem.output_extents.values()) * (problem.output.stride(axis) > 1)
    if axis != "k":
        moved += prod(problem.image_extents.values()) * (problem.image.stride(axis) > 1)
    if problem.weights and not problem.constant_weights:
        moved += prod(problem.weight_extents.values()) * (problem.weights.stride(axis) > 1)
    return cost + moved / nest.task.target.lanes(problem.compute) * TRANSPOSE_COST


@lru_cache(maxsize=1024)
def tile_options(nest: Nest, vector: str, lanes: int) -> list[dict[str, int]]:
    """Tiles that fit the register file, without those that a model of the core rules out."""
    extents, available = nest.extents, nest.task.target.isa.registers

    def sizes_along(axis: str, most: int) -> list[int]:
        if axis == vector:
            return sorted({min(extents[axis], n * lanes) for n in range(1, most + 1)})
        spread = nest.problem.window(axis).spread if axis in "hw" else 1
        if spread > 1:
            most += spread * (axis == "w")  # only pixels of one phase share a weight
            return sorted({1, *(min(extents[axis], n) for n in range(spread, most + 1, spread))})
        return sorted({Cover.even(extents[axis], n).size for n in range(1, most + 1)})

    row = nest.row_axis
    axes = {vector: nest.multiply.most_vectors, "k" if vector == "w" else row: nest.most_rows}
    if vector == "g":
        axes["k"] = 4
    if "h" in extents and (nest.problem.channels == 1 or extents["w"] <= 8):
        axes["h"] = 4 if nest.problem.channels == 1 else 2
    tiles = [
        dict(zip(axes, sizes, strict=True))
        for sizes in product(*(sizes_along(axis, most) for axis, most in axes.items()))
    ]
    fitting = [tile for tile in tiles if registers_needed(tile, vector, lanes) <= available]
    fitting.sort(key=lambda tile: tile_cost(nest, vector, lanes, tile))
    return fitting[: nest.multiply.most_tiles]


def tile_cost(
    nest: Nest, vector: str, lanes: int, sizes: dict[str, int], slots_a_sum: float | None = None
) -> float:
    """Issue slots for the whole nest on resident data, composed edge tiles included.

    `slots_a_sum` is the pace of its inner loop, if that is known from the machine code.
    """
    problem = nest.problem
    parts = [
        (Cover.blocks if axis in ("g", "k", vector) else Cover.even)(nest.extents[axis], size).parts
        for axis, size in sizes.items()
    ]
    steps = nest.depth
    calls = prod(nest.points)
    available = nest.task.target.isa.registers
    total = 0.0
    for combination in product(*parts):
        shape = {axis: size for axis, (size, _) in zip(sizes, combination, strict=True)}
        sums = vectors_in(shape, "gkhwt", vector, lanes)
        pixels: float = vectors_in(shape, "ghwt", vector, lanes)
        weights = vectors_in(shape, "gk", vector, lanes)
        if vector == "k" and (phases := min(shape.get("w", 1), problem.window("w").spread)) > 1:
            pixels, weights = pixels / phases, weights * phases
        if vector == "g" and problem.channels == 1:
            # Neighbouring pixels of a row share most of their loads, while the taps stay in place.
            window, width = problem.window("w"), shape.get("w", 1)
            pixels *= min(1, ((width - 1) * window.stride + window.kernel) / width / window.kernel)
            pixels += max(0, sums + min(window.kernel, 7) + 1 - available)
        # Whole vectors come from further away than scalars do, and so cost more.
        wide, narrow = (pixels, weights) if vector == "w" else (weights, pixels)
        loads = wide + narrow * (1 if vector == "g" else 0.75)
        widening = weights * (nest.weight_type != problem.compute)
        step = max(sums + widening, loads, 2.5 * wide, _LATENCY) + 0.06 * (wide + narrow) + 0.3
        if slots_a_sum is not None:
            step = max(sums * slots_a_sum, _LATENCY)
        if shape.get("h", 1) > 1 and problem.window("h").is_padded:
            step *= 1.05  # its many edge cases are slow to compile
        total += prod(count for _, count in combination) * (
            steps * step + calls * (nest.store_slots * sums + 25)
        )
    return total * prod(n for axis, n in nest.extents.items() if axis not in sizes)
