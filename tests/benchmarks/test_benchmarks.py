"""Each script runs, and the documented commands exist. llama.cpp takes too long to build, so only our side runs."""

import importlib
import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks import long_prompts, many, perplexity, speed, steps
from config import UserError
from dataio import checkpoint

from helpers.common import ODD, ROOT, byte_tokenizer, random_model


@pytest.fixture
def run(capsys):
    """The lines that a script prints about a tiny model."""
    model = random_model(ODD, vocab_size=257, max_seq_len=256, n_layers=1)
    checkpoint.write(checkpoint.pack(model, byte_tokenizer(), "Hello", "nothing"), Path("small.pt"))
    Path("input.txt").write_text("To be, or not to be. " * 13)

    def run(script, flags=""):
        script.main(f"--ckpt small.pt --engine torch --device cpu {flags}".split())
        return capsys.readouterr().out.strip().splitlines()

    return run


def column(table, index):
    return [row.split("|")[index + 1].strip() for row in table[1:] if row.startswith("|")]


def test_speed_has_a_row_for_each_drafter(run):
    table = run(speed, "--draft mtp ngram --num-samples 1 --max-new-tokens 3")
    assert column(table, 0) == ["ours", "ours, mtp", "ours, ngram"]
    assert [bool(length) for length in column(table, 4)] == [False, True, True]


def test_a_race_drops_slow_settings_and_reports_the_best_over_all_prompts():
    calls = []

    def taking(seconds):
        def decode(prompt, sampling):
            calls.append(seconds)
            return speed.Lap(10, 0, seconds)

        return decode

    decoder = {"slow": taking(3), "fast": taking(1), "middling": taking(2)}
    assert speed.race({"peer": decoder}, [None] * 3, speed.SAMPLING) == {"peer": ("fast", speed.Lap(30, 0, 3))}
    assert calls == [3, 1, 2, 1, 2, 1]


def test_perplexity_scores_the_second_half_of_a_window(run):
    (line,) = run(perplexity, "--windows 1")
    model, tokenizer = checkpoint.unpack(checkpoint.read("small.pt"), "small.pt")
    tokens = torch.tensor(tokenizer.encode(Path("input.txt").read_text())[:256])
    losses = F.cross_entropy(model.forward_trunk(tokens[None, :-1])[1][0], tokens[1:], reduction="none")
    assert float(line.removeprefix("ours: ")) == pytest.approx(losses[128:].mean().exp().item(), rel=1e-4)


def test_long_prompts_has_a_row_for_each_length(run):
    assert column(run(long_prompts, "--lengths 32 40"), 0) == ["32", "40"]


def test_many_has_a_row_for_each_number_of_requests(run):
    Path("data/gsm8k").mkdir(parents=True)
    Path("data/gsm8k/test.jsonl").write_text((json.dumps({"question": "1+1?", "answer": "#### 2"}) + "\n") * 2)
    assert column(run(many, "--requests 1 2 --max-new-tokens 4"), 0) == ["1", "2"]


def test_steps_times_passes_and_a_draft(run, monkeypatch):
    monkeypatch.setattr(steps, "memory_rate", lambda device: 2e9)  # which would take a gigabyte
    monkeypatch.setattr(steps, "timeit", lambda job, number: job() or 1.0)  # so slow that it is repeated least
    table = run(steps)
    assert column(table, 0)[-2:] == ["32 token(s)", "MTP draft"] and table[-1].startswith("memory gives 2.0 GB/s")


@pytest.mark.parametrize("flags", ["--llama-type F16", "--llama-draft ngram", "--llama-cpp nowhere"])
def test_llama_cpps_flags_are_refused_without_its_programs(flags, run):
    with pytest.raises(UserError, match="add --llama-cpp|has no llama-quantize"):
        run(speed, flags)


def test_the_measurements_use_only_scripts_and_flags_that_exist(capsys):
    page = (ROOT / "docs/measurements.md").read_text("utf-8")
    commands = re.findall(r"python -m (benchmarks\.\w+)((?:.*\\\n)*.*)", page)
    assert commands
    for name, arguments in commands:
        with pytest.raises(SystemExit):
            importlib.import_module(name).main(["--help"])
        usage = capsys.readouterr().out.partition("\n\n")[0]
        assert set(re.findall(r"--[a-z-]+", arguments)) <= set(re.findall(r"--[a-z-]+", usage)), name
