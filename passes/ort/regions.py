"""Divides a model into regions for us and nodes for ONNX Runtime, and joins them again."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
from onnx import helper, numpy_helper

from tilestep.passes.onnx.file import Declared, OnnxFile, names_read, needed_in_order, node_name
from tilestep.passes.onnx.graphs import MALFORMED, Lowerer, Scope, UnsupportedNode
from tilestep.passes.onnx.language.elements import Refusal
from tilestep.passes.onnx.language.tensors import Tensor, opaque
from tilestep.passes.onnx.language.writer import Writer, writing
from tilestep.passes.onnx.node import Value
from tilestep.passes.ort.library import operator_name

_LAYERS = "Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN"  # parts of names
_MOST_FOLDED = 1024  # elements
_CANNOT_PASS = "it shares a value with ONNX Runtime that is no tensor of numbers of a fixed rank"
_TURNED = "/tilestep_channels_last"  # ends the name of an image as it passes between regions
_FREE_INITIALISERS = 4  # the IR version from which they need not be inputs too


@dataclass(frozen=True)
class Region:
    file: OnnxFile  # a model of its own
    owned: frozenset[int]  # the numbers of the nodes that it stands for


@dataclass(frozen=True)
class Split:
    file: OnnxFile
    regions: Sequence[Region]
    # Why a node must stay with ONNX Runtime, by its number.
    foreign: Mapping[int, str] = field(default_factory=dict)
    # Small values that follow from static shapes. A `Shape` would keep its tensor from fusing.
    folded: Mapping[int, onnx.NodeProto] = field(default_factory=dict)

    @staticmethod
    def whole(file: OnnxFile) -> "Split":
        return Split(file, [Region(file, frozenset(range(len(file.model.graph.node))))])

    def joined(self, operators: Mapping[int, Region], domain: str) -> onnx.ModelProto:
        """The source, with these regions replaced by the operators of those numbers."""
        model, source = onnx.load_model_from_string(self.file.data), self.file.model.graph
        owned = {number for region in operators.values() for number in region.owned}
        nodes = [self.folded.get(i, x) for i, x in enumerate(source.node) if i not in owned]
        given = {*(x.name for x in source.input), *_constants(source)}
        nodes += [_call(region, number, domain, given) for number, region in operators.items()]
        ours = [x for each in operators.values() for x in each.file.model.graph.output]
        nodes += [_turned_back(x.name) for x in ours if x.name.endswith(_TURNED)]
        graph, outputs = model.graph, [each.name for each in source.output]
        _keep(graph, [node for _, node in needed_in_order(nodes, outputs)], outputs)
        # A caller may override an initialiser that is an input, but not one that was compiled in.
        built_in = {x for each in operators.values() for x in _constants(each.file.model.graph)}
        gone = {*_constants(source)} - {*_constants(graph)} | built_in
        made = {name for node in graph.node for name in node.output} - {*outputs}
        noted = {x.name: x for x in (*source.value_info, *ours) if x.name in made}
        graph.ClearField("input")
        graph.input.extend(each for each in source.input if each.name not in gone)
        graph.value_info.extend(noted.values())
        if all(node.domain == domain for node in graph.node):
            model.ClearField("functions")
        model.ir_version = max(_FREE_INITIALISERS, model.ir_version)
        model.opset_import.extend([helper.make_opsetid(domain, 1)] * bool(operators))
        return model


def has_layer(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(part in node.op_type for node in nodes for part in _LAYERS)


def _constants(graph: onnx.GraphProto) -> list[str]:
    return [x.name for x in (*graph.initializer, *(x.values for x in graph.sparse_initializer))]


def _call(region: Region, number: int, domain: str, given: set[str]) -> onnx.NodeProto:
    """A whole model may list an output twice, or one that no node makes."""
    name, outputs = operator_name(number), list[str]()
    for place, value in enumerate(region.file.model.graph.output):
        is_new = value.name not in given and value.name not in outputs
        outputs.append(value.name if is_new else f"{domain}/{name}/{place}")
    inputs = [each.name for each in region.file.inputs]
    return helper.make_node(name, inputs, outputs, f"{domain}/{name}", domain=domain)


def _turned(name: str) -> onnx.NodeProto:
    return helper.make_node("Transpose", [name], [name + _TURNED], perm=[0, 2, 3, 1])


def _turned_back(name: str) -> onnx.NodeProto:
    return helper.make_node("Transpose", [name], [name.removesuffix(_TURNED)], perm=[0, 3, 1, 2])


def _keep(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> None:
    """Leaves it these nodes, the initialisers that they read, and no notes on shapes."""
    read = {*outputs, *(name for node in nodes for name in names_read(node))}
    dense = [each for each in graph.initializer if each.name in read]
    sparse = [each for each in graph.sparse_initializer if each.values.name in read]
    for part in ("node", "initializer", "sparse_initializer", "value_info"):
        graph.ClearField(part)
    graph.MergeFrom(onnx.GraphProto(node=nodes, initializer=dense, sparse_initializer=sparse))


def split(file: OnnxFile, kinds: Mapping[str, Declared]) -> Split:
    """`kinds` describes the values that can pass between a region and ONNX Runtime."""
    with writing(Writer({})):
        reader = _LenientLowerer(file, kinds)
        plan = _Plan(file, reader.read(), kinds, reader.foreign)
    while blocked := plan.blocked():
        plan = _Plan(file, plan.values, kinds, dict.fromkeys(blocked, _CANNOT_PASS) | plan.foreign)
    model, turned = onnx.load_model_from_string(file.data), {}
    for name in plan.images_between_regions():  # for a reader whose maker goes back to the runtime
        turned[name] = len(model.graph.node)
        model.graph.node.append(_turned(name))
    regions = [plan.region(level, i, turned) for i, level in enumerate(sorted(plan.outputs))]
    return Split(replace(file, data=model.SerializeToString()), regions, plan.foreign, plan.folded)


class _LenientLowerer(Lowerer):
    """Goes on past a node that it cannot take, with what ONNX Runtime knows of its outputs.

    It has no key for random operators, so they are foreign too, and none is ever copied.
    """

    def __init__(self, file: OnnxFile, kinds: Mapping[str, Declared]) -> None:
        super().__init__(file, file.model)
        graph, self._kinds = file.model.graph, kinds
        self.foreign: dict[int, str] = {}
        self._numbers = {name: i for i, node in enumerate(graph.node) for name in node.output}
        self._inputs = [x.name for x in graph.input if x.name not in _constants(graph)]
        self._unknown: set[str] = set()

    def read(self) -> dict[str, Value]:
        return self.lower({name: self._from_outside(name) for name in self._inputs})

    def _from_outside(self, name: str) -> Tensor | None:
        if kind := self._kinds.get(name):
            return opaque("%outside", kind.shape, kind.dtype, kind.labels)
        self._unknown.add(name)
        return None

    def _node(self, proto: onnx.NodeProto, scope: Scope) -> Sequence[Value]:
        if scope.depth:
            return super()._node(proto, scope)
        try:
            return self._taken(proto, scope)
        except (Refusal, UnsupportedNode, *MALFORMED) as error:
            cause = str(error).removeprefix(f"{self._file.name}: ")
            self.foreign[self._numbers[next(filter(None, proto.output))]] = cause
            return [self._from_outside(name) for name in proto.output]

    def _taken(self, proto: onnx.NodeProto, scope: Scope) -> Sequence[Value]:
        if not self._unknown.isdisjoint(read := names_read(proto)):
            raise Refusal(_CANNOT_PASS)
        outputs = super()._node(proto, scope)
        tensors = [x for x in (*map(scope.values.get, read), *outputs) if isinstance(x, Tensor)]
        if any(x.dtype.kind == "O" for x in tensors):
            raise Refusal("the type string is not supported")
        if any(x.doubtful for x in tensors):
            raise Refusal("its rank depends on its sizes")
        return outputs


class _Plan:
    """A node's level counts the foreign nodes on the longest path to it. A level is a region.

    Constants and shape arithmetic belong to none: each reader gets a copy.
    """

    def __init__(
        self,
        file: OnnxFile,
        values: Mapping[str, Value],
        kinds: Mapping[str, Declared],
        foreign: dict[int, str],
    ) -> None:
        self._file, self._kinds, self.values, self.foreign = file, kinds, values, foreign
        graph = file.model.graph
        results, self._stored = [each.name for each in graph.output], {*_constants(graph)}
        self._nodes = dict(needed_in_order(graph.node, results))
        self._makers = {name: i for i, node in self._nodes.items() for name in node.output if name}
        self.folded: dict[int, onnx.NodeProto] = {}
        self._copied: set[int] = set()
        self._owned = self._levels()
        self._homes = {number: level for level, own in self._owned.items() for number in own}
        # By level, where None stands for ONNX Runtime.
        self._members: dict[int | None, set[int]] = defaultdict(set)
        self._inputs: dict[int, dict[str, None]] = defaultdict(dict)
        self.outputs: dict[int, dict[str, None]] = defaultdict(dict)
        pending: list[tuple[int | None, str]] = [(None, name) for name in reversed(results)]
        while pending:
            pending += self._supply(*pending.pop())[::-1]

    def _levels(self) -> dict[int, list[int]]:
        """The nodes of each level that has a layer."""
        levels = {x.name: 0 for x in self._file.model.graph.input if x.name not in self._stored}
        owned = defaultdict(list)
        for number, node in self._nodes.items():
            made = [name for name in node.output if name]
            level = max((levels[x] for x in names_read(node) if x in levels), default=None)
            if number in self.foreign:
                level = (level or 0) + 1
            elif level is None or all(self._is_known(name) for name in made):
                self._copied.add(number)
                if level is not None and (constant := self._as_constant(node)):
                    self._nodes[number] = self.folded[number] = constant
                    level = None
            else:
                owned[level].append(number)
            levels |= {} if level is None else dict.fromkeys(made, level)
        return {at: own for at, own in owned.items() if has_layer(self._nodes[i] for i in own)}

    def _is_known(self, name: str) -> bool:
        return isinstance(value := self.values[name], Tensor) and value.known is not None

    def _as_constant(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        value = self.values[node.output[0]] if len(node.output) == 1 else None
        if not isinstance(value, Tensor) or value.array is None or value.array.size > _MOST_FOLDED:
            return None
        tensor = numpy_helper.from_array(value.array)
        return helper.make_node("Constant", [], node.output, node.name, value=tensor)

    def _supply(self, reader: int | None, name: str) -> list[tuple[int | None, str]]:
        """Gets a value to its reader, and returns what that needs in turn."""
        number = self._makers.get(name, -1)
        home = self._homes.get(number)
        if name in self._stored or number in self._members[reader]:
            return []
        if number in self._copied or (number >= 0 and home == reader):
            self._members[reader].add(number)
            return [(reader, each) for each in names_read(self._nodes[number])]
        if reader is not None:
            self._inputs[reader][name] = None
            return [(None, name)]
        if home is None:
            return []
        self.outputs[home][name] = None
        return [(home, name)]

    def blocked(self) -> set[int]:
        """Our nodes that make or read a value that would have to pass, and cannot."""
        passed = {x for side in (self._inputs, self.outputs) for own in side.values() for x in own}
        stuck = {name for name in passed if not self._kind(name)}
        touched = ((i, (*node.output, *names_read(node))) for i, node in self._nodes.items())
        return {i for i, names in touched if stuck.intersection(names)} - self.foreign.keys()

    def images_between_regions(self) -> list[str]:
        """Those that ONNX Runtime never sees keep their channels last, as our layers like them."""
        images = set[str]()
        for node in self._nodes.values():
            keeps_axes = node.op_type not in ("Transpose", "Reshape", "MatMul")
            if "Conv" in node.op_type or (keeps_axes and images.intersection(node.input)):
                images.update(x for x in node.output if getattr(self.values.get(x), "rank", 0) == 4)
        images -= {x for number in self._members[None] for x in names_read(self._nodes[number])}
        images -= {each.name for each in self._file.model.graph.output}
        return [name for own in self.outputs.values() for name in own if name in images]

    def _kind(self, name: str, *, is_turned: bool = False) -> onnx.ValueInfoProto | None:
        value, kind = self.values.get(name), self._kinds.get(name)
        if not isinstance(value, Tensor) or kind is None or len(kind.shape) != value.rank:
            return None
        # Sizes that are provably equal share a label.
        sizes = [n if isinstance(n, int) else f"size_{n.key.hex()[:12]}" for n in value.shape]
        element = helper.np_dtype_to_tensor_dtype(kind.dtype)
        if is_turned:
            name, sizes = name + _TURNED, [sizes[0], *sizes[2:], sizes[1]]
        return helper.make_tensor_value_info(name, element, sizes)

    def region(self, level: int, number: int, turned: Mapping[str, int]) -> Region:
        """`turned` has the number of the node that puts an image's channels last."""
        model = onnx.load_model_from_string(self._file.data)
        nodes = [_turned_back(name + _TURNED) for name in self._inputs[level] if name in turned]
        made = [name for name in self.outputs[level] if name in turned]
        for i in filter(self._members[level].__contains__, self._nodes):
            nodes.append(node := onnx.NodeProto())
            node.CopyFrom(self._nodes[i])
            node.name = node_name(i, node)  # as messages call it in the source
        _keep(model.graph, [*nodes, *map(_turned, made)], [*self.outputs[level]])
        for side, names in (("input", self._inputs[level]), ("output", self.outputs[level])):
            model.graph.ClearField(side)
            getattr(model.graph, side).extend(self._kind(x, is_turned=x in turned) for x in names)
        model.ir_version = max(_FREE_INITIALISERS, model.ir_version)
        name = f"{self._file.name}, region {number + 1}"
        own = replace(self._file, name=name, data=model.SerializeToString())
        return Region(own, frozenset([*self._owned[level], *map(turned.__getitem__, made)]))
