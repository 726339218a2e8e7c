"""generate.py and `Generator` as a user meets them."""

import json
import os
import pickle
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from support.cli import Flags, run_script

import pytest
import torch

import generate
from config import PromptConfig, UserError
from dataio import checkpoint
from dataio.bpe import train_tokenizer
from dataio.tokenizer import load_tokenizer
from generate import Generator, load_model
from workshop.engines import launcher
from workshop.terminal import compare

from helpers.common import ENGINES, ODD, ROOT, byte_tokenizer, generator_for, random_model, script


@pytest.fixture
def run(small_checkpoint, capsys):
    def run(*flags):
        generate.main(["--ckpt", small_checkpoint, "--engine", "torch", "--device", "cpu", *flags])
        return capsys.readouterr()

    return run


def test_json_lines_and_text_agree(run):
    flags = ["--spec", "--max-new-tokens", "20", "--num-samples", "2", "--ignore-eos"]
    first, second = map(json.loads, run(*flags, "--json").out.split("\n")[:-1])
    keys = "text ids prompt_ids tokens seconds tok_per_s mode engine rounds drafted accepted accept_rate accept_length"
    assert list(first) == [*keys.split(), "finish_reason"]
    assert first["ids"] != second["ids"] and (first["mode"], first["tokens"]) == ("speculative", 20)
    out, err = run(*flags)
    assert out == f"Hello{first['text']}\nHello{second['text']}\n"
    assert all(
        word in err for word in ("trained on nothing", "torch engine", "tokens/s", "acceptance", "accepted length")
    )


def test_match_prints_what_plain_decoding_prints(run):
    assert run("--seed", "3").out == run("--seed", "3", "--verify", "match").out != run("--seed", "4").out


def test_the_trace_tells_the_rounds_and_changes_nothing(run):
    flags = ["--draft-length", "3", "--json", "--ignore-eos", "--top-k", "0", "--temperature", "3"]
    out, err = run(*flags, "--trace")
    meta, lines = json.loads(out), err.split("\nround 1:")[1].split("\n")
    assert meta["ids"] == json.loads(run(*flags).out)["ids"] and "\x1b" not in err
    assert sum(line.startswith("  accepted") for line in lines) == meta["accepted"] > 0
    assert sum(line.startswith(("  corrected", "  extra")) for line in lines) == meta["rounds"]


def test_the_lossy_rule_warns(run):
    assert "lossy" in run("--verify", "topp").err


def test_only_a_prompt_that_is_too_long_is_shortened(run):
    out, err = run("--prompt", "x" * 62, "--max-new-tokens", "1000000000", "--json")
    assert len(json.loads(out)["prompt_ids"]) == 63 and "warning" not in err
    out, err = run("--prompt", "x" * 200 + "end", "--max-new-tokens", "10", "--json", "--ignore-eos")
    meta = json.loads(out)
    assert load_tokenizer("small.pt").decode(meta["prompt_ids"]) == "x" * 51 + "end"
    assert meta["tokens"] == 10 and "warning" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files(run, encoding):
    Path("p.txt").write_bytes("雨\r\nrain\r\n".encode(encoding))
    assert run("--prompt-file", "p.txt").out == run("--prompt", "雨\nrain").out
    assert run("--prompt", "Sum:", "--prompt-file", "p.txt").out == run("--prompt", "Sum:\n\n雨\nrain").out


def test_a_repeated_prompt_answers_each(run):
    assert run("--prompt", "a", "--prompt", "bc").out == run("--prompt", "a").out + run("--prompt", "bc").out
    assert Flags("", PromptConfig, argv=["--prompt", "text"]).build(PromptConfig) == PromptConfig(prompt="text")
    assert PromptConfig(prompt="text").prompt == "text"


