"""Finds the families of algorithms: tilestep's own, and those that installed packages offer."""

from functools import cache
from importlib import import_module
from typing import Any

from tilestep.schedules.errors import TilestepError

ENTRY_POINTS = "tilestep.families"
# For each kind of target: its package in `schedules`, and the modules there that define a FAMILY.
_OWN = {
    "cpu": ("conv", "direct winograd paired paired_winograd strassen dot dot_winograd"),
    "gpu": ("gpu", "direct winograd"),
}
KINDS = tuple(_OWN)
_SCRIPT = "script"  # the family of users' transform scripts, which is no algorithm to choose


@cache
def installed(kind: str) -> dict[str, Any]:
    from importlib.metadata import entry_points

    package, names = _OWN[kind]
    found = [import_module(f"tilestep.schedules.{package}.{name}").FAMILY for name in names.split()]
    found += [import_module(f"tilestep.schedules.{_SCRIPT}").FAMILY] * (kind == "cpu")
    offered = entry_points(group=ENTRY_POINTS) if kind == "cpu" else ()
    for point in sorted(offered, key=lambda point: point.name):
        try:
            found.append(point.load())
        except (ImportError, AttributeError) as error:
            raise TilestepError(f"the algorithm {point.name!r} cannot be loaded: {error}") from None
    return {family.name: family for family in found}


def all_families() -> tuple[str, ...]:
    return tuple(name for name in installed("cpu") if name != _SCRIPT)


def default_families() -> tuple[str, ...]:
    return tuple(name for name, family in installed("cpu").items() if family.is_default)
