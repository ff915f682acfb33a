"""The Python API."""

from collections.abc import Sequence
from contextlib import closing
from os import PathLike
from typing import Any

from tilestep.passes.mlir.network import Network
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
from tilestep.plugin.progress import showing_progress
from tilestep.plugin.result import Result
from tilestep.plugin.tuning import Search, network_of, recorded_choices


def tune(
    source: Any,
    *,
    time: float | str | None = None,
    trials: int | None = None,
    threads: int | str = 1,
    algorithms: str | Sequence[str] | None = None,
    strategy: str | None = None,
    backend: str = "mlir",
    db: str | PathLike[str] | None = None,
    seed: int = 0,
    shapes: Any = (),
    layout: str = "nhwc",
    weights: str = "constant",
) -> Result:
    """Search for the fastest schedule of each convolution in `source`.

    `source` is a path, a benchdnn descriptor, an `mlir.ir.Module` or an `onnx.ModelProto`. The
    options are those of `tilestep tune`. Ctrl-C ends the search and returns the best so far.
    """
    options = Options.of(
        time=time,
        trials=trials,
        threads=threads,
        algorithms=algorithms,
        strategy=strategy,
        backend=backend,
        db=db,
        seed=seed,
        shapes=shapes,
        layout=layout,
        weights=weights,
    )
    return tune_all([source], options, native=None)[0]


def apply(
    source: Any,
    *,
    threads: int | str = 1,
    algorithms: str | Sequence[str] | None = None,
    db: str | PathLike[str] | None = None,
    shapes: Any = (),
    layout: str = "nhwc",
    weights: str = "constant",
) -> Result:
    """Like `tune`, but from the records or else the best first guess. It measures nothing."""
    options = Options.of(
        threads=threads, algorithms=algorithms, db=db, shapes=shapes, layout=layout, weights=weights
    )
    return apply_one(source, options, native=None)


def tune_all(inputs: Sequence[Any], options: Options, native: bool | None) -> list[Result]:
    """One budget for all the inputs."""
    with closing(Search(options)) as search:
        networks = [network_of(read_input(given, options), options, native) for given in inputs]
        return search_networks(search, networks, options)


def search_networks(search: Search, networks: Sequence[Network], options: Options) -> list[Result]:
    with showing_progress() as observe:
        search.run([sequence for network in networks for sequence in network.sequences], observe)
    return [
        Result(
            network, options, search.choices, search.peaks, was_interrupted=search.was_interrupted
        )
        for network in networks
    ]


def apply_one(given: Any, options: Options, native: bool | None) -> Result:
    network = network_of(read_input(given, options), options, native)
    return Result(
        network, options, recorded_choices([site.task for site in network.sites], options), {}
    )
