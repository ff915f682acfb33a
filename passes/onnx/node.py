"""A node as its operator sees it, and the table of operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilestep.passes.onnx.file import dtype_numbered
from tilestep.passes.onnx.language.elements import I64, DType, Refusal
from tilestep.passes.onnx.language.scalars import Size, cast, settled
from tilestep.passes.onnx.language.tensors import Tensor, constant

MICROSOFT = "com.microsoft"
# A list is one of ONNX's sequences, and None an input or an optional that is absent.
Value = Tensor | list[Tensor] | None
Operator = Callable[["OnnxNode"], Value | tuple[Value, ...]]
OPERATORS: dict[tuple[str, str], Operator] = {}  # by domain and name

_Operator = TypeVar("_Operator", bound=Operator)
_REQUIRED: object = object()


def operator(*names: str, domain: str = "") -> Callable[[_Operator], _Operator]:
    """The function returns the node's only output, or a tuple of them."""

    def register(function: _Operator) -> _Operator:
        OPERATORS.update({(domain, name): function for name in names})
        return function

    return register


@dataclass
class OnnxNode:
    """An attribute that its operator never reads is refused, unless it has its default value."""

    kind: str
    opset: int
    inputs: list[Value]
    attributes: dict[str, Any]
    outputs: Sequence[str]
    read: set[str] = field(default_factory=set)

    def __getitem__(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise Refusal(f"its input {position} is missing")
        return tensor

    def optional(self, position: int) -> Tensor | None:
        value = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(value, list):
            raise Refusal(f"its input {position} is a sequence, not a tensor")
        return value

    def tensors(self, first: int = 0) -> list[Tensor]:
        return [self[position] for position in range(first, len(self.inputs))]

    def sequence(self, position: int) -> list[Tensor]:
        if not isinstance(value := self.inputs[position], list):
            raise Refusal(f"its input {position} is no sequence")
        return value

    def wants(self, position: int) -> bool:
        return position < len(self.outputs) and bool(self.outputs[position])

    def get(self, name: str, default: object = _REQUIRED) -> Any:
        self.read.add(name)
        if name not in self.attributes and default is _REQUIRED:
            raise Refusal(f"its attribute {name} is missing")
        return self.attributes.get(name, default)

    def ignore(self, *names: str) -> None:
        self.read.update(names)

    def choice(self, name: str, *options: Any) -> Any:
        """The first option is the default."""
        if (value := self.get(name, options[0])) not in options:
            raise Refusal(f"its attribute {name} = {value!r} is not supported")
        return value

    def dtype(self, name: str, default: DType | None = None) -> DType:
        number = self.get(name, _REQUIRED if default is None else 0)
        return dtype_numbered(number) if number or default is None else default

    def axis(self, rank: int, default: object = _REQUIRED, name: str = "axis") -> int:
        return axis_of(self.get(name, default), rank, name)

    def parameter(self, name: str, position: int) -> Tensor | None:
        """What older opsets give as an attribute, and newer ones as an input."""
        value = self.get(name, None)
        return self.optional(position) if value is None else constant(value)

    def sizes(self, name: str, position: int) -> list[Size] | None:
        tensor = self.parameter(name, position)
        return None if tensor is None else sizes_in(tensor)

    def integers(self, name: str, position: int) -> list[int] | None:
        sizes = self.sizes(name, position)
        return None if sizes is None else [known_integer(size, name) for size in sizes]


def sizes_in(tensor: Tensor) -> list[Size]:
    return [settled(cast(element, I64)) for element in tensor.elements()]


def known_integer(size: Size, name: str) -> int:
    if not isinstance(size := settled(size), int):
        raise Refusal(f"its {name} must be a constant")
    return size


def axis_of(axis: int, rank: int, name: str = "axis") -> int:
    if not -rank <= axis < rank:
        raise Refusal(f"its {name} {axis} is out of range for rank {rank}")
    return axis % rank
