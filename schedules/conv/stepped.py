"""Sums each block of channels in steps, and then scales that sum and adds it in f32.

The loops are those of the direct algorithm. They run over a copy of the image, in which each block
of a pixel is a few words of its own and then its values.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod
from typing import ClassVar

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.direct import DirectNest
from tilestep.schedules.conv.family import WordFamily
from tilestep.schedules.conv.multiply import FMA, PAIR_AND_FMA, Multiply
from tilestep.schedules.conv.nest import Nest
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Operand, Problem, Task, Window
from tilestep.schedules.conv.steps import SteppedProblem, Steps
from tilestep.schedules.conv.winograd import Filtering, WinogradNest
from tilestep.schedules.cpu.dots import Instruction, dot_instruction
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.formula import identity
from tilestep.schedules.schedule import Syntax
from tilestep.schedules.sizes import typical

MOST_PAIRED_STEPS = 1 << 13  # of the image
_MOST_IMAGE_STEPS = 11585  # of 16 bits. It leaves the weights about as many before a sum overflows
_FEWEST_SUMS = 7  # that keep the multipliers busy. With fewer rows, a tile needs more vectors
_SHORT_BLOCK = 32
_FEWEST_PAIRED_ROWS, MOST_PAIRED_ROWS = 4, 8  # that share a run's weights, which stay in registers
_PAIRED = replace(PAIR_AND_FMA, text="sums += scales × paired dots(image, weights)", most_tiles=6)
_PLAIN = replace(FMA, text="sums += scales × dot(image, weights)", most_vectors=4)


@dataclass(frozen=True)
class Stepped(Algorithm):
    family = "stepped"

    def __str__(self) -> str:
        return "stepped"


@dataclass(frozen=True)
class Words:
    """How the blocks of both operands lie in words of 32 bits.

    A block adds `(start + Σ pixel × weight) × scale × scale + term × term` to an output. The
    image's block begins with those of `scale`, `start` and `term` that it needs, and so does the
    weights'. The term makes up for an operand whose step 0 is not zero.

    Two paired words take one multiplication, (x₀ + w₁)·(x₁ + w₀). The starts of both operands take
    x₀·x₁ and w₀·w₁ away again. Sums wrap on the way, and end exact.
    """

    steps: Steps
    instruction: Instruction | None  # without one, the image stays in f32
    is_paired: bool = False
    # Added to the low half of an image's paired word. That half of its sum with a word of weights
    # is then positive, so one addition of 32 bits, which can broadcast from memory, adds both.
    lift: int = 2 * MOST_PAIRED_STEPS
    least_scale: float = 2.0**-126

    @property
    def digits(self) -> int:
        """A value that may not be rounded is three bytes, as many bits as f32 has, lowest first."""
        return 3 if self.instruction and self.steps.image_bits == 32 else 1

    @property
    def pairs(self) -> int:
        """They come first. Each keeps the adders as busy as it and a plain word keep the others."""
        return (self.steps.block // self.channels + 1) // 3 * self.is_paired

    @property
    def most_image_step(self) -> int:
        if self.channels == 4:
            return 127 << 8 * (self.digits - 1)
        return MOST_PAIRED_STEPS if self.is_paired else _MOST_IMAGE_STEPS

    @property
    def weight_limits(self) -> tuple[int, int]:
        """Of a step, and of the total of a block's magnitudes, so that no sum can pass 32 bits."""
        taken = (self.lift + MOST_PAIRED_STEPS) * self.is_paired
        most = (1 << self.steps.weight_bits - 1) - 1 - taken
        return most, (1 << 31) // self.most_image_step - self.steps.block

    @property
    def channels(self) -> int:
        """In a word of the image."""
        return self.instruction.channels if self.instruction else 1

    @property
    def parts(self) -> int:
        """The words of the image that one word of weights meets."""
        return 32 // self.steps.weight_bits // self.channels

    @property
    def bias(self) -> int:
        """Added to each weight where it is masked out of a word, or is the unsigned factor."""
        is_unsigned = self.steps.has_offsets and self.instruction and not self.instruction.is_signed
        return 1 << self.steps.weight_bits - 1 if self.parts > 1 or is_unsigned else 0

    @property
    def is_ranged(self) -> bool:
        """Whether the image's steps run from a block's least value to its largest."""
        return self.channels == 4 and not self.bias and not self.steps.has_offsets

    @property
    def image_header(self) -> tuple[str, ...]:
        return ("scale",) * (self.channels > 1) + self.starts + self._term

    @property
    def starts(self) -> tuple[str, ...]:
        """The image's, one for each digit."""
        return tuple(f"start {i}" for i in range(self.digits) if self.bias or self.is_paired)

    @property
    def weight_header(self) -> tuple[str, ...]:
        return "scale", *("start",) * self.is_paired, *self._term

    @property
    def of_image(self) -> int:
        return len(self.image_header) + self.digits * self.steps.block // self.channels

    @property
    def of_weights(self) -> int:
        return len(self.weight_header) + self.steps.block * self.steps.weight_bits // 32

    @property
    def _term(self) -> tuple[str, ...]:
        return ("term",) * (self.is_ranged or self.steps.has_offsets)


