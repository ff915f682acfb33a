"""Records a space: whole runs, bands and pieces with their costs, repeats, and machine code."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from math import ceil
from random import Random
from statistics import median

from tilestep.schedules.backend import Backend, InnerLoop, Inspects, Rival, rules_of
from tilestep.schedules.conv import decisions as d
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.errors import IllegalDecision, TilestepError
from tilestep.schedules.measurement import Failed, Misses, Timed
from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space, firsts
from tilestep.search.prior.guesses import ranked_pool
from tilestep.search.prior.prior import one_shot_scores
from tilestep.search.strategies import strategy_named
from tilestep.search.strategies.base import Context, Strategy
from tilestep.search.study.parts import RecordedBand, recorded_bands, recorded_pieces, whole_costs
from tilestep.search.study.recording import FORMAT_VERSION, Provenance, RecordedSchedule, Recording
from tilestep.search.trial import History, Trial

# Of the samples. The searches that find the top of the space share the rest.
_UNIFORM, _VARIED, _UNCONSTRAINED = 0.27, 0.36, 0.04
_VARIED_KERNELS = 5  # of the fastest, beside those of the first guesses
_SEARCHES = ("sequential-gp", "survey", "mcts")
_REPEATED, _REPEATS = 0.08, 2
_RACE_SECONDS_EACH = 0.15


def record(
    name: str,
    task: Task,
    families: Sequence[str],
    backend: Backend,
    samples: int,
    seed: int,
    advance: Callable[[], None],
) -> Recording:
    """Every time is taken beside one rival, the prior's first choice, so that all compare."""
    assert isinstance(backend, Inspects)
    space, random = Space(task, families, rules_of(backend)), Random(seed)
    history = History(space)
    made = (strategy_named(each)(Context(history, random, {})) for each in _SEARCHES)
    searches = [search for search in made if isinstance(search, Strategy)]
    anchor = searches[0].guesses[0].schedule
    first = backend.measure(task, anchor)
    if isinstance(first, Failed):
        raise TilestepError(f"{task.problem}: the first candidate failed: {first.detail}")
    rival = Rival(anchor, first.seconds)
    found: dict[Candidate, tuple[Provenance, Timed, float]] = {}

    def sample(candidate: Candidate, origin: Provenance) -> None:
        if candidate not in found:
            started = time.perf_counter()
            if isinstance(outcome := backend.measure(task, candidate.schedule, rival), Timed):
                found[candidate] = origin, outcome, time.perf_counter() - started
        elif origin == "uniform":
            found[candidate] = origin, *found[candidate][1:]
        advance()

    searched = round(samples * (1 - _UNIFORM - _VARIED - _UNCONSTRAINED))
    for number in range(searched):
        if candidate := searches[number % len(searches)].ask(1 - number / searched):
            sample(candidate, "searched")
            outcome = (
                Timed(found[candidate][1].seconds, 0) if candidate in found else Failed("wrong", "")
            )
            history.add(Trial("measure", candidate.schedule, outcome))
            for search in searches:
                search.tell(candidate, outcome)
    for _ in range(round(samples * _UNIFORM)):
        sample(space.draw(random), "uniform")
    guesses = [searches[0].guesses[0], ranked_pool(space, one_shot_scores)[0]]
    leaders = firsts(sorted(found, key=lambda c: found[c][1].seconds), lambda c: c.band_code)
    varied = _varied(space, [*guesses, *leaders[:_VARIED_KERNELS]], random)
    for candidate in islice((c for c in varied if c not in found), round(samples * _VARIED)):
        sample(candidate, "varied")
    for candidate in islice(_unconstrained(space, random), ceil(samples * _UNCONSTRAINED)):
        sample(candidate, "unconstrained")

    timings = {candidate: [timed.seconds] for candidate, (_, timed, _) in found.items()}
    seconds = _settled(task, backend, rival, timings, max(2, round(_REPEATED * samples)))
    costs = whole_costs({candidate: cost for candidate, (_, _, cost) in found.items()})
    members = [c for c in found if found[c][0] != "unconstrained"]
    bands = recorded_bands(task, backend, rival, members)
    loops: dict[InnerLoop, int] = {}
    entries = [
        RecordedSchedule(
            candidate.text,
            origin,
            list(map(_rounded, timings[candidate])),
            _rounded(seconds[candidate]),
            round(costs[candidate][0], 3),
            timed.misses or candidate.family.misses(candidate.plan) or Misses(0, 0, "model"),
            loops.setdefault(backend.inner_loop(task, candidate.schedule), len(loops)),
            list(map(_rounded, band.timings)),
            round(band.cost, 4),
            (round(costs[candidate][1], 3), round(band.first_cost, 3)),
        )
        for candidate, (origin, timed, _) in found.items()
        for band in [bands.get(candidate, RecordedBand([], 0, 0))]
    ]
    prefixes = (candidate.prefix(space.register_stage + 1) for candidate in members)
    return Recording(
        FORMAT_VERSION,
        name,
        task.problem,
        task.target.key,
        task.threads,
        task.cold,
        list(families),
        backend.peak(task),
        backend.bandwidths(task),
        entries,
        _probes(task, backend, list(dict.fromkeys(prefixes))),
        list(loops),
        recorded_pieces(task, backend, members),
    )


