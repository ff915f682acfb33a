"""The best schedules of a space by a score alone, with nothing measured."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from math import inf, log

import numpy as np

from tilestep.schedules.protocols import Candidate
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.prior.prior import Prior, Scorer

OPENING = 5
# On a CPU that it has not seen, the prior can misjudge a whole family of algorithms by this much.
_MISJUDGED = log(1.5)
# Another CPU's memory may be this much slower, against its arithmetic, than the prior's was.
_SLOW_MEMORY = 3
# With more than this share of the first choice's weight traffic, a schedule is no hedge for that.
_LIGHTER = 0.8
_ALGORITHMS, _SWEPT = 4, 2
_RIVALS, _DRAWS = 160, 400


def ranked_pool(
    space: Space, score: Scorer, known: Sequence[Candidate] = (), margin: float = inf
) -> list[Candidate]:
    """All that a descent through the stages meets, from the likeliest algorithms, best first.

    `known` are good on a similar machine. With any, only the best of them is improved.
    A descent is given up once its score is behind another by `margin`.
    """
    scores: dict[Candidate, float] = {}

    def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
        scores.update(zip(candidates, score(candidates).tolist(), strict=True))
        return sorted(candidates, key=scores.__getitem__)

    def descend(beam: list[Candidate], first_stage: int) -> list[Candidate]:
        for stage in range(first_stage, len(space.stages)):
            beam = [ranked([c, *space.alternatives(c, stage)])[0] for c in beam]
            best = min(map(scores.__getitem__, beam))
            beam = [c for c in beam if scores[c] - best <= margin]
        return ranked(beam)

    if known:
        beam = ranked(known)[:1]
    else:
        starts = ranked(space.alternatives(space.complete(Schedule((space.algorithms[0],))), 0))
        leaders = {c.schedule.family: c for c in reversed(starts)}.values()
        beam = descend(list(dict.fromkeys([*starts[:_ALGORITHMS], *leaders])), 1)
    # The register tile was chosen among default loops, which the later stages have changed.
    descend(beam[:_SWEPT], space.register_stage)
    return sorted(scores, key=scores.__getitem__)


def shortlist(pool: Sequence[Candidate], prior: Prior) -> Iterator[Candidate]:
    """The first choice, then always the one that most lowers the expected best of those so far.

    Near copies share their errors, so this hedges where the plain ranking would not.
    """
    yield pool[0]
    rivals = pool[:_RIVALS]
    covariance = prior.correlation(rivals, rivals) + 1e-4 * np.eye(len(rivals))
    errors = np.linalg.cholesky(covariance) @ np.random.default_rng(0).normal(
        0, prior.kernel.spread, (len(rivals), _DRAWS)
    )
    times = prior.scores(rivals)[:, None] + errors
    best, left = times[0], list(range(1, len(rivals)))
    while left:
        chosen = left.pop(int(np.minimum(times[left], best).mean(1).argmin()))
        best = np.minimum(best, times[chosen])
        yield rivals[chosen]
    yield from pool[_RIVALS:]


def hedges(space: Space, pool: Sequence[Candidate], prior: Prior) -> Iterator[Candidate]:
    """What a search tries early whatever it expects, in case the prior is far wrong."""
    if space.task.threads > 1:
        # The prior has seen few threaded layers, so the one-shot model may know better.
        yield space.first_guess()
    rival = next((c for c in pool if c.family is not pool[0].family), None)
    if rival and np.diff(prior.scores([pool[0], rival]))[0] < _MISJUDGED:
        yield rival
    robust = _best_on_slow_memory(pool, prior)
    if robust.cost.weights < _LIGHTER * pool[0].cost.weights:
        yield robust


def _best_on_slow_memory(pool: Sequence[Candidate], prior: Prior) -> Candidate:
    slowed = (replace(c.cost, weights=_SLOW_MEMORY * c.cost.weights).seconds for c in pool)
    losses = [log(seconds / c.estimate) for seconds, c in zip(slowed, pool, strict=True)]
    return pool[int((prior.scores(pool) + losses).argmin())]


def opening(space: Space, pool: Sequence[Candidate], prior: Prior) -> Iterator[Candidate]:
    """A search's first trials: the prior's first choice, the hedges, and its next choices."""
    top = islice(shortlist(pool, prior), OPENING)
    yield next(top)
    yield from hedges(space, pool, prior)
    yield from top
