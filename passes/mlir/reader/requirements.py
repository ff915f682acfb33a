"""What ops on dynamic shapes take for granted, and a library must therefore check."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

from mlir import ir

from tilestep.passes.graph.access import Unsupported
from tilestep.passes.mlir.kernels.builder import (
    Condition,
    are_positive,
    both,
    is_equal,
    is_less,
    negated,
)
from tilestep.passes.mlir.reader.access import is_ranked, is_structured
from tilestep.passes.mlir.reader.dimensions import (
    Evaluation,
    current_dimensions,
    has_dynamic_shape,
    shape_of,
)
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.schedules.sizes import is_at_most


@dataclass(frozen=True)
class Requirement:
    """`slack` is not negative or, if `is_exact`, is 0. An op that is empty needs neither."""

    slack: int
    is_exact: bool = False
    extents: tuple[int, ...] = ()

    @property
    def is_sure(self) -> bool:
        return self.slack == 0 if self.is_exact else is_at_most(0, self.slack)

    def holds(self, sizes: Evaluation) -> Any:
        slack = sizes.size(self.slack)
        is_met = slack == 0 if self.is_exact else slack >= 0
        return reduce(
            lambda so_far, extent: so_far | (sizes.size(extent) == 0), self.extents, is_met
        )

    def emit(self) -> Condition:
        is_unmet = negated(is_equal(self.slack, 0)) if self.is_exact else is_less(self.slack, 0)
        return negated(both(is_unmet, are_positive(*self.extents)))


def requirements_of(op: ir.Operation) -> list[Requirement]:
    if any(map(has_dynamic_shape, [*op.operands, *op.results])):
        with suppress(Unsupported):
            return [each for each in _requirements(op) if not each.is_sure]
    return []


def _equal(a: int, b: int) -> Requirement:
    return Requirement(a - b, is_exact=True)


def _requirements(op: ir.Operation) -> Iterator[Requirement]:
    dimensions, operands = current_dimensions.get(), list(op.operands)
    if is_structured(op):
        yield from _in_bounds(Structured(op))
        return
    match op.name.replace("memref.", "tensor."):
        case "tensor.empty" | "tensor.alloc" | "tensor.alloca":
            yield from map(Requirement, shape_of(op.result))
        case "tensor.cast" if is_ranked(op.result):
            yield from map(_equal, shape_of(operands[0]), shape_of(op.result))
        case "tensor.copy":
            yield from map(_equal, *map(shape_of, operands))
        case "tensor.expand_shape" | "tensor.reshape":
            yield from map(Requirement, shape_of(op.result))
            yield _equal(prod(shape_of(operands[0])), prod(shape_of(op.result)))
        case "tensor.pad":
            low, high = dimensions.mixed(op, ["static_low", "static_high"], 1)
            yield from (Requirement(n) for n in (*low, *high) if not isinstance(n, int))
        case "tensor.concat":
            for part in operands:
                pairs = enumerate(zip(shape_of(part), shape_of(op.result), strict=True))
                yield from (_equal(*pair) for i, pair in pairs if i != op.attributes["dim"].value)
        case "tensor.extract_slice" | "tensor.subview" | "tensor.insert_slice":
            is_inserted, cuts = "insert" in op.name, dimensions.slice(op)
            whole, sizes = shape_of(operands[is_inserted]), tuple(size for _, size, _ in cuts)
            for (offset, size, stride), length in zip(cuts, whole, strict=True):
                yield Requirement(size)
                for end in (offset, offset + (size - 1) * stride):
                    yield Requirement(end, extents=sizes)
                    yield Requirement(length - 1 - end, extents=sizes)
            if is_inserted and len(part := shape_of(operands[0])) == len(sizes):
                yield from map(_equal, part, sizes)


def _in_bounds(structured: Structured) -> Iterator[Requirement]:
    extents = structured.extents
    for operand, dims in zip(structured.operands, structured.maps, strict=True):
        for dim, size in zip(dims, shape_of(operand), strict=True):
            if dim.axis:
                yield _equal(size, extents[dim.axis])
            else:
                last = dim.offset + sum(n * (extents[axis] - 1) for axis, n in dim.terms.items())
                yield Requirement(size - 1 - last, extents=tuple(extents.values()))
