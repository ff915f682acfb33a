"""Algorithms that are a sequence of steps: buffers and variables that change, and loops over them.

    kept, count = Buffer([size], I64), Variable(0)
    with each(size) as i, when(x[i] > 0):
        kept[count.value] = i
        count.set(count.value + 1)

A body runs once in Python, to be written down. It may read tensors, but must not make any.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy

from tilestep.passes.onnx.language.elements import I64, DType, arithmetic_type, scalar_type
from tilestep.passes.onnx.language.loops import new_axis
from tilestep.passes.onnx.language.scalars import (
    Operand,
    Scalar,
    Size,
    apply,
    cast,
    lift,
    maximum,
    settled,
)
from tilestep.passes.onnx.language.tensors import Place, Tensor, bounded, require_sizes
from tilestep.passes.onnx.language.writer import TextBlock, current_writer, tensor_type


def snapshot(name: str, dtype: DType) -> Scalar:
    """A value of the function as a scalar. No two are provably equal."""
    writer = current_writer()
    value = Scalar("snapshot", dtype, literal=next(writer.numbers))
    value.needs_run = True
    writer.remember(value.key, name)
    return value


def binary_digits(number: Size) -> Scalar:
    if isinstance(number := settled(number), int):
        return lift(number.bit_length())
    writer = current_writer()
    return 64 - snapshot(writer.emit(f"math.ctlz {writer.scalar(number)} : i64"), I64)


def power_of_two_from(number: Size) -> Scalar:
    """The least one that is no smaller."""
    return bounded(apply("shift_left", 1, binary_digits(maximum(number - 1, 0))))


class Buffer:
    """Its elements are undefined until they are written. Positions must be in bounds."""

    def __init__(self, shape: Sequence[Size], dtype: DType, name: str = "") -> None:
        """With a `name`, it is a memref that exists already."""
        self.shape, self.dtype = tuple(map(settled, shape)), dtype
        self.type = tensor_type(shape, dtype).replace("tensor", "memref")
        self.name = name or self._allocation()
        self._leading: tuple[Size, ...] = ()

    def row(self, index: Size) -> "Buffer":
        """Its positions leave out the first index, which is this one."""
        row = copy(self)
        row._leading += (index,)
        return row

    def __getitem__(self, position: Place) -> Scalar:
        writer = current_writer()
        element = writer.loaded(writer.emit(f"memref.load {self._at(position)}"), self.dtype)
        return cast(snapshot(element, self.dtype), arithmetic_type(self.dtype))

    def __setitem__(self, position: Place, value: Operand) -> None:
        writer = current_writer()
        element = writer.stored(cast(value, self.dtype))
        writer.emit_many(f"memref.store {element}, {self._at(position)}", 0)

    def finished(self) -> Tensor:
        """Nothing may use the buffer afterwards."""
        kinds = f"{self.type} to {tensor_type(self.shape, self.dtype)}"
        text = f"bufferization.to_tensor {self.name} restrict writable : {kinds}"
        return Tensor(self.shape, self.dtype, current_writer().emit(text))

    def _allocation(self) -> str:
        writer = current_writer()
        require_sizes(self.shape)
        sizes = ", ".join(writer.index(size) for size in self.shape if isinstance(size, Scalar))
        return writer.emit(f"memref.alloc({sizes}) {{alignment = 64}} : {self.type}")

    def _at(self, position: Place) -> str:
        indices = *self._leading, *(position if isinstance(position, Sequence) else [position])
        return f"{self.name}[{', '.join(map(current_writer().index, indices))}] : {self.type}"


class Variable:
    """The loops and branches that change it carry it along, so it stays in a register."""

    def __init__(self, start: Operand) -> None:
        self.dtype = lift(start).dtype
        self.set(start)

    @property
    def value(self) -> Scalar:
        return snapshot(self._copy(self.name), self.dtype)

    @property
    def name(self) -> str:
        name = current_writer().recall(self)
        assert name, "a variable is used outside the body that made it"
        return name

    def set(self, value: Operand) -> None:
        writer = current_writer()
        writer.remember(self, self._copy(writer.scalar(lift(value, self.dtype))))

    def finished(self) -> Scalar:
        """Its value as the element of a tensor, on which the sizes of others may depend."""
        cell = Buffer([], self.dtype)
        cell[()] = self.value
        return cell.finished().only()

    def _copy(self, name: str) -> str:
        """So that nothing shares the variable's name, which a loop replaces by its own."""
        kind = scalar_type(self.dtype)
        return current_writer().emit(f"arith.bitcast {name} : {kind} to {kind}")


