"""What a convolution computes, whichever op spelled it.

Axes: batch `n`, group `g`, filter `k` and channel `c` (both within a group), output position
`d`, `h`, `w`, and filter tap `q`, `r`, `s`. Lower ranks have extent 1 on the leading axes.
In a problem that is compiled, and not in one that is tuned, sizes may be open: see `sizes.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, log2, prod
from typing import Any, ClassVar, Generic, Literal, Self

import msgspec
import numpy as np
from typing_extensions import TypeVar

from tilestep.schedules.conv import keys
from tilestep.schedules.conv.blocks import Block, axis_of, block_of, offset_of
from tilestep.schedules.cpu.target import Target
from tilestep.schedules.elements import ELEMENTS, is_float, size_of
from tilestep.schedules.evaluate import FOLDED_OPS, evaluate
from tilestep.schedules.formula import Formula, bind_first_input, identity, inputs_of
from tilestep.schedules.sizes import Size, is_at_most, is_open
from tilestep.schedules.workload import Workload

IMAGE_AXES = "ngcdhw"
WEIGHT_AXES = "gkcqrs"
OUTPUT_AXES = "ngkdhw"
SPATIAL_AXES = "dhw"
TAP_OF = {"d": "q", "h": "r", "w": "s"}
# The value that leaves each kind of reduction as it is.
NEUTRAL = {"sum": "0", "max": "-inf", "min": "inf"}

# Of one operand. The reference holds a few copies of it in f64.
MOST_ELEMENTS = 1 << 29
SMALL_WEIGHT = 64  # two of its products with bytes fit 16 bits

Extents = Mapping[str, int]
_PLAIN_F32 = identity("f32")


def dense_strides(extents: Extents, order: str) -> dict[str, int]:
    """Strides of a gapless array whose axes run from outermost to innermost in `order`."""
    return {axis: prod(extents[a] for a in order[i + 1 :]) for i, axis in enumerate(order)}


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b if isinstance(a, Size) else -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Window:
    """How the filter slides along one spatial axis."""

    size: int = 1  # of the input, before padding
    out: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0  # before the first element; what follows the last is implied by `out`
    spread: int = 1  # a transposed convolution sets its inputs this far apart, with zeros between

    @property
    def reach(self) -> int:
        """The length of padded input that is read."""
        return (self.out - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def ends_inside(self) -> bool:
        """Whether it is sure that no padding follows the last input."""
        return is_at_most(self.reach - self.pad, (self.size - 1) * self.spread + 1)

    @property
    def is_padded(self) -> bool:
        return self.pad != 0 or not self.ends_inside

    @property
    def is_open(self) -> bool:
        return is_open(self.size, self.out, self.kernel, self.pad)

    def source(self, position: int, tap: int) -> int | None:
        """The input element under a tap, or None for padding and inserted zeros."""
        index, gap = divmod(position * self.stride + tap * self.dilation - self.pad, self.spread)
        return index if gap == 0 and 0 <= index < self.size else None


@dataclass(frozen=True)
class InnerWindow(Window):
    """Its source vouches that it ends inside the input, which open sizes may not show."""

    @property
    def ends_inside(self) -> bool:
        return True


@dataclass(frozen=True)
class Operand:
    """An element type and a layout: the stride, in elements, of each axis longer than 1.

    One axis may lie in blocks: see `blocks.py`.
    """

    type: str
    layout: tuple[tuple[str, int], ...]

    @staticmethod
    def of(element: str, extents: Extents, strides: Extents) -> "Operand":
        kept = ((key, strides[key]) for key in sorted(strides) if extents.get(axis_of(key), 1) > 1)
        return Operand(element, tuple(pair for pair in kept if pair[1]))

    @staticmethod
    def dense(element: str, extents: Extents, order: str) -> "Operand":
        return Operand.of(element, extents, dense_strides(extents, order))

    @property
    def strides(self) -> dict[str, int]:
        return dict(self.layout)

    @property
    def order(self) -> str:
        """Its axes longer than 1, outermost first."""
        return "".join(sorted(self.strides, key=self.stride, reverse=True))

    def stride(self, axis: str) -> int:
        return self.strides.get(axis, 0)

    @property
    def block(self) -> Block | None:
        return block_of(self.strides)

    def span(self, extents: Extents) -> int:
        """Elements from the first to the last, gaps included."""
        return 1 + offset_of(self.strides, {axis: extent - 1 for axis, extent in extents.items()})


@dataclass(frozen=True)
class Problem:
    """`output = epilogue(combine over taps and channels of widen(image) × widen(weights))`.

    In the three formulas input 0 is the value at hand and input i is `extras[i - 1]`: a bias, an
    init, a residual or a zero point, indexed like the output. Pooling has no weights.
    """

    batch: int
    groups: int
    channels: int
    filters: int
    windows: tuple[Window, Window, Window]
    image: Operand
    weights: Operand | None
    output: Operand
    # Known at compile time, widened, and all finite. Their type may be a narrower one that fits.
    constant_weights: bool = False
    combine: Literal["sum", "max", "min"] = "sum"
    pad_value: str = "0"
    accumulate: bool = False  # the output buffer holds the init, as on memrefs
    widen_image: Formula = _PLAIN_F32
    widen_weights: Formula = _PLAIN_F32
    epilogue: Formula = _PLAIN_F32
    extras: tuple[Operand, ...] = ()
    # Constant bytes within ±SMALL_WEIGHT. It only allows more schedules, so the key leaves it out.
    has_small_weights: bool = False

    kind: ClassVar[str] = "convolution"

    @property
    def compute(self) -> str:
        return self.widen_image[-1].type

    def window(self, axis: str) -> Window:
        return self.windows[SPATIAL_AXES.index(axis)]

    @cached_property
    def extents(self) -> dict[str, int]:
        """The trip count of each of the ten loops."""
        extents = {"n": self.batch, "g": self.groups, "k": self.filters, "c": self.channels}
        for axis, window in zip(SPATIAL_AXES, self.windows, strict=True):
            extents |= {axis: window.out, TAP_OF[axis]: window.kernel}
        return extents

    @property
    def image_extents(self) -> dict[str, int]:
        sizes = {axis: self.window(axis).size for axis in SPATIAL_AXES}
        return {axis: sizes.get(axis, self.extents[axis]) for axis in IMAGE_AXES}

    @property
    def weight_extents(self) -> dict[str, int]:
        return {axis: self.extents[axis] for axis in WEIGHT_AXES}

    @property
    def output_extents(self) -> dict[str, int]:
        return {axis: self.extents[axis] for axis in OUTPUT_AXES}

    @cached_property
    def taps(self) -> int:
        return prod(window.kernel for window in self.windows)

    @cached_property
    def flops(self) -> int:
        """Operations of the plain sum of products, padding included and inserted zeros not."""
        return 2 * prod(self.extents.values()) // prod(w.spread for w in self.windows)

    @property
    def weight_bytes(self) -> int:
        return prod(self.weight_extents.values()) * size_of(self.compute) if self.weights else 0

    @property
    def is_of_bf16(self) -> bool:
        """Whether it sums, in f32, products of a bf16 image and constant bf16 weights."""
        *before, last = self.widen_image
        is_widened = last.op == "arith.extf" and before[last.args[0]].type == "bf16"
        has_weights = self.constant_weights and self.weights and self.weights.type == "bf16"
        return bool(is_widened and has_weights and self.compute == "f32")

    @cached_property
    def may_skip_padding(self) -> bool:
        """Whether leaving out the padded taps changes nothing. It would for `0 × inf`."""
        if inputs_of(self.widen_image) != [0] or not (
            self.weights is None or self.constant_weights
        ):
            return False
        if len(self.widen_image) == 1:
            return float(self.pad_value) == self.neutral
        if not is_float(self.image.type) and not float(self.pad_value).is_integer():
            return False
        return (
            float(evaluate(bind_first_input(self.widen_image, self.pad_value), [])) == self.neutral
        )

    @cached_property
    def neutral(self) -> float:
        """What its reductions start from. No byte is less than the least of them."""
        if (self.combine, self.image.type, inputs_of(self.widen_image)) == ("max", "i8", [0]):
            return float(evaluate(self.widen_image, [np.arange(-128, 128, dtype=np.int8)]).min())
        return float(NEUTRAL[self.combine])

    @cached_property
    def as_matmul(self) -> "Problem | None":
        """The same 1×1 convolution with its pixels in one row, if the layouts allow that."""
        if any(
            w.kernel > 1 or w.stride > 1 or w.size != w.out or w.is_padded for w in self.windows
        ):
            return None
        if any(w.spread > 1 for w in self.windows):
            return None
        flat = self
        for outer in "hdn":
            extents = flat.extents
            operands = (flat.image, flat.output, *flat.extras)
            if extents[outer] == 1:
                continue
            inner = "w" if extents["w"] > 1 else outer
            if any(o.stride(outer) != o.stride(inner) * extents["w"] for o in operands):
                return None if outer == "h" else flat
            merged = {**extents, outer: 1, "w": extents["w"] * extents[outer]}
            image, output, *extras = (
                Operand.of(o.type, merged, o.strides | {"w": o.stride(inner)}) for o in operands
            )
            d, h, w = (Window(merged[axis], merged[axis]) for axis in SPATIAL_AXES)
            flat = replace(
                flat,
                batch=merged["n"],
                windows=(d, h, w),
                image=image,
                output=output,
                extras=tuple(extras),
            )
        return flat

    @cached_property
    def key(self) -> str:
        """Canonical JSON: equal keys mean problems that take the same work."""
        return keys.problem_key(vars(self))

    @property
    def sizes_key(self) -> str:
        """Equal for problems that differ only in layouts, init and epilogue."""
        kind = self.compute, self.combine, self.weights is None, self.constant_weights
        return keys.sizes_key(vars(self), kind)

    @classmethod
    def from_key(cls, key: str) -> Self:
        problem = msgspec.json.decode(key, type=cls)
        if fault := problem.fault:
            raise ValueError(fault)
        return problem

    def unlikeness(self, other: "Problem") -> float:
        def kind(p: Problem) -> object:
            windows = [(w.kernel, w.stride, w.dilation, w.spread) for w in p.windows]
            return windows, p.compute, not p.weights, p.constant_weights, p.image.stride("w") == 1

        if kind(self) != kind(other) or self.sizes_key == other.sizes_key:
            return inf
        # The batch only adds an outer loop.
        return sum(
            abs(log2(n / other.extents[axis])) / (1 + 3 * (axis == "n"))
            for axis, n in self.extents.items()
        )

    @property
    def bench_elements(self) -> int:
        return self.weight_bytes // 12 + prod(self.output_extents.values())

    @property
    def operands(self) -> list[tuple[Operand, Extents]]:
        """The image, any weights, the output and the extras, each with its extents."""
        weights = [(self.weights, self.weight_extents)] if self.weights else []
        written = ((operand, self.output_extents) for operand in (self.output, *self.extras))
        return [(self.image, self.image_extents), *weights, *written]

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def is_matrix_product(self) -> bool:
        """Whether it has rows, in one batch or several, and no window that slides over them."""
        *outer, rows = self.windows
        is_plain = outer == [Window()] * 2 and rows == Window(rows.size, rows.size)
        return is_plain and self.weights is not None and self.channels * self.filters > 1

    def __str__(self) -> str:
        words = self._product_words() if self.is_matrix_product else self._window_words()
        return " ".join(words + [self.image.type] * (self.image.type != "f32"))

    @property
    def fault(self) -> str | None:
        """Why one that was read from a file cannot be what tilestep wrote."""
        formulas = self.widen_image, self.widen_weights, self.epilogue
        steps = [(position, step) for each in formulas for position, step in enumerate(each)]
        sizes = [*self.extents.values()]
        sizes += [n for w in self.windows for n in (w.size, w.stride, w.dilation, w.spread)]
        extents = self.image_extents, self.weight_extents, self.output_extents
        if min(sizes) < 1 or max(*sizes, *(prod(x.values()) for x in extents)) > MOST_ELEMENTS:
            return "its sizes are out of range"
        if not all(formulas) or any(not 0 <= arg < at for at, s in steps for arg in s.args):
            return "a formula is empty, or reads a step that it lacks"
        if not {x.type for x, _ in self.operands}.union(s.type for _, s in steps) <= {*ELEMENTS}:
            return "it has an unknown element type"
        if not {step.op for _, step in steps} <= {"input", "const", *FOLDED_OPS}:
            return "a formula has an unknown op"
        if any(axis not in set(axes) for x, axes in self.operands for axis in x.strides):
            return "a layout names an unknown axis"
        return None

    def _product_words(self) -> list[str]:
        """A batch that shares its weights is only more rows."""
        rows, depth = self.batch * self.windows[2].size, self.channels
        words = [f"matmul {rows}x{depth} by {depth}x{self.filters}"]
        return words + [f"batch {self.groups}"] * (self.groups > 1)

    def _window_words(self) -> list[str]:
        used = [w for w in self.windows if w != Window()] or [Window()]

        def along(field: str) -> str:
            return "x".join(str(getattr(window, field)) for window in used)

        kind = "conv" if self.weights else f"{self.combine}pool"
        words = [
            f"{kind} {along('kernel')}",
            f"{self.groups * self.channels}->{self.groups * self.filters}",
            f"at {along('size')}",
        ]
        for field in ("stride", "dilation", "spread"):
            if (largest := max(getattr(window, field) for window in used)) > 1:
                words.append(f"{field} {largest}")
        if self.groups > 1 and self.weights:
            words.append("depthwise" if self.channels == 1 else f"groups {self.groups}")
        if self.batch > 1:
            words.append(f"batch {self.batch}")
        return words


_Workload = TypeVar("_Workload", bound=Workload, default=Problem, covariant=True)


@dataclass(frozen=True)
class Task(Generic[_Workload]):
    """A workload, by default a convolution, and the conditions under which it will run."""

    problem: _Workload
    target: Target
    threads: int = 1
    cold: bool = False  # the network's other layers will have pushed the weights out of the cache


# For code that passes a task on, whatever its workload is.
AnyTask = Task[Any]


def task_in_network(problem: Problem, all_weight_bytes: int, target: Target, threads: int) -> Task:
    # Transformed weights are a few times larger, and the cache also holds activations.
    is_evicted = 3 * (all_weight_bytes - problem.weight_bytes) > target.l3
    return Task(problem, target, threads, is_evicted and problem.constant_weights)
