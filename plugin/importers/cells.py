"""The layer that one row of a table describes. What is wrong or ambiguous raises ValueError."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal

from tilestep.plugin.importers.columns import FIXED, REQUIRED, SIDES, Column
from tilestep.plugin.importers.layers import StatedLayer, window_of
from tilestep.schedules.conv.problem import Window, ceil_div

# A spreadsheet may add an exponent, or zero decimals. Three of those could be thousands.
NUMBER = re.compile(r"\+?([0-9]{1,12}([.,]0{1,2})?|[0-9]([.,][0-9]+)?[eE]\+?0?[0-9])")
_ITEM = r"(?:0|[1-9][0-9]{0,11})"
_LIST = re.compile(rf"{_ITEM}(?:(?:\s*[,;x×*]\s*|\s+){_ITEM})+", re.IGNORECASE)
_THOUSANDS = re.compile(r"[0-9]{1,2}[,\s][0-9]{3}")
_PAIR = rf"\s*[(\[]\s*({_ITEM})\s*,\s*({_ITEM})\s*[)\]]\s*"
_PAIR_OF_PAIRS = re.compile(rf"{_PAIR},{_PAIR}")
_CONVOLUTION = re.compile(
    r"(?P<depthwise>depthwise|dw)?(pointwise|pw|grouped|dilated|standard)?(conv(olution)?(2d)?)?"
    r"(?P<after>depthwise|dw)?([0-9]+x[0-9]+)?"
)
_AXES_OF = {"": ("h", "w"), "h": ("h",), "w": ("w",)}
_SIDES_OF = {"": SIDES, "h": SIDES[::2], "w": SIDES[1::2]} | {side: (side,) for side in SIDES}


@dataclass(frozen=True)
class Cell:
    column: Column
    title: str
    text: str

    @property
    def word(self) -> str:
        return re.sub(r"[\W_]", "", self.text.lower())

    def refusal(self, remedy: str) -> ValueError:
        return ValueError(f"{self.title} is {self.text!r}; {remedy}")

    def number(self) -> int:
        text = self.text.replace(",", ".")
        if not NUMBER.fullmatch(text) or Decimal(text) % 1:
            raise self.refusal("write a whole number, without separators")
        return int(Decimal(text))

    def numbers(self) -> list[int]:
        """One, or a list such as `3x3`, `1,1,1,1` or `(1, 1)`."""
        is_bracketed = self.text[0] + self.text[-1] in ("()", "[]")
        inner = self.text[1:-1].strip() if is_bracketed else self.text
        if self.column.part or NUMBER.fullmatch(self.text):
            return [self.number()]
        if pairs := _PAIR_OF_PAIRS.fullmatch(inner):  # before and after, for each axis
            return [int(pairs[i]) for i in (1, 3, 2, 4)]
        if not _LIST.fullmatch(inner) or _THOUSANDS.fullmatch(self.text):
            raise self.refusal("write a whole number, or the height's and the width's as in 3x1")
        return [int(item) for item in re.findall("[0-9]+", inner)]


def layer_of(row: Sequence[Cell], fallback_name: str) -> StatedLayer:
    """`row` has the cells that are not empty."""
    whole = {cell.column.parameter: cell for cell in row}
    if missing := [title for parameter, title in REQUIRED.items() if parameter not in whole]:
        raise ValueError(f"it gives no {', '.join(missing)}")
    for parameter, only in FIXED.items():
        if parameter in whole and not re.fullmatch(only, whole[parameter].word):
            raise whole[parameter].refusal("a table's layers are plain f32 convolutions")
    batch, groups, channels, filters, count = (
        whole[parameter].number() if parameter in whole else 1
        for parameter in ("batch", "groups", "in_channels", "out_channels", "count")
    )
    if "type" in whole:
        _check_type(whole["type"], is_depthwise=groups == channels)
    name = whole["name"].text if "name" in whole else fallback_name
    has_decimal_commas = "," in whole["in_channels"].text
    return StatedLayer(
        name, batch, groups, channels, filters, _windows(row, has_decimal_commas), count
    )


def _check_type(cell: Cell, *, is_depthwise: bool) -> None:
    if not (found := _CONVOLUTION.fullmatch(cell.word)):
        raise cell.refusal("a table's layers are 2-d convolutions, of the type conv")
    if (found["depthwise"] or found["after"]) and not is_depthwise:
        raise cell.refusal("give it as many groups as in_channels")


def _windows(row: Sequence[Cell], has_decimal_commas: bool) -> tuple[Window, ...]:
    sizes, kernels, strides, dilations, outputs = (
        _by_axis(parameter, [cell for cell in row if cell.column.parameter == parameter])
        for parameter in ("size", "kernel", "stride", "dilation", "output")
    )
    axes = list(zip(sizes, kernels, strides or (1, 1), dilations or (1, 1), strict=True))
    bare = [window_of(size, kernel, stride, 0, dilation) for size, kernel, stride, dilation in axes]
    given = (
        (cell, side, number)
        for cell in row
        if cell.column.parameter in ("pad", "auto_pad") and cell.word != "notset"
        for side, number in _padding(cell, bare, has_decimal_commas).items()
    )
    pads = _complete("pad", _agreed(given), SIDES) or [0] * 4
    windows = tuple(
        window_of(w.size, w.kernel, w.stride, pads[i], w.dilation, after=pads[2 + i])
        for i, w in enumerate(bare)
    )
    if outputs and outputs != (made := [window.out for window in windows]):
        raise ValueError(
            "its output is given as {}x{}, but its other sizes make {}x{}".format(*outputs, *made)
        )
    return windows


def _by_axis(parameter: str, cells: Sequence[Cell]) -> list[int]:
    """For the height and the width, or empty if no cell gives it."""
    is_extent, given = parameter in ("size", "output"), list[tuple[Cell, str, int]]()
    for cell in cells:
        numbers, axes = cell.numbers(), _AXES_OF[cell.column.part]
        if len(numbers) > 2:
            raise cell.refusal("write one number, or two for the height and the width")
        if len(numbers) == 1:
            numbers *= 1 if is_extent else 2
        given += [(cell, axis, number) for axis, number in zip(axes, numbers, strict=False)]
    values = _agreed(given)
    if is_extent and "h" in values:
        values.setdefault("w", values["h"])
    return _complete(parameter, values, _AXES_OF[""])


def _padding(cell: Cell, windows: Sequence[Window], has_decimal_commas: bool) -> dict[str, int]:
    """By side."""
    if cell.word == "valid":
        numbers = [0]
    elif cell.word in ("same", "sameupper", "samelower"):
        numbers = _same(windows, more_before=cell.word == "samelower")
    elif cell.text[0].isalpha() or cell.column.parameter == "auto_pad":
        raise cell.refusal("write numbers, same, same_upper, same_lower or valid")
    else:
        numbers = cell.numbers()
        could_be_pair = not cell.column.part and re.fullmatch("[1-9][0-9]*,0", cell.text)
        if could_be_pair and not has_decimal_commas:
            raise cell.refusal(f"write {numbers[0]} for all sides, or ({numbers[0]}, 0) by axis")
        if len(numbers) not in (1, 2, 4):
            raise cell.refusal("write one number, two for the axes, or four for the sides")
        # Frameworks order the four sides differently, and only ONNX calls them `pads`.
        has_order = cell.title.lower() == "pads" or _PAIR_OF_PAIRS.search(cell.text)
        if len(numbers) == 4 and len(set(numbers)) > 1 and not has_order:
            raise cell.refusal(f"name the column pads if the order is {', '.join(SIDES)}")
    sides = dict(zip(SIDES, numbers * 4, strict=False))
    return {side: sides[side] for side in _SIDES_OF[cell.column.part]}


def _same(windows: Sequence[Window], *, more_before: bool) -> list[int]:
    """The padding that gives one output for each stride."""
    totals = [
        max(0, (ceil_div(w.size, w.stride) - w.out) * w.stride + w.reach - w.size) for w in windows
    ]
    before = [(total + more_before) // 2 for total in totals]
    return before + [total - first for total, first in zip(totals, before, strict=True)]


def _agreed(given: Iterable[tuple[Cell, str, int]]) -> dict[str, int]:
    first: dict[str, tuple[Cell, int]] = {}
    for cell, part, number in given:
        earlier, its = first.setdefault(part, (cell, number))
        if its != number:
            raise cell.refusal(f"but {earlier.title} is {earlier.text!r}")
    return {part: number for part, (_, number) in first.items()}


def _complete(parameter: str, values: dict[str, int], parts: Sequence[str]) -> list[int]:
    if values and (missing := [str(Column(parameter, p)) for p in parts if p not in values]):
        raise ValueError(f"it gives no {', '.join(missing)}")
    return [values[part] for part in parts if values]
