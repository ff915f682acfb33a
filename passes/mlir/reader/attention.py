"""Finds a softmax between two matrix products."""

from collections.abc import Container, Iterable
from dataclasses import replace

from mlir import ir

from tilestep.passes.graph.access import Access, Linear
from tilestep.passes.graph.nodes import Fused, drop_unused
from tilestep.passes.mlir.kernels.attention import Attention
from tilestep.passes.mlir.kernels.attention_parts import Formulas
from tilestep.passes.mlir.kernels.formulas import without_divisions
from tilestep.passes.mlir.kernels.paired_scores import is_worth_pairing
from tilestep.passes.mlir.kernels.row_formula import NEUTRALS, SUM, part_of, softmax_logits
from tilestep.passes.mlir.reader.access import Unsupported, is_structured, producer
from tilestep.passes.mlir.reader.fusion import Claim, FusedOps, fuse_consumers
from tilestep.passes.mlir.reader.inlining import Inliner, loops_at, readers_of
from tilestep.passes.mlir.reader.rows import RowOps, reduction_of
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.passes.mlir.reader.views import Tracer, loops_of
from tilestep.schedules.attention.problem import DEPTH, FEATURE, GROUP, KEY, QUERY, Mask
from tilestep.schedules.formula import Formula, FormulaBuilder, Step, inputs_of
from tilestep.schedules.sizes import is_open, typical

_MOST_IN_GROUP = 8
_NOT_EQUAL, _NAN_TESTS = "1", ("13", "14")


def attention_node(
    rows: RowOps, tracer: Tracer, read: Container[ir.Value], *, may_pair: bool
) -> Claim:
    """Raises Unsupported if these ops are not the softmax of an attention."""
    users = [use.owner.operation for use in rows.result.value.uses]
    _require(len(rows.reduced) == len(users) == 1 and rows.result.value not in read)
    (key_axis,), extents = rows.reduced, dict(rows.extents)
    mixing = _product(users[0], rows, tracer)
    at = mixing.operands.index(rows.result.value)
    _require(at < 2 and (loops := loops_of(mixing, at, rows.result)) is not None)
    loops = _with_one_more(mixing, loops or {}, FEATURE, extents)
    values, result = (mixing.access(i).substitute(loops) for i in (1 - at, -1))
    _require(result.axes == set(extents) - {key_axis} and key_axis in values.axes)

    inliner = Inliner(tracer, extents, [*rows.ops, mixing.op], read, first=1)
    weights = inliner.steps.finish(rows.inlined(inliner))
    guarded = _under_nan_guard(weights)
    logits = softmax_logits(weights, len(weights) - 1 if guarded is None else guarded)
    _require(logits is not None)
    score = part_of(weights, logits or 0, {})
    _require(not any(step.op in NEUTRALS for step in score))

    number, scoring = _scoring(inputs_of(score), inliner, rows)
    _require(inliner.feeds_only_inside(scoring.op.result))
    loops = _with_one_more(scoring, loops_at(scoring, inliner.sources[number - 1]), DEPTH, extents)
    factors = [scoring.access(i).substitute(loops) for i in (0, 1)]
    queries, keys = sorted(factors, key=lambda access: key_axis in access.axes)
    _require(
        key_axis not in queries.axes and DEPTH not in scoring.access(-1).substitute(loops).axes
    )

    inliner.inside.add(scoring.op)
    steps = inliner.steps
    formulas = [steps.finish(inliner.computed(x, x.axes)) for x in (queries, keys, values)]
    formulas.append(_as_score(score, number))
    ops, result = [scoring.op, *rows.ops, mixing.op], replace(result, value=mixing.op.result)
    mixed = FusedOps(ops, steps.input("f32", 0), result)
    fused = fuse_consumers(mixed, inliner, read, len(steps.steps))
    formulas, sources = drop_unused([*formulas, steps.finish(fused.step)], inliner.sources, 1)
    query, key, value, score, epilogue = formulas
    gone = _results_between(scoring.op, mixing.op)
    _require(not any(source.value in gone for source in sources if not source.is_constant))

    mask = _mask_in(score, [source.axes for source in sources], key_axis)
    masks = [sources[i - 1] for i in inputs_of(mask or ())]
    own = [axis for axis in rows.extents if axis not in keys.axes | values.axes]
    names = {axis: axis for axis in extents} | _query_axes(own, extents) | {key_axis: KEY}
    renamed = {old: Linear.of(new) for old, new in names.items()}
    extents = {GROUP: 1, QUERY: 1} | {names[axis]: extent for axis, extent in extents.items()}
    is_paired = may_pair and is_worth_pairing(typical(extents[QUERY]), extents[DEPTH])
    slope = _slope_of(score) if is_paired else None
    kernel = Attention(
        Formulas(query, key, value, score, epilogue, guarded is not None, slope, mask),
        _kind_of([each.substitute(renamed) for each in masks]),
    )
    sources = [source.substitute(renamed) for source in sources]
    return Claim(fused.ops, Fused(extents, fused.result.substitute(renamed), kernel, sources))


