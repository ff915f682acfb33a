"""Covers an extent exactly with tiles of at most two sizes, so that no remainder is scalar."""

from dataclasses import dataclass

from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.sizes import is_open


@dataclass(frozen=True)
class Cover:
    """`full` tiles of `size`, then `short` tiles of `short_size`."""

    size: int
    full: int
    short_size: int
    short: int

    @staticmethod
    def even(extent: int, limit: int) -> "Cover":
        """Tiles that differ by one at most: 34 under 6 is 4×6 + 2×5."""
        count = ceil_div(extent, limit)
        size = ceil_div(extent, count)
        short = count * size - extent
        return Cover(size, count - short, size - 1, short)

    @staticmethod
    def blocks(extent: int, size: int) -> "Cover":
        """Whole blocks and one tail, as vectors need: 34 under 16 is 2×16 + 2."""
        if is_open(extent):
            return Cover(size, ceil_div(extent, size), 0, 0)  # the last may reach past the end
        size = min(size, extent)
        full, tail = divmod(extent, size)
        return Cover(size, full, tail, int(tail > 0))

    @property
    def count(self) -> int:
        return self.full + self.short

    @property
    def parts(self) -> list[tuple[int, int]]:
        """Each size that occurs, with how often."""
        return [(self.size, self.full)] + ([(self.short_size, self.short)] if self.short else [])

    def start(self, index: int) -> int:
        return index * self.size - max(0, index - self.full) * (self.size - self.short_size)

    def size_at(self, index: int) -> int:
        return self.size if index < self.full else self.short_size
