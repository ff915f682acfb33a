"""Calls the function that `torch.compile` is running once more, on the user's samples.

A backend sees only graphs. So the function and its arguments are taken from Dynamo's own frame.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, FrameType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError

Arguments = Mapping[str, Any] | tuple[Any, ...]  # by name, or else for the tensors in their order
_Call = tuple[list[Any], dict[str, Any]]


class SampleList(list[Any]):
    """Dynamo compares the options of two compilations, which would raise an error for tensors."""

    @staticmethod
    def of(given: object) -> "SampleList":
        return SampleList(given if isinstance(given, list | tuple) else [given])

    def __eq__(self, other: object) -> bool:
        return [*map(id, self)] == [*map(id, SampleList.of(other))]


class Replay:
    """A sample replaces arguments of the running call, so that it takes the same graphs."""

    def __init__(self, samples: Mapping[str, Arguments]) -> None:
        frame = _frame_of_dynamo()
        own, code = frame.f_locals, frame.f_code
        cells = tuple(CellType(own[name]) for name in code.co_freevars)
        self._function = FunctionType(code, frame.f_globals, closure=cells)
        self._running: _Call = list(own["args"]), dict(own["kwargs"])
        self._positional = _positional_names(own["fn"])[: len(own["args"])]
        self._samples = samples

    def outputs(self) -> Iterator[tuple[str, list[Array]]]:
        """Each sample's name, and the tensors that the function gives for it."""
        for name, sample in self._samples.items():
            try:
                args, kwargs = self._call_on(sample)
                results = self._function(*args, **kwargs)
            except Exception as error:
                raise InputError(f"{name}: the function cannot run on it ({error})") from error
            if not (arrays := [_as_array(x) for x in _tensors_in(results)]):
                raise InputError(f"{name}: the function returns no tensor that could be checked")
            yield name, arrays

    def resume(self) -> None:
        """What the function keeps between its graphs, as in an attribute, is then the caller's."""
        args, kwargs = _copied(self._running)
        self._function(*args, **kwargs)

    def _call_on(self, sample: Arguments) -> _Call:
        args, kwargs = call = _copied(self._running)
        if isinstance(sample, tuple):
            given, count = pytree.tree_leaves(sample), len(_tensors_in(call))
            if len(given) != count:
                raise ValueError(f"it has {len(given)} tensors, and the call has {count}")
            return pytree.tree_map_only(torch.Tensor, lambda x: _like(x, given.pop(0)), call)  # type: ignore[no-any-return]
        for name, value in sample.items():
            if name in self._positional:
                place = self._positional.index(name)
                args[place] = _like(args[place], value)
            elif name in kwargs:
                kwargs[name] = _like(kwargs[name], value)
            else:
                names = ", ".join([*self._positional, *kwargs])
                raise ValueError(f"{name!r} is none of the call's arguments: {names}")
        return call


def _frame_of_dynamo() -> FrameType:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        names = {*frame.f_code.co_varnames, *frame.f_code.co_freevars}
        is_dynamos = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
        if is_dynamos and names >= {"callback", "fn", "args", "kwargs"}:
            return frame
    raise InputError("the option inputs needs a function that torch.compile has wrapped")


def _positional_names(function: Callable[..., Any]) -> list[str]:
    inner = inspect.unwrap(function)
    module = getattr(inner, "__self__", inner)
    if isinstance(module, nn.Module) and inner in (module, module.__call__, module._call_impl):
        inner = module.forward
    parameters = inspect.signature(inner).parameters.values()
    return [each.name for each in parameters if each.kind < each.VAR_POSITIONAL]


def _tensors_in(value: Any) -> Sequence[torch.Tensor]:
    return [each for each in pytree.tree_leaves(value) if torch.is_tensor(each)]


def _as_array(tensor: torch.Tensor) -> Array:
    wide = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    return wide.numpy(force=True).copy()  # type: ignore[no-any-return]


def _copied(call: _Call) -> _Call:
    """The function may write to its arguments, as to a decoder's cache."""

    def copied(x: Any) -> Any:
        if torch.is_tensor(x):
            return x if isinstance(x, nn.Parameter) else _like(x, x)
        return x if isinstance(x, nn.Module) else copy.deepcopy(x)

    return pytree.tree_map(copied, call)  # type: ignore[no-any-return]


def _like(running: Any, value: Any) -> Any:
    """A copy of the value, which agrees with the running call's in what Dynamo guards on."""
    if not torch.is_tensor(running):
        return value
    with torch.inference_mode(running.is_inference()), torch.no_grad():
        value = value if torch.is_tensor(value) else torch.tensor(value)
        if (value.dtype, value.ndim) != (running.dtype, running.ndim):
            raise ValueError(
                f"a tensor of {running.dtype} and rank {running.ndim} is expected, "
                f"not of {value.dtype} and rank {value.ndim}"
            )
        if value.shape == running.shape and 0 not in running.stride():
            room = torch.empty_strided(value.shape, running.stride(), dtype=value.dtype)
        else:
            room = torch.empty_permuted(value.shape, running.dim_order(), dtype=value.dtype)
        return room.copy_(value).requires_grad_(running.requires_grad)
