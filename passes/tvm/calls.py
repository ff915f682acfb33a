"""Calls the C function of a region's library from Relax."""

from functools import reduce
from operator import mul

from tvm import relax, te, tirx
from tvm.ir.expr import StringImm

from tilestep.passes.loader.signature import BAD_SHAPE, RESULT_TOO_LARGE, Function
from tilestep.passes.tvm.expressions import element_of, shape_of
from tilestep.passes.tvm.regions import Region


def symbol_of(stem: str, signature: Function) -> str:
    return f"{stem}_run" + "_into" * bool(signature.dynamic_results)


def call_of_library(
    builder: relax.BlockBuilder, region: Region, symbol: str, signature: Function
) -> list[relax.VarBinding]:
    """Bindings that compute the region's outputs by the C function of that name."""
    inputs = [te.placeholder(_own_shape(value), element_of(value)) for value in region.inputs]
    made = te.extern(
        [_own_shape(variable) for variable in region.outputs],
        inputs,
        lambda sources, results: _body(symbol, signature, sources, results),
        name=symbol,
        dtype=list(map(element_of, region.outputs)),
    )
    outputs = list(made) if len(region.outputs) > 1 else [made]
    wrapper = te.create_prim_func([*inputs, *outputs]).without_attr("global_symbol")
    callee = builder.add_func(wrapper.with_attr("tirx.is_scheduled", True), f"call_{symbol}")
    kinds = [variable.ty for variable in region.outputs]
    if len(kinds) == 1:
        return [relax.VarBinding(region.outputs[0], relax.call_tir(callee, region.inputs, *kinds))]
    results = relax.Var(symbol, relax.TupleType(kinds))
    items = (relax.TupleGetItem(results, i) for i in range(len(kinds)))
    call = relax.VarBinding(results, relax.call_tir(callee, region.inputs, kinds))
    return [call, *map(relax.VarBinding, region.outputs, items)]


def _own_shape(value: relax.Expr) -> list[tirx.Expr]:
    """Each dynamic size is a new symbol, as TVM cannot read `n` off a size such as `2 * n`."""
    return [
        tirx.IntImm("int64", size) if isinstance(size, int) else tirx.Var("size", "int64")
        for size in shape_of(value)
    ]


def _body(
    symbol: str, signature: Function, sources: list[tirx.Var], results: list[tirx.Var]
) -> tirx.Stmt:
    words, before, after = [], [], []
    misfit = "the sizes of a result are not those that Relax expects"
    for parameter, buffer in zip(signature.inputs, sources, strict=True):
        sizes = zip(parameter.shape, buffer.shape, strict=True)
        words += [buffer.data, *(size for fixed, size in sizes if fixed is None)]
    for parameter, buffer in zip(signature.results, results, strict=True):
        words.append(buffer.data)
        if parameter.is_static:
            sizes = zip(parameter.shape, buffer.shape, strict=True)
            before += [
                _require(tirx.EQ(size, tirx.IntImm("int64", n)), misfit) for n, size in sizes
            ]
            continue
        found = tirx.decl_buffer([len(buffer.shape)], "int64", "shape", layout=None)
        words += [reduce(mul, buffer.shape), found.data]
        before.append(tirx.AllocBuffer(found))
        after += [_require(tirx.EQ(found[i], size), misfit) for i, size in enumerate(buffer.shape)]
    status = tirx.Var("status", "int32")
    call = [
        tirx.Bind(status, tirx.call_extern("int32", symbol, *words)),
        _require(tirx.NE(status, BAD_SHAPE), "a size or an index does not fit the model"),
        _require(tirx.NE(status, RESULT_TOO_LARGE), misfit),
        _require(tirx.EQ(status, 0), "this CPU lacks the kernels' instructions, or memory ran out"),
    ]
    return tirx.SeqStmt([*before, *call, *after])


def _require(condition: tirx.Expr, complaint: str) -> tirx.Stmt:
    message = StringImm(f"tilestep: {complaint}")
    return tirx.AssertStmt(condition, StringImm("RuntimeError"), [message])
