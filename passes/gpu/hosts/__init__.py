"""Runs compiled kernels through each API's own bindings. No compiler is imported here."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module

from tilestep.passes.gpu.hosts.base import GpuHost, Unavailable
from tilestep.schedules.gpu.target import Gpu

_owners: dict[str, int] = {}
_hosts: dict[tuple[str, int], GpuHost] = {}


@cache
def devices_of(api: str) -> Sequence[tuple[Gpu, object]]:
    """Each with the API's handle, real GPUs first. Raises Unavailable, with the remedy."""
    _owners.setdefault(api, os.getpid())
    try:
        module = import_module(f"{__name__}.{api}")
    except ModuleNotFoundError as error:
        remedy = "run pip install 'tilestep[gpu]'"
        raise Unavailable(f"the Python package {error.name} is missing; {remedy}") from None
    found = sorted(module.discover(), key=lambda pair: pair[0].is_software)
    return [(replace(gpu, number=number), handle) for number, (gpu, handle) in enumerate(found)]


def host_of(api: str, number: int) -> GpuHost:
    """One for each device, for as long as the process lives."""
    if _owners.get(api, os.getpid()) != os.getpid():
        raise Unavailable(f"{api} does not survive a fork; start the process with `spawn`")
    if (api, number) not in _hosts:
        if number >= len(found := devices_of(api)):
            raise Unavailable(f"there is no device {api}:{number}; `tilestep devices` lists them")
        _hosts[api, number] = import_module(f"{__name__}.{api}").HOST(*found[number])
    return _hosts[api, number]


def holds_a_device(api: str) -> bool:
    return _owners.get(api) == os.getpid() and any(own == api for own, _ in _hosts)
