"""The candidates that are worth weighing: those one decision away from the fastest so far."""

from collections.abc import Sequence

from tilestep.schedules.protocols import Candidate
from tilestep.schedules.space import firsts, leaders
from tilestep.search.trial import History

_ANCHORS = 3
# Each candidate, with the one that it varies. One that varies none has itself.
Pool = dict[Candidate, Candidate]


def neighbourhood(history: History, hopefuls: Sequence[Candidate], *, has_bands: bool) -> Pool:
    """The open ones among them and among `hopefuls`."""
    ranked, space = history.ranked_by_any_depth(), history.space
    # The runners-up are the best of other algorithms and kernels, not near copies.
    kernels = firsts(ranked, lambda c: c.band_code if has_bands else c)
    anchors = sorted({*leaders(kernels)[:2], *kernels[:2]}, key=kernels.index)[:_ANCHORS]
    anchors += [c for c in ranked[1:2] if c not in anchors and has_bands]
    known = [*hopefuls, *ranked[: 4 * _ANCHORS], *kernels[:4]]
    for group in (anchors, kernels[: 4 * _ANCHORS]):
        pool = {candidate: candidate for candidate in known} | {
            candidate: anchor
            for anchor in reversed(group)
            for stage in range(len(space.stages))
            for candidate in space.alternatives(anchor, stage)
        }
        if pool := {c: origin for c, origin in pool.items() if history.is_open(c)}:
            break
    return pool


def departure(candidate: Candidate, origin: Candidate) -> int:
    """The first stage that they decide differently, or else the count of stages."""
    pairs = enumerate(zip(candidate.parts, origin.parts, strict=True))
    return next((stage for stage, (own, old) in pairs if own != old), len(candidate.parts))
