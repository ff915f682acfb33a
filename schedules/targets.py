"""Reads the key of a target of any kind."""

from tilestep.schedules.cpu.target import Target
from tilestep.schedules.gpu.target import Gpu


def target_of(key: str) -> Target | None:
    return Target.from_key(key) or Gpu.from_key(key)
