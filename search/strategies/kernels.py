"""Which kernels a search has at hand, which are being built, and what a run thus costs."""

from collections.abc import Sequence

from tilestep.schedules.backend import Backend, CompilesAhead
from tilestep.schedules.protocols import Candidate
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
        self._building: dict[str, Candidate] = {}

    def has_idle_builder(self) -> bool:
        if is_idle := bool(self._builders and self._builders.idle_builders()):
            self.built, self._building = self.built | self._building, {}
        return is_idle

    def build_ahead(self, candidate: Candidate, depth: RunDepth) -> None:
        assert self._builders is not None
        task = candidate.plan.nest.task
        self._builders.prepare(task, candidate.schedule, None if depth == "whole" else depth)
        self._building[kernel_of(candidate, depth)] = candidate

    def use(self, candidates: Sequence[Candidate], depth: RunDepth) -> None:
        for kernel in (kernel_of(candidate, depth) for candidate in candidates):
            self._loaded.add(kernel)
            self.built.pop(kernel, None)
            self._building.pop(kernel, None)

    def is_loaded(self, candidate: Candidate, depth: RunDepth) -> bool:
        return kernel_of(candidate, depth) in self._loaded

    def is_begun(self, candidate: Candidate, depth: RunDepth) -> bool:
        kernel = kernel_of(candidate, depth)
        return any(kernel in each for each in (self._loaded, self.built, self._building))

    def price(self, prices: Prices, candidate: Candidate, depth: RunDepth) -> float:
        kernel, price = kernel_of(candidate, depth), prices.whole
        if depth != "whole":
            price = prices.new_band * (kernel not in self._loaded)
        if kernel in self.built:
            price = once_compiled(price)
        price *= _WAITING if kernel in self._building else 1
        return price + (prices.band + _FOLLOWED_UP * prices.whole) * (depth != "whole")


def kernel_of(candidate: Candidate, depth: RunDepth) -> str:
    return candidate.text if depth == "whole" else candidate.band_code
