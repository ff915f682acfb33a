"""Reads each op of a module as plain data. Nothing is fused here."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from mlir import ir

from tilestep.passes.graph.access import Access, GraphTensor, Linear, Unsupported, row_major
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Origin
from tilestep.passes.graph.ops import (
    Cast,
    Dataflow,
    Joining,
    Loops,
    Op,
    Padding,
    Reshape,
    Slice,
    Term,
)
from tilestep.passes.mlir.partial import COPY, decided
from tilestep.passes.mlir.reader.access import (
    RESHAPES,
    element_of,
    is_pure,
    is_ranked,
    is_structured,
    operations_in,
)
from tilestep.passes.mlir.reader.blockwise import unpacking_of
from tilestep.passes.mlir.reader.bounds import every_op
from tilestep.passes.mlir.reader.constants import Constants
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.memrefs import check_memrefs, strides_of
from tilestep.passes.mlir.reader.placeholders import append_of, number_of
from tilestep.passes.mlir.reader.shapes import FURTHER_COPY
from tilestep.passes.mlir.reader.sizing import Sizing
from tilestep.passes.mlir.reader.structured import (
    Body,
    Structured,
    enclosing_function,
    is_in_loop,
    location_of,
)
from tilestep.passes.mlir.source import Source
from tilestep.schedules.elements import Array
from tilestep.schedules.sizes import is_open


@dataclass(frozen=True)
class Skipped:
    """A convolution that stays as it was."""

    op: str
    location: str
    reason: str

    def __str__(self) -> str:
        return f"not tuned: {self.op} at {self.location}: {self.reason}"


class Reader:
    """Its graph has no nodes yet. There, op `i` is `ops[i]`, and tensor `j` is `values[j]`."""

    def __init__(self, module: ir.Operation, source: Source, sizing: Sizing) -> None:
        self.module, self.source, self.dimensions = module, source, sizing.dimensions
        self.ops, self.values = list(operations_in(module)), list[ir.Value]()
        self._known = Constants(module, source.resources)
        self._tensors: dict[ir.Value, GraphTensor] = {}
        self._constants: dict[GraphTensor, Array] = {}
        self._places: dict[ir.Block, Origin] = {}
        self._refused: dict[int, Unsupported] = {}
        with self.reading():
            ops = tuple(self._read(number, op) for number, op in enumerate(self.ops))
            measured = frozenset(map(self.tensor_of, list(self.dimensions.measured)))
        late = {
            tensor: source.external.values[number]
            for value, tensor in self._tensors.items()
            if source.external and (number := number_of(value)) is not None
        }
        leaves = self.dimensions.leaves.items()
        early = frozenset(name for name, leaf in leaves if leaf.value in sizing.early)
        flow = Dataflow(ops, self._constants, late, measured)
        self.graph = Graph((), early, flow=flow, refused=self._refused)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """All work on the module's values happens under this."""
        with self.module.context, ir.Location.unknown(), self.dimensions.active():
            yield

    def location_of(self, op: ir.Operation) -> str:
        return location_of(op, self.source.name)

    def tensor_of(self, value: ir.Value) -> GraphTensor:
        if (tensor := self._tensors.get(value)) is None:
            shape = shape_of(value) if is_ranked(value) else ()
            element, strides = str(value.type), row_major(shape)
            with suppress(Unsupported):  # which an op that works on it finds again
                element = element_of(value)
                if isinstance(value.type, ir.MemRefType):
                    strides = tuple(strides_of(value))
            tensor = GraphTensor(len(self.values), shape, element, strides, is_seen=True)
            self._tensors[value] = tensor
            self.values.append(value)
            if (array := self._known(value)) is not None:
                self._constants[tensor] = array
        return tensor

    def _read(self, number: int, op: ir.Operation) -> Op:
        if (place := self._places.get(op.block)) is None:
            place = self._places[op.block] = _place_of(op, len(self._places), self.source)
        inner = every_op(op)[:-1] if op.name.startswith(("linalg.", "tensor.")) else []
        results = tuple(map(self.tensor_of, op.results))
        plain = Op(
            number,
            op.name,
            replace(
                place,
                locations=(self.location_of(op),),
                updates_memory=not results,
                decided=decided(op),
            ),
            tuple(map(self.tensor_of, op.operands)),
            tuple(map(self.tensor_of, _captured(op, inner))),
            results,
            is_pure(op),
            is_free=not place.is_in_loop,
        )
        if is_structured(op):
            return unpacking_of(op, plain, self._known) or self._loops(op, plain)
        is_view = op.name.startswith("tensor.") and op.operands and op.results
        are_ranked = is_view and is_ranked(op.operands[0]) and is_ranked(op.results[0])
        return self._view(op, plain) if are_ranked else plain

    def _view(self, op: ir.Operation, plain: Op) -> Op:
        if op.name in RESHAPES:
            listed = None if op.name == "tensor.reshape" else op.attributes["reassociation"]
            groups = None if listed is None else tuple(tuple(i.value for i in x) for x in listed)
            is_known = op.result not in self.dimensions.measured
            return Reshape(**vars(plain), groups=groups, has_known_sizes=is_known)
        match op.name:
            case "tensor.cast":
                return Cast(**vars(plain))
            case "tensor.concat":
                return Joining(**vars(plain), dim=op.attributes["dim"].value)
            case "tensor.extract_slice":
                return Slice(**vars(plain), dims=self._sliced(op))
            case "tensor.insert_slice":
                return _padding(plain, [(at, n) for at, _, n in self.dimensions.slice(op)], None)
            case "tensor.pad":
                fill = self._known(list(op.regions[0].blocks[0].operations)[-1].operands[0])
                low, high = self.dimensions.mixed(op, ["static_low", "static_high"], 1)
                if fill is not None and not any(map(_is_negative, high)):
                    return _padding(plain, [(before, 1) for before in low], fill)
        return plain

    def _sliced(self, op: ir.Operation) -> tuple[Linear, ...] | None:
        kept, dims = list(enumerate(op.result.type.shape)), []
        cuts = zip(self.dimensions.slice(op), op.attributes["static_sizes"], strict=True)
        for (offset, _, stride), size in cuts:
            if not _runs_forward(offset, stride):
                return None
            # Dimensions of size 1 may have been dropped; their index is 0 either way.
            index = Linear.of(str(kept.pop(0)[0])) if kept and kept[0][1] == size else Linear()
            dims.append(index * stride + offset)
        return None if kept else tuple(dims)

    def _loops(self, op: ir.Operation, plain: Op) -> Op:
        is_wanted = "conv" in op.name or "matmul" in op.name
        try:
            own = Structured(op)
            is_wanted = own.is_product
            extents = own.extents
        except Unsupported as reason:
            self._refused |= {plain.number: reason} if is_wanted else {}
            return plain
        copied, is_relayout = None, False
        with suppress(Unsupported):
            copied = own.copied and self._access(own.copied)
            if COPY in op.attributes and not op.results:
                check_memrefs(own.operands[-1], list(own.operands[:-1]))
            is_relayout = COPY in op.attributes
        is_mapped = own.is_elementwise and op.results and plain.result not in self._constants
        return Loops(
            **vars(plain),
            maps=own.maps,
            axes=own.axes,
            used=own.used,
            extents=extents,
            copied=copied,
            mapping=self._term(own, ()) if is_mapped else "it maps no elements",
            reduction=self._term(own, (-1, *own.factors)) if own.reduces else "it does not reduce",
            is_relayout=is_relayout,
            append=append_of(op) if self.source.is_onnx else None,
        )

    def _term(self, own: Structured, kept: tuple[int, ...]) -> Term | str:
        try:
            formula = (body := Body(own, self._known, kept)).formula
            on_memrefs = not own.op.results
            kinds = {isinstance(x.type, ir.MemRefType) for x in own.operands if shape_of(x)}
            if kinds - {on_memrefs}:
                raise Unsupported("it mixes tensors and memrefs")
            if on_memrefs:
                check_memrefs(own.operands[-1], [own.operands[i] for i in own.factors])
        except Unsupported as reason:
            return str(reason)
        return Term(formula, list(map(self._access, body.sources)))

    def _access(self, access: Access) -> Access:
        return access.with_values(self.tensor_of)


