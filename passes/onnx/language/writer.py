"""Writes one function as MLIR text: its blocks, its constants and its scalar arithmetic."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import reduce
from hashlib import sha256
from itertools import count

import numpy as np

from tilestep.passes.onnx.language.elements import (
    BOOL,
    OPERATIONS,
    DType,
    is_float,
    scalar_type,
    stored_type,
)
from tilestep.passes.onnx.language.scalars import Scalar, Size, equal, lift, settled, where
from tilestep.schedules.elements import Array

WEIGHTS = "tilestep.weights"  # marks a constant whose data is bound after parsing
_MOST_INLINE_ELEMENTS = 16
_VALUE = re.compile(r"%v\d+")


def quoted(text: str) -> str:
    """An MLIR string in which nothing of the user's text is syntax, or looks like a value."""
    plain = re.sub(
        rb"[^\w ./:,'-]", lambda found: b"\\%02X" % found[0][0], text.encode(errors="replace")
    )
    return f'"{plain.decode()}"'


def tensor_type(shape: Sequence[Size], dtype: DType) -> str:
    sizes = "".join(f"{n if isinstance(n, int) else '?'}x" for n in map(settled, shape))
    return f"tensor<{sizes}{stored_type(dtype)}>"


@dataclass
class TextBlock:
    statements: list[tuple[Sequence[str], str]] = field(default_factory=list)  # results and text
    values: dict[object, str] = field(default_factory=dict)  # what has been computed here

    def text(self) -> str:
        """Without the statements whose results nothing uses."""
        used: set[str] = set()
        kept = []
        for results, text in reversed(self.statements):
            if not results or used.intersection(results):
                used.update(_VALUE.findall(text))
                kept.append(text)
        return "\n".join(reversed(kept))


