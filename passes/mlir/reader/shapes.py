"""Notes on each function the typical sizes that the user names. Several sets get a copy each."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from math import isqrt, prod
from typing import Any

from mlir import ir
from mlir.dialects import arith, func, memref, scf, tensor
from mlir.passmanager import PassManager

from tilestep.passes.mlir.reader.access import DYNAMIC, is_ranked
from tilestep.schedules.errors import InputError

_SHAPE = re.compile(
    r"(?:(.+)[=:])?\s*((?:[0-9]{1,9}|\?)(?:\s*x\s*(?:[0-9]{1,9}|\?))*)", re.IGNORECASE
)
_REFINE = (
    "func.func("
    + ",".join(["canonicalize,resolve-shaped-type-result-dims,cse"] * 3)
    + ",canonicalize)"
)

TYPICAL = "tilestep.typical"  # a function's named sizes, until `sizing.py` has read them
FURTHER_COPY = "tilestep.further_copy"  # marks all but the first of a function's copies

Sizes = tuple[int | None, ...]  # None: dynamic


@dataclass(frozen=True)
class NamedShape:
    name: str | None  # of the input; None for the next dynamic one
    sizes: Sizes


def parse_shapes(text: str) -> list[NamedShape]:
    """`1x3x224x224`, or `image=1x3x224x224,mask=1x224x224`. A `?` leaves one size open."""
    shapes = []
    for part in text.replace("×", "x").split(","):
        found = _SHAPE.fullmatch(part.strip())
        words = re.findall(r"[0-9]+|\?", found[2]) if found else ()
        sizes = tuple(None if word == "?" else int(word) for word in words)
        if not found or 0 in sizes:
            raise InputError(f"--shape {text}: write it like 1x3x224x224 or input=1x3x224x224")
        shapes.append(NamedShape(found[1] and found[1].strip(), sizes))
    return shapes


def public_functions(module: ir.Operation) -> list[func.FuncOp]:
    functions = (op for op in module.regions[0].blocks[0].operations if isinstance(op, func.FuncOp))
    return [f for f in functions if not f.is_external and "sym_visibility" not in f.attributes]


def specialise(module: ir.Operation, typical: Sequence[str], input_names: Sequence[str]) -> None:
    """Gives each function the shapes that fit it."""
    problems = dict.fromkeys(typical, "the module has no public function")
    for function in public_functions(module):
        declared, variants = declared_shapes(function), []
        names = input_names or [f"arg{i}" for i in range(len(declared))]
        for text in typical:
            try:
                variants.append(typical_sizes(declared, names, parse_shapes(text)))
                problems.pop(text, None)
            except LookupError as mismatch:
                problems |= {text: mismatch.args[0]} if text in problems else {}
        tune_for(module, function, [sizes for sizes in variants if sizes != declared])
    for text, problem in problems.items():
        raise InputError(f"--shape {text}: {problem}")


def tune_for(
    module: ir.Operation, function: func.FuncOp, variants: Sequence[Sequence[Sizes]]
) -> None:
    """Each copy takes any sizes. A call goes to the one whose named sizes are nearest in volume."""
    by_volume = {_volume(declared_shapes(function), each): each for each in reversed(variants)}
    with function.location:
        if len(by_volume) == 1:
            _name_shapes(function, variants[0])
        elif by_volume:
            table, copies = ir.SymbolTable(module), {}
            for volume, sizes in sorted(by_volume.items()):
                copies[volume] = _private_copy(table, function, "sized")
                _name_shapes(copies[volume], sizes)
                if len(copies) > 1:
                    copies[volume].attributes[FURTHER_COPY] = ir.UnitAttr.get()
            _dispatch(table, function, copies, variants)


def declared_shapes(function: func.FuncOp) -> list[Sizes]:
    shapes = (each.type.shape if is_ranked(each) else () for each in function.arguments)
    return [tuple(None if size == DYNAMIC else size for size in shape) for shape in shapes]


def named_shapes(function: func.FuncOp) -> list[Sizes]:
    """The declared ones, with what `tune_for` was told."""
    if TYPICAL not in function.attributes:
        return declared_shapes(function)
    return [
        tuple(None if n == DYNAMIC else n for n in each) for each in function.attributes[TYPICAL]
    ]


def _name_shapes(function: func.FuncOp, shapes: Sequence[Sizes]) -> None:
    rows = ([DYNAMIC if n is None else n for n in shape] for shape in shapes)
    function.attributes[TYPICAL] = ir.ArrayAttr.get(list(map(ir.DenseI64ArrayAttr.get, rows)))


def _named_dims(declared: Sequence[Sizes], named: Sequence[Sizes]) -> list[tuple[int, int, int]]:
    """The argument, the dimension and the size."""
    return [
        (position, dim, size)
        for position, shape in enumerate(named)
        for dim, size in enumerate(shape)
        if size is not None and declared[position][dim] is None
    ]


def _volume(declared: Sequence[Sizes], named: Sequence[Sizes]) -> int:
    dims = _named_dims(declared, named)
    return sum(prod(n for own, _, n in dims if own == at) for at in {at for at, _, _ in dims})


def typical_sizes(
    declared: Sequence[Sizes], names: Sequence[str], shapes: list[NamedShape]
) -> list[Sizes]:
    """The inputs' sizes with the shapes put in. Raises LookupError if one does not fit."""
    sizes, dynamic = list(declared), [i for i, each in enumerate(declared) if None in each]
    for shape in shapes:
        if shape.name is None:
            position = next(iter(dynamic), 0 if sizes else -1)
        else:
            name = shape.name.removeprefix("%")
            position = names.index(name) if name in names else -1
        if position < 0:
            raise LookupError(f"it names no input; the inputs are {', '.join(names[:8])}")
        pairs = list(zip(sizes[position], shape.sizes, strict=False))
        fits = (None in (old, new) or old == new for old, new in pairs)
        if len(sizes[position]) != len(shape.sizes) or not all(fits):
            actual = "x".join("?" if size is None else str(size) for size in sizes[position])
            raise LookupError(f"it does not fit the input {names[position]} of shape {actual}")
        sizes[position] = tuple(new if old is None else old for old, new in pairs)
        dynamic = [i for i in dynamic if i != position]
    return sizes


