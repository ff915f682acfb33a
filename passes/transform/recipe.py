"""Writes a plan as upstream's transforms on one linalg op.

The op is put in loops of one trip, so that patterns can be applied to it and to nothing else.
Its register tile is cut into single rows, which are unrolled. Each row is then elementwise, which
keeps it away from upstream's vectoriser for convolutions. The lines call `shared.mlir`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from tilestep.passes.transform.rules import is_packed
from tilestep.schedules.conv.cover import Cover
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SPATIAL_AXES, Operand

_BLOCK = "v"  # the axis inside a packed block of the vector axis
_PIXELS, _SUMS = "ndhw", "qrsc"
# Elements of a vector. Gathered ones may all lie in one set of the cache, which has eight ways.
_MOST_COPIED, _MOST_GATHERED = 64, 8
_Loop = tuple[str, int]  # an axis, and the step along it


@dataclass(frozen=True)
class Spelling:
    """How an op may differ from others of the same problem."""

    loops: str  # the axis of each of its loops that is longer than 1
    weights_at: int = 1  # among its two inputs


@dataclass(frozen=True)
class _Piece:
    """A part of an op."""

    handle: str
    extents: dict[str, int]  # in the order of its loops

    def sizes(self, **along: int) -> list[int]:
        return [along.get(axis, 0) for axis in self.extents]


def recipe(plan: Plan, spelling: Spelling) -> list[str]:
    """Lines that schedule `%op`, which lies squeezed in the loop `%scope`."""
    writer = _Writer(plan, spelling.weights_at)
    tiles = [
        (t.axis, plan.tile_step(t) * (1 if t.axis == "c" else plan.covers[t.axis].size))
        for t in plan.tiles
    ]
    loops = [*tiles, *((axis, plan.covers[axis].size) for axis in plan.order)]
    whole = _Piece("%op", {axis: plan.problem.extents[axis] for axis in spelling.loops})
    writer.nest(whole, loops, must_pack=is_packed(plan))
    return [*writer.lines, _call("tidy", "%scope"), *writer.hoists, *writer.unrolls]


class _Writer:
    def __init__(self, plan: Plan, weights_at: int) -> None:
        self._plan, self._weights_at, self._numbers = plan, weights_at, count()
        self.lines: list[str] = []
        # For the sums' loops. Nothing can be hoisted out of one that is unrolled.
        self.hoists: list[str] = []
        self.unrolls: list[str] = []

    def nest(self, piece: _Piece, loops: Sequence[_Loop], *, must_pack: bool) -> None:
        """Packing waits for the first loop over pixels, so that its copy stays in the cache."""
        loops = [(axis, step) for axis, step in loops if piece.extents.get(axis, 1) > step]
        if must_pack and (not loops or loops[0][0] in _PIXELS):
            vector = self._plan.vector
            for part, size in self._even(piece, vector, self._plan.covers[vector].size):
                inner = [(axis, step // size if axis == vector else step) for axis, step in loops]
                self.nest(self._pack(part, size), inner, must_pack=False)
        elif loops:
            (axis, step), *inner = loops
            for part, size in self._even(piece, axis, step):
                self.nest(self._tile(part, {axis: size})[0], inner, must_pack=must_pack)
        else:
            self._register_tile(piece)

    def _register_tile(self, piece: _Piece) -> None:
        vector = _BLOCK if _BLOCK in piece.extents else self._plan.vector
        loops: list[str] = []
        for axis in (axis for axis in _SUMS if piece.extents.get(axis, 1) > 1):
            factor = _divisor(piece.extents[axis], self._plan.unroll.get(axis, 1))
            piece, loops = self._tile(piece, {axis: 1})
            self.hoists[:0] = [_call("hoist_sums", loops[0])]
            self.unrolls[:0] = _unroll(loops[0], factor)
        # LLVM would round a vector of three registers up to four.
        size = piece.extents.get(vector, 1)
        steps = dict.fromkeys(piece.extents, 1)
        steps[vector] = size if size % self._plan.lanes else size & -size
        trips = {axis: n // steps[axis] for axis, n in piece.extents.items() if n > steps[axis]}
        if trips:  # in one tiling, since sums in a slice of a slice are not hoisted
            piece, loops = self._tile(piece, {axis: steps[axis] for axis in trips})
        self.lines.append(_call("vectorize_row", (loops or self._own_loop(piece))[-1]))
        for loop, factor in reversed(list(zip(loops, trips.values(), strict=False))):
            self.lines += _unroll(loop, factor)

    def _pack(self, piece: _Piece, size: int) -> _Piece:
        """Each operand along the vector axis gets blocks of that size, which lie innermost."""
        problem, vector = self._plan.problem, self._plan.vector
        assert problem.weights is not None
        sizes = piece.sizes(**{vector: size})
        (op,) = self._write(f"structured.pack {piece.handle} packed_sizes = {sizes}", "op", "op")
        extents = piece.extents | {vector: piece.extents[vector] // size, _BLOCK: size}
        operands = {self._weights_at: problem.weights, 1 - self._weights_at: problem.image}
        for position, operand in (operands | {2: problem.output}).items():
            dims = self._dims(operand, extents, is_image=position == 1 - self._weights_at)
            if vector not in dims:
                continue
            (pack,) = self._write(f"get_producer_of_operand {op}[{position}]", "op", "pack")
            source = "".join(dims).replace(vector, vector + _BLOCK)
            outer = list(dims)
            if position == self._weights_at:  # each panel lies in the order in which it is read
                outer.sort(key=("gk" + _SUMS).index)
                order = f"outer_perm = {[list(dims).index(axis) for axis in outer]}"
                text = f"structured.pack_transpose {pack} with_compute_op({op}) {order}"
                op, pack, _ = self._write(text, "pack op", "op pack op")
            packed, dims = "".join(outer) + _BLOCK, dims | {_BLOCK: size}
            text = f"structured.lower_pack {pack} {{lowerPadLikeWithInsertSlice = false}}"
            *_, copy = self._write(text, "pack", "pad expand transpose")
            self._transpose(copy, dims, source, packed)
        (unpack,) = self._write(f"get_consumers_of_result {op}[0]", "op", "unpack")
        text = f"structured.lower_unpack {unpack} {{lowerUnpadLikeWithExtractSlice = false}}"
        _, copy, _, result = self._write(text, "unpack", "empty transpose collapse slice")
        self._transpose(copy, dims, packed, source)
        if source == packed:  # as a generic, upstream's needless last copy folds away
            (copy,) = self._write(f"get_consumers_of_result {result}[0]", "slice", "op")
            self._write(f"structured.generalize {copy}", "op", "op")
        return _Piece(op, extents)

    def _dims(self, operand: Operand, extents: dict[str, int], *, is_image: bool) -> dict[str, int]:
        """The shape of a piece's operand."""
        problem, dims = self._plan.problem, {}
        for axis in operand.order:
            if is_image and axis in SPATIAL_AXES:
                window = problem.window(axis)
                if window.reach > 1:
                    dims[axis] = window.reach - (window.out - extents.get(axis, 1)) * window.stride
            else:
                dims[axis] = extents[axis]
        return dims

    def _transpose(self, handle: str, dims: dict[str, int], source: str, target: str) -> None:
        """By vectors of the target. One that changes nothing folds away by itself.

        No transform lowers a transfer of two dimensions from a tensor. The later passes would take
        it through an alloca inside the loops, and overflow the stack.
        """
        if source == target:
            return
        along, read = (
            next((axis for axis in order[::-1] if dims[axis] > 1), _BLOCK)
            for order in (target, source)
        )
        order = target.replace(along, "") + along
        (op,) = self._write(f"structured.generalize {handle}", "transpose", "op")
        loop_order = f"iterator_interchange = {list(map(target.index, order))}"
        (op,) = self._write(f"structured.interchange {op} {loop_order}", "op", "op")
        piece, loops = _Piece(op, {axis: dims[axis] for axis in order}), list[str]()
        most = _MOST_COPIED if along == read else _MOST_GATHERED
        for axis in source:  # which is read from front to back
            if (step := _divisor(dims[axis], most) if axis == along else 1) < dims[axis]:
                piece, loops = self._tile(piece, {axis: step})
        self.lines.append(_call("vectorize_copy", (loops or self._own_loop(piece))[0]))

    def _even(self, piece: _Piece, axis: str, step: int) -> list[tuple[_Piece, int]]:
        """One or two parts, each with a step that divides it: tiles must have static shapes."""
        is_row = axis in _PIXELS and axis != self._plan.vector
        is_free = is_row and step == self._plan.covers[axis].size
        cover = (Cover.even if is_free else Cover.blocks)(piece.extents[axis], step)
        if not cover.short:
            return [(piece, cover.size)]
        place = f"{cover.size * cover.full} {{dimension = {list(piece.extents).index(axis)}}}"
        both = f"%{next(self._numbers)}"
        self.lines.append(f"{both} = transform.structured.split {piece.handle} after {place} : !op")
        parts = zip(self._write(f"split_handle {both}", "op", "op op"), cover.parts, strict=True)
        return [(_Piece(h, piece.extents | {axis: size * n}), size) for h, (size, n) in parts]

    def _tile(self, piece: _Piece, steps: dict[str, int]) -> tuple[_Piece, list[str]]:
        """The tile, and its loops in the op's own order."""
        text = f"structured.tile_using_for {piece.handle} tile_sizes {piece.sizes(**steps)}"
        tile, *loops = self._write(text, "op", "op" + " op" * len(steps))
        return _Piece(tile, piece.extents | steps), loops

    def _own_loop(self, piece: _Piece) -> list[str]:
        return self._tile(piece, dict(list(piece.extents.items())[:1]))[1]

    def _write(self, text: str, operands: str, results: str) -> list[str]:
        """The types are named by their aliases. It returns the new handles."""
        handles = [f"%{next(self._numbers)}" for _ in results.split()]
        given, made = (", ".join(f"!{x}" for x in kinds.split()) for kinds in (operands, results))
        made = f"({made})" if len(handles) > 1 else made
        self.lines.append(f"{', '.join(handles)} = transform.{text} : ({given}) -> {made}")
        return handles


def _call(sequence: str, loop: str) -> str:
    return f"transform.include @{sequence} failures(propagate) ({loop}) : (!op) -> ()"


def _unroll(loop: str, factor: int) -> list[str]:
    return [f"transform.loop.unroll {loop} {{factor = {factor}}} : !op"] * (factor > 1)


def _divisor(extent: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if extent % n == 0)
