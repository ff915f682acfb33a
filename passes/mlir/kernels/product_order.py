"""The order of the products in one trip of a register tile. LLVM keeps it, and may then spill."""

from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

# Each names its loops from the outermost. `t` counts the steps through channels and taps.
BY_INPUT = "cgndhwk"
STREAMING_PIXELS = "tgndhwk"
STREAMING_WEIGHTS = "tgkndhw"
STREAMING_PIXELS_PAST_ALL_TAPS = "cqrgndhwsk"


class Product(NamedTuple):
    step: int
    slot: int  # of its sum
    pixel: dict[str, int]
    weight: dict[str, int]
    lane: int


def in_order(products: Sequence[Product], orders: Sequence[str]) -> list[Product]:
    """In the first of these orders that holds the fewest operands in registers at once."""
    options = [_sorted(products, order) for order in orders]
    return min(options, key=_most_alive) if len(options) > 1 else options[0]


def _sorted(products: Sequence[Product], order: str) -> list[Product]:
    key = itemgetter(*order)
    return sorted(products, key=lambda each: key(each.pixel | each.weight | {"t": each.step}))


def _most_alive(products: Sequence[Product]) -> int:
    spans: dict[object, list[int]] = {}
    for i, each in enumerate(products):
        for operand in each.pixel, each.weight:
            spans.setdefault(tuple(operand.items()), [i, i])[1] = i
    changes = [0] * (len(products) + 1)
    for first, last in spans.values():
        changes[first] += 1
        changes[last + 1] -= 1
    return max(accumulate(changes))
