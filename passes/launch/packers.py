"""Ways to place buffers in one arena. Each sets their offsets, and returns the arena's size."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tilestep.schedules.conv.problem import round_up

_PAGE, _LINE = 4096, 64
# Centring is given up if it needs this many times the memory.
_MOST_GROWTH = 2


@dataclass
class Stay:
    """A buffer's time in the arena."""

    size: int
    first: int  # the positions of its first and last use
    last: int
    offset: int = 0

    @property
    def room(self) -> int:
        # Buffers a whole number of pages apart would fight over the same cache sets.
        return round_up(max(self.size, 1), _LINE) + (0 if self.size < _PAGE else 5 * _LINE)

    def meets(self, other: "Stay") -> bool:
        return self.first <= other.last and other.first <= self.last

    def margin_around(self, size: int) -> int:
        """Where a smaller buffer starts in this one, if their middles are to coincide."""
        return (self.size - size) // (2 * _LINE) * _LINE


Packer = Callable[[list[Stay]], int]


def tight(stays: list[Stay]) -> int:
    """Each buffer at the lowest offset that is free while it lives."""
    stays = sorted(stays, key=lambda stay: -stay.room)
    for count, stay in enumerate(stays):
        stay.offset = 0
        for other in sorted(filter(stay.meets, stays[:count]), key=lambda s: s.offset):
            if stay.offset + stay.room <= other.offset:
                break
            stay.offset = max(stay.offset, other.offset + other.room)
    return max(stay.offset + stay.room for stay in stays)


def in_slots(stays: Iterable[Stay]) -> list[list[Stay]]:
    """Groups that never meet, and so can take turns in the room of their first and largest."""
    slots: list[list[Stay]] = []
    for stay in sorted(stays, key=lambda stay: -stay.size):
        free = next((slot for slot in slots if not any(map(stay.meets, slot))), None)
        if free is None:
            slots.append(free := [])
        free.append(stay)
    return slots


def centred(stays: list[Stay]) -> int:
    """Buffers that share bytes have the same middle.

    Threads that divide by rows then keep to their own side of it from layer to layer. Otherwise
    each must first take the lines that it writes out of another core's cache.
    """
    slots = in_slots(stays)
    if sum(slot[0].room for slot in slots) > _MOST_GROWTH * (least := tight(stays)):
        return least
    start = 0
    for slot in slots:
        for stay in slot:
            stay.offset = start + slot[0].margin_around(stay.size)
        start += slot[0].room
    return start


# Stored arrangements hold these names.
PACKERS: dict[str, Packer] = {"tight": tight, "centred": centred}
