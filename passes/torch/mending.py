"""Respells the operators that the exporter gets wrong for some values only.

A graph is compared with PyTorch in its first call, which need not have such values.
"""

import warnings
from collections.abc import Callable
from math import inf, pi
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from tilestep.schedules.errors import InputError

# PyTorch's kernels for these lose some infinities. The export keeps no trace of their names.
_FRAGILE = "lerp", "lerp_", "native_layer_norm", "std_mean", "var_mean"


def mend(graph: fx.Graph) -> None:
    """It adds outputs, for `specials` to watch."""
    for node in list(graph.nodes):
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]  # no overload
        # Sizes are never negative, and the importer can follow their plain spelling.
        if node.op != "placeholder" and isinstance(node.meta.get("example_value"), Tensor | tuple):
            if name == "index":
                node.target, node.args = _item, (node.args[0], _as_index(node.args[1]))
            elif name in _MENDED:
                node.op, node.target = "call_function", _MENDED[name]
            elif name in ("index_put", "index_put_") and _accumulates(node):
                raise InputError("the exporter would lose the repeated indices of index_put")
            elif name == "roll" and isinstance(node.meta["example_value"].numel(), torch.SymInt):
                node.op, node.target = "call_function", _roll
            elif node.target is torch.tensor and not node.all_input_nodes:
                node.target = _constant
            elif name == "group_norm":
                _watch(node, [x for x in node.all_input_nodes if x not in node.args[:1]])
            elif name in _FRAGILE:
                _watch(node, node.all_input_nodes)


def _watch(reader: fx.Node, values: list[fx.Node]) -> None:
    output = reader.graph.output_node()
    with reader.graph.inserting_before(reader):
        for each in values:
            if torch.is_tensor(each.meta.get("example_value")):
                output.args = ((*output.args[0], reader.graph.call_method("clone", (each,))),)


def _accumulates(node: fx.Node) -> bool:
    return bool(any(node.args[3:]) or node.kwargs.get("accumulate"))


def _as_index(parts: Any) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in parts)


def _promoted(input: Any, other: Any) -> list[Tensor]:
    like = (input if torch.is_tensor(input) else other).new_ones(
        (), dtype=torch.result_type(input, other)
    )
    return [x.type_as(like) if torch.is_tensor(x) else like * x for x in (input, other)]


def _remainder(input: Any, other: Any) -> Tensor:
    """The exporter's goes through the quotient, which is rounded."""
    a, b = _promoted(input, other)
    if not a.is_floating_point():
        return torch.remainder(a, b)
    rest = a.fmod(b)
    return torch.where(rest.sign() * b.sign() < 0, rest + b, rest)


def _floor_divide(input: Any, other: Any) -> Tensor:
    a, b = _promoted(input, other)
    if not a.is_floating_point():
        return torch.div(a, b, rounding_mode="floor")
    rest = a.fmod(b)
    whole = ((a - rest) / b).round() - (rest.sign() * b.sign() < 0).type_as(a)
    return torch.where(b == 0, a / b, whole)


def _floor_divide_in_place(input: Tensor, other: Any) -> Tensor:
    return input.copy_(_floor_divide(input, other))


