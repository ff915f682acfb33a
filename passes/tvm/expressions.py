"""What a Relax expression says of its op, its type and its sizes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

import tvm
from tvm import relax, tirx
from tvm_ffi import structural_equal

from tilestep.schedules.elements import Array

RelaxSize: TypeAlias = int | tirx.Expr
CONVOLUTIONS = {f"nn.conv{rank}d" for rank in (1, 2, 3)}
FLOATS = "float16", "bfloat16", "float32", "float64"
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = *FLOATS, *INTEGERS
ELEMENTS = *NUMBERS, "bool"


class Untranslatable(Exception):
    """The binding stays with TVM."""


def op_name(value: relax.Expr) -> str:
    is_op = isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op)
    return str(value.op.name).removeprefix("relax.") if is_op else ""


def element_of(expression: relax.Expr, allowed: Sequence[str] = ELEMENTS) -> str:
    if not isinstance(expression.ty, relax.TensorType):
        raise Untranslatable("it takes or gives something other than a tensor")
    if (element := str(expression.ty.dtype)) not in allowed:
        raise Untranslatable(f"its type is {element}")
    return element


def shape_of(expression: relax.Expr) -> list[RelaxSize]:
    element_of(expression)
    if (shape := expression.ty.shape) is None or shape.ty.values is None:
        raise Untranslatable("Relax does not know its sizes, even as symbols")
    return list(map(settled, shape.ty.values))


def declared_sizes(variable: relax.Var) -> list[RelaxSize]:
    """Those that are known. A variable that is a shape counts as a tensor of that shape."""
    kind = variable.ty
    shape = kind.shape if isinstance(kind, relax.TensorType) else kind
    return list(map(settled, getattr(shape, "values", None) or ()))


def static_shape(expression: relax.Expr) -> list[int]:
    """Of an f32 tensor."""
    element_of(expression, ["float32"])
    if not all(isinstance(size, int) for size in shape_of(expression)):
        raise Untranslatable("its shape is dynamic")
    return numbers(shape_of(expression))


def settled(size: RelaxSize) -> RelaxSize:
    if not isinstance(size, int | tirx.IntImm):
        size = tvm.sym.Analyzer().simplify(size)
    return int(size) if isinstance(size, tirx.IntImm) else size


def is_same(first: RelaxSize, second: RelaxSize) -> bool:
    return bool(structural_equal(settled(first), settled(second)))


def numbers(values: Iterable[RelaxSize]) -> list[int]:
    return [int(value) for value in values]


def array_of(expression: relax.Expr) -> Array | None:
    return expression.value.numpy() if isinstance(expression, tvm.ir.GenericConst) else None


def variables_in(expression: relax.Expr) -> list[relax.Var]:
    """Those that it reads, apart from symbolic sizes."""
    return [each for each in relax.analysis.free_vars(expression) if not tvm.ir.is_prim_var(each)]


def bindings_of(function: relax.Function) -> list[relax.Binding]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def relax_functions(module: tvm.IRModule) -> dict[relax.GlobalVar, relax.Function]:
    return {name: f for name, f in module.functions_items() if isinstance(f, relax.Function)}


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
