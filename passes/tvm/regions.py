"""Finds the runs of a Relax function that hold convolutions, and puts calls in their place."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import tvm
from tvm import relax, te, tirx
from tvm.ir.expr import StringImm

from tilestep.passes.tvm.to_onnx import (
    CONVOLUTIONS,
    OnnxWriter,
    Untranslatable,
    op_name,
    static_shape,
)


@dataclass(eq=False)
class Region:
    """Consecutive bindings that become one call, so that layouts and epilogues span all of them."""

    writer: OnnxWriter = field(default_factory=OnnxWriter)
    bindings: list[relax.VarBinding] = field(default_factory=list)
    outputs: list[relax.Var] = field(default_factory=list)


def relax_functions(module: tvm.IRModule) -> dict[relax.GlobalVar, relax.Function]:
    return {name: f for name, f in module.functions_items() if isinstance(f, relax.Function)}


def find_regions(function: relax.Function) -> list[Region]:
    everything = [binding for block in function.body.blocks for binding in block.bindings]
    readers: dict[relax.Var, list[relax.Var | None]] = {}
    for reader, value in [*((b.var, b.value) for b in everything), (None, function.body.body)]:
        for variable in relax.analysis.free_vars(value):
            readers.setdefault(variable, []).append(reader)
    regions = []
    for region in (run for block in function.body.blocks for run in _runs(block)):
        inside = dict.fromkeys(binding.var for binding in region.bindings)
        region.outputs = [v for v in inside if any(r not in inside for r in readers.get(v, ()))]
        names = {op_name(binding.value) for binding in region.bindings}
        if region.outputs and region.writer.inputs and names & {*CONVOLUTIONS, "matmul"}:
            regions.append(region)
    return regions


def _runs(block: relax.BindingBlock) -> Iterator[Region]:
    region = Region()
    for binding in block.bindings:
        try:
            region.writer.add(binding)
            region.bindings.append(binding)
        except Untranslatable as reason:
            if "conv" in (name := op_name(binding.value)):
                warnings.warn(f"not tuned: {name} at {binding.var.name}: {reason}", stacklevel=1)
            yield region
            region = Region()
    yield region


def replace_bindings(
    builder: relax.BlockBuilder,
    function: relax.Function,
    replacements: Mapping[relax.Var, list[relax.VarBinding]],
) -> relax.Function:
    """The bindings of these variables give way to the listed ones."""
    blocks = [
        type(block)([new for old in block.bindings for new in replacements.get(old.var, [old])])
        for block in function.body.blocks
    ]
    body = relax.SeqExpr(blocks, function.body.body)
    return builder.normalize(
        relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
    )


def call_of_symbol(
    builder: relax.BlockBuilder, region: Region, symbol: str
) -> list[relax.VarBinding]:
    """Bindings that compute the region's outputs by the C function of that name."""
    inputs = [
        te.placeholder(static_shape(variable), "float32") for variable in region.writer.inputs
    ]

    def body(sources: list[tirx.Var], results: list[tirx.Var]) -> tirx.Stmt:
        status = tirx.call_extern(
            "int32", symbol, *(buffer.data for buffer in (*sources, *results))
        )
        message = StringImm("tilestep: this CPU lacks the kernels' instructions, or memory ran out")
        return tirx.AssertStmt(status == 0, StringImm("RuntimeError"), [message])

    shapes = [static_shape(variable) for variable in region.outputs]
    made = te.extern(shapes, inputs, body, name=symbol, dtype=["float32"] * len(shapes))
    outputs = list(made) if len(shapes) > 1 else [made]
    wrapper = te.create_prim_func([*inputs, *outputs]).without_attr("global_symbol")
    callee = builder.add_func(wrapper.with_attr("tirx.is_scheduled", True), f"call_{symbol}")
    kinds = [variable.ty for variable in region.outputs]
    call = builder.normalize(
        relax.call_tir(callee, region.writer.inputs, kinds if len(kinds) > 1 else kinds[0])
    )
    if len(kinds) == 1:
        return [relax.VarBinding(region.outputs[0], call)]
    results = relax.Var(symbol, call.ty)
    items = (builder.normalize(relax.TupleGetItem(results, i)) for i in range(len(kinds)))
    return [relax.VarBinding(results, call), *map(relax.VarBinding, region.outputs, items)]