def _place_of(op: ir.Operation, block: int, source: Source) -> Origin:
    """What all the ops of its block share."""
    function = enclosing_function(op.parent)
    name = function.attributes["sym_name"].value if function.name == "func.func" else ""
    is_repeated = FURTHER_COPY in function.attributes
    is_bound = is_in_loop(op) and not source.is_onnx  # whose loops yield new tensors anyway
    return Origin(function=name, block=block, is_repeated=is_repeated, is_in_loop=is_bound)


def _captured(op: ir.Operation, inner: list[ir.Operation]) -> list[ir.Value]:
    blocks = (block for each in (op, *inner) for region in each.regions for block in region)
    own = {x for block in blocks for x in block.arguments} if inner else set()
    own.update(result for each in inner for result in each.results)
    return [value for each in inner for value in each.operands if value not in own]


def _padding(plain: Op, layout: list[tuple[int, int]], fill: Array | None) -> Op:
    is_plain = len(layout) == len(plain.operands[0].shape)
    is_plain &= all(_runs_forward(*each) for each in layout)
    return Padding(**vars(plain), layout=tuple(layout), fill=fill) if is_plain else plain


def _runs_forward(offset: int, stride: int) -> bool:
    return not (_is_negative(offset) or is_open(stride) or stride < 1)


def _is_negative(amount: int) -> bool:
    """An open one is not: its op would be invalid."""
    return not is_open(amount) and amount < 0
