"""Strategies choose what to try next: a decision at a time, or in whole schedules."""

from functools import partial
from importlib.metadata import entry_points

from tilestep.schedules.errors import InputError, TilestepError
from tilestep.search.strategies.base import StrategyMaker
from tilestep.search.strategies.random import PureRandom
from tilestep.search.strategies.ranked import ByPrior
from tilestep.search.strategies.stepwise import Stepwise
from tilestep.search.strategies.survey import Survey

ENTRY_POINTS = "tilestep.strategies"
_OWN: dict[str, StrategyMaker] = {
    "stepwise": Stepwise,
    "stepwise-whole": partial(Stepwise, runs_bands=False),
    "stepwise-sure": partial(Stepwise, is_curious=False),
    "prior": ByPrior,
    "survey": Survey,
    "random": PureRandom,
}


def all_strategies() -> dict[str, StrategyMaker]:
    """With the study's, whose models a usual search need not import."""
    from tilestep.search.study.rivals import RIVALS

    return _OWN | RIVALS


def strategy_named(name: str) -> StrategyMaker:
    """One of ours, or one that an installed package offers by entry point."""
    if own := _OWN.get(name.lower()) or all_strategies().get(name.lower()):
        return own
    offered = {point.name.lower(): point for point in entry_points(group=ENTRY_POINTS)}
    if name.lower() not in offered:
        names = ", ".join([*all_strategies(), *offered])
        raise InputError(f"there is no strategy {name!r}; choose from {names}")
    try:
        maker: StrategyMaker = offered[name.lower()].load()
    except (ImportError, AttributeError) as error:
        raise TilestepError(f"the strategy {name!r} cannot be loaded: {error}") from None
    return maker
