"""The Python API."""

from collections.abc import Sequence
from contextlib import closing
from os import PathLike
from typing import Any

from tilestep.passes.mlir.network import Network
from tilestep.plugin.arranging import tune_networks
from tilestep.plugin.importers import read_input
from tilestep.plugin.options import Options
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
    prior: str | PathLike[str] | None = None,
    cluster: str | None = None,
    target: str | None = None,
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
        prior=prior,
        cluster=cluster,
        target=target,
    )
    return results_for([source], options, native=None, measure=True)[0]


def apply(
    source: Any,
    *,
    threads: int | str = 1,
    algorithms: str | Sequence[str] | None = None,
    db: str | PathLike[str] | None = None,
    shapes: Any = (),
    layout: str = "nhwc",
    weights: str = "constant",
    backend: str = "mlir",
    prior: str | PathLike[str] | None = None,
    target: str | None = None,
) -> Result:
    """Like `tune`, but from the records or else the prior's first choice. It measures nothing."""
    options = Options.of(
        threads=threads,
        algorithms=algorithms,
        db=db,
        shapes=shapes,
        layout=layout,
        weights=weights,
        backend=backend,
        prior=prior,
        target=target,
    )
    return results_for([source], options, native=None, measure=False)[0]


def results_for(
    inputs: Sequence[Any], options: Options, *, native: bool | None, measure: bool
) -> list[Result]:
    """One budget for all the inputs. Without `measure`, from the records and the prior."""

    def read(options: Options) -> list[Network]:
        return [network_of(read_input(given, options), options, native) for given in inputs]

    if not measure:
        return [
            Result(
                each,
                options,
                recorded_choices([s.task for s in each.sites], options, each.decided),
                {},
            )
            for each in read(options)
        ]
    with closing(Search(options)) as search:
        networks = read(search.options)
        tune_networks(search, networks)
    return [
        Result(
            each,
            search.options,
            search.choices,
            search.peaks,
            was_interrupted=search.was_interrupted,
        )
        for each in networks
    ]
