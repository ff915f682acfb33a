"""A graph of Dynamo's as a function of tensors alone, and the way back to the graph's outputs.

Dynamo passes everything as an argument: inputs, parameters, dynamic sizes and Python's numbers.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import fx

from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError

Symbolic: TypeAlias = Any  # a number, or a SymPy expression in the dynamic sizes
_TYPES = {torch.float16, torch.float32, torch.float64, torch.bool, torch.uint8}
_TYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
_SET_GRAD = "_set_grad_enabled"
_MODES = _SET_GRAD, "_enter_inference_mode", "_exit_inference_mode"  # they change no value
_SIZES_REMEMBERED = 256


@dataclass(frozen=True)
class Passed:
    """A tensor that a library takes or gives, with its axes in the order of its memory."""

    name: str
    order: tuple[int, ...] | None  # None for row-major
    shape: tuple[Symbolic, ...]

    def as_array(self, tensor: torch.Tensor) -> Array:
        array: Array = tensor.numpy(force=True)
        return array.transpose(self.order) if self.order else array

    def takes_as_weight(self, tensor: torch.Tensor) -> bool:
        if not (tensor.is_cpu and tensor.dtype == torch.float32 and tensor.data_ptr()):
            return False
        return tensor.ndim == len(self.shape) and self.as_array(tensor).shape == self.shape

    @property
    def inverse(self) -> list[int]:
        return sorted(range(len(order := self.order or ())), key=order.__getitem__)


class _Count(Passed):
    """A dynamic integer that is no tensor's size. It passes as that of an empty one."""

    def as_array(self, tensor: int) -> Array:
        if tensor < 0:
            raise InputError("a dynamic integer is negative")
        return np.empty((tensor, 0), np.float32)


class _View(NamedTuple):
    """An output that shares the memory of an argument or of a result."""

    is_of_argument: bool
    base: int
    layout: tuple[Symbolic, ...] | None  # its offset, sizes and strides, or None for the base


