"""Chooses the sizes to tune for, wherever the user has named none."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from mlir.dialects import func

from tilestep.passes.mlir.reader.access import DYNAMIC, is_ranked
from tilestep.passes.mlir.reader.dimensions import DependsOnData, Dimensions, Evaluation, Leaf
from tilestep.passes.mlir.reader.requirements import requirements_of
from tilestep.passes.mlir.reader.shapes import Sizes
from tilestep.schedules.errors import InputError

# For a tensor of each rank: a sequence, an image, a volume.
Sides = tuple[int, int, int]
USUAL_SIDES: Sides = 128, 224, 32
_LARGEST_TRIED = 4096

_Test = tuple[Callable[[Evaluation], Any], str]  # and what it says when it fails


def settle(
    function: func.FuncOp,
    dimensions: Dimensions,
    named: Sequence[Sizes],
    batch: int = 1,
    sides: Sides = USUAL_SIDES,
) -> dict[Leaf, int]:
    """Each dynamic size of the arguments: as named, or else the nearest to usual that works."""
    sizes, free = {}, []
    for argument, shape in zip(function.arguments, named, strict=True):
        for dim, size in enumerate(shape):
            if argument.type.shape[dim] == DYNAMIC:
                side = sides[min(2, max(0, len(shape) - 3))]
                sizes[Leaf(argument, dim)] = size or (side if dim else batch)
                free += [Leaf(argument, dim)] * (size is None)
    with dimensions.active():
        tests = _tests(function, Evaluation(dimensions, sizes))
    evaluation = Evaluation(dimensions, sizes)
    for position, (holds, complaint) in enumerate(tests):
        if holds(evaluation):
            continue
        if not free:
            shapes = ",".join(text_of(shape) for shape in shapes_of(function, sizes) if shape)
            raise InputError(f"--shape {shapes}: {complaint}")
        for leaf in reversed(free):
            tried = np.arange(1, _LARGEST_TRIED + 1)
            each = Evaluation(dimensions, sizes | {leaf: tried})
            for test, _ in tests[: position + 1]:
                tried = np.where(test(each), tried, 0)
            if tried.any():
                sizes[leaf] = int(min(tried[tried > 0], key=lambda n: abs(n - sizes[leaf])))
                evaluation = Evaluation(dimensions, sizes)
                break
        else:
            break
    return sizes


def shapes_of(function: func.FuncOp, sizes: dict[Leaf, int]) -> list[tuple[int, ...]]:
    """Of all arguments."""
    return [
        tuple(sizes.get(Leaf(argument, dim), n) for dim, n in enumerate(argument.type.shape))
        if is_ranked(argument)
        else ()
        for argument in function.arguments
    ]


def text_of(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _tests(function: func.FuncOp, evaluation: Evaluation) -> list[_Test]:
    """All that every call must pass, and that the sizes of the arguments settle."""
    tests: list[_Test] = []
    for op in (each.operation for each in function.entry_block.operations):
        own: list[_Test] = [
            (requirement.holds, f"these sizes do not fit its {op.name}")
            for requirement in requirements_of(op)
        ]
        if op.name == "cf.assert":
            own = [(partial(Evaluation.scalar, value=op.operands[0]), op.attributes["msg"].value)]
        for test in own:
            with suppress(DependsOnData):
                test[0](evaluation)
                tests.append(test)
    return tests
