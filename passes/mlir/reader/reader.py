"""Finds the runs of ops that kernels can take, and the ops that stay as they are around them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from mlir import ir

from tilestep.passes.graph.access import Access
from tilestep.passes.graph.nodes import Concat, Convolution, Pointwise, drop_unused
from tilestep.passes.mlir import partial
from tilestep.passes.mlir.reader.access import Unsupported, is_structured, operations_in, producer
from tilestep.passes.mlir.reader.appending import append_node
from tilestep.passes.mlir.reader.attention import attention_node
from tilestep.passes.mlir.reader.constants import Constants
from tilestep.passes.mlir.reader.dimensions import whole
from tilestep.passes.mlir.reader.fusion import (
    Arithmetic,
    Claim,
    FusedOps,
    fuse_consumers,
    with_epilogue,
)
from tilestep.passes.mlir.reader.gates import is_gate
from tilestep.passes.mlir.reader.inlining import Inliner
from tilestep.passes.mlir.reader.placeholders import is_late
from tilestep.passes.mlir.reader.recognise import is_product, recognise
from tilestep.passes.mlir.reader.rows import row_ops, rows_node
from tilestep.passes.mlir.reader.shapes import FURTHER_COPY
from tilestep.passes.mlir.reader.sizing import Sizing
from tilestep.passes.mlir.reader.structured import (
    Body,
    Structured,
    enclosing_function,
    is_in_loop,
    location_of,
)
from tilestep.passes.mlir.reader.totals import totals, whole_total
from tilestep.passes.mlir.reader.views import Tracer, reshaped
from tilestep.passes.mlir.source import Source
from tilestep.schedules.formula import identity, inputs_of


@dataclass(frozen=True)
class Skipped:
    """A convolution that stays as it was."""

    op: str
    location: str
    reason: str

    def __str__(self) -> str:
        return f"not tuned: {self.op} at {self.location}: {self.reason}"


@dataclass(frozen=True)
class Abilities:
    """Of a device."""

    has_loops: bool = True  # for the ops that become no node, and for dynamic sizes
    fuses_attention: bool = True
    pairs_attention: bool = False
    scope: str = ""  # what it takes, as the end of a refusal


class Reader:
    """With `everything`, pooling and elementwise ops become kernels too, not only convolutions."""

    def __init__(
        self,
        module: ir.Operation,
        source: Source,
        sizing: Sizing,
        abilities: Abilities,
        *,
        everything: bool,
        only: ir.Operation | None = None,
    ) -> None:
        """`only` restricts it to the convolution that is this op."""
        self.module, self.dimensions, self._early = module, sizing.dimensions, sizing.early
        self.source, self._abilities = source, abilities
        self.constants = Constants(module, source.resources)
        self.skipped: list[Skipped] = []
        self._owner: dict[ir.Operation, Claim] = {}
        self._read: set[ir.Value] = set()
        self._destinations: set[ir.Value] = set()
        self._tracer = Tracer(self.constants, self._owner)
        self._ops = list(operations_in(module))

        with self.reading():
            self._find_nodes(everything, only)
        self.obsolete: dict[ir.Operation, None] = {}  # ops to erase, users before their producers
        self.claims = self._live_claims()

    @property
    def layers(self) -> list[tuple[ir.Operation, Convolution]]:
        """Each with its op, in the order of those."""
        own = {ops[0]: node for ops, node in self.claims if isinstance(node, Convolution)}
        return [(op, own[op]) for op in self._ops if op in own]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """All work on the graph's values happens under this."""
        with self.module.context, ir.Location.unknown(), self.dimensions.active():
            yield

    @property
    def early(self) -> frozenset[str]:
        """The unknowns that are worked out, and checked, before any kernel runs."""
        return frozenset(
            name for name, x in self.dimensions.leaves.items() if x.value in self._early
        )

    def location_of(self, op: ir.Operation) -> str:
        return location_of(op, self.source.name)

    def escapes(self, value: ir.Value) -> bool:
        """Whether an op that stays needs it as an ordinary tensor."""
        is_used = any(not self._is_gone(use.owner.operation) for use in value.uses)
        return is_used or value in self._destinations or value in self.dimensions.measured

    def _find_nodes(self, everything: bool, only: ir.Operation | None) -> None:
        ops = [op for op in self._ops if is_structured(op) and (only is None or op == only)]
        # Layers first, so that they get the first claim on the ops that follow them.
        later = {op: None for op in ops if everything and not self._is_layer(op)}
        for op in ops:
            if op not in later:
                self._take_convolution(op, everything)
        if self._abilities.fuses_attention and self.source.is_onnx:
            self._find_each(lambda op: append_node(op, self._tracer), later)
        self._find_each(self._rows, later)
        has_totals = everything and self._abilities.has_loops
        self._find_each(lambda op: whole_total(self._tracer, op), later if has_totals else ())
        for op in later:
            self._take_convolution(op, everything)
        self._find_each(lambda op: totals(self._tracer, op), ops if has_totals else ())
        for finder in (self._arithmetic, self._movement) if everything else ():
            self._find_each(finder, self._ops)

    def _find_each(
        self, finder: Callable[[ir.Operation], Claim | None], ops: Iterable[ir.Operation]
    ) -> None:
        for op in ops:
            is_free = not is_in_loop(op) or (self.source.is_onnx and is_gate(op))
            if op not in self._owner and len(op.results) == 1 and is_free:
                with suppress(Unsupported):
                    self._add(finder(op))

    def _is_layer(self, op: ir.Operation) -> bool:
        """Whether it slides a window or multiplies by weights, and so is no part of a softmax."""
        if partial.decided(op):  # an attention kernel would not keep its decisions
            return True
        try:
            structured = Structured(op)
        except Unsupported:
            return True
        if any(len(dim.terms) > 1 for dims in structured.maps for dim in dims):
            return True
        factors = structured.operands[:-1]
        are_weights = (is_late(x) or self.constants(x) is not None for x in factors)
        return is_product(structured) and any(are_weights)

    def _rows(self, op: ir.Operation) -> Claim | None:
        if is_product(Structured(op)) or not (found := row_ops(op, self._tracer, self._read)):
            return None
        with suppress(Unsupported):
            if self._abilities.fuses_attention:
                may_pair = self._abilities.pairs_attention
                return attention_node(found, self._tracer, self._read, may_pair=may_pair)
        return rows_node(found, self._tracer, self._read)

    def _add(self, claim: Claim | None) -> None:
        if claim is None:
            return
        if (destination := destination_of(claim.ops[0])) is not None:
            self._destinations.add(destination)
            self._read.add(destination)
        self._owner.update(dict.fromkeys(claim.ops, claim))
        self._read.update(access.value for access in claim.node.reads if not access.is_constant)

    def _take_convolution(self, op: ir.Operation, with_pooling: bool) -> None:
        is_wanted = "conv" in op.name or "matmul" in op.name
        try:
            structured = Structured(op)
            is_wanted = is_product(structured)
            is_reduction = structured.axes_of(-1) != set(structured.axes)
            if op not in self._owner and (
                is_wanted or (with_pooling and is_reduction and op.results)
            ):
                node = recognise(structured, self._tracer)
                is_free = op.results and not is_in_loop(op)
                self._add(
                    with_epilogue(op, node, self._tracer, self._read)
                    if is_free
                    else Claim([op], node)
                )
        except Unsupported as reason:
            skipped = Skipped(op.name, self.location_of(op), str(reason))
            is_repeated = FURTHER_COPY in enclosing_function(op).attributes
            if is_wanted and not is_repeated:
                self.skipped.append(skipped)

    def _arithmetic(self, op: ir.Operation) -> Claim | None:
        if not is_structured(op) or (structured := Structured(op)).copied:
            return None
        return self._pointwise(structured, fuses=not is_in_loop(op))

    def _movement(self, op: ir.Operation) -> Claim | None:
        """Copies that the kernels after them could not do in passing. Unread ones are dropped."""
        if is_structured(op):
            structured = Structured(op)
            moves_data = structured.copied and structured.copied.axes
            return self._pointwise(structured, fuses=False) if moves_data else None
        if op.name == "tensor.collapse_shape" and op.result in self._read:
            source, extents = whole(op.operands[0])
            result = reshaped(op, source, op.result, extents)
            copy = result and self._copy(source, result, extents)
            return (
                Claim([op], copy)
                if copy and producer(copy.sources[0].value) in self._owner
                else None
            )
        if op.name == "tensor.concat" and self.constants(op.result) is None:
            result, extents = whole(op.result)
            dim, start, parts = op.attributes["dim"].value, 0, []
            for value in op.operands:
                source, sizes = whole(value)
                dims = tuple(d + start * (i == dim) for i, d in enumerate(source.dims))
                pairs = zip(sizes.values(), extents.values(), strict=True)
                if any(i != dim and (a == 1) != (b == 1) for i, (a, b) in enumerate(pairs)):
                    return None
                parts.append(self._copy(source, replace(result, dims=dims), sizes))
                start += sizes[str(dim)]
            return Claim([op], Concat(extents, result, parts))
        return None

    def _copy(self, source: Access, result: Access, extents: dict[str, int]) -> Pointwise:
        source = self._tracer.trace(source, extents)
        self._require_plain(source, result)
        return Pointwise(extents, result, identity(result.type), [source])

    def _pointwise(self, structured: Structured, *, fuses: bool) -> Claim | None:
        op, extents = structured.op, structured.extents
        if not structured.is_elementwise or self.constants(op.result) is not None:
            return None
        result = replace(structured.access(-1), value=op.result)
        self._require_plain(result)
        body = Body(structured, self.constants)
        arithmetic = Arithmetic(self._tracer, extents, first=0)
        formula = body.formula
        used = inputs_of(formula)
        inputs = [arithmetic.read(s) if i in used else -1 for i, s in enumerate(body.sources)]
        run = FusedOps([op], step := arithmetic.steps.inline(formula, inputs), result)
        if fuses:
            run = fuse_consumers(run, arithmetic, self._read)
            # Other branches join the run, as the two halves of a GELU do.
            formula, sources = arithmetic.steps.finish(run.step), arithmetic.sources
            arithmetic = Inliner(self._tracer, extents, run.ops, self._read, first=0)
            step = arithmetic.formula(formula, sources, result.axes)
        (formula,), sources = drop_unused([arithmetic.steps.finish(step)], arithmetic.sources, 0)
        return Claim(run.ops, Pointwise(extents, run.result, formula, sources))

    @staticmethod
    def _require_plain(*accesses: Access) -> None:
        for access in accesses:
            if access.type in ("i1", "index") or 0 in access.shape:
                raise Unsupported("it works on booleans, indices, or an empty shape")

    def _live_claims(self) -> list[Claim]:
        """From the back: those whose results are needed, and the ops that no longer are."""
        claims: list[Claim] = []
        needed: set[ir.Value] = set()
        for op in reversed(self._ops):
            if (claim := self._owner.get(op)) is not None:
                self.obsolete[op] = None
                node, value = claim.node, claim.node.result.value
                is_live = isinstance(node, Convolution) or value in needed or self.escapes(value)
                if op == claim.ops[-1] and is_live:
                    claims.append(claim)
                    needed.update(access.value for access in node.reads if not access.is_constant)
            elif _is_pure(op) and any(list(result.uses) for result in op.results):
                is_live = any(result in needed or self.escapes(result) for result in op.results)
                if not is_live:
                    self.obsolete[op] = None
        return claims[::-1]

    def _is_gone(self, op: ir.Operation) -> bool:
        return op in self.obsolete or op.parent in self.obsolete


def destination_of(op: ir.Operation) -> ir.Value | None:
    """The tensor that its result must end up in, if any: a loop yields the buffers that it got."""
    return op.operands[len(op.operands) - 1] if op.results and is_in_loop(op) else None


def _is_pure(op: ir.Operation) -> bool:
    on_values = not any(isinstance(value.type, ir.MemRefType) for value in op.operands)
    return on_values and op.name.startswith(
        ("linalg.", "tensor.", "arith.constant", "memref.get_global")
    )
