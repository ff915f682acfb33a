"""The `tilestep` command. Heavy imports wait inside the commands, so that help is instant."""

import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

import click

from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError, TilestepError

if TYPE_CHECKING:
    from tilestep.plugin.result import Result

_Command = TypeVar("_Command", bound=Callable[..., Any])
INTERRUPTED = 130

_db = click.option(
    "--db", metavar="FILE", help="Record store. [default: $TILESTEP_DB, else the user's cache]"
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def _code_options(command: _Command) -> _Command:
    for option in (
        _json,
        _db,
        click.option(
            "--weights",
            metavar="constant|argument",
            help="Of a table or descriptor. [default: constant]",
        ),
        click.option(
            "--layout", metavar="nhwc|nchw", help="Of a table or descriptor. [default: nhwc]"
        ),
        click.option(
            "--shape",
            "shapes",
            multiple=True,
            metavar="[NAME=]1x3x224x224",
            help="Typical sizes of dynamic inputs; may be repeated.",
        ),
        click.option(
            "--algorithms",
            metavar="direct,winograd,strassen",
            help="Algorithms to choose from. [default: all]",
        ),
        click.option(
            "--threads", metavar="N|all", help="Threads of the generated code. [default: 1]"
        ),
    ):
        command = option(command)
    return command


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="tilestep")
def tilestep() -> None:
    """Tune the convolutions of MLIR modules and ONNX models for this CPU."""


@tilestep.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="OUT", help="A .mlir module, or a .so with its C header.")
@click.option(
    "--time", metavar="90s", help="Search budget of the whole run. [default: 10s a convolution]"
)
@click.option(
    "--trials", metavar="N", help="Candidates for each convolution, recorded ones included."
)
@click.option("--strategy", metavar="NAME", help="How to search. [default: sequential]")
@click.option(
    "--backend", metavar="NAME", help="The compiler that builds candidates. [default: mlir]"
)
@click.option("--seed", metavar="N", help="Of the search. [default: 0]")
@_code_options
def tune(inputs: tuple[str, ...], output: str | None, as_json: bool, **given: Any) -> int:
    """Search for the fastest schedule of each convolution.

    INPUT is .mlir, .mlirbc, - for standard input, .onnx, a .csv layer table, or a benchdnn
    descriptor such as mb1ic64ih56oc64kh3ph1.
    """
    options = Options.of(**given)
    if output and len(inputs) > 1:
        raise InputError("-o takes one input; tune them together, then apply each")
    native = _is_library(output, as_json)
    from tilestep.plugin.api import tune_all

    results = tune_all(inputs, options, native)
    _finish(results, options, output, as_json)
    return INTERRUPTED if results[0].interrupted else 0


@tilestep.command()
@click.argument("source", metavar="INPUT")
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    required=True,
    help="A .mlir module, or a .so with its C header.",
)
@_code_options
def apply(source: str, output: str, as_json: bool, **given: Any) -> None:
    """Build from the records, or else the best first guess. Measures nothing."""
    options, native = Options.of(**given), _is_library(output, as_json)
    from tilestep.plugin.api import apply_one

    _finish([apply_one(source, options, native)], options, output, as_json)


def _is_library(output: str | None, as_json: bool) -> bool | None:
    if output is None:
        return None
    if output == "-":
        if as_json:
            raise InputError("--json and -o - would both write to standard output")
        return False
    from tilestep.plugin.files import check_output

    check_output(Path(output))
    is_library = output.lower().endswith(".so")
    if is_library:
        from tilestep.passes.mlir.library.link import c_compiler

        c_compiler()
    return is_library


def _finish(results: list["Result"], options: Options, output: str | None, as_json: bool) -> None:
    from tilestep.passes.mlir.host import host_target
    from tilestep.plugin.progress import print_result
    from tilestep.plugin.result import JSON_VERSION

    if output == "-":
        sys.stdout.write(results[0].ir)
        for skipped in results[0].skipped:
            warnings.warn(str(skipped), stacklevel=1)
        return
    if output:
        results[0].save(output)
    if as_json:
        head = {"format": JSON_VERSION, "cpu": host_target().key, "threads": options.threads}
        head |= {"output": output, "interrupted": results[0].interrupted}
        print(json.dumps(head | {"inputs": [result.as_json() for result in results]}, indent=2))
    else:
        for result in results:
            print_result(result)


@tilestep.group()
def db() -> None:
    """Look into the record store, and move records between stores."""


@db.command("list")
@_db
@_json
def list_records(db: str | None, as_json: bool) -> None:
    """Show each recorded problem with its best schedule."""
    from tilestep.plugin import records

    records.print_summary(Options.of(db=db).store_path, as_json)


@db.command()
@_db
@click.option("-o", "--output", metavar="FILE", help="[default: standard output]")
def export(db: str | None, output: str | None) -> None:
    """Print every trial as JSON Lines."""
    from tilestep.plugin import records

    records.export(
        Options.of(db=db).store_path, Path(output) if output not in (None, "-") else None
    )


@db.command("import")
@click.argument("file", type=click.File("rb"), default="-")
@_db
def import_records(file: BinaryIO, db: str | None) -> None:
    """Add the trials of an export. A bad line adds none of them."""
    from tilestep.plugin import records

    added, total = records.import_lines(Options.of(db=db).store_path, file.read(), file.name)
    print(f"imported {added} of {total} trials; the store had the other {total - added}")


@tilestep.command("plugin-path")
@click.option(
    "--mlir-opt", metavar="PATH", help="The tool to build for. [default: the bundled one]"
)
@click.option("--tool", is_flag=True, help="Print the path of the bundled mlir-opt instead.")
def plugin_path(mlir_opt: str | None, tool: bool) -> None:
    """Print the pass plugin for an mlir-opt. It is built on first use."""
    from tilestep.plugin.mlir_opt import build

    print(build.bundled_tool() if tool else build.plugin_path(mlir_opt))


@tilestep.command()
def doctor() -> None:
    """Show the CPU, the toolchain and the measured peak, and run a tiny tune."""
    from tilestep.plugin.doctor import examine

    examine()


def run(command: click.Command, name: str) -> None:
    """Every expected failure ends in one line on standard error, and its exit status."""

    def say(kind: str, message: object) -> None:
        print(f"{name}: {kind}: {message}", file=sys.stderr)

    warnings.showwarning = lambda message, *_, **__: say("warning", message)
    try:
        status = command.main(prog_name=name, standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = 2
    except click.ClickException as error:
        say("error", " ".join(error.format_message().split()))
        status = 2
    except (TilestepError, OSError, MemoryError) as error:
        say("error", " ".join(str(error).split()) or "out of memory")
        status = 2 if isinstance(error, InputError) else 1
    except (click.Abort, KeyboardInterrupt):
        status = INTERRUPTED
    sys.exit(status)


def main() -> None:
    run(tilestep, "tilestep")