class _Changes:
    """The variables from around a body that it sets."""

    def __init__(self, body: TextBlock) -> None:
        keys = (key for key in body.values if isinstance(key, Variable))
        self._variables = [key for key in keys if current_writer().recall(key)]
        self.before = [variable.name for variable in self._variables]
        self.after = [body.values[variable] for variable in self._variables]
        self.types = [scalar_type(variable.dtype) for variable in self._variables]

    def new_names(self) -> list[str]:
        return [current_writer().new_name() for _ in self._variables]

    def passing(self, op: str, names: Sequence[str]) -> str:
        return f"{op} {', '.join(names)} : {', '.join(self.types)}" if names else op

    def starting(self, names: Sequence[str]) -> str:
        return ", ".join(map("{} = {}".format, names, self.before))

    def text(self, body: TextBlock, names: Sequence[str], end: str) -> str:
        """The body as it reads the variables by these names."""
        body.statements.append(((), end))
        renamed = dict(zip(self.before, names, strict=True))
        return re.sub(r"%v\d+", lambda found: renamed.get(found[0], found[0]), body.text())

    def emit(self, text: str) -> None:
        writer = current_writer()
        names = writer.emit_many(text, len(self._variables), has_effects=True)
        for variable, name in zip(self._variables, names, strict=True):
            writer.remember(variable, name)


@contextmanager
def when(condition: Scalar) -> Iterator[None]:
    writer = current_writer()
    test = writer.scalar(condition)
    with writer.block() as body:
        yield
    if condition != 0:
        changes = _Changes(body)
        yes = changes.text(body, changes.before, changes.passing("scf.yield", changes.after))
        no = changes.passing("scf.yield", changes.before)
        kinds = ", ".join(changes.types)
        changes.emit(f"scf.if {test} -> ({kinds}) {{\n{yes}\n}} else {{\n{no}\n}}")


@contextmanager
def each(count: Size) -> Iterator[Scalar]:
    """From 0 up. A negative count is none."""
    writer, trip = current_writer(), new_axis(count)
    bounds = f"{writer.index(0)} to {writer.index(count)} step {writer.index(1)}"
    with writer.block() as body:
        counter = writer.remember(("index", trip.key), writer.new_name())
        yield trip
    changes = _Changes(body)
    if names := changes.new_names():
        bounds += f" iter_args({changes.starting(names)}) -> ({', '.join(changes.types)})"
    text = changes.text(body, names, changes.passing("scf.yield", changes.after))
    changes.emit(f"scf.for {counter} = {bounds} {{\n{text}\n}}")


@contextmanager
def each_position(shape: Sequence[Size]) -> Iterator[list[Scalar]]:
    """In row-major order."""
    with ExitStack() as loops:
        yield [loops.enter_context(each(size)) for size in shape]


@contextmanager
def as_long_as(condition: Callable[[], Scalar]) -> Iterator[None]:
    """The body must set a variable."""
    writer = current_writer()
    with writer.block() as test:
        holds = writer.scalar(condition())
    with writer.block() as body:
        yield
    changes = _Changes(body)
    tested, carried, kinds = changes.new_names(), changes.new_names(), ", ".join(changes.types)
    first = changes.text(test, tested, changes.passing(f"scf.condition({holds})", tested))
    second = changes.text(body, carried, changes.passing("scf.yield", changes.after))
    changes.emit(
        f"scf.while ({changes.starting(tested)}) : ({kinds}) -> ({kinds}) {{\n{first}\n}} do {{\n"
        f"^bb0({', '.join(map('{}: {}'.format, carried, changes.types))}):\n{second}\n}}"
    )
