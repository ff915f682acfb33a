"""Gives a function with dynamic sizes a static copy for each typical shape that the user names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir
from mlir.dialects import arith, func, memref, scf, tensor
from mlir.passmanager import PassManager

from tilestep.passes.mlir.graph.access import DYNAMIC, has_plain_layout
from tilestep.schedules.errors import InputError

_SHAPE = re.compile(r"(?:(.+)[=:])?\s*([0-9]{1,9}(?:\s*x\s*[0-9]{1,9})*)", re.IGNORECASE)
_REFINE = (
    "func.func("
    + ",".join(["canonicalize,resolve-shaped-type-result-dims,cse"] * 3)
    + ",canonicalize)"
)

OTHER_SIZES = "tilestep.other_sizes"  # marks the function for the sizes that were not named

Sizes = tuple[int | None, ...]  # None: dynamic


@dataclass(frozen=True)
class Shape:
    name: str | None  # of the input; None for the next dynamic one
    sizes: tuple[int, ...]


def parse_shapes(text: str) -> list[Shape]:
    """`1x3x224x224`, or `image=1x3x224x224,mask=1x224x224`."""
    shapes = []
    for part in text.replace("×", "x").split(","):
        found = _SHAPE.fullmatch(part.strip())
        sizes = tuple(map(int, re.findall("[0-9]+", found[2]))) if found else ()
        if not found or 0 in sizes:
            raise InputError(f"--shape {text}: write it like 1x3x224x224 or input=1x3x224x224")
        shapes.append(Shape(found[1] and found[1].strip(), sizes))
    return shapes


def public_functions(module: Any) -> list[Any]:
    functions = (op for op in module.regions[0].blocks[0].operations if isinstance(op, func.FuncOp))
    return [f for f in functions if not f.is_external and "sym_visibility" not in f.attributes]


def specialise(module: Any, typical: Sequence[str], input_names: Sequence[str]) -> None:
    """Each function that the shapes fit branches to its static copies, or else to itself."""
    table, problems = (
        ir.SymbolTable(module),
        dict.fromkeys(typical, "the module has no public function"),
    )
    for function in public_functions(module):
        variants = []
        for text in typical:
            try:
                variants.append(_static_types(function, parse_shapes(text), input_names))
                problems.pop(text, None)
            except LookupError as mismatch:
                problems |= {text: mismatch.args[0]} if text in problems else {}
        variants = [types for types in variants if types != list(function.type.inputs)]
        if variants:
            with function.location:
                copies = [static_copy(table, function, types) for types in variants]
            dispatch(table, function, copies)
    for text, problem in problems.items():
        raise InputError(f"--shape {text}: {problem}")


def typical_sizes(
    declared: Sequence[Sizes], names: Sequence[str], shapes: list[Shape]
) -> list[Sizes]:
    """The inputs' sizes with the shapes put in. Raises LookupError if one does not fit."""
    sizes = list(declared)
    for shape in shapes:
        if shape.name is None:
            position = next((i for i, each in enumerate(sizes) if None in each), 0 if sizes else -1)
        else:
            name = shape.name.removeprefix("%")
            position = names.index(name) if name in names else -1
        if position < 0:
            raise LookupError(f"it names no input; the inputs are {', '.join(names[:8])}")
        fits = (old in (None, new) for old, new in zip(sizes[position], shape.sizes, strict=True))
        if len(sizes[position]) != len(shape.sizes) or not all(fits):
            actual = "x".join("?" if size is None else str(size) for size in sizes[position])
            raise LookupError(f"it does not fit the input {names[position]} of shape {actual}")
        sizes[position] = shape.sizes
    return sizes


