"""A module as a `Graph`, and the way back from that graph to the module's ops and values."""

from dataclasses import replace
from functools import cache

from mlir import ir

from tilestep.passes.graph.access import Access, GraphTensor, row_major
from tilestep.passes.graph.graph import Graph
from tilestep.passes.graph.nodes import Concat, Node, Origin
from tilestep.passes.mlir import partial
from tilestep.passes.mlir.reader.access import element_of
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.fusion import Claim
from tilestep.passes.mlir.reader.memrefs import strides_of
from tilestep.passes.mlir.reader.reader import Reader
from tilestep.passes.mlir.reader.shapes import FURTHER_COPY
from tilestep.passes.mlir.reader.structured import enclosing_function, is_in_loop


class Reading:
    """Node `i` of the graph stands for `ops[i]`, and tensor number `j` for `values[j]`."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.values = reader, list[ir.Value]()
        self.ops = [claim.ops for claim in reader.claims]
        self.tensor_of = cache(self._new_tensor)
        self._blocks: dict[ir.Block, int] = {}

    def graph(self) -> Graph:
        with self.reader.reading():
            return Graph(tuple(map(self._detached, self.reader.claims)), self.reader.early)

    def number_of(self, block: ir.Block) -> int:
        return self._blocks.setdefault(block, len(self._blocks))

    def _new_tensor(self, value: ir.Value) -> GraphTensor:
        shape, is_memref = shape_of(value), isinstance(value.type, ir.MemRefType)
        strides = tuple(strides_of(value)) if is_memref else row_major(shape)
        facts = shape, element_of(value), strides, self.reader.escapes(value)
        self.values.append(value)
        return GraphTensor(len(self.values) - 1, *facts)

    def _access(self, access: Access) -> Access:
        tables = {
            dim: (axis, self._access(table) if isinstance(table, Access) else table)
            for dim, (axis, table) in access.tables.items()
        }
        value = access.value if access.is_constant else self.tensor_of(access.value)
        return replace(access, value=value, tables=tables)

    def _detached(self, claim: Claim) -> Node:
        ops, node = claim.ops, claim.node.with_reads(self._access)
        if isinstance(node, Concat):
            parts = [replace(part, result=self._access(part.result)) for part in node.parts]
            node = replace(node, parts=parts)
        function = enclosing_function(ops[0])
        origin = Origin(
            locations=tuple(map(self.reader.location_of, ops)),
            function=function.attributes["sym_name"].value if function.name == "func.func" else "",
            block=self.number_of(ops[-1].block),
            is_repeated=FURTHER_COPY in function.attributes,
            updates_memory=not ops[-1].results,
            is_in_loop=is_in_loop(ops[0]),
            decided=partial.decided(ops[0]),
        )
        return replace(node, result=self._access(node.result), origin=origin)
