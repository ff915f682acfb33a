"""Runs an ONNX model a node at a time, so that each can compute in f64, or be shaken."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import DTypeLike
from onnx import helper

from tilestep.passes.check.rule import BOUNDS, SHAKES, Bits, Runs, key_of, shaken
from tilestep.passes.onnx.check.peers import (
    REFERENCE,
    RUNTIME,
    PeerRun,
    open_reference,
    open_runtime,
)
from tilestep.passes.onnx.check.standard import Inputs, by_standard
from tilestep.passes.onnx.file import (
    OnnxFile,
    names_read,
    needed_in_order,
    subgraphs_of,
    type_proto,
)
from tilestep.passes.onnx.noise import with_our_generator
from tilestep.schedules.elements import Array

# Parts of the names of the operators that round inside, which shaking their inputs stands for.
_WITH_FACTORS = (
    *("Conv", "MatMul", "Gemm", "Einsum", "Attention", "LSTM", "GRU", "RNN", "Scan"),
    *("QLinear", "DynamicQuantize", "DFT", "STFT"),
)
# The types of their inputs say something, or their results' do not follow from them.
_TYPED = "Cast", "Quantize", "QLinear", "QGemm", "Like", "Sequence", "Optional", "Scan", "Loop"
# ONNX Runtime has these wholly or partly in f32, where long sums or small results suffer.
_WIDE_IN_REFERENCE = "GlobalAveragePool", "InstanceNormalization", "Softplus", "Elu", "Selu", "DFT"


@dataclass(frozen=True)
class _Manner:
    is_wide: bool = True
    key: int | None = None  # of the shake


class Referee:
    def __init__(self, file: OnnxFile, bits: Bits) -> None:
        model = with_our_generator(file.model)
        self._model = onnx.inliner.inline_local_functions(model) if model.functions else model
        self._file, self._bits = file, bits
        self._opset = max(x.version * (x.domain in ("", "ai.onnx")) for x in model.opset_import)
        self._opened: dict[tuple[str, bytes], PeerRun | None] = {}
        self._used: set[str] = set()

    @property
    def name(self) -> str:
        return f"{' and '.join(sorted(self._used)) or REFERENCE} in f64"

    def runs(self, given: Mapping[str, Array], wanted: Sequence[str] = ()) -> Runs:
        """Of the outputs, or of other values. Any value may be given, and is then not computed."""
        graph = self._model.graph
        wanted = wanted or [value.name for value in graph.output]
        shakes = [_Manner(key=key_of(number)) for number in range(SHAKES)]
        yield self._graph(graph, given, wanted, _Manner())
        for manner in (*shakes[:2], _Manner(is_wide=False), *shakes[2:]):
            with suppress(Exception):  # a shake may change a size, and the peers' errors vary
                moved = {name: _shaken(x, self._bits.result, manner) for name, x in given.items()}
                yield self._graph(graph, moved, wanted, manner)

    def _graph(
        self,
        graph: onnx.GraphProto,
        given: Mapping[str, Array],
        wanted: Sequence[str],
        manner: _Manner,
    ) -> list[Array]:
        values: ChainMap[str, Array] = ChainMap({}, given)  # type: ignore[arg-type]
        unknown = [node for node in graph.node if not any(name in given for name in node.output)]
        nodes = [(node, names_read(node)) for _, node in needed_in_order(unknown, wanted)]
        last_reader: dict[str, object] = {name: node for node, names in nodes for name in names}
        last_reader |= dict.fromkeys(wanted)
        for tensor in graph.initializer:
            if tensor.name in last_reader:
                values[tensor.name] = self._file.array(tensor)
        for node, names in nodes:
            results = self._node(node, values, manner)
            values.update(zip(filter(None, node.output), results, strict=True))
            for name in names:
                if last_reader[name] is node:
                    values.maps[0].pop(name, None)
        return [values[name] for name in wanted]

    def _node(
        self, node: onnx.NodeProto, values: Mapping[str, Array], manner: _Manner
    ) -> list[Array]:
        graphs = {each.name: each.g for each in node.attribute if each.HasField("g")}

        def inside(name: str, *inputs: Array) -> list[Array]:
            graph, around = graphs[name], {n: values[n] for n in names_read(node)}
            own = dict(zip((value.name for value in graph.input), inputs, strict=True))
            return self._graph(graph, around | own, [v.name for v in graph.output], manner)

        if node.op_type == "Constant" and node.attribute[0].name == "value":
            return [self._file.array(node.attribute[0].t)]
        if node.op_type == "If":
            return inside("then_branch" if values[node.input[0]].item() else "else_branch")
        if node.op_type == "Loop":
            most, goes_on = values.get(node.input[0]), values.get(node.input[1], np.array(True))
            state = [values[name] for name in node.input[2:]]
            kept, trips = len(state), []
            for trip in count() if most is None else range(most.item()):
                if not goes_on.item():
                    break
                goes_on, *results = inside("body", np.array(trip), goes_on, *state)
                state = results[:kept]
                trips.append(results[kept:])
            if trips:  # else only ONNX Runtime knows the shapes
                return [*state, *map(np.stack, zip(*trips, strict=True))]
        alone = onnx.NodeProto.FromString(node.SerializeToString())
        inputs = {i: values[name] for i, name in enumerate(node.input) if name}
        if any(part in node.op_type for part in _WITH_FACTORS):
            inputs = {i: _shaken(x, self._bits.factor, manner) for i, x in inputs.items()}
        run = partial(self._operator, alone, values, manner)
        return [
            _shaken(x, self._bits.result, manner)
            for x in by_standard(alone, inputs, self._opset, run, may_round=manner != _Manner())
        ]

    def _operator(
        self, node: onnx.NodeProto, around: Mapping[str, Array], manner: _Manner, inputs: Inputs
    ) -> list[Array]:
        """By the first peer that can, and in the widest type that it can."""
        kind = node.op_type
        floats = {i: x for i, x in inputs.items() if _is_float(x)}
        own = floats[min(floats)].dtype if floats else None
        ways: list[tuple[str, DTypeLike | None]] = [(RUNTIME, None), (REFERENCE, None)]
        if own is not None and manner.is_wide and not any(part in kind for part in _TYPED):
            first = REFERENCE if kind in _WIDE_IN_REFERENCE else RUNTIME
            ways = [(first, np.float64), (RUNTIME, np.promote_types(own, "f")), *ways]
        errors = []
        for peer, wide in ways:
            given = inputs | {i: x.astype(wide) for i, x in floats.items() if wide}
            try:
                results = self._peer(peer, node, given, around)
            except Exception as error:  # the peers' errors have no common class
                errors.append(error)
                continue
            # A result gets its own type back, since sizes may be computed in floats.
            with np.errstate(all="ignore"):
                return [x.astype(own) if wide and x.dtype == wide else x for x in results]
        raise errors[-2]

    def _peer(
        self, peer: str, node: onnx.NodeProto, inputs: Inputs, around: Mapping[str, Array]
    ) -> list[Array]:
        """Nodes that differ only in their names share a session."""
        node.name, node.input[:] = "", []
        feeds = {name: around[name] for name in names_read(node)} if subgraphs_of(node) else {}
        feeds |= {f"/input{i}": x for i, x in inputs.items()}
        node.input[:] = [f"/input{i}" * (i in inputs) for i in range(max(inputs, default=-1) + 1)]
        node.output[:] = [name and f"/output{i}" for i, name in enumerate(node.output)]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "node", [_info(*x) for x in feeds.items()], outputs)
        model = onnx.ModelProto(
            graph=graph, opset_import=self._model.opset_import, ir_version=self._model.ir_version
        )
        if (key := (peer, model.SerializeToString())) not in self._opened:
            self._opened[key] = None
            opener = partial(open_runtime, file=self._file) if peer == RUNTIME else open_reference
            self._opened[key] = opener(model)
        if (run := self._opened[key]) is None:
            raise NotImplementedError(f"{peer} cannot run {node.op_type} on these types")
        with np.errstate(all="ignore"):
            results = run(feeds)
        self._used.add(peer)
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]


def _info(name: str, value: Array) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):  # a sequence or an optional, which onnx.reference takes
        return onnx.ValueInfoProto(name=name)
    return helper.make_value_info(name, type_proto(value.dtype, None))


def _is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in BOUNDS


def _shaken(value: Array, bits: int, manner: _Manner) -> Array:
    return shaken(value, bits, manner.key) if manner.key and _is_float(value) else value