def _varied(space: Space, starts: Sequence[Candidate], random: Random) -> Iterator[Candidate]:
    """In turn for each start, the options of the stages that compile nothing."""
    stages = [number for number, stage in enumerate(space.stages) if stage.compiled]
    pools = [
        [start, *(c for stage in stages for c in space.finer(start, stage))] for start in starts
    ]
    shuffled = (pool[:1] + random.sample(pool[1:], len(pool) - 1) for pool in pools)
    return filter(None, chain.from_iterable(zip_longest(*shuffled)))


def _settled(
    task: Task, backend: Backend, rival: Rival, timings: dict[Candidate, list[float]], count: int
) -> dict[Candidate, float]:
    """Repeat the fastest, and race them: the least of many noisy times is a lucky one."""
    fastest = sorted(timings, key=timings.__getitem__)[:count]
    for candidate in fastest * _REPEATS:
        if isinstance(outcome := backend.measure(task, candidate.schedule, rival), Timed):
            timings[candidate].append(outcome.seconds)
    schedules = [candidate.schedule for candidate in fastest]
    raced = backend.race([task], {task: schedules}, _RACE_SECONDS_EACH * len(fastest))
    if isinstance(raced, Failed):
        raise TilestepError(f"{task.problem}: the race failed: {raced.detail}")
    times = dict(zip(fastest, raced[task], strict=True))
    scale = median(median(timings[candidate][1:]) / times[candidate] for candidate in fastest)
    return {c: scale * times[c] if c in times else each[0] for c, each in timings.items()}


def _probes(
    task: Task, backend: Backend, prefixes: list[Schedule]
) -> dict[str, tuple[float, float]]:
    probes = {}
    for prefix in prefixes:
        started = time.perf_counter()
        if isinstance(outcome := backend.probe(task, prefix), Timed):
            probes[str(prefix)] = _rounded(outcome.seconds), round(time.perf_counter() - started, 3)
    return probes


def _unconstrained(space: Space, random: Random) -> Iterator[Candidate]:
    """Any legal lanes, tile, unroll, order and cache tile, scalar code included."""
    while True:
        plan = space.draw(random).plan
        extents, widest = plan.nest.extents, space.task.target.lanes(plan.problem.compute)
        live = [axis for axis in extents if extents[axis] > 1] or [plan.vector]
        lanes = 1 << random.randrange(widest.bit_length())
        sizes = {axis: random.randint(1, min(8, extents[axis])) for axis in live[-3:]}
        sizes[plan.vector] = min(extents[plan.vector], lanes * random.randint(1, 4))
        tiled = random.choice(live)
        decisions = (
            plan.nest.algorithm,
            d.Vectorize(plan.vector, lanes),
            d.RegisterTile(**sizes),
            d.Unroll("c", random.randint(1, min(4, plan.problem.channels))),
            d.Reorder(*(random.sample(live, len(live)) if plan.nest.free_axes(plan) else [])),
            d.Tile(tiled, random.randint(1, extents[tiled])),
        )
        with suppress(IllegalDecision):
            yield space.complete(Schedule(decisions))


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.5g}")
