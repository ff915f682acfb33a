"""`compare`, `report`, `scale` and `study`."""

from pathlib import Path

import click

from tilestep.plugin.commands.shared import (
    OF_INPUT,
    PATH,
    is_typed,
    json_flag,
    options,
    page_flag,
    print_json,
)
from tilestep.plugin.options import Options
from tilestep.plugin.unused_options import ignoring, warn_ignored


@click.command()
@click.argument("source", metavar="INPUT")
@click.option(
    "--metaschedule-trials",
    type=click.IntRange(0),
    default=64,
    metavar="N",
    help="For each convolution, over a second each; 0 leaves it out. [default: 64]",
)
@options("time", "trials", "strategy", "seed", *OF_INPUT, "device")
@click.option("--db", hidden=True)
@json_flag
def compare(source: str, metaschedule_trials: int, as_json: bool, **given: object) -> None:
    """Race each convolution against TVM, MetaSchedule, ONNX Runtime and the untuned code.

    On a GPU the rivals are the untuned kernel and one with a thread for each output.
    Every search starts from nothing, so that its tuning time is whole.
    """
    settings = ignoring(Options.of_flags(**given), ["db"], "each search starts from an empty store")
    from tilestep.plugin.reports import compare

    comparisons = compare.compare(source, settings, metaschedule_trials)
    if as_json:
        print_json(format=1, layers=comparisons)
    else:
        compare.print_comparisons(comparisons)


@click.command()
@click.argument("inputs", metavar="[INPUT]...", nargs=-1)
@click.option("-o", "--output", type=PATH, metavar="FILE.html", required=True)
@options("backend", "device", "target", *OF_INPUT, "tolerance", "prior", "db")
def report(inputs: tuple[str, ...], output: Path, **given: object) -> None:
    """Show what was tried and why each winner won, for the inputs or else the whole store."""
    settings = Options.of_flags(**given)
    if not inputs:
        selecting = "backend", "device", "target", "threads", "shapes", "layout", "weights"
        settings = ignoring(settings, selecting, "with no input the report shows the whole store")
    from tilestep.plugin.reports.report import write_report

    write_report(inputs, settings, output)


@click.command()
@click.argument("source", metavar="INPUT")
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME[=1,2,4]",
    help="batch, size, channels or threads, with values; may be repeated. [default: batch]",
)
@click.option(
    "--predict",
    multiple=True,
    metavar="NAME=N,...",
    help="A point to predict; may be repeated. [default: four times the largest]",
)
@click.option("--check", is_flag=True, help="Also measure the predicted points.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.08,
    metavar="SHARE",
    help="Cross-validated error at which sampling stops. [default: 0.08]",
)
@click.option("--trials", metavar="N", help="Tune each point. [default: as `apply` would choose]")
@options(*OF_INPUT, "prior", "db")
@json_flag
def scale(
    source: str,
    vary: tuple[str, ...],
    predict: tuple[str, ...],
    check: bool,
    tolerance: float,
    as_json: bool,
    **given: object,
) -> None:
    """Fit a formula for the time of a layer, or of a model's layers together."""
    settings = Options.of_flags(**given)
    varied = {text.partition("=")[0].strip().lower() for text in vary}
    if "threads" in varied and all("threads" in text.lower() for text in predict):
        settings = ignoring(settings, ["threads"], "--vary gives the threads")
    from tilestep.plugin.reports import scale

    scaling = scale.scale(source, settings, vary, predict, tolerance, check)
    if as_json:
        print_json(**scaling.as_json())
    else:
        scale.print_scaling(scaling)


class _ReplayByDefault(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        names_a_command = args and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if names_a_command else ["replay", *args])


@click.group(cls=_ReplayByDefault)
def study() -> None:
    """Judge strategies and models on recorded spaces. Without a command, it replays."""


@study.command()
@click.argument("spaces", nargs=-1, type=PATH)
@click.option(
    "--parts",
    default="",
    metavar="A,B",
    help="Of spaces, strategies, serving, ablations, models, distances, classical, costs. "
    "[default: all]",
)
@click.option("--strategies", default="", metavar="A,B", help="[default: all of tilestep's own]")
@click.option("--trials", type=click.IntRange(1), default=30, show_default=True, help="Of a run.")
@click.option("--seeds", type=click.IntRange(1), default=20, show_default=True)
@options("prior")
@page_flag
@json_flag
def replay(
    spaces: tuple[Path, ...],
    parts: str,
    strategies: str,
    trials: int,
    seeds: int,
    prior: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Replay on these files or folders, or else on the spaces that ship with tilestep."""
    from tilestep.plugin import study

    chosen, names = (text.lower().replace(",", " ").split() for text in (parts, strategies))
    settings = Options.of_flags(prior=prior)
    for name, users in study.PARTS_USING.items():
        if chosen and is_typed(name) and not set(chosen) & set(users):
            warn_ignored(name, f"it is for the parts {', '.join(users)}")
    findings = study.study(spaces, chosen, names, settings, trials, seeds)
    study.show(findings, output, as_json, [*study.space_files(spaces), *settings.files])


@study.command()
@click.argument("source", metavar="INPUT")
@click.option("-o", "--output", type=PATH, metavar="FOLDER", required=True)
@click.option("--samples", type=click.IntRange(10), default=500, show_default=True, help="A layer.")
@options("seed", *OF_INPUT)
def record(source: str, output: Path, samples: int, **given: object) -> None:
    """Measure a large sample of each convolution's space."""
    settings = Options.of_flags(**given)
    from tilestep.plugin.study import record_spaces

    for path in record_spaces(source, settings, samples, output):
        print(path, flush=True)


@study.command()
@click.argument("source", metavar="INPUT")
@click.option("--samples", type=click.IntRange(2), default=10, show_default=True, help="A layer.")
@options("seed", *OF_INPUT[1:])
@page_flag
@json_flag
def misses(source: str, samples: int, output: Path | None, as_json: bool, **given: object) -> None:
    """Check the predicted cache misses against valgrind's cachegrind."""
    settings = Options.of_flags(**given)
    from tilestep.plugin import study

    findings = (study.check_misses(each, settings, samples) for each in [source])
    study.show(findings, output, as_json, [source, *settings.files])
