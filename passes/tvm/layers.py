"""Reads a Relax function's convolutions as problems, and calls scheduled functions for them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import tvm
from tvm import relax

from tilestep.passes.tvm import compute
from tilestep.passes.tvm.decisions import TvmKernel, scheduled_function
from tilestep.passes.tvm.expressions import (
    CONVOLUTIONS,
    Untranslatable,
    array_of,
    bindings_of,
    op_name,
    relax_functions,
    replace_bindings,
    static_shape,
)
from tilestep.passes.tvm.regions import Reasons
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Operand, Problem, Window
from tilestep.schedules.formula import FormulaBuilder

_BINARY = {"add": "addf", "subtract": "subf", "multiply": "mulf", "divide": "divf"}
_BINARY |= {"maximum": "maximumf", "minimum": "minimumf"}
_IMAGE = {"N": "n", "C": "gc", "D": "d", "H": "h", "W": "w"}
_OUTPUT = _IMAGE | {"C": "gk"}
_WEIGHTS = {"O": "gk", "I": "c", "D": "q", "H": "r", "W": "s"}


@dataclass(eq=False)
class RelaxLayer:
    """A convolution and the elementwise bindings that are its epilogue."""

    problem: Problem
    bindings: list[relax.VarBinding]
    extras: list[relax.Expr]


def in_channels_last(module: tvm.IRModule) -> tvm.IRModule:
    """TVM carries a layout through a maximum and a minimum, but not through a `clip`."""
    builder = relax.BlockBuilder(module)
    for name, function in relax_functions(module).items():
        clips = {}
        for binding in bindings_of(function):
            call = binding.value
            if op_name(call) == "clip" and all(hasattr(limit, "value") for limit in call.args[1:]):
                low, high = (relax.const(x.value, str(call.ty.dtype)) for x in call.args[1:])
                clipped = relax.op.minimum(relax.op.maximum(call.args[0], low), high)
                clips[binding.var] = [relax.VarBinding(binding.var, clipped)]
        builder.update_func(name, replace_bindings(builder, function, clips))
    converted = relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]})(builder.get())
    return relax.transform.FoldConstant()(converted)


def find_layers(function: relax.Function, reasons: Reasons) -> list[RelaxLayer]:
    values = [*(binding.value for binding in bindings_of(function)), function.body.body]
    uses = Counter(variable for value in values for variable in relax.analysis.free_vars(value))
    layers: list[RelaxLayer] = []
    taken = set()
    for block in function.body.blocks:
        bindings = list(block.bindings)
        for position, binding in enumerate(bindings):
            if op_name(binding.value) not in CONVOLUTIONS:
                continue
            try:
                layer = RelaxLayer(_problem(binding), [binding], [])
            except Untranslatable as reason:
                reasons[binding.var] = str(reason)
                continue
            for later in bindings[position + 1 :]:
                last = layer.bindings[-1].var
                if any(last.same_as(read) for read in relax.analysis.free_vars(later.value)):
                    if uses[last] > 1 or later.var in taken or not _absorb(layer, later):
                        break
                    taken.add(later.var)
            layers.append(layer)
    return layers


def call_of_schedule(
    builder: relax.BlockBuilder, layer: RelaxLayer, plan: Plan
) -> Iterator[relax.VarBinding]:
    """Bindings that compute the layer's last variable. Reshapes are views, and cost nothing."""
    call, result = layer.bindings[0].value, layer.bindings[-1].var
    operands, kernel = [*call.args, *layer.extras], TvmKernel(plan, scheduled_function(plan))
    if plan.problem.constant_weights:
        layout = str(call.attrs.kernel_layout)
        order = [layout.index(axis) for axis in "OIDHW" if axis in layout]
        operands[1] = relax.const(kernel.prepack(operands[1].value.numpy().transpose(order)))
    *shapes, output_shape = compute.argument_shapes(plan)

    def bound(value: relax.Expr) -> relax.VarBinding:
        value = builder.normalize(value)
        return relax.VarBinding(relax.Var("tilestep", value.ty), value)

    views = [bound(relax.op.reshape(x, shape)) for x, shape in zip(operands, shapes, strict=True)]
    callee = builder.add_func(kernel.function.without_attr("global_symbol"), "tilestep_convolution")
    kind = relax.TensorType(output_shape, "float32")
    sums = bound(relax.call_tir(callee, [view.var for view in views], kind))
    whole = builder.normalize(relax.op.reshape(sums.var, static_shape(result)))
    yield from (*views, sums, relax.VarBinding(result, whole))


