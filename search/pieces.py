"""Times register tiles and transforms as searches come to need them, and keeps them for a CPU."""

from collections.abc import Iterable
from contextlib import suppress
from time import perf_counter

from tilestep.schedules.backend import Backend, TimesPieces
from tilestep.schedules.conv.pieces import modelled_seconds, piece_named, standard_piece
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.errors import IllegalDecision
from tilestep.schedules.measurement import Failed, Timed
from tilestep.schedules.protocols import Candidate, Piece
from tilestep.search.prior.paces import Paces, pieces_in
from tilestep.search.store import Store
from tilestep.search.trial import Trial

# Added to a backend's name in the store, so that no piece is taken for a layer.
OF_PIECES = " pieces"
# What compiling a piece costs, against a trial. All together get this share of a search.
_PRICES = {"products": 0.25, "transforms": 1.0}
_SHARE = 0.12
_LEAST_BATCH = 1.0


def recorded_paces(store: Store, backend: str, generator: int, target: Target) -> Paces:
    seconds = {}
    for record in store.records_of(target, backend + OF_PIECES, generator):
        if isinstance(problem := record.workload, Problem) and record.seconds:
            with suppress(IllegalDecision):  # an imported record may say anything
                piece = piece_named(Task(problem, target), record.trial.schedule)
                if modelled_seconds(piece):
                    seconds[piece] = record.seconds
    return Paces(seconds)


class Pieces:
    """One for all the layers that a run tunes for a target."""

    def __init__(self, store: Store, backend: Backend, target: Target) -> None:
        self._store, self._backend, self._target = store, backend, target
        self.paces = recorded_paces(store, backend.name, backend.version, target)
        self._asked: set[Piece] = set()
        self._credit = _LEAST_BATCH / 2

    def earn(self, trials: int) -> None:
        self._credit += _SHARE * trials

    def time(self, candidates: Iterable[Candidate]) -> bool:
        """Time the new pieces of the first few in one batch. False if none ran."""
        backend, known = self._backend, self.paces.seconds
        if self._credit < _LEAST_BATCH or not isinstance(backend, TimesPieces):
            return False
        batch = []
        for piece in (piece for candidate in candidates for piece in pieces_in(candidate)):
            if self._credit > 0 and piece not in known and piece not in self._asked:
                self._asked.add(piece)
                self._credit -= _PRICES[piece.term]
                batch.append(piece)
        if not batch:
            return False
        standard, started = standard_piece(self._target), perf_counter()
        batch = list(dict.fromkeys([standard, *batch]))
        if not (times := backend.time_pieces(batch)) or isinstance(times, Failed):
            return False
        # The machine's speed drifts, so all go on the scale of the standard's first timing.
        scale = known.get(standard, times[0]) / times[0]
        new = {x: scale * own for x, own in zip(batch, times, strict=True) if x not in known}
        cost = (perf_counter() - started) / len(batch)
        for piece, seconds in new.items():
            trial = Trial("probe", piece.schedule, Timed(seconds), cost, "tile")
            self._store.add(piece.task, backend.name + OF_PIECES, backend.version, [trial])
        self.paces.add(new)
        return True
