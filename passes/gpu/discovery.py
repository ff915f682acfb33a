"""Asks each API for its devices in a process of its own, which a broken driver may end."""

from contextlib import closing
from functools import cache

from tilestep.passes.gpu.hosts import devices_of
from tilestep.passes.gpu.hosts.base import Unavailable
from tilestep.passes.measure.worker import Worker
from tilestep.schedules.gpu.target import Gpu
from tilestep.schedules.measurement import Failed

_PATIENCE = 60.0


@cache
def discovered(api: str) -> list[Gpu] | str:
    """The devices, or why there are none and what to do."""
    with closing(Worker(0)) as worker:
        found = worker.call(_PATIENCE, _ask, api)
    return f"its driver failed ({found.detail})" if isinstance(found, Failed) else found


def _ask(api: str) -> list[Gpu] | str:
    try:
        return [gpu for gpu, _ in devices_of(api)] or "its driver offers no device"
    except Unavailable as error:
        return str(error)
