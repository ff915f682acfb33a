"""The plain sum of products: cache tile loops, register tile loops, and the tile itself."""

from collections.abc import Iterator
from dataclasses import replace

from tilestep.passes.mlir.kernels.builder import Ix, choose, is_less, least, loop, most, run_time
from tilestep.passes.mlir.kernels.edges import Edge
from tilestep.passes.mlir.kernels.emitter import Emitter
from tilestep.passes.mlir.kernels.long_sums import at_most
from tilestep.passes.mlir.kernels.loops import Ranges, cache_tiles
from tilestep.passes.mlir.kernels.packing import blocked_weight_count, in_blocks
from tilestep.passes.mlir.kernels.prefetch import direct_streams, next_rows
from tilestep.passes.mlir.kernels.register_tile import (
    Epilogue,
    Operands,
    TileShape,
    register_tile,
)
from tilestep.passes.mlir.kernels.routine import in_pieces
from tilestep.passes.mlir.kernels.stretches import (
    Stretch,
    is_cut_at_run_time,
    live_taps,
    origin_of,
    stretches_of,
)
from tilestep.passes.mlir.kernels.team import (
    Cut,
    Team,
    cut_along,
    piece_of,
    pieces_a_worker,
    team_of,
)
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.blocks import axis_of
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, TAP_OF
from tilestep.schedules.elements import LONGEST_PLAIN_SUM, Array, is_float
from tilestep.schedules.sizes import is_open


class DirectEmitter(Emitter):
    def prepack(self, weights: Array) -> Array:
        return in_blocks(self.plan, weights)

    def packed_weight_count(self) -> int:
        return blocked_weight_count(self.plan)

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        plan, team = self.plan, team_of(self.plan)
        loops = [(tile.axis, plan.tile_step(tile)) for tile in plan.tiles]
        cut = cut_along(plan, team, loops + [(axis, 1) for axis in plan.order])
        arguments = plan, team, cut, image, weights, sums, epilogue
        in_pieces(team.workers, pieces_a_worker(team, cut), direct_piece, *arguments)


EMITTER = DirectEmitter


def direct_piece(
    worker: Ix,
    piece: Ix,
    plan: Plan,
    team: Team,
    cut: Cut,
    image: View,
    weights: View | None,
    output: View,
    epilogue: Epilogue,
) -> None:
    stretches = {axis: stretches_of(plan, axis) for axis in plan.order}

    def walk(axes: tuple[str, ...], ranges: Ranges, chosen: dict[str, tuple[Ix, Stretch]]) -> None:
        if not axes:
            _run_tile(plan, ranges, chosen, Operands(image, weights), output, epilogue)
            return
        for placed in _register_tiles(stretches[axes[0]], *ranges[axes[0]]):
            walk(axes[1:], ranges, chosen | {axes[0]: placed})

    for _, own in piece_of(piece, plan, team, cut):
        for ranges in cache_tiles(plan, plan.tiles, own):
            walk(plan.order, ranges, {})


def _register_tiles(stretches: list[Stretch], start: Ix, stop: Ix) -> Iterator[tuple[Ix, Stretch]]:
    for stretch in stretches:
        is_whole = len(stretches) == 1
        bounds = (
            (start, stop) if is_whole else (most(start, stretch.first), least(stop, stretch.stop))
        )
        for index in loop(*bounds):
            yield index, stretch


def _position(plan: Plan, axis: str, index: Ix, stretch: Stretch) -> Ix:
    cover = plan.covers[axis]
    if plan.is_open(axis):
        return index * cover.size
    assert isinstance(stretch.first, int)
    return (index - stretch.first) * stretch.size + cover.start(stretch.first)


def _edge(plan: Plan, axis: str, position: Ix) -> Edge:
    """Along a spatial axis, its inputs are counted from the start of the image."""
    outputs = plan.nest.extents[axis] - position
    if axis not in SPATIAL_AXES:
        return Edge(axis, outputs, 0, outputs, False)
    window = plan.windows[SPATIAL_AXES.index(axis)]
    return Edge(axis, outputs, 0, run_time(window.size), window.is_padded)


