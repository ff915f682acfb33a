"""Tunes one network: applies moves, runs them in place, and commits those that make it faster.

One pass times every node, so moves that are no neighbours share a race. Those that seem to gain
are verified, and must then gain again together in a fresh race, which luck seldom repeats.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tilestep.schedules.arrangement import Arrangeable, Arrangement, NetworkRunner
from tilestep.schedules.conv.problem import Task
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.schedule import Schedule
from tilestep.schedules.space import Space
from tilestep.search.network.evidence import Comparison
from tilestep.search.network.journal import MoveRecord, NodeRecord
from tilestep.search.network.moves import Move, open_moves, to_winners
from tilestep.search.network.position import Position
from tilestep.search.trial import History


@dataclass(frozen=True)
class _Race:
    rounds: int  # at least
    seconds: float  # at least
    risk: float  # that it takes noise for a gain


_SCREENING, _CONFIRMING = _Race(9, 0.1, 0.1), _Race(11, 0.2, 0.035)
# All that the layers' search has found hangs on this one race.
_OPENING = _Race(21, 0.3, 0.035)
# A move is not worth compiling if it promises less than this share of the network's time.
_LEAST_PROMISE = 1e-4
# Nor does one join a race whose best move promises this many times as much.
_SPREAD = 6
_MOST_MOVES = 12
_NO_GAIN = "no gain beyond noise"
_TICK = 1e-9  # a node with nothing to do may take less than the clock can see


class CannotRun(TilestepError):
    """The incumbent itself fails, so nothing can be compared with it."""


class NetworkTuner:
    def __init__(
        self,
        network: Arrangeable,
        runner: NetworkRunner,
        start: Arrangement,
        histories: Mapping[Task, History],
        earlier: Iterable[MoveRecord] = (),
    ) -> None:
        """The `earlier` moves are those of other runs. What they tried comes last."""
        families = next(iter(histories.values())).space.families
        space_of = cache(lambda task: Space(task, families))
        self.position = Position(network, start, histories, space_of)
        self._runner, self._outline = runner, network.outline
        self._seconds: Array | None = None  # of each node of the incumbent
        self._errors: dict[tuple[Task, Schedule], float | Failed] = {
            (task, candidate.schedule): outcome if isinstance(outcome, Failed) else error
            for task, history in histories.items()
            for candidate, outcome in history.measured.items()
            if (error := outcome.error if isinstance(outcome, Timed) else 0.0) is not None
        }
        self._earlier = {(move.text, move.nodes) for move in earlier}
        self._tried: set[tuple[str, tuple[int, ...]]] = set()
        self._endings: Counter[tuple[str, str]] = Counter()

    @property
    def nodes(self) -> tuple[NodeRecord, ...]:
        """The incumbent, after a step."""
        assert self._seconds is not None
        records = []
        for node, way in enumerate(self.position.arrangement.ways):
            kernel = self.position.kernels.get(node)
            error = self._errors[kernel] if kernel else None
            assert not isinstance(error, Failed)
            schedule = str(kernel[1]) if kernel else None
            seconds = max(float(self._seconds[node]), _TICK)
            records.append(NodeRecord(seconds, way.layout, schedule, error, way.bands, way.walk))
        return tuple(records)

    def step(self, most_moves: float = _MOST_MOVES) -> list[MoveRecord] | None:
        """Try some moves. None if no more are worth it. The first tries the layers' winners."""
        if self._seconds is None:
            return self._open()
        moves = self._next_moves(int(min(most_moves, _MOST_MOVES)))
        return self._try(moves) if moves else None

    def _open(self) -> list[MoveRecord]:
        winners = to_winners(self.position)
        records = self._confirm([winners], _OPENING) if winners.nodes else []
        # A first guess that has kept its place has yet to be checked.
        position = self.position
        wrong = [node for node, kernel in position.kernels.items() if self._fault([kernel])]
        if any(node not in winners.schedules for node in wrong):
            raise CannotRun("a layer has no schedule that is known to be right")
        if wrong:
            self._adopt(position.after({}, {node: winners.schedules[node] for node in wrong}))
            if fault := self._fault(self.position.kernels.values()):
                raise CannotRun(fault)
        if wrong or self._seconds is None:
            times = self._runner.race([self.position.arrangement], _SCREENING.rounds, 0)
            if isinstance(times, Failed):
                raise CannotRun(str(times))
            self._seconds = np.median(times[:, 0], axis=0)
        return records

    def _try(self, moves: Sequence[Move]) -> list[MoveRecord]:
        self._tried.update(map(_identity, moves))
        times = self._race(self._after(moves), _SCREENING)
        if isinstance(times, Failed):
            return [self._end(move, None, str(times)) for move in moves]
        records, hopeful = [], []
        for move in moves:
            seen = Comparison.of(times, self._reach(move))
            is_faster = seen.shows_gain(_SCREENING.risk)
            if reason := self._fault_of([move]) if is_faster else _NO_GAIN:
                records.append(self._end(move, seen, reason))
            else:
                hopeful.append(move)
        return records + (self._confirm(hopeful, _CONFIRMING) if hopeful else [])

    def _confirm(self, moves: Sequence[Move], race: _Race) -> list[MoveRecord]:
        rival = self._after(moves)
        times = self._race(rival, race)
        if isinstance(times, Failed):
            return [self._end(move, None, str(times)) for move in moves]
        near = Comparison.of(times, {node for move in moves for node in self._reach(move)})
        whole = Comparison.of(times, range(times.shape[2]))
        if not near.shows_gain(race.risk):
            reason = _NO_GAIN
        elif whole.gain <= 0:
            reason = "the network as a whole was no faster"
        elif not (reason := self._fault_of(moves)):
            self._adopt(rival)
            self._seconds = np.median(times[:, 1], axis=0)
        return [self._end(move, Comparison.of(times, self._reach(move)), reason) for move in moves]

    def _next_moves(self, most: int) -> list[Move]:
        seconds = self._seconds
        assert seconds is not None

        def promise(move: Move) -> float:
            commits, rollbacks = (self._endings[move.kind, e] for e in ("commit", "rollback"))
            trust = (2 + 3 * commits) / (2 + commits + rollbacks / 2)
            novelty = 0.2 if _identity(move) in self._earlier else 1
            return float(move.promise * trust * novelty * seconds[move.nodes].sum() / seconds.sum())

        untried = (m for m in open_moves(self.position) if _identity(m) not in self._tried)
        ranked = sorted(((promise(move), move) for move in untried), key=lambda pair: -pair[0])
        chosen: list[Move] = []
        taken: set[int] = set()
        for worth, move in ranked:
            if len(chosen) >= most or worth < max(_LEAST_PROMISE, ranked[0][0] / _SPREAD):
                break
            if taken.isdisjoint(reach := self._reach(move)):
                chosen.append(move)
                taken |= reach
        return chosen

    def _reach(self, move: Move) -> set[int]:
        """The nodes whose time it changes: its own, and those that read what they write."""
        return {near for node in move.nodes for near in (node, *self._outline.readers[node])}

    def _after(self, moves: Sequence[Move]) -> Arrangement:
        moved = self.position.after(
            {node: way for move in moves for node, way in move.ways.items()},
            {node: schedule for move in moves for node, schedule in move.schedules.items()},
        )
        return replace(moved, arena=next((m.arena for m in moves if m.arena), moved.arena))

    def _race(self, rival: Arrangement, race: _Race) -> Array | Failed:
        times = self._runner.race([self.position.arrangement, rival], race.rounds, race.seconds)
        if not isinstance(times, Failed):
            self._seconds = np.median(times[:, 0], axis=0)
        return times

    def _adopt(self, arrangement: Arrangement) -> None:
        self.position = replace(self.position, arrangement=arrangement)

    def _fault_of(self, moves: Sequence[Move]) -> str:
        old, new = self.position, replace(self.position, arrangement=self._after(moves))
        return self._fault(k for node, k in new.kernels.items() if k != old.kernels[node])

    def _fault(self, kernels: Iterable[tuple[Task, Schedule]]) -> str:
        """Why they may not ship. Empty if all are right."""
        for kernel in kernels:
            if kernel not in self._errors:
                self._errors[kernel] = self._runner.verify(*kernel)
            if isinstance(outcome := self._errors[kernel], Failed):
                return str(outcome)
        return ""

    def _end(self, move: Move, seen: Comparison | None, reason: str) -> MoveRecord:
        first, *others = move.nodes
        record = MoveRecord(
            move.kind,
            move.text,
            tuple(move.nodes),
            self._outline.names[first] + (f" and {len(others)} more" if others else ""),
            "rollback" if reason else "commit",
            reason,
            seen.before if seen else None,
            seen.before - seen.gain if seen else None,
        )
        self._endings[move.kind, record.ending] += 1
        return record


def _identity(move: Move) -> tuple[str, tuple[int, ...]]:
    return move.text, tuple(move.nodes)