def _query_axes(own: list[str], extents: dict[str, int]) -> dict[str, str]:
    """Of the axes that the keys and values lack: that of the queries, and that of a group."""
    rest = sorted(own, key=lambda axis: (is_open(extents[axis]), typical(extents[axis])))
    # One short axis is a group even if it counts queries: then they share each read of a key.
    is_group = len(rest) == 1 and extents[rest[0]] <= _MOST_IN_GROUP
    names = {rest.pop(): QUERY} if rest and not is_group else {}
    return names | dict.fromkeys([a for a in rest if not is_open(extents[a])][-1:], GROUP)


def _mask_in(score: Formula, axes: list[set[str]], key_axis: str) -> Formula | None:
    """What is added to the product's share of the score, or takes its place, if that is all."""
    steps = FormulaBuilder()
    steps.steps = list(score)

    def read_at(position: int) -> list[int]:
        return inputs_of(part_of(score, position, {}))

    def rest(position: int) -> int:
        step, read = score[position], read_at(position)
        if 0 not in read:
            return position
        if read == [0]:
            return steps.add("const", "f32", literal=0.0)
        if step.op == "arith.addf":
            return steps.add(step.op, step.type, *map(rest, step.args))
        _require(step.op == "arith.select" and 0 not in read_at(step.args[0]))
        return steps.add(step.op, step.type, step.args[0], *map(rest, step.args[1:]))

    try:
        mask = steps.finish(rest(len(score) - 1))
    except Unsupported:
        return None
    return mask if any(key_axis in axes[i - 1] for i in inputs_of(mask)) else None


def _kind_of(masks: list[Access]) -> Mask:
    """One that compares a number of the query with one of the key is taken to be causal."""
    if not any(QUERY in each.axes for each in masks):
        return "keys" if masks else "none"
    return "pairs" if any({QUERY, KEY} <= each.axes for each in masks) else "causal"


def _require(condition: bool) -> None:
    if not condition:
        raise Unsupported("it is no attention")


def _product(op: ir.Operation, rows: RowOps, tracer: Tracer) -> Structured:
    """The op, if it is a plain sum of the products of its two operands that no kernel has taken."""
    _require(op is not None and op not in tracer.owned and is_structured(op))
    _require(op.block == rows.ops[0].block and len(op.operands) == 3)
    structured = Structured(op)
    _require(all(dim.axis or dim == Linear() for dims in structured.maps for dim in dims))
    kind, term, sources = reduction_of(structured, tracer)
    _require(kind == SUM and [step.op for step in term] == ["input", "input", "arith.mulf"])
    read = [sources[i] for i in inputs_of(term)]
    _require(not any(each.is_constant or each.tables for each in read))
    _require({each.value for each in read} == set(structured.operands[:2]))
    return structured


def _with_one_more(
    structured: Structured, loops: dict[str, Linear], name: str, extents: dict[str, int]
) -> dict[str, Linear]:
    """Names the one loop that is left, which must have a constant length."""
    left = {axis: n for axis, n in structured.extents.items() if n != 1 and axis not in loops}
    _require(len(left) == 1 and not is_open(*left.values()) and min(left.values()) > 0)
    ((axis, extents[name]),) = left.items()
    return loops | {axis: Linear.of(name)}


def _scoring(inputs: Iterable[int], inliner: Inliner, rows: RowOps) -> tuple[int, Structured]:
    """The input of the score that is the product of queries and keys, and that product."""
    for number in inputs:
        source = inliner.sources[number - 1]
        if source.axes == set(rows.extents) and not source.is_constant:
            try:
                return number, _product(producer(source.value), rows, inliner.tracer)
            except Unsupported:
                continue
    raise Unsupported("its scores are no product")


def _results_between(first: ir.Operation, last: ir.Operation) -> set[ir.Value]:
    """Of `first` and of all the ops that it feeds on the way to `last`."""
    found, pending = set[ir.Value](), [first]
    while pending:
        for result in set(pending.pop().results) - found:
            found.add(result)
            pending += [reader for reader in readers_of(result) if reader != last]
    return found


def _as_score(formula: Formula, number: int) -> Formula:
    """With the product as input 0, and no division by a constant: a product has rounded already."""
    steps = [
        replace(s, literal="0") if (s.op, s.literal) == ("input", str(number)) else s
        for s in formula
    ]
    return without_divisions(tuple(steps), lambda _: True)


def _slope_of(score: Formula) -> float | None:
    """A bound on how much the score moves with the product, if there is one of a usual size."""
    slopes: list[float] = []
    for step in score:
        moving = [slopes[arg] for arg in step.args]
        factors = [abs(score[arg].number) for arg in step.args if score[arg].op == "const"]
        if not any(moving):
            slopes.append(float((step.op, step.literal) == ("input", "0")))
        elif step.op in ("arith.addf", "arith.subf", "arith.select"):
            slopes.append(sum(moving))
        elif step.op == "arith.mulf" and factors:
            slopes.append(sum(moving) * factors[0])
        else:
            return None
    return slopes[-1] if 1e-6 < slopes[-1] < 1e6 else None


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
