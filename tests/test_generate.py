"""generate.py and `Generator` as a user meets them."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, script

import cli
import engines
import generate
from dataio import checkpoint
from dataio.tokenizer import load_tokenizer, train_tokenizer
from generate import Generator, load_model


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
        ("--prompt a --prompt-file b", "not both"),
        ("--prompt-file missing.txt", "missing.txt"),
        ("--engine fused --attn naive", "--attn"),
        ("--chat", "chat template"),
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
        cli.run(lambda: run(*flags.split()))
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


def test_generators_that_share_a_model_keep_their_attention_paths(small_checkpoint):
    model, tokenizer = load_model(small_checkpoint, "cpu")[0], load_tokenizer(small_checkpoint)
    for generator in [Generator(model, tokenizer, "cpu", attn_impl=name) for name in ("naive", "absorb")]:
        generator.generate("a", max_new_tokens=1, stream=False)
        assert model.blocks[0].attn.absorb == (generator.attn_impl == "absorb")


def test_without_numba_the_torch_engine_runs_and_says_so(monkeypatch, small_checkpoint, capsys):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(engines, "has_numba", engines.has_numba.__wrapped__)
    assert Generator.load(small_checkpoint, device="cpu").engine == "torch"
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