@contextmanager
def piped(data, stays_open=False):
    """The process's own standard input."""
    saved, (reader, writer) = os.dup(0), os.pipe()
    os.dup2(reader, 0)
    os.write(writer, data)
    if not stays_open:
        os.close(writer)
    try:
        yield
    finally:
        os.dup2(saved, 0)
        for descriptor in [saved, reader] + [writer] * stays_open:
            os.close(descriptor)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_prompt_from_standard_input(run, encoding):
    with piped("雨\r\nrain\n".encode(encoding)):
        out, err = run("--prompt-file", "-")
    assert out == run("--prompt", "雨\nrain").out and "hint" not in err
    with piped(b"caf\xe9"), pytest.raises(UserError, match="standard input is not UTF-8"):
        run("--prompt-file", "-")


def test_an_open_pipe_is_mentioned_and_not_waited_for(run):
    with piped(b"unread", stays_open=True):
        out, err = run()
        assert os.read(0, 9) == b"unread"
    assert out.startswith("Hello") and "--prompt-file -" in err


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("controls", [{}, {"repetition_penalty": 1.5, "min_tokens": 9, "temperature": 0.5}])
@pytest.mark.parametrize("how", [{}, {"draft_length": 3}, {"draft": "other", "draft_length": 4, "verify": "block"}])
def test_logprobs_are_the_models_own(engine, controls, how):
    if engine == "fused":
        pytest.importorskip("numba")
    model = random_model(ODD, vocab_size=260)
    generator = generator_for(model, byte_tokenizer(), engine=engine)
    request = {"max_new_tokens": 18, "top_k": 5} | controls | how
    meta, without = (generator.stream("Hi", logprobs=wanted, **request).finish() for wanted in (True, False))
    tokens = torch.tensor([meta["prompt_ids"] + meta["ids"]])
    rows = model.forward_trunk(tokens)[1][0, len(meta["prompt_ids"]) - 1 : -1].log_softmax(-1)
    assert meta["logprobs"] == pytest.approx(rows[range(meta["tokens"]), meta["ids"]].tolist(), abs=1e-4)
    assert meta["ids"] == without["ids"] and "logprobs" not in without


def test_logprobs_on_the_command_line(run):
    out = run("--json", "--logprobs", "--compare", "--max-new-tokens", "9", "--ignore-eos").out
    plain, speculative = map(json.loads, out.split("\n")[:-1])
    assert len(plain["logprobs"]) == 9 and speculative["logprobs"] == pytest.approx(plain["logprobs"], abs=1e-4)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ckpt missing.pt", "does not exist"),
        ("--ckpt checkpoints/best.pt", "does not exist"),
        ("--ckpt cut.pt", "cut short"),
        ("--ckpt code.pt", "no checkpoint"),
        ("--ckpt foreign.pt", "not a DeepSeek-Flash-Mini checkpoint"),
        ("--ckpt newer.pt", "newer"),
        ("--ckpt wider.pt", "do not fit"),
        ("--ckpt .", "holds no"),
        ("--tokenizer other.json", "is not the one"),
        ("--device cuda:99", "not available"),
        ("--device gpu", "unknown"),
        ("--temperature -1", "--temperature"),
        ("--top-p nan", "--top-p"),
        ("--top-k 1.5", "--top-k"),
        ("--max-new-tokens -1", "--max-new-tokens"),
        ("--min-tokens 999", "--min-tokens"),
        ("--draft-length 0", "--draft-length"),
        ("--draft typo", "--draft typo"),
        ("--verify other", "--verify"),
        ("--stop=", "--stop"),
        ("--think-end x", "--think-budget"),
        ("--prompt-file missing.txt", "missing.txt"),
        ("--engine fused --attn naive", "--attn"),
        ("--chat", "chat template"),
        ("--system Hi", "chat template"),
        ("--template-option thinking", "NAME=VALUE"),
        ("--template-option messages=[]", "cannot set messages"),
        ("--logprobs", "add --json"),
        ("--compare --verify block", "leave out --verify"),
        ("--compare --trace", "not both"),
        ("--compare --max-new-tokens 0", "at least 1"),
    ],
)
def test_mistakes_get_one_line(run, capsys, flags, cause):
    contents = checkpoint.read("small.pt")
    Path("cut.pt").write_bytes(Path("small.pt").read_bytes()[:5000])
    Path("code.pt").write_bytes(pickle.dumps(Payload()))
    torch.save({"weight": torch.ones(1)}, "foreign.pt")
    torch.save(contents | {"format_version": 99}, "newer.pt")
    torch.save(contents | {"config": contents["config"] | {"dim": 30}}, "wider.pt")
    Path("other.json").write_text(train_tokenizer(["ab ab"], 258).to_json(), "utf-8")
    with pytest.raises(SystemExit) as stopped:
        run_script(lambda: run(*flags.split()))
    assert cause in stopped.value.code and "\n" not in stopped.value.code
    assert capsys.readouterr() == ("", "") and not Path("ran").exists()


