"""Times rival scripts of one network in alternating passes, node by node. It runs in a worker."""

import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from tilestep.passes.measure.bench import weight_pool
from tilestep.passes.measure.buffers import Fenced
from tilestep.passes.mlir.library.memory import Stay, pack_stays
from tilestep.passes.mlir.rehearsal.calls import BufferName, Loadable, Run, Script
from tilestep.schedules.conv.problem import round_up
from tilestep.schedules.elements import Array

_Pass = list[list[tuple[Run, list[int]]]]


def race(scripts: Sequence[Script], rounds: int, seconds: float) -> Array:
    """Seconds by round, script and node.

    The rivals share all memory, so that neither pushes the other's weights out of the cache.
    """
    lasting = _largest(script.lasting for script in scripts)
    starts = list(accumulate((round_up(size, 64) for size in lasting.values()), initial=0))
    weight_pool.reserve(starts[-1])
    addresses = {name: weight_pool.address + at for name, at in zip(lasting, starts, strict=False)}
    stays = _stays(scripts)
    arena = Fenced(pack_stays(list(stays.values())), "i8")
    arena.array[:] = 0
    addresses |= {name: arena.address + stay.offset for name, stay in stays.items()}
    passes = [_bound(script, addresses) for script in scripts]

    for each in passes:
        _time(each)
    times: list[list[list[float]]] = []
    deadline = time.perf_counter() + seconds
    while len(times) < rounds or time.perf_counter() < deadline:
        step = -1 if len(times) % 2 else 1  # neither always runs first
        times.append([_time(each) for each in passes[::step]][::step])
    return np.diff(times, axis=2)


def _time(nodes: _Pass) -> list[float]:
    stamps = [time.perf_counter()]
    for calls in nodes:
        for run, operands in calls:
            run(1, operands)
        stamps.append(time.perf_counter())
    return stamps


def _bound(script: Script, shared: Mapping[BufferName, int]) -> _Pass:
    addresses = {**shared, **{name: table.ctypes.data for name, table in script.tables.items()}}
    return [
        [(_loaded(c.kernel), [addresses[name] + at for name, at in c.operands]) for c in calls]
        for calls in script.calls
    ]


@lru_cache(maxsize=512)
def _loaded(kernel: Loadable) -> Run:
    return kernel.load()


def _largest(sizes: Iterable[Mapping[BufferName, int]]) -> dict[BufferName, int]:
    largest: dict[BufferName, int] = {}
    for name, size in (pair for each in sizes for pair in each.items()):
        largest[name] = max(size, largest.get(name, 0))
    return largest


def _stays(scripts: Sequence[Script]) -> dict[BufferName, Stay]:
    """Buffers share bytes as they will in the library, since that decides what is in the cache."""
    used: dict[BufferName, list[int]] = {}
    for node, calls in (pair for script in scripts for pair in enumerate(script.calls)):
        for name, _ in (operand for call in calls for operand in call.operands):
            used.setdefault(name, []).append(node)
    sizes = _largest(script.transient for script in scripts)
    return {name: Stay(size, min(used[name]), max(used[name])) for name, size in sizes.items()}
