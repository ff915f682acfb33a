"""What the reader asks of MLIR's values and ops, short of their dynamic sizes."""

from collections.abc import Iterator

from mlir import ir
from mlir.dialects import linalg

from tilestep.passes.graph.access import Unsupported, element_in
from tilestep.schedules.elements import ELEMENTS

DYNAMIC: int = ir.ShapedType.get_dynamic_size()
RESHAPES = "tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape"


def is_ranked(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType | ir.MemRefType)


@element_in.register(ir.Value)
def element_of(value: ir.Value) -> str:
    kind = value.type
    element = str(kind.element_type if isinstance(kind, ir.ShapedType) else kind)
    if element not in ELEMENTS or getattr(kind, "encoding", None) is not None:
        raise Unsupported(f"it works on {kind}")
    return element


def has_plain_layout(kind: ir.Type) -> bool:
    """Whether a memref's type has no strides and no affine map of its own."""
    layout = kind.layout
    identity = ir.AffineMap.get_identity(kind.rank, kind.context)
    return isinstance(layout, ir.AffineMapAttr) and bool(layout.value == identity)


def producer(value: ir.Value) -> ir.Operation | None:
    """The op that defines an MLIR value, or None for an argument or a constant array."""
    is_result = isinstance(value, ir.Value) and not isinstance(value.owner, ir.Block)
    return value.owner.operation if is_result else None


def is_inside(value: ir.Value, body: ir.Block) -> bool:
    op = producer(value)
    return bool((value.owner if op is None else op.block) == body)


def operations_in(op: ir.Operation | ir.OpView) -> Iterator[ir.Operation]:
    """All ops inside `op` in program order, without the scalar bodies of linalg and tensor ops."""
    for region in op.regions:
        for block in region:
            for inner in list(block.operations):
                yield inner.operation
                if not inner.operation.name.startswith(("linalg.", "tensor.")):
                    yield from operations_in(inner)


def is_pure(op: ir.Operation) -> bool:
    kinds = "linalg.", "tensor.", "arith.constant", "memref.get_global"
    return op.name.startswith(kinds) and not any(
        isinstance(x.type, ir.MemRefType) for x in op.operands
    )


def is_structured(op: ir.Operation) -> bool:
    return bool(op.name.startswith("linalg.") and len(op.regions) and linalg.get_indexing_maps(op))
