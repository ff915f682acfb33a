"""Layer tables, as people and spreadsheets save them."""

import csv
import io
import re
import warnings
from decimal import Decimal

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


def parse_table(text: str, name: str) -> list[Layer]:
    if sum(bool(line.strip(" ,;\t|")) for line in text.splitlines()) > MOST_TABLE_LAYERS:
        raise InputError(f"{name}: it has more than the limit of {MOST_TABLE_LAYERS:,} rows")
    try:
        rows, start = _find_header(text, name)
    except csv.Error as error:
        raise InputError(f"{name}: {error}") from None
    line, titles = rows[start]
    header = [_column(title) for title in titles]
    if twice := next((column for column in header if column and header.count(column) > 1), None):
        raise InputError(f"{name}:{line}: two columns give the {twice}")
    if unknown := [
        t.strip() for t, column in zip(titles, header, strict=True) if t.strip() and not column
    ]:
        warnings.warn(f"{name}:{line}: ignoring the columns {', '.join(unknown)}", stacklevel=1)
    layers: list[Layer] = []
    for line, row in rows[start + 1 :]:
        is_blank = not any(cell.strip() for cell in row) or row[0].lstrip().startswith("#")
        if is_blank or list(map(_column, row)) == header:
            continue
        if layers and _TOTAL.fullmatch(row[0].strip()):
            warnings.warn(f"{name}:{line}: ignoring the row of totals", stacklevel=1)
            continue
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


def _find_header(text: str, name: str) -> tuple[list[tuple[int, list[str]]], int]:
    """The separator and the row that give the most known columns. Titles may stand above it."""
    readings = []
    for separator in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        rows = [(reader.line_num, row) for row in reader]
        readings += [
            (set(filter(None, map(_column, row))), rows, i) for i, (_, row) in enumerate(rows[:50])
        ]
    found, rows, start = max(readings, key=lambda reading: len(reading[0]), default=(set(), [], 0))
    if missing := [column for column in _REQUIRED if column not in found]:
        raise InputError(f"{name}: the header lacks the columns {', '.join(missing)}")
    return rows, start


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
