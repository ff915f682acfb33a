"""Turns a Python function that emits code into an MLIR function of its own.

Views and run-time indices among the arguments become parameters. All other arguments are
compile-time facts, and their hash names the function. So equal pieces of two kernels are one
function, compiled once: a new loop order around a known register tile costs only its loops.
A fact may mention sizes that are known only at run time. Their unknowns become parameters too.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from mlir import ir
from mlir.dialects import cf, func, scf

from tilestep.passes.mlir.kernels import frames
from tilestep.passes.mlir.kernels.builder import (
    Frame,
    Index,
    Ix,
    Value,
    Values,
    current_frame,
    emitting,
    loop,
    op,
    type_of,
    value_of,
)
from tilestep.passes.mlir.kernels.pipelines import Pipeline
from tilestep.passes.mlir.kernels.view import View, buffer_type
from tilestep.schedules.cpu.target import InstructionSet
from tilestep.schedules.sizes import unknowns_in

_P = ParamSpec("_P")


@dataclass(frozen=True)
class _Parameter:
    """Stands for a view of this type and these strides or, with no type, for an index."""

    type: str = ""
    strides: tuple[tuple[str, int], ...] = ()


@dataclass(frozen=True)
class _RichParameter(_Parameter):
    """Stands for a subclass of `View`, with its further fields."""

    kind: Callable[..., View] = View
    further: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Routine:
    name: str
    parameters: tuple[str, ...]  # the element type of each buffer, "" for each index
    body: Callable[..., None] = field(compare=False)
    arguments: tuple[object, ...] = field(compare=False)
    unknowns: tuple[str, ...] = ()  # what the last parameters are
    # If our pool runs it, only so many parameters are passed as such. The others lie in a frame.
    before_frame: int = 0

    def types(self, pipeline: Pipeline) -> list[ir.Type]:
        return [buffer_type(p, pipeline) if p else type_of("index") for p in self.parameters]

    def declare(self, pipeline: Pipeline) -> func.FuncOp:
        function = self._function(ir.FunctionType.get(self.types(pipeline), []), pipeline)
        if self.before_frame:
            frames.mark_forked(function, self.before_frame)
        return function

    def _function(self, kind: ir.FunctionType, pipeline: Pipeline) -> func.FuncOp:
        function = func.FuncOp(self.name, kind, visibility="private")
        if pipeline.links_apart:
            function.attributes["llvm.bareptr"] = ir.UnitAttr.get()
        return function

    def define(self, isa: InstructionSet, pipeline: Pipeline) -> list["Routine"]:
        """Emit the function at the insertion point. Returns the routines that it calls."""
        types, counts = self.types(pipeline), self.before_frame
        kind = frames.framed(types, counts) if counts else ir.FunctionType.get(types, [])
        function = self._function(kind, pipeline)
        if not pipeline.links_apart:
            function.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
            keep_out_of_line(function)
        block = function.add_entry_block()
        values = list(block.arguments)
        if counts:
            entry, block = block, block.create_after()
            with ir.InsertionPoint(entry):
                values += frames.unframed(values.pop(), types[counts:])
                cf.BranchOp([], block)
        with ir.InsertionPoint(block):
            end = func.ReturnOp([])
        unknowns = dict(zip(self.unknowns[::-1], values[::-1], strict=False))
        frame = Frame(block, isa, pipeline, unknowns.__getitem__)
        with emitting(frame, before=end):
            self.body(*_bind(self.arguments, iter(values)))
            for ending in frame.endings:
                ending()
        return list(frame.callees.values())


def keep_out_of_line(function: func.FuncOp) -> None:
    """MLIR's inliner reads the first attribute, and LLVM's the second."""
    function.attributes["no_inline"] = ir.UnitAttr.get()
    function.attributes["passthrough"] = ir.ArrayAttr.get([ir.StringAttr.get("noinline")])


def routine(body: Callable[_P, None]) -> Callable[_P, None]:
    """Calling the decorated function emits a call. Its arguments must all be positional."""

    @wraps(body)
    def call(*arguments: _P.args, **_: _P.kwargs) -> None:
        emit_call(*specialise(body, arguments))

    return call


def in_parallel(
    workers: Ix, body: Callable[Concatenate[Ix, _P], None], *arguments: _P.args, **_: _P.kwargs
) -> None:
    """Run `body(worker, *arguments)` once for each worker."""
    if workers != 1 and current_frame().pipeline.has_pool:
        _fork([workers], body, arguments)
        return
    for worker in _each_worker(workers):
        emit_call(*specialise(body, (worker, *arguments)))


def in_pieces(
    workers: Ix,
    pieces: Ix,
    body: Callable[Concatenate[Ix, Ix, _P], None],
    *arguments: _P.args,
    **_: _P.kwargs,
) -> None:
    """Run `body(worker, piece, *arguments)` once for each piece. Each worker owns so many in a row.

    In our pool, a worker that has done its own takes over those that a slower one has not begun.
    """
    if workers != 1 and current_frame().pipeline.has_pool:
        _fork([workers, pieces], body, arguments)
        return
    for worker in _each_worker(workers):
        for piece in loop(0, pieces):
            emit_call(*specialise(body, (worker, worker * pieces + piece, *arguments)))


def _fork(counts: list[Ix], body: Callable[..., None], arguments: tuple[object, ...]) -> None:
    """The body gets one number for each of the counts, and then the arguments."""
    share, operands = specialise(body, (*[Index(value_of(0))] * len(counts), *arguments))
    share = replace(share, name=f"{share.name}_forked", before_frame=len(counts))
    emit_call(share, [*map(value_of, counts), *operands[len(counts) :]])


def _each_worker(workers: Ix) -> Iterator[Ix]:
    if workers == 1:
        yield 0
        return
    forall = scf.ForallOp([0], [workers if isinstance(workers, int) else value_of(workers)], [1])
    with ir.InsertionPoint(forall.body):
        yield Index(forall.body.arguments[0])
        scf.InParallelOp()


def emit_call(callee: Routine, operands: Values) -> None:
    current_frame().callees[callee.name] = callee
    op("func.call", None, *operands, callee=ir.FlatSymbolRefAttr.get(callee.name))


def specialise(body: Callable[..., None], arguments: tuple[object, ...]) -> tuple[Routine, Values]:
    passed: list[View | Index] = []
    described = describe(body, arguments, passed)
    operands: Values = []
    for item in passed:
        if isinstance(item, View):
            operands += [item.buffer, value_of(item.offset)]
        else:
            operands.append(value_of(item))
    return described, operands + list(map(current_frame().value_named, described.unknowns))


def describe(
    body: Callable[..., None], arguments: tuple[object, ...], passed: list[View | Index]
) -> Routine:
    """The routine for these arguments. Emits nothing; collects what must be passed at run time."""
    template = _abstract(arguments, passed)
    text = repr(template)
    digest, unknowns = hashlib.blake2b(text.encode(), digest_size=8).hexdigest(), unknowns_in(text)
    parameters = (
        p
        for item in (*passed, *unknowns)
        for p in ((item.type, "") if isinstance(item, View) else [""])
    )
    name = f"tilestep_{body.__name__.strip('_')}_{digest}"
    return Routine(name, tuple(parameters), body, template, tuple(unknowns))


def _abstract(argument: Any, passed: list[View | Index]) -> Any:
    if isinstance(argument, View):
        passed.append(argument)
        strides = sorted(pair for pair in argument.strides.items() if pair[1])
        if further := dict(list(vars(argument).items())[len(argument.parts) :]):
            own = type(argument), _abstract(further, passed)
            return _RichParameter(argument.type, tuple(strides), *own)
        return _Parameter(argument.type, tuple(strides))
    if isinstance(argument, Index):
        passed.append(argument)
        return _Parameter()
    return _map_over(argument, lambda item: _abstract(item, passed))


def _bind(argument: Any, values: Iterator[Value]) -> Any:
    if not isinstance(argument, _Parameter):
        return _map_over(argument, lambda item: _bind(item, values))
    if not argument.type:
        return Index(next(values))
    parts = next(values), argument.type, Index(next(values)), dict(argument.strides)
    if isinstance(argument, _RichParameter):
        return argument.kind(*parts, **_bind(argument.further, values))
    return View(*parts)


def _map_over(container: Any, function: Callable[[object], object]) -> Any:
    if isinstance(container, dict):
        return {key: function(item) for key, item in container.items()}
    if isinstance(container, list | tuple):
        return getattr(container, "_make", type(container))([function(item) for item in container])
    return container
