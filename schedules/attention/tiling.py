"""The two ways in which an attention fills its vectors, and the sizes that each takes by rule."""

from dataclasses import dataclass

from tilestep.schedules.conv.problem import ceil_div
from tilestep.schedules.cpu.target import InstructionSet

MOST_CHANNELS = 512  # of a head, for a kernel that spells its channels out


@dataclass(frozen=True)
class QueryLanes:
    """Each lane has a query of its own."""

    vectors: int  # of queries in a register tile
    rows: int  # its keys, and then its features
    unroll: int = 4
    block: int = 96  # keys; with a tile's queries and sums, their scores stay in the L1 cache


@dataclass(frozen=True)
class ChannelLanes:
    """The lanes lie along a head's channels, so that one query fills them."""

    members: int  # of a group, that take each key while it is in a register
    block: int = 128
    prefetches: bool = True


@dataclass(frozen=True)
class Tiling:
    many: QueryLanes
    few: ChannelLanes
    fewest: int  # queries that count as many


def lanes_of(isa: InstructionSet) -> int:
    return isa.vector_bytes // 4


def most_members(isa: InstructionSet) -> int:
    return isa.registers // 4


def usual_tiling(isa: InstructionSet, group: int, channels: int) -> Tiling:
    members = ceil_div(group, ceil_div(group, most_members(isa) * 3 // 4))
    fewest = lanes_of(isa) // 2 + 1 if channels <= MOST_CHANNELS else 0
    return Tiling(QueryLanes(2, 8 if isa.registers >= 32 else 6), ChannelLanes(members), fewest)
