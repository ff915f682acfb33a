"""The order of fusion. Each rewrite gives its kernels what those before it have left."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from tilestep.passes.graph.access import Unsupported
from tilestep.passes.graph.graph import Graph, Rewrite, rewritten
from tilestep.passes.graph.ops import Dataflow, Loops, Op
from tilestep.passes.rewrites.fusion.appending import append_node, joined_node
from tilestep.passes.rewrites.fusion.attention import attention_node
from tilestep.passes.rewrites.fusion.consumers import with_epilogue
from tilestep.passes.rewrites.fusion.layers import recognise
from tilestep.passes.rewrites.fusion.liveness import without_dead_ops
from tilestep.passes.rewrites.fusion.pointwise import arithmetic_node, movement_node, relayout_node
from tilestep.passes.rewrites.fusion.rows import row_ops, rows_node
from tilestep.passes.rewrites.fusion.totals import early_total_node, global_pool_node, totals_node
from tilestep.passes.rewrites.fusion.tracing import Claim, FusedKernels, Tracer

_Kind = TypeVar("_Kind", bound=Op)


@dataclass(frozen=True)
class Scope:
    """What becomes a kernel, beside convolutions and products."""

    kernels: FusedKernels
    everything: bool = False  # poolings and elementwise ops too
    rows: bool = False  # softmax and the norms
    attention: bool = False
    has_loops: bool = False  # a device with them also takes reductions, and copies between layouts
    keeps_products: bool = False  # as layers, even in an attention


def fused(graph: Graph, scope: Scope) -> Graph:
    kernels, has_totals = scope.kernels, scope.everything and scope.has_loops
    is_layer = partial(_is_layer, scope, graph.flow)

    def apart(find: Callable[[Loops, Tracer], Claim | None]) -> Rewrite:
        return _taking(lambda op, tracer: None if is_layer(op) else find(op, tracer), Loops)

    steps: list[tuple[bool, Rewrite]] = [
        (
            has_totals,
            _taking(
                lambda op, t: global_pool_node(kernels, op, t) if is_layer(op) else None, Loops
            ),
        ),
        # Layers first, so that they get the first claim on the ops that follow them.
        (True, partial(with_layers, is_layer, scope.everything)),
        (scope.attention, apart(partial(append_node, kernels))),
        (scope.everything, apart(joined_node)),
        (scope.rows, apart(partial(_rows_or_attention, scope))),
        (has_totals, apart(partial(early_total_node, kernels))),
        (scope.rows, partial(with_layers, lambda op: not is_layer(op), scope.everything)),
        (has_totals, _taking(partial(totals_node, kernels), Loops)),
        (scope.everything, _taking(arithmetic_node, Loops)),
        (scope.everything, _taking(movement_node, Op)),
        (scope.has_loops, _taking(relayout_node, Loops, anywhere=True)),
        (True, without_dead_ops),
    ]
    return rewritten(graph, steps)


def one_layer(graph: Graph, number: int) -> Graph:
    """Only the op of this number becomes a kernel, with its epilogue."""
    return without_dead_ops(with_layers(lambda op: op.number == number, False, graph))


def with_layers(is_chosen: Callable[[Loops], bool], with_poolings: bool, graph: Graph) -> Graph:
    tracer, refused = Tracer(graph), dict(graph.refused)
    for op in graph.flow.ops:
        if not isinstance(op, Loops) or op in tracer.owned:
            continue
        if (op.is_product or (with_poolings and op.reduces and op.results)) and is_chosen(op):
            try:
                node, fuses = recognise(op, tracer), op.results and not op.origin.is_in_loop
                tracer.take(with_epilogue(op, node, tracer) if fuses else Claim([op], node))
            except Unsupported as reason:
                refused |= {op.number: reason} if op.is_product else {}
    return replace(tracer.graph(), refused=refused)


def _taking(
    find: Callable[[_Kind, Tracer], Claim | None], kind: type[_Kind], *, anywhere: bool = False
) -> Rewrite:
    def rewrite(graph: Graph) -> Graph:
        tracer = Tracer(graph)
        for op in graph.flow.ops:
            is_free = anywhere or (op.is_free and len(op.results) == 1)
            if is_free and op not in tracer.owned and isinstance(op, kind):
                with suppress(Unsupported):
                    tracer.take(find(op, tracer))
        return tracer.graph()

    return rewrite


def _is_layer(scope: Scope, flow: Dataflow, op: Loops) -> bool:
    """Whether it slides a window or multiplies by weights, and so is no part of a softmax."""
    slides = any(len(dim.terms) > 1 for dims in op.maps for dim in dims)
    # An attention kernel would not keep what was decided.
    if slides or op.origin.decided or not scope.rows:
        return True
    has_weights = any(x in flow.late or x in flow.constants for x in op.operands[:-1])
    return (has_weights or scope.keeps_products) and op.is_product


def _rows_or_attention(scope: Scope, op: Loops, tracer: Tracer) -> Claim | None:
    if op.is_product or not (found := row_ops(op, tracer)):
        return None
    with suppress(Unsupported):
        if scope.attention:
            return attention_node(scope.kernels, found, tracer)
    return rows_node(scope.kernels, found, tracer)
