"""Shortens the epilogue of integer sums, in which scales, bounds and roundings follow each other.

    round(max(float(sums + b) × s, 0) / t) + z    →    round(clamp(float(sums) × m + c))

Constants move into two for each filter, so layers that differ only in their scales become one task.
Ties go to even before z is added, so under an odd z they go to odd after it.
"""

from dataclasses import dataclass, replace
from math import inf

import numpy as np

from tilestep.passes.graph.access import constant_access
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Convolution
from tilestep.passes.rewrites.scales import constant_per_filter
from tilestep.schedules.elements import Array, size_of
from tilestep.schedules.formula import ROUNDINGS, Formula, FormulaBuilder, Step, bound_at

_BYTE_RANGES = {"arith.extui": (0, 255), "arith.extsi": (-128, 127)}
_ORDERED_GREATER = 2
_EXACT = 1 << 22  # whole numbers up to here are the same as floats


@dataclass(frozen=True)
class _Value:
    """`round(clamp(offset + Σ factor × step, low, high))`. Arrays have the axes g and k."""

    terms: tuple[tuple[int, Array], ...]
    offset: Array
    low: float = -inf
    high: float = inf
    rounding: str = ""  # the op, if it is rounded
    reach: tuple[float, float] = (-inf, inf)  # where it is known to lie, if that is without a clamp

    @property
    def is_rounded(self) -> bool:
        return bool(self.rounding)

    @property
    def is_linear(self) -> bool:
        return (self.low, self.high, self.is_rounded) == (-inf, inf, False)

    @property
    def number(self) -> float | None:
        return float(self.offset.flat[0]) if not self.terms and self.offset.size == 1 else None

    @property
    def span(self) -> tuple[float, float]:
        return max(self.low, self.reach[0]), min(self.high, self.reach[1])

    def shifted(self, shift: float) -> "_Value | None":
        """None if the shift cannot move inside its rounding."""
        low, high, *reach = (end + shift for end in (self.low, self.high, *self.reach))
        moved = _Value(self.terms, self.offset + shift, low, high, "", (reach[0], reach[1]))
        if not self.is_rounded:
            return moved
        if shift != round(shift) or max(map(abs, moved.span)) >= _EXACT:
            return None
        parity = ROUNDINGS.index(self.rounding) + round(shift)
        return replace(moved, rounding=ROUNDINGS[parity % 2])


def shorten_epilogues(graph: Graph) -> Graph:
    return graph.with_layers(_shortened)


def _shortened(node: Convolution) -> Convolution:
    formula = node.problem.epilogue
    is_scaled = any(step.op == "arith.sitofp" and step.type == "f32" for step in formula)
    if node.problem.compute != "i32" or not is_scaled:
        return node
    shortener = _Shortener(node)
    return node.with_epilogue(shortener.rewritten(formula), shortener.extras)


