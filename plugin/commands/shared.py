"""The options that several commands take."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

_Command = TypeVar("_Command", bound=Callable[..., object])
INTERRUPTED = 130

# For each: the name of its value, and its help.
_OPTIONS = {
    "time": ("90s", "Search budget of the whole run. [default: it stops by itself]"),
    "trials": ("N", "Candidates for each convolution, recorded ones included."),
    "strategy": ("NAME", "How to search. [default: stepwise]"),
    "backend": ("mlir|tvm|transform", "The compiler that builds candidates. [default: mlir]"),
    "script": ("FILE", "A transform script of your own, whose open choices are searched."),
    "device": ("cpu|cuda|opencl|vulkan[:N]", "Where the code runs. [default: cpu]"),
    "cluster": ("ADDRESS|local", "A Dask scheduler whose workers measure."),
    "seed": ("N", "Of the search. [default: 0]"),
    "threads": ("N|all", "Threads of the generated code. [default: 1]"),
    "algorithms": (
        "NAME,...",
        "Algorithms to choose from, or all. [default: direct,winograd,paired,dot,dot_winograd]",
    ),
    "precision": (
        "f32|bf16|int16|int8",
        "What an f32 model's dense layers multiply in. [default: f32]",
    ),
    "tolerance": ("1e-2", "With --inputs, the fastest precisions that keep the outputs within it."),
    "target": (
        "CPU,...",
        "CPU, instruction set or CUDA chip to build for; a .so may have several. [default: native]",
    ),
    "prior": (
        "FILE|none",
        "What ranks untried schedules. [default: the store's, else the shipped]",
    ),
    "shape": ("[NAME=]1x3x224x224", "Typical sizes of dynamic inputs; may be repeated."),
    "inputs": ("FILE.npz", "A real sample to check on, by input name; may be repeated."),
    "layout": ("nhwc|nchw", "Of a table or descriptor. [default: nhwc]"),
    "weights": (
        "constant|argument|external",
        "A table's may be arguments, and an ONNX model's a file. [default: constant]",
    ),
    "db": ("FILE", "Record store. [default: $TILESTEP_DB, else the user's cache]"),
}
OF_INPUT = "threads", "algorithms", "precision", "shape", "layout", "weights"

PATH = click.Path(path_type=Path)
page_flag = click.option("-o", "--output", type=PATH, metavar="FILE.html", help="A page of plots.")
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")


def print_json(**fields: object) -> None:
    """They may hold dataclasses."""
    print(json.dumps(fields, indent=2, default=vars))


def is_typed(name: str) -> bool:
    """Whether the running command was given this option."""
    source = click.get_current_context().get_parameter_source(name)
    return source == click.core.ParameterSource.COMMANDLINE


def options(*names: str) -> Callable[[_Command], _Command]:
    """Their values are for `Options.of_flags`."""

    def decorate(command: _Command) -> _Command:
        for name in reversed(names):
            (metavar, text), is_many = _OPTIONS[name], name in ("shape", "target", "inputs")
            declared = f"--{name}", "shapes" if name == "shape" else name
            command = click.option(*declared, metavar=metavar, help=text, multiple=is_many)(command)
        return command

    return decorate
