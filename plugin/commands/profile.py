"""`profile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tilestep.passes.measure import busy
from tilestep.plugin.commands.shared import OF_INPUT, json_flag, options, print_json
from tilestep.plugin.files import WHOLE_SUFFIXES
from tilestep.plugin.options import Options, parse_duration
from tilestep.plugin.unused_options import ignoring
from tilestep.schedules.errors import InputError

if TYPE_CHECKING:
    from tilestep.passes.loader.model import Model
    from tilestep.passes.loader.profile import OpTime
    from tilestep.passes.loader.signature import Parameter
    from tilestep.schedules.elements import Array


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--inputs", metavar="FILE.npz", help="Arrays to run on, by input name.")
@click.option("--function", metavar="NAME", help="The function to run, if there are several.")
@click.option("--time", default="1s", metavar="1s", help="How long to run. [default: 1s]")
@click.option("--each", is_flag=True, help="List every op in order, not equal kernels together.")
@options(*OF_INPUT, "device", "prior", "db")
@json_flag
def profile(
    source: str,
    inputs: str | None,
    function: str | None,
    time: str,
    each: bool,
    as_json: bool,
    **given: object,
) -> None:
    """Show the time of each op of a library, or of a model as `apply` would build it."""
    settings, seconds = Options.of_flags(**given), parse_duration(time)
    model = _model_of(source, settings)
    name = function or (next(iter(model.functions)) if len(model.functions) == 1 else "main")
    if name not in model.functions:
        raise InputError(f"choose a function with --function: {', '.join(model.functions)}")
    arrays = _arrays_for(model[name].inputs, settings.shapes, inputs)
    try:
        with busy.watched():
            times = model[name].profile(*arrays, seconds=seconds)
    except TypeError as error:
        raise InputError(str(error)) from None
    if not (settings.api or source.lower().endswith(".tsgpu")):  # a GPU's caller is meant to wait
        busy.warn_if_busy(busy.waited_share())
    if as_json:
        total = sum(op.seconds for op in times)
        print_json(format=1, threads=model.threads, seconds=total, ops=times)
    else:
        _print(times, each)


def _model_of(source: str, settings: Options) -> "Model":
    if source.lower().endswith(WHOLE_SUFFIXES):
        from tilestep.passes.loader.opening import load

        unused = "algorithms", "precision", "layout", "weights", "prior", "db"
        ignoring(settings, unused, "a library is already built")
        threads = settings.threads if "threads" in settings.typed else None
        return load(source, threads, device=settings.device if settings.api else None)
    from tilestep.plugin.api import results_for

    return results_for([source], settings, is_whole=True, measure=False)[0].compile()


def _arrays_for(
    parameters: Sequence["Parameter"], shapes: Sequence[str], file: str | None
) -> list["Array"]:
    """Those that the file lacks are noise."""
    from tilestep.plugin.sample_files import noise_for, read_arrays

    given = read_arrays(Path(file)) if file else {}
    if strangers := set(given) - {p.name for p in parameters}:
        names = ", ".join(p.name for p in parameters)
        raise InputError(f"{file}: {min(strangers)!r} is none of the inputs ({names})")
    for parameter, shape in zip(parameters, _shapes_for(parameters, shapes), strict=True):
        if parameter.name not in given:
            if None in shape:
                raise InputError(f"{parameter.name} is {parameter}; give --shape or --inputs")
            given[parameter.name] = noise_for(parameter, [size or 0 for size in shape])
    return [given[p.name] for p in parameters]


def _shapes_for(
    parameters: Sequence["Parameter"], shapes: Sequence[str]
) -> Sequence[tuple[int | None, ...]]:
    """By the first --shape. An input that it leaves out follows one that is declared alike."""
    declared = [p.shape for p in parameters]
    if not shapes:
        return declared
    from tilestep.passes.mlir.reader.shapes import parse_shapes, typical_sizes

    try:
        named = typical_sizes(declared, [p.name for p in parameters], parse_shapes(shapes[0]))
    except LookupError as mismatch:
        raise InputError(f"--shape {shapes[0]}: {mismatch.args[0]}") from None
    pairs = list(zip(declared, named, strict=True))
    alike = {own: sizes for own, sizes in reversed(pairs) if None not in sizes}
    return [alike.get(own, sizes) if sizes == own else sizes for own, sizes in pairs]


def _print(times: Sequence["OpTime"], each: bool) -> None:
    from tilestep.plugin.progress import duration, print_table

    alike: dict[object, list[OpTime]] = {}
    for position, op in enumerate(times):
        alike.setdefault(position if each else op.kernel, []).append(op)
    groups = list(alike.values())
    if not each:
        groups.sort(key=lambda ops: -sum(op.seconds for op in ops))
    rows = []
    for ops in groups:
        seconds, share = sum(op.seconds for op in ops), sum(op.share for op in ops)
        rows.append([ops[0].kernel, str(len(ops)), duration(seconds), f"{share:.1%}", ops[0].name])
    print_table(["kernel", "count", "time", "share", "first op"], rows, left=("kernel", "first op"))
    print(f"total: {duration(sum(op.seconds for op in times))}")
