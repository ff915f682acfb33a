"""Follows an access through ops that only re-index: reshapes, slices, transposes and padding."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from mlir import ir

from tilestep.passes.graph.access import Access, Linear, merge_dims, split_dim
from tilestep.passes.mlir.reader.access import Unsupported, is_structured, producer
from tilestep.passes.mlir.reader.constants import Constants
from tilestep.passes.mlir.reader.dimensions import current_dimensions, shape_of
from tilestep.passes.mlir.reader.structured import Structured, literal_of
from tilestep.schedules.conv.problem import InnerWindow, Window
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import is_at_most, is_open

RESHAPES = ("tensor.expand_shape", "tensor.collapse_shape", "tensor.reshape")


def reshaped(
    op: ir.Operation, access: Access, to: ir.Value, extents: Mapping[str, int]
) -> Access | None:
    """The same elements in `to`, which is on the other side of a reshape."""
    shape, dims = shape_of(to), []
    if op.result in current_dimensions.get().measured:
        return None
    if op.name == "tensor.reshape":
        parts = split_dim(merge_dims(access.dims, access.shape), shape, extents)
        return None if parts is None else Access(to, access.type, tuple(parts))
    groups = [[index.value for index in group] for group in op.attributes["reassociation"]]
    if not groups:
        return Access(to, access.type, (Linear(),) * len(shape))
    for position, group in enumerate(groups):
        if len(shape) > len(access.dims):
            parts = split_dim(access.dims[position], [shape[i] for i in group], extents)
        else:
            parts = [merge_dims([access.dims[i] for i in group], [access.shape[i] for i in group])]
        if parts is None:
            return None
        dims += parts
    return Access(to, access.type, tuple(dims))


def loops_of(structured: Structured, operand: int, access: Access) -> dict[str, Linear] | None:
    """The op's loop axes in terms of `access`, if the operand's map is a permutation."""
    pairs = list(zip(structured.access(operand).dims, access.dims, strict=True))
    loops = {own.axis: dim for own, dim in pairs if own.axis}
    is_permutation = len(loops) == sum(own != Linear() for own, _ in pairs)
    return loops if is_permutation and all(o.axis or d == Linear() for o, d in pairs) else None


@dataclass(frozen=True)
class Tracer:
    constants: Constants
    owned: Container[ir.Operation]  # ops that a kernel has taken over: their results are final

    def trace(self, access: Access, extents: Mapping[str, int]) -> Access:
        """Back to the value that really holds the data, or to constants."""
        while not access.is_constant and not access.tables:
            if (array := self.constants(access.value)) is not None:
                return access if access.is_open(extents) else replace(access, value=array)
            op = producer(access.value)
            try:
                before = None if op is None or op in self.owned else _before(op, access, extents)
            except Unsupported:
                before = None
            if before is None:
                break
            access = before
        return access

    def scalar(self, value: ir.Value) -> Array | None:
        """The one constant that a value is filled with."""
        shape = shape_of(value)
        extents = {str(i): size for i, size in enumerate(shape)}
        traced = self.trace(Access(value, "", tuple(map(Linear.of, extents))), extents)
        values = traced.along(extents) if traced.is_constant else None
        return values if values is not None and values.size == 1 else None

    def unpad(
        self,
        image: Access,
        windows: dict[str, Window],
        extents: Mapping[str, int],
        may_spread: bool,
    ) -> tuple[Access, dict[str, Window], str]:
        """The image before its padding, the windows over that, and the padding's value."""
        sizes = {axis: window.size for axis, window in windows.items()}
        image = self.trace(image, {**extents, **sizes})
        op = producer(image.value)
        found = self._padding(op, may_spread) if op is not None and op not in self.owned else None
        if found is None:
            return image, windows, "0"
        source, fill, layout = found
        dims, inner = list(image.dims), dict(windows)
        for position, (size, (before, spread)) in enumerate(
            zip(shape_of(source), layout, strict=True)
        ):
            dim = dims[position]
            if (before, spread, size) == (0, 1, image.shape[position]):
                continue
            axis = Linear(dim.terms).axis
            starts_inside = dim.offset != 0 and not is_at_most(dim.offset, before)
            if axis not in windows or starts_inside or size < 1:
                return image, windows, "0"
            old, pad = windows[axis], before - dim.offset
            if spread > 1 and is_open(pad, old.kernel):
                return image, windows, "0"
            window = Window(size, old.out, old.kernel, old.stride, old.dilation, pad, spread)
            has_no_more = before + (size - 1) * spread + 1 == image.shape[position]
            inner[axis] = inside(window) if has_no_more else window
            dims[position] = Linear.of(axis)
        sizes = {axis: window.size for axis, window in inner.items()}
        unpadded = Access(source, image.type, tuple(dims))
        return self.trace(unpadded, {**extents, **sizes}), inner, literal_of(fill, image.type)

    def _padding(
        self, op: ir.Operation, may_spread: bool
    ) -> tuple[ir.Value, Array, list[tuple[int, int]]] | None:
        """The source, the fill, and for each dimension where the source starts and its stride."""
        dimensions = current_dimensions.get()
        if op.name == "tensor.pad":
            body = list(op.regions[0].blocks[0].operations)
            fill = self.constants(body[-1].operands[0])
            low, high = dimensions.mixed(op, ["static_low", "static_high"], 1)
            layout = [(before, 1) for before in low]
            if any(map(_is_negative, high)):
                return None
        elif op.name == "tensor.insert_slice":
            fill = self.scalar(op.operands[1])
            layout = [(offset, stride) for offset, _, stride in dimensions.slice(op)]
            is_spread = any(stride > 1 for _, stride in layout)
            if is_spread and (not may_spread or fill is None or fill.any()):
                return None
        else:
            return None
        is_plain = len(layout) == len(shape_of(op.operands[0]))
        is_plain &= not any(_is_negative(at) or is_open(step) or step < 1 for at, step in layout)
        if fill is None or not is_plain:
            return None
        return op.operands[0], fill, layout


def inside(window: Window) -> Window:
    """For a window that is known to end inside its input."""
    return window if window.ends_inside else InnerWindow(*vars(window).values())


def _is_negative(amount: int) -> bool:
    """An open one is not: its op would be invalid."""
    return not is_open(amount) and amount < 0


def _before(op: ir.Operation, access: Access, extents: Mapping[str, int]) -> Access | None:
    if not isinstance(access.value.type, ir.RankedTensorType):
        return None
    if op.name in RESHAPES:
        return reshaped(op, access, op.operands[0], extents)
    if op.name == "tensor.cast":
        return replace(access, value=op.operands[0])
    if op.name == "tensor.extract_slice":
        kept, dims = list(zip(access.value.type.shape, access.dims, strict=True)), []
        cuts = zip(current_dimensions.get().slice(op), op.attributes["static_sizes"], strict=True)
        for (offset, _, stride), size in cuts:
            if _is_negative(offset) or is_open(stride) or stride < 1:
                return None
            # Dimensions of size 1 may have been dropped; their index is 0 either way.
            index = kept.pop(0)[1] if kept and kept[0][0] == size else Linear()
            dims.append(index * stride + offset)
        return None if kept else Access(op.operands[0], access.type, tuple(dims))
    if is_structured(op) and (source := (copy := Structured(op)).copied) is not None:
        pairs = zip(copy.maps[-1], access.dims, strict=True)
        return source.substitute({own.axis: dim for own, dim in pairs if own.axis})
    return None
