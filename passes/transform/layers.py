"""Reads the ops of a module as they stand: a script neither fuses nor looks through other ops."""

from dataclasses import replace

from mlir import ir
from mlir.dialects import func

from tilestep.passes.graph.access import Unsupported, row_major
from tilestep.passes.mlir.reader.access import is_structured, operations_in
from tilestep.passes.mlir.reader.reader import Skipped
from tilestep.passes.mlir.reader.reading import lone_layer
from tilestep.passes.mlir.reader.structured import Structured, location_of
from tilestep.passes.mlir.source import Source
from tilestep.passes.transform.recipe import Spelling
from tilestep.passes.transform.rules import problem_objection
from tilestep.passes.transform.script import Pattern
from tilestep.schedules.conv.problem import TAP_OF, Extents, Operand, Problem
from tilestep.schedules.formula import identity

_MATCHED = "indexing_maps", "iterator_types", "strides", "dilations"
_POSITION_OF = {tap: axis for axis, tap in TAP_OF.items()}


def layers_of(source: Source) -> tuple[list[tuple[ir.Operation, Pattern, Problem]], list[Skipped]]:
    layers, skipped = [], []
    with source.module.context, ir.Location.unknown():
        for op in filter(is_structured, operations_in(source.module)):
            is_wanted = "conv" in op.name or "matmul" in op.name
            try:
                if is_wanted := Structured(op).is_product:
                    layers.append((op, *read_layer(op)))
            except Unsupported as reason:
                if is_wanted:
                    skipped.append(Skipped(op.name, location_of(op, source.name), str(reason)))
    return layers, skipped


def read_layer(op: ir.Operation) -> tuple[Pattern, Problem]:
    """Raises Unsupported with the reason."""
    kinds = [value.type for value in op.operands]
    if any(isinstance(kind, ir.MemRefType) for kind in kinds):
        raise Unsupported("the transform backend takes tensors, so tune before bufferisation")
    are_static = (isinstance(x, ir.RankedTensorType) and x.has_static_shape for x in kinds)
    if len(kinds) != 3 or not all(are_static):
        raise Unsupported("the transform backend takes two inputs and a result of static shapes")
    if len(op.regions[0].blocks[0].operations) != 3:
        raise Unsupported("the transform backend takes no arithmetic beside the sum of products")
    alone = ir.Module.create()
    with ir.InsertionPoint(alone.body):
        block = func.FuncOp("alone", (kinds, [])).add_entry_block()
    copy = op.clone(ir.InsertionPoint(block)).operation
    for position, argument in enumerate(block.arguments):
        copy.operands[position] = argument
    structured = Structured(copy)
    node, image_at = lone_layer(alone.operation)
    axes, sizes = {str(loop): axis for axis, loop in node.loops.items()}, node.problem.extents
    live = {loop: extent for loop, extent in structured.extents.items() if extent > 1}
    is_offset = any(dim.offset for dims in structured.maps for dim in dims)
    if is_offset or live != {loop: sizes[axis] for loop, axis in axes.items() if sizes[axis] > 1}:
        raise Unsupported("the transform backend takes one loop for each axis, and no offsets")

    def operand(position: int, extents: Extents) -> Operand:
        kind, strides = kinds[position], {}
        for dim, stride in zip(structured.maps[position], row_major(kind.shape), strict=True):
            for axis in (axes[loop] for loop in dim.terms if loop in axes):
                strides[axis if axis in extents else _POSITION_OF.get(axis, axis)] = stride
        return Operand.of(str(kind.element_type), extents, strides)

    problem = replace(
        node.problem,
        image=operand(image_at, node.problem.image_extents),
        weights=operand(1 - image_at, node.problem.weight_extents),
        output=operand(2, node.problem.output_extents),
        accumulate=True,
        epilogue=identity(node.problem.compute),
    )
    if reason := problem_objection(problem):
        raise Unsupported(f"the transform backend {reason}")
    own = ", ".join(f"{name} = {op.attributes[name]}" for name in _MATCHED if name in op.attributes)
    types = ", ".join(map(str, kinds))
    match = f'ops{{["{op.name}"]}} attributes {{{own}}} filter_operand_types = [{types}]'
    spelling = Spelling("".join(axes[loop] for loop in live), 1 - image_at)
    return Pattern(match, tuple(structured.extents.values()), spelling), problem
