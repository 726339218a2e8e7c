"""The rows of a CSV or TSV file, as a spreadsheet saves it: perhaps under a title, and with any delimiter."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from config import UserError, require

HEAD = 2**18  # characters, within which the header must end
HEAD_ROWS = 16
NUMBER = re.compile(r"[\d\s.,:/+-]*\d[\d\s.,:/+-]*")


class Damaged(UserError):
    """The file cannot be read as a data set. The fields that it names tell whether it was meant as one."""

    def __init__(self, message: str, fields: Collection[str] = ()) -> None:
        super().__init__(message)
        self.fields = fields


class Row(NamedTuple):
    cells: list[str]
    delimiter: str
    end: int  # the lines up to its last

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def names_any(self, columns: Collection[str]) -> bool:
        return not {cell.strip().lower() for cell in self.cells}.isdisjoint(name.lower() for name in columns)


def first_rows(head: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter)
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(Row(cells, delimiter, reader.line_num) for cells in islice(reader, HEAD_ROWS))
    return rows


def possible_headers(rows: list[Row], columns: Collection[str]) -> Iterator[Row]:
    """A header names one of the columns, and only titles stand above it, which have fewer cells.

    A text may hold a column's name between commas too. So below the top, a header must also have as many cells as most
    of the rows under it, and no number in it if it follows what may be another header.
    """
    rows = [row for row in rows if row.width]
    for number, row in enumerate(rows):
        above = rows[:number]
        below = rows[number + 1 :]
        if not row.names_any(columns) or any(title.width >= row.width for title in above):
            continue
        is_regular = 2 * sum(row.width <= len(other.cells) <= len(row.cells) for other in below) > len(below)
        follows_a_header = any(title.width > 1 or title.names_any(columns) for title in above)
        is_data = follows_a_header and any(NUMBER.fullmatch(cell) for cell in row.cells)
        if not above or (is_regular and not is_data):
            yield row


def find_header(head: str, path: Path, delimiters: str, columns: Collection[str]) -> Row:
    """If none names one of the columns, the widest row stands for it, so that an error can list its names."""
    require(len(head) < HEAD or "\n" in head, f"{path} has no line break in its first {HEAD:,} characters")
    readings = [first_rows(head, delimiter) for delimiter in delimiters]
    if headers := [header for rows in readings for header in possible_headers(rows, columns)]:
        # The first counts, unless it is a single cell, which may be a title such as "Text".
        return min(headers, key=lambda row: (row.width == 1, row.end, -row.width))
    tops = [row for rows in readings for row in [row for row in rows if row.width][:1]]
    header = max(tops, key=lambda row: row.width, default=Row([], delimiters[0], 0))
    for row in readings[delimiters.index(header.delimiter)]:
        if row.names_any(columns):
            first = ", ".join(cell.strip() for cell in header.cells)[:200]
            remedy = f"name one with --text-field or, if line {row.end} is the header, delete the lines above it"
            raise UserError(f"{path} has no column that is known (its fields: {first}); {remedy}")
    return header


def column_names(header: Row, path: Path, columns: Collection[str]) -> list[str]:
    """A column may be written in another case, unless some column has just the name."""
    cells = [cell.strip() for cell in header.cells]
    while cells and not cells[-1]:
        cells.pop()
    spelling = {name.lower(): name for name in reversed(list(columns)) if name not in cells}
    names = [cell if cell in columns else spelling.get(cell.lower(), cell) for cell in cells]
    for name in columns:
        require(names.count(name) < 2, f'{path} has {names.count(name)} columns named "{name}"; rename all but one')
    return names


def may_be_several(row: list[str]) -> bool:
    """Most programs write TSV with no quoting. A text that opens with a quote then swallows the rows after it."""
    lines = "\t".join(row).split("\n")
    return len(lines) > 1 and all(line and line.count("\t") == len(row) - 1 for line in lines)


def table_rows(
    head: str, lines: Iterator[str], path: Path, delimiters: str, columns: Collection[str]
) -> Iterator[tuple[str, object]]:
    """`head` is the beginning of the text that `lines` holds whole."""
    header = find_header(head, path, delimiters, columns)
    names = column_names(header, path, columns)
    above = list(islice(lines, header.end))
    spaced = bool(above) and f"{header.delimiter} " in above[-1]  # otherwise a cell's first space is part of its text
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    remedy = "put each text in quotes, and double the quotes inside it"
    try:
        for row in filter(any, rows):
            if any(row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            if header.delimiter == "\t" and may_be_several(row):
                remedy = "save it as CSV or JSON Lines"
                raise csv.Error("a quote joins lines that may each be a row")
            yield f"{path}, line {header.end + rows.line_num}", dict(zip(names, row + [""] * len(names), strict=False))
    except csv.Error as error:
        raise Damaged(f"{path}, line {header.end + rows.line_num} is malformed ({error}); {remedy}", names) from None
