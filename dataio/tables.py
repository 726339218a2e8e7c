"""The rows of a CSV or TSV file, as a spreadsheet saves it: perhaps under a title, and with any delimiter."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, tee
from pathlib import Path
from typing import NamedTuple

from config import UserError, require

HEAD = 2**18  # characters, within which the header must end
HEAD_ROWS = 16
NUMBER = re.compile(r"[\s.,:/+-]*\d[\d\s.,:/+-]*")
QUOTED = re.compile(r'"[^"]*"')


class Damaged(UserError):
    """The file cannot be read as a data set. The fields that it names tell whether it was meant as one."""

    def __init__(self, message: str, fields: Collection[str] = ()) -> None:
        super().__init__(message)
        self.fields = fields


class Cells(dict[str, str]):
    """A record from a table, where every value is text."""


class Row(NamedTuple):
    cells: list[str]
    delimiter: str
    end: int  # the lines up to its last

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def first_rows(head: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter)
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(Row(cells, delimiter, reader.line_num) for cells in islice(reader, HEAD_ROWS))
    return [row for row in rows if row.width]


def possible_headers(rows: list[Row], columns: Collection[str]) -> Iterator[Row]:
    """A header names one of the columns, and only titles stand above it, which have fewer cells.

    A text may hold a column's name between commas too. So below the top, a header must also have as many cells as most
    of the rows under it, and no number in it if it follows what may be another header.
    """
    known = {name.lower() for name in columns}
    naming = [row for row in rows if any(cell.strip().lower() in known for cell in row.cells)]
    for row in naming:
        above = [other for other in rows if other.end < row.end]
        below = [other for other in rows if other.end > row.end]
        is_regular = 2 * sum(row.width <= len(other.cells) <= len(row.cells) for other in below) > len(below)
        follows_a_header = any(title.width > 1 or title in naming for title in above)
        is_data = follows_a_header and any(NUMBER.fullmatch(cell) for cell in row.cells)
        if not above or (is_regular and not is_data and all(title.width < row.width for title in above)):
            yield row


def find_header(head: str, path: Path, delimiters: str, columns: Collection[str]) -> Row:
    """If none names one of the columns, the widest first row stands for it, so that an error can list its names."""
    require(len(head) < HEAD or "\n" in head, f"{path} has no line break in its first {HEAD:,} characters")
    readings = [first_rows(head, delimiter) for delimiter in delimiters]
    if headers := [header for rows in readings for header in possible_headers(rows, columns)]:
        # The first counts, unless it is a single cell, which may be a title such as "Text".
        return min(headers, key=lambda row: (row.width == 1, row.end, -row.width))
    return max((rows[0] for rows in readings if rows), key=lambda row: row.width, default=Row([], delimiters[0], 0))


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


def may_be_rows(lines: list[str], row: list[str], width: int) -> bool:
    """Most programs write TSV with no quoting. A text that opens with a quote then swallows the rows after it."""
    ends_are_whole = min(lines[0].count("\t"), lines[-1].count("\t")) + 1 >= width
    return (ends_are_whole or len(row) < width) and all(line.rstrip().count("\t") < width for line in lines)


def table_rows(
    head: str, lines: Iterator[str], path: Path, delimiters: str, columns: Collection[str]
) -> Iterator[tuple[str, object]]:
    """`head` is the beginning of the text that `lines` holds whole. A row that has two readings is refused."""
    header = find_header(head, path, delimiters, columns)
    names = column_names(header, path, columns)
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in header.cells[1 : len(names)])  # as in "id, text"
    parsed, written = tee(islice(lines, header.end, None))
    rows = csv.reader(parsed, delimiter=header.delimiter, skipinitialspace=spaced, strict=True)
    remedy = "begin with the header, put each text in quotes, and double the quotes inside it"
    done = 0
    try:
        for row in rows:
            own = list(islice(written, rows.line_num - done))
            done = rows.line_num
            if any(row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            if spaced and any(row) and re.search(f'(^|{header.delimiter} ) +[^\\s"]', QUOTED.sub('"', "".join(own))):
                raise csv.Error("a cell's first spaces may be padding, like the header's, or part of its text")
            if header.delimiter == "\t" and len(own) > 1 and may_be_rows(own, row, len(names)):
                remedy = "save it as CSV or JSON Lines"
                raise csv.Error("a quote joins lines that may each be a row")
            if "".join(row).strip():
                yield f"{path}, line {header.end + done}", Cells(zip(names, row + [""] * len(names), strict=False))
    except csv.Error as error:
        raise Damaged(f"{path}, line {header.end + rows.line_num} is malformed ({error}); {remedy}", names) from None
