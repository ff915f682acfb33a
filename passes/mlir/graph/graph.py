"""A module as a graph of kernels, with the ops that stay as they are around it."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
from mlir import ir

from tilestep.passes.mlir import partial
from tilestep.passes.mlir.graph.access import (
    Access,
    Unsupported,
    producer,
    whole,
)
from tilestep.passes.mlir.graph.attention import attention_node
from tilestep.passes.mlir.graph.constants import Constants
from tilestep.passes.mlir.graph.fusion import Arithmetic, drop_unused, fuse_consumers, fuse_epilogue
from tilestep.passes.mlir.graph.inlining import Inliner
from tilestep.passes.mlir.graph.nodes import Concat, Convolution, Node, Pointwise, is_in_loop
from tilestep.passes.mlir.graph.recognise import is_product, recognise
from tilestep.passes.mlir.graph.rows import row_ops, rows_node
from tilestep.passes.mlir.graph.shapes import FURTHER_COPY
from tilestep.passes.mlir.graph.sizing import Sizing
from tilestep.passes.mlir.graph.structured import (
    Body,
    Structured,
    enclosing_function,
    is_structured,
    operations_in,
)
from tilestep.passes.mlir.graph.views import Tracer, reshaped
from tilestep.passes.mlir.source import Source
from tilestep.schedules.formula import identity, inputs_of
from tilestep.schedules.sizes import unknowns_in

_FILE_LOCATION = re.compile(r'"([^"]*)":(\d+):(\d+)')


@dataclass(frozen=True)
class Skipped:
    """A convolution that stays as it was."""

    op: str
    location: str
    reason: str

    def __str__(self) -> str:
        return f"not tuned: {self.op} at {self.location}: {self.reason}"


def location_of(op: Any, source_name: str) -> str:
    """The name that an importer gave the op, else its place in a file."""
    if op.location.is_a_name():
        return str(op.location.name_str)
    found = _FILE_LOCATION.search(str(op.location))
    if found is None:
        return source_name
    return f"{source_name if found[1] == '-' else found[1]}:{found[2]}:{found[3]}"


class Graph:
    """With `everything`, pooling and elementwise ops become kernels too, not only convolutions."""

    def __init__(
        self,
        module: Any,
        source: Source,
        sizing: Sizing,
        *,
        everything: bool,
        only: Any = None,
        may_pair: bool = False,
        fuses_attention: bool = True,
    ) -> None:
        """`only` restricts it to the convolution that is this op. `may_pair` is for attention."""
        self.module, self.dimensions, self._early = module, sizing.dimensions, sizing.early
        self.constants = Constants(module, source.resources)
        self._source_name, self._may_pair = source.name, may_pair
        self._fuses_attention = fuses_attention
        self.skipped: list[Skipped] = []
        self._owner: dict[Any, Node] = {}
        self._read: set[Any] = set()
        self._destinations: set[Any] = set()
        self._tracer = Tracer(self.constants, self._owner)
        self._ops = list(operations_in(module))

        with self.reading():
            self._find_nodes(everything, only)
        self.obsolete: dict[Any, None] = {}  # ops to erase, users before their producers
        self.nodes = self._live_nodes()
        producers = {n.result.value: n for n in self.nodes if n.ops[-1].results}
        self.flow = nx.DiGraph()
        self.flow.add_nodes_from(self.nodes)
        for node in self.nodes:
            values = (access.value for access in node.reads if not access.is_constant)
            self.flow.add_edges_from((producers[v], node) for v in values if v in producers)

    @property
    def convolutions(self) -> list[Convolution]:
        return [node for node in self.nodes if isinstance(node, Convolution)]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """All work on the graph's values happens under this."""
        with self.module.context, ir.Location.unknown(), self.dimensions.active():
            yield

    def is_known_early(self, sizes: object) -> bool:
        """Whether all the sizes in it are worked out, and checked, before any kernel runs."""
        return all(self.dimensions.leaves[name].value in self._early for name in unknowns_in(sizes))

    def location_of(self, op: Any) -> str:
        return location_of(op, self._source_name)

    def position_of(self, node: Node) -> int:
        return self._ops.index(node.ops[0])

    def escapes(self, value: Any) -> bool:
        """Whether an op that stays needs it as an ordinary tensor."""
        is_used = any(not self._is_gone(use.owner.operation) for use in value.uses)
        return is_used or value in self._destinations or value in self.dimensions.measured

    def _find_nodes(self, everything: bool, only: Any) -> None:
        ops = [op for op in self._ops if is_structured(op) and (only is None or op == only)]
        # Layers first, so that they get the first claim on the ops that follow them.
        later = {op: None for op in ops if everything and not self._is_layer(op)}
        for op in ops:
            if op not in later:
                self._take_convolution(op, everything)
        self._find_each(self._rows, later)
        for op in later:
            self._take_convolution(op, everything)
        for finder in (self._arithmetic, self._movement) if everything else ():
            self._find_each(finder, self._ops)

    def _find_each(self, finder: Callable[[Any], Node | None], ops: Iterable[Any]) -> None:
        for op in ops:
            if op not in self._owner and len(op.results) == 1 and not is_in_loop(op):
                with suppress(Unsupported):
                    self._add(finder(op))

    def _is_layer(self, op: Any) -> bool:
        """Whether it slides a window or multiplies by weights, and so is no part of a softmax."""
        if partial.decided(op):  # an attention kernel would not keep its decisions
            return True
        try:
            structured = Structured(op)
        except Unsupported:
            return True
        if any(len(dim.terms) > 1 for dims in structured.maps for dim in dims):
            return True
        factors = structured.operands[:-1]
        return is_product(structured) and any(self.constants(x) is not None for x in factors)

    def _rows(self, op: Any) -> Node | None:
        if is_product(Structured(op)) or not (found := row_ops(op, self._tracer, self._read)):
            return None
        with suppress(Unsupported):
            if self._fuses_attention:
                return attention_node(found, self._tracer, self._read, may_pair=self._may_pair)
        return rows_node(found, self._tracer, self._read)

    def _add(self, node: Node | None) -> None:
        if node is None:
            return
        if node.destination is not None:
            self._destinations.add(node.destination)
            self._read.add(node.destination)
        self._owner.update(dict.fromkeys(node.ops, node))
        self._read.update(access.value for access in node.reads if not access.is_constant)

    def _take_convolution(self, op: Any, with_pooling: bool) -> None:
        is_wanted = "conv" in op.name or "matmul" in op.name
        try:
            structured = Structured(op)
            is_wanted = is_product(structured)
            is_reduction = structured.axes_of(-1) != set(structured.axes)
            if op not in self._owner and (
                is_wanted or (with_pooling and is_reduction and op.results)
            ):
                node = recognise(structured, self._tracer)
                if op.results and not is_in_loop(op):
                    fuse_epilogue(node, self._tracer, self._read)
                self._add(node)
        except Unsupported as reason:
            skipped = Skipped(op.name, self.location_of(op), str(reason))
            is_repeated = FURTHER_COPY in enclosing_function(op).attributes
            if is_wanted and not is_repeated:
                self.skipped.append(skipped)

    def _arithmetic(self, op: Any) -> Node | None:
        if not is_structured(op) or (structured := Structured(op)).copied:
            return None
        return self._pointwise(structured, fuses=True)

    def _movement(self, op: Any) -> Node | None:
        """Copies that the kernels after them could not do in passing. Unread ones are dropped."""
        if is_structured(op):
            structured = Structured(op)
            moves_data = structured.copied and structured.copied.axes
            return self._pointwise(structured, fuses=False) if moves_data else None
        if op.name == "tensor.collapse_shape" and op.result in self._read:
            source, extents = whole(op.operands[0])
            result = reshaped(op, source, op.result, extents)
            copy = result and self._copy(op, source, result, extents)
            return copy if copy and producer(copy.sources[0].value) in self._owner else None
        if op.name == "tensor.concat" and self.constants(op.result) is None:
            result, extents = whole(op.result)
            dim, start, parts = op.attributes["dim"].value, 0, []
            for value in op.operands:
                source, sizes = whole(value)
                dims = tuple(d + start * (i == dim) for i, d in enumerate(source.dims))
                pairs = zip(sizes.values(), extents.values(), strict=True)
                if any(i != dim and (a == 1) != (b == 1) for i, (a, b) in enumerate(pairs)):
                    return None
                parts.append(self._copy(op, source, replace(result, dims=dims), sizes))
                start += sizes[str(dim)]
            return Concat([op], extents, result, parts)
        return None

    def _copy(self, op: Any, source: Access, result: Access, extents: dict[str, int]) -> Pointwise:
        source = self._tracer.trace(source, extents)
        self._require_plain(source, result)
        return Pointwise([op], extents, result, identity(result.type), [source])

    def _pointwise(self, structured: Structured, *, fuses: bool) -> Node | None:
        op, extents = structured.op, structured.extents
        if not structured.is_elementwise or self.constants(op.result) is not None:
            return None
        result = replace(structured.access(-1), value=op.result)
        self._require_plain(result)
        body = Body(structured, self.constants)
        arithmetic = Arithmetic(self._tracer, extents, first=0)
        formula = body.formula
        used = inputs_of(formula)
        inputs = [arithmetic.read(s) if i in used else -1 for i, s in enumerate(body.sources)]
        step = arithmetic.steps.inline(formula, inputs)
        node = Pointwise([op], extents, result, formula, [])
        if fuses:
            fused = fuse_consumers(node, arithmetic, step, self._read)
            node.ops, node.result = fused.ops, fused.result
            # Other branches join the run, as the two halves of a GELU do.
            formula, sources = arithmetic.steps.finish(fused.step), arithmetic.sources
            arithmetic = Inliner(self._tracer, extents, node.ops, self._read, first=0)
            step = arithmetic.formula(formula, sources, result.axes)
        (node.formula,), node.sources = drop_unused(
            [arithmetic.steps.finish(step)], arithmetic.sources, 0
        )
        return node

    @staticmethod
    def _require_plain(*accesses: Access) -> None:
        for access in accesses:
            if access.type in ("i1", "index") or 0 in access.shape:
                raise Unsupported("it works on booleans, indices, or an empty shape")

    def _live_nodes(self) -> list[Node]:
        """From the back: the nodes whose results are needed, and the ops that no longer are."""
        nodes: list[Node] = []
        needed: set[Any] = set()
        for op in reversed(self._ops):
            node = self._owner.get(op)
            if node is not None:
                self.obsolete[op] = None
                value = node.result.value
                is_live = isinstance(node, Convolution) or value in needed or self.escapes(value)
                if op == node.ops[-1] and is_live:
                    nodes.append(node)
                    needed.update(access.value for access in node.reads if not access.is_constant)
            elif _is_pure(op) and any(list(result.uses) for result in op.results):
                is_live = any(result in needed or self.escapes(result) for result in op.results)
                if not is_live:
                    self.obsolete[op] = None
        return nodes[::-1]

    def _is_gone(self, op: Any) -> bool:
        return op in self.obsolete or op.parent in self.obsolete


def _is_pure(op: Any) -> bool:
    on_values = not any(isinstance(value.type, ir.MemRefType) for value in op.operands)
    return on_values and op.name.startswith(
        ("linalg.", "tensor.", "arith.constant", "memref.get_global")
    )