def _run_tile(
    plan: Plan,
    ranges: Ranges,
    chosen: dict[str, tuple[Ix, Stretch]],
    operands: Operands,
    output: View,
    epilogue: Epilogue,
) -> None:
    problem, block = plan.problem, plan.channel_block
    position = {axis: _position(plan, axis, *placed) for axis, placed in chosen.items()}
    chunk, chunks = ranges["c"][0], plan.channel_blocks
    is_ragged = chunks * block != problem.channels
    counts = {"c": least(block, problem.channels - chunk * block) if is_ragged else block}

    image = operands.image.at(n=position["n"], g=position["g"], c=chunk * block)
    weights = operands.weights and operands.weights.at(G=chosen["g"][0], K=chosen["k"][0], C=chunk)
    origins = {
        a: origin_of(w, position[a]) for a, w in zip(SPATIAL_AXES, plan.windows, strict=True)
    }
    turns = {axis: index - ranges[axis][0] for axis, (index, _) in chosen.items()}
    corner = image.at(origins)
    ahead = direct_streams(plan, operands, corner, weights, turns) if plan.prefetches else ()
    sizes = {axis: chosen[axis][1].size for axis in sorted(chosen)}
    edges = tuple(_edge(plan, a, position[a]) for a in sizes if chosen[a][1].is_guarded)
    lines = next_rows(plan, operands.image, corner, sizes)
    operands = Operands(image, weights and _within_block(weights), ahead, edges, lines)
    for axis, window in zip(SPATIAL_AXES, plan.windows, strict=True):
        if is_cut_at_run_time(plan, axis, window):
            first, source, counts[axis] = live_taps(window, position[axis])
            operands = operands.at(axis, source, first)
        else:
            operands = operands.at(axis, origins[axis], 0)
            counts |= {axis: window.kernel} if is_open(window.kernel) else {}

    moving = {axis for axis, size in sizes.items() if size > 1} | {"c", plan.vector}
    slid = {axis for axis in SPATIAL_AXES if problem.extents[TAP_OF[axis]] != 1}
    operands = operands._replace(image=_along(operands.image, moving | slid))
    epilogue = epilogue.at(position)
    epilogue = epilogue._replace(extras={i: _along(x, moving) for i, x in epilogue.extras.items()})
    shape = TileShape(
        problem.compute,
        plan.vector,
        plan.lanes,
        sizes,
        {axis: chosen[axis][1].taps for axis in SPATIAL_AXES},
        plan.unroll,
        problem.combine,
        problem.constant_weights,
        "output" in plan.prefetches and not edges,
        plan.windows[2].stride if plan.vector == "w" else 1,
        () if plan.packs_image or len(problem.widen_image) == 1 else problem.widen_image,
        problem.neutral,
        plan.nest.instruction,
        _most_terms(plan),
    )
    finishes = choose(is_less(chunk, chunks - 1), 0, 1) if len(epilogue.formula) > 1 else 1
    resumes = 1 if problem.accumulate else chunk
    output = _along(output.at(position), moving)
    register_tile(shape, operands, counts, output, epilogue, resumes, finishes)


def _most_terms(plan: Plan) -> dict[str, int]:
    problem = plan.problem
    is_long = at_most(problem.taps * problem.channels) > LONGEST_PLAIN_SUM
    if not (is_long and problem.combine == "sum" and is_float(problem.compute)):
        return {}
    taps = {axis: at_most(problem.window(axis).kernel) for axis in SPATIAL_AXES}
    return taps | {"c": at_most(plan.channel_block)}


def _along(view: View, axes: set[str]) -> View:
    """Without the open strides that the tile does not need, and would have to be passed."""
    strides = view.strides.items()
    return view.laid_out({a: n for a, n in strides if axis_of(a) in axes or not is_open(n)})


def _within_block(weights: View) -> View:
    """Without the strides between blocks, which would tell equal tiles apart."""
    return replace(weights, strides={a: s for a, s in weights.strides.items() if a.islower()})
