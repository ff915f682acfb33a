"""What the reader asks of an MLIR value: its shape, its element and its producer."""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from mlir import ir

from tilestep.passes.graph.access import Access, sizes_of, whole_of
from tilestep.schedules.elements import ELEMENTS

if TYPE_CHECKING:
    from tilestep.passes.mlir.graph.dimensions import Dimensions

DYNAMIC: int = ir.ShapedType.get_dynamic_size()
current_dimensions: ContextVar["Dimensions"] = ContextVar("dimensions")


class Unsupported(Exception):
    """An op stays as it is, for this reason."""


def whole(value: Any) -> tuple[Access, dict[str, int]]:
    return whole_of(value, element_of(value))


@sizes_of.register(ir.Value)
def shape_of(value: Any) -> tuple[int, ...]:
    """Dynamic sizes are open ones, from the current `Dimensions`."""
    kind = value.type
    if not isinstance(kind, ir.ShapedType):
        return ()
    if not isinstance(kind, ir.RankedTensorType | ir.MemRefType):
        raise Unsupported(f"it has an operand of type {kind}")
    return tuple(kind.shape) if kind.has_static_shape else current_dimensions.get().shape(value)


def is_ranked(value: Any) -> bool:
    return isinstance(value.type, ir.RankedTensorType | ir.MemRefType)


def element_of(value: Any) -> str:
    kind = value.type
    element = str(kind.element_type if isinstance(kind, ir.ShapedType) else kind)
    if element not in ELEMENTS or getattr(kind, "encoding", None) is not None:
        raise Unsupported(f"it works on {kind}")
    return element


def has_plain_layout(kind: Any) -> bool:
    """Whether a memref's type has no strides and no affine map of its own."""
    layout = kind.layout
    identity = ir.AffineMap.get_identity(kind.rank, kind.context)
    return isinstance(layout, ir.AffineMapAttr) and bool(layout.value == identity)


def producer(value: Any) -> Any:
    """The op that defines an MLIR value, or None for an argument or a constant array."""
    is_result = isinstance(value, ir.Value) and not isinstance(value.owner, ir.Block)
    return value.owner.operation if is_result else None