class _Shortener:
    """Each step is rewritten from its value, if that is known. Unused ones then fall away."""

    def __init__(self, node: Convolution) -> None:
        self._node, self._steps, self.extras = node, FormulaBuilder(), list(node.extras)
        self._emitted: dict[int, tuple[_Value, int]] = {}

    def rewritten(self, formula: Formula) -> Formula:
        placed: list[int] = []
        values: list[_Value | None] = []
        for position, step in enumerate(formula):
            args = [placed[arg] for arg in step.args]
            copied = self._steps.add(step.op, step.type, *args, literal=step.literal)
            is_plain = step.op in _BYTE_RANGES or all(formula[a].type != "i8" for a in step.args)
            operands = [values[arg] if is_plain else None for arg in step.args]
            if step.op == "arith.divf" and formula[-1].type == "i8" and step.type == "f32":
                operands[0] = operands[0] or _of(args[0])  # a NaN will end as the lowest step
            if bound := bound_at(formula, position):
                value = self._clamped(values[bound.of], bound.low, bound.high)
            else:
                value = self._value(step, copied, operands)
            values.append(value)
            # Sums are not exact as floats, so an integer is rewritten only if it was rounded.
            is_rewritten = value and value.terms and (step.type == "f32" or value.is_rounded)
            placed.append(self._emit_as(step.type, value) if value and is_rewritten else copied)
        return self._steps.finish(placed[-1])

    def _value(self, step: Step, copied: int, operands: list[_Value | None]) -> _Value | None:
        if step.type not in ("f32", "i32", "i8"):
            return None
        is_byte = (step.op, step.type) == ("input", "i8")
        if not is_byte and (known := constant_per_filter(self._node, step)) is not None:
            return _Value((), known) if np.isfinite(known).all() else None
        if step.op == "input" and step.literal == "0":
            return _of(self._steps.add("arith.sitofp", "f32", copied))
        first, second = [*operands, None, None][:2]
        if step.op in _BYTE_RANGES and step.type == "i32":
            return self._extended(step, copied, first)
        if first is None or None in operands:
            return None
        match step.op.split(".")[-1]:
            case "sitofp":
                return first
            case "roundeven" if max(map(abs, first.span)) < _EXACT:
                return replace(self._unrounded(first), rounding=step.op)
            case "fptosi" if first.is_rounded and step.type == "i32":
                return first
            case "trunci" if first.is_rounded and step.type == "i8":
                return first
            case "addf" | "addi" if second:
                return self._sum(first, second)
            case "subf" | "subi" if second:
                return self._sum(first, self._scaled(second, np.array([[-1.0]])))
            case "mulf" | "muli" if second and not (first.terms and second.terms):
                value, factor = (first, second) if first.terms else (second, first)
                return self._scaled(value, factor.offset)
            case "divf" if second and not second.terms and second.offset.all():
                return self._scaled(first, 1 / second.offset)
        return None

    def _extended(self, step: Step, copied: int, byte: _Value | None) -> _Value | None:
        """A byte that was just rounded from a float still is that float."""
        low, high = _BYTE_RANGES[step.op]
        source = self._steps.steps[self._steps.steps[copied].args[0]]
        if byte and byte.terms and low <= byte.span[0] and byte.span[1] <= high:
            return self._settled(byte)
        if size_of(source.type) != 1 or source.type == "i1":
            return None
        return replace(_of(self._steps.add("arith.sitofp", "f32", copied)), reach=(low, high))

    def _sum(self, a: _Value, b: _Value) -> _Value:
        a, b = (b, a) if not a.terms else (a, b)
        shift = b.number
        if shift is not None and a.terms and (moved := a.shifted(shift)):
            return moved
        a, b = self._settled(a), self._settled(b)
        return _Value(a.terms + b.terms, a.offset + b.offset)

    def _scaled(self, value: _Value, factor: Array) -> _Value:
        number = float(factor.flat[0]) if factor.size == 1 else 0
        if not value.terms:
            return _Value((), value.offset * factor)
        value = self._unrounded(value) if number > 0 else self._settled(value)
        terms = tuple((step, own * factor) for step, own in value.terms)
        if number <= 0:
            return _Value(terms, value.offset * factor)
        low, high, *reach = (end * number for end in (value.low, value.high, *value.reach))
        return _Value(terms, value.offset * factor, low, high, reach=(reach[0], reach[1]))

    def _clamped(self, value: _Value | None, low: float, high: float) -> _Value | None:
        if value is None or not value.terms:
            return None
        value = self._unrounded(value)
        ends = (min(max(end, low), high) for end in (value.low, value.high))
        return replace(value, low=next(ends), high=next(ends), reach=(-inf, inf))

    def _unrounded(self, value: _Value) -> _Value:
        return self._settled(value) if value.is_rounded else value

    def _settled(self, value: _Value) -> _Value:
        """As a linear value, of a step that does its clamping and rounding."""
        return value if value.is_linear else replace(_of(self._emit(value)), reach=value.span)

    def _emit_as(self, element: str, value: _Value) -> int:
        real, steps = self._emit(value), self._steps
        return (
            real
            if element == "f32"
            else steps.cast(steps.add("arith.fptosi", "i32", real), element)
        )

    def _emit(self, value: _Value) -> int:
        """Once for each value, however many steps use it."""
        if id(value) not in self._emitted:
            self._emitted[id(value)] = value, self._steps_for(value)
        return self._emitted[id(value)][1]

    def _steps_for(self, value: _Value) -> int:
        steps = self._steps
        (step, factor), *_ = value.terms
        if len(value.terms) == 1 and (factor == 1).all() and not value.offset.any():
            total = step
        else:
            total = self._extra(value.offset)
            for step, factor in value.terms:
                total = steps.add("vector.fma", "f32", step, self._extra(factor), total)
        low, high = (steps.add("const", "f32", literal=end) for end in (value.low, value.high))
        if value.low > -inf:
            is_above = steps.add("arith.cmpf", "i1", total, low, literal=_ORDERED_GREATER)
            total = steps.add("arith.select", "f32", is_above, total, low)
        if value.high < inf:
            total = steps.add("arith.minimumf", "f32", total, high)
        return steps.add(value.rounding, "f32", total) if value.is_rounded else total

    def _extra(self, values: Array) -> int:
        self.extras.append(constant_access(values.astype(np.float32), "f32", "gk"))
        return self._steps.input("f32", len(self.extras))


def _of(step: int) -> _Value:
    return _Value(((step, np.ones((1, 1))),), np.zeros((1, 1)))