def test_the_python_interface(small_checkpoint, capsys, device):
    model, cfg, contents = load_model(small_checkpoint, device)
    assert cfg.n_mtp == 1 and cfg.from_dict(contents["config"]) == cfg
    generator = Generator(model, load_tokenizer(small_checkpoint), device, max_seq_len=30, attn_impl="naive")
    torch.manual_seed(1)
    text, meta = generator.generate("Hi", speculative=True, stop_on_eos=False)
    assert capsys.readouterr().out == text + "\n" and text == "Hi" + meta["text"]
    assert (meta["tokens"], meta["finish_reason"], meta["engine"]) == (27, "context", "torch")
    assert generator.generate("Hi", speculative=True, stop_on_eos=False)[0] != text
    torch.manual_seed(1)
    assert generator.generate("Hi", speculative=True, stop_on_eos=False)[0] == text


@pytest.mark.parametrize("path", ["naive", "absorb", None])
@pytest.mark.parametrize("own_path", ["naive", "absorb", None])
def test_a_request_takes_its_attention_path_or_else_the_models_and_leaves_the_model_alone(
    small_checkpoint, own_path, path
):
    model, tokenizer, seen = load_model(small_checkpoint, "cpu")[0].train(), load_tokenizer(small_checkpoint), set()
    if own_path:
        model.set_attn_impl(own_path)
    attention = model.mtp[0].block.attn
    for name in ("naive", "absorbed"):
        setattr(attention, name, lambda *a, name=name, run=getattr(attention, name): seen.add(name) or run(*a))  # noqa: B008

    def state():
        flags = [(module.training, getattr(module, "absorb", None)) for module in model.modules()]
        return flags, [router.load.tolist() for router in model.routers()]

    before = state()
    generator = Generator(model, tokenizer, "cpu", attn_impl=path, engine="torch")
    for _ in generator.stream("a", draft_length=2, max_new_tokens=9, ignore_eos=True):
        assert state() == before
    assert seen == {"naive" if (path or own_path) == "naive" else "absorbed"}


def test_a_model_that_is_set_to_the_naive_path_does_not_default_to_the_fused_engine(small_checkpoint):
    model = load_model(small_checkpoint, "cpu")[0]
    model.set_attn_impl("naive")
    assert Generator(model, load_tokenizer(small_checkpoint), "cpu").target_engine.name == "torch"


def test_compare_shows_the_text_once_and_the_figures_of_both(run):
    flags = ["--seed", "3", "--max-new-tokens", "30", "--ignore-eos"]
    out, err = run(*flags, "--compare", "--draft", "small.pt", "--draft-length", "4")
    assert out == run(*flags).out and "the same text" in err
    plain, speculative = (line.split() for line in err.splitlines() if line.startswith(("plain", "speculative")))
    assert plain[1:3] + speculative[1:3] == ["30", "30", "30", "7"]  # the prompt, and six rounds of five tokens
    rates = [float(row[3].replace(",", "")) for row in (plain, speculative)]
    assert float(speculative[4].rstrip("x")) == pytest.approx(rates[1] / rates[0], abs=0.011)
    first, second = map(json.loads, run(*flags, "--compare", "--json").out.split("\n")[:-1])
    assert (first["mode"], second["mode"]) == ("plain", "speculative") and first["ids"] == second["ids"]


def test_compare_does_not_claim_the_same_text_when_it_is_not(run, monkeypatch, capsys):
    monkeypatch.setitem(generate.RULES, "match", lambda drafts, *_: (0, 1))
    with pytest.raises(UserError, match="texts differ after 0 tokens, and that was no near-tie"):
        run("--compare", "--max-new-tokens", "9")
    out, err = capsys.readouterr()
    assert "ounding" not in err and "same text" not in err and out.count("Hello") == 2


