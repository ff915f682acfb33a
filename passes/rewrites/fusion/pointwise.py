"""Finds the elementwise ops and the copies that no other kernel does in passing."""

from collections.abc import Sequence
from dataclasses import replace

from tilestep.passes.graph.access import Access, GraphTensor, Unsupported, whole
from tilestep.passes.graph.nodes import Concat, Pointwise, drop_unused
from tilestep.passes.graph.ops import Joining, Loops, Op, Reshape, known
from tilestep.passes.rewrites.fusion.consumers import Arithmetic, FusedOps, fuse_consumers
from tilestep.passes.rewrites.fusion.inlining import Inliner
from tilestep.passes.rewrites.fusion.tracing import Claim, Tracer, reshaped
from tilestep.schedules.formula import identity


def arithmetic_node(op: Loops, tracer: Tracer) -> Claim | None:
    return None if op.copied else _pointwise(op, tracer, fuses=not op.origin.is_in_loop)


def movement_node(op: Op, tracer: Tracer) -> Claim | None:
    if isinstance(op, Loops):
        return _pointwise(op, tracer, fuses=False) if op.copied and op.copied.axes else None
    if isinstance(op, Reshape) and op.name == "tensor.collapse_shape" and op.result in tracer.read:
        return _collapse(op, tracer)
    if isinstance(op, Joining) and op.result not in tracer.flow.constants:
        return concatenation(op, op.operands, op.dim, tracer)
    return None


def relayout_node(op: Loops, tracer: Tracer) -> Claim | None:
    if not (op.is_relayout and op.copied):
        return None
    if op.results:
        return movement_node(op, tracer)
    return Claim([op], _copy(op.copied, op.access(-1), op.extents, tracer))


def _pointwise(op: Loops, tracer: Tracer, *, fuses: bool) -> Claim:
    result = replace(op.access(-1), value=op.result)
    _require_plain(result)
    arithmetic = Arithmetic(tracer, op.extents, first=0)
    run = FusedOps([op], step := arithmetic.inline(*known(op.mapping)), result)
    if fuses:
        run = fuse_consumers(run, arithmetic)
        # Other branches join the run, as the two halves of a GELU do.
        formula, sources = arithmetic.steps.finish(run.step), arithmetic.sources
        arithmetic = Inliner(tracer, op.extents, run.ops, first=0)
        step = arithmetic.formula(formula, sources, result.axes)
    (formula,), sources = drop_unused([arithmetic.steps.finish(step)], arithmetic.sources, 0)
    return Claim(run.ops, Pointwise(op.extents, run.result, formula, sources))


def _collapse(op: Reshape, tracer: Tracer) -> Claim | None:
    before = tracer.flow.producer(op.operands[0])
    if isinstance(before, Loops) and before.is_relayout:
        return None  # that copy is there to give it its order
    source, extents = whole(op.operands[0])
    result = reshaped(op, source, op.result, extents)
    copy = result and _copy(source, result, extents, tracer)
    is_of_kernel = copy and tracer.flow.producer(copy.sources[0].value) in tracer.owned
    return Claim([op], copy) if copy and is_of_kernel else None


def concatenation(
    op: Op, pieces: Sequence[GraphTensor], along: int, tracer: Tracer
) -> Claim | None:
    (result, extents), start, parts = whole(op.result), 0, []
    for source, sizes in map(whole, pieces):
        dims = tuple(dim + start * (i == along) for i, dim in enumerate(source.dims))
        pairs = zip(sizes.values(), extents.values(), strict=True)
        if any(i != along and (a == 1) != (b == 1) for i, (a, b) in enumerate(pairs)):
            return None
        parts.append(_copy(source, replace(result, dims=dims), sizes, tracer))
        start += sizes[str(along)]
    return Claim([op], Concat(extents, result, parts))


def _copy(source: Access, result: Access, extents: dict[str, int], tracer: Tracer) -> Pointwise:
    source = tracer.trace(source, extents)
    _require_plain(source, result)
    return Pointwise(extents, result, identity(result.type), [source])


def _require_plain(*accesses: Access) -> None:
    for access in accesses:
        if access.type in ("i1", "index") or 0 in access.shape:
            raise Unsupported("it works on booleans, indices, or an empty shape")
