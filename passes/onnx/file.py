"""Reads an ONNX file: its tensors, wherever they lie, its declared types, and its nodes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from math import prod
from pathlib import Path, PurePath

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from tilestep.passes.loader.aligned import frozen_copy
from tilestep.passes.onnx.expansion import TOO_DEEP, check_expansion
from tilestep.passes.onnx.language.elements import DType, Refusal
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import check_weight_bytes

Body = onnx.GraphProto | onnx.FunctionProto
_LARGE_BYTES = 1 << 16


@dataclass(frozen=True)
class Declared:
    """An input or output as the file states it. A size of None is dynamic, and may have a label."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True)
class OnnxFile:
    name: str
    data: bytes
    folder: Path  # where its external weights lie
    # The large weights of the file itself, which `data` refers to as external, by their locations.
    held: Mapping[str, Array] = field(default_factory=dict)

    @staticmethod
    def read(name: str, fetch: Callable[[], bytes], folder: Path) -> "OnnxFile":
        """Its weights are then in memory once, and not in its bytes, its model and its arrays."""
        model, held = OnnxFile(name, fetch(), folder).model, {}
        for number, tensor in enumerate(model.graph.initializer):
            # Shape inference reads the values of vectors.
            is_large = len(tensor.dims) > 1 and _declared_bytes(tensor) >= _LARGE_BYTES
            is_inside = not tensor.external_data and tensor.data_location == tensor.DEFAULT
            if is_large and is_inside and len(raw := tensor.raw_data) == _declared_bytes(tensor):
                location = f"tilestep-weights-{number}"
                held[location] = frozen_copy(np.frombuffer(raw, np.uint8))
                external_data_helper.set_external_data(tensor, location, 0, len(raw))
                tensor.ClearField("raw_data")
        return OnnxFile(name, model.SerializeToString(), folder, held)

    @cached_property
    def model(self) -> onnx.ModelProto:
        """Never changed."""
        try:
            model = onnx.load_model_from_string(self.data)
        except DecodeError as error:
            is_deep = "depth" in str(error).lower()
            cause = TOO_DEEP if is_deep else "this is no ONNX model, or it is truncated"
            raise InputError(f"{self.name}: {cause}") from None
        if not model.graph.output or not model.opset_import:
            raise InputError(
                f"{self.name}: this ONNX model is empty or truncated: it has no outputs or no opset"
            )
        with self.blaming():
            check_expansion(model)
        check_weight_bytes(self.name, sum(map(_weight_bytes, (model.graph, *model.functions))))
        return model

    @cached_property
    def inputs(self) -> list[Declared]:
        """An input with an initialiser is a constant, as old opsets list every weight so."""
        graph = self.model.graph
        constants = {tensor.name for tensor in graph.initializer}
        constants |= {tensor.values.name for tensor in graph.sparse_initializer}
        inputs = []
        for value in (each for each in graph.input if each.name not in constants):
            with self.blaming(f"its input {value.name!r}"):
                inputs.append(declared(value))
        return inputs

    @property
    def squeezes_without_axes(self) -> bool:
        nodes = self.model.graph.node
        return any(x.op_type == "Squeeze" and not (x.attribute or any(x.input[1:])) for x in nodes)

    @contextmanager
    def blaming(self, *part: str) -> Iterator[None]:
        """A Refusal becomes an error that names the file, and any part of it."""
        try:
            yield
        except Refusal as refusal:
            raise InputError(": ".join([self.name, *part, str(refusal)])) from None

    def array(self, tensor: onnx.TensorProto) -> Array:
        where = ""
        try:
            if external_data_helper.uses_external_data(tensor):
                location = external_data_helper.ExternalDataInfo(tensor).location
                if location in self.held:
                    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                    return self.held[location].view(dtype).reshape(tensor.dims)
                where = f" in {location}"
                tensor = onnx.TensorProto(
                    dims=tensor.dims, data_type=tensor.data_type, raw_data=self.bytes_of(tensor)
                )
            return numpy_helper.to_array(tensor)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise InputError(
                f"{self.name}: the data of {tensor.name or 'a tensor'}{where} is truncated or "
                f"unreadable: {error}"
            ) from None

    def bytes_of(self, tensor: onnx.TensorProto) -> bytes:
        """Of an external tensor. ONNX's own reader refuses links, which model caches use."""
        place = external_data_helper.ExternalDataInfo(tensor)
        if place.location in self.held:
            return self.held[place.location].tobytes()
        path = self.weight_file(place.location)
        with path.open("rb") as file:
            file.seek(place.offset or 0)
            return file.read(min(place.length or _declared_bytes(tensor), path.stat().st_size))

    def embed_weights(self, graph: onnx.GraphProto) -> list[onnx.TensorProto]:
        """The graph's external tensors, which now hold their own bytes."""
        for tensor in (tensors := external_tensors(graph)):
            tensor.raw_data, tensor.data_location = self.bytes_of(tensor), tensor.DEFAULT
            del tensor.external_data[:]
        return tensors

    def digest(self) -> str:
        """Of the model and all of its weights, wherever those lie."""
        digest = sha256(self.data)
        for tensor in external_tensors(self.model.graph):
            digest.update(self.bytes_of(tensor))
        return digest.hexdigest()

    def bytes_at(self, location: str) -> Array:
        """All of a file of external weights, without a copy."""
        if location in self.held:
            return self.held[location]
        return np.memmap(self.weight_file(location), mode="r")

    def weight_file(self, location: str) -> Path:
        if PurePath(location).is_absolute() or ".." in PurePath(location).parts:
            raise InputError(f"{self.name}: its weight file {location} lies outside its folder")
        if not (path := self.folder / location).is_file():
            raise InputError(f"{self.name}: its weight file {path} is missing")
        return path


