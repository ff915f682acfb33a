"""`tune` and `apply`."""

import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tilestep.plugin.commands.shared import INTERRUPTED, OF_INPUT, json_flag, options, print_json
from tilestep.plugin.files import check_output, is_script, suffixes_for
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError

if TYPE_CHECKING:
    from tilestep.plugin.result import Result

_MODULES = (".mlir", ".mlirbc")
_OUTPUT = (
    "A .mlir module, a .so with its C header, a .onnx for ONNX Runtime, a .tsgpu for a GPU, "
    "TVM functions as .py, or a script as .transform.mlir."
)


@click.command()
@click.argument("sources", metavar="INPUT...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="OUT", help=_OUTPUT)
@options(
    *("time", "trials", "strategy", "backend", "script", "cluster", "seed"),
    *(*OF_INPUT, "inputs", "tolerance", "device", "target", "prior", "db"),
)
@json_flag
def tune(sources: tuple[str, ...], output: str | None, as_json: bool, **given: object) -> int:
    """Search for the fastest schedule of each convolution.

    INPUT is .mlir, .mlirbc, - for standard input, .onnx, a .csv layer table, or a benchdnn
    descriptor such as mb1ic64ih56oc64kh3ph1.
    """
    if output and len(sources) > 1:
        raise InputError("-o takes one input; tune them together, then apply each")
    return _build(sources, Options.of_flags(**given), output, as_json, measure=True)


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("-o", "--output", metavar="OUT", required=True, help=_OUTPUT)
@options("backend", "script", *OF_INPUT, "inputs", "tolerance", "device", "target", "prior", "db")
@json_flag
def apply(source: str, output: str, as_json: bool, **given: object) -> int:
    """Build from the records, or else the prior's first choice. Measures nothing."""
    return _build([source], Options.of_flags(**given), output, as_json, measure=False)


def _build(
    inputs: Sequence[str], settings: Options, output: str | None, as_json: bool, *, measure: bool
) -> int:
    if output and is_script(Path(output)) and "backend" not in settings.typed:
        settings = settings if settings.script else replace(settings, backend="transform")
    is_whole = _is_library(output, inputs, settings, as_json)
    from tilestep.plugin.api import results_for
    from tilestep.plugin.progress import showing_stages

    with showing_stages():
        divides = output.lower().endswith(".onnx") if output else None
        results = results_for(inputs, settings, is_whole=is_whole, measure=measure, divides=divides)
        _finish(results, settings, output, as_json)
    return INTERRUPTED if results[0].interrupted else 0


def _is_library(
    output: str | None, inputs: Sequence[str], settings: Options, as_json: bool
) -> bool | None:
    if output is None:
        return None
    if settings.weights == "external":
        from tilestep.plugin.external_weights import check_library

        check_library(Path(output), settings)
    if output == "-":
        if as_json:
            raise InputError("--json and -o - would both write to standard output")
        return False
    # A module may be lowered in place, as mlir-opt allows.
    others = [name for name in inputs if not name.lower().endswith(_MODULES)]
    if is_script(Path(output)):
        others = list(inputs)
        if settings.api or settings.backend in ("mlir", "tvm"):
            raise InputError(f"{output}: a transform script needs --backend transform, on a CPU")
    check_output(Path(output), suffixes_for(Path(output), settings.api), [*others, *settings.files])
    if settings.api:
        return not output.lower().endswith(_MODULES)
    is_library = output.lower().endswith((".so", ".onnx"))
    from tilestep.plugin.targets import ONLY_LIBRARIES, for_each_target, target_for

    widest, *narrower = for_each_target(settings)
    if is_library:
        from tilestep.passes.mlir.library.link import c_compiler

        c_compiler(None if settings.cluster else target_for(widest).isa.architecture)
    elif narrower:
        raise InputError(ONLY_LIBRARIES)
    return None if output.lower().endswith(".py") else is_library


def _finish(results: list["Result"], settings: Options, output: str | None, as_json: bool) -> None:
    from tilestep.plugin.result import JSON_VERSION

    if output == "-":
        sys.stdout.write(results[0].ir)
        for skipped in results[0].skipped:
            warnings.warn(str(skipped), stacklevel=1)
        return
    if output:
        results[0].save(output)
    if as_json:
        head = {"format": JSON_VERSION, "cpu": results[0].target.key, "threads": settings.threads}
        head |= {"device": settings.device, "output": output, "interrupted": results[0].interrupted}
        print_json(**head, inputs=[result.as_json() for result in results])
    else:
        for result in results:
            for each in (result, *result.narrower):
                if result.narrower:
                    print(f"for {each.target.isa.variant}, ", end="")
                _print_result(each)


def _print_result(result: "Result") -> None:
    from tilestep.plugin.progress import duration, print_table, tally

    rows = [
        [
            layer.problem,
            str(layer.count),
            duration(layer.seconds),
            "-" if layer.gflops is None else f"{layer.gflops:.1f}",
            "-" if layer.share_of_peak is None else f"{layer.share_of_peak:.0%}",
            "-" if layer.error is None else f"{layer.error:.0e}",
            str(layer.trials),
            layer.schedule
            + ("" if layer.origin == "measured" else f"  [{layer.origin}]")
            + (f"  [{layer.layout}]" if layer.layout else ""),
        ]
        for layer in result.layers
    ]
    print(f"{result.name}:" if rows else f"{result.name}: no convolution to tune")
    if rows:
        headings = ["layer", "count", "time", "GFLOP/s", "of peak", "error", "trials", "schedule"]
        print_table(headings, rows, left=("layer", "schedule"))
    if result.seconds is not None and sum(layer.count for layer in result.layers) > 1:
        print(f"total of these layers: {duration(result.seconds)}")
    if result.moves:
        print(f"tuned as a whole: {tally(result.moves)}")
    for skipped in result.skipped:
        print(skipped)
    for shapes in result.chosen_shapes:
        named = ",".join(f"{name}={'x'.join(map(str, sizes))}" for name, sizes in shapes.items())
        print(f"tuned for the typical sizes {named}; it takes any others too")
    if result.precisions:
        print(result.precisions)
    if proof := result.proof:
        timing = f"{duration(proof.seconds)} a call at {proof.timed_at}, " if proof.seconds else ""
        print(f"whole module: {timing}{proof}")