@dataclass(frozen=True)
class PairedDigits(Words):
    """An image that keeps f32's precision, for many rows by weights of 4 bits.

    A digit leaves room in its byte for a weight, so its words can be paired. The three digits of a
    run of channels share one sum, by Horner's rule. The weights lie as they do for plain words.
    """

    radix: ClassVar[int] = 256 - 15
    lifts: ClassVar[tuple[int, int]] = 120, -8  # of a pair's unsigned word, and of its signed one

    @property
    def of_a_run(self) -> "PairedDigits":
        """Whose sum fits 32 bits. Each run of the image has a header of its own."""
        return replace(self, steps=replace(self.steps, block=gcd(self.steps.block, _SHORT_BLOCK)))

    @property
    def pairs_a_digit(self) -> int:
        return (self.steps.block // self.channels + 1) // 3

    @property
    def most_image_step(self) -> int:
        return self.radix**3 // 2 - 4  # the scale and its inverse are rounded

    @property
    def starts(self) -> tuple[str, ...]:
        return ("start 0",)

    @property
    def of_image(self) -> int:
        run = self.of_a_run.steps.block
        return self.steps.block // run * (len(self.image_header) + self.digits * run // 4)

    def as_start(self, digit: int) -> int:
        """What a sum starts with, to end as a 1 in this digit. An odd radix has an inverse."""
        return pow(self.radix, digit + 1 - self.digits, 1 << 32)


def _has_spare_adders(target: Target) -> bool:
    """Its four integer adders can work beside its two multipliers."""
    return (target.cpu, target.isa.name) == ("znver4", "avx512")


def words_for(steps: Steps, target: Target) -> Words:
    if steps.weight_bits == 4 and steps.image_bits == 32:  # faster than widening to floats
        return Words(steps, dot_instruction(target, 4))
    bits = max(steps.image_bits, steps.weight_bits)
    is_small = steps.weight_bits == 4
    usable = (dot_instruction(target, n, is_small=is_small) for n in (4, 2) if bits * n <= 32)
    is_paired = _has_spare_adders(target) and (steps.weight_bits, steps.image_bits) == (16, 14)
    return Words(steps, next(filter(None, usable), None), is_paired and not steps.has_offsets)


class _InWords(Nest):
    @cached_property
    def words(self) -> Words:
        problem, target = self.task.problem, self.task.target
        assert isinstance(problem, SteppedProblem)
        words, block = words_for(problem.steps, target), problem.steps.block
        has_whole_runs = _SHORT_BLOCK % block == 0 or problem.channels % block == 0
        pixels = prod(typical(problem.output_extents[axis]) for axis in "ndhw")
        pays = words.digits > 1 and pixels >= _FEWEST_PAIRED_ROWS and _has_spare_adders(target)
        return PairedDigits(words.steps, words.instruction) if pays and has_whole_runs else words

    @cached_property
    def instruction(self) -> Instruction | None:
        return self.words.instruction

    @property
    def multiply(self) -> Multiply:  # type: ignore[override]
        if self.is_one_stream:
            return replace(_PLAIN, most_vectors=1)
        if isinstance(self.words, PairedDigits):
            return replace(_PLAIN, text=_PAIRED.text, most_vectors=1)
        return _PAIRED if self.words.is_paired and self._rows >= _FEWEST_SUMS else _PLAIN

    @property
    def is_one_stream(self) -> bool:
        """A token's short blocks overlap without further vectors, so it can read in order."""
        words, is_wide = self.words, self.task.target.isa.name == "avx512"
        is_short = words.parts == 2 and words.channels == 4 and words.steps.block <= _SHORT_BLOCK
        return is_wide and is_short and self._rows == 1

    @property
    def _rows(self) -> int:
        return prod(typical(n) for axis, n in self.extents.items() if axis not in "gk")


class SteppedNest(_InWords, DirectNest):
    vector_axes = "k"

    @cached_property
    def source(self) -> SteppedProblem:
        """Without the pixels that a strided 1×1 layer skips, and with all in a row if it can be."""
        problem = self.task.problem
        if problem.taps == 1 and not any(w.is_padded for w in problem.windows):
            strides = {a: problem.image.stride(a) * problem.window(a).stride for a in "dhw"}
            depth, rows, columns = (Window(w.out, w.out) for w in problem.windows)
            problem = replace(problem, windows=(depth, rows, columns))
            image = problem.image.type, problem.image_extents, problem.image.strides | strides
            problem = replace(problem, image=Operand.of(*image))
        flat = problem.as_matmul or problem
        assert isinstance(flat, SteppedProblem)
        return flat

    @cached_property
    def problem(self) -> Problem:
        sized = replace(self.source.plain, channels=self.source.blocks * self.words.of_image)
        return replace(
            sized,
            image=Operand.dense("f32", sized.image_extents, "ndhwgc"),
            weights=Operand.dense("f32", sized.weight_extents, "gkcqrs"),
            widen_image=identity("f32"),
        )

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes * self.words.of_weights // self.words.of_image

    @property
    def most_rows(self) -> int:
        return MOST_PAIRED_ROWS if self.words.digits > 1 else super().most_rows

    @property
    def tileable(self) -> dict[str, int]:
        return self.extents

    def plan_objection(self, plan: Plan) -> str | None:
        if {"image", "weights"} & {*plan.packs, *plan.prefetches} or {*plan.unroll} - {"c"}:
            return "stepped: it packs and prefetches its inputs itself, and unrolls only channels"
        return None

    def needs_packed_image(self, plan: Plan) -> bool:
        return False

    def may_read_padding_in_place(self) -> bool:
        return False


class SteppedWinogradNest(_InWords, WinogradNest):
    """The problem sets the size of a tile, as that decides its error."""

    @cached_property
    def source(self) -> SteppedProblem:
        assert isinstance(self.task.problem, SteppedProblem)
        return self.task.problem

    @cached_property
    def problem(self) -> Problem:
        return self.source.plain

    @cached_property
    def filterings(self) -> tuple[Filtering, Filtering]:
        rows, columns = (Filtering(w, self.source.tile) for w in self.problem.windows[1:])
        return rows, columns

    @property
    def weight_bytes(self) -> int:
        return super().weight_bytes // 2


def _nest(task: Task, algorithm: Algorithm) -> Nest:
    assert isinstance(task.problem, SteppedProblem)
    return (SteppedWinogradNest if task.problem.tile else SteppedNest)(task, algorithm)


FAMILY = WordFamily(
    "stepped",
    _nest,
    {"stepped": Syntax(Stepped, "", "stepped")},
    lambda task, is_forced: [Stepped()],
    is_default=False,
    workload=SteppedProblem,
)
