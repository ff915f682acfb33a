"""The direct kernel on words of narrow numbers, and the packing of such words."""

from dataclasses import replace
from functools import cached_property, reduce
from math import prod

import numpy as np
from mlir.dialects import memref

from tilestep.passes.mlir.kernels.builder import (
    Condition,
    Index,
    choose,
    current_frame,
    is_less,
    run_time,
    value_of,
    when,
)
from tilestep.passes.mlir.kernels.direct import DirectEmitter
from tilestep.passes.mlir.kernels.elementwise import elementwise
from tilestep.passes.mlir.kernels.emitter import Emitter
from tilestep.passes.mlir.kernels.image_copy import fill_border
from tilestep.passes.mlir.kernels.loops import copying
from tilestep.passes.mlir.kernels.team import team_of
from tilestep.passes.mlir.kernels.tile_shape import Epilogue
from tilestep.passes.mlir.kernels.unrounded import Unrounded
from tilestep.passes.mlir.kernels.view import View, buffer_type
from tilestep.schedules.conv.dot import WordNest
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import SMALL_WEIGHT, round_up
from tilestep.schedules.elements import Array, dtype_of
from tilestep.schedules.formula import Formula, FormulaBuilder, identity
from tilestep.schedules.sizes import is_open


class _DepthwiseEmitter(DirectEmitter):
    def prepack(self, weights: Array) -> Array:
        """The rest of each word is zero, and so meets a pixel's sign in vain."""
        instruction = self.plan.nest.instruction
        assert instruction is not None
        return super().prepack(weights & (1 << 32 // instruction.channels) - 1)


class _WordEmitter(DirectEmitter):
    """If the image's bytes are flipped, what that adds to each sum follows the weights."""

    @cached_property
    def nest(self) -> WordNest:
        assert isinstance(self.plan.nest, WordNest)
        return self.plan.nest

    def prepack(self, weights: Array) -> Array:
        step, channels = self.nest.step, weights.shape[2]
        if self.nest.instruction and self.nest.instruction.saturates:
            assert -SMALL_WEIGHT <= weights.min() <= weights.max() <= SMALL_WEIGHT
        padding = [(0, 0)] * 5 + [(0, round_up(channels, step) - channels)]
        element = "bf16" if self.nest.source.is_of_bf16 else f"i{32 // step}"
        narrow = np.pad(np.moveaxis(weights, 2, -1), padding).astype(dtype_of(element), order="C")
        packed = super().prepack(np.moveaxis(narrow.view(weights.dtype), -1, 2))
        if not self.nest.flip:
            return packed
        excess = weights.sum((2, 3, 4, 5), np.int64) * (128 if self.nest.is_signed else -128)
        return np.concatenate([packed, excess.astype(np.int32).ravel()])

    def packed_weight_count(self) -> int:
        problem = self.plan.problem
        return super().packed_weight_count() + problem.groups * problem.filters * bool(
            self.nest.flip
        )

    def image(self, source: View) -> View:
        strides = self.plan.problem.image.strides
        if source.type == "i8":
            return _as_words(source).laid_out(strides)
        return source.laid_out({axis: n * self.nest.step for axis, n in strides.items()})

    def pack_image(self, source: View, extras: list[View], packed: View) -> None:
        plan, nest = self.plan, self.nest
        extents, inside = fill_border(plan, [source, *extras], packed)
        widen = nest.source.widen_image
        if isinstance(source, Unrounded):
            widen, (source, *extras) = _after(source.formula, widen), source.sources
        if nest.word_strides is not None and source.type == "i8":
            formula = _flipped(identity("i32"), nest.flip)
            elementwise(extents, inside, formula, [self.image(source)], plan.workers)
            return
        source = source.laid_out(nest.source.image.strides)
        self._join(widen, extents, source, extras, inside)

    def weights(self, source: View, extras: list[View], temporaries: dict[str, View]) -> View:
        if self.plan.problem.constant_weights:
            return source
        given, words = self.nest.source, self.plan.problem
        assert given.weights and words.weights
        views = (
            source.laid_out(given.weights.strides),
            extras,
            temporaries["words"].laid_out(words.weights.strides),
        )
        for _ in copying(self.plan):
            self._join(given.widen_weights, words.weight_extents, *views)
        return temporaries["words"]

    def scratch(self) -> dict[str, int]:
        problem = self.plan.problem
        return {} if problem.constant_weights else {"words": prod(problem.weight_extents.values())}

    def _join(
        self, widen: Formula, extents: dict[str, int], source: View, extras: list[View], words: View
    ) -> None:
        """Puts each step's channels into one word."""
        nest, step = self.nest, self.nest.step
        whole, rest = nest.source.channels // step, nest.source.channels % step
        last = (
            (rest, 1) if is_open(rest) else (int(rest > 0), rest)
        )  # only pairs have an open depth
        strided = source.laid_out({**source.strides, "c": step * source.stride("c")})
        for first, count, channels in ((0, whole, step), (whole, *last)):
            parts = [strided.at(c=first) + i * source.stride("c") for i in range(channels)]
            if count != 0:
                formula = _flipped(_joined(widen, channels, 32 // step), nest.flip)
                sizes, sources = extents | {"c": count}, [*parts, *extras]
                elementwise(sizes, words.at(c=first), formula, sources, self.plan.workers)

    def multiply(
        self,
        image: View,
        weights: View | None,
        sums: View,
        epilogue: Epilogue,
        temporaries: dict[str, View],
    ) -> None:
        if weights is not None and self.nest.flip:
            excess = weights + super().packed_weight_count()
            strides = {"g": self.plan.problem.filters, "k": 1}
            epilogue = epilogue.after(("arith.subi", excess.laid_out(strides)))
        if isinstance(image, Unrounded):
            strides, is_early = self.nest.source.image.strides, self.shares_rows()
            target, floats = (view.laid_out(strides) for view in (image.target, image.sources[0]))
            for _ in when(is_early):
                extents, sources = self.nest.source.image_extents, [floats, *image.sources[1:]]
                elementwise(extents, target, image.formula, sources, self.plan.workers)
            image = replace(image, is_done=choose(is_early, 1, 0))
        super().multiply(image, weights, sums, epilogue, temporaries)

    def shares_rows(self) -> Condition:
        """Whether threads divide the filters, so that several may need a row at once."""
        cut = self.cut(team := team_of(self.plan))
        return is_less(1, team.parts.get("k", 1) * (cut.pieces if cut.axis == "k" else 1))


def gains_by_rounding(tuned: Plan, plan: Plan, *, is_only_reader: bool) -> bool:
    """Whether it can round its image in passing: into its packed copy, or between its products.

    `plan` is `tuned`, opened.
    """
    if type(nest := plan.nest) is not WordNest or nest.source.image.type != "i8":
        return False
    if plan.packs_image:
        return is_only_reader
    is_pointwise = all(
        w.kernel == w.stride == w.spread == 1 and w.size == w.out and not w.is_padded
        for w in nest.source.windows
    )
    has_whole_vectors = nest.source.channels % nest.task.target.lanes("f32") == 0
    is_fit = is_pointwise and has_whole_vectors and plan.channel_blocks == 1
    return is_fit and not _WordEmitter(tuned).shares_rows()


def _after(rounding: Formula, widen: Formula) -> Formula:
    steps = FormulaBuilder()
    steps.steps = list(rounding)
    return steps.finish(steps.inline(widen, [len(rounding) - 1]))


def _as_words(view: View) -> View:
    pipeline, start = current_frame().pipeline, value_of(view.offset)
    sizes = []
    if not pipeline.links_apart:
        length = Index(memref.DimOp(view.buffer, value_of(0)).result)
        sizes = [value_of(run_time(length - view.offset) // 4)]
    words = memref.ViewOp(buffer_type("i32", pipeline), view.buffer, start, sizes).result
    return replace(view, buffer=words, type="i32", offset=0)


def _joined(widen: Formula, count: int, bits: int) -> Formula:
    """A word of so many inputs, the first in its lowest bits. The extras follow them."""
    steps, word = FormulaBuilder(), widen[-1].type
    types = {int(step.literal): step.type for step in widen if step.op == "input"}
    extras = [
        steps.input(types[i], count + i - 1) if i in types else -1 for i in range(1, max(types) + 1)
    ]

    def part(number: int) -> int:
        value, keep = (
            steps.inline(widen, [steps.input(types[0], number), *extras]),
            ("arith.andi", (1 << bits) - 1),
        )
        if word == "f32":
            value, keep = steps.add("arith.bitcast", "i32", value), ("arith.shrui", bits)
        for name, operand in (keep, ("arith.shli", bits * number)):
            value = steps.add(name, "i32", value, steps.add("const", "i32", literal=operand))
        return value

    parts = map(part, range(count))
    joined = reduce(lambda a, b: steps.add("arith.ori", "i32", a, b), parts)
    return steps.finish(joined if word == "i32" else steps.add("arith.bitcast", word, joined))


def _flipped(word: Formula, flip: int) -> Formula:
    if not flip:
        return word
    steps = FormulaBuilder()
    inputs = [steps.input(s.type, int(s.literal)) for s in word if s.op == "input"]
    mask = steps.add("const", "i32", literal=int(np.full(4, flip, np.uint8).view(np.int32)[0]))
    return steps.finish(steps.add("arith.xori", "i32", steps.inline(word, inputs), mask))


def _emitter(plan: Plan) -> Emitter:
    return (_WordEmitter if isinstance(plan.nest, WordNest) else _DepthwiseEmitter)(plan)


EMITTER = _emitter
