"""Times rival scripts of one network in alternating passes, node by node. It runs in a worker."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from tilestep.passes.launch.packers import PACKERS, Stay
from tilestep.passes.measure.bench import weight_pool
from tilestep.passes.measure.buffers import Fenced
from tilestep.passes.mlir.rehearsal.calls import BufferName, Loadable, Repeater, Script
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array

_Pass = list[list[tuple[Repeater, list[int], int | None]]]


def race(scripts: Sequence[Script], rounds: int, seconds: float) -> Array:
    """Seconds by round, script and node.

    Rivals share what memory they can, so that neither pushes the other's data out of the cache.
    """
    lasting = _largest(script.lasting for script in scripts)
    starts = list(accumulate((round_up(size, 64) for size in lasting.values()), initial=0))
    weight_pool.reserve(starts[-1], blank=True)
    addresses = {name: weight_pool.address + at for name, at in zip(lasting, starts, strict=False)}
    arenas = {name: _Arena(scripts, name) for name in {script.arena for script in scripts}}
    passes = [_bound(s, addresses | arenas[s.arena].addresses(s)) for s in scripts]

    for each in passes:
        _time(each)
    times: list[list[list[float]]] = []
    deadline = time.perf_counter() + seconds
    while len(times) < rounds or time.perf_counter() < deadline:
        step = -1 if len(times) % 2 else 1  # neither always runs first
        times.append([_time(each) for each in passes[::step]][::step])
    return np.array(times)


class _Arena:
    """Buffers share bytes as they will in the library, since that decides what is in the cache."""

    def __init__(self, scripts: Sequence[Script], packer: str) -> None:
        used: dict[BufferName, list[int]] = {}
        for node, calls in (pair for script in scripts for pair in enumerate(script.calls)):
            for name, _ in (operand for call in calls for operand in call.operands):
                used.setdefault(name, []).append(node)
        sizes = _largest(script.transient for script in scripts).items()
        self._stays = {name: Stay(size, min(used[name]), max(used[name])) for name, size in sizes}
        self._memory = Fenced(PACKERS[packer](list(self._stays.values())), "i8")
        self._memory.array[:] = 0

    def addresses(self, script: Script) -> dict[BufferName, int]:
        stays = ((name, self._stays[name], size) for name, size in script.transient.items())
        start = self._memory.address
        return {name: start + stay.offset + stay.margin_around(size) for name, stay, size in stays}


def _time(nodes: _Pass) -> list[float]:
    spent, last = [0.0] * len(nodes), time.perf_counter()
    for node, calls in enumerate(nodes):
        for run, operands, owner in calls:
            run(1, operands)
            spent[node if owner is None else owner] += (now := time.perf_counter()) - last
            last = now
    return spent


def _bound(script: Script, shared: Mapping[BufferName, int]) -> _Pass:
    addresses = {**shared, **{name: table.ctypes.data for name, table in script.tables.items()}}
    return [
        [
            (_loaded(c.kernel), [addresses[name] + at for name, at in c.operands], c.node)
            for c in calls
        ]
        for calls in script.calls
    ]


@lru_cache(maxsize=512)
def _loaded(kernel: Loadable) -> Repeater:
    return kernel.load()


def _largest(sizes: Iterable[Mapping[BufferName, int]]) -> dict[BufferName, int]:
    largest: dict[BufferName, int] = {}
    for name, size in (pair for each in sizes for pair in each.items()):
        largest[name] = max(size, largest.get(name, 0))
    return largest
