"""What an op computes: all that the search, the store and the worker know of it."""

from typing import ClassVar, Protocol, Self


class Workload(Protocol):
    """A frozen value, whichever way the op was spelled. Its families know the rest of it."""

    kind: ClassVar[str]

    @classmethod
    def from_key(cls, key: str) -> Self:
        """Raises ValueError for one that tilestep cannot have written."""

    @property
    def key(self) -> str:
        """Under which its records are stored. It never changes from release to release.

        It is a JSON object, whose member `kind` only a convolution leaves out.
        """

    @property
    def sizes_key(self) -> str:
        """Equal for workloads that may borrow each other's schedules."""

    @property
    def compute(self) -> str:
        """The element type of its arithmetic."""

    @property
    def flops(self) -> int: ...

    @property
    def bench_elements(self) -> int:
        """About how many a bench holds, to time and check it."""

    def unlikeness(self, other: Self) -> float:
        """In doublings of a size, added over all sizes. Infinite if no decision carries over."""
