"""Gives a product one loop each over its groups, rows, filters and channels.

Before: `out[m1,n1,m0,n0] += a[m1,k1,m0,k0] * b[n1,k1,n0,k0]`. After: `out[m,n] += a[m,k] * b[n,k]`,
with reshapes and transposes around it. Those cancel against packs and against one another, and the
elementwise ops and paddings in between move to the plain layout too.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

from mlir import ir

from tilestep.passes.graph.access import Linear, Unsupported
from tilestep.passes.mlir import generics
from tilestep.passes.mlir.forms import grouping, packs
from tilestep.passes.mlir.forms.grouping import Grouped, Groups, Merges, groups_of
from tilestep.passes.mlir.generics import Maker
from tilestep.passes.mlir.kernels.builder import Frame, emitting
from tilestep.passes.mlir.kernels.pipelines import UPSTREAM
from tilestep.passes.mlir.reader import memrefs
from tilestep.passes.mlir.reader.access import (
    DYNAMIC,
    element_of,
    is_pure,
    is_ranked,
    is_structured,
    operations_in,
    producer,
)
from tilestep.passes.mlir.reader.bounds import every_op
from tilestep.passes.mlir.reader.constants import Constants, enclosing_module
from tilestep.passes.mlir.reader.dimensions import Dimensions
from tilestep.passes.mlir.reader.structured import Structured, is_in_loop
from tilestep.passes.mlir.source import Source
from tilestep.schedules.cpu.target import InstructionSet


def merges_of(structured: Structured) -> Merges:
    """Plain loops that index the same operands. Upstream cannot part two dynamic sizes again."""
    dims = [
        (dim, size)
        for value, own in reversed(generics.operands_of(structured))
        for dim, size in zip(own, getattr(value.type, "shape", ()), strict=True)
    ]
    slid = {axis for dim, _ in dims if not dim.axis for axis in dim.terms}
    dynamic = {dim.axis for dim, size in dims if size == DYNAMIC}
    alike: dict[tuple[bool, ...], list[str]] = {}
    for axis in dict.fromkeys(dim.axis for dim, _ in dims):
        if axis and axis not in slid:
            users = tuple(axis in structured.axes_of(i) for i in range(len(structured.maps)))
            alike.setdefault(users, []).append(axis)
    merges = [loops for loops in alike.values() if len(loops) > 1 >= len(dynamic & {*loops})]
    return merges if _can_merge(structured, merges) else []


def merge_loops(
    module: ir.Operation, products: Collection[ir.Operation], source: Source, isa: InstructionSet
) -> None:
    merger, dimensions = _Merger(Constants(module, source.resources)), Dimensions(module, {})
    # An op's hash follows its operands, so no set of ops may outlast a change.
    ops = [(op, op in products, _is_used(op)) for op in operations_in(module)]
    for op, is_product, _ in ops:
        frame = Frame(op.block, isa, UPSTREAM, unknown=dimensions.emit)
        with op.location, dimensions.active(), emitting(frame, before=op):
            if is_product and _may_be_copied(Structured(op)):
                merger.merge_product(Structured(op))
            elif not merger.held.keys().isdisjoint(op.operands) and not is_in_loop(op):
                with suppress(Unsupported):
                    merger.follow(op)
    kept = {op for op, _, was_used in ops if not (was_used and is_pure(op))}
    replaced = set(merger.replaced)
    for op in reversed(list(operations_in(module))):
        if (op in replaced or (op not in kept and len(op.results) > 0)) and not _is_used(op):
            op.erase()


def _may_be_copied(product: Structured) -> bool:
    """Not if the reader would refuse its memrefs, for the copies would hide why."""
    *inputs, output = arrays = list(filter(is_ranked, product.operands))
    if not any(map(generics.is_memref, arrays)):
        return all(value.type.encoding is None for value in arrays)
    with suppress(Unsupported):
        if all(map(generics.is_memref, arrays)) and all(map(element_of, arrays)):
            memrefs.check_memrefs(output, inputs)
            return True
    return False


def _is_used(op: ir.Operation) -> bool:
    return any(list(result.uses) for result in op.results)


def _can_merge(structured: Structured, merges: Merges) -> bool:
    is_indexed = any(op.name == "linalg.index" for op in every_op(structured.op))
    return not is_indexed and all(groups_of(dims, merges) is not None for dims in structured.maps)


class _Merger:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self.held: dict[ir.Value, Grouped] = {}
        self.replaced: list[ir.Operation] = []
        self._joined: dict[object, Grouped] = {}
        self._remakeable: set[ir.Value] = set()  # cheap, or needed in one place only

    def merge_product(self, product: Structured) -> None:
        merges = [loops for loops in merges_of(product) if not self._are_panels(product, loops)]
        output = product.operands[-1]
        guard: AbstractContextManager[None] = nullcontext()
        if not product.op.results:  # the copies would hide an overlap
            symbols = ir.SymbolTable(enclosing_module(product.op))
            read = [value for value in product.operands if generics.is_memref(value)]
            guard = memrefs.unless_overlapping(product.op, read, symbols)
        with guard, generics.temporaries(output) as new:
            held = self._merged(product, merges, new)
            if not product.op.results:
                if memrefs.root_of(held.value) != memrefs.root_of(output):
                    grouping.stored(held, output)
                self.replaced.append(product.op)
            elif is_in_loop(product.op):  # which yields the buffers that it got
                self._replace(product.op, grouping.stored(held, output))
            else:
                self._replace_by_holder(product.op, held)

    def follow(self, op: ir.Operation) -> None:
        """For an op that reads what a merged one has made."""
        if op.name == "linalg.unpack" and op.operands[0] in self.held:
            result = packs.unpacked(op, self.held[op.operands[0]], self._remakeable)
            if result is not None:
                self._replace(op, result)
        elif is_structured(op) and op.results:
            structured = Structured(op)
            value, dims = next(x for x in generics.operands_of(structured) if x.value in self.held)
            if (merges := _merges_along(structured, dims, self.held[value].groups)) is not None:
                self._replace_by_holder(op, self._merged(structured, merges, generics.empty))

    def _are_panels(self, product: Structured, loops: Sequence[str]) -> bool:
        """Whether they are rows that a kernel reads as they lie, where merging would copy them."""
        image, dims = generics.operands_of(product)[0]
        axes = [dim.axis for dim in dims]
        is_plain = all(dim.axis for each in product.maps for dim in each)
        are_rows = len(loops) == 2 and set(loops) <= product.axes_of(0) - product.axes_of(1)
        if not (is_plain and are_rows) or axes.index(loops[0]) + 1 == axes.index(loops[1]):
            return False
        is_packed = getattr(producer(image), "name", "") == "linalg.pack"
        return not (is_packed or image in self.held or self._constants(image) is not None)

    def _replace_by_holder(self, op: ir.Operation, held: Grouped) -> None:
        parted = grouping.regrouped(held, grouping.singles(len(held.sizes)), generics.empty).value
        self.held |= {parted: held} if len(held.groups) < len(held.sizes) else {}
        self._replace(op, parted)

    def _replace(self, op: ir.Operation, value: ir.Value) -> None:
        op.result.replace_all_uses_with(value)
        self.replaced.append(op)

    def _merged(self, source: Structured, merges: Merges, new: Maker) -> Grouped:
        *inputs, (output, dims) = generics.operands_of(source)
        operands = [
            self._holder(x.value, groups_of(x.dims, merges) or [], new).indexed(x.dims)
            if x.dims
            else x
            for x in inputs
        ]
        groups = groups_of(dims, merges) or []
        is_read = list(source.block.arguments[len(inputs)].uses)
        held = self._holder(output, groups, new) if is_read else _fresh(output, groups)
        axes = [axis for axis in source.axes if not any(axis in loops[:-1] for loops in merges)]
        operands = packs.without_padded_terms(source, [*operands, held.indexed(dims)])
        made = generics.written(generics.rebuilt(source, axes, operands))
        if sum(len(list(x.uses)) for x in source.op.results) == 1 or (
            len(inputs) < 2 and _spreads(source)
        ):
            self._remakeable.add(made)
        return held._replace(value=made)

    def _holder(self, value: ir.Value, groups: Groups, new: Maker) -> Grouped:
        if len(groups) == value.type.rank:
            return Grouped.of(value)
        key = value, tuple(groups), ir.InsertionPoint.current.block
        if key not in self._joined or generics.is_memref(value):
            held, op = self.held.get(value), producer(value)
            if held is None and op is not None:
                with suppress(Unsupported):
                    held = self._made_anew(op, groups)
            self._joined[key] = grouping.joined(held or Grouped.of(value), groups, new)
        return self._joined[key]

    def _made_anew(self, op: ir.Operation, groups: Groups) -> Grouped | None:
        """What the op makes, if that is cheaper to make in another layout than to move there."""
        if op.name == "memref.get_global" and (array := self._constants(op.result)) is not None:
            return grouping.in_a_global(op, array, groups)
        if op.name == "tensor.empty":
            return _fresh(op.result, groups)
        if op.name == "linalg.pack":
            return packs.before_packing(op)
        if padding := packs.Padding.of(op):
            amounts = padding.low, padding.high
            if any(each[dim] != 0 for each in amounts for g in groups if len(g) > 1 for dim in g):
                return None
            held = self._holder(op.operands[0], groups, generics.empty)
            low, high = ([each[group[0]] for group in held.groups] for each in amounts)
            sizes = [n + a + b for n, a, b in zip(held.sizes, *amounts, strict=True)]
            value = packs.Padding(low, high, padding.fill).around(held.value)
            return Grouped(value, held.groups, sizes)
        if is_structured(op) and op.results:
            merges = _merges_along(source := Structured(op), source.maps[-1], groups)
            if merges is not None and _spreads(source):
                return self._merged(source, merges, generics.empty)
        return None


def _merges_along(source: Structured, dims: Sequence[Linear], groups: Groups) -> Merges | None:
    """Those by which an elementwise op follows the groups of an operand that is indexed so."""
    loops = (sorted(dim.axis or "" for dim in own) for own in (dims, source.maps[-1]))
    if any(own != sorted(source.axes) for own in loops):
        return None
    merges = [[str(dims[dim].axis) for dim in group] for group in groups if len(group) > 1]
    return merges if _can_merge(source, merges) else None


def _spreads(source: Structured) -> bool:
    """Whether its result is larger than each input, as that of a fill or a broadcast is."""
    return all(len(dims) < len(source.maps[-1]) for dims in source.maps[:-1])


def _fresh(like: ir.Value, groups: Groups) -> Grouped:
    sizes = generics.sizes_of(like)
    return Grouped(
        generics.empty(grouping.sizes_in(groups, sizes), like.type.element_type), groups, sizes
    )
