"""What a register tile is told: its shape, its operands, and how to finish its sums."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tilestep.passes.mlir.kernels.builder import Ix, Value, Values
from tilestep.passes.mlir.kernels.edges import Edges
from tilestep.passes.mlir.kernels.formulas import emit_formula
from tilestep.passes.mlir.kernels.product_order import Product
from tilestep.passes.mlir.kernels.view import View
from tilestep.schedules.conv.blocks import without_block
from tilestep.schedules.conv.problem import TAP_OF
from tilestep.schedules.cpu.dots import Instruction
from tilestep.schedules.formula import Formula, FormulaBuilder, inputs_of


@dataclass(frozen=True)
class TapRun:
    """Evenly spaced taps along one axis, under which the same pixels of the tile have an input."""

    first: int
    count: int  # 0: given at run time
    pixels: tuple[tuple[int, int], ...]  # each one's position, and its input under the first tap
    tap_step: int = 1
    input_step: int = 1


# Adds all channels under one tap to the sums. It gets the products of the first channel.
ChannelSum = Callable[["TileShape", Sequence[Product], "Operands", Values], Values]


@dataclass(frozen=True)
class TileShape:
    compute: str
    vector: str
    lanes: int
    sizes: dict[str, int]  # along n, g, k, d, h, w
    taps: dict[str, tuple[TapRun, ...]]  # along d, h, w
    unroll: dict[str, int] = field(default_factory=dict)
    combine: str = "sum"
    padded_weights: bool = True  # so their last vector needs no mask
    fetches_output: int = 0  # if positive, with what the epilogue reads, before the reduction
    pixel_step: int = 1  # between the inputs of neighbouring lanes, for vectors along w
    widen: Formula = ()  # each pixel as it is loaded
    neutral: float = 0.0
    instruction: Instruction | None = None
    # Of a sum so long that it goes in stretches: the most terms along d, h, w and c.
    most_terms: dict[str, int] = field(default_factory=dict)
    channel_sum: ChannelSum | None = None  # a frozen value, in place of the plain loop

    def valid_lanes(self, position: int) -> int:
        return min(self.lanes, self.sizes[self.vector] - position)


class Lines(NamedTuple):
    start: View
    offsets: tuple[int, ...]
    are_wanted: int


class Operands(NamedTuple):
    image: View
    weights: View | None
    ahead: tuple[View, ...] = ()  # streams to prefetch
    edges: Edges = ()
    fetched: Lines | None = None  # before the reduction begins

    def at(self, axis: str, inputs: Ix, taps: Ix) -> "Operands":
        tap = {TAP_OF.get(axis, axis): taps}
        ahead = tuple(stream.at(tap) for stream in self.ahead)
        edges = tuple(edge.moved(inputs) if edge.axis == axis else edge for edge in self.edges)
        weights = self.weights and self.weights.at(tap)
        return Operands(self.image.at({axis: inputs}), weights, ahead, edges, self.fetched)

    def within_block(self) -> "Operands":
        image, *ahead = (v.laid_out(without_block(v.strides)) for v in (self.image, *self.ahead))
        return self._replace(image=image, ahead=tuple(ahead))


class Epilogue(NamedTuple):
    formula: Formula
    extras: dict[int, View]  # by the formula's input number

    @staticmethod
    def of(formula: Formula, extras: list[View]) -> "Epilogue":
        return Epilogue(formula, {i: extras[i - 1] for i in inputs_of(formula) if i})

    def at(self, position: Mapping[str, Ix]) -> "Epilogue":
        return Epilogue(self.formula, {i: view.at(position) for i, view in self.extras.items()})

    def after(self, *first: tuple[str, int | View]) -> "Epilogue":
        """With integer ops on the sums before it, each with a number or with a further extra."""
        steps, extras = FormulaBuilder(), dict(self.extras)
        total = steps.input("i32", 0)
        for name, other in first:
            if isinstance(other, View):
                extras[number := max([0, *extras]) + 1] = other
                total = steps.add(name, "i32", total, steps.input("i32", number))
            else:
                total = steps.add(name, "i32", total, steps.add("const", "i32", literal=other))
        inputs = [total, *(-1 for _ in range(max([0, *extras])))]
        for number, view in self.extras.items():
            inputs[number] = steps.input(view.type, number)
        return Epilogue(steps.finish(steps.inline(self.formula, inputs)), extras)

    def apply(
        self, total: Value, axis: str, valid: Ix, loaded: Mapping[int, Value] | None = None
    ) -> Value:
        lanes, known = total.type.shape[0], {0: total, **(loaded or {})}

        def read(i: int) -> Value:
            return known[i] if i in known else self.extras[i].load(axis, lanes, valid)

        return emit_formula(self.formula, read, lanes)
