"""Guards a register tile that may reach past the end of an axis of run-time size.

It computes all its outputs as usual. Those that do not exist repeat the place of the last that
does, and are stored before it. An input that does not exist is read from the nearest one.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tilestep.passes.mlir.kernels import arithmetic
from tilestep.passes.mlir.kernels.builder import Condition, Ix, Value, both, is_less, least, most
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.blocks import offset_of
from tilestep.schedules.formula import Formula


class Edge(NamedTuple):
    """All counts are from the tile's own position."""

    axis: str
    outputs: Ix  # how many there are from here on
    first: Ix  # the inputs that exist
    stop: Ix
    is_padded: bool  # whether an output that exists may meet an input that does not

    def moved(self, inputs: Ix) -> "Edge":
        return self._replace(first=self.first - inputs, stop=self.stop - inputs)


Edges = tuple[Edge, ...]


def output_places(
    edges: Edges, vector: str, lanes: int, places: list[tuple[dict[str, int], int]]
) -> list[tuple[Mapping[str, Ix], Ix]]:
    """The position and the valid lanes of each register, kept to the outputs that exist."""
    guarded: list[tuple[Mapping[str, Ix], Ix]] = []
    for position, whole in places:
        at: dict[str, Ix] = dict(position)
        valid: Ix = whole
        for edge in edges:
            if edge.axis == vector:
                valid = least(lanes, edge.outputs - position[vector])
            elif position[edge.axis]:
                at[edge.axis] = least(position[edge.axis], edge.outputs - 1)
        guarded.append((at, valid))
    return guarded


class VectorLoader:
    """Loads each vector of one operand once, for one trip of the innermost loop."""

    def __init__(
        self,
        view: View,
        edges: Edges,
        vector: str,
        lanes: int,
        step: int,
        padding: float,
        widen: Formula = (),
    ) -> None:
        """Neighbouring lanes lie `step` apart. `padding` stands for an input that is not there."""
        self._view, self._vector, self._lanes, self._padding = view, vector, lanes, padding
        self._stride, self._widen = step * view.stride(vector), widen
        self._edges = {edge.axis: edge for edge in edges}
        self._along = self._edges.pop(vector, None)
        self._word = ""
        self._loaded: dict[object, Value] = {}
        self._nearest: dict[tuple[str, int], tuple[Ix, Condition]] = {}

    def read_words(self, element: str) -> None:
        """From now on, neighbours that fill one such element are read as one, for all lanes."""
        self._word = element

    def read(self, at: Mapping[str, int], lane: int, valid: int) -> Value:
        """`lane` is the place of the vector's first lane in the tile."""
        view, edges = self._view, self._edges
        offset = offset_of(view.strides, {axis: n for axis, n in at.items() if axis not in edges})
        guarded = tuple((axis, n) for axis, n in at.items() if axis in edges)
        key = offset, guarded, self._stride != 0 and (lane if self._along else valid)
        if key not in self._loaded:
            view, is_inside = view + offset, True
            for place in guarded:
                shift, exists = self._nearest.get(place) or self._find(*place)
                view, is_inside = view + shift, both(is_inside, exists)
            live = least(self._lanes, self._along.outputs - lane) if self._along else valid
            if self._word:
                value = view.broadcast_word(self._word, self._lanes)
            else:
                value = view.laid_out({"": self._stride}).load("", self._lanes, live)
            if self._widen:
                value = emit_formula(self._widen, [value].__getitem__, self._lanes)
            self._loaded[key] = arithmetic.masked(value, is_inside, self._padding)
        return self._loaded[key]

    def _find(self, axis: str, position: int) -> tuple[Ix, Condition]:
        edge = self._edges[axis]
        nearest, exists = least(position, edge.stop - 1), True
        if edge.is_padded:
            nearest = most(nearest, edge.first)
            exists = both(is_less(position, edge.stop), is_less(edge.first, position + 1))
        self._nearest[axis, position] = nearest * self._view.stride(axis), exists
        return self._nearest[axis, position]
