"""Keeps the operands of a quantised layer narrow, however its source widens them."""

from collections.abc import Mapping

import numpy as np

from tilestep.passes.graph.access import Access, constant_access
from tilestep.passes.rewrites.fusion.consumers import Arithmetic
from tilestep.passes.rewrites.fusion.widening import byte_that_gives, widening_at
from tilestep.schedules.conv.problem import WEIGHT_AXES, Window
from tilestep.schedules.elements import dtype_of
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of, part_of


def bytes_behind(
    image: Access, windows: Mapping[str, Window], pad_value: str, arithmetic: Arithmetic
) -> tuple[Access, Formula, str] | None:
    """For an image that was widened before it was padded: its bytes, the widening, and the pad."""
    found = widening_at(image, arithmetic.tracer)
    if found is None or any(window.spread > 1 for window in windows.values()):
        return None
    formula, sources = found
    if any(window.is_padded for window in windows.values()):
        byte = byte_that_gives(formula, pad_value) if len(inputs_of(formula)) == 1 else None
        if byte is None:
            return None
        pad_value = byte
    steps, used = arithmetic.steps, inputs_of(formula)
    own = next((i for i in used if sources[i].shape == image.shape), used[0])
    inputs = [
        steps.input("i8", 0) if i == own else arithmetic.read(source) if i in used else -1
        for i, source in enumerate(sources)
    ]
    sizes = {**arithmetic.extents, **{axis: window.size for axis, window in windows.items()}}
    widen = steps.finish(steps.inline(formula, inputs))
    return arithmetic.tracer.trace(sources[own], sizes), widen, pad_value


def narrowed(weights: Access) -> Access:
    """Constant integers, in the narrowest type that holds them."""
    values = weights.value
    low, high = values.min(), values.max()
    for element in ("i8", "i16"):
        limits = np.iinfo(dtype_of(element))
        if limits.min <= low and high <= limits.max:
            return constant_access(values.astype(dtype_of(element)), element, WEIGHT_AXES)
    return weights


def without_zero_point(
    widen: Formula, weights: Access, sums: int, arithmetic: Arithmetic
) -> tuple[Formula, int]:
    """Σ (x − z)·w = Σ x·w − z·Σ w. Gives the widening of x alone, and the step of the true sums."""
    if widen[-1].op != "arith.subi":
        return widen, sums
    value, zero = (part_of(widen, arg) for arg in widen[-1].args)
    if inputs_of(value) != [0] or 0 in inputs_of(zero):
        return widen, sums
    steps: FormulaBuilder = arithmetic.steps
    totals = weights.value.sum((2, 3, 4, 5), np.int32)
    extras = [steps.input(source.type, i) for i, source in enumerate(arithmetic.sources, 1)]
    factors = (
        steps.inline(zero, [-1, *extras]),
        arithmetic.read(constant_access(totals, "i32", "gk")),
    )
    return value, steps.add("arith.subi", "i32", sums, steps.add("arith.muli", "i32", *factors))
