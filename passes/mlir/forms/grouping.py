"""Holds the elements of an array in another, in which several dimensions are one."""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from math import prod
from typing import NamedTuple

from mlir import ir
from mlir.dialects import memref

from tilestep.passes.graph.access import Linear
from tilestep.passes.mlir import generics
from tilestep.passes.mlir.generics import Indexed, Maker
from tilestep.passes.mlir.kernels.builder import Ix, op
from tilestep.passes.mlir.partial import COPY
from tilestep.passes.mlir.reader.access import has_plain_layout
from tilestep.passes.mlir.reader.constants import enclosing_module
from tilestep.schedules.elements import Array

Groups = list[tuple[int, ...]]  # for each dimension of the holder: the array's, outermost first
Merges = Sequence[Sequence[str]]  # loops that become one, which keeps the name of the last


class Grouped(NamedTuple):
    value: ir.Value
    groups: Groups
    sizes: list[Ix]  # of the array that it holds

    @staticmethod
    def of(value: ir.Value) -> "Grouped":
        return Grouped(value, singles(value.type.rank), generics.sizes_of(value))

    def indexed(self, dims: Sequence[Linear]) -> Indexed:
        return Indexed(self.value, [dims[group[-1]] for group in self.groups])


def singles(rank: int) -> Groups:
    return [(dim,) for dim in range(rank)]


def groups_of(dims: Sequence[Linear], merges: Merges) -> Groups | None:
    """Of an operand that is indexed so. None if it has a part of a merge, or not as plain loops."""
    groups, axes = list[tuple[int, ...]](), [dim.axis for dim in dims]
    for loops in merges:
        if count := sum(loop in dim.terms for dim in dims for loop in loops):
            if count != len(loops) or not set(loops) <= set(axes):
                return None
            groups.append(tuple(map(axes.index, loops)))
    groups += [(i,) for i in range(len(dims)) if not any(i in group for group in groups)]
    return sorted(groups, key=max)


def sizes_in(groups: Groups, sizes: Sequence[Ix]) -> list[Ix]:
    return [prod(sizes[dim] for dim in group) for group in groups]


def joined(held: Grouped, groups: Groups, new: Maker) -> Grouped:
    """Each group comes to lie where its innermost dimension does."""
    order = [dim for group in held.groups for dim in group]

    def place(group: tuple[int, ...]) -> int:
        return max(map(order.index, [dim for dim in group if held.sizes[dim] != 1] or group))

    return regrouped(held, sorted(groups, key=place), new)


def regrouped(held: Grouped, groups: Groups, new: Maker) -> Grouped:
    """It is copied only if the order of its elements changes, or a memref has gaps."""
    if held.groups == groups:
        return held
    wanted = [dim for group in groups for dim in group]
    home = {dim: number for number, group in enumerate(groups) for dim in group}
    # The longest runs of dimensions that stay together.
    shift = {
        dim: (home[dim], wanted.index(dim) - i) for g in held.groups for i, dim in enumerate(g)
    }
    runs = [[tuple(run) for _, run in groupby(old, shift.__getitem__)] for old in held.groups]
    parts = [run for each in runs for run in each]
    value = _reshaped("expand", held.value, list(map(len, runs)), sizes_in(parts, held.sizes))
    order = sorted(range(len(parts)), key=lambda i: wanted.index(parts[i][0]))
    if order != sorted(order) or (generics.is_memref(value) and not has_plain_layout(value.type)):
        room = new(sizes_in([parts[i] for i in order], held.sizes), value.type.element_type)
        value = copied(value, room, order)
    counts = [sum(home[part[0]] == number for part in parts) for number in range(len(groups))]
    value = _reshaped("collapse", value, counts, sizes_in(groups, held.sizes))
    return Grouped(value, groups, held.sizes)


def in_a_global(read: ir.Operation, array: Array, groups: Groups) -> Grouped:
    """The constants that a `memref.get_global` reads, in a new global."""
    module, element = enclosing_module(read), read.result.type.element_type
    shape = [prod(array.shape[dim] for dim in group) for group in groups]
    words = array.view(f"u{array.itemsize}").transpose([dim for group in groups for dim in group])
    values = ir.DenseElementsAttr.get(words.ravel(), type=ir.RankedTensorType.get(shape, element))
    kind, table = ir.MemRefType.get(shape, element), ir.SymbolTable(module)
    with ir.InsertionPoint(module.regions[0].blocks[0]):
        made = memref.GlobalOp(
            "tilestep_merged", kind, sym_visibility="private", initial_value=values, constant=True
        )
    return Grouped(memref.get_global(kind, table.insert(made).value), groups, list(array.shape))


def stored(held: Grouped, array: ir.Value) -> ir.Value:
    """Copies it into the array that it stands for."""
    dims = [dim for group in held.groups for dim in group]
    sizes = [held.sizes[dim] for dim in dims]
    parted = _reshaped("expand", held.value, list(map(len, held.groups)), sizes)
    return copied(parted, array, list(map(dims.index, range(len(dims)))))


def copied(source: ir.Value, into: ir.Value, order: Sequence[int]) -> ir.Value:
    copy = generics.copied(source, into, order)
    copy.attributes[COPY] = ir.UnitAttr.get()
    return generics.written(copy)


def _reshaped(way: str, value: ir.Value, counts: list[int], sizes: list[Ix]) -> ir.Value:
    """So many dimensions of the longer shape make each one of the shorter."""
    if len(sizes) == value.type.rank:
        return value
    shape, dynamic = generics.static_and_dynamic(sizes)
    lists = [list(range(*ends)) for ends in pairwise([0, *accumulate(counts)])]
    attributes = {"reassociation": ir.Attribute.parse(str(lists))}
    if way == "expand":
        attributes["static_output_shape"] = ir.DenseI64ArrayAttr.get(shape)
    dialect = "memref" if generics.is_memref(value) else "tensor"
    kind = type(value.type).get(shape, value.type.element_type)
    operands = [value, *(dynamic if way == "expand" else ())]
    return op(f"{dialect}.{way}_shape", kind, *operands, **attributes)
