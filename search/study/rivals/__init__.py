"""The strategies that the study sets against the default one. `--strategy` takes them too."""

from functools import partial

from tilestep.search.models.base import Surrogate
from tilestep.search.models.gaussian import GaussianProcess
from tilestep.search.strategies.base import Context, StrategyMaker
from tilestep.search.study.rivals.by_roofline import ByRoofline
from tilestep.search.study.rivals.genetic import Genetic
from tilestep.search.study.rivals.sequential import Sequential
from tilestep.search.study.rivals.thompson import Thompson
from tilestep.search.study.rivals.tree_search import TreeSearch
from tilestep.search.study.rivals.walks import GuidedWalk, RandomWalk
from tilestep.search.study.surrogates.forest import Boosting, Forest


def gaussian_process(context: Context) -> Surrogate:
    return GaussianProcess(context.prior)


RIVALS: dict[str, StrategyMaker] = {
    "sequential-gp": partial(Sequential, model=gaussian_process),
    "sequential": partial(Sequential, model=Forest),
    "mcts": partial(TreeSearch, model=gaussian_process),
    "thompson": Thompson,
    "walk-gp": partial(GuidedWalk, model=gaussian_process),
    "walk-forest-ucb": partial(GuidedWalk, model=Forest),
    "walk-forest": partial(GuidedWalk, model=Forest, is_curious=False),
    "walk-xgboost": partial(GuidedWalk, model=Boosting, is_curious=False),
    "walk": RandomWalk,
    "genetic": Genetic,
    "roofline": ByRoofline,
}
