"""Reads and writes CSV text, as spreadsheets do."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence

from ..nn._conversion.summary import printable
from . import columns
from .columns import Cells

_DELIMITERS = ",;\t"
_DECLARATION = re.compile(rf'"?sep=([{_DELIMITERS}])"?\s*', re.IGNORECASE)
# A spreadsheet would run a cell that starts with one of these, unless an apostrophe comes first.
_FORMULA = re.compile(r"'* *[=+\-@]")
# Where the comma is the decimal mark, 4096 is shown as 4.096 or 4096,0.
_DECIMAL_COMMA = re.compile(r"([0-9]{1,3}(?:\.[0-9]{3})+|[0-9]+)(?:,0{1,2})?")


def read(text: str) -> Iterator[tuple[int, Cells | ValueError]]:
    """Yields each row's line, with its cells or with what is wrong with it.

    The text has plain line ends. A fault in the header or in the quoting ends the rows.
    """
    lines = text.split("\n")
    first = next((line for line in lines if line.strip(f"{_DELIMITERS} ")), "")
    if declared := _DECLARATION.fullmatch(first):
        lines[lines.index(first)] = ""
    delimiter = declared[1] if declared else max(_DELIMITERS, key=first.count)
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    header: list[str] = []
    while True:
        line = reader.line_num + 1
        try:
            if (row := next(reader, None)) is None:
                return
            row = [cell.strip() for cell in row]
            if any(row) and header:
                yield line, _cells(header, row, delimiter)
            elif any(row):
                header = _header(row)
        except csv.Error as error:
            yield line, ValueError(f"the row is not CSV: {error}")
            return
        except ValueError as error:
            yield line, error
            if not header:
                return


def _header(row: Sequence[str]) -> list[str]:
    names = [re.sub(r"[\s_-]+", "_", cell.lower()) for cell in row]
    for cell, name in zip(row, names, strict=True):
        if name and name not in columns.COLUMNS and name not in columns.RESULTS:
            raise ValueError(
                f"{cell!r:.60} is no column. The first row must name the columns, from: "
                f"{', '.join(columns.COLUMNS)}"
            )
        if name and names.count(name) > 1:
            raise ValueError(f"the header has {name} twice")
    return names


def _cells(header: Sequence[str], row: Sequence[str], delimiter: str) -> Cells:
    cells: Cells = {}
    for index, text in enumerate(row):
        name = header[index] if index < len(header) else ""
        if text and not name:
            raise ValueError(f"column {index + 1} has {text!r:.60}, but no name in the header")
        if not text or name in columns.RESULTS:
            continue
        if name == "name":
            text = text.removeprefix("'") if _FORMULA.match(text) else text
        elif delimiter == ";" and (number := _DECIMAL_COMMA.fullmatch(text)):
            text = number[1].replace(".", "")
        cells[name] = columns.parsed(name, text)
    return cells


def written(rows: Sequence[Mapping[str, object]]) -> str:
    """Returns the rows as text that `read` takes, without the columns that are all blank."""
    every = (*columns.COLUMNS, *columns.RESULTS)
    header = [name for name in every if any(row.get(name) is not None for row in rows)]
    text = io.StringIO()
    csv.writer(text).writerows([header, *([_text(row.get(x)) for x in header] for row in rows)])
    return text.getvalue()


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.6g}"
    text = printable("" if value is None else str(value))
    return f"'{text}" if _FORMULA.match(text) else text
