"""Autotunes linalg convolutions by transactional partial lowering.

Names are imported on first use, so that `tilestep.load` never brings in a compiler.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilestep.passes.loader.model import Model
    from tilestep.passes.loader.opening import load
    from tilestep.plugin.api import apply, tune
    from tilestep.plugin.lowering import Lowering
    from tilestep.plugin.pipelines.manager import pass_manager
    from tilestep.plugin.pipelines.passes import ApplyPass, LowerPass, TunePass
    from tilestep.plugin.result import Result
    from tilestep.schedules.conv.decisions import (
        Pack,
        Parallel,
        Prefetch,
        RegisterTile,
        Reorder,
        Tile,
        Unroll,
        Vectorize,
    )
    from tilestep.schedules.conv.direct import Direct, Matmul
    from tilestep.schedules.conv.dot import Dot
    from tilestep.schedules.conv.dot_winograd import DotWinograd
    from tilestep.schedules.conv.paired import Paired
    from tilestep.schedules.conv.paired_winograd import PairedWinograd
    from tilestep.schedules.conv.stepped import Stepped
    from tilestep.schedules.conv.strassen import Strassen
    from tilestep.schedules.conv.winograd import TrimmedWinograd, Winograd
    from tilestep.schedules.errors import IllegalDecision, InputError, TilestepError
    from tilestep.schedules.measurement import Failed, Timed
    from tilestep.schedules.schedule import Schedule
    from tilestep.search.strategies.base import StepStrategy, Strategy

__all__ = [
    "ApplyPass",
    "Direct",
    "Dot",
    "DotWinograd",
    "Failed",
    "IllegalDecision",
    "InputError",
    "LowerPass",
    "Lowering",
    "Matmul",
    "Model",
    "Pack",
    "Paired",
    "PairedWinograd",
    "Parallel",
    "Prefetch",
    "RegisterTile",
    "Reorder",
    "Result",
    "Schedule",
    "StepStrategy",
    "Stepped",
    "Strassen",
    "Strategy",
    "Tile",
    "TilestepError",
    "Timed",
    "TrimmedWinograd",
    "TunePass",
    "Unroll",
    "Vectorize",
    "Winograd",
    "apply",
    "load",
    "pass_manager",
    "tune",
]

_HOMES = {
    "passes.loader.model": "Model",
    "passes.loader.opening": "load",
    "plugin.api": "apply tune",
    "plugin.lowering": "Lowering",
    "plugin.pipelines.manager": "pass_manager",
    "plugin.pipelines.passes": "ApplyPass LowerPass TunePass",
    "plugin.result": "Result",
    "schedules.conv.direct": "Direct Matmul",
    "schedules.conv.paired": "Paired",
    "schedules.conv.paired_winograd": "PairedWinograd",
    "schedules.conv.dot": "Dot",
    "schedules.conv.dot_winograd": "DotWinograd",
    "schedules.conv.stepped": "Stepped",
    "schedules.conv.strassen": "Strassen",
    "schedules.conv.winograd": "TrimmedWinograd Winograd",
    "schedules.errors": "IllegalDecision InputError TilestepError",
    "schedules.measurement": "Failed Timed",
    "schedules.schedule": "Schedule",
    "search.strategies.base": "StepStrategy Strategy",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tilestep' has no attribute {name!r}")
    homes = (home for home, names in _HOMES.items() if name in names.split())
    return getattr(import_module(f"tilestep.{next(homes, 'schedules.conv.decisions')}"), name)


def __dir__() -> list[str]:
    return __all__
