"""Runs a whole program beside the stock lowering of its source. This happens in the worker."""

from dataclasses import dataclass
from math import prod, sqrt

import numpy as np

from tilestep.passes.built import Built
from tilestep.passes.loader.model import Model
from tilestep.passes.loader.signature import Parameter
from tilestep.passes.measure.buffers import random_values
from tilestep.passes.measure.timing import alternate, timer_of
from tilestep.schedules.conv.reference import relative_error
from tilestep.schedules.elements import Array, dtype_of, is_float

# For each function, the sets of input shapes to try.
Cases = list[tuple[str, list[tuple[int, ...]]]]


@dataclass(frozen=True)
class Comparison:
    float_error: float
    integers_match: bool
    is_all_nan: bool
    seconds: float | None


def run_cases(program: Built, cases: Cases) -> list[list[Array]]:
    model = program.load()
    return [_outputs(model, name, shapes) for name, shapes in cases]


def compare(program: Built, cases: Cases, expected: list[list[Array]], timed: bool) -> Comparison:
    model = program.load()
    floats, integers_match = [0.0], True
    for (name, shapes), wanted in zip(cases, expected, strict=True):
        for actual, right in zip(_outputs(model, name, shapes), wanted, strict=True):
            error = relative_error(actual, right) if actual.shape == right.shape else float("inf")
            if actual.dtype.kind in "iub":
                integers_match &= error == 0
            else:
                floats.append(error)
    seconds = None
    if timed and len(model.functions) == 1:
        name, shapes = cases[0]
        inputs = _inputs(model[name].inputs, shapes)
        (seconds,) = alternate([timer_of(lambda: model(*inputs))], 0.2)
    is_all_nan = any(array.size and (array != array).all() for each in expected for array in each)
    return Comparison(max(floats), integers_match, is_all_nan, seconds)


def _outputs(model: Model, name: str, shapes: list[tuple[int, ...]]) -> list[Array]:
    function = model[name]
    inputs = _inputs(function.inputs, shapes)
    results = function(*inputs)
    returned = [] if results is None else list(results) if isinstance(results, tuple) else [results]
    in_place = [a for a, p in zip(inputs, function.inputs, strict=True) if p.kind == "memref"]
    return [np.array(array) for array in returned + in_place]


def _inputs(parameters: tuple[Parameter, ...], shapes: list[tuple[int, ...]]) -> list[Array]:
    """Scaled so that weights passed as arguments keep a network finite, with positive variances."""
    rng, inputs = np.random.default_rng(0), []
    for position, (parameter, shape) in enumerate(zip(parameters, shapes, strict=True)):
        dtype = dtype_of(parameter.type)
        if is_float(parameter.type):
            values = random_values(rng, shape, "f64")
            if len(shape) < 2:
                values = 0.75 + values / 4
            elif position:
                values *= sqrt(3 / max(1, prod(shape[1:])))
        elif dtype.itemsize < 4:
            values = random_values(rng, shape, parameter.type)
        else:
            values = rng.integers(0, 2, shape)  # it may be used as an index
        inputs.append(np.array(values, dtype))
    return inputs
