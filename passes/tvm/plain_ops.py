"""Rewrites what importers leave in a Relax function as ops that take and give plain tensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import tvm
from tvm import relax, te, tirx, topi
from tvm_ffi import structural_equal, structural_walk

from tilestep.passes.tvm.expressions import (
    Untranslatable,
    bindings_of,
    is_same,
    numbers,
    op_name,
    relax_functions,
    replace_bindings,
    settled,
    shape_of,
)

_OF_A_TUPLE = "concat", "stack", "einsum", "index_tensor"


def with_plain_ops(module: tvm.IRModule) -> tvm.IRModule:
    builder = relax.BlockBuilder(module)
    for name, function in relax_functions(module).items():
        bindings = [each for each in bindings_of(function) if isinstance(each, relax.VarBinding)]
        values, replacements = {each.var: each.value for each in bindings}, {}
        for variable, value in values.items():
            with suppress(Untranslatable):
                if (plain := _plain(variable, value, values, module)) is not None:
                    replacements[variable] = [relax.VarBinding(variable, plain)]
        builder.update_func(name, replace_bindings(builder, function, replacements))
    return builder.get()


def _plain(
    variable: relax.Var,
    value: relax.Expr,
    values: Mapping[relax.Var, relax.Expr],
    module: tvm.IRModule,
) -> relax.Expr | None:
    name = op_name(value)
    if name == "shape_of":
        return relax.ShapeExpr(shape_of(value.args[0]))
    if name == "shape_to_tensor" and value.args[0].ty.values is not None:
        return relax.op.shape_to_tensor(relax.ShapeExpr(value.args[0].ty.values))
    if name in _OF_A_TUPLE and isinstance(fields := values.get(value.args[-1]), relax.Tuple):
        return relax.Call(value.op, [*value.args[:-1], fields], value.attrs)
    if name == "call_tir" and isinstance(value.args[1], relax.Tuple):
        return _recognised(module[value.args[0]], list(value.args[1].fields), variable)
    if not isinstance(value, relax.TupleGetItem):
        return None
    whole = values.get(value.tuple_value, value.tuple_value)
    if op_name(whole) == "nn.dropout" and value.index == 0:
        return whole.args[0]
    if op_name(whole) == "split":
        shape, axis = shape_of(variable), int(whole.attrs.axis)
        earlier = value.tuple_value.ty.fields[: value.index]
        if all(isinstance(settled(each.shape.values[axis]), int) for each in earlier):
            start = sum(settled(each.shape.values[axis]) for each in earlier)
            if isinstance(shape[axis], int):
                return relax.op.strided_slice(whole.args[0], [axis], [start], [start + shape[axis]])
    return None


def _recognised(
    function: tirx.PrimFunc, operands: list[relax.Expr], result: relax.Var
) -> relax.Expr | None:
    """TVM's ONNX importer writes a clip or a pad as loops, which are known by making them anew."""
    tensors = [x for x in operands if isinstance(x.ty, relax.TensorType)]
    for compute, call in _guesses(function, tensors, result):
        own = [te.placeholder(p.ty.shape, p.ty.dtype) for p in function.params[: len(tensors)]]
        symbols = function.params[len(tensors) : -1]
        made = te.create_prim_func([*own, *symbols, compute(*own)], "int64")
        if structural_equal(made.without_attr("global_symbol"), function, map_free_vars=True):
            shape = shape_of(relax.BlockBuilder().normalize(call))
            if all(map(is_same, shape, shape_of(result))):
                return call
    return None


def _guesses(
    function: tirx.PrimFunc, operands: list[relax.Expr], result: relax.Var
) -> Iterator[tuple[Callable[..., te.Tensor], relax.Call]]:
    stores: list[tirx.BufferStore] = []
    structural_walk(function, (tirx.BufferStore, stores.append))
    if len(stores) != 1 or not operands or any(x.ty.dtype != result.ty.dtype for x in operands):
        return
    stored, shape = stores[0].value, shape_of(operands[0])
    if isinstance(stored, tirx.Max | tirx.Min):
        name = "maximum" if isinstance(stored, tirx.Max) else "minimum"
        compute, op = getattr(topi, name), getattr(relax.op, name)
        if len(operands) == 2 and not shape_of(operands[1]):
            yield compute, op(*operands)
        elif len(operands) == 1 and isinstance(limit := stored.b, tirx.FloatImm):
            call = op(*operands, relax.const(limit.value, str(limit.ty)))
            yield lambda x: compute(x, limit), call
    elif len(operands) == 1 and isinstance(stored, tvm.ir.Call) and len(stored.args) == 3:
        _, load, fill = stored.args
        if not (isinstance(load, tvm.ir.TensorLoad) and isinstance(fill, tirx.FloatImm)):
            return
        places = zip(stores[0].indices, load.indices, shape_of(result), shape, strict=False)
        widths = [settled(n) for i, j, new, old in places for n in (i - j, new - old - (i - j))]
        if len(widths) == 2 * len(shape) and all(isinstance(n, int) and n >= 0 for n in widths):
            sides = {"pad_before": widths[::2], "pad_after": widths[1::2], "pad_value": fill.value}
            pad = relax.op.nn.pad(operands[0], numbers(widths), pad_value=fill.value)
            yield partial(topi.nn.pad, **sides), pad
