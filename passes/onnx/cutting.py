"""Cuts an ONNX model into parts that are models themselves."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import onnx
from onnx import helper, numpy_helper

from tilestep.passes.onnx.file import (
    OnnxFile,
    names_read,
    needed_in_order,
    node_name,
    type_proto,
)
from tilestep.passes.onnx.language.tensors import Tensor
from tilestep.passes.onnx.module import import_onnx, named_sizes, values_at
from tilestep.schedules.errors import InputError
from tilestep.schedules.flow import Flow, FlowOp


class OnnxCutter:
    suffix = ".onnx"

    def __init__(self, file: OnnxFile, shapes: Sequence[str]) -> None:
        self._file, graph = file, file.model.graph
        self._values = values_at(file, [each.shape for each in file.inputs])
        self._nodes = dict(needed_in_order(graph.node, outputs := [x.name for x in graph.output]))
        self._makers = {name: i for i, node in self._nodes.items() for name in node.output if name}
        inputs = [each.name for each in file.inputs]
        self._live, self._of_inputs = {*inputs}, {*inputs}
        for node in self._nodes.values():
            made, read = [name for name in node.output if name], names_read(node)
            self._of_inputs.update(made * (not self._of_inputs.isdisjoint(read)))
            is_live = not self._live.isdisjoint(read) and any(self._array(x) is None for x in made)
            self._live.update(made * (is_live or not {*made}.isdisjoint(outputs)))
        self._weights_of = cache(self._weights)
        ops = [self._op(i, node) for i, node in self._nodes.items() if self._live & {*node.output}]
        self.flow = Flow(ops, inputs, outputs, self._sizes(shapes))
        numbered = onnx.ModelProto.FromString(file.data)
        for number, node in enumerate(numbered.graph.node):
            node.name = f"#{number}"
        self.source = import_onnx(replace(file, data=numbered.SerializeToString()), shapes)

    def part(
        self, locations: Collection[str], inputs: Sequence[str], outputs: Sequence[str]
    ) -> bytes:
        model, live = self._file.model, self._live
        available = [
            node
            for number, node in self._nodes.items()
            if f"#{number}" in locations
            or not any(x in live or self._is_folded(x) for x in node.output)
        ]
        nodes = [node for _, node in needed_in_order(available, outputs)]
        constants = {name for node in nodes for name in names_read(node)} - live
        dense = [x for x in model.graph.initializer if x.name in constants]
        folded = filter(self._is_folded, sorted(constants))
        dense += [numpy_helper.from_array(self._array(x), x) for x in folded]
        sparse = [x for x in model.graph.sparse_initializer if x.values.name in constants]
        graph = onnx.GraphProto(
            name=model.graph.name or "part",
            node=nodes,
            input=map(self._declared, inputs),
            output=map(self._declared, outputs),
            initializer=dense,
            sparse_initializer=sparse,
        )
        self._file.embed_weights(graph)
        version = max(4, model.ir_version)  # from which an initialiser need not be an input too
        rest = {"opset_imports": model.opset_import, "functions": model.functions}
        return bytes(helper.make_model(graph, ir_version=version, **rest).SerializeToString())

    def _array(self, name: str) -> Any:
        value = self._values.get(name)
        return value.array if isinstance(value, Tensor) else None

    def _is_folded(self, name: str) -> bool:
        """Whether it is a constant that follows from the inputs' static shapes."""
        return name in self._of_inputs and self._array(name) is not None

    def _weights(self, name: str) -> dict[str, int]:
        """The stored constants that a value is made from."""
        if name in self._live or self._is_folded(name):
            return {}
        reads = names_read(self._nodes[self._makers[name]]) if name in self._makers else []
        own = {} if reads or self._array(name) is None else {name: self._array(name).nbytes}
        return own | {key: size for each in reads for key, size in self._weights_of(each).items()}

    def _op(self, number: int, node: onnx.NodeProto) -> FlowOp:
        read = dict.fromkeys(names_read(node))
        weights = {key: size for name in read for key, size in self._weights_of(name).items()}
        reads, makes = (tuple(x for x in names if x in self._live) for names in (read, node.output))
        return FlowOp(node_name(number, node), f"#{number}", reads, makes, weights)

    def _sizes(self, shapes: Sequence[str]) -> dict[str, int]:
        general = [each.shape for each in self._file.inputs]
        sizes = next(iter(named_sizes(self._file, shapes).values()), general)
        for each, shape in zip(self._file.inputs, sizes, strict=True):
            if None in shape:
                raise InputError(
                    f"{self._file.name}: the input {each.name} has a dynamic size, and the bytes "
                    "that cross a link depend on it; name its usual sizes with --shape"
                )
        values = self._values if sizes == general else values_at(self._file, sizes)
        tensors = {x: value for x in self._live if isinstance(value := values.get(x), Tensor)}
        return {n: x.size * x.dtype.itemsize for n, x in tensors.items() if isinstance(x.size, int)}

    def _declared(self, name: str) -> onnx.ValueInfoProto:
        stated: dict[str, onnx.ValueInfoProto] = {x.name: x for x in self._file.model.graph.input}
        if name in stated:
            return stated[name]
        value = self._values[name]
        assert isinstance(value, Tensor)
        return helper.make_value_info(name, type_proto(value.dtype, value.shape))
