"""A captured graph as an ONNX model, through PyTorch's tracing exporter."""

import io
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import fx

from tilestep.passes.torch.capture import Capture, shares_memory
from tilestep.passes.torch.mending import attention, mend
from tilestep.passes.torch.proven import require_proven
from tilestep.passes.torch.specials import mend_specials
from tilestep.passes.torch.stand_ins import STAND_INS, unflatten
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError

_OPSET = 20
_ONE_AT_A_TIME = threading.Lock()  # the exporter has global state
# A branch on a size is no such case: Dynamo's guards cover it.
_BUILT_IN_SIZE = re.compile(r"Converting a tensor to a (?!Python boolean)|torch\.(as_)?tensor res")


def export(capture: Capture, arguments: Sequence[Any], *, is_for_gpu: bool) -> onnx.ModelProto:
    """The weights are among its inputs, so it holds for any that are finite."""
    function, passed = capture.function(arguments), capture.tensors.values()
    for node in function.graph.nodes:
        node.target = STAND_INS.get(node.target, node.target)
    mend(function.graph)
    function.recompile()
    dynamic = {
        each.name: {i: str(n) for i, n in enumerate(each.shape) if not isinstance(n, int)}
        for each in passed
    }
    with _ONE_AT_A_TIME, torch.inference_mode(False), torch.no_grad(), torch.random.fork_rng([]):
        arrays = [each.as_array(arguments[i]) for i, each in capture.tensors.items()]
        copies = [torch.from_numpy(array.copy()) for array in arrays]
        state = torch.get_rng_state()
        _Trial(function).run(*copies)
        if not torch.equal(state, torch.get_rng_state()):
            raise InputError("it draws random numbers; call eval() on its module")
        for array, copy in zip(arrays, copies, strict=True):
            # A batch norm writes its statistics without counting a version.
            if copy._version or array.tobytes() != copy.numpy().tobytes():
                raise InputError("it writes to an input, a parameter or a buffer")
        quiet = patch.object(torch._C, "_jit_onnx_log", create=True)  # it prints a failed graph
        mended = patch.object(torch.Tensor, "unflatten", unflatten)
        masked = patch.object(torch.nn.functional, "scaled_dot_product_attention", attention)
        traces: list[Any] = []
        kept = patch.object(torch.jit, "_get_trace_graph", partial(_traced, traces))
        with quiet, mended, masked, kept, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.onnx.export(
                function,
                tuple(copies),
                stream := io.BytesIO(),
                input_names=[each.name for each in passed],
                output_names=[each.name for each in capture.results],
                dynamic_axes=dynamic,
                opset_version=_OPSET,
                dynamo=False,
            )
    if any(dynamic.values()) and any(_BUILT_IN_SIZE.match(str(x.message)) for x in caught):
        raise InputError("the exporter would fix a dynamic size; compile with dynamic=False")
    require_proven(traces[0], is_dynamic=any(dynamic.values()))
    model = onnx.load_model_from_string(stream.getvalue())
    weights = {capture.tensors[i].name for i in capture.finite_weights(arguments)}
    mend_specials(model, weights, len(capture.results), can_sum=not is_for_gpu)
    return model


def _traced(traces: list[Any], *given: Any, **named: Any) -> Any:
    """Keeps the graph of ATen operators, which the exporter goes on to rewrite."""
    results = torch.jit._trace._get_trace_graph(*given, **named)
    traces.append(results[0].copy())
    return results


class _Trial(fx.Interpreter):  # type: ignore[misc]
    """The exporter loses a write through one view of a tensor that another view reads later."""

    def run_node(self, node: fx.Node) -> Any:
        given = [x for each in node.all_input_nodes if torch.is_tensor(x := self.env[each])]
        versions = [x._version for x in given]
        result = super().run_node(node)
        ending = self.user_to_last_uses.get(node, ())
        for tensor, version in zip(given, versions, strict=True):
            live = (value for each, value in self.env.items() if each not in ending)
            if tensor._version != version and any(
                other is not tensor and shares_memory(other, tensor) for other in live
            ):
                raise InputError(f"{node.name} writes through a view")
        if torch.is_tensor(result) and versions == [x._version for x in given]:
            for each in node.all_input_nodes:
                if torch.is_tensor(x := self.env[each]) and x.numel() == 1:
                    self._require_traced(node, each)
        return result

    def _require_traced(self, node: fx.Node, single: fx.Node) -> None:
        """Some operators read a tensor as a number, which the exporter then builds in."""

        def call(value: torch.Tensor) -> Any:
            known = self.env | {single: value}
            arguments = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            return getattr(self, node.op)(node.target, *arguments)

        with warnings.catch_warnings(action="ignore"):
            traced = torch.jit.trace(call, self.env[single], check_trace=False)
        try:
            if not next(traced.graph.inputs()).uses():
                call(self.env[single].to("meta"))  # which serves if only its type counts
        except RuntimeError:
            raise InputError(f"the exporter would fix a tensor's value in {node.name}") from None


def constants_in(model: onnx.ModelProto) -> dict[str, Array]:
    """A library with external weights expects some of them beside the module's own."""
    tensors = {each.name: each for each in model.graph.initializer}
    tensors |= {x.output[0]: x.attribute[0].t for x in model.graph.node if x.op_type == "Constant"}
    return {name: numpy_helper.to_array(x) for name, x in tensors.items() if x.data_type}


def write_with(model: onnx.ModelProto, weights: Mapping[str, Array], path: Path) -> None:
    """Those inputs become initialisers, each in a file of its name."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.ClearField("input")
    copy.graph.input.extend(each for each in model.graph.input if each.name not in weights)
    for name, array in weights.items():
        tensor = copy.graph.initializer.add(name=name, dims=array.shape)
        tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        np.ascontiguousarray(array).tofile(path.with_name(name))
    path.write_bytes(copy.SerializeToString())
