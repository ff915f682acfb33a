"""`--weights external`: what it goes with, and the file that it writes."""

import warnings
from dataclasses import replace
from pathlib import Path

from tilestep.passes.graph.late import ExternalWeights
from tilestep.passes.loader.safetensors import SUFFIX, encoded, is_own
from tilestep.passes.mlir.source import Source
from tilestep.plugin import files
from tilestep.plugin.options import Options
from tilestep.schedules.errors import InputError

_NOTABLE_BYTES = 1 << 12  # a smaller tensor is more likely a shape or a scale than a weight


def refusal_of_external(options: Options) -> str | None:
    """The option that needs the weights built in, if there is one."""
    if options.api:
        return f"--device {options.device}"
    if options.tolerance:
        return "--tolerance, which holds for one set of weights"
    return "--precision bf16" if options.precision == "bf16" else None


def checked(options: Options, source: Source) -> Options:
    """The options without this one, which the source has taken up."""
    if options.weights != "external":
        return options
    if (external := source.external) is None:
        raise InputError(f"{source.name}: --weights external is for ONNX, whose weights have names")
    if other := refusal_of_external(options):
        raise InputError(f"--weights external cannot go with {other}")
    large = {name for name, x in external.tensors.items() if x.nbytes > _NOTABLE_BYTES}
    if built_in := sorted(large - external.replaceable):
        warnings.warn(
            f"{source.name}: weights that are quantised, in f64 or not finite stay built in and "
            f"cannot be replaced; it has {len(built_in)}, such as {built_in[0]!r}",
            stacklevel=1,
        )
    return replace(options, weights=Options.weights, typed=options.typed - {"weights"})


def refuse_module(options: Options) -> None:
    if options.weights == "external":
        raise InputError("--weights external is for a library; write .so or .onnx")


def check_library(path: Path, options: Options) -> None:
    if path.suffix.lower() not in (".so", ".onnx"):
        refuse_module(options)
    check_replaceable(path.with_suffix(SUFFIX))


def check_replaceable(path: Path) -> None:
    """A model's checkpoint often lies under the very same name."""
    if path.is_file():
        with path.open("rb") as file:
            if not is_own(file.read(256)):
                raise InputError(
                    f"{path}: tilestep did not write this file, so it does not replace it; "
                    "move it away, or name another output"
                )


def write(path: Path, external: ExternalWeights) -> None:
    files.check_output(path, (SUFFIX,))
    check_replaceable(path)
    files.write_atomically(path, encoded(external.tensors, external.structure))


def write_beside(library: Path, external: ExternalWeights | None) -> None:
    if external:
        write(library.with_suffix(SUFFIX), external)