def _dialect(kind: ir.Type) -> Any:
    return tensor if isinstance(kind, ir.RankedTensorType) else memref


def cast_to(kind: ir.Type, value: ir.Value) -> ir.Value:
    return _dialect(kind).CastOp(kind, value).result


def refine(function: func.FuncOp) -> None:
    """Carry static sizes on to the ops that use them."""
    PassManager.parse(_REFINE).run(function.operation)


def _private_copy(table: ir.SymbolTable, function: func.FuncOp, suffix: str) -> func.FuncOp:
    copy = function.clone(ir.InsertionPoint(function))
    copy.attributes["sym_name"] = ir.StringAttr.get(f"{function.name.value}_{suffix}")
    copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
    if "llvm.emit_c_interface" in copy.attributes:
        del copy.attributes["llvm.emit_c_interface"]
    table.insert(copy)
    return copy


def static_copy(table: ir.SymbolTable, function: func.FuncOp, types: list[ir.Type]) -> func.FuncOp:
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


def _dispatch(
    table: ir.SymbolTable,
    function: func.FuncOp,
    copies: dict[int, func.FuncOp],
    variants: Sequence[Sequence[Sizes]],
) -> None:
    """The function comes to call one of its copies, which are given by their volumes."""
    dims = {
        each[:2] for sizes in variants for each in _named_dims(declared_shapes(function), sizes)
    }
    with ir.InsertionPoint(function):
        entry = func.FuncOp("tilestep_entry", function.type)
    for name in function.attributes:
        entry.attributes[name] = function.attributes[name]
    table.erase(function)
    table.insert(entry)
    _name_shapes(entry, [tuple(n or 1 for n in shape) for shape in variants[0]])
    arguments = list(entry.add_entry_block().arguments)
    limits = [min(isqrt(a * b), 1 << 62) for a, b in pairwise(copies)]

    def index(number: int) -> ir.Value:
        return arith.constant(ir.IndexType.get(), number)

    def volume_of(position: int) -> ir.Value:
        value, own = arguments[position], sorted(dim for at, dim in dims if at == position)
        return reduce(arith.muli, [_dialect(value.type).DimOp(value, index(i)).result for i in own])

    def branch(volume: ir.Value, first: int) -> list[ir.Value]:
        copy = list(copies.values())[first]
        if first == len(limits):
            return list(func.CallOp(copy, arguments).results)
        is_near = arith.cmpi(arith.CmpIPredicate.sle, volume, index(limits[first]))
        choice = scf.IfOp(is_near, entry.type.results, has_else=True)
        with ir.InsertionPoint(choice.then_block):
            scf.YieldOp(list(func.CallOp(copy, arguments).results))
        with ir.InsertionPoint(choice.else_block):
            scf.YieldOp(branch(volume, first + 1))
        return list(choice.results)

    with ir.InsertionPoint(entry.entry_block):
        volumes = map(volume_of, sorted({at for at, _ in dims}))
        func.ReturnOp(branch(reduce(arith.addi, volumes), 0))
