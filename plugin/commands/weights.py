"""`weights`."""

from pathlib import Path

import click

from tilestep.plugin.commands.shared import PATH
from tilestep.schedules.errors import InputError


@click.command()
@click.argument("model", metavar="MODEL.onnx", type=PATH)
@click.option("-o", "--output", metavar="FILE.safetensors", required=True, type=PATH)
def weights(model: Path, output: Path) -> None:
    """Write a model's weights for a library that was built with `--weights external`."""
    from tilestep.passes.onnx.external import external_weights
    from tilestep.plugin.external_weights import write
    from tilestep.plugin.importers import is_onnx, onnx_file

    if not is_onnx(model):
        raise InputError(f"{model}: only an ONNX model has weights with names")
    write(output, external_weights(onnx_file(model)))
