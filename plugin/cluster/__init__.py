"""Tuning on many machines, through Dask distributed."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from tilestep.passes.measure.backend import Compiler
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError
from tilestep.search.prior.prior import Prior
from tilestep.search.store import Store

if TYPE_CHECKING:
    from tilestep.plugin.cluster.coordinator import Coordinator


def join_cluster(options: Options, compiler: Compiler, prior: Prior, store: Store) -> "Coordinator":
    needed = ["distributed", *["cryptography"] * (str(options.cluster).lower() == "local")]
    if missing := next((name for name in needed if find_spec(name) is None), None):
        raise InputError(f"--cluster needs {missing}: install tilestep with its extra `cluster`")
    from tilestep.plugin.cluster.coordinator import Coordinator
    from tilestep.plugin.cluster.crew import Crew

    return Coordinator(Crew(options, compiler), options, prior, store)
