"""A module that a user gave, and what its importer knew about it."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import prod
from typing import ClassVar

import numpy as np
from mlir import ir
from mlir.dialects import arith, func

from tilestep.passes.graph.late import ExternalWeights
from tilestep.passes.measure.isolation import isolated
from tilestep.passes.mlir.llvm import CompileError
from tilestep.passes.mlir.objects import new_context
from tilestep.schedules.elements import Array
from tilestep.schedules.errors import InputError, TilestepError
from tilestep.schedules.limits import MOST_NESTING, MOST_PARSE_SECONDS, MOST_TENSOR_BYTES, in_words
from tilestep.schedules.precisions import Precisions

_BYTECODE = b"ML\xefR"
_NOT_CODE = re.compile(rb'"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"|//[^\n]*+|->|[<>]=')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"([{<>}])"))
_SHAPED = re.compile(r"(tensor|memref)<((?:[0-9?]+x)+)[a-z]+([0-9]*)")
_PLACE = re.compile(r'"[^"]*":(\d+):(\d+)')


@dataclass
class Source:
    name: str
    module: ir.Operation  # a builtin.module operation, which is never changed
    resources: dict[str, Array] = field(default_factory=dict)  # blobs already read, by name
    input_names: Sequence[str] = ()
    result_names: Sequence[str] = ()
    unsigned: Collection[str] = ()  # the names among those whose integers have no sign
    counts: dict[str, int] = field(default_factory=dict)  # how often a table's function runs
    has_random_weights: bool = False  # a table gives none, so they were drawn
    precisions: Precisions | None = None  # that a tolerance allows its layers
    external: ExternalWeights | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    updates: dict[str, str] = field(default_factory=dict)  # by result: an input that it may replace

    # Our own importer wrote it: for the named shapes too, and with sizes that need no tidying.
    is_onnx: ClassVar[bool] = False

    def copy(self) -> ir.Operation:
        return self.module.clone(False).operation


def parse_mlir(data: bytes, name: str) -> Source:
    """Text or bytecode. Ops of unknown dialects pass through if they are in generic form."""
    context = new_context()
    context.allow_unregistered_dialects = True
    try:
        text = data if data.startswith(_BYTECODE) else decode(data, name)
        if isinstance(text, str):
            _check_nesting(data, name)
        _rehearse_parse(text, name, context)
        module = _parse(text, name, context)
    except ir.MLIRError as error:
        diagnostic = error.error_diagnostics[0] if error.error_diagnostics else None
        place = _PLACE.search(str(diagnostic.location)) if diagnostic else None
        cause = " ".join((diagnostic.message if diagnostic else error.message).split())
        raise InputError(
            f"{':'.join([name, *(place.groups() if place else ())])}: {cause}"
        ) from None
    check_sizes(module, name, MOST_TENSOR_BYTES)
    return Source(name, module)


def parse_generated(text: str, name: str) -> ir.Operation:
    """What an importer wrote, so that an error in it is no fault of the user's."""
    _rehearse_parse(text, name, context := new_context())
    try:
        module = ir.Module.parse(text, context).operation
    except ir.MLIRError as error:
        raise CompileError(f"{name}: the importer wrote invalid MLIR: {error!s:.500}") from None
    check_sizes(module, name, MOST_TENSOR_BYTES)
    return module


def _rehearse_parse(text: str | bytes, name: str, context: ir.Context) -> None:
    """Upstream's readers assert on some damaged files."""

    def parse() -> None:
        with suppress(ir.MLIRError):  # the real parse reports it
            module = _parse(text, name, context)
            module.get_asm(large_elements_limit=0, large_resource_limit=0, enable_debug_info=True)

    try:
        isolated([parse], f"{name}: MLIR's reader", MOST_PARSE_SECONDS)
    except TilestepError as error:
        raise InputError(str(error)) from None
    except (RuntimeError, ValueError):
        raise InputError(f"{name}: it is damaged: it holds text that is not UTF-8") from None


def _check_nesting(data: bytes, name: str) -> None:
    """Upstream's parser recurses, and would overflow the stack."""
    marks = _NOT_CODE.sub(b"", data).translate(None, _NOT_BRACKETS)
    steps = np.where(
        np.isin(np.frombuffer(marks, np.uint8), list(b"([{<")), np.int8(1), np.int8(-1)
    )
    if steps.cumsum(dtype=np.int32).max(initial=0) > MOST_NESTING:
        raise InputError(f"{name}: its brackets nest deeper than the limit of {MOST_NESTING}")


def check_sizes(module: ir.Operation, name: str, limit: int) -> None:
    text = module.get_asm(large_elements_limit=0, large_resource_limit=0, assume_verified=True)
    for kind, sizes, bits in set(_SHAPED.findall(text)):
        size = prod(int(n) for n in sizes.split("x") if n.isdigit()) * max(1, int(bits or 64) // 8)
        if size > limit:
            raise InputError(
                f"{name}: a {kind} of {sizes[:-1]} takes {in_words(size)}, over the limit of "
                f"{in_words(limit)}"
            )


def _parse(text: str | bytes, name: str, context: ir.Context) -> ir.Operation:
    """Only a parse of one op can name its source, so loose functions are put in a module first."""
    if isinstance(text, str):
        try:
            op = ir.Operation.parse(text, source_name=name, context=context).operation
            if op.name == "builtin.module":
                return op
        except ir.MLIRError:
            pass
    return ir.Module.parse(text, context).operation


def decode(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{name}: byte {error.start} is not UTF-8; save the file as UTF-8"
        ) from None


def resource_attribute(source: Source, array: Array, kind: ir.Type) -> ir.Attribute:
    """A constant of the source that is neither copied nor printed."""
    name = f"weights_{len(source.resources)}"
    source.resources[name] = array
    raw = array.reshape(-1).view(f"u{array.itemsize}")
    return ir.DenseResourceElementsAttr.get_from_buffer(raw, name, kind, alignment=array.itemsize)


def bind_arguments(source: Source, function: func.FuncOp, arrays: Sequence[Array]) -> None:
    """Make the last arguments of a function constants."""
    first = len(function.arguments) - len(arrays)
    with source.module.context, function.location:
        for argument, array in zip(list(function.arguments)[first:], arrays, strict=True):
            value = resource_attribute(source, array, argument.type)
            with ir.InsertionPoint.at_block_begin(function.entry_block):
                argument.replace_all_uses_with(arith.ConstantOp(argument.type, value).result)
        for _ in arrays:
            function.entry_block.erase_argument(first)
        signature = ir.FunctionType.get(list(function.type.inputs)[:first], function.type.results)
        function.attributes["function_type"] = ir.TypeAttr.get(signature)
