"""The decisions that lower a convolution. Each is a small frozen value."""

from dataclasses import dataclass
from typing import ClassVar


class Algorithm:
    """The decision that chooses a family. Each family defines its own, as a frozen dataclass."""

    family: ClassVar[str]
    # If it compiles slowly: the share of the time that it must promise to save, to be guessed.
    least_gain: ClassVar[float] = 0

    def __str__(self) -> str:
        """Its word in a schedule."""
        return type(self).__name__.lower()


class DeviceDecision:
    """A decision that only another kind of device has. Its families give its words."""


@dataclass(frozen=True)
class Vectorize:
    """Lay vector lanes along filters `k`, groups `g` or pixels `w`. 0 lanes is a full register."""

    axis: str
    lanes: int = 0

    def __str__(self) -> str:
        return f"vectorize({self.axis},{self.lanes})" if self.lanes else f"vectorize({self.axis})"


@dataclass(frozen=True, init=False)
class PerAxis:
    sizes: tuple[tuple[str, int], ...]

    def __init__(self, **sizes: int) -> None:
        object.__setattr__(self, "sizes", tuple(sorted(sizes.items())))

    @property
    def _arguments(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in self.sizes)


class RegisterTile(PerAxis):
    """Keep this many outputs in registers while they are summed: `RegisterTile(w=6, k=32)`.

    Where a size does not divide its extent, smaller tiles are composed to cover it exactly.
    """

    def __str__(self) -> str:
        return f"registers({self._arguments})"


class Parallel(PerAxis):
    """Cut axes into equal shares for the threads: `Parallel(h=2, k=4)` makes eight."""

    def __str__(self) -> str:
        return f"parallel({self._arguments})"


@dataclass(frozen=True)
class Unroll:
    """Unroll a reduction loop of the register tile: channels `c`, or taps `q`, `r`, `s`."""

    axis: str
    factor: int

    def __str__(self) -> str:
        return f"unroll({self.axis},{self.factor})"


@dataclass(frozen=True)
class Tile:
    """Add a loop, inside the earlier ones, over cache tiles of `size` along `axis`.

    Before: `conv(k=0..128)`. After: `for k0 in 0..128 step 32: conv(k=k0..k0+32)`.
    Once a register tile is decided, the size is rounded down to whole register tiles.
    """

    axis: str
    size: int

    def __str__(self) -> str:
        return f"tile({self.axis},{self.size})"


@dataclass(frozen=True, init=False)
class Reorder:
    """Order the loops inside a cache tile, outermost first. Unnamed ones stay outside."""

    axes: tuple[str, ...]

    def __init__(self, *axes: str) -> None:
        object.__setattr__(self, "axes", axes)

    def __str__(self) -> str:
        return f"reorder({','.join(self.axes)})"


@dataclass(frozen=True)
class Pack:
    """Go through a copy of the `image`, `weights` or `output` that is laid out for the kernel.

    The image's copy holds the padding. An operand that cannot be used in place is always packed.
    """

    operand: str

    def __str__(self) -> str:
        return f"pack({self.operand})"


@dataclass(frozen=True)
class Prefetch:
    """Fetch the `weights`, the `image` or the `output` into the cache ahead of their use."""

    operand: str = "weights"

    def __str__(self) -> str:
        return f"prefetch({self.operand})"


Decision = (
    Algorithm
    | DeviceDecision
    | Vectorize
    | RegisterTile
    | Parallel
    | Unroll
    | Tile
    | Reorder
    | Pack
    | Prefetch
)
