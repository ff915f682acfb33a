"""Spells out `auto_pad`, `output_shape` and uneven pads, which the importer refuses."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tilestep.schedules.problem import ceil_div


def make_padding_explicit(model: Any) -> None:
    graph = model.graph
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose"):
            sizes, kernel = (shapes.get(name, [])[2:] for name in node.input[:2])
            if sizes and len(sizes) == len(kernel) and 0 not in (*sizes, *kernel):
                _rewrite(node, sizes, kernel)
    for position, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "ConvTranspose" and (crop := _even_out(graph, node)):
            graph.node.insert(position + 1, crop)


def _even_out(graph: Any, node: Any) -> Any:
    """The importer takes equal pads only. Returns the slice that removes the rest, if any."""
    pads: list[int] = next(
        (attribute.ints for attribute in node.attribute if attribute.name == "pads"), []
    )
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    if before == after:
        return None
    shared = list(map(min, before, after))
    result, node.output[0] = node.output[0], f"{node.output[0]}_uncropped"
    bounds = {
        "starts": [pad - both for pad, both in zip(before, shared, strict=True)],
        "ends": [both - pad or 1 << 62 for pad, both in zip(after, shared, strict=True)],
        "axes": list(range(2, 2 + len(shared))),
    }
    pads[:] = shared * 2
    for name, values in bounds.items():
        graph.initializer.append(
            numpy_helper.from_array(np.array(values, np.int64), f"{result}_{name}")
        )
    inputs = [node.output[0], *(f"{result}_{name}" for name in bounds)]
    return helper.make_node("Slice", inputs, [result], f"{node.name}_crop")


def _rewrite(node: Any, sizes: list[int], kernel: list[int]) -> None:
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    rank, mode = len(sizes), given.pop("auto_pad", b"NOTSET")
    strides, dilations = (given.get(name, [1] * rank) for name in ("strides", "dilations"))
    spans = [(k - 1) * dilation + 1 for k, dilation in zip(kernel, dilations, strict=True)]
    axes = list(zip(sizes, strides, spans, strict=True))
    totals = None
    if node.op_type == "Conv" and mode.startswith(b"SAME"):
        totals = [max(0, (ceil_div(n, step) - 1) * step + span - n) for n, step, span in axes]
    elif mode.startswith(b"SAME") or "output_shape" in given:
        wanted = given.pop("output_shape", [n * step for n, step, _ in axes])[-rank:]
        extra = given.get("output_padding", [0] * rank)
        totals = [
            (n - 1) * step + span + more - out
            for (n, step, span), more, out in zip(axes, extra, wanted, strict=True)
        ]
        # An output larger than the filter reaches is filled at its end.
        given["output_padding"] = [more - min(0, t) for more, t in zip(extra, totals, strict=True)]
        totals = [max(0, total) for total in totals]
    if totals is not None:
        small, large = [t // 2 for t in totals], [t - t // 2 for t in totals]
        given["pads"] = small + large if mode == b"SAME_UPPER" else large + small
    elif mode == b"VALID":
        given["pads"] = [0] * 2 * rank
    node.ClearField("attribute")
    node.attribute.extend(helper.make_attribute(name, value) for name, value in given.items())
