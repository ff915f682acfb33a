"""Which options apply to which kind of input."""

from mlir import ir

from tilestep.passes.mlir.reader.shapes import public_functions, specialise
from tilestep.passes.mlir.source import Source
from tilestep.plugin import external_weights
from tilestep.plugin.options import Options
from tilestep.plugin.unused_options import ignoring


def applicable(options: Options, source: Source) -> Options:
    """Without those that this input cannot use. Each of them gets a warning."""
    name, options = source.name, external_weights.checked(options, source)
    if options.backend == "tvm" and options.algorithms != ("direct",):
        options = ignoring(options, ["algorithms"], "the TVM backend has the direct one alone")
    if options.backend == "tvm":
        options = ignoring(options, ["precision"], "the TVM backend has f32 alone")
    if options.api:
        options = ignoring(options, ["threads", "prior"], "it is for a CPU")
    if source.counts:
        return ignoring(options, ["shapes"], f"{name} gives all of its layers' sizes itself")
    for option in ("layout", "weights"):
        reason = f"it is for tables and descriptors, and {name} has its own {option}"
        options = ignoring(options, [option], reason)
    if options.shapes and not _has_dynamic_input(source):
        with source.module.context:
            specialise(source.module, options.shapes, source.input_names)  # refuses a misfit
        options = ignoring(options, ["shapes"], f"no input of {name} has a dynamic size")
    return options


def _has_dynamic_input(source: Source) -> bool:
    kinds = (kind for function in public_functions(source.module) for kind in function.type.inputs)
    return any(isinstance(kind, ir.ShapedType) and not kind.has_static_shape for kind in kinds)