def dtype_numbered(number: int) -> DType:
    if number not in helper.get_all_tensor_dtypes():
        raise Refusal(f"ONNX has no element type {number}")
    return np.dtype(helper.tensor_dtype_to_np_dtype(number))


def declared(value: onnx.ValueInfoProto) -> Declared:
    kind = value.type.WhichOneof("value")
    if kind != "tensor_type":
        raise Refusal(f"its type is {(kind or 'missing').removesuffix('_type')}, not tensor")
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        raise Refusal("it has no declared rank")
    dims = tensor.shape.dim
    # Some exporters write -1 for a dynamic size.
    shape = (d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims)
    labels = tuple(str(dim.dim_param) for dim in dims)
    return Declared(value.name, dtype_numbered(tensor.elem_type), tuple(shape), labels)


def type_proto(dtype: DType, shape: Sequence[object] | None) -> onnx.TypeProto:
    """Any size that is no integer is dynamic."""
    sizes = shape if shape is None else [n if isinstance(n, int) else None for n in shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), sizes)


def _declared_bytes(tensor: onnx.TensorProto) -> int:
    is_known = tensor.data_type in helper.get_all_tensor_dtypes()
    element_bytes = dtype_numbered(tensor.data_type).itemsize if is_known else 1
    return int(abs(prod(tensor.dims)) * element_bytes)


def _weight_bytes(body: Body) -> int:
    """A sparse tensor counts as the dense one that it becomes."""
    dense, sparse = (list(getattr(body, f"{kind}initializer", ())) for kind in ("", "sparse_"))
    inner = 0
    for attribute in (each for node in body.node for each in node.attribute):
        dense += [attribute.t] * attribute.HasField("t")
        sparse += [attribute.sparse_tensor] * attribute.HasField("sparse_tensor")
        inner += _weight_bytes(attribute.g) if attribute.HasField("g") else 0
    dense += [onnx.TensorProto(dims=x.dims, data_type=x.values.data_type) for x in sparse]
    return inner + sum(map(_declared_bytes, dense))


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [
        a.g for a in node.attribute if a.type == onnx.AttributeProto.GRAPH and not a.ref_attr_name
    ]


def nodes_in(body: Body) -> Iterator[onnx.NodeProto]:
    """With those of its subgraphs."""
    for node in body.node:
        yield node
        for graph in subgraphs_of(node):
            yield from nodes_in(graph)


def tensors_in(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (a.t for a in node.attribute if a.HasField("t"))
        for inner in subgraphs_of(node):
            yield from tensors_in(inner)


def external_tensors(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    return list(filter(external_data_helper.uses_external_data, tensors_in(graph)))


def weight_locations(graph: onnx.GraphProto) -> list[str]:
    places = map(external_data_helper.ExternalDataInfo, external_tensors(graph))
    return list({place.location for place in places})


def names_read(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from around them."""
    names = [name for name in node.input if name]
    for graph in subgraphs_of(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [name for inner in graph.node for name in names_read(inner)]
        names += [name for name in (*read, *(v.name for v in graph.output)) if name not in own]
    return names


def needed_in_order(
    nodes: Sequence[onnx.NodeProto], results: Iterable[str]
) -> list[tuple[int, onnx.NodeProto]]:
    """The numbered nodes that the results need, each after its inputs, else in their order."""
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    sources: dict[int, list[int]] = {}
    pending = [makers[name] for name in results if name in makers]
    while pending:
        if (number := pending.pop()) not in sources:
            sources[number] = [makers[name] for name in names_read(nodes[number]) if name in makers]
            pending += sources[number]
    is_done: dict[int, bool] = {}  # False while its inputs are being placed
    ordered, pending = [], sorted(sources, reverse=True)
    while pending:
        number = pending[-1]
        if number not in is_done:
            is_done[number] = False
            if any(is_done.get(source) is False for source in sources[number]):
                raise Refusal(f"the node {node_name(number, nodes[number])!r} depends on itself")
            pending += [source for source in sources[number][::-1] if source not in is_done]
        elif not is_done[pending.pop()]:
            is_done[number] = True
            ordered.append((number, nodes[number]))
    return ordered


def node_name(number: int, node: onnx.NodeProto) -> str:
    return str(node.name or f"{node.op_type}_{number}")