def _static_types(function: Any, shapes: list[Shape], input_names: Sequence[str]) -> list[Any]:
    types = list(function.type.inputs)
    names = input_names or [f"arg{i}" for i in range(len(types))]
    ranks = (t.shape if isinstance(t, ir.RankedTensorType | ir.MemRefType) else () for t in types)
    declared = [tuple(None if size == DYNAMIC else size for size in shape) for shape in ranks]
    for position, sizes in enumerate(typical_sizes(declared, names, shapes)):
        kind = types[position]
        with function.location:
            if sizes != declared[position] and isinstance(kind, ir.RankedTensorType):
                types[position] = ir.RankedTensorType.get(list(sizes), kind.element_type)
            elif sizes != declared[position]:
                layout = None if has_plain_layout(kind) else kind.layout
                types[position] = ir.MemRefType.get(list(sizes), kind.element_type, layout)
    return types


def _dialect(kind: Any) -> Any:
    return tensor if isinstance(kind, ir.RankedTensorType) else memref


def cast_to(kind: Any, value: Any) -> Any:
    return _dialect(kind).CastOp(kind, value).result


def refine(function: Any) -> None:
    """Carry static sizes on to the ops that use them."""
    PassManager.parse(_REFINE).run(function.operation)


def _private_copy(table: Any, function: Any, suffix: str) -> Any:
    copy = function.clone(ir.InsertionPoint(function))
    copy.attributes["sym_name"] = ir.StringAttr.get(f"{function.name.value}_{suffix}")
    copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
    if "llvm.emit_c_interface" in copy.attributes:
        del copy.attributes["llvm.emit_c_interface"]
    table.insert(copy)
    return copy


def static_copy(table: Any, function: Any, types: list[Any]) -> Any:
    copy = _private_copy(table, function, "static")
    copy.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get(types, function.type.results)
    )
    for argument, kind in zip(copy.arguments, types, strict=True):
        if (dynamic := argument.type) != kind:
            argument.set_type(kind)
            with ir.InsertionPoint.at_block_begin(copy.entry_block):
                cast = _dialect(kind).CastOp(dynamic, argument)
            argument.replace_all_uses_except(cast.result, cast.operation)
    refine(copy)
    return copy


def dispatch(table: Any, function: Any, copies: list[Any]) -> None:
    """The function comes to call the first copy that its arguments fit, or else its old body."""
    with function.location:
        _dispatch(table, function, copies)


def _dispatch(table: Any, function: Any, copies: list[Any]) -> None:
    general = _private_copy(table, function, "dynamic")
    general.attributes[OTHER_SIZES] = ir.UnitAttr.get()
    with ir.InsertionPoint(function):
        entry = func.FuncOp("tilestep_entry", function.type)
    for name in function.attributes:
        entry.attributes[name] = function.attributes[name]
    table.erase(function)
    table.insert(entry)
    arguments = list(entry.add_entry_block().arguments)

    def branch(remaining: list[Any]) -> list[Any]:
        if not remaining:
            return list(func.CallOp(general, arguments).results)
        copy, matches = remaining[0], arith.constant(ir.IntegerType.get_signless(1), 1)
        changed = {
            a: kind for a, kind in zip(arguments, copy.type.inputs, strict=True) if a.type != kind
        }
        for argument, kind in changed.items():
            for dim, size in enumerate(kind.shape):
                position, wanted = (arith.constant(ir.IndexType.get(), n) for n in (dim, size))
                actual = _dialect(kind).DimOp(argument, position).result
                matches = arith.andi(matches, arith.cmpi(arith.CmpIPredicate.eq, actual, wanted))
        choice = scf.IfOp(matches, entry.type.results, has_else=True)
        with ir.InsertionPoint(choice.then_block):
            casts = {a: cast_to(kind, a) for a, kind in changed.items()}
            scf.YieldOp(list(func.CallOp(copy, [casts.get(a, a) for a in arguments]).results))
        with ir.InsertionPoint(choice.else_block):
            scf.YieldOp(branch(remaining[1:]))
        return list(choice.results)

    with ir.InsertionPoint(entry.entry_block):
        func.ReturnOp(branch(copies))
