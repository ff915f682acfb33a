"""Readies a module with dynamic sizes for kernels that take them at run time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import cf, func

from tilestep.passes.mlir.kernels.builder import Condition, Frame, constant, emitting, value_of
from tilestep.passes.mlir.kernels.pipelines import UPSTREAM
from tilestep.passes.mlir.reader.access import operations_in, producer
from tilestep.passes.mlir.reader.bounds import check_accesses
from tilestep.passes.mlir.reader.dimensions import Dimensions, Leaf, has_dynamic_shape
from tilestep.passes.mlir.reader.requirements import Requirement, requirements_of
from tilestep.passes.mlir.reader.shapes import TYPICAL, named_shapes, public_functions
from tilestep.passes.mlir.reader.typical import settle, shapes_of
from tilestep.schedules.cpu.target import InstructionSet

_DIMS = "tensor.dim", "memref.dim"
_ON_SCALARS = "arith.", "math.", "affine.apply", "affine.min", "affine.max", "cf.assert", *_DIMS


@dataclass(frozen=True)
class Sizing:
    dimensions: Dimensions
    early: set[ir.Value]  # the scalars that are computed, and checked, before any tensor is
    chosen: list[dict[int, tuple[int, ...]]]  # for each function, the shapes that we filled in


def size_up(module: ir.Operation, isa: InstructionSet, *, adds_checks: bool) -> Sizing:
    """Changes the module, but not what it computes."""
    before, public = Dimensions(module, {}), public_functions(module)
    functions = [
        op.opview
        for op in operations_in(module)
        if op.name == "func.func" and not op.opview.is_external
    ]
    arguments: dict[Leaf, int] = {}
    chosen = []
    for function in functions:
        is_entered = function in public or TYPICAL in function.attributes
        if is_entered and any(map(has_dynamic_shape, function.arguments)):
            named = named_shapes(function)
            arguments |= (own := settle(function, before, named))
            shapes = enumerate(shapes_of(function, own))
            chosen.append({i: shape for i, shape in shapes if None in named[i]})
        if TYPICAL in function.attributes:
            del function.attributes[TYPICAL]
    if adds_checks:
        check_accesses(module)
    if not (before.leaves or arguments):
        return Sizing(before, set(), [])
    with before.active():
        if adds_checks:
            _add_checks(module, before, isa)
        _resolve_dims(module, before, isa)
    early = set().union(*map(_hoist, functions))
    return Sizing(Dimensions(module, arguments), early, list(filter(None, chosen)))


def assert_that(condition: Condition, complaint: str) -> None:
    if condition is not True:
        cf.AssertOp(constant(0, "i1") if condition is False else condition, complaint)


@contextmanager
def _before(op: ir.Operation, dimensions: Dimensions, isa: InstructionSet) -> Iterator[None]:
    with op.location, emitting(Frame(op.block, isa, UPSTREAM, dimensions.emit), before=op):
        yield


def _add_checks(module: ir.Operation, dimensions: Dimensions, isa: InstructionSet) -> None:
    checked: set[tuple[ir.Block, Requirement]] = set()
    for op in list(operations_in(module)):
        for requirement in requirements_of(op):
            if (op.block, requirement) not in checked:
                checked.add((op.block, requirement))
                with _before(op, dimensions, isa):
                    assert_that(requirement.emit(), f"the sizes do not fit {op.name}")


def _resolve_dims(module: ir.Operation, dimensions: Dimensions, isa: InstructionSet) -> None:
    """Reads sizes from the arguments, so that asking for one does not keep a whole tensor alive."""
    asked = [op for op in operations_in(module) if op.name in _DIMS]
    sizes = [
        (op, size)
        for op in asked
        if producer(op.operands[0]) is not None and op.operands[0] not in dimensions.measured
        if (size := dimensions.polynomial(op.result)) is not None
    ]
    replacements = []
    for op, size in sizes:
        with _before(op, dimensions, isa):
            replacements.append(value_of(size))
    for (op, _), replacement in zip(sizes, replacements, strict=True):
        op.result.replace_all_uses_with(replacement)
    for op, _ in sizes:
        op.erase()


def _hoist(function: func.FuncOp) -> set[ir.Value]:
    """Moves all that the arguments alone settle to the start. Returns those values."""
    early: set[ir.Value] = set(function.arguments)
    first_other = None
    for op in [each.operation for each in function.entry_block.operations]:
        values = op.results if op.name in _DIMS else [*op.operands, *op.results]
        is_scalar = not any(isinstance(value.type, ir.ShapedType) for value in values)
        if is_scalar and op.name.startswith(_ON_SCALARS) and early.issuperset(op.operands):
            early.update(op.results)
            if first_other is not None:
                op.move_before(first_other)
        elif first_other is None:
            first_other = op
    return early
