"""The families of algorithms: tilestep's own, and those that installed packages offer."""

from functools import cache
from importlib import import_module

from tilestep.schedules.errors import TilestepError
from tilestep.schedules.protocols import Family

ENTRY_POINTS = "tilestep.families"
# It applies to every problem, so it stands in where no chosen family does.
FALLBACK = "direct"
# Each is a module of `schedules.conv` that defines FAMILY.
_OWN = (FALLBACK, "winograd", "paired", "paired_winograd", "strassen", "dot", "dot_winograd")


@cache
def families() -> dict[str, Family]:
    from importlib.metadata import entry_points

    found = [import_module(f"tilestep.schedules.conv.{name}").FAMILY for name in _OWN]
    for point in sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.name):
        try:
            found.append(point.load())
        except (ImportError, AttributeError) as error:
            raise TilestepError(f"the algorithm {point.name!r} cannot be loaded: {error}") from None
    return {family.name: family for family in found}


def all_families() -> tuple[str, ...]:
    return tuple(families())


def default_families() -> tuple[str, ...]:
    return tuple(name for name, family in families().items() if family.is_default)
