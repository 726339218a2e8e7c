"""Huge prompts and files of prompts are bounded before they are tokenised."""

import gzip
import os
import tracemalloc
from pathlib import Path

import pytest

import distill
import evaluate
import generate
from config import UserError
from dataio import prompts
from dataio.bpe import Tokenizer
from workshop.evaluation import prompt_sets

from helpers.common import byte_tokenizer, generator_for, reciting
from helpers.data_files import chat_tokenizer


@pytest.mark.parametrize("name", ["big.txt.gz", "big.jsonl.gz"])
@pytest.mark.parametrize(
    ("main", "flag"), [(evaluate.main, "--benchmarks"), (distill.main, "--prompts"), (generate.main, "--prompt-file")]
)
def test_a_file_counts_by_its_unpacked_size(small_checkpoint, name, main, flag):
    Path(name).write_bytes(gzip.compress(b'{"prompt": "') + gzip.compress(b"Once upon " * 100_000) * 300)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match="over (50 MB|2,000,000 characters)"):
            main(["--ckpt", small_checkpoint, flag, name])
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


def test_parquet_counts_by_its_text(monkeypatch):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"prompt": ["Once upon " * 10] * 1001}), "big.parquet")
    monkeypatch.setattr(prompt_sets, "MAX_FILE", 100_000)
    assert os.path.getsize("big.parquet") < 10_000
    with pytest.raises(UserError, match="give fewer"):
        prompt_sets.load_questions("big.parquet", Path())


def test_too_many_short_prompts_are_refused(monkeypatch):
    monkeypatch.setattr(prompt_sets, "MAX_QUESTIONS", 10)
    Path("many.txt").write_text("a\n" * 11)
    with pytest.raises(UserError, match="10 prompts; give fewer"):
        prompt_sets.load_questions("many.txt", Path())


@pytest.mark.slow
def test_one_huge_prompt_is_counted_as_too_long_without_being_tokenised(small_checkpoint, monkeypatch, capsys):
    def encode(self, text, bos=False, real=Tokenizer.encode):
        assert len(text) <= 2_000_000
        return real(self, text, bos)

    monkeypatch.setattr(Tokenizer, "encode", encode)
    Path("one.txt").write_text("Once upon " * 4_800_000 + "\nHi\n")
    evaluate.main(["--ckpt", small_checkpoint, *"--benchmarks one.txt --engine torch --max-new-tokens 2".split()])
    assert "1 prompt(s) did not fit" in capsys.readouterr().err
    with pytest.raises(UserError, match="give a shorter prompt"):
        generate.main(["--ckpt", small_checkpoint, "--prompt-file", "one.txt"])


def test_a_huge_text_keeps_its_last_whole_characters_and_a_huge_message_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(prompts, "MAX_TOKENISED", 12)
    generator = generator_for(reciting([0], 257), byte_tokenizer())
    meta = generator.stream("那年的冬天").finish()
    assert byte_tokenizer().decode(meta["prompt_ids"]) == "年的冬天" and meta["dropped_tokens"] == 3
    assert "has 15 bytes; reading only its last 12" in capsys.readouterr().err
    with pytest.raises(UserError, match="over 12 bytes; shorten it"):
        prompts.tokenise_prompt([{"role": "user", "content": "那年的冬天"}], chat_tokenizer())
