"""What a compiled MLIR module is checked against: upstream's own lowering of its source."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from math import prod, sqrt

import numpy as np
from mlir import ir

from tilestep.passes.check.calls import Case, CheckedCall, Expectations, outputs_of
from tilestep.passes.check.rule import BOUNDS, SHAKES, Bits, Runs, Verdict, judge, key_of, shaken
from tilestep.passes.loader.signature import Parameter
from tilestep.passes.measure.buffers import random_values
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.network import stock_program
from tilestep.passes.mlir.source import Source
from tilestep.passes.mlir.wide import SET_KEY, widened
from tilestep.plugin.samples import functions_of, settled_shapes
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import Array, dtype_of, is_float
from tilestep.schedules.errors import InputError, TilestepError

_NAME = "the stock lowering"
_F64_BOUND = 1e-11  # of a module that has no other float
_SMALL = 2, (37, 21, 9)  # the batch and the sides, for sizes that were never named


class StockReference:
    def __init__(self, source: Source, target: Target, bits: Bits) -> None:
        self._source, self._bits = source, bits
        self._cpu = target if target.kind == "cpu" else host_target()
        self._functions = {each.name: each for each in functions_of(source)}

    def on_noise(self) -> Expectations:
        """At each named shape, and at small sizes that were never named."""
        calls = [
            call
            for name in self._functions
            for shapes in settled_shapes(self._source, name, *_SMALL)
            for call in self.random_calls(name, shapes)
        ]
        return self.on_samples(calls)

    def on_samples(self, calls: Sequence[CheckedCall]) -> Expectations:
        model, found = stock_program(self._source, self._cpu).load(), Expectations()
        for call in calls:
            try:
                found.cases.append(Case(call, outputs_of(model, call), _NAME))
            except InputError as error:
                data = call.sample or "random inputs"
                found.gaps.append(f"not checked on {data}, which the source refuses ({error})")
        return found

    def random_calls(self, function: str, shapes: list[tuple[int, ...]]) -> Iterable[CheckedCall]:
        return [CheckedCall(function, _random_inputs(self._functions[function].inputs, shapes))]

    def judge(self, case: Case, ours: Sequence[Array]) -> tuple[Sequence[Verdict], str]:
        text = self._source.module.get_asm(large_elements_limit=0, large_resource_limit=0)
        bounds = BOUNDS if re.search(r"f(16|32)\b", text) else {"float64": _F64_BOUND}
        return judge(ours, case.outputs, self._runs(case), bounds), f"{_NAME} in f64"

    def locate(self, call: CheckedCall) -> str:
        return f"it is a result of @{call.function}, and --algorithms direct rounds least"

    def _runs(self, case: Case) -> Runs:
        call, bits = case.call, self._bits
        try:
            model = stock_program(widened(self._source, bits), self._cpu).load()
        except (ir.MLIRError, TilestepError):  # then only its inputs can be shaken
            model = stock_program(self._source, self._cpu).load()
            yield case.outputs
            for key in map(key_of, range(SHAKES)):
                inputs = {name: shaken(x, bits.factor, key) for name, x in call.inputs.items()}
                with suppress(InputError):
                    yield outputs_of(model, replace(call, inputs=inputs))
            return
        wide = {n: x.astype("d") if x.dtype.name in BOUNDS else x for n, x in call.inputs.items()}
        yield outputs_of(model, call := replace(call, inputs=wide))
        yield case.outputs
        for key in map(key_of, range(SHAKES)):
            model[SET_KEY](key)
            with suppress(InputError):
                yield outputs_of(model, call)


def _random_inputs(
    parameters: Sequence[Parameter], shapes: list[tuple[int, ...]]
) -> dict[str, Array]:
    """Scaled so that weights passed as arguments keep a network finite, with positive variances."""
    rng, inputs = np.random.default_rng(0), {}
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
        inputs[parameter.name] = np.array(values, dtype)
    return inputs
