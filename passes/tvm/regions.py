"""Finds the runs of a Relax function that tilestep takes over, and names what it leaves."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import tvm
from onnx import ModelProto
from tvm import relax

from tilestep.passes.tvm import forms
from tilestep.passes.tvm.expressions import (
    Untranslatable,
    bindings_of,
    op_name,
    relax_functions,
    variables_in,
)
from tilestep.passes.tvm.to_onnx import FORMS, OnnxWriter

Reasons = dict[relax.Var, str]  # why a binding stays with TVM
_Run = dict[relax.Var, relax.VarBinding]


@dataclass(frozen=True, eq=False)
class Region:
    """Bindings that become one call, so that layouts and epilogues span all of them."""

    bindings: list[relax.VarBinding]
    model: ModelProto
    inputs: list[relax.Expr]
    outputs: list[relax.Var]
    kernels: int


def find_regions(function: relax.Function, reasons: Reasons) -> list[Region]:
    bindings, constants = bindings_of(function), _constants(function)
    readers: dict[relax.Var, list[relax.Var | None]] = {}
    for reader, value in [*((b.var, b.value) for b in bindings), (None, function.body.body)]:
        for variable in variables_in(value):
            readers.setdefault(variable, []).append(reader)
    regions = []
    for block in function.body.blocks:
        for writer, run in _runs(block, constants, reasons):
            outputs = [v for v in run if any(reader not in run for reader in readers.get(v, ()))]
            kernels = sum(FORMS[op_name(binding.value)].has_kernel for binding in run.values())
            if outputs and kernels:
                regions.append(Region([*run.values()], *writer.finish(outputs), outputs, kernels))
    return [region for region in regions if region.inputs]


def _constants(function: relax.Function) -> dict[relax.Var, relax.Expr]:
    """These belong to no region, as weights that another region dequantised would be no weights."""
    constants: dict[relax.Var, relax.Expr] = {}
    trial = OnnxWriter(constants)
    for binding in bindings_of(function):
        is_constant = all(variable in constants for variable in variables_in(binding.value))
        if is_constant and isinstance(binding, relax.VarBinding):
            with suppress(Untranslatable):
                trial.add(binding.var, binding.value)
                constants[binding.var] = binding.value
    return constants


def _runs(
    block: relax.BindingBlock, constants: Mapping[relax.Var, relax.Expr], reasons: Reasons
) -> Iterator[tuple[OnnxWriter, _Run]]:
    writer, run = OnnxWriter(constants), _Run()
    for binding in (each for each in block.bindings if each.var not in constants):
        try:
            if not isinstance(binding, relax.VarBinding):
                raise Untranslatable("it is no plain binding")
            writer.add(binding.var, binding.value)
            run[binding.var] = binding
        except Untranslatable as reason:
            reasons[binding.var] = str(reason)
            # The call stands at the run's end, so an op that needs nothing of it can come first.
            is_pure = isinstance(block, relax.DataflowBlock)
            may_write = not is_pure or "inplace" in op_name(binding.value)
            if may_write or any(variable in run for variable in variables_in(binding.value)):
                yield writer, run
                writer, run = OnnxWriter(constants), _Run()
    yield writer, run


def name_the_rest(module: tvm.IRModule, reasons: Reasons, otherwise: str) -> None:
    """One warning for each reason, of the ops that still compute something in every call."""
    left: dict[str, dict[str, list[str]]] = {}

    def visit(node: relax.Expr) -> None:
        for block in node.blocks if isinstance(node, relax.SeqExpr) else ():
            for binding in block.bindings:
                if all(variable in folded for variable in variables_in(binding.value)):
                    folded.add(binding.var)
                elif name := _work_of(binding.value, module):
                    ops = left.setdefault(reasons.get(binding.var, otherwise), {})
                    ops.setdefault(name, []).append(binding.var.name)

    for function in relax_functions(module).values():
        folded: set[relax.Var] = set()
        relax.analysis.post_order_visit(function, visit)
    for reason, ops in left.items():
        places = (
            f"{name} at {first}" + f" and {len(others)} more" * bool(others)
            for name, (first, *others) in ops.items()
        )
        warnings.warn(f"not tuned: {', '.join(places)}: {reason}", stacklevel=1)


def _work_of(value: relax.Expr, module: tvm.IRModule) -> str:
    if (name := op_name(value)) == "call_tir":
        is_scheduled = module[value.args[0]].attrs.get("tirx.is_scheduled")
        return "" if is_scheduled else f"the function {value.args[0].name_hint}"
    return "" if name in forms.shapes.RESHAPES else name
