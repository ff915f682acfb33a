"""Dot products: one instruction multiplies several narrow numbers, and adds them to a 32-bit sum.

The loops are those of the direct algorithm, over words of 32 bits that each hold several channels.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from tilestep.schedules.conv.decisions import Algorithm
from tilestep.schedules.conv.direct import DirectNest
from tilestep.schedules.conv.family import WordFamily
from tilestep.schedules.conv.multiply import DOT
from tilestep.schedules.conv.plan import Plan
from tilestep.schedules.conv.problem import Operand, Problem, Task, ceil_div
from tilestep.schedules.cpu.dots import Instruction, dot_instruction, has_bf16
from tilestep.schedules.elements import size_of
from tilestep.schedules.formula import Formula, Step, identity, inputs_of
from tilestep.schedules.schedule import Syntax
from tilestep.schedules.sizes import exact_quotient

_WORD_BITS = 32
_SIGN = 0x80


@dataclass(frozen=True)
class Dot(Algorithm):
    """Sum 4 channels of bytes in a step, 2 of 16 bits, or the 1 of a depthwise layer."""

    channels: int
    family = "dot"

    def __str__(self) -> str:
        return f"dot({self.channels})"


class DotNest(DirectNest):
    """Of depthwise layers, whose pixels are widened to whole lanes as they are loaded."""

    multiply = DOT

    @property
    def step(self) -> int:
        assert isinstance(self.algorithm, Dot)
        return self.algorithm.channels

    @property
    def is_signed(self) -> bool:
        return self.task.problem.widen_image[-1].op != "arith.extui"

    @cached_property
    def instruction(self) -> Instruction | None:
        problem, target = self.task.problem, self.task.target
        assert problem.weights is not None
        # A byte in a lane of its own is a word whose other three are zero, unless it has a sign.
        has_bytes = problem.weights.type == "i8" and len(problem.widen_image) == 2
        of_bytes = dot_instruction(target, 4) if has_bytes and not self.is_signed else None
        return of_bytes if of_bytes and not of_bytes.is_signed else dot_instruction(target, 2)

    def objection(self) -> str | None:
        problem = self.task.problem
        is_narrow = problem.constant_weights and problem.weights and problem.weights.type != "i32"
        if problem.compute != "i32" or problem.image.type != "i8" or not is_narrow:
            return "it needs an image of bytes, constant weights of 8 or 16 bits, and sums of 32"
        if self.step not in (1, 2, 4):
            return "a step takes 1, 2 or 4 channels"
        if not _fits_16_bits(problem):
            return "the widened image may not fit 16 bits"
        if self.instruction is None:
            return "this CPU has no such instruction for these types"
        return None


class WordNest(DotNest):
    """Its problem has a word for each `step` channels, and zero weights fill up the last."""

    vector_axes = "k"

    @cached_property
    def instruction(self) -> Instruction | None:
        problem = self.task.problem
        if problem.weights is None or size_of(problem.weights.type) * self.step > 4:
            return None
        is_float, is_small = problem.is_of_bf16, problem.has_small_weights
        return dot_instruction(self.task.target, self.step, is_float=is_float, is_small=is_small)

    @cached_property
    def source(self) -> Problem:
        """Of bytes, with its pixels in one row if they can be."""
        return self.task.problem.as_matmul or self.task.problem

    @property
    def flip(self) -> int:
        """What is XORed into each byte, for an instruction that takes the other kind of them."""
        is_other = self.instruction is not None and self.instruction.is_signed != self.is_signed
        return _SIGN if self.step == 4 and is_other else 0

    @cached_property
    def word_strides(self) -> dict[str, int] | None:
        """If the image can be read as words where it lies."""
        image = self.source.image
        is_word = size_of(image.type) * self.step == 4 and self.source.channels % self.step == 0
        if not is_word or image.stride("c") != 1:
            return None
        strides = {a: 1 if a == "c" else exact_quotient(n, self.step) for a, n in image.layout}
        whole = {axis: n for axis, n in strides.items() if n is not None}
        return whole if len(whole) == len(strides) else None

    @cached_property
    def problem(self) -> Problem:
        source, word = self.source, self.source.compute
        sized = replace(source, channels=ceil_div(source.channels, self.step))
        strides = self.word_strides
        return replace(
            sized,
            image=Operand.dense(word, sized.image_extents, "ndhwgc")
            if strides is None
            else Operand.of(word, sized.image_extents, strides),
            weights=Operand.dense(word, sized.weight_extents, "gkcqrs"),
            pad_value="0" if source.is_of_bf16 else str(self._word_of(int(source.pad_value))),
            widen_image=identity(word),
        )

    def objection(self) -> str | None:
        problem = self.task.problem
        if problem.is_of_bf16:
            is_plain = not float(problem.pad_value) and inputs_of(problem.widen_image) == [0]
            is_plain &= self.step == 2 and not problem.image.block
            return None if is_plain else "of bf16 it takes 2 channels, padded with 0, not in blocks"
        if reason := super().objection():
            return reason
        if len(problem.widen_image) != 2 or problem.image.block:
            return "it needs an image without a zero point, and not in blocks"
        is_spread = any(window.spread > 1 for window in problem.windows)
        return (
            "the zeros of a transposed layer would not stay zeros"
            if is_spread and self.flip
            else None
        )

    def needs_packed_image(self, plan: Plan) -> bool:
        return self.word_strides is None or bool(self.flip) or super().needs_packed_image(plan)

    def _word_of(self, byte: int) -> int:
        bits, raw = _WORD_BITS // self.step, byte & 0xFF
        value = raw ^ self.flip if bits == 8 else raw - 256 * (self.is_signed and raw >= _SIGN)
        word = sum((value & (1 << bits) - 1) << bits * i for i in range(self.step))
        return word - (word >> 31 << 32)


class ComputedNest(WordNest):
    """A product of two tensors of bytes that the model computes. Each call widens both to pairs."""

    @cached_property
    def word_strides(self) -> None:
        return None

    @cached_property
    def problem(self) -> Problem:
        words = super().problem
        weights = Operand.dense("i32", words.weight_extents, "gqrsck")
        return replace(words, weights=weights, widen_weights=identity("i32"))

    def objection(self) -> str | None:
        problem = self.task.problem
        formulas = problem.widen_image, problem.widen_weights
        is_plain = problem.taps == 1 and not any(
            w.is_padded or w.spread > 1 for w in problem.windows
        )
        if not (problem.weights and all(map(_is_byte_less_byte, formulas)) and self.step == 2):
            return "weights that are no constants need 2 channels a step, of bytes on both sides"
        if not is_plain or problem.image.block:
            return "weights that are no constants need a matrix product"
        return None if self.instruction else "this CPU has no such instruction for these types"

    def plan_objection(self, plan: Plan) -> str | None:
        return "pack(weights): they are packed already" if "weights" in plan.packs else None


def _is_byte_less_byte(formula: Formula) -> bool:
    """Or a byte alone. Either fits 16 bits."""

    def is_byte(step: Step) -> bool:
        is_widened = (
            step.op in ("arith.extui", "arith.extsi") and formula[step.args[0]].type == "i8"
        )
        return is_widened or (step.op == "const" and abs(step.number) <= 255)

    last = formula[-1]
    parts = [formula[arg] for arg in last.args] if last.op == "arith.subi" else [last]
    return last.type == "i32" and all(map(is_byte, parts))


def _fits_16_bits(problem: Problem) -> bool:
    """A byte that is extended, less a zero point that is small and known."""
    *first, last = steps = problem.widen_image
    if inputs_of(steps) != [0] or not all(
        s.op.startswith(("input", "const", "arith.ext")) for s in first
    ):
        return False
    numbers = [abs(step.number) for step in first if step.op == "const"]
    return last.op in ("arith.extui", "arith.extsi", "arith.subi") and sum(numbers) <= 255


def _nest(task: Task, algorithm: Algorithm) -> DotNest:
    words = WordNest if task.problem.constant_weights else ComputedNest
    return (DotNest if algorithm == Dot(1) else words)(task, algorithm)


def _variants(task: Task, is_forced: bool) -> list[Algorithm]:
    """Four channels a step are always faster than two, where the CPU has that."""
    if task.problem.is_of_bf16 and not (is_forced or has_bf16(task.target)):
        return []
    steps = (1,) if task.problem.channels == 1 and task.problem.groups > 1 else (4, 2)
    usable: list[Algorithm] = [Dot(n) for n in steps if not _nest(task, Dot(n)).objection()]
    return usable[:1]


FAMILY = WordFamily("dot", _nest, {"dot": Syntax(Dot, "[0-9]{1,9}", "dot(4)")}, _variants)
