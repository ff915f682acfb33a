"""Reads any linalg op as indexing maps and a formula, whatever its name."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from mlir import ir
from mlir.dialects import linalg

from tilestep.passes.graph.access import Access, Linear, Unsupported, constant_access, literal_of
from tilestep.passes.graph.ops import Indexing
from tilestep.passes.mlir.reader.access import element_of, producer
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.indices import before_casts, linear_index, runs_forward
from tilestep.schedules.elements import Array
from tilestep.schedules.evaluate import FOLDED_OPS, VECTOR_OPS, evaluate_step
from tilestep.schedules.formula import Formula, FormulaBuilder, Step
from tilestep.schedules.sizes import is_open

# The value of an MLIR value if it is known at compile time, else None.
ConstantLookup = Callable[[ir.Value], Array | None]
_MOST_FOLDED = 1 << 28  # elements, of a constant that is larger than all that it is made of
_FILE_LOCATION = re.compile(r'"([^"]*)":(\d+):(\d+)')


def enclosing_function(op: ir.Operation) -> ir.Operation:
    """The outermost op, if it lies in no function."""
    while op.parent is not None and op.name != "func.func":
        op = op.parent
    return op


def is_in_loop(op: ir.Operation) -> bool:
    while (op := op.parent) is not None:
        if op.name in ("scf.for", "scf.while", "scf.forall", "affine.for"):
            return True
    return False


def location_of(op: ir.Operation, source_name: str) -> str:
    """The name that an importer gave the op, else its place in a file."""
    if op.location.is_a_name():
        return str(op.location.name_str)
    found = _FILE_LOCATION.search(str(op.location))
    if found is None:
        return source_name
    return f"{source_name if found[1] == '-' else found[1]}:{found[2]}:{found[3]}"


class Structured(Indexing):
    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.operands = list(op.operands)
        self.block = op.regions[0].blocks[0]
        self.yielded = list(self.block.operations[len(self.block.operations) - 1].operands)
        maps = [attribute.value for attribute in linalg.get_indexing_maps(op)]
        self.axes = [str(i) for i in range(maps[0].n_dims)]
        self.maps = [tuple(map(_linear, each.results)) for each in maps]
        self.used = [
            i for i, x in enumerate(list(self.block.arguments)[: len(maps) - 1]) if list(x.uses)
        ]
        if len(self.yielded) != 1:
            raise Unsupported("it has several results")

    @cached_property
    def extents(self) -> dict[str, int]:  # type: ignore[override]
        """A static size where an operand has one, and otherwise that of the last operand."""
        extents: dict[str, int] = {}
        for operand, dims in zip(self.operands, self.maps, strict=True):
            for dim, size in zip(dims, shape_of(operand), strict=True):
                if dim.axis and is_open(extents.get(dim.axis, size)) >= is_open(size):
                    extents[dim.axis] = size
        if len(extents) < len(self.axes):
            raise Unsupported("no operand gives the length of one of its loops")
        return {axis: extents[axis] for axis in self.axes}

    @cached_property
    def copied(self) -> Access | None:
        """What it only moves, as a transpose, a broadcast, a slice or a fill does."""
        arguments, value = list(self.block.arguments)[: len(self.operands) - 1], self.yielded[0]
        if not self.is_elementwise:
            return None
        if len(self.block.operations) == 1:
            return self.access(arguments.index(value)) if value in arguments else None
        read, names = producer(value), [each.operation.name for each in self.block.operations]
        if read is None or read.name != "tensor.extract" or read.block != self.block:
            return None
        if not all(name.startswith(("arith.", "linalg.", "tensor.extract")) for name in names):
            return None
        source, *indices = read.operands
        found = (linear_index(index, self.block, self.extents) for index in indices)
        dims = tuple(index for index in found if index is not None and runs_forward(index))
        copied = Access(source, element_of(source), dims) if len(dims) == len(indices) else None
        return copied if copied and copied.is_open(self.extents) else None


def _linear(expression: ir.AffineExpr) -> Linear:
    expression = expression.maybe_downcast()
    if isinstance(expression, ir.AffineDimExpr):
        return Linear.of(str(expression.position))
    if isinstance(expression, ir.AffineConstantExpr) and expression.value >= 0:
        return Linear({}, expression.value)
    if isinstance(expression, ir.AffineAddExpr):
        return _linear(expression.lhs) + _linear(expression.rhs)
    if isinstance(expression, ir.AffineMulExpr) and not (factor := _linear(expression.rhs)).terms:
        return _linear(expression.lhs) * factor.offset
    raise Unsupported(f"the index {expression} is not linear with positive factors")


class Body:
    """The op's scalar body, with all that is known at compile time folded into constants.

    `sources[i]` is input i of the formula. The first ones are the `kept` operands, never folded.
    """

    def __init__(self, structured: Structured, known: ConstantLookup, kept: tuple[int, ...] = ()):
        self.sources = [structured.access(operand) for operand in kept]
        self.steps = FormulaBuilder()
        self._structured, self._known = structured, known
        self._values: dict[ir.Value, Array | int] = {}  # a constant over the loop axes, or a step
        self._faults: dict[ir.Value, Unsupported] = {}  # they matter only if the value is needed
        self._operands = {argument: i for i, argument in enumerate(structured.block.arguments)}
        for position, operand in enumerate(kept):
            argument = structured.block.arguments[operand % len(structured.operands)]
            self._values[argument] = self.steps.input(self.sources[position].type, position)
        for inner in list(structured.block.operations)[:-1]:
            try:
                self._read_op(inner.operation)
            except Unsupported as fault:
                if inner.operation.name not in (*FOLDED_OPS, "linalg.index"):
                    raise
                self._faults[inner.operation.result] = fault
        self._result = self._read(structured.yielded[0])

    @property
    def constant(self) -> Array | None:
        """The result over the loop axes, if it is known."""
        return None if isinstance(self._result, int) else self._result

    @property
    def formula(self) -> Formula:
        return self.steps.finish(self._step(self._structured.yielded[0]))

    def _read(self, value: ir.Value) -> Array | int:
        if value in self._faults:
            raise self._faults[value]
        if value not in self._values:
            structured = self._structured
            is_operand = value in self._operands
            if not is_operand and shape_of(value):
                raise Unsupported(f"its body works on {value.type}")
            access = (
                structured.access(self._operands[value])
                if is_operand
                else Access(value, element_of(value), ())
            )
            array = self._known(access.value)
            if array is None or access.is_open(structured.extents):
                self._values[value] = self._source(access)
            else:
                self._values[value] = Access(array, access.type, access.dims).along(
                    structured.extents
                )
        return self._values[value]

    def _try_read(self, value: ir.Value) -> Array | int | None:
        return None if value in self._faults else self._read(value)

    def _source(self, access: Access) -> int:
        self.sources.append(access)
        return self.steps.input(access.type, len(self.sources) - 1)

    def _step(self, value: ir.Value) -> int:
        read, element = self._read(value), element_of(value)
        if isinstance(read, int):
            return read
        if read.size == 1:
            return self.steps.add("const", element, literal=literal_of(read, element))
        step = self._values[value] = self._source(
            constant_access(read, element, self._structured.axes)
        )
        return step

    def _read_op(self, op: ir.Operation) -> None:
        extents = self._structured.extents
        if op.name == "cf.assert":
            condition = self._read(op.operands[0])
            if isinstance(condition, int) or not condition.all():
                raise Unsupported("its body holds an assertion")
        elif op.name == "arith.constant" and (value := self._known(op.result)) is not None:
            if not value.ndim:
                self._values[op.result] = value.reshape([1] * len(extents))
        elif op.name == "linalg.index" and not is_open(
            extents[axis := str(op.attributes["dim"].value)]
        ):
            shape = [extents[a] if a == axis else 1 for a in extents]
            self._values[op.result] = np.arange(extents[axis]).reshape(shape)
        elif op.name == "tensor.extract":
            self._values[op.result] = self._extract(*op.operands)
        elif op.name in FOLDED_OPS:
            predicate = op.attributes["predicate"].value if "cmp" in op.name else ""
            step = Step(op.name, element_of(op.result), literal=str(predicate))
            operands = [self._read(operand) for operand in op.operands]
            arrays = [operand for operand in operands if not isinstance(operand, int)]
            if len(arrays) == len(operands):
                largest = max(_MOST_FOLDED, *(array.size for array in arrays))
                if np.broadcast(*arrays).size > largest:
                    raise Unsupported("its body makes too large a constant")
                self._values[op.result] = evaluate_step(step, arrays)
            elif op.name in VECTOR_OPS and (op.name, step.type) != ("math.erf", "f64"):
                args = map(self._step, op.operands)
                self._values[op.result] = self.steps.add(
                    op.name, step.type, *args, literal=predicate
                )
            else:
                raise Unsupported(f"its body holds {op.name}")
        else:
            raise Unsupported(f"its body holds {op.name}")

    def _extract(self, tensor: ir.Value, *index_values: ir.Value) -> Array | int:
        """Indices that are not linear in the loops, but follow one of them, become tables."""
        axes, shape = self._structured.axes, shape_of(tensor)
        read = enumerate(map(self._try_read, index_values))
        indices = {dim: index for dim, index in read if isinstance(index, np.ndarray)}
        for index, size in ((index, shape[dim]) for dim, index in indices.items()):
            if index.size == 0 or index.min() < 0 or int(index.max()) >= size:
                raise Unsupported("its body may read a tensor out of bounds")
        if len(indices) == len(shape) and (array := self._known(tensor)) is not None:
            return np.asarray(array[tuple(indices.values())]).reshape(
                np.broadcast_shapes([1] * len(axes), *(index.shape for index in indices.values()))
            )
        dims: list[Linear] = []
        tables: dict[int, tuple[str, Array | Access]] = {}
        for dim, value in enumerate(index_values):
            found = _known_index(indices[dim], axes) if dim in indices else self._open_index(value)
            dims.append(found if isinstance(found, Linear) else Linear())
            tables |= {} if isinstance(found, Linear) else {dim: found}
        # A table gives the whole offset along its axis.
        for axis in {axis for axis, _ in tables.values()}:
            sharing = [dim for dim, index in enumerate(dims) if axis in index.terms]
            count = len(sharing) + sum(axis == own for own, _ in tables.values())
            if count > 1 and (is_open(*shape) or len(indices) < len(shape)):
                raise Unsupported("its body reads two dimensions of a tensor along one loop")
            for dim in sharing:
                tables[dim], dims[dim] = (axis, indices[dim].ravel()), Linear()
        return self._source(Access(tensor, element_of(tensor), tuple(dims), tables))

    def _open_index(self, value: ir.Value) -> Linear | tuple[str, Access]:
        structured = self._structured
        index = linear_index(value, structured.block, structured.extents)
        if index is not None and runs_forward(index):
            return index
        read = self._try_read(before_casts(value, structured.block))
        if isinstance(read, int) and (step := self.steps.steps[read]).op == "input":
            table = self.sources[int(step.literal)]
            if len(table.axes) == 1 and not table.tables and table.type in ("i32", "i64"):
                return next(iter(table.axes)), table
        raise Unsupported("its body reads a tensor at a position that depends on data")


def _known_index(index: Array, axes: Sequence[str]) -> Linear | tuple[str, Array]:
    varying = [axis for axis, n in zip(axes, index.shape, strict=True) if n > 1]
    if len(varying) > 1:
        raise Unsupported("its body reads a tensor at a position that mixes loops")
    table = index.ravel()
    steps = np.unique(np.diff(table))
    if len(steps) > 1 or (steps < 0).any():
        return varying[0], table
    return Linear({axis: int(steps[0]) for axis in varying if steps[0]}, int(table[0]))
