"""Layer tables, as people and spreadsheets save them."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice

from tilestep.plugin.importers.layers import Layer, window_of
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_TABLE_LAYERS

_REQUIRED = ("in_channels", "out_channels", "height", "kernel")
_DEFAULTS = {"batch": 1, "stride": 1, "pad": 0, "dilation": 1, "groups": 1, "count": 1}
_COLUMNS = {name.replace("_", ""): name for name in (*_REQUIRED, *_DEFAULTS, "name", "width")}
_COLUMNS |= {"size": "height", "kernelsize": "kernel", "padding": "pad", "strides": "stride"}
_COLUMNS |= {"batchsize": "batch", "group": "groups", "layer": "name"}
# A spreadsheet may add an exponent, or zero decimals. Three of those could be thousands.
_NUMBER = re.compile(r"\+?([0-9]{1,12}([.,]0{1,2})?|[0-9]([.,][0-9]+)?[eE]\+?0?[0-9])")
_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"#\s*([0-9].*)?", re.DOTALL)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+)")
_MOST_TITLE_ROWS = 50


def parse_table(text: str, name: str) -> list[Layer]:
    try:
        return _read_layers(text, name)
    except csv.Error as error:
        raise InputError(f"{name}: {error}") from None


def _read_layers(text: str, name: str) -> list[Layer]:
    separator, start = _find_header(text, name)
    rows = islice(_rows(text, separator), start, None)
    line, titles = next(rows)
    header = [_column(title) for title in titles]
    if twice := next((column for column in header if column and header.count(column) > 1), None):
        raise InputError(f"{name}:{line}: two columns give the {twice}")
    if unknown := [
        t.strip() for t, column in zip(titles, header, strict=True) if t.strip() and not column
    ]:
        warnings.warn(f"{name}:{line}: ignoring the columns {', '.join(unknown)}", stacklevel=1)
    layers: list[Layer] = []
    for line, row in rows:
        if list(map(_column, row)) == header:
            continue
        if _is_comment(row, header):
            if _has_sizes(row):
                message = f"ignoring the row {row[0].strip()!r}, as its # makes it a comment"
                warnings.warn(f"{name}:{line}: {message}", stacklevel=1)
            continue
        if layers and _TOTAL.fullmatch(row[0].strip()):
            warnings.warn(f"{name}:{line}: ignoring the row of totals", stacklevel=1)
            continue
        if len(layers) == MOST_TABLE_LAYERS:
            raise InputError(f"{name}: it has more than the limit of {MOST_TABLE_LAYERS:,} layers")
        try:
            if any(cell.strip() for cell in row[len(header) :]):
                raise ValueError(f"it has {len(row)} cells and the header has {len(header)}")
            cells = {
                c: cell.strip() for c, cell in zip(header, row, strict=False) if c and cell.strip()
            }
            layers.append(_layer(cells, f"layer{len(layers) + 1}"))
        except ValueError as error:
            raise InputError(f"{name}:{line}: {error}") from None
    if not layers:
        raise InputError(f"{name}: the table has no layers")
    return layers


def _column(title: str) -> str | None:
    return _COLUMNS.get(re.sub(r"[\s_-]", "", title.lower()))


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, each with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader if any(cell.strip() for cell in row))


def _is_comment(row: list[str], header: list[str | None]) -> bool:
    """It starts with `#`. But so do a layer named `#1`, and a size that reads `#REF!`."""
    first = row[0].strip()
    is_name = header[0] in ("name", None) and _NUMBERED_NAME.fullmatch(first)
    is_cell = (is_name or _SPREADSHEET_ERROR.fullmatch(first)) and _has_sizes(row)
    return first.startswith("#") and not is_cell


def _has_sizes(row: list[str]) -> bool:
    return sum(bool(_NUMBER.fullmatch(cell.strip())) for cell in row[1:]) > 1


def _find_header(text: str, name: str) -> tuple[str, int]:
    """The separator and the row that give the most known columns. Titles may stand above it."""
    readings = [
        (set(filter(None, map(_column, row))), separator, position)
        for separator in ",;\t|"
        for position, (_, row) in enumerate(islice(_rows(text, separator), _MOST_TITLE_ROWS))
    ]
    found, separator, start = max(readings, key=lambda r: len(r[0]), default=(set(), "", 0))
    if missing := [column for column in _REQUIRED if column not in found]:
        raise InputError(f"{name}: the header lacks the columns {', '.join(missing)}")
    return separator, start


def _layer(cells: dict[str, str], fallback_name: str) -> Layer:
    numbers = dict(_DEFAULTS)
    for column, cell in cells.items():
        if column != "name":
            number = Decimal(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
            if number is None or number % 1:
                raise ValueError(f"{column} is {cell!r}; write a whole number, without separators")
            numbers[column] = int(number)
    if missing := [column for column in _REQUIRED if column not in numbers]:
        raise ValueError(f"it gives no {', '.join(missing)}")
    window = [numbers[column] for column in ("kernel", "stride", "pad", "dilation")]
    sizes = numbers["height"], numbers.get("width", numbers["height"])
    return Layer(
        cells.get("name", fallback_name),
        numbers["batch"],
        numbers["groups"],
        numbers["in_channels"],
        numbers["out_channels"],
        tuple(window_of(size, *window) for size in sizes),
        numbers["count"],
    )
