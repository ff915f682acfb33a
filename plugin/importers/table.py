"""Layer tables, as people and spreadsheets save them."""

import csv
import io
import re
import warnings
from collections.abc import Iterator
from itertools import islice

from tilestep.plugin.importers.cells import NUMBER, Cell, layer_of
from tilestep.plugin.importers.columns import REQUIRED, Column, column_of, looks_like_a_parameter
from tilestep.plugin.importers.layers import StatedLayer
from tilestep.schedules.errors import InputError
from tilestep.schedules.limits import MOST_TABLE_LAYERS

_TOTAL = re.compile(r"((grand|sub) ?)?totals?:?", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"#\s*([0-9].*)?", re.DOTALL)
_SPREADSHEET_ERROR = re.compile(r"#(N/A|[A-Z/0]+[!?]|#+)")
_MOST_TITLE_ROWS = 50


def parse_table(text: str, name: str) -> list[StatedLayer]:
    try:
        return _read_layers(text, name)
    except csv.Error as error:
        raise InputError(f"{name}: {error}") from None


def _read_layers(text: str, name: str) -> list[StatedLayer]:
    separator, start = _find_header(text, name)
    rows = islice(_rows(text, separator), start, None)
    line, titles = next(rows)
    titles = [title.strip() for title in titles]
    header = _read_header(titles, f"{name}:{line}")
    layers: list[StatedLayer] = []
    for line, row in rows:
        if list(map(column_of, row)) == header:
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
                counts = f"it has {len(row)} cells and the header has {len(header)}"
                raise ValueError(f"{counts}; put a cell that holds {separator!r} in quotes")
            cells = [
                Cell(column, title, text.strip())
                for column, title, text in zip(header, titles, row, strict=False)
                if column and text.strip()
            ]
            layers.append(layer_of(cells, f"layer{len(layers) + 1}"))
        except ValueError as error:
            raise InputError(f"{name}:{line}: {error}") from None
    if not layers:
        raise InputError(f"{name}: the table has no layers")
    return layers


def _read_header(titles: list[str], place: str) -> list[Column | None]:
    header = list(map(column_of, titles))
    if twice := next((column for column in header if column and header.count(column) > 1), None):
        raise InputError(f"{place}: two columns give the {twice}")
    unknown = [title for title, column in zip(titles, header, strict=True) if title and not column]
    if doubtful := next(filter(looks_like_a_parameter, unknown), None):
        raise InputError(
            f"{place}: the column {doubtful!r} looks like a layer's parameter, but is not "
            "understood; remove it, or name it as one of batch, in_channels, out_channels, "
            "height, width, kernel, stride, pad, dilation, groups and count"
        )
    if unknown:
        warnings.warn(f"{place}: ignoring the columns {', '.join(unknown)}", stacklevel=1)
    return header


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that hold anything, each with its line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return ((reader.line_num, row) for row in reader if any(cell.strip() for cell in row))


def _is_comment(row: list[str], header: list[Column | None]) -> bool:
    """It starts with `#`. But so do a layer named `#1`, and a size that reads `#REF!`."""
    first = row[0].strip()
    is_name = header[0] in (Column("name"), None) and _NUMBERED_NAME.fullmatch(first)
    is_cell = (is_name or _SPREADSHEET_ERROR.fullmatch(first)) and _has_sizes(row)
    return first.startswith("#") and not is_cell


def _has_sizes(row: list[str]) -> bool:
    return sum(bool(NUMBER.fullmatch(cell.strip())) for cell in row[1:]) > 1


def _find_header(text: str, name: str) -> tuple[str, int]:
    """The separator and the row that give the most known columns. Titles may stand above it."""
    readings = [
        ({c.parameter for c in map(column_of, row) if c}, row[0].strip()[:1] != "#", each, position)
        for each in ",;\t|"
        for position, (_, row) in enumerate(islice(_rows(text, each), _MOST_TITLE_ROWS))
    ]
    found, _, separator, start = max(
        readings, key=lambda r: (len(r[0]), r[1]), default=(set(), False, "", 0)
    )
    if missing := [title for parameter, title in REQUIRED.items() if parameter not in found]:
        raise InputError(f"{name}: the header lacks the columns {', '.join(missing)}")
    return separator, start