def _problem(binding: relax.VarBinding) -> Problem:
    call, attrs = binding.value, binding.value.attrs
    layouts = str(attrs.data_layout), str(attrs.kernel_layout), _output_layout(call)
    if not all(layout.isalpha() and layout.isupper() for layout in layouts):
        raise Untranslatable("its layout is blocked")
    image, weights, output = (
        dict(zip(layout, static_shape(value), strict=True))
        for layout, value in zip(layouts, (*call.args, binding.var), strict=True)
    )
    spatial = [axis for axis in "DHW" if axis in image]
    steps = zip(spatial, attrs.strides, attrs.dilation, attrs.padding, strict=False)
    windows = [Window(image[a], output[a], weights[a], *map(int, rest)) for a, *rest in steps]
    depth, rows, columns = [Window(), Window(), *windows][-3:]
    groups, unset = int(attrs.groups), Operand("f32", ())
    sizes = image["N"], groups, weights["I"], weights["O"] // groups
    sized = Problem(*sizes, (depth, rows, columns), unset, unset, unset)
    is_constant = (data := array_of(call.args[1])) is not None and bool(np.isfinite(data).all())
    weights_order = "gkcqrs" if is_constant else _order(layouts[1], _WEIGHTS)
    return replace(
        sized,
        image=Operand.dense("f32", sized.image_extents, _order(layouts[0], _IMAGE)),
        weights=Operand.dense("f32", sized.weight_extents, weights_order),
        output=Operand.dense("f32", sized.output_extents, _order(layouts[2], _OUTPUT)),
        constant_weights=is_constant,
    )


def _output_layout(call: relax.Call) -> str:
    return str(call.attrs.out_layout or call.attrs.data_layout)


def _order(layout: str, axes: dict[str, str]) -> str:
    return "".join(axes[letter] for letter in layout)


def _absorb(layer: RelaxLayer, binding: relax.VarBinding) -> bool:
    """Add the binding to the layer's epilogue, if it can be part of one."""
    last, name, steps = layer.bindings[-1].var, op_name(binding.value), FormulaBuilder()
    problem, extras = layer.problem, list(layer.extras)
    operands = list(problem.extras)
    total = steps.inline(problem.epilogue, [steps.input("f32", i) for i in range(1 + len(extras))])

    def read(value: relax.Expr) -> int:
        if last.same_as(value):
            return total
        extras.append(value)
        operands.append(_broadcast(layer, static_shape(value)))
        return steps.input("f32", len(extras))

    try:
        if static_shape(binding.var) != static_shape(last):
            return False
        if name in _BINARY:
            result = steps.add(f"arith.{_BINARY[name]}", "f32", *map(read, binding.value.args))
        elif name == "nn.relu":
            zero = steps.add("const", "f32", literal=0.0)
            result = steps.add("arith.maximumf", "f32", total, zero)
        else:
            return False
    except Untranslatable:
        return False
    layer.problem = replace(problem, epilogue=steps.finish(result), extras=tuple(operands))
    layer.bindings.append(binding)
    layer.extras = extras
    return True


def _broadcast(layer: RelaxLayer, shape: list[int]) -> Operand:
    layout = _output_layout(layer.bindings[0].value)
    aligned = zip(reversed(layout), reversed(shape), strict=False)
    varying = _order("".join(letter for letter, size in aligned if size > 1), _OUTPUT)
    extents = {a: n if a in varying else 1 for a, n in layer.problem.output_extents.items()}
    assert prod(extents.values()) == prod(shape)
    return Operand.dense("f32", extents, _order(layout, _OUTPUT))
