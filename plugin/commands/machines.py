"""`codesign` and `place`."""

from pathlib import Path

import click

from tilestep.plugin.commands.shared import (
    OF_INPUT,
    PATH,
    json_flag,
    options,
    page_flag,
    print_json,
)
from tilestep.plugin.options import Options


@click.command()
@click.argument("source", metavar="INPUT")
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=A,B",
    help="isa, fma, cores, l1, l2, l3, bandwidth or clock, with values; may be repeated.",
)
@click.option("--machine", type=PATH, metavar="FILE.toml", help="[default: this machine]")
@click.option(
    "--most",
    type=click.IntRange(2, 1000),
    default=48,
    metavar="N",
    help="Machines to simulate; of a larger sweep, the optimiser chooses them. [default: 48]",
)
@page_flag
@options(*OF_INPUT[1:], "prior", "db")
@json_flag
def codesign(
    source: str,
    vary: tuple[str, ...],
    machine: Path | None,
    most: int,
    output: Path | None,
    as_json: bool,
    **given: object,
) -> None:
    """Tune a model again for each simulated machine of a sweep."""
    from tilestep.plugin.files import check_output
    from tilestep.plugin.machines.settings import read_sweep

    settings, sweep = Options.of_flags(**given), read_sweep(vary)
    if output:
        check_output(output, (".html", ".htm"), [source, *settings.files, *filter(None, [machine])])
    from tilestep.plugin.machines.codesign import codesign as simulate
    from tilestep.plugin.reports.codesign import print_outcomes, write_codesign_page

    outcomes, swept = simulate(source, sweep, machine, most, settings)
    if output:
        write_codesign_page(output, source, outcomes, swept)
    if as_json:
        print_json(format=1, input=source, simulated=True, swept=swept, machines=outcomes)
    else:
        print_outcomes(source, outcomes, swept)


@click.command()
@click.argument("source", metavar="INPUT")
@click.option("--machine", type=PATH, metavar="FILE.toml", required=True, help="The devices.")
@click.option(
    "--objective",
    type=click.Choice(["latency", "pipeline"], case_sensitive=False),
    default="latency",
    help="The time of one input, or that of the slowest stage. [default: latency]",
)
@click.option("-o", "--output", type=PATH, metavar="FOLDER", help="For the parts and the plan.")
@options(*OF_INPUT[1:4], "prior", "db")
@json_flag
def place(
    source: str, machine: Path, objective: str, output: Path | None, as_json: bool, **given: object
) -> None:
    """Divide a model among the devices of a machine file."""
    settings = Options.of_flags(**given)
    from tilestep.plugin.machines.place import place as divide
    from tilestep.plugin.reports.placement import print_plan

    plan = divide(source, machine, objective, output, settings)
    if as_json:
        print_json(**vars(plan))
    else:
        print_plan(plan)
