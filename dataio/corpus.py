"""People's files as a stream of documents, each a conversation or a text in short pieces."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from config import DataConfig, UserError, require
from dataio.bpe import END_OF_TEXT
from dataio.chat_template import Messages
from dataio.files import NAME_THE_ENCODING, begins_as_utf8, format_of, open_text
from dataio.layouts import RecordReader
from dataio.messages import are_messages
from dataio.records import FORMATS, JSON_LINES, read_records
from dataio.tables import Damaged
from support.console import note

PIECE = 2048  # characters; this also bounds the longest "word" that BPE must merge
MAX_CONVERSATION = 1_000_000  # characters
# GPT-2's split never joins a word to the white space after it, so a cut there changes no token.
LAST_WORD_END = re.compile(r".*\S(?=\s)", re.DOTALL)
LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
BINARY = (".parquet", ".zst", ".zstd", ".bz2", ".xz")
REMEDIES = "name one with --text-field, give --question-template and --answer-template, or delete any title above them"

Document = Iterator[str] | Messages


class Reader:
    """Reads some files' documents as often as needed, and counts the records that it skips on the way."""

    def __init__(self, files: list[Path], cfg: DataConfig, strict: bool = True) -> None:
        self.cfg = cfg
        self.records = RecordReader(cfg, strict=strict)
        # One --encoding serves every file, so it is no remedy where some are UTF-8.
        mixed = len(files) > 1 and not cfg.encoding and any(map(begins_as_utf8, files))
        self.remedy = "convert that file to UTF-8, like the others" if mixed else NAME_THE_ENCODING
        self.data_sets = {file for file in files if format_of(file) in (JSON_LINES if cfg.raw else FORMATS)}

        # Among source code, a JSON or CSV file is seldom a data set. It must be one if it is named by itself,
        # is large, or has only a README or a licence beside it.
        named = {os.path.abspath(os.path.expanduser(path)) for path in cfg.data + cfg.valid}
        doubtful = [file for file in sorted(self.data_sets) if format_of(file) in (".json", ".csv", ".tsv")]
        doubtful = [file for file in doubtful if os.path.abspath(file) not in named and file.stat().st_size < 10**7]
        plain = {file for file in doubtful if not self.has_records(file)}
        company = [file for file in files if not file.name.upper().startswith(("README", "LICEN"))]
        if plain and len(plain) < len(company if cfg.text_field == DataConfig.text_field else self.data_sets):
            self.data_sets -= plain
            note(f'read {len(plain)} file(s) with no field "{cfg.text_field}" as plain text, such as {min(plain)}')

        # Such a folder may also hold binary tables of other things. They cannot be read as text, so they are left out.
        if cfg.text_field == DataConfig.text_field:
            has_text = any(file.suffix.lower() not in BINARY and file not in plain for file in company)
        else:  # a field that no data set has is a mistake
            has_text = any(map(self.has_records, sorted(self.data_sets)))
        tables = [file for file in sorted(self.data_sets) if has_text and file.suffix.lower() in BINARY]
        self.left_out = {file for file in tables if os.path.abspath(file) not in named and not self.has_records(file)}
        if self.left_out:
            note(f"skipped {len(self.left_out)} data set(s); to see why, name one in --data: {min(self.left_out)}")
        self.records = RecordReader(cfg, strict=strict)  # those trials are not to be counted

    def has_records(self, path: Path) -> bool:
        try:
            return next(self.contents(path), None) is not None
        except Damaged as error:  # if it is a data set, reading it will say so
            return self.records.would_read(error.fields)
        except UserError:
            return False

    def contents(self, path: Path) -> Iterator[str | Messages]:
        """Each record's text or, if it has none, its conversation."""
        field = self.cfg.text_field
        for where, record in read_records(path, self.records.columns, self.cfg.encoding, self.remedy):
            fields = record if isinstance(record, dict) else {"messages": record} if are_messages(record) else {}
            content = self.records.read(fields, where)
            if content is None:
                raw = "" if format_of(path) in (*JSON_LINES, ".parquet") else ", or add --raw to read it as plain text"
                found = f'no text in a field "{field}" (its fields: {", ".join(fields)[:200] or "none"})'
                raise UserError(f"{where} has {found}; {REMEDIES}{raw}")
            yield content

    def documents(self, path: Path) -> Iterator[Document]:
        if path in self.left_out:
            return
        if path not in self.data_sets:
            with open_text(path, self.cfg.encoding, self.remedy) as stream:
                yield from split_documents(iter(lambda: stream.read(PIECE), ""))
            return
        for content in self.contents(path):
            if isinstance(content, str):
                self.records.skipped["empty record(s)"] += not content or content.isspace()
                yield from split_documents(content[start : start + PIECE] for start in range(0, len(content), PIECE))
            elif content:
                fits = (
                    sum(len(message["content"]) + len(message.get("reasoning_content", "")) for message in content)
                    <= MAX_CONVERSATION
                )
                require(fits, f"{path} has a conversation of over {MAX_CONVERSATION:,} characters; split it")
                yield content


def numbered_pieces(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Cut text into (document number, piece), dropping blank lines around each document."""
    number, text, fresh = 0, "", True
    for chunk in chunks:
        *finished, text = (text + chunk).split(END_OF_TEXT)
        for ending in finished:
            yield number, (LEADING_BLANK_LINES.sub("", ending) if fresh else ending).rstrip()
            number, fresh = number + 1, True
        if fresh:
            text = LEADING_BLANK_LINES.sub("", text)
        while len(text) > PIECE + len(END_OF_TEXT):  # the margin may hold half a separator
            word_end = LAST_WORD_END.match(text, 0, PIECE)
            cut = word_end.end() if word_end else PIECE
            yield number, text[:cut]
            text, fresh = text[cut:], False
    yield number, (LEADING_BLANK_LINES.sub("", text) if fresh else text).rstrip()


def split_documents(chunks: Iterable[str]) -> Iterator[Iterator[str]]:
    pieces = (pair for pair in numbered_pieces(chunks) if pair[1])
    for _, document in groupby(pieces, key=lambda pair: pair[0]):
        yield (piece for _, piece in document)


def pieces_of(document: Document) -> Iterator[str]:
    """A conversation's text is each role and each content, which is all that tells it from another."""
    if not isinstance(document, list):
        return document
    text = "".join(f"{message['role']}\n{message['content']}\n" for message in document)
    return (text[start : start + PIECE] for start in range(0, len(text), PIECE))