class Capture:
    """Raises InputError for a graph that a library cannot stand for."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module, nodes = module, list(module.graph.nodes)
        self._arguments = arguments = [node for node in nodes if node.op == "placeholder"]
        _require_inference(module)
        examples = list(map(_example, arguments))
        self._symbols = {_symbolic(x): i for i, x in enumerate(examples) if _is_size(x)}
        # The arguments whose values are compiled in.
        self.settings = [i for i, node in enumerate(arguments) if _holds_number(node)]
        tensors = [
            i for i, x in enumerate(examples) if torch.is_tensor(x) and i not in self.settings
        ]
        self.tensors = {i: _passed(f"input{i}", examples[i]) for i in tensors}
        self._weights = [i for i in tensors if _is_weight(arguments[i], self.tensors[i])]
        places = {
            size: (i, axis)
            for i in reversed(tensors)
            for axis, size in enumerate(map(_symbolic, examples[i].shape))
        }
        self._sizes: dict[int, tuple[int, int]] = {}  # the tensor and the axis that give each
        for i, node in enumerate(arguments):
            if node.users and not torch.is_tensor(examples[i]):
                if not _is_size(examples[i]):
                    raise InputError(f"it takes a {type(examples[i]).__name__}")
                self._sizes[i] = places.get(size := _symbolic(examples[i]), (i, 0))
                if size not in places:
                    self.tensors[i] = _Count(f"input{i}", None, (size, 0))
        self._computed: list[fx.Node] = []
        outputs = nodes[-1].args[0]
        self._outputs = [self._output(each, outputs) for each in outputs]
        self.results = [_passed(f"output{i}", _example(x)) for i, x in enumerate(self._computed)]
        self._evaluated = lru_cache(_SIZES_REMEMBERED)(self._evaluate)

    def _output(self, node: fx.Node | None, outputs: Sequence[fx.Node | None]) -> Symbolic:
        """Outputs that share memory in PyTorch must do so here, as they may be written later."""
        if not torch.is_tensor(value := _example(node)):
            if not (value is None or isinstance(value, int) or _is_size(value)):
                raise InputError(f"it gives a {type(value).__name__}")
            return _symbolic(value)
        first = next(x for x in self._module.graph.nodes if shares_memory(_example(x), value))
        if is_of_argument := first.op == "placeholder":
            base, place = first, self._arguments.index(first)
        else:
            is_shared = any(x is not node and shares_memory(_example(x), value) for x in outputs)
            if (base := first if is_shared else node) not in self._computed:
                self._computed.append(base)
            place = self._computed.index(base)
        own = _example(base)
        offset = _symbolic(value.storage_offset()) - _symbolic(own.storage_offset())
        if own.dtype != value.dtype:
            raise InputError("it gives a view of another type")
        layout = offset, *map(_symbolic, (*value.shape, *value.stride()))
        return _View(is_of_argument, place, None if own is value else layout)

    def finite_weights(self, arguments: Sequence[Any]) -> list[int]:
        """Their places. The others pass as inputs."""
        return [i for i in self._weights if np.isfinite(arguments[i].numpy(force=True)).all()]

    def sizes_in(self, arguments: Sequence[Any]) -> tuple[int, ...]:
        return tuple([arguments[i] for i in self._symbols.values()])

    def _evaluate(self, numbers: tuple[Symbolic, ...], sizes: tuple[int, ...]) -> list[int]:
        values = dict(zip(self._symbols, sizes, strict=True))
        return [n if isinstance(n, int) else int(n.subs(values)) for n in numbers]

    def outputs(self, arguments: Sequence[Any], arrays: Mapping[str, Array]) -> list[Any]:
        """Of the graph, from the results of its function."""
        results = [
            torch.from_numpy(arrays[x.name].transpose(x.inverse) if x.order else arrays[x.name])
            for x in self.results
        ]
        outputs = []
        for each in self._outputs:
            if isinstance(each, _View):
                value = (arguments if each.is_of_argument else results)[each.base]
                if each.layout:
                    offset, *rest = self._evaluated(each.layout, self.sizes_in(arguments))
                    rank = len(rest) // 2
                    value = value.as_strided(
                        rest[:rank], rest[rank:], value.storage_offset() + offset
                    )
            else:
                value = (
                    None if each is None else self._evaluated((each,), self.sizes_in(arguments))[0]
                )
            outputs.append(value)
        return outputs

    def function(self, arguments: Sequence[Any]) -> fx.GraphModule:
        """From `tensors` to `results`, for the settings among these arguments."""
        graph, values = fx.Graph(), dict[fx.Node, Any]()
        given = {i: graph.placeholder(each.name) for i, each in self.tensors.items()}
        for i, each in self.tensors.items():
            if each.order:
                given[i] = graph.call_method("permute", (given[i], each.inverse))
        given |= {i: graph.call_method("size", (given[t], n)) for i, (t, n) in self._sizes.items()}
        for i, value in given.items():
            values[self._arguments[i]], value.meta = value, self._arguments[i].meta
        for i in self.settings:
            values |= dict.fromkeys(self._arguments[i].users, arguments[i].item())
        for node in self._module.graph.nodes:
            is_call = node.op.startswith("call") and _name_of(node) not in _MODES
            if is_call and node not in values:
                values[node] = graph.node_copy(node, values.__getitem__)
        results = [
            graph.call_method("permute", (values[node], each.order)) if each.order else values[node]
            for node, each in zip(self._computed, self.results, strict=True)
        ]
        graph.output(tuple(results))
        return fx.GraphModule(torch.nn.Module(), graph)


def shares_memory(a: Any, b: Any) -> bool:
    return torch.is_tensor(a) and torch.is_tensor(b) and bool(torch._C._is_alias_of(a, b))


def _require_inference(module: fx.GraphModule) -> None:
    nodes = list(module.graph.nodes)
    if any(getattr(_example(each), "requires_grad", False) for each in nodes[-1].all_input_nodes):
        raise InputError("it needs gradients; call it under torch.no_grad()")
    if torch.is_autocast_enabled("cpu"):
        raise InputError("it runs under autocast; give the option precision instead")
    switches = [node.args[0] for node in nodes if _name_of(node) == _SET_GRAD]
    if switches and switches[-1] != torch.is_grad_enabled():
        raise InputError("it turns gradients on or off for its caller")
    for node in nodes:
        # The exporter would build in what the module holds, and drop another library's effects.
        library = getattr(node.target, "_qualified_op_name", None)
        library = library or getattr(node.target, "namespace", "aten")
        if node.op in ("get_attr", "call_module") or not library.startswith("aten"):
            raise InputError(f"{node.target} is not supported")


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _is_size(value: Any) -> bool:
    return isinstance(value, torch.SymInt)


def _symbolic(size: Any) -> Symbolic:
    """Comparing Dynamo's own sizes would make it guard on them."""
    if not _is_size(size):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def _holds_number(argument: fx.Node) -> bool:
    """Dynamo passes a float of Python's as a tensor."""
    return bool(argument.users) and all(user.target == "item" for user in argument.users)


def _is_weight(argument: fx.Node, passed: Passed) -> bool:
    tensor = _example(argument)
    # Dynamo also marks a module's plain attributes, which often hold the values of one call.
    is_marked = argument.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    is_buffer = is_marked and "_buffers_" in argument.name
    is_static = all(isinstance(size, int) and size > 0 for size in passed.shape)
    is_held = is_buffer or isinstance(tensor, torch.nn.Parameter)
    return bool(is_held and is_static and passed.shape and tensor.dtype == torch.float32)


def _passed(name: str, tensor: torch.Tensor) -> Passed:
    is_plain = isinstance(tensor, torch._subclasses.FakeTensor) and tensor.layout == torch.strided
    if not is_plain or tensor.device.type != "cpu" or tensor.dtype not in _TYPES:
        raise InputError(f"it passes a tensor of {tensor.dtype} on {tensor.device} or a subclass")
    sizes, strides = (
        [n.node.hint if _is_size(n) else n for n in each]
        for each in (tensor.shape, tensor.stride())
    )
    order = sorted(range(tensor.ndim), key=lambda axis: -strides[axis])
    moving = [axis for axis in order if sizes[axis] > 1]
    if 0 in strides or moving == sorted(moving):
        return Passed(name, None, tuple(map(_symbolic, tensor.shape)))
    return Passed(name, tuple(order), tuple(_symbolic(tensor.shape[axis]) for axis in order))
