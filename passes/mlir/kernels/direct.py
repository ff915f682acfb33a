"""The plain sum of products: cache tile loops, register tile loops, and the tile itself."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilestep.passes.mlir.kernels.boxes import boxes_in, in_phases
from tilestep.passes.mlir.kernels.builder import (
    Ix,
    choose,
    is_less,
    least,
    loop,
    most,
    opaque,
    run_time,
)
from tilestep.passes.mlir.kernels.direct_route import DirectRoute
from tilestep.passes.mlir.kernels.edges import Edge
from tilestep.passes.mlir.kernels.emitter import Emitter, emitter_of
from tilestep.passes.mlir.kernels.long_sums import at_most
from tilestep.passes.mlir.kernels.loops import Ranges, cache_tiles
from tilestep.passes.mlir.kernels.packing import blocked_weight_count, in_blocks
from tilestep.passes.mlir.kernels.prefetch import direct_streams, next_rows
from tilestep.passes.mlir.kernels.register_tile import register_tile
from tilestep.passes.mlir.kernels.routes import Route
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
from tilestep.passes.mlir.kernels.tile_shape import ChannelSum, Epilogue, Operands, TileShape
from tilestep.passes.mlir.kernels.unrounded import Unrounded
from tilestep.passes.mlir.kernels.view import View
from tilestep.passes.mlir.kernels.watched import Watched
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

    @property
    def channel_sum(self) -> ChannelSum | None:
        """If its register tile is to sum the channels in another way."""
        return None

    def streams(
        self, whole: Operands, image: View, weights: View | None, turns: Mapping[str, Ix]
    ) -> tuple[View, ...]:
        """What the register tile at this place fetches for later ones."""
        return direct_streams(self.plan, whole, image, weights, turns)

    def route(self) -> Route:
        return DirectRoute(self.plan)

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        plan, team = self.plan, team_of(self.plan)
        if table := temporaries.get("boxes"):
            in_phases(plan.workers, table, direct_boxes, plan, image, weights, sums, epilogue)
            return
        cut = self.cut(team)
        arguments = plan, team, cut, image, weights, sums, epilogue
        in_pieces(team.workers, pieces_a_worker(team, cut), direct_piece, *arguments)

    def cut(self, team: Team) -> Cut:
        loops = [(tile.axis, self.plan.tile_step(tile)) for tile in self.plan.tiles]
        return cut_along(self.plan, team, loops + [(axis, 1) for axis in self.plan.order])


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
    for _, own in piece_of(piece, plan, team, cut):
        for ranges in cache_tiles(plan, plan.tiles, own):
            origins = {axis: start for axis, (start, _) in ranges.items()}
            for chosen in _walk(plan, ranges):
                _run_tile(plan, origins, chosen, Operands(image, weights), output, epilogue)


def direct_boxes(
    worker: Ix,
    first_list: Ix,
    table: View,
    plan: Plan,
    image: View,
    weights: View | None,
    output: View,
    epilogue: Epilogue,
) -> None:
    for box in boxes_in(table, first_list + worker, DirectRoute(plan).axes):
        sides = {axis: box.get(axis, (0, 1, 0)) for axis in (*plan.order, "c")}
        origins = {axis: side[2] for axis, side in sides.items()}
        for chosen in _walk(plan, {axis: side[:2] for axis, side in sides.items()}):
            _run_tile(plan, origins, chosen, Operands(image, weights), output, epilogue)


def _walk(plan: Plan, ranges: Ranges) -> Iterator[dict[str, tuple[Ix, Stretch]]]:
    """The loops over register tiles, with a body for each combination of stretches."""
    stretches = {axis: stretches_of(plan, axis) for axis in plan.order}

    def inside(axes: tuple[str, ...]) -> Iterator[dict[str, tuple[Ix, Stretch]]]:
        if not axes:
            yield {}
            return
        for placed in _register_tiles(stretches[axes[0]], *ranges[axes[0]]):
            yield from ({axes[0]: placed} | inner for inner in inside(axes[1:]))

    return inside(plan.order)


def _register_tiles(stretches: list[Stretch], start: Ix, stop: Ix) -> Iterator[tuple[Ix, Stretch]]:
    for stretch in stretches:
        is_whole = len(stretches) == 1
        bounds = (
            (start, stop) if is_whole else (most(start, stretch.first), least(stop, stretch.stop))
        )
        for index in loop(*bounds):
            yield opaque(index), stretch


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
    origins: dict[str, Ix],
    chosen: dict[str, tuple[Ix, Stretch]],
    operands: Operands,
    output: View,
    epilogue: Epilogue,
) -> None:
    """`origins` are the first register tiles of its cache tile, and its block of channels."""
    problem, block = plan.problem, plan.channel_block
    position = {axis: _position(plan, axis, *placed) for axis, placed in chosen.items()}
    chunk, chunks = origins["c"], plan.channel_blocks
    is_ragged = chunks * block != problem.channels
    counts = {"c": least(block, problem.channels - chunk * block) if is_ragged else block}

    image = operands.image.at(n=position["n"], g=position["g"], c=chunk * block)
    weights = operands.weights and operands.weights.at(G=chosen["g"][0], K=chosen["k"][0], C=chunk)
    inputs = {a: origin_of(w, position[a]) for a, w in zip(SPATIAL_AXES, plan.windows, strict=True)}
    turns = {axis: index - origins[axis] for axis, (index, _) in chosen.items()}
    corner = image.at(inputs)
    emitter = emitter_of(plan)
    assert isinstance(emitter, DirectEmitter)
    ahead = emitter.streams(operands, corner, weights, turns)
    sizes = {axis: chosen[axis][1].size for axis in sorted(chosen)}
    edges = tuple(_edge(plan, a, position[a]) for a in sizes if chosen[a][1].is_guarded)
    lines = next_rows(plan, operands.image, corner, sizes)
    operands = Operands(image, weights and _within_block(weights), ahead, edges, lines)
    for axis, window in zip(SPATIAL_AXES, plan.windows, strict=True):
        if is_cut_at_run_time(plan, axis, window):
            first, source, counts[axis] = live_taps(window, position[axis])
            operands = operands.at(axis, source, first)
        else:
            operands = operands.at(axis, inputs[axis], 0)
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
        0 if edges else plan.dials["fetches_output"],
        plan.windows[2].stride if plan.vector == "w" else 1,
        () if plan.packs_image or len(problem.widen_image) == 1 else problem.widen_image,
        problem.neutral,
        plan.nest.instruction,
        _most_terms(plan),
        emitter.channel_sum,
    )
    has_finish = len(epilogue.formula) > 1 or isinstance(output, Watched)
    finishes = choose(is_less(chunk, chunks - 1), 0, 1) if has_finish else 1
    counts |= {"k": chosen["k"][0]} if isinstance(image, Unrounded) else {}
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
