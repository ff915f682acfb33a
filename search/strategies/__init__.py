"""Strategies choose what to try next, through one ask-and-tell interface."""

from collections.abc import Callable

from tilestep.schedules.errors import InputError
from tilestep.search.strategies.base import Context, Strategy
from tilestep.search.strategies.random import PureRandom
from tilestep.search.strategies.sequential import Sequential

STRATEGIES: dict[str, Callable[[Context], Strategy]] = {
    "sequential": Sequential,
    "random": PureRandom,
}


def strategy_named(name: str) -> Callable[[Context], Strategy]:
    if name.lower() not in STRATEGIES:
        raise InputError(f"there is no strategy {name!r}; choose from {', '.join(STRATEGIES)}")
    return STRATEGIES[name.lower()]
