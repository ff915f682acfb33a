"""Works out each dynamic size of a module as a polynomial in a few unknowns.

An unknown is a size of an argument, or whatever else no rule explains. It is reached through the
operands of the op that needs it, so the value that it stands for is always at hand there.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from typing import Any, NamedTuple

import numpy as np
from mlir import ir
from mlir.dialects import memref, tensor

from tilestep.passes.graph.access import Unsupported, sizes_of
from tilestep.passes.mlir.kernels.builder import Value, op, type_of, value_of
from tilestep.passes.mlir.reader.access import (
    DYNAMIC,
    is_ranked,
    is_structured,
    operations_in,
    producer,
)
from tilestep.schedules.elements import ELEMENTS, Array, dtype_of, is_float
from tilestep.schedules.evaluate import FOLDED_OPS, evaluate_step
from tilestep.schedules.formula import Step
from tilestep.schedules.sizes import Size, is_open, typical, unknown

GUESSED_SIZE = 128  # stands for an integer that comes from data
_SURELY_GROWS = 1 << 10  # as its unknowns do, which `<` and `>` on a size take for granted
current_dimensions: ContextVar["Dimensions"] = ContextVar("dimensions")


class Leaf(NamedTuple):
    """A dimension of a value or, without one, a scalar. A boolean counts 0 if true, else 1."""

    value: ir.Value
    dim: int | None = None


class DependsOnData(Exception):
    pass


class Dimensions:
    def __init__(self, module: ir.Operation, arguments: Mapping[Leaf, int]) -> None:
        """`arguments` holds the typical sizes of the functions' arguments."""
        self.leaves: dict[str, Leaf] = {}
        self.measured: set[ir.Value] = set()  # the values whose own dimensions are unknowns
        self._unknowns: dict[Leaf, int] = {}
        self._shapes: dict[ir.Value, tuple[int, ...]] = {}
        self._sizes: dict[ir.Value, int] = {}
        self._ops = list(operations_in(module))
        self._typical = Evaluation(self, arguments, self._guess)
        self._borrowing: set[Leaf] = set()
        # One pass forward spares a deep recursion, and numbers the unknowns in a fixed order.
        for each in self._ops:
            for result in filter(has_dynamic_shape, each.results):
                self.shape(result)

    @contextmanager
    def active(self) -> Iterator[None]:
        """While it lasts, `shape_of` answers with these sizes."""
        token = current_dimensions.set(self)
        try:
            yield
        finally:
            current_dimensions.reset(token)

    def shape(self, value: ir.Value) -> tuple[int, ...]:
        if value not in self._shapes:
            declared = value.type.shape
            derived = (self._derive(value) if DYNAMIC in declared else None) or declared
            self._shapes[value] = tuple(
                own if own != DYNAMIC else size if _is_extent(size) else self.leaf(value, dim)
                for dim, (own, size) in enumerate(zip(declared, derived, strict=True))
            )
        return self._shapes[value]

    def size(self, value: ir.Value) -> int:
        """Of an integer scalar."""
        if value not in self._sizes:
            size = self.polynomial(value)
            self._sizes[value] = self.leaf(value) if size is None else size
        return self._sizes[value]

    def leaf(self, value: ir.Value, dim: int | None = None) -> int:
        if (leaf := Leaf(value, dim)) not in self._unknowns:
            usual, name = int(self._typical.leaf(leaf)), f"s{len(self.leaves)}"
            self.leaves[name], self._unknowns[leaf] = leaf, unknown(name, usual)
            self.measured.update([value] * (dim is not None))
        return self._unknowns[leaf]

    def mixed(self, op: ir.Operation, names: Sequence[str], first: int) -> list[list[int]]:
        """Lists of numbers whose dynamic entries are the operands from `first` on."""
        operands = iter(list(op.operands)[first:])
        return [
            [self.size(next(operands)) if n == DYNAMIC else n for n in op.attributes[name]]
            for name in names
        ]

    def slice(self, op: ir.Operation) -> list[tuple[int, int, int]]:
        """The offset, size and stride of each dimension."""
        names = [f"static_{part}" for part in ("offsets", "sizes", "strides")]
        return list(zip(*self.mixed(op, names, 1 + ("insert" in op.name)), strict=True))

    def emit(self, name: str) -> Value:
        """An unknown as an index, at the insertion point."""
        value, dim = self.leaves[name]
        if dim is not None:
            dialect = memref if isinstance(value.type, ir.MemRefType) else tensor
            return dialect.DimOp(value, value_of(dim)).result
        if str(value.type) == "i1":
            return op("arith.select", type_of("index"), value, value_of(0), value_of(1))
        is_index = str(value.type) == "index"
        return value if is_index else op("arith.index_cast", type_of("index"), value)

    def _derive(self, value: ir.Value) -> Sequence[int] | None:
        if (op := producer(value)) is None:
            return None
        operands, declared = list(op.operands), value.type.shape

        def filled(scalars: Sequence[ir.Value]) -> list[int] | None:
            sizes = (n if _is_extent(n := self.size(v)) else self.leaf(v) for v in scalars)
            is_listed = len(scalars) == declared.count(DYNAMIC)
            return [next(sizes) if n == DYNAMIC else n for n in declared] if is_listed else None

        if is_structured(op):
            return self.shape(operands[value.result_number - len(op.results)])
        match op.name.replace("memref.", "tensor."):
            case "tensor.empty" | "tensor.alloc" | "tensor.alloca":
                return filled(operands)
            case "tensor.cast" if is_ranked(operands[0]):
                return self.shape(operands[0])
            case "tensor.insert_slice" | "tensor.insert" | "linalg.pack" | "linalg.unpack":
                return self.shape(operands[1])
            case "tensor.extract_slice" | "tensor.subview":
                skipped = 1 + list(op.attributes["static_offsets"]).count(DYNAMIC)
                count = list(op.attributes["static_sizes"]).count(DYNAMIC)
                return filled(operands[skipped : skipped + count])
            case "tensor.expand_shape":
                return filled(operands[1:]) or self.mixed(op, ["static_output_shape"], 1)[0]
            case "tensor.collapse_shape":
                source, groups = self.shape(operands[0]), op.attributes["reassociation"]
                return [prod(source[index.value] for index in group) for group in groups]
            case "tensor.reshape" if (listing := producer(operands[1])) is not None:
                if listing.name == "tensor.from_elements":
                    pairs = zip(listing.operands, declared, strict=True)
                    return filled([each for each, n in pairs if n == DYNAMIC])
            case "tensor.pad":
                amounts = self.mixed(op, ["static_low", "static_high"], 1)
                return list(map(sum, zip(self.shape(operands[0]), *amounts, strict=True)))
            case "tensor.concat":
                columns = enumerate(zip(*map(self.shape, operands), strict=True))
                return [sum(c) if i == op.attributes["dim"].value else c[0] for i, c in columns]
        return None

    def polynomial(self, value: ir.Value) -> int | None:
        if (op := producer(value)) is None or str(value.type) not in ("index", "i64"):
            return None
        if op.name == "arith.constant":
            return int(op.attributes["value"].value)
        if op.name in ("tensor.dim", "memref.dim"):
            dim = self.size(op.operands[1])
            is_known = is_ranked(op.operands[0]) and not is_open(dim)
            return self.shape(op.operands[0])[dim] if is_known else None
        if op.name == "affine.apply":
            expression, count = (
                op.attributes["map"].value.results[0],
                op.attributes["map"].value.n_dims,
            )
            return _affine(expression, list(map(self.size, op.operands)), count)
        if op.name == "arith.index_cast":
            return self.size(op.operands[0])
        if op.name not in _ARITHMETIC:
            return None
        return _ARITHMETIC[op.name](*map(self.size, op.operands))

    def _guess(self, leaf: Leaf) -> int:
        """A value that passes through a loop, a branch or a call keeps its typical sizes."""
        value, dim = leaf
        if dim is None:
            return 1 if is_float(str(value.type)) or str(value.type) == "i1" else GUESSED_SIZE
        origin = None if leaf in self._borrowing else self._origin(value)
        self._borrowing.add(leaf)
        if origin is not None and origin.type == value.type:
            return typical(self.shape(origin)[dim])
        return 1 if dim == 0 and value.type.rank > 2 else GUESSED_SIZE

    def _origin(self, value: ir.Value) -> ir.Value | None:
        op = producer(value)
        owner = op or value.owner.owner.operation
        number = value.result_number if op else value.arg_number
        if owner.name == "scf.for":
            return owner.operands[number + (3 if op else 2)]
        if owner.name == "func.func":
            calls = (each for each in self._ops if each.name == "func.call")
            name = owner.attributes["sym_name"].value
            call = next((each for each in calls if each.attributes["callee"].value == name), None)
            return None if call is None else call.operands[number]
        if owner.name == "func.call":
            functions = (each for each in self._ops if each.name == "func.func")
            name = owner.attributes["callee"].value
            owner = next((f for f in functions if f.attributes["sym_name"].value == name), owner)
        if op and owner.name in ("scf.if", "func.func") and len(owner.regions[0].blocks) == 1:
            return list(owner.regions[0].blocks[0].operations)[-1].operands[number]
        return None


