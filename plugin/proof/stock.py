"""Checks a compiled MLIR module against upstream's own lowering of its source."""

import re
import warnings
from contextlib import closing, suppress
from functools import partial

from mlir.dialects import func

from tilestep.passes.built import Built
from tilestep.passes.measure.worker import Worker
from tilestep.passes.mlir.graph.dimensions import Dimensions
from tilestep.passes.mlir.graph.shapes import parse_shapes, typical_sizes
from tilestep.passes.mlir.graph.typical import settle, shapes_of
from tilestep.passes.mlir.host import host_target
from tilestep.passes.mlir.library import check
from tilestep.passes.mlir.library.program import Program
from tilestep.passes.mlir.network import stock_program
from tilestep.passes.mlir.source import Source
from tilestep.plugin.options import Options
from tilestep.plugin.proof.finding import MOST_BF16_ERROR, PATIENCE, Proof
from tilestep.plugin.tuning import precision_for
from tilestep.schedules.elements import error_bound
from tilestep.schedules.errors import TilestepError
from tilestep.schedules.measurement import Failed

# Errors add up from layer to layer, and the stock lowering has its own.
_MODEL_SLACK = 10
_COARSE_BOUND = 0.5
_ROUNDING = re.compile(r"\b(arith\.fpto[su]i|math\.(round|floor|ceil|trunc))")
_BATCH, _SMALL_SIDES = 2, (37, 21, 9)


def prove(source: Source, program: Built, options: Options, *, timed: bool) -> Proof | None:
    """Raises TilestepError if they disagree. None if the source cannot run on random data."""
    cases = _cases(source, program, options)
    cpu = program.target if program.target.kind == "cpu" else host_target()
    with closing(Worker(options.threads, Program.__module__)) as worker:
        worker.start()
        expected = worker.call(PATIENCE, check.run_cases, stock_program(source, cpu), cases)
    if isinstance(expected, Failed):
        warnings.warn(
            f"{source.name}: not checked as a whole, as the source itself does not run on "
            f"random data ({expected.detail})",
            stacklevel=1,
        )
        return None
    try:
        job = partial(check.compare, program, cases, expected, timed)
        found = program.apart(job, "its run", PATIENCE)
    except (TilestepError, MemoryError) as error:
        raise TilestepError(f"{source.name}: the compiled module fails ({error})") from None
    in_bf16 = precision_for(options) == "bf16"
    _judge(source, found, MOST_BF16_ERROR * in_bf16)
    return Proof(found.float_error, found.seconds, in_bf16=in_bf16)


def _judge(source: Source, found: check.Comparison, allowed: float) -> None:
    text = source.module.get_asm(
        large_elements_limit=0, large_resource_limit=0, assume_verified=True
    )
    types = set(re.findall(r"(?<![a-wyz])b?f(?:16|32|64)\b", text))
    # Where a module rounds coarsely, two right runs can differ by a whole step of the rounding.
    is_coarse = bool(types & {"f16", "bf16"} or _ROUNDING.search(text))
    bound = max(allowed, _MODEL_SLACK * max(map(error_bound, types), default=0))
    difference = (
        f"differs from the stock lowering's by {found.float_error:.2g} of the largest output"
    )
    if found.float_error > max(bound, _COARSE_BOUND * is_coarse) or not (
        found.integers_match or types
    ):
        raise TilestepError(
            f"{source.name}: the result {difference if found.integers_match else 'is wrong'}; "
            "nothing was written. --algorithms direct rounds least"
        )
    if found.float_error > bound or not found.integers_match:
        finding = difference if found.integers_match else "differs in some integers"
        warnings.warn(f"{source.name}: the result {finding}, as its rounding allows", stacklevel=1)
    if found.is_all_nan:
        warnings.warn(
            f"{source.name}: random data gives only NaN, so the check shows little", stacklevel=1
        )


def _cases(source: Source, program: Built, options: Options) -> check.Cases:
    """Each named shape, and small sizes that were never named."""
    cases: check.Cases = []
    module = source.module
    with module.context:
        dimensions = Dimensions(module, {})
        # With several named shapes, a function only passes its arguments on to a copy.
        functions = {
            each.name.value: each
            for each in module.regions[0].blocks[0].operations
            if isinstance(each, func.FuncOp)
        }
        for function in program.functions:
            declared = [parameter.shape for parameter in function.inputs]
            names, variants = [parameter.name for parameter in function.inputs], []
            for text in options.shapes:
                with suppress(LookupError):
                    variants.append(typical_sizes(declared, names, parse_shapes(text)))
            body = functions.get(f"{function.name}_sized", functions[function.name])
            for shapes in dict.fromkeys(map(tuple, (*variants, declared))):
                sizes = settle(body, dimensions, shapes, _BATCH, _SMALL_SIDES)
                cases.append((function.name, shapes_of(body, sizes)))
    return cases
