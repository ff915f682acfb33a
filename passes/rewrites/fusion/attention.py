"""Finds a softmax between two matrix products."""

from collections.abc import Iterable
from dataclasses import replace

from tilestep.passes.graph.access import GraphTensor, Linear, Unsupported
from tilestep.passes.graph.nodes import Fused, drop_unused
from tilestep.passes.graph.ops import Dataflow, Loops, Op
from tilestep.passes.graph.reductions import NEUTRALS, SUM, part_of, softmax_logits
from tilestep.passes.rewrites.fusion.consumers import FusedOps, fuse_consumers, is_private
from tilestep.passes.rewrites.fusion.inlining import Inliner
from tilestep.passes.rewrites.fusion.rows import RowOps, reduction_of
from tilestep.passes.rewrites.fusion.tracing import Claim, FusedKernels, Tracer, loops_of
from tilestep.schedules.attention.problem import DEPTH, FEATURE, GROUP, KEY, QUERY
from tilestep.schedules.formula import Formula, Step, inputs_of
from tilestep.schedules.sizes import is_open, typical

_MOST_IN_GROUP = 8
_NOT_EQUAL, _NAN_TESTS = "1", ("13", "14")


def attention_node(kernels: FusedKernels, rows: RowOps, tracer: Tracer) -> Claim:
    """Raises Unsupported if these ops are not the softmax of an attention."""
    users = tracer.flow.users(rows.result.value)
    _require(
        len(rows.reduced) == len(users) == 1 and is_private([rows.result.value], users, tracer)
    )
    (key_axis,), extents = rows.reduced, dict(rows.extents)
    mixing = _product(users[0], rows, tracer)
    at = mixing.operands.index(rows.result.value)
    _require(at < 2 and (loops := loops_of(mixing, at, rows.result)) is not None)
    loops = _with_one_more(mixing, loops or {}, FEATURE, extents)
    values, result = (mixing.access(i).substitute(loops) for i in (1 - at, -1))
    _require(result.axes == set(extents) - {key_axis} and key_axis in values.axes)

    inliner = Inliner(tracer, extents, [*rows.ops, mixing], first=1)
    weights = inliner.steps.finish(rows.inlined(inliner))
    guarded = _under_nan_guard(weights)
    logits = softmax_logits(weights, len(weights) - 1 if guarded is None else guarded)
    _require(logits is not None)
    score = part_of(weights, logits or 0, {})
    _require(not any(step.op in NEUTRALS for step in score))

    number, scoring = _scoring(inputs_of(score), inliner, rows)
    _require(inliner.feeds_only_inside(scoring.result))
    loops = _with_one_more(scoring, scoring.loops_at(inliner.sources[number - 1]), DEPTH, extents)
    factors = [scoring.access(i).substitute(loops) for i in (0, 1)]
    queries, keys = sorted(factors, key=lambda access: key_axis in access.axes)
    _require(
        key_axis not in queries.axes and DEPTH not in scoring.access(-1).substitute(loops).axes
    )

    inliner.inside.add(scoring)
    steps = inliner.steps
    formulas = [steps.finish(inliner.computed(x, x.axes)) for x in (queries, keys, values)]
    formulas.append(_as_score(score, number))
    ops, result = [scoring, *rows.ops, mixing], replace(result, value=mixing.result)
    mixed = FusedOps(ops, steps.input("f32", 0), result)
    fused = fuse_consumers(mixed, inliner, len(steps.steps))
    formulas, sources = drop_unused([*formulas, steps.finish(fused.step)], inliner.sources, 1)
    gone = _results_between(scoring, mixing, tracer.flow)
    _require(not any(source.value in gone for source in sources if not source.is_constant))

    own = [axis for axis in rows.extents if axis not in keys.axes | values.axes]
    names = {axis: axis for axis in extents} | _query_axes(own, extents) | {key_axis: KEY}
    renamed = {old: Linear.of(new) for old, new in names.items()}
    extents = {GROUP: 1, QUERY: 1} | {names[axis]: extent for axis, extent in extents.items()}
    sources = [source.substitute(renamed) for source in sources]
    kernel = kernels.attention(formulas, guarded is not None, sources, extents)
    return Claim(fused.ops, Fused(extents, fused.result.substitute(renamed), kernel, sources))