class Evaluation:
    """The scalars of a function for given sizes of its arguments, which may be arrays of sizes."""

    def __init__(
        self,
        dimensions: Dimensions,
        given: Mapping[Leaf, Any],
        guess: Callable[[Leaf], int] | None = None,
    ) -> None:
        """Without `guess`, what the sizes do not settle raises DependsOnData."""
        self._dimensions, self._given, self._guess = dimensions, given, guess
        self._values: dict[ir.Value, Array] = {}

    def size(self, size: int) -> Any:
        leaves = self._dimensions.leaves
        return (
            size.value(lambda each: self.leaf(leaves[each.name]))
            if isinstance(size, Size)
            else size
        )

    def leaf(self, leaf: Leaf) -> Any:
        if leaf.dim is not None:
            return self._given[leaf] if leaf in self._given else self._guessed(leaf)
        value = self.scalar(leaf.value)
        return (~value if value.dtype == np.bool_ else value).astype(np.int64)

    def scalar(self, value: ir.Value) -> Array:
        if value not in self._values:
            element = str(value.type)
            kind = dtype_of(element) if element in ELEMENTS else np.int64
            self._values[value] = np.asarray(self._computed(value, element)).astype(kind)
        return self._values[value]

    def _computed(self, value: ir.Value, element: str) -> Any:
        op = producer(value)
        if op is not None and element in ELEMENTS:
            if op.name == "arith.constant":
                return op.attributes["value"].value
            if op.name in FOLDED_OPS:
                predicate = op.attributes["predicate"].value if "cmp" in op.name else ""
                operands = list(map(self.scalar, op.operands))
                return evaluate_step(Step(op.name, element, literal=str(predicate)), operands)
            if (size := self._dimensions.polynomial(value)) is not None:
                return self.size(size)
        return self._guessed(Leaf(value))

    def _guessed(self, leaf: Leaf) -> int:
        if self._guess is None:
            raise DependsOnData
        return self._guess(leaf)


