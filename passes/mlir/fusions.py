"""The kernels that fusion may give several ops to."""

from dataclasses import dataclass

from mlir import ir

from tilestep.passes.device import Abilities
from tilestep.passes.graph.access import Access, Unsupported
from tilestep.passes.graph.reductions import part_of
from tilestep.passes.mlir.kernels.append import Append
from tilestep.passes.mlir.kernels.attention import Attention
from tilestep.passes.mlir.kernels.attention_parts import Formulas
from tilestep.passes.mlir.kernels.formulas import without_divisions
from tilestep.passes.mlir.kernels.paired_scores import is_worth_pairing
from tilestep.passes.mlir.kernels.reach import Reach
from tilestep.passes.mlir.kernels.rows import Rows
from tilestep.passes.mlir.kernels.totals import Totals
from tilestep.passes.mlir.partial import LEDGER
from tilestep.passes.rewrites.fusion.pipeline import Scope
from tilestep.schedules.attention.problem import DEPTH, KEY, QUERY, Mask
from tilestep.schedules.conv.problem import Extents
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of
from tilestep.schedules.sizes import typical


def scope_for(
    abilities: Abilities, module: ir.Operation, *, everything: bool, fuses: bool
) -> Scope:
    """Under the ledger of a partial lowering, any product may have lost its decisions."""
    rows = fuses or everything
    return Scope(
        _Kernels(abilities.pairs_attention),
        everything,
        rows,
        attention=rows and abilities.fuses_attention,
        has_loops=abilities.has_loops,
        keeps_products=LEDGER in module.attributes and not everything,
    )


@dataclass(frozen=True)
class _Kernels:
    may_pair: bool
    rows, totals, reach, append = Rows, Totals, Reach, Append

    def attention(
        self, formulas: list[Formula], zeroes_nan: bool, sources: list[Access], extents: Extents
    ) -> Attention:
        query, key, value, score, epilogue = formulas
        score = without_divisions(score, lambda _: True)  # a product has rounded already
        mask = _mask_in(score, [source.axes for source in sources])
        is_paired = self.may_pair and is_worth_pairing(typical(extents[QUERY]), extents[DEPTH])
        slope = _slope_of(score) if is_paired else None
        return Attention(
            Formulas(query, key, value, score, epilogue, zeroes_nan, slope, mask),
            _kind_of([sources[i - 1] for i in inputs_of(mask or ())]),
        )


def _mask_in(score: Formula, axes: list[set[str]]) -> Formula | None:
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
        if step.op != "arith.select" or 0 in read_at(step.args[0]):
            raise Unsupported("it is no mask")
        return steps.add(step.op, step.type, step.args[0], *map(rest, step.args[1:]))

    try:
        mask = steps.finish(rest(len(score) - 1))
    except Unsupported:
        return None
    return mask if any(KEY in axes[i - 1] for i in inputs_of(mask)) else None


def _kind_of(masks: list[Access]) -> Mask:
    """One that compares a number of the query with one of the key is taken to be causal."""
    if not any(QUERY in each.axes for each in masks):
        return "keys" if masks else "none"
    return "pairs" if any({QUERY, KEY} <= each.axes for each in masks) else "causal"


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
