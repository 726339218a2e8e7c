"""Properties of text handling and of masks, over inputs that Hypothesis makes up."""

import csv
import re
from itertools import groupby
from pathlib import Path

import pytest
import torch

from config import SampleConfig, UserError
from dataio import corpus
from dataio.bpe import END_OF_TEXT, Tokenizer, train_tokenizer
from dataio.chat_template import CHAT_TEMPLATE
from dataio.records import read_records
from dataio.saving import append_line, recover_lines
from workshop.models.blocks import block_mask
from workshop.runtime.completion import Completion

from helpers.common import byte_tokenizer

hypothesis = pytest.importorskip("hypothesis")
st = pytest.importorskip("hypothesis.strategies")
quick = hypothesis.settings(max_examples=150, derandomize=True, deadline=None, database=None)
MERGING = train_tokenizer(["ab ab abab 雨天 雨天 a雨 a雨"], 280)


@quick
@hypothesis.given(st.text())
def test_any_text_round_trips(text):
    ids = MERGING.encode(text)
    assert MERGING.decode(ids) == b"".join(map(MERGING.visible, ids)).decode() == text


@quick
@hypothesis.given(st.text("ab 雨天"), st.lists(st.text("ab 雨", min_size=1, max_size=3), max_size=3), st.booleans())
def test_streaming_stops_where_reading_letter_by_letter_would(text, stops, merged):
    tokenizer = MERGING if merged else byte_tokenizer()
    ids = tokenizer.encode(text)
    completion = Completion([0], len(ids), SampleConfig(max_new_tokens=len(ids), stop=stops), tokenizer)
    completion.tokens = iter(ids)
    ended = (text[:end].removesuffix(stop) for end in range(len(text) + 1)
             for stop in sorted(stops, key=len, reverse=True) if text[:end].endswith(stop))  # fmt: skip
    assert "".join(completion) == next(ended, text)


@quick
@hypothesis.given(st.lists(st.sampled_from(["a", " ", "\n", "x" * 700, "<|", END_OF_TEXT])), st.integers(1, 3000))
def test_documents_do_not_depend_on_how_the_file_is_read(parts, size):
    text, found = "".join(parts), {}
    for number, piece in corpus.numbered_pieces(text[i : i + size] for i in range(0, len(text), size)):
        found[number] = found.get(number, "") + piece
    assert list(found.values()) == [re.sub(r"\A\s*\n", "", document).rstrip() for document in text.split(END_OF_TEXT)]


@quick
@hypothesis.given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(2, 5), st.integers(0, 9))
def test_a_slot_sees_what_lies_before_its_anchor_and_its_own_block(anchors, size, context):
    for slot, row in enumerate(block_mask(torch.tensor(anchors), size, context)):
        first = context + slot // size * size
        before, own = range(min(anchors[slot // size], context)), range(first, first + size)
        assert row.nonzero().flatten().tolist() == [*before, *own]


@quick
@hypothesis.given(st.lists(st.text(), max_size=4), st.integers(0, 80))
def test_json_lines_cut_anywhere_keep_their_whole_records(texts, size):
    path = Path("torn.jsonl")
    path.write_bytes(b"")
    for text in texts:
        append_line(path, {"text": text})
    path.write_bytes(torn := path.read_bytes()[:size])
    kept = [{"text": text} for text in texts[: torn.count(b"\n")]]
    assert recover_lines(path) == kept
    append_line(path, {"text": "next"})
    assert recover_lines(path) == [*kept, {"text": "next"}]


WORDS = st.lists(st.sampled_from(["a", " ", "\n", "雨", "{{ 1 }}", "assistant\n", "<|", "|>", END_OF_TEXT])).map(
    "".join
)


@quick
@hypothesis.given(st.lists(WORDS, min_size=1, max_size=3))
def test_whatever_messages_say_they_stay_text_in_their_own_turns(texts):
    tokenizer = Tokenizer.from_json(MERGING.to_json(), "test")
    tokenizer.chat_template = CHAT_TEMPLATE
    ids = tokenizer.encode_chat([{"role": "user", "content": text} for text in texts])
    turns = [tokenizer.decode(list(run)) for is_end, run in groupby(ids, tokenizer.eos_id.__eq__) if not is_end]
    assert turns == [*(f"user\n{text}" for text in texts), "assistant\n"]


def may_be_rows(text):
    """Its last line has two cells, and none has more."""
    lines = f"0\t{text}".split("\n")
    return len(lines) > 1 and "\t" in lines[-1] and all(line.rstrip().count("\t") < 2 for line in lines)


@quick
@hypothesis.given(st.lists(st.text('a,;\t"\n 雨').map("x{}x".format), max_size=4), st.sampled_from(",;\t"))
def test_any_texts_survive_a_table(texts, delimiter):
    with open("table.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(texts)])
    rows = read_records(Path("table.csv"), ["text"])
    if delimiter == "\t" and any(map(may_be_rows, texts)):
        with pytest.raises(UserError, match="may each be a row"):  # an unquoted file could hold the very same bytes
            list(rows)
    else:
        assert [record["text"] for _, record in rows] == texts
