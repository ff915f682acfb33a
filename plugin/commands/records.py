"""`db` and `train`."""

from pathlib import Path
from typing import BinaryIO

import click

from tilestep.plugin.commands.shared import PATH, json_flag, options
from tilestep.plugin.options import Options


@click.group()
def db() -> None:
    """Look into the record store, and move records between stores."""


@db.command("list")
@options("db")
@json_flag
def list_records(db: str | None, as_json: bool) -> None:
    """Show each recorded problem with its best schedule."""
    from tilestep.plugin import records

    records.print_summary(Options.of(db=db), as_json)


@db.command()
@options("db")
@click.option("-o", "--output", metavar="FILE", help="[default: standard output]")
def export(db: str | None, output: str | None) -> None:
    """Print every trial as JSON Lines."""
    from tilestep.plugin import records

    records.export(Options.of(db=db), Path(output) if output not in (None, "-") else None)


@db.command("import")
@click.argument("file", type=click.File("rb"), default="-")
@options("db")
def import_records(file: BinaryIO, db: str | None) -> None:
    """Add the trials of an export. A bad line adds none of them."""
    from tilestep.plugin import records

    added, total = records.import_lines(Options.of(db=db).store_path, file, file.name)
    print(f"imported {added} of {total} trials; the store had the other {total - added}")


@click.command()
@options("db")
@click.option("-o", "--output", type=PATH, metavar="FILE", help="[default: beside the store]")
def train(db: str | None, output: Path | None) -> None:
    """Refine the prior on the store's records, so that `apply` and new searches suit them."""
    from tilestep.plugin.train import train_prior

    train_prior(Options.of(db=db), output)
