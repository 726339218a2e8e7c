"""The records of a data set, from JSON Lines, a JSON array, CSV, TSV or Parquet."""

import csv
import json
import re
import shutil
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from config import UserError, require
from dataio.files import NAME_THE_ENCODING, format_of, open_bytes, open_text
from support.console import need

JSON_LINES = (".jsonl", ".ndjson")
FORMATS = (*JSON_LINES, ".jsonlines", ".ldjson", ".json", ".csv", ".tsv", ".parquet")
MAX_JSON_LINE, MAX_JSON_ARRAY = 250_000_000, 100_000_000  # characters

Records = Iterator[tuple[str, object]]  # each after a "file, line N" for error messages


def read_records(
    path: Path, columns: Collection[str], encoding: str | None = None, remedy: str = NAME_THE_ENCODING
) -> Records:
    """A table's header is known by naming one of `columns`."""
    if (kind := format_of(path)) == ".parquet":
        yield from parquet_rows(path)
        return
    with open_text(path, encoding, remedy) as stream:
        head = stream.read(4096).lstrip()
    # Either suffix is used for either layout. JSON Lines begins with a record that is not spread over lines.
    is_whole = not re.match(r'\{ *"', head) if kind == ".json" else re.match(r"\[\s*\{", head)
    with open_text(path, encoding, remedy) as stream:
        if kind in (".csv", ".tsv"):
            yield from table_rows(stream, path, columns)
        else:
            yield from (json_array if is_whole else json_lines)(stream, path)


def parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)  # joined files keep their BOMs
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error) if text.count("\n") < 2 else error  # which then says where
        raise UserError(f"{where} is not valid JSON: {cause}") from None


def json_lines(stream: IO[str], path: Path) -> Records:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_JSON_LINE), ""), start=1):
        where = f"{path}, line {number}"
        require(len(line) < MAX_JSON_LINE, f"{where} has over {MAX_JSON_LINE:,} characters; split it")
        if not line.isspace():
            yield where, parse_json(line, where)


def json_array(stream: IO[str], path: Path) -> Records:
    text = stream.read(MAX_JSON_ARRAY + 1)
    require(len(text) <= MAX_JSON_ARRAY, f"{path} has over {MAX_JSON_ARRAY:,} characters; convert it to JSON Lines")
    whole = parse_json(text, str(path))
    for number, record in enumerate(whole if isinstance(whole, list) else [whole], start=1):
        yield f"{path}, record {number}", record


def table_rows(stream: IO[str], path: Path, columns: Collection[str]) -> Records:
    """A spreadsheet may put a title above the header, and which delimiter it writes depends on its language."""
    csv.field_size_limit(MAX_JSON_LINE)
    top, spelling = list(islice(stream, 10)) or [""], {name.lower(): name for name in columns}
    headers = [
        (above, delimiter, [spelling.get(cell.strip().lower(), cell) for cell in cells])
        for above, line in enumerate(top)
        for delimiter in ("\t,;" if format_of(path) == ".tsv" else ",;\t")
        for cells in csv.reader([line], delimiter=delimiter)
    ]
    widest = max(headers[:3], key=lambda header: len(header[2]))
    above, delimiter, names = next((header for header in headers if set(header[2]) & set(columns)), widest)
    spaced = f"{delimiter} " in top[above]  # otherwise a space that opens a cell is part of its text
    rows = csv.reader(chain(top[above + 1 :], stream), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for row in (row for row in rows if any(row)):
            if any(row[len(names) :]):
                raise csv.Error("it has more cells than the header")
            yield f"{path}, line {above + 1 + rows.line_num}", dict(zip(names, row + [""] * len(names), strict=False))
    except csv.Error as error:
        remedy = "put each text in quotes, and double the quotes inside it"
        raise UserError(f"{path}, line {above + 1 + rows.line_num} is malformed ({error}); {remedy}") from None


def parquet_rows(path: Path) -> Records:
    parquet = need("pyarrow.parquet", "data", f"reading {path}")
    with open_bytes(path) as stream, TemporaryFile() as unpacked:
        if is_compressed := path.suffix.lower() != ".parquet":  # its index is at the end, so it cannot be streamed
            shutil.copyfileobj(stream, unpacked)
        try:
            file = parquet.ParquetFile(unpacked if is_compressed else stream, buffer_size=2**20, pre_buffer=False)
            for number, row in enumerate((row for rows in file.iter_batches(256) for row in rows.to_pylist()), start=1):
                yield f"{path}, row {number}", row
        except (ValueError, OSError):
            raise UserError(f"{path} is cut short or is not Parquet; download or unpack it again") from None
