"""Finds the families of algorithms: tilestep's own, and those that installed packages offer."""

from functools import cache
from importlib import import_module
from typing import Any

from tilestep.schedules.errors import TilestepError

ENTRY_POINTS = "tilestep.families"
# For each kind of target, the modules in `schedules` that define a FAMILY.
_ALGORITHMS = "direct", "winograd", "paired", "paired_winograd", "strassen", "dot", "dot_winograd"
_OWN = {
    "cpu": (*(f"conv.{x}" for x in _ALGORITHMS), "conv.stepped", "attention.family", "script"),
    "gpu": ("gpu.direct", "gpu.winograd"),
}
KINDS = tuple(_OWN)


@cache
def installed(kind: str) -> dict[str, Any]:
    from importlib.metadata import entry_points

    found = [import_module(f"tilestep.schedules.{name}").FAMILY for name in _OWN[kind]]
    offered = entry_points(group=ENTRY_POINTS) if kind == "cpu" else ()
    for point in sorted(offered, key=lambda point: point.name):
        try:
            found.append(point.load())
        except (ImportError, AttributeError) as error:
            raise TilestepError(f"the algorithm {point.name!r} cannot be loaded: {error}") from None
    return {family.name: family for family in found}


def all_families() -> tuple[str, ...]:
    """That `--algorithms` chooses among. Any other workload has its first family."""
    return tuple(name for name, x in installed("cpu").items() if x.workload.kind == "convolution")


def default_families() -> tuple[str, ...]:
    return tuple(name for name in all_families() if installed("cpu")[name].is_default)
