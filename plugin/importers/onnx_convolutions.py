"""Respells the convolutions that the importer refuses or gets wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from tilestep.schedules.conv.problem import ceil_div

Cuts = dict[int, tuple[int, int, int]]  # the start, end and step of each axis
_END = 1 << 62


def respell_convolutions(model: Any) -> None:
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
        if node.op_type == "ConvTranspose":
            cuts = _even_out(node)
            groups = next((a.i for a in node.attribute if a.name == "group"), 1)
            is_depthwise = groups > 1 and shapes.get(node.input[1], [])[:2] == [groups, 1]
            before = _double_filters(graph, node) if is_depthwise else []
            if cuts := cuts | ({1: (0, _END, 2)} if is_depthwise else {}):
                graph.node.insert(position + 1, _slice_after(graph, node, cuts))
            for extra in reversed(before):
                graph.node.insert(position, extra)


def _even_out(node: Any) -> Cuts:
    """The importer takes equal pads only. Returns the cuts that remove the rest."""
    pads: list[int] = next((a.ints for a in node.attribute if a.name == "pads"), [])
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    pads[:] = [min(pair) for pair in pairs] * 2
    return {
        axis: (before - min(before, after), min(before, after) - after or _END, 1)
        for axis, (before, after) in enumerate(pairs, 2)
        if before != after
    }


def _double_filters(graph: Any, node: Any) -> list[Any]:
    """The importer fails on one filter a group, so each is given twice and one result dropped."""
    name, nodes = node.name, []
    nodes.append(helper.make_node("Concat", [node.input[1]] * 2, [f"{name}_filters"], axis=1))
    node.input[1] = f"{name}_filters"
    if len(node.input) > 2 and node.input[2]:
        column, flat = (
            _numbers(graph, f"{name}_{n}", s) for n, s in (("column", [-1, 1]), ("flat", [-1]))
        )
        nodes += [
            helper.make_node("Reshape", [node.input[2], column], [f"{name}_single"]),
            helper.make_node("Concat", [f"{name}_single"] * 2, [f"{name}_pairs"], axis=1),
            helper.make_node("Reshape", [f"{name}_pairs", flat], [f"{name}_bias"]),
        ]
        node.input[2] = f"{name}_bias"
    return nodes


def _slice_after(graph: Any, node: Any, cuts: Cuts) -> Any:
    result, node.output[0] = node.output[0], f"{node.output[0]}_uncut"
    starts, ends, steps = zip(*cuts.values(), strict=True)
    bounds = {"starts": starts, "ends": ends, "axes": tuple(cuts), "steps": steps}
    names = (_numbers(graph, f"{result}_{name}", values) for name, values in bounds.items())
    return helper.make_node("Slice", [node.output[0], *names], [result], f"{node.name}_cut")


def _numbers(graph: Any, name: str, values: Sequence[int]) -> str:
    graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
    return name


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
