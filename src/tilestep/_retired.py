"""Released names that tilestep itself no longer uses. `_moved` finds them here."""

from collections.abc import Iterable

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.family import nest_of
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.problem import Problem, Task
from tilestep.schedules.cpu.target import KNOWN_CPUS
from tilestep.schedules.families import FALLBACK, all_families, default_families, families
from tilestep.search.models.coordinates import coordinate_names, option_names

ARENA = "tilestep.arena"
FAMILIES, DEFAULT_FAMILIES = all_families(), default_families()
OPTIONS, COORDINATES = option_names(families()[FALLBACK]), coordinate_names(families()[FALLBACK])


def algorithm_objection(problem: Problem, algorithm: Algorithm) -> str | None:
    return nest_of(Task(problem, KNOWN_CPUS["sse2"]), algorithm).objection()


def default_order(nest: Nest, vector: str) -> tuple[str, ...]:
    return nest.default_order(vector)


def needs_openmp(objects: Iterable[bytes]) -> bool:
    return any(b"GOMP_parallel" in code for code in objects)
