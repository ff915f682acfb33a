"""ONNX to linalg, through IREE's importer. The weights never pass through it."""

import re
import subprocess
import sys
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from tilestep.passes.mlir.graph.shapes import public_functions
from tilestep.passes.mlir.source import Source, bind_arguments, parse_mlir
from tilestep.plugin.importers.onnx_convolutions import respell_convolutions
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import check_weight_bytes

_LEAST_OPSET = 17
# Smaller tensors may be shapes, axes or scales, which the importer must see.
_WEIGHT_ELEMENTS = 17
_SEEN_TYPES = (onnx.TensorProto.INT64, onnx.TensorProto.BOOL, onnx.TensorProto.STRING)
_CHILD = Path(__file__).with_name("onnx_to_linalg.py")


def import_onnx(data: bytes, name: str, folder: Path) -> Source:
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        raise InputError(f"{name}: this is no ONNX model, or it is truncated") from None
    if not model.graph.output or not model.opset_import:
        raise InputError(
            f"{name}: this ONNX model is empty or truncated: it has no outputs or no opset"
        )
    weights = _take_weights(model, name, folder)
    inputs = [value.name for value in model.graph.input if value.name not in weights]
    for number, node in enumerate(model.graph.node):
        node.name = node.name or f"{node.op_type}_{number}"
    try:
        opset = max(
            (o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=99
        )
        if opset < _LEAST_OPSET:
            model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (
        RuntimeError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
    ) as error:
        raise InputError(
            f"{name}: ONNX cannot prepare it: {' '.join(str(error).split())}"
        ) from None
    respell_convolutions(model)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)

    source = _to_linalg(model, name)
    (function,) = public_functions(source.module)
    bind_arguments(source, function, list(weights.values()))
    source.input_names, source.result_names = inputs, [value.name for value in model.graph.output]
    return source


def _take_weights(model: Any, name: str, folder: Path) -> dict[str, Array]:
    """Large initialisers become the graph's last inputs. Their values are returned."""
    graph = model.graph
    for node in [node for node in graph.node if node.op_type == "Constant"]:
        tensor = node.attribute[0].t
        if np.prod(tensor.dims) >= _WEIGHT_ELEMENTS or external_data_helper.uses_external_data(
            tensor
        ):
            tensor.name = node.output[0]
            graph.initializer.append(tensor)
            graph.node.remove(node)
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in constants]
    weights, small = {}, []
    check_weight_bytes(name, sum(map(_declared_bytes, graph.initializer)))
    for tensor in graph.initializer:
        array = _values(tensor, name, folder)
        if array.size < _WEIGHT_ELEMENTS or tensor.data_type in _SEEN_TYPES:
            small.append(numpy_helper.from_array(array, tensor.name))
        else:
            weights[tensor.name] = np.require(array, requirements=["C", "A"])
            inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, array.shape))
    for field, kept in (("input", inputs), ("initializer", small)):
        copies = [type(item).FromString(item.SerializeToString()) for item in kept]
        graph.ClearField(field)
        getattr(graph, field).extend(copies)
    model.ir_version = max(model.ir_version, 8)  # from 4 on, an initialiser need not be an input
    return weights


def _declared_bytes(tensor: Any) -> int:
    is_known = tensor.data_type in helper.get_all_tensor_dtypes()
    width = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize if is_known else 1
    return int(abs(prod(tensor.dims)) * width)


def _values(tensor: Any, name: str, folder: Path) -> Array:
    where = next((entry.value for entry in tensor.external_data if entry.key == "location"), None)
    if external_data_helper.uses_external_data(tensor) and not (folder / (where or "")).is_file():
        raise InputError(f"{name}: its weight file {folder / (where or '')} is missing")
    try:
        return numpy_helper.to_array(tensor, str(folder))
    except (ValueError, TypeError, OSError, onnx.checker.ValidationError) as error:
        place = f" in {where}" if where else ""
        raise InputError(
            f"{name}: the data of {tensor.name}{place} is truncated or unreadable: {error}"
        ) from None


def _to_linalg(model: Any, name: str) -> Source:
    # IREE carries its own MLIR, which cannot share a process with ours.
    done = subprocess.run(
        [sys.executable, "-P", str(_CHILD)],
        input=model.SerializeToString(),
        capture_output=True,
        check=False,
    )
    complaint = done.stderr.decode(errors="replace") if done.returncode else ""
    text = done.stdout.decode()
    if not complaint and (foreign := re.search(r"(tm_tensor|torch|iree_\w+)\.\w+.*", text)):
        complaint = f"it needs {foreign[0]}"
    if complaint or done.returncode:
        node = next((n for n in model.graph.node if f'"{n.name}"' in complaint), None)
        if node is not None:
            raise InputError(
                f"{name}: cannot import the operator {node.op_type} of node {node.name!r}"
            )
        last = complaint.strip().splitlines()[-1:] or [
            f"the importer ended with status {done.returncode}"
        ]
        raise InputError(f"{name}: cannot import it: {last[0][:300]}")
    return parse_mlir(done.stdout, name)
