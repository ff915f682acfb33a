"""The search space: the stages of a schedule, and the decisions worth trying at each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import permutations, product
from math import prod
from random import Random
from typing import Any, get_args

from tilestep.schedules.backend import Rules
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.defaults import (
    default_tile_block,
    default_unroll,
    nest_of,
    resolve,
    share_options,
    spell_out,
)
from tilestep.schedules.conv.legality import algorithm_objection
from tilestep.schedules.conv.plan import Nest, Plan
from tilestep.schedules.conv.problem import Task, ceil_div
from tilestep.schedules.conv.winograd import MAX_POINTS, Filtering
from tilestep.schedules.cpu import registers
from tilestep.schedules.cpu.cost import Cost, estimate
from tilestep.schedules.elements import size_of
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.schedule import DEFAULT_FAMILIES, Schedule

Option = tuple[d.Decision, ...]
# Candidates that a cache may hold before it is emptied: a long search must not grow.
MOST_REMEMBERED = 4000
_MOST_WINOGRAD_TILES = 10
_STRASSEN_SIDE = 96


@dataclass(frozen=True)
class Stage:
    name: str
    kinds: tuple[type, ...]
    options: Callable[["Space", Plan], Iterable[Option]]

    def part_of(self, schedule: Schedule) -> Option:
        return tuple(decision for decision in schedule if isinstance(decision, self.kinds))


@dataclass(frozen=True)
class Candidate:
    """A whole schedule in its canonical form. Within one space, its text identifies it."""

    text: str
    schedule: Schedule = field(compare=False)
    plan: Plan = field(compare=False)
    parts: tuple[Option, ...] = field(compare=False)  # one for each stage
    cost: Cost = field(compare=False)
    notes: dict[object, Any] = field(default_factory=dict, compare=False)  # what models derived

    @cached_property
    def prior(self) -> float:
        """Seconds, by the one-shot model."""
        return self.cost.seconds

    def prefix(self, stages: int) -> Schedule:
        return Schedule(tuple(decision for part in self.parts[:stages] for decision in part))


class Space:
    def __init__(
        self, task: Task, families: Sequence[str] = DEFAULT_FAMILIES, rules: Rules = resolve
    ) -> None:
        """Raises IllegalDecision if the rules leave no algorithm for the task."""
        self.task = task
        self.families, self.rules = families, rules
        self._candidates: dict[Schedule, Candidate] = {}
        self._alternatives: dict[tuple[Candidate, int], list[Candidate]] = {}
        self.algorithms = self._expressible(_algorithms(task, families))

    def complete(self, schedule: Schedule) -> Candidate:
        """Finish a prefix by the default rules. Raises IllegalDecision."""
        if schedule not in self._candidates:
            plan = self.rules(self.task, schedule)
            whole = spell_out(plan)
            if whole not in self._candidates:
                parts = tuple(stage.part_of(whole) for stage in STAGES)
                self._candidates[whole] = Candidate(str(whole), whole, plan, parts, estimate(plan))
            self._candidates[schedule] = self._candidates[whole]
        return self._candidates[schedule]

    def allows(self, schedule: Schedule) -> bool:
        return schedule.family in {Schedule((a,)).family for a in self.algorithms}

    def alternatives(self, candidate: Candidate, stage: int) -> list[Candidate]:
        """Each option at one stage, with the earlier decisions kept and the later ones adapted."""
        if (candidate, stage) not in self._alternatives:
            found = (
                self.substitute(candidate, stage, o)
                for o in STAGES[stage].options(self, candidate.plan)
            )
            self._alternatives[candidate, stage] = list(dict.fromkeys(filter(None, found)))
        return self._alternatives[candidate, stage]

    def first_guess(self) -> Candidate:
        """What knowledge of the hardware alone would choose."""
        return self.first_guesses()[0]

    def first_guesses(self) -> list[Candidate]:
        """The best guess of each family of algorithms, the best first."""

        def refine(candidate: Candidate) -> Candidate:
            for stage in range(VECTOR_STAGE, len(STAGES)):
                options = [candidate, *self.alternatives(candidate, stage)]
                best = min(options, key=lambda c: c.prior)
                # The default rules know what the model does not: leave them for a clear gain only.
                candidate = best if best.prior < 0.99 * candidate.prior else candidate
            return candidate

        starts = self.alternatives(self.complete(Schedule((self.algorithms[0],))), 0)
        starts = sorted(starts, key=lambda c: c.prior)
        leaders = {c.schedule.family: c for c in reversed(starts)}.values()
        refined = sorted(map(refine, dict.fromkeys([*starts[:2], *leaders])), key=lambda c: c.prior)
        return sorted({c.schedule.family: c for c in reversed(refined)}.values(), key=refined.index)

    def adopt(self, schedule: Schedule) -> Candidate | None:
        """A schedule that was made for other layouts, if its vectors suit these too."""
        try:
            candidate = self.complete(
                Schedule(tuple(x for x in schedule if not isinstance(x, d.Pack)))
            )
        except IllegalDecision:
            return None
        is_suited = candidate.plan.vector == registers.vector_options(candidate.plan.nest)[0].axis
        return candidate if is_suited and candidate.plan.nest.algorithm in self.algorithms else None

    def forget(self) -> None:
        """Bound the memory of a long search. Candidates already handed out stay usable."""
        if len(self._candidates) > MOST_REMEMBERED:
            self._candidates.clear()
            self._alternatives.clear()

    def substitute(self, candidate: Candidate, stage: int, option: Option) -> Candidate | None:
        """The candidate with another option at one stage, or None if that is illegal."""
        start = candidate.prefix(stage).then(*option)
        if option == candidate.parts[stage] and stage:
            return candidate
        later = [decision for part in candidate.parts[stage + 1 :] for decision in part]
        if stage < REGISTER_STAGE:
            # Sizes chosen for other axes mean nothing here.
            is_streamed = (
                self.task.cold or self.task.problem.weight_bytes > self.task.target.l2 // 8
            )
            later = [d.Prefetch()] if is_streamed and self.task.problem.constant_weights else []
            later += [x for x in candidate.parts[-1] if x != d.Prefetch()]
        elif stage == REGISTER_STAGE:
            later = [x for x in later if not isinstance(x, d.Unroll)]
        for schedule in (start.then(*later), start):
            try:
                return self.complete(schedule)
            except IllegalDecision:
                continue
        return None

    def draw(self, random: Random) -> Candidate:
        """Each decision uniformly from the options of its stage."""
        candidate = self.complete(Schedule((self.algorithms[0],)))
        for number, stage in enumerate(STAGES):
            if options := list(stage.options(self, candidate.plan)):
                candidate = self.substitute(candidate, number, random.choice(options)) or candidate
        return candidate

    def _expressible(self, algorithms: list[d.Algorithm]) -> list[d.Algorithm]:
        if self.rules is resolve:
            return algorithms
        kept, refusals = [], []
        for algorithm in algorithms:
            try:
                self.rules(self.task, Schedule((algorithm,)))
                kept.append(algorithm)
            except IllegalDecision as refusal:
                refusals.append(refusal)
        if not kept:
            raise refusals[0]
        return kept


def _algorithms(task: Task, families: Sequence[str]) -> list[d.Algorithm]:
    """Direct stays in where no chosen family applies."""
    problem, is_forced = task.problem, "direct" not in families
    direct: d.Algorithm = d.Direct() if problem.as_matmul is None else d.Matmul()
    others = _winograd_algorithms(task, is_forced) if "winograd" in families else []
    if "strassen" in families and not algorithm_objection(problem, d.Strassen()):
        # Its sums are saved for each pixel, channel and filter, so all three must be many.
        is_large = min(problem.channels, problem.filters) >= _STRASSEN_SIDE
        others += [d.Strassen()] * (
            is_forced or (is_large and nest_of(task, d.Strassen()).flops < problem.flops)
        )
    return others if is_forced and others else [direct, *others]


def _winograd_algorithms(task: Task, is_forced: bool) -> list[d.Algorithm]:
    problem = task.problem
    sides = [
        [m for m in range(1, min(w.out + 1, MAX_POINTS)) if Filtering(w, m).points <= MAX_POINTS]
        if w.kernel > w.stride
        else [1]
        for w in problem.windows[1:]
    ]
    tiles = [d.Winograd(h, w) for h, w in product(*sides) if h * w > 1]
    tiles = [tile for tile in tiles if not algorithm_objection(problem, tile)]
    tiles = [tile for tile in tiles if _is_accurate(nest_of(task, tile))]
    # Of a tile and its mirror image on a square problem, the wide one reads longer rows.
    is_square = problem.windows[1] == problem.windows[2]
    tiles = [tile for tile in tiles if not is_square or tile.width >= tile.height]
    by_work = sorted(tiles, key=lambda tile: nest_of(task, tile).flops)
    # A tile with more work earns its place only by smaller transformed weights.
    kept: list[d.Algorithm] = []
    for tile in by_work:
        nest = nest_of(task, tile)
        beaten = sum(nest_of(task, other).products <= nest.products for other in kept)
        if beaten < 2 and nest.flops < problem.flops:
            kept.append(tile)
    if len(kept) > _MOST_WINOGRAD_TILES:
        kept.sort(key=lambda tile: estimate(resolve(task, Schedule((tile,)))).seconds)
    return kept[:_MOST_WINOGRAD_TILES] if kept or not is_forced else list(by_work[:1])


def _is_accurate(nest: Nest) -> bool:
    """With room to spare: a first guess is not measured, and other data may round worse."""
    return all(nest.phases(0, 0) * nest.channels <= f.safe_depth for f in nest.filterings)


def _unrolls(space: Space, plan: Plan) -> Iterator[Option]:
    extents = plan.problem.extents
    default = default_unroll(plan.nest, plan.vector, plan.lanes, plan.registers)
    options = [default, {"c": 1}]
    if extents["c"] > 4:
        options += [{"c": factor} for factor in (2, 4) if extents["c"] % factor == 0]
    elif not plan.nest.is_transformed and extents["s"] <= 7:
        row = {"c": extents["c"], "s": extents["s"]}
        options += [
            row,
            *([row | {"r": extents["r"]}] if prod(row.values()) * extents["r"] <= 49 else []),
        ]
    for option in options:
        yield tuple(d.Unroll(axis, factor) for axis, factor in option.items())


def _packs(space: Space, plan: Plan) -> Iterator[Option]:
    problem = plan.problem
    optional = []
    is_scattered = plan.vector == "k" and problem.image.stride("c") > 1
    if is_scattered or any(w.is_padded for w in problem.windows):
        optional += ["image"] * (not plan.nest.is_transformed)
    if problem.weights and not problem.constant_weights:
        optional.append("weights")
    for chosen in product((False, True), repeat=len(optional)):
        yield tuple(d.Pack(name) for name, is_on in zip(optional, chosen, strict=True) if is_on)


def _shares(space: Space, plan: Plan) -> Iterator[Option]:
    if space.task.threads == 1:
        return
    options = share_options(plan.nest, plan.registers)[:6]
    for shares in options:
        yield (d.Parallel(**shares),)
    for axis, count in options[0].items():
        if 4 * count <= plan.covers[axis].count and not plan.nest.is_transformed:
            yield (d.Parallel(**options[0] | {axis: 4 * count}),)


def _orders(space: Space, plan: Plan) -> Iterator[Option]:
    if plan.nest.is_transformed:
        return
    live = [axis for axis in "gkndhw" if plan.covers[axis].count > 1]
    for order in permutations(live):
        pixels, channels = ([a for a in order if a in axes] for axes in ("ndhw", "gk"))
        in_order = pixels == [a for a in live if a in "ndhw"] and channels != ["k", "g"]
        if in_order:
            yield (d.Reorder(*order),)


def _tiles(space: Space, plan: Plan) -> Iterator[Option]:
    if plan.nest.is_transformed:
        yield from _tile_blocks(plan)
        return
    problem, target = plan.problem, space.task.target
    element, covers = size_of(problem.compute), plan.covers
    yield ()
    row = next((axis for axis in "hw" if covers[axis].count > 1), None)
    per_filter = problem.channels * problem.taps * covers["g"].size * element
    image = prod(problem.image_extents.values()) * element
    filters, rows, channels = [], [], []
    for capacity in (target.l1 // 2, target.l2 // 8, target.l2 // 2):
        filters += _even_tile(plan, "k", capacity / per_filter)
        if row:
            rows += _even_tile(plan, row, plan.nest.extents[row] * capacity / image)
        block = capacity // (problem.taps * covers["k"].size * covers["g"].size * element)
        chunks = ceil_div(problem.channels, max(block, 16))
        channels += [d.Tile("c", ceil_div(problem.channels, 16 * chunks) * 16)] * (chunks > 1)
    if plan.vector == "g":
        per_group = problem.windows[2].size * (problem.windows[1].kernel + 1) * element
        filters += _even_tile(plan, "g", target.l1 * 0.75 / per_group)
        if covers["h"].count > 1:
            rows += _even_tile(plan, "w", covers["w"].size)
    for tile in (*filters, *rows, *channels):
        yield (tile,)
    for block_of_channels in channels:
        outer = "k" if covers["k"].count > 1 else None
        yield from ((tile, block_of_channels) for tile in rows[-1:])
        yield from [(d.Tile(outer, covers[outer].size), block_of_channels)] if outer else []


def _even_tile(plan: Plan, axis: str, limit: float) -> list[d.Tile]:
    """A cache tile of about `limit`, sized so that the last one is no sliver. None if all fits."""
    cover = plan.covers[axis]
    count = ceil_div(cover.count, plan.shares.get(axis, 1))
    blocks = ceil_div(count, max(1, int(limit) // cover.size))
    return [d.Tile(axis, ceil_div(count, blocks) * cover.size)] if blocks > 1 else []


def _tile_blocks(plan: Plan) -> Iterator[Option]:
    extents, row, width = plan.nest.extents, plan.covers["t"].size, plan.covers["k"].size
    usual = default_tile_block(plan.nest, plan.registers)
    limits = [row, 2 * row, 3 * row, usual / 2, usual, usual * 1.5, usual * 2, usual * 4]
    whole = d.Tile("t", extents["t"])
    for block in dict.fromkeys(next(iter(_even_tile(plan, "t", n)), whole) for n in limits):
        yield (block,)
        for wider in {min(extents["k"], n * width) for n in (2, 4)} - {width}:
            if wider * block.size <= 4096:
                yield block, d.Tile("k", wider)


def _prefetches(space: Space, plan: Plan) -> Iterator[Option]:
    """Only what does not stay in L2 from one call to the next is worth fetching."""
    problem, target, element = plan.problem, space.task.target, size_of(plan.problem.compute)
    weights = plan.nest.weight_bytes
    activations = element * sum(
        prod(e.values()) for e in (problem.image_extents, problem.output_extents)
    )
    operands = []
    if plan.packs_weights and (space.task.cold or weights > target.l2 // 8):
        operands.append("weights")
    if plan.vector == "k" and activations + weights > target.l2 // 2:
        operands += ["image"] * (plan.packs_image or problem.image.stride("c") == 1) + ["output"]
    if plan.vector == "g" and activations > target.l3 // 4:
        operands += ["image"] * (problem.channels == 1) + ["output"]
    for chosen in product((False, True), repeat=len(operands)):
        yield tuple(d.Prefetch(name) for name, on in zip(operands, chosen, strict=True) if on)


def _register_tiles(space: Space, plan: Plan) -> list[Option]:
    options = registers.tile_options(plan.nest, plan.vector, plan.lanes)
    return [(d.RegisterTile(**sizes),) for sizes in options]


STAGES = (
    Stage("algorithm", get_args(d.Algorithm), lambda s, _: [(a,) for a in s.algorithms]),
    Stage("vector", (d.Vectorize,), lambda _, p: [(v,) for v in registers.vector_options(p.nest)]),
    Stage("registers", (d.RegisterTile,), _register_tiles),
    Stage("unroll", (d.Unroll,), _unrolls),
    Stage("pack", (d.Pack,), _packs),
    Stage("parallel", (d.Parallel,), _shares),
    Stage("order", (d.Reorder,), _orders),
    Stage("tiles", (d.Tile,), _tiles),
    Stage("prefetch", (d.Prefetch,), _prefetches),
)
VECTOR_STAGE, REGISTER_STAGE = 1, 2
