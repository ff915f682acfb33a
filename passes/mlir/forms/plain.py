"""The steps that ready a module for the reader."""

from contextlib import suppress

from mlir import ir

from tilestep.passes.device import Abilities
from tilestep.passes.graph.access import Unsupported
from tilestep.passes.mlir.forms.aggregates import decompose
from tilestep.passes.mlir.forms.merging import merge_loops, merges_of
from tilestep.passes.mlir.forms.results import drop_unused_results
from tilestep.passes.mlir.fusions import scope_for
from tilestep.passes.mlir.reader.access import is_structured, operations_in, producer
from tilestep.passes.mlir.reader.reader import Reader
from tilestep.passes.mlir.reader.sizing import size_up
from tilestep.passes.mlir.reader.structured import Structured
from tilestep.passes.mlir.source import Source
from tilestep.passes.rewrites.fusion.layers import SeveralLoops
from tilestep.passes.rewrites.fusion.pipeline import fused
from tilestep.schedules.cpu.target import InstructionSet


def make_plain(
    module: ir.Operation, source: Source, abilities: Abilities, isa: InstructionSet, *, fuses: bool
) -> None:
    """With `fuses`, softmax, norms and attention will become kernels too."""
    if source.is_onnx:
        return
    if fuses:
        drop_unused_results(module)
    if products := _products_with_merges(module):
        # A copy is read first: attention takes such products as they are, and the reader some more.
        copy = module.clone(False).operation
        pairs = list(zip(_products_with_merges(copy), products, strict=True))
        if fuses:
            decompose(copy)
        reader = Reader(copy, source, size_up(copy, isa, adds_checks=False))
        scope = scope_for(abilities, copy, everything=False, fuses=fuses)
        refused = fused(reader.graph, scope).refused.items()
        unmerged = [reader.ops[i] for i, why in refused if isinstance(why, SeveralLoops)]
        wanted = {op for own, op in pairs if own in unmerged or _reads_a_pack(op)}
        merge_loops(module, wanted, source, isa)
    if fuses:
        decompose(module)


def _reads_a_pack(op: ir.Operation) -> bool:
    return any(getattr(producer(value), "name", "") == "linalg.pack" for value in op.operands)


def _products_with_merges(module: ir.Operation) -> list[ir.Operation]:
    found = []
    for op in filter(is_structured, operations_in(module)):
        with suppress(Unsupported):
            if (structured := Structured(op)).is_product and merges_of(structured):
                found.append(op)
    return found
