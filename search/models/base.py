"""The interface of a model."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from tilestep.schedules.elements import Array
from tilestep.schedules.protocols import Candidate


class Surrogate(ABC):
    @abstractmethod
    def learn(self, candidate: Candidate, seconds: float) -> None: ...

    @abstractmethod
    def predict(
        self, candidates: Sequence[Candidate], pending: Collection[Candidate] = ()
    ) -> tuple[Array, Array]:
        """The logarithm of each one's seconds, and the standard deviation of a measurement of it.

        `pending` are being measured. A model may take that to leave less to learn near them.
        """
