"""Which kernels a search has at hand, which are being built, and what a run thus costs."""

from collections.abc import Sequence

from tilestep.schedules.backend import Backend, CompilesAhead
from tilestep.schedules.protocols import Candidate, Depth
from tilestep.search.models.forecast import RunDepth
from tilestep.search.prices import Prices, once_compiled

# The share of bands that lead to a whole run, whose price they thus bear too.
_FOLLOWED_UP = 0.02
# To wait for a builder would leave the worker idle, when it could compile another kernel.
_WAITING = 3


class Kernels:
    def __init__(self, backend: Backend | None) -> None:
        self._builders = backend if isinstance(backend, CompilesAhead) else None
        self._loaded: set[str] = set()  # the bands' kernels that the worker holds
        self.built: dict[str, Candidate] = {}  # by a builder, and not yet used
        self._building: dict[str, tuple[Candidate, Depth | None]] = {}

    def room(self) -> int:
        """How many more the builders would take. It also notes what they have finished."""
        if self._builders is None:
            return 0
        for kernel, (own, depth) in list(self._building.items()):
            if not self._builders.is_preparing(own.plan.nest.task, own.schedule, depth):
                self.built[kernel], _ = self._building.pop(kernel)
        return self._builders.room_to_prepare()

    def build_ahead(self, candidate: Candidate, depth: RunDepth) -> None:
        if self._builders and self.room() and not self.is_begun(candidate, depth):
            part = None if depth == "whole" else depth
            self._builders.prepare(candidate.plan.nest.task, candidate.schedule, part)
            self._building[kernel_of(candidate, depth)] = candidate, part

    def use(self, candidates: Sequence[Candidate], depth: RunDepth) -> None:
        for kernel in (kernel_of(candidate, depth) for candidate in candidates):
            self._loaded.add(kernel)
            self.built.pop(kernel, None)
            self._building.pop(kernel, None)

    def is_at_hand(self, candidate: Candidate, depth: RunDepth) -> bool:
        """Whether it can run with nothing to compile."""
        kernel = kernel_of(candidate, depth)
        return kernel in self._loaded or self.built.get(kernel) == candidate

    def is_begun(self, candidate: Candidate, depth: RunDepth) -> bool:
        kernel = kernel_of(candidate, depth)
        return any(kernel in each for each in (self._loaded, self.built, self._building))

    def price(self, prices: Prices, candidate: Candidate, depth: RunDepth) -> float:
        kernel, price = kernel_of(candidate, depth), prices.whole
        if depth != "whole":
            price = prices.new_band * (not self.is_at_hand(candidate, depth))
        elif kernel in self.built:
            price = once_compiled(price)
        price *= _WAITING if kernel in self._building else 1
        return price + (prices.band + _FOLLOWED_UP * prices.whole) * (depth != "whole")


def kernel_of(candidate: Candidate, depth: RunDepth) -> str:
    return candidate.text if depth == "whole" else candidate.band_code