class Writer:
    def __init__(self, weights: dict[str, Array]) -> None:
        """`weights` collects the large constants by their content."""
        self.location = ""  # the name of the node being lowered
        self.numbers = count()
        self.fixed_sizes: dict[Scalar, int] = {}  # symbolic sizes that turned out to have one value
        self._weights = weights
        self._blocks = [TextBlock()]

    @property
    def is_nested(self) -> bool:
        return len(self._blocks) > 1

    def text(self) -> str:
        return self._blocks[0].text()

    def new_name(self) -> str:
        return f"%v{next(self.numbers)}"

    def emit(self, text: str) -> str:
        return self.emit_many(text, 1)[0]

    def emit_many(self, text: str, results: int, *, has_effects: bool = False) -> list[str]:
        """An op without results or with effects is kept even if nothing uses it."""
        names = [self.new_name() for _ in range(results)]
        text = f"{', '.join(names)} = " * bool(names) + f"{text} loc({quoted(self.location)})"
        self._blocks[-1].statements.append(([] if has_effects else names, text))
        return names

    @contextmanager
    def block(self, resumed: TextBlock | None = None) -> Iterator[TextBlock]:
        self._blocks.append(resumed or TextBlock())
        try:
            yield self._blocks[-1]
        finally:
            self._blocks.pop()

    def recall(self, key: object) -> str | None:
        return next((b.values[key] for b in reversed(self._blocks) if key in b.values), None)

    def remember(self, key: object, name: str) -> str:
        self._blocks[-1].values[key] = name
        return name

    def constant(self, array: Array) -> str:
        """At the top of the function, so that every block sees it."""
        kind, mark = tensor_type(array.shape, array.dtype), ""
        if array.size > _MOST_INLINE_ELEMENTS and any(array.strides):
            array = np.require(array, requirements=["C", "A"])
            array = array.view(np.int8) if array.dtype == BOOL else array
            digest = sha256(array.reshape(-1).view(np.uint8).data).hexdigest()[:16]
            name = f"weights_{digest}_{'x'.join(map(str, array.shape))}_{stored_type(array.dtype)}"
            self._weights.setdefault(name, array)
            mark, array = f'{{{WEIGHTS} = "{name}"}} ', np.zeros((), array.dtype)
        data = (array if any(array.strides) else array.flat[:1]).tobytes()
        literal = f'"0x{data.hex()}"' if array.size else ""
        with self.block(self._blocks[0]):
            text = f"arith.constant {mark}dense<{literal}> : {kind}"
            return self.recall(text) or self.remember(text, self.emit(text))

    def index(self, size: Size) -> str:
        value = lift(size)
        if name := self.recall(("index", value.key)):
            return name
        if value.op == "constant":
            text = f"arith.constant {value.literal} : index"
        else:
            text = f"arith.index_cast {self.scalar(value)} : i64 to index"
        return self.remember(("index", value.key), self.emit(text))

    def mixed(self, sizes: Sequence[Size]) -> str:
        """A list of numbers and values, as slices and pads spell theirs."""
        parts = (str(n) if isinstance(n, int) else self.index(n) for n in map(settled, sizes))
        return f"[{', '.join(parts)}]"

    def scalar(self, value: Scalar) -> str:
        return self.recall(value.key) or self.remember(value.key, self._compute(value))

    def stored(self, value: Scalar) -> str:
        name = self.scalar(value)
        return self.emit(f"arith.extui {name} : i1 to i8") if value.dtype == BOOL else name

    def loaded(self, name: str, dtype: DType) -> str:
        if dtype != BOOL:
            return name
        return self.emit(f"arith.cmpi ne, {name}, {self.emit('arith.constant 0 : i8')} : i8")

    def check(self, condition: Scalar, complaint: str) -> None:
        if not self.recall(("checked", condition.key)):
            message = quoted(f"{self.location}: {complaint}")
            self.emit_many(f"cf.assert {self.scalar(condition)}, {message}", 0)
            self.remember(("checked", condition.key), complaint)

    def _compute(self, value: Scalar) -> str:
        kind, args, tensor = scalar_type(value.dtype), value.args, value.tensor
        match value.op:
            case "constant":
                return self.emit(f"arith.constant {_literal(value)} : {kind}")
            case "axis":
                index = self.recall(("index", value.key))
                return self.emit(f"arith.index_cast {index} : index to i64")
            case "dim":
                position = self.index(value.literal[0])
                size = self.emit(f"tensor.dim {tensor.value}, {position} : {tensor.type}")
                return self.emit(f"arith.index_cast {size} : index to i64")
            case "load":
                place = ", ".join(map(self.index, args))
                element = self.emit(f"tensor.extract {tensor.value}[{place}] : {tensor.type}")
                return self.loaded(element, value.dtype)
            case "checked":
                self.check(args[1], value.literal)
                return self.scalar(args[0])
            case "polynomial":
                terms = (
                    self._chain("muli", [*term.args, *[lift(n)] * (n != 1 or not term.args)])
                    for term, n in zip(args, value.literal, strict=True)
                )
                return reduce(lambda a, b: self.emit(f"arith.addi {a}, {b} : i64"), terms)
            case "broadcast":
                return self.scalar(reduce(lambda a, b: where(equal(a, 1), b, a), args))
            case "cast" | "bitcast":
                return self._convert(args[0], value.dtype, keeps_bits=value.op == "bitcast")
        operands = ", ".join(map(self.scalar, args))
        if value.op == "where":
            return self.emit(f"arith.select {operands} : {kind}")
        spelling = OPERATIONS[value.op].spelling(args[0].dtype)
        return self.emit(f"{spelling} {operands} : {scalar_type(args[0].dtype)}")

    def _chain(self, name: str, operands: Sequence[Scalar]) -> str:
        names = map(self.scalar, operands)
        return reduce(lambda a, b: self.emit(f"arith.{name} {a}, {b} : i64"), names)

    def _convert(self, value: Scalar, dtype: DType, *, keeps_bits: bool) -> str:
        source, name = value.dtype, self.scalar(value)
        old, new = scalar_type(source), scalar_type(dtype)
        if old == new:
            return name
        widens, sign = source == BOOL or dtype.itemsize > source.itemsize, "us"[source.kind == "i"]
        if keeps_bits:
            conversion = "bitcast"
        elif is_float(source) and is_float(dtype):
            conversion = "extf" if widens else "truncf"
        elif is_float(source):
            conversion = "fptosi" if dtype.kind == "i" else "fptoui"
        elif is_float(dtype):
            conversion = f"{sign}itofp"
        else:
            conversion = f"ext{sign}i" if widens else "trunci"
        return self.emit(f"arith.{conversion} {name} : {old} to {new}")


def _literal(value: Scalar) -> str:
    """Floats by their bits, which is exact and also spells infinities."""
    if is_float(value.dtype):
        bits = np.array(value.literal, value.dtype).view(f"u{value.dtype.itemsize}")
        return f"0x{int(bits):X}"
    return str(int(value.literal))


_writer: ContextVar[Writer] = ContextVar("writer")
current_writer = _writer.get


@contextmanager
def writing(writer: Writer) -> Iterator[Writer]:
    token = _writer.set(writer)
    try:
        yield writer
    finally:
        _writer.reset(token)
