"""Finds the runs of a Relax function that tilestep takes over, and names what it leaves."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tvm
from onnx import ModelProto
from tvm import relax

from tilestep.passes.onnx.file import OnnxFile
from tilestep.passes.onnx.module import import_onnx
from tilestep.passes.tvm import forms
from tilestep.passes.tvm.expressions import (
    Untranslatable,
    bindings_of,
    declared_sizes,
    op_name,
    relax_functions,
    variables_in,
)
from tilestep.passes.tvm.to_onnx import FORMS, OnnxWriter
from tilestep.schedules.errors import InputError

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
    """An op that the ONNX importer refuses joins the `reasons`, and the search starts again."""
    bindings = bindings_of(function)
    readers: dict[relax.Var, list[relax.Var | None]] = {}
    for reader, value in [*((b.var, b.value) for b in bindings), (None, function.body.body)]:
        for variable in variables_in(value):
            readers.setdefault(variable, []).append(reader)
    while True:
        regions = []
        for writer, run in _runs(function, reasons):
            outputs = [v for v in run if any(reader not in run for reader in readers.get(v, ()))]
            kernels = sum(FORMS[op_name(binding.value)].has_kernel for binding in run.values())
            if not (outputs and kernels):
                continue
            try:
                model, inputs = writer.finish(outputs)
                import_onnx(OnnxFile.read("the importer", model.SerializeToString, Path.cwd()))
            except (Untranslatable, InputError) as refusal:
                named = [own for node, own in writer.origins.items() if repr(node) in str(refusal)]
                reasons |= dict.fromkeys(named or run, str(refusal).rpartition("': ")[2])
                break
            regions += [Region([*run.values()], model, inputs, outputs, kernels)] * bool(inputs)
        else:
            return regions


def _runs(function: relax.Function, reasons: Reasons) -> Iterator[tuple[OnnxWriter, _Run]]:
    variables = [*function.params, *(binding.var for binding in bindings_of(function))]
    symbols = {n for each in variables for n in declared_sizes(each) if tvm.ir.is_prim_var(n)}
    # These belong to no region, as weights that another region dequantised would be no weights.
    constants: dict[relax.Var, relax.Expr] = {}
    new_writer = partial(OnnxWriter, constants, symbols)
    trial = new_writer()
    for block in function.body.blocks:
        writer, run = new_writer(), _Run()
        for binding in block.bindings:
            operands = variables_in(binding.value)
            if all(variable in constants for variable in operands):
                if _is_added(trial, binding, reasons):
                    constants[binding.var] = binding.value
                    continue
            elif _is_added(writer, binding, reasons):
                run[binding.var] = binding
                continue
            # The call stands at the run's end, so an op that needs nothing of it can come first.
            is_pure = isinstance(block, relax.DataflowBlock)
            may_write = not is_pure or "inplace" in op_name(binding.value)
            if may_write or any(variable in run for variable in operands):
                yield writer, run
                writer, run = new_writer(), _Run()
        yield writer, run


def _is_added(writer: OnnxWriter, binding: relax.Binding, reasons: Reasons) -> bool:
    if not isinstance(binding, relax.VarBinding) or binding.var in reasons:
        return False
    try:
        writer.add(binding.var, binding.value)
    except Untranslatable as reason:
        reasons[binding.var] = str(reason)
    return binding.var not in reasons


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
