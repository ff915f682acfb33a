"""Strategies choose what to try next: a decision at a time, or in whole schedules."""

from functools import partial
from importlib.metadata import entry_points

from tilestep.schedules.errors import InputError, TilestepError
from tilestep.search.models.base import Surrogate
from tilestep.search.models.forest import Boosting, Forest
from tilestep.search.models.gaussian import GaussianProcess
from tilestep.search.strategies.base import Context, StrategyMaker
from tilestep.search.strategies.genetic import Genetic
from tilestep.search.strategies.random import PureRandom
from tilestep.search.strategies.ranked import ByPrior, ByRoofline
from tilestep.search.strategies.sequential import Sequential
from tilestep.search.strategies.stepwise import Stepwise
from tilestep.search.strategies.survey import Survey
from tilestep.search.strategies.thompson import Thompson
from tilestep.search.strategies.tree_search import TreeSearch
from tilestep.search.strategies.walks import GuidedWalk, RandomWalk

ENTRY_POINTS = "tilestep.strategies"


def forest(context: Context) -> Surrogate:
    samples = context.shared.setdefault("samples", [])
    return Forest(context.prior, context.random.getrandbits(31), samples)


def boosting(context: Context) -> Surrogate:
    samples = context.shared.setdefault("samples", [])
    return Boosting(context.prior, context.random.getrandbits(31), samples)


def gaussian_process(context: Context) -> Surrogate:
    return GaussianProcess(context.prior)


STRATEGIES: dict[str, StrategyMaker] = {
    "stepwise": Stepwise,
    "stepwise-whole": partial(Stepwise, depths=()),
    "sequential-gp": partial(Sequential, model=gaussian_process, probes=False),
    "sequential": partial(Sequential, model=forest, probes=True),
    "mcts": partial(TreeSearch, model=gaussian_process),
    "thompson": Thompson,
    "walk-gp": partial(GuidedWalk, model=gaussian_process),
    "walk-forest-ucb": partial(GuidedWalk, model=forest),
    "walk-forest": partial(GuidedWalk, model=forest, is_curious=False),
    "walk-xgboost": partial(GuidedWalk, model=boosting, is_curious=False),
    "walk": RandomWalk,
    "genetic": Genetic,
    "prior": ByPrior,
    "roofline": ByRoofline,
    "survey": Survey,
    "random": PureRandom,
}


def strategy_named(name: str) -> StrategyMaker:
    """One of ours, or one that an installed package offers by entry point."""
    if name.lower() in STRATEGIES:
        return STRATEGIES[name.lower()]
    offered = {point.name.lower(): point for point in entry_points(group=ENTRY_POINTS)}
    if name.lower() not in offered:
        names = ", ".join([*STRATEGIES, *offered])
        raise InputError(f"there is no strategy {name!r}; choose from {names}")
    try:
        maker: StrategyMaker = offered[name.lower()].load()
    except (ImportError, AttributeError) as error:
        raise TilestepError(f"the strategy {name!r} cannot be loaded: {error}") from None
    return maker