def _query_axes(own: list[str], extents: dict[str, int]) -> dict[str, str]:
    """Of the axes that the keys and values lack: that of the queries, and that of a group."""
    rest = sorted(own, key=lambda axis: (is_open(extents[axis]), typical(extents[axis])))
    # One short axis is a group even if it counts queries: then they share each read of a key.
    is_group = len(rest) == 1 and extents[rest[0]] <= _MOST_IN_GROUP
    names = {rest.pop(): QUERY} if rest and not is_group else {}
    return names | dict.fromkeys([a for a in rest if not is_open(extents[a])][-1:], GROUP)


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported("it is no attention")


def _product(op: Op | None, rows: RowOps, tracer: Tracer) -> Loops:
    """The op, if it is a plain sum of the products of its two operands that no kernel has taken."""
    if not isinstance(op, Loops) or op in tracer.owned:
        raise Unsupported("it is no product")
    _require(op.origin.block == rows.ops[0].origin.block and len(op.operands) == 3)
    _require(all(dim.axis or dim == Linear() for dims in op.maps for dim in dims))
    kind, term, sources = reduction_of(op, tracer)
    _require(kind == SUM and [step.op for step in term] == ["input", "input", "arith.mulf"])
    _require(sorted(inputs_of(term)) == [1, 2] and op.factors == [0, 1])
    _require(not any(x.value in tracer.flow.constants for x in sources[1:3]))
    return op


def _with_one_more(
    op: Loops, loops: dict[str, Linear], name: str, extents: dict[str, int]
) -> dict[str, Linear]:
    """Names the one loop that is left, which must have a constant length."""
    left = {axis: n for axis, n in op.extents.items() if n != 1 and axis not in loops}
    _require(len(left) == 1 and not is_open(*left.values()) and min(left.values()) > 0)
    ((axis, extents[name]),) = left.items()
    return loops | {axis: Linear.of(name)}


def _scoring(inputs: Iterable[int], inliner: Inliner, rows: RowOps) -> tuple[int, Loops]:
    """The input of the score that is the product of queries and keys, and that product."""
    for number in inputs:
        source = inliner.sources[number - 1]
        if source.axes == set(rows.extents) and not source.is_constant:
            try:
                return number, _product(
                    inliner.tracer.flow.producer(source.value), rows, inliner.tracer
                )
            except Unsupported:
                continue
    raise Unsupported("its scores are no product")


def _results_between(first: Op, last: Op, flow: Dataflow) -> set[GraphTensor]:
    """Of `first` and of all the ops that it feeds on the way to `last`."""
    found, pending = set[GraphTensor](), [first]
    while pending:
        for result in set(pending.pop().results) - found:
            found.add(result)
            pending += [reader for reader in flow.users(result) if reader != last]
    return found


def _as_score(formula: Formula, number: int) -> Formula:
    """With the product as input 0."""
    product = "input", str(number)
    return tuple(replace(s, literal="0") if (s.op, s.literal) == product else s for s in formula)


def _under_nan_guard(formula: Formula) -> int | None:
    """The step p, if the result is `0 if isnan(p) else p`. PyTorch exports its attention so."""
    if formula[-1].op != "arith.select":
        return None
    test, zero, kept = formula[-1].args
    flag = formula[test]
    if flag.op == "arith.cmpi" and flag.literal == _NOT_EQUAL and _is_zero(formula[flag.args[1]]):
        stored = formula[flag.args[0]]  # a boolean tensor holds bytes
        flag = formula[stored.args[0]] if stored.op == "arith.extui" else flag
    is_nan = flag.op == "arith.cmpf" and flag.literal in _NAN_TESTS and flag.args == (kept, kept)
    return kept if is_nan and _is_zero(formula[zero]) else None


def _is_zero(step: Step) -> bool:
    return step.op == "const" and step.number == 0