@sizes_of.register(ir.Value)
def shape_of(value: ir.Value) -> tuple[int, ...]:
    """Dynamic sizes are open ones, from the current `Dimensions`."""
    kind = value.type
    if not isinstance(kind, ir.ShapedType):
        return ()
    if not isinstance(kind, ir.RankedTensorType | ir.MemRefType):
        raise Unsupported(f"it has an operand of type {kind}")
    return tuple(kind.shape) if kind.has_static_shape else current_dimensions.get().shape(value)


def has_dynamic_shape(value: ir.Value) -> bool:
    return is_ranked(value) and not value.type.has_static_shape


def _is_extent(size: int) -> bool:
    return size > _SURELY_GROWS if is_open(size) else size >= 0


def _by_constant(divide: Callable[[int, int], int]) -> Callable[[int, int], int | None]:
    return lambda a, b: None if is_open(b) or b < 1 else divide(a, b)


_ARITHMETIC: dict[str, Callable[[int, int], int | None]] = {
    "arith.addi": lambda a, b: a + b,
    "arith.subi": lambda a, b: a - b,
    "arith.muli": lambda a, b: a * b,
    "arith.floordivsi": _by_constant(lambda a, b: a // b),
    "arith.ceildivsi": _by_constant(lambda a, b: (a + b - 1) // b),
    "arith.shrsi": _by_constant(lambda a, b: a // (1 << b)),
}
_AFFINE: dict[type[ir.AffineExpr], Callable[[int, int], int | None]] = {
    ir.AffineAddExpr: _ARITHMETIC["arith.addi"],
    ir.AffineMulExpr: _ARITHMETIC["arith.muli"],
    ir.AffineFloorDivExpr: _ARITHMETIC["arith.floordivsi"],
    ir.AffineCeilDivExpr: _ARITHMETIC["arith.ceildivsi"],
    ir.AffineModExpr: _by_constant(lambda a, b: a % b),
}


def _affine(expression: ir.AffineExpr, operands: list[int], dims: int) -> int | None:
    expression = expression.maybe_downcast()
    if isinstance(expression, ir.AffineConstantExpr):
        return int(expression.value)
    if isinstance(expression, ir.AffineDimExpr | ir.AffineSymbolExpr):
        is_symbol = isinstance(expression, ir.AffineSymbolExpr)
        return operands[int(expression.position) + dims * is_symbol]
    a, b = (_affine(side, operands, dims) for side in (expression.lhs, expression.rhs))
    combine: Callable[[int, int], int | None] = _AFFINE[type(expression)]
    return None if a is None or b is None else combine(a, b)