def _divide(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    return torch.div(input, other, rounding_mode=rounding_mode)


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The exporter bounds the product of the lengths, and PyTorch each."""
    a, b = (functional.normalize(x, 2, dim, eps) for x in torch.broadcast_tensors(x1, x2))
    return (a * b).sum(dim)


def _shift_right(input: Any, other: Any) -> Any:
    if not torch.is_tensor(input) or not input.is_signed():
        return input >> other
    return torch.where(input < 0, -1 - ((-1 - input) >> other), input >> other)


def _index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    return _index_add_in_place(input.clone(), dim, index, source, alpha=alpha)


def _index_add_in_place(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1
) -> Tensor:
    """An index may repeat."""
    places = index.long().view(-1, *[1] * (source.dim() - 1 - dim % source.dim()))
    return input.scatter_add_(dim, places.expand_as(source), source * alpha)


def _item(x: Any, index: Any) -> Any:
    """Several tensors of indices become one flat index, in which none may be negative."""
    parts = list(index) if isinstance(index, tuple) else []
    if sum(isinstance(each, Tensor | list) for each in parts) < 2:
        return x[index]
    widths = [_axes_taken(each) for each in parts]
    axis = 0
    for at, each in enumerate(parts):
        if torch.is_tensor(each) and each.dim() and each.is_signed():
            parts[at] = torch.where(each < 0, each + x.size(axis), each)
        axis += x.dim() - sum(widths) if each is ... else widths[at]
    return x[tuple(parts)]


def _axes_taken(index: Any) -> int:
    if torch.is_tensor(index) and not index.is_signed():
        return int(index.dim())
    return int(not (index is None or index is ... or isinstance(index, bool)))


def _constant(*given: Any, **named: Any) -> Tensor:
    """Without the tracer's warning, which would be taken for a dynamic size that is built in."""
    with warnings.catch_warnings(action="ignore"):
        return torch.tensor(*given, **named)


def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    """A dynamic size may come to be less than its shift."""
    shifts, dims = (x if isinstance(x, tuple | list) else [x] for x in (shifts, dims))
    if not dims or dims[0] is None:
        return _roll(input.flatten(), shifts, 0).view_as(input)
    for shift, dim in zip(shifts, dims, strict=True):
        before, cut = [slice(None)] * (dim % input.dim()), -shift % input.size(dim)
        input = torch.cat([input[(*before, slice(cut, None))], input[(*before, slice(cut))]], dim)
    return input


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    """Also where either is zero or infinite."""
    is_below, is_behind = ((x < 0) | (1 / x < 0) for x in (input, other))
    slope = torch.where(input.abs() == other.abs(), input.sign() * other.sign(), input / other)
    angle = torch.atan(torch.where((input == 0) & (other == 0), input, slope))
    return torch.where(is_behind, torch.where(is_below, angle - pi, angle + pi), angle)


def _log_sigmoid(input: Tensor) -> Tensor:
    return -functional.softplus(-input)


def _any(input: Tensor, *given: Any, **named: Any) -> Tensor:
    """The exporter asks whether their sum is positive."""
    return input.bool().any(*given, **named)


def _sort(input: Tensor, *given: Any, stable: bool = False, **named: Any) -> Any:
    """Ours is always stable, and the exporter cannot read that argument."""
    return torch.sort(input, *given, **named)


def _all(input: Tensor, *given: Any, **named: Any) -> Tensor:
    """The exporter negates their bits."""
    return input.bool().all(*given, **named)


def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *given: Any, **named: Any
) -> Tensor:
    """A query from which the mask hides all keys gives zeros.

    The exporter sees to that for booleans only, and in a way that keeps it from being one kernel.
    """
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -inf).to(query.dtype)
    mixed = torch._C._nn.scaled_dot_product_attention(query, key, value, attn_mask, *given, **named)
    if attn_mask is None:
        return mixed
    return mixed.masked_fill(attn_mask.amax(-1, keepdim=True) == -inf, 0)


# By the name of a function or a method.
_MENDED: dict[str, Callable[..., Any]] = {
    "_get_data_attr": torch.detach,  # `x.data`, which would be built in
    **dict.fromkeys(("floordiv", "floor_divide"), _floor_divide),
    **dict.fromkeys(("ifloordiv", "floor_divide_"), _floor_divide_in_place),
    **dict.fromkeys(("rshift", "bitwise_right_shift"), _shift_right),
    **dict.fromkeys(("atan2", "arctan2"), _atan2),
    **dict.fromkeys(("mod", "remainder"), _remainder),
    "div": _divide,
    "cosine_similarity": _cosine_similarity,
    "index_add": _index_add,
    "index_add_": _index_add_in_place,
    "getitem": _item,
    "log_sigmoid": _log_sigmoid,
    "any": _any,
    "all": _all,
    "sort": _sort,
    "argsort": lambda *given, **named: _sort(*given, **named)[1],
    "scaled_dot_product_attention": attention,
}
