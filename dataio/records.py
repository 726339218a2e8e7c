"""The records of a data set, from JSON Lines, a JSON array, CSV, TSV or Parquet."""

import csv
import io
import json
import math
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from config import UserError, require
from dataio.files import NAME_THE_ENCODING, format_of, open_bytes, open_text
from dataio.messages import are_messages
from dataio.tables import HEAD, Damaged, table_rows
from support.console import need

JSON_LINES = (".jsonl", ".ndjson")
FORMATS = (*JSON_LINES, ".jsonlines", ".ldjson", ".json", ".csv", ".tsv", ".parquet")
MAX_LINE = 250_000_000  # characters
MAX_JSON_ARRAY = 100_000_000
AS_LINES = "convert it to JSON Lines"
AS_ROWS = 'save it with a record for each row, as pandas does with to_json(orient="records")'
UNREAD = "(not read)"

Records = Iterator[tuple[str, object]]  # each after a "file, line N" for error messages


def read_records(
    path: Path, columns: Collection[str], encoding: str | None = None, remedy: str = NAME_THE_ENCODING
) -> Records:
    """`columns` are the fields that will be used. A table's header is known by naming one of them."""
    kind = format_of(path)
    if kind == ".parquet":
        yield from parquet_rows(path, columns)
        return
    is_table = kind in (".csv", ".tsv")
    with open_text(path, encoding, remedy) as stream:
        head = stream.read(HEAD if is_table else 4096)
    with open_text(path, encoding, remedy) as stream:
        if is_table:
            csv.field_size_limit(MAX_LINE)
            delimiters = "\t,;" if kind == ".tsv" else ",;\t"
            yield from table_rows(head, bounded_lines(stream, path), path, delimiters, columns)
            return
        try:
            yield from json_records(bounded_lines(stream, path), path, columns)
        except Damaged:
            raise
        except UserError as error:
            begins_with_a_record = re.match(r'\s*(\[[\s\[]*\{|\{ *")', head)
            raise Damaged(str(error), re.findall(r'"([^"]+)"\s*:', head) if begins_with_a_record else ()) from None


def bounded_lines(stream: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_LINE), ""), start=1):
        if len(line) >= MAX_LINE:
            raise UserError(f"{path}, line {number} has over {MAX_LINE:,} characters; split it, or {AS_LINES}")
        yield line


def parse_json(text: str, where: str) -> object:
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)  # joined files keep their BOMs
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error) if text.count("\n") < 2 else error  # which then says where
        raise UserError(f"{where} is not valid JSON: {cause}") from None


def unpacked(value: object) -> object:
    """In a table's cell, a list is its JSON. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(UserError):
            return parse_json(value, "")
    return value


def is_empty(value: object) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or value in ("", [], {}) or (isinstance(value, float) and math.isnan(value))


def as_text(value: object) -> str:
    """A spreadsheet's 42 and JSON's 42 are the same text. A list or an object is its JSON."""
    if is_empty(value):
        return ""
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    # JSON can spell half of a surrogate pair, which is no character.
    return re.sub("[\ud800-\udfff]", "\ufffd", text).replace("\r\n", "\n").replace("\r", "\n")


def json_records(lines: Iterator[str], path: Path, columns: Collection[str]) -> Records:
    """Either suffix is used for either layout. Only in JSON Lines does one value follow another with no comma."""
    ahead, lines = tee(lines)
    first, second = islice(chain(filter(None, map(str.strip, ahead)), ["", ""]), 2)
    del ahead  # or it would keep every line
    is_lines = first.endswith(("}", "]", '"')) and second[:1] not in ",:]}"
    if first and not is_lines and (format_of(path) == ".json" or re.match(r"\[\s*[\[{]", first + second)):
        text = io.StringIO()
        for line in lines:
            text.write(line)
            require(text.tell() <= MAX_JSON_ARRAY, f"{path} has over {MAX_JSON_ARRAY:,} characters; {AS_LINES}")
        whole: Any = parse_json(text.getvalue(), str(path))
        is_one = not isinstance(whole, list) or (whole and are_messages(whole) and whole[0].keys().isdisjoint(columns))
        for number, record in enumerate([only_record(whole, path)] if is_one else whole, start=1):
            yield f"{path}, record {number}", record
        return
    for number, line in enumerate(lines, start=1):
        where = f"{path}, line {number}"
        if not line.isspace():
            yield where, parse_json(line, where) if second else only_record(parse_json(line, where), path)


def only_record(record: object, path: Path) -> object:
    """Where a file's one record holds nothing but lists or objects, each may be a column, as pandas writes them."""
    if isinstance(record, dict) and "turns" not in record:
        holds_messages = any(are_messages(value) or are_messages([value]) for value in record.values())
        lengths = {len(value) if isinstance(value, list | dict) else 0 for value in record.values()}
        if len(lengths) == 1 and 0 not in lengths and not holds_messages:
            raise Damaged(f"{path} may be a table stored by columns; {AS_ROWS}", record)
    return record


def parquet_rows(path: Path, columns: Collection[str]) -> Records:
    """Other columns are not read, as one may be huge or hold what Python cannot. A record has only their shapes."""
    parquet = need("pyarrow.parquet", "data", f"reading {path}")
    with open_bytes(path) as stream, TemporaryFile() as copy:
        if is_compressed := path.suffix.lower() != ".parquet":  # its index is at the end, so it cannot be streamed
            shutil.copyfileobj(stream, copy)
        try:
            file = parquet.ParquetFile(copy if is_compressed else stream, buffer_size=2**20, pre_buffer=False)
            names = {each.name: [UNREAD] if each.type.num_fields else UNREAD for each in file.schema_arrow}
            batches = file.iter_batches(256, columns=[name for name in names if name in columns])
            for number, row in enumerate((row for rows in batches for row in rows.to_pylist()), start=1):
                yield f"{path}, row {number}", names | row
        except (ValueError, OSError, OverflowError):
            raise UserError(f"{path} is cut short or is not Parquet; download or unpack it again") from None
