"""Computes a kernel's operands inside it, where nothing else needs them."""

from collections.abc import Collection, Mapping

from tilestep.passes.graph.access import Access, GraphTensor, literal_of
from tilestep.passes.graph.ops import Cast, Loops, Op, Reshape, Slice
from tilestep.passes.rewrites.fusion.consumers import Arithmetic
from tilestep.passes.rewrites.fusion.tracing import Tracer
from tilestep.schedules.elements import Array
from tilestep.schedules.formula import Formula, constant, inputs_of

_MOST_INLINED, _MOST_COMPARED = 8, 1 << 12


class Inliner(Arithmetic):
    """It reads through elementwise ops that feed only `ops`, and reads nothing twice.

    Those ops are not claimed: once no kernel reads their results, they are dropped as unused.
    """

    def __init__(
        self, tracer: Tracer, extents: Mapping[str, int], ops: Collection[Op], first: int
    ) -> None:
        super().__init__(tracer, extents, first)
        self.inside = set(ops)
        self._room = _MOST_INLINED
        self._seen: list[tuple[Access, int]] = []

    def formula(self, formula: Formula, sources: list[Access], axes: set[str]) -> int:
        """Only what varies along all of `axes` is inlined, since the rest would be repeated."""
        used = inputs_of(formula)
        inputs = [self.computed(s, axes) if i in used else -1 for i, s in enumerate(sources)]
        return self.steps.inline(formula, inputs)

    def computed(self, access: Access, axes: set[str]) -> int:
        if access.tables:
            return self.read(access)
        access = self.tracer.trace(access, self.extents)
        for seen, step in self._seen:
            if _is_same(seen, access):
                return step
        found = self._definition(access) if access.axes >= axes else None
        if access.is_constant and not access.is_open(self.extents):
            found = _as_number(access.along(self.extents), access.type)
        step = self.read(access) if found is None else self.formula(*found, axes)
        self._seen.append((access, step))
        return step

    def feeds_only_inside(self, value: GraphTensor) -> bool:
        return value not in self.tracer.read and all(
            user in self.inside or (self._is_view(user) and self.feeds_only_inside(user.result))
            for user in self.tracer.flow.users(value)
        )

    def _is_view(self, op: Op) -> bool:
        is_copy = isinstance(op, Loops) and op.copied is not None and bool(op.results)
        return op not in self.tracer.owned and (is_copy or isinstance(op, Reshape | Cast | Slice))

    def _definition(self, access: Access) -> tuple[Formula, list[Access]] | None:
        op = self.tracer.maker(access.value)
        if not isinstance(op, Loops) or isinstance(op.mapping, str):
            return None
        if not (self._room and self.feeds_only_inside(access.value)):
            return None
        formula, loops = op.mapping.formula, op.loops_at(access)
        sources = [source.substitute(loops) for source in op.mapping.sources]
        for source in (sources[i] for i in inputs_of(formula)):
            is_unplaced = source.is_constant and source.is_open(self.extents)
            if source.tables or source.type in ("i1", "index") or is_unplaced:
                return None
        self.inside.add(op)
        self._room -= 1
        return formula, sources


def _as_number(values: Array, element: str) -> tuple[Formula, list[Access]] | None:
    """Exporters give a norm scales of ones, which would only stand in the way of merging axes."""
    if element != "f32" or not 0 < values.size <= _MOST_COMPARED:
        return None
    bits = values.view("u4")
    return (
        (constant(element, literal_of(values, element)), [])
        if (bits == bits.flat[0]).all()
        else None
    )


def _is_same(a: Access, b: Access) -> bool:
    if a.is_constant or b.is_constant:
        return a.value is b.value and a.dims == b.dims
    return bool(a.value == b.value) and a.dims == b.dims
