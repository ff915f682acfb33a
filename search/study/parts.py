"""Records the partial runs of a space, and tells a kernel's own cost from that of each run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from time import perf_counter

from tilestep.schedules.backend import Backend, Rival, RunsParts, TimesPieces
from tilestep.schedules.conv.pieces import standard_piece
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.measurement import Timed
from tilestep.schedules.protocols import Candidate
from tilestep.search.prior.paces import pieces_in

_BATCH, _BATCHES = 12, 2


@dataclass(frozen=True)
class RecordedBand:
    timings: list[float]
    cost: float
    first_cost: float  # of its kernel


def whole_costs(paid: Mapping[Candidate, float]) -> dict[Candidate, tuple[float, float]]:
    """Each one's own cost, and what the first run of its kernel costs beyond that."""
    groups = _by_kernel(list(paid))
    usual = median([paid[c] for group in groups for c in group[1:]] or paid.values())
    costs = {}
    for first, *others in groups:
        own = min(paid[first], median([paid[other] for other in others] or [usual]))
        costs[first] = own, paid[first] - own
        costs |= {other: (paid[other], paid[first] - own) for other in others}
    return costs


def recorded_bands(
    task: Task, backend: Backend, rival: Rival, candidates: Sequence[Candidate]
) -> dict[Candidate, RecordedBand]:
    """In batches of one kernel, as a search runs them."""
    if not (isinstance(backend, RunsParts) and backend.has_part(task, rival.schedule, "band")):
        return {}
    bands = {}
    for group in _by_kernel(candidates):
        first_cost = None
        for batch in (group[at : at + _BATCH] for at in range(0, len(group), _BATCH)):
            outcomes, costs = [], []
            for _ in range(_BATCHES):
                started = perf_counter()
                outcomes.append(backend.run_parts(task, [c.schedule for c in batch], "band", rival))
                costs.append(perf_counter() - started)
            first_cost = max(0, costs[0] - costs[-1]) if first_cost is None else first_cost
            for candidate, own in zip(batch, zip(*outcomes, strict=True), strict=True):
                timings = [each.seconds for each in own if isinstance(each, Timed)]
                bands[candidate] = RecordedBand(timings, costs[-1] / len(batch), first_cost)
    return bands


def recorded_pieces(
    task: Task, backend: Backend, candidates: Sequence[Candidate]
) -> dict[str, tuple[float, float]]:
    """Each on the scale of the standard piece."""
    if not isinstance(backend, TimesPieces):
        return {}
    standard, found = standard_piece(task.target), dict[str, tuple[float, float]]()
    for piece in dict.fromkeys([standard, *(x for each in candidates for x in pieces_in(each))]):
        started = perf_counter()
        if isinstance(times := backend.time_pieces([standard, piece]), list) and times:
            seconds = times[1] * found.get(str(standard), times)[0] / times[0]
            found[str(piece)] = float(f"{seconds:.4g}"), round(perf_counter() - started, 3)
    return found


def _by_kernel(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    groups: dict[str, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.band_code, []).append(candidate)
    return list(groups.values())
