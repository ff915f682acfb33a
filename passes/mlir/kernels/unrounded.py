"""An image of bytes that its layer rounds from floats, as it first multiplies them.

The rounding waits for the divider and the dot products do not, so each hides the other.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial

from tilestep.passes.mlir.kernels.builder import (
    Ix,
    Values,
    branch_of,
    current_frame,
    fold,
    is_less,
    least,
)
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.formula import Formula

_WORD = 4  # bytes


@dataclass(frozen=True, eq=False)
class Unrounded(View):
    """Of the bytes, or of their words. Those are counted from the start of `target`."""

    _: KW_ONLY
    formula: Formula
    sources: Sequence[View]  # the floats, which lie as the bytes do, and single numbers
    target: View
    is_done: Ix = 0

    def summed(
        self,
        rows: Sequence[Mapping[str, Ix]],
        counts: Mapping[str, Ix],
        sums: Values,
        add_words: Callable[[Ix, Ix, Values], Values],
    ) -> Values:
        """For a register tile that follows `counts["k"]` others over these rows."""
        lanes = current_frame().isa.vector_bytes // _WORD
        words, step = counts["c"], lanes // _WORD
        floats, *numbers = self.sources[0].laid_out({"": 1}), *self.sources[1:]
        values = [view.load("", lanes, lanes) for view in numbers]

        def round_from(word: Ix) -> None:
            source, target = (x + self.at(c=word).offset * _WORD for x in (floats, self.target))
            for row in rows:
                offset = (self.at(row).offset - self.offset) * _WORD
                read = [(source + offset).load("", lanes, lanes), *values].__getitem__
                (target + offset).store(emit_formula(self.formula, read, lanes), "", lanes)

        def one_ahead(word: Ix, sums: Values) -> Values:
            round_from(least(word + step, words - step))
            return add_words(word, step, sums)

        def rounding() -> Values:
            round_from(0)
            return fold(0, words, step, sums, one_ahead)

        is_rounded, types = is_less(0, counts["k"] + self.is_done), [x.type for x in sums]
        return branch_of(is_rounded, types, partial(add_words, 0, words, sums), rounding)