@pytest.mark.parametrize(("rounds_seconds", "explained"), [(0.002, False), (0.006, True)])
def test_compare_says_why_drafting_gains_little(rounds_seconds, explained, monkeypatch, capsys):
    def meta(mode, rounds, seconds):
        ids = {"ids": [1] * 30, "prompt_ids": [0], "text": "", "tokens": 30, "drafted": 20, "accept_length": 3}
        return ids | {"mode": mode, "rounds": rounds, "seconds": seconds, "tok_per_s": 30 / seconds}

    runs = meta("plain", 0, 30 * 0.002), meta("speculative", 10, 10 * rounds_seconds), 1
    monkeypatch.setattr(compare, "race", lambda *_: runs)
    compare.compare(None, None, "", as_json=False)
    reason = "a plain step takes 2.00 ms, and a round takes 3.00 times as long to give 3.00 tokens"
    err = capsys.readouterr().err
    assert (reason in err) == ("gains little" in err) == explained


def test_compare_times_rounds_of_one_draft_if_auto_made_none(run, monkeypatch):
    monkeypatch.setattr(compare, "LITTLE_GAIN", 100)
    monkeypatch.setattr("decoding.pace.AutoPace.next_length", lambda _: 0)
    err = run("--compare", "--draft", "small.pt", "--max-new-tokens", "9", "--ignore-eos").err
    assert re.search(r"a round that asks for one draft takes \S+ times as long to give 1.80 tokens", err)


def test_the_trace_shows_the_draw_that_decided_each_draft(run):
    flags = ["--draft-length", "3", "--ignore-eos", "--top-k", "0", "--temperature", "3", "--trace"]
    judged = re.findall(r"(accepted|rejected) .* p (\S+)  q (\S+)  p/q +(\S+)  u (\S+)$", run(*flags).err, re.MULTILINE)
    assert {verdict for verdict, *_ in judged} == {"accepted", "rejected"}
    for verdict, *_, ratio, u in judged:
        assert float(u) <= float(ratio) if verdict == "accepted" else float(u) >= float(ratio)
    runs = re.findall(r"(\w+) .* u (\S+), .* below (\S+)$", run(*flags, "--verify", "block").err, re.MULTILINE)
    assert runs and all(float(u) <= float(bar) if v == "accepted" else float(u) >= float(bar) for v, u, bar in runs)
    draws = re.findall(r"(\w+) +(.*?) +p .* the model drew (.*)$", run(*flags, "--verify", "match").err, re.MULTILINE)
    assert draws and all((draft == drawn) == (verdict == "accepted") for verdict, draft, drawn in draws)


def test_without_numba_the_torch_engine_runs_and_says_so(monkeypatch, small_checkpoint, capsys):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(launcher, "has_numba", launcher.has_numba.__wrapped__)
    assert Generator.load(small_checkpoint, device="cpu").target_engine.name == "torch"
    assert ".[fast]" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="a POSIX locale")
@pytest.mark.skipif(not torch.__file__.isascii(), reason="under this locale torch cannot load from such a path")
def test_other_code_pages_give_the_same_tokens(run):
    flags = ["--prompt", "在深夜", "--json", "--max-new-tokens", "9"]
    hostile = {"PYTHONIOENCODING": "cp1252", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = script("generate.py", "--ckpt", "small.pt", "--engine", "torch", "--device", "cpu", *flags, env=hostile)
    theirs, ours = json.loads(result.stdout), json.loads(run(*flags).out)
    assert result.returncode == 0 and all(theirs[key] == ours[key] for key in ("prompt_ids", "ids", "text"))


@pytest.mark.skipif(os.name == "nt", reason="POSIX pipes")
def test_a_closed_pipe_is_no_error(small_checkpoint):
    flags = ["--ckpt", small_checkpoint, "--engine", "torch", "--num-samples", "999"]
    with subprocess.Popen(
        [sys.executable, ROOT / "generate.py", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert b"Error" not in process.stderr.read() and process.wait() == 0
