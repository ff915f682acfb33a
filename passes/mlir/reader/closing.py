"""Closes a graph, for a device without loops: the ops that only move elements join it."""

from dataclasses import replace

from mlir import ir

from tilestep.passes.graph.access import GraphTensor, Unsupported, row_major
from tilestep.passes.graph.graph import Assembled, Box, Copy, Ends, Graph
from tilestep.passes.graph.ops import Cast, Dataflow, Reshape
from tilestep.passes.mlir.reader.access import element_of, is_structured
from tilestep.passes.mlir.reader.dimensions import shape_of
from tilestep.passes.mlir.reader.reader import Reader
from tilestep.passes.mlir.reader.reading import Reading
from tilestep.passes.mlir.reader.shapes import public_functions
from tilestep.schedules.elements import Array
from tilestep.schedules.evaluate import VECTOR_OPS
from tilestep.schedules.sizes import is_open

_COPYING = "tensor.extract_slice", "tensor.insert_slice", "tensor.pad", "tensor.empty"
_WITHOUT_EFFECTS = "arith.", "math.", "affine.apply", "tensor.", "linalg.", "func.return"


def closed(graph: Graph, reading: Reading) -> tuple[Graph, list[tuple[ir.Operation, str]]]:
    """With each op that keeps a public function from running whole, and the reason."""
    closer, functions = _Closer(reading.reader, graph.flow), []
    for function in public_functions(reading.reader.module):
        ops = [op.operation for op in function.entry_block.operations]
        for op in ops:
            on_memory = any(isinstance(value.type, ir.MemRefType) for value in op.operands)
            has_effects = on_memory or not op.name.startswith(_WITHOUT_EFFECTS)
            if has_effects and op not in reading.obsolete:
                closer.refusals.append((op, _describe(op)))
        end = graph.flow.ops[reading.reader.ops.index(ops[-1])]
        own = [node for node in graph.nodes if node.origin.block == end.origin.block]
        needed = [*end.operands, *(x.value for n in own for x in n.reads if not x.is_constant)]
        closer.derive(needed, {node.result.value for node in own})
        if not closer.refusals:
            inputs = tuple(map(reading.reader.tensor_of, function.arguments))
            functions.append(Ends(end.origin.block, inputs, end.operands))
    return replace(graph, functions=tuple(functions), derived=closer.derived), closer.refusals


class _Closer:
    def __init__(self, reader: Reader, flow: Dataflow) -> None:
        self._reader, self._flow = reader, flow
        self.derived: dict[GraphTensor, GraphTensor | Array | Assembled] = {}
        self.refusals: list[tuple[ir.Operation, str]] = []

    def derive(self, needed: list[GraphTensor], seen: set[GraphTensor]) -> None:
        while needed:
            if (value := needed.pop()) in seen or (plain := self._flow.producer(value)) is None:
                continue
            seen.add(value)
            op = self._reader.ops[plain.number]
            try:
                if value in self._flow.constants:
                    self.derived[value] = self._flow.constants[value]
                elif isinstance(plain, Reshape | Cast):
                    self.derived[value] = plain.operands[0]
                    needed.append(plain.operands[0])
                else:
                    made = Assembled(plain.origin.locations[0], op.name, self._copies(op))
                    self.derived[value] = made
                    needed += [copy.source.tensor for copy in made.copies]
            except Unsupported as reason:
                self.refusals.append((op, str(reason)))

    def _copies(self, op: ir.Operation) -> tuple[Copy, ...]:
        """Those that make its result, in order. Raises Unsupported."""
        if op.name not in _COPYING:
            raise Unsupported(_describe(op))
        if element_of(result := op.result) != "f32":
            raise Unsupported(f"it works on {element_of(result)}")
        if op.name == "tensor.empty":
            return ()
        if op.name == "tensor.pad":
            return self._padding(op)
        shape, source, cuts = shape_of(result), op.operands[0], self._reader.dimensions.slice(op)
        if is_open(*shape, *(number for cut in cuts for number in cut)):
            raise Unsupported("it has a dynamic size")
        sizes = tuple(size for _, size, _ in cuts)
        if op.name == "tensor.extract_slice":
            return (Copy(sizes, self._cut(source, cuts), self._dense(result, sizes)),)
        whole = Copy(shape, self._dense(op.operands[1], shape), self._dense(result, shape))
        return whole, Copy(sizes, self._dense(source, sizes), self._cut(result, cuts))

    def _padding(self, op: ir.Operation) -> tuple[Copy, ...]:
        body, source = op.regions[0].blocks[0].operations, op.operands[0]
        filler = self._reader.tensor_of(body[len(body) - 1].operands[0])
        before = list(op.attributes["static_low"])
        if len(op.operands) > 1 or min(before) < 0 or filler not in self._flow.constants:
            raise Unsupported("its padding is not constant")
        shape, inner = shape_of(op.result), shape_of(source)
        cuts = [(start, size, 1) for start, size in zip(before, inner, strict=True)]
        everywhere = Box(filler, (0,) * len(shape))
        return (
            Copy(shape, everywhere, self._dense(op.result, shape)),
            Copy(inner, self._dense(source, inner), self._cut(op.result, cuts)),
        )

    def _dense(self, value: ir.Value, sizes: tuple[int, ...]) -> Box:
        return Box(self._reader.tensor_of(value), row_major(sizes))

    def _cut(self, value: ir.Value, cuts: list[tuple[int, int, int]]) -> Box:
        pairs = list(zip(cuts, row_major(shape_of(value)), strict=True))
        strides = tuple(step * stride for (_, _, step), stride in pairs)
        offset = sum(start * stride for (start, _, _), stride in pairs)
        return Box(self._reader.tensor_of(value), strides, offset)


def _describe(op: ir.Operation) -> str:
    kinds = [str(getattr(x.type, "element_type", x.type)) for x in (*op.operands, *op.results)]
    if is_structured(op) and (other := next((kind for kind in kinds if kind != "f32"), None)):
        return f"it works on {other}"
    body = op.regions[0].blocks[0].operations if is_structured(op) else []
    usual = *VECTOR_OPS, "arith.constant", "linalg.yield"
    name = next((each.operation.name for each in body if each.operation.name not in usual), op.name)
    return f"there is no GPU kernel for this {name}"
