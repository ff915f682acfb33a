"""The `tilestep` command."""

import atexit
import gc
import sys
import warnings
from pathlib import Path

import click

from tilestep.plugin.commands import analysis, devices, machines, profile, records, tuning, weights
from tilestep.plugin.commands.shared import INTERRUPTED, PATH
from tilestep.plugin.unused_options import warn_ignored
from tilestep.schedules.errors import InputError, TilestepError

_OBJECTS_A_COLLECTION = 500_000


@click.group(
    commands=[
        *(tuning.tune, tuning.apply, profile.profile, records.db, records.train),
        *(analysis.compare, analysis.report, analysis.scale, analysis.study, devices.devices),
        *(machines.codesign, machines.place, weights.weights),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="tilestep")
def tilestep() -> None:
    """Tune the convolutions of MLIR modules and ONNX models for a CPU or a GPU."""


@tilestep.command("plugin-path")
@click.option(
    "--mlir-opt", metavar="PATH", help="The tool to build for. [default: the bundled one]"
)
@click.option("--tool", is_flag=True, help="Print the path of the bundled mlir-opt instead.")
def plugin_path(mlir_opt: str | None, tool: bool) -> None:
    """Print the pass plugin for an mlir-opt. It is built on first use."""
    from tilestep.plugin.pipelines.mlir_opt import build

    if tool and mlir_opt:
        warn_ignored("mlir_opt", "--tool prints the bundled one")
    print(build.bundled_tool() if tool else build.plugin_path(mlir_opt))


@tilestep.command()
@click.option(
    "--machine",
    type=PATH,
    metavar="FILE.toml",
    help="Also measure this machine, and write its file for `codesign` and `place`.",
)
def doctor(machine: Path | None) -> None:
    """Show the CPU, the toolchain and the measured peak, and run a tiny tune."""
    from tilestep.plugin.commands.doctor import examine

    examine(machine)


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
    # Most objects are those of the imports, in which a collection finds nothing.
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    atexit.register(gc.freeze)
    run(tilestep, "tilestep")
