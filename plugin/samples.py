"""Fits the user's samples to a source's functions, and finds the sizes that those are tuned for."""

from collections.abc import Iterator, Sequence

from mlir import ir
from mlir.dialects import func

from tilestep.passes.check.calls import CheckedCall
from tilestep.passes.loader.signature import Function, Parameter
from tilestep.passes.mlir.library.program import signatures
from tilestep.passes.mlir.reader.dimensions import Dimensions
from tilestep.passes.mlir.reader.shapes import TYPICAL, declared_shapes, named_shapes, tune_for
from tilestep.passes.mlir.reader.typical import USUAL_SIDES, Sides, settle, shapes_of, text_of
from tilestep.passes.mlir.source import Source
from tilestep.plugin.options import Options
from tilestep.plugin.sample_files import Sample
from tilestep.plugin.unused_options import warn_ignored
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError


def with_samples(source: Source, options: Options) -> Source:
    """Refuses those that do not fit. Without `--shape`, the first gives the sizes to tune for."""
    if options.inputs and source.counts:
        warn_ignored("inputs", f"the layers of {source.name} are not run as a whole")
    elif calls := calls_on(source, options.inputs):
        with source.module.context:
            dimensions = Dimensions(source.module, {})
            for call in reversed(calls):
                body = _bodies(source, call.function)[0]
                try:
                    settle(body, dimensions, call.shapes)
                except InputError as error:
                    cause = str(error).removeprefix("--shape ")
                    raise InputError(f"{call.sample}: {source.name} cannot take {cause}") from None
                if not options.shapes and call.shapes != declared_shapes(body):
                    tune_for(source.module, body, [call.shapes])
    return source


def functions_of(source: Source) -> list[Function]:
    with source.module.context, ir.Location.unknown():
        return signatures(source.module, source)


def calls_on(source: Source, samples: Sequence[Sample]) -> list[CheckedCall]:
    """Each sample goes to every function that it fits, of which there must be one."""
    calls: list[CheckedCall] = []
    for sample in samples:
        own, misfits = [], []
        for function in functions_of(source):
            try:
                own.append(CheckedCall(function.name, _fitted(sample, function), sample.name))
            except LookupError as misfit:
                misfits.append(misfit.args[0])
        if not own:
            raise InputError(f"{sample.name} does not fit {source.name}: {misfits[0]}")
        calls += own
    return calls


def settled_shapes(
    source: Source, name: str, batch: int = 1, sides: Sides = USUAL_SIDES
) -> Iterator[list[tuple[int, ...]]]:
    """Of a function's inputs: for each named shape, and then with none named."""
    with source.module.context:
        dimensions, bodies = Dimensions(source.module, {}), _bodies(source, name)
        variants = {tuple(named_shapes(body)): body for body in bodies}
        variants.setdefault(tuple(declared_shapes(bodies[0])), bodies[0])
    for shapes, body in variants.items():
        with source.module.context:
            settled = shapes_of(body, settle(body, dimensions, shapes, batch, sides))
        yield settled


def _bodies(source: Source, name: str) -> list[func.FuncOp]:
    """With several named shapes, a function only passes its arguments on to a copy for each."""
    ops = source.module.regions[0].blocks[0].operations
    functions = {op.name.value: op for op in ops if isinstance(op, func.FuncOp)}
    copies = [functions[own] for own in functions if own.startswith(f"{name}_sized")]
    return [each for each in copies if TYPICAL in each.attributes] or [functions[name]]


def _fitted(sample: Sample, function: Function) -> dict[str, Array]:
    names = [parameter.name for parameter in function.inputs]
    if strangers := [name for name in sample.arrays if name not in names]:
        raise LookupError(f"{strangers[0]!r} is none of the inputs ({', '.join(names[:8])})")
    if missing := [name for name in names if name not in sample.arrays]:
        raise LookupError(f"it lacks the input {missing[0]!r}")
    return {p.name: _as_parameter(sample.arrays[p.name], p) for p in function.inputs}


def _as_parameter(array: Array, parameter: Parameter) -> Array:
    dtype = parameter.dtype
    if parameter.type == "bf16" and array.dtype == "V2":  # as numpy.savez stores it
        array = array.view(dtype)
    if array.dtype.name != dtype.name:
        raise LookupError(f"{parameter.name!r} must be {dtype}, not {array.dtype}")
    fits = (size in (None, n) for size, n in zip(parameter.shape, array.shape, strict=False))
    if array.ndim != len(parameter.shape) or not all(fits):
        actual = text_of(array.shape) or "a scalar"
        raise LookupError(f"{parameter.name!r} must be {parameter}, not {actual}")
    return array.astype(dtype, copy=False)
