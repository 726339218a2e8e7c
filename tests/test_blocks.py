"""The block drafters: what a block sees, their files, and training them."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ODD,
    block_network,
    byte_tokenizer,
    complete,
    generator_for,
    random_llama,
    random_model,
    toy_tokenizer,
)
from test_drafters import ENGINES, forced_rounds, softmax

import distill
import evaluate
import export
import train
from config import UserError
from dataio import checkpoint, drafter_file
from dataio.tokens import thinned
from generate import Generator
from training.block_run import BlockLoss

TOKENS = toy_tokenizer(*"abcdefg")
KINDS = ["dflash", "lora-inject"]
TARGETS = {"ours": lambda: random_model(ODD, vocab_size=8), "llama": lambda: random_llama(8)}
every_pair = pytest.mark.parametrize(("kind", "target"), [(kind, target) for kind in KINDS for target in TARGETS])


def training_logits(network, tokens, anchors):
    with torch.no_grad():
        return BlockLoss(network).pairs(torch.tensor([tokens]), torch.tensor(anchors))[1][0]


@pytest.mark.parametrize("engine", ENGINES)
@every_pair
def test_after_any_rollback_decoding_equals_training(monkeypatch, kind, target, engine):
    """Decoding has merged adapters, absorbed attention and one block. Training has none of these."""
    model = TARGETS[target]()
    generator = generator_for(model, TOKENS, block_network(kind, model).for_decoding(), engine=engine)
    rounds = forced_rounds(monkeypatch, generator, [3, 0, 2, 3, 1, 0], [1], draft="other", draft_length=3)
    for before, drafts, q, _ in rounds:
        logits = training_logits(block_network(kind, model), before + drafts, [0, len(before) - 1, len(before) // 2])
        np.testing.assert_allclose(q, softmax(logits[1]), atol=2e-5)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("kind", "bias"), [("dflash", False), ("dflash", True), ("lora-inject", False)])
def test_a_block_depends_on_earlier_tokens_and_not_on_later_ones(kind, bias, target):
    network = block_network(kind, TARGETS[target](), token_bias=bias)
    text = [1, 2, 3, 4, 5, 6, 7, 1, 2, 3]
    logits, later, earlier = (
        training_logits(network, tokens, [4, 6, 2])[0] for tokens in (text, text[:5] + [4] * 5, [5, 5, *text[2:]])
    )
    unmoved = 1 if bias else 3  # with the bias, a draft is given the token before it
    torch.testing.assert_close(later[:unmoved], logits[:unmoved])
    assert not bias or (later[1] - logits[1]).abs().max() > 1e-2
    assert (earlier - logits).abs().amax(-1).min() > 1e-3


@every_pair
def test_without_injection_only_the_anchor_counts(kind, target):
    model = TARGETS[target]()
    network = block_network(kind, model).for_decoding()
    generator, firsts = generator_for(model, TOKENS, network), {}
    for network.injected in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            rounds = [
                forced_rounds(patch, generator, [0], prompt, draft="other", draft_length=1)
                for prompt in ([1, 2, 3], [4, 5, 3])
            ]
        firsts[network.injected] = np.abs(rounds[0][0][2][0] - rounds[1][0][2][0]).max()
    assert firsts[True] > 1e-3 and firsts[False] == 0


@every_pair
def test_a_block_may_reach_past_the_context(kind, target):
    model = TARGETS[target]()
    generator = generator_for(model, TOKENS, block_network(kind, model).for_decoding())
    request = {"prompt": [1, 2] * 20, "temperature": 0, "ignore_eos": True}
    meta = complete(generator, draft="other", draft_length=3, **request)
    assert meta["ids"] == complete(generator, **request)["ids"] and meta["finish_reason"] == "context"
    with pytest.raises(UserError, match="block holds 3"):
        complete(generator, draft="other", draft_length=4)


def saved_drafter(kind, ckpt, name="drafter.pt"):
    network = block_network(kind, Generator.load(ckpt, engine="torch", device="cpu").target)
    checkpoint.write(drafter_file.pack(network, ckpt, "nothing"), Path(name))
    return network


def test_only_adapters_are_saved_and_merging_ahead_changes_nothing(small_checkpoint):
    network = saved_drafter("lora-inject", small_checkpoint)
    assert all(
        name.endswith((".up", ".down", "mask_embedding")) for name in checkpoint.read_any("drafter.pt")["weights"]
    )
    export.main(["--format", "merged", "--draft", "drafter.pt"])
    generator = Generator.load(small_checkpoint, engine="torch", device="cpu")
    expected = training_logits(network, [*range(9)], [2, 5])
    for name in ("drafter.pt", "exported/merged.pt"):
        loaded = generator.drafter(name, 2).network
        assert not any(name.endswith(".up") for name in loaded.state_dict())
        torch.testing.assert_close(training_logits(loaded, [*range(9)], [2, 5]), expected, atol=1e-4, rtol=0)
    untrained = generator.drafter("exported/merged.pt:untrained", 2).network
    assert (training_logits(untrained, [*range(9)], [2, 5]) - expected).abs().max() > 0.1
    with pytest.raises(UserError, match="exists already"):
        export.main(["--format", "merged", "--draft", "drafter.pt"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_drafter_is_refused_with_another_target(kind, small_checkpoint):
    saved_drafter(kind, small_checkpoint)
    model = Generator.load(small_checkpoint, engine="torch", device="cpu").target.requires_grad_(False)
    model.mtp[0].merge.weight.mul_(2)  # which is no part of the trunk
    assert (
        Generator(model, byte_tokenizer(), engine="torch")
        .stream("a", draft="drafter.pt", draft_length=2)
        .finish()["drafted"]
    )
    model.blocks[1].attn.out.weight.mul_(1.001)
    with pytest.raises(UserError, match="was trained for other weights"):
        Generator(model, byte_tokenizer(), engine="torch").stream("a", draft="drafter.pt")


def test_files_of_the_wrong_kind_or_damaged(small_checkpoint):
    saved_drafter("dflash", small_checkpoint)
    contents, generator = checkpoint.read_any("drafter.pt"), Generator.load(small_checkpoint, engine="torch")
    broken = {
        "do not fit": [{"weights": {}}, {"taps": [9, 1]}, {"drafter": {"drafter": "mtp"}}, {"drafter": {"new": 1}}],
        "NaN": [{"weights": {name: weight * torch.nan for name, weight in contents["weights"].items()}}],
        "newer": [{"format_version": 99}],
    }
    for message, changes in broken.items():
        for change in changes:
            checkpoint.write(contents | change, Path("broken.pt"))
            with pytest.raises(UserError, match=message):
                generator.stream("a", draft="broken.pt")
    with pytest.raises(UserError, match="give it to --draft"):
        Generator.load("drafter.pt")
    with pytest.raises(UserError, match="no adapters to merge"):
        export.main(["--format", "merged", "--draft", "drafter.pt"])
    with pytest.raises(UserError, match="only a block drafter"):
        generator.stream("a", draft=small_checkpoint + ":untrained")


def test_the_bundled_drafter():
    assert drafter_file.BUNDLED.stat().st_size <= 4_000_000
    meta = (
        Generator.load("bundled", engine="torch").stream("Once upon a time", draft="dflash", max_new_tokens=60).finish()
    )
    assert meta["accept_length"] > 1.8


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    out = tmp_path_factory.mktemp("target")
    (out / "text.txt").write_text(
        "The quick brown fox jumps over the lazy dog, and then it runs back home again. " * 60
    )
    flags = "--steps 50 --evals 1 --vocab-size 257 --dim 48 --n-layers 2 --max-seq-len 48 --n-mtp 0 --device cpu"
    train.main([*flags.split(), "--data", str(out / "text.txt"), "--out", str(out)])
    return ["--ckpt", str(out / "best.pt"), "--device", "cpu"], str(out / "text.txt")


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_run_beats_its_baselines_and_resumes(kind, trained):
    target, text = trained
    flags = [*target, "--data", text, "--drafter", kind, *"--steps 60 --evals 2 --block-size 4 --anchors 16".split()]
    distill.main([*flags, "--lr", "0.02"])
    distill.main([*flags, "--lr", "0.02", "--out", "halves", "--stop-at", "7"])
    distill.main(["--resume", "--out", "halves", "--device", "cpu"])
    whole, halves = (checkpoint.read_any(f"{out}/last.pt")["weights"] for out in (f"checkpoints/{kind}", "halves"))
    torch.testing.assert_close(whole, halves, atol=0, rtol=0)

    steps = sorted(map(str, Path("halves").glob("step-*.pt")))
    Path("prompts.txt").write_text("The quick\nand then it\n")
    options = "--baselines --benchmarks prompts.txt --temperature 0 --engine torch --max-new-tokens 30".split()
    evaluate.main([*target, "--draft", *steps, *options])
    results = {
        result["drafter"]: result
        for result in (json.loads(path.read_text()) for path in Path("results").glob("*.json"))
    }
    assert len(steps) == 2 and len(results) == 6 and {result["block_size"] for result in results.values()} == {4}
    ours, untrained, blind = (
        results[steps[-1] + end]["prompts.txt"]["avg_accept_length"] for end in ("", ":untrained", ":no-injection")
    )
    assert ours > untrained + 0.5 and ours > blind + 0.3

    distill.main([*flags, "--out", "halves", "--init", "halves/last.pt", *"--steps 1 --lr 1e-6 --adam-lr 1e-6".split()])
    assert len([*Path("halves/earlier-1").glob("step-*.pt")]) == 2
    torch.testing.assert_close(checkpoint.read_any("halves/last.pt")["weights"], whole, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="--block-size cannot change with --init"):
        distill.main([*flags, "--init", "halves", "--block-size", "5"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--drafter dflash --unroll 2", "--unroll does nothing"),
        ("--drafter lora-inject --no-token-bias", "--token-bias does nothing"),
        ("--block-size 4", "--block-size does nothing"),
        ("--drafter dflash --block-size 17", "at most 16"),
        ("--drafter dflash --max-seq-len 4", "must fit the training window"),
        ("--drafter dflash --out .", "holds the model itself"),
        ("--drafter dflash --prompts gsm8k", "is not a file"),
        ("--drafter dflash --prompts a --data b", "not both"),
    ],
)
def test_mistakes(flags, message, small_checkpoint):
    with pytest.raises(UserError, match=message):
        distill.main(["--ckpt", small_checkpoint, *flags.split()])


def test_writing_its_own_text_carries_on_after_an_interruption():
    generator = generator_for(random_model(replace(ODD, vocab_size=257)), byte_tokenizer())
    distill.write_own_text(generator, 200, 0, Path("whole.jsonl"), ["a", "b"])
    whole = Path("whole.jsonl").read_bytes()
    Path("cut.jsonl.partial").write_bytes(whole[: len(whole) // 2].replace(b'"a', b'"A', 1))
    distill.write_own_text(generator, 200, 0, Path("cut.jsonl"), ["a", "b"])
    assert Path("cut.jsonl").read_bytes() == whole.replace(b'"a', b'"A', 1) != whole


def test_its_own_text_covers_the_rarer_ways_to_begin():
    """Like a second language: 4% of first tokens, which top-p would cut off."""
    after = torch.tensor([[0, 0.96, 0.04], [0.5, 0.49, 0.01], [0.5, 0.01, 0.49]]).log()
    model = random_model(ODD, vocab_size=3)
    step = model.forward_trunk
    model.forward_trunk = lambda tokens, cache, n_logits: (step(tokens, cache), after[tokens[:, -n_logits:]])
    distill.write_own_text(generator_for(model, toy_tokenizer("a", "b")), 900, 0, Path("own.jsonl"))
    records = [json.loads(line) for line in Path("own.jsonl").read_text().splitlines()]
    assert {frozenset(record["text"]) for record in records} == {frozenset("a"), frozenset("b")}
    assert 900 <= sum(record["tokens"] for record in records) < 950


@pytest.mark.parametrize("kind", ["mtp", "dflash", "lora-inject"])
def test_every_drafter_trains_and_drafts_on_every_device(kind, device, small_checkpoint):
    flags = f"--drafter {kind} --own-tokens 1500 --steps 3 --evals 1 --out drafter --device {device}"
    distill.main(["--ckpt", small_checkpoint, *flags.split()])
    generator = Generator.load("drafter" if kind == "mtp" else small_checkpoint, device=str(device), engine="torch")
    request = {"temperature": 0, "max_new_tokens": 20, "ignore_eos": True}
    meta = complete(generator, "Hello", draft="mtp" if kind == "mtp" else "drafter", draft_length=2, **request)
    assert meta["drafted"] and meta["ids"] == complete(generator, "Hello", **request)["ids"]


def test_validation_windows_come_from_all_over_the_text():
    assert thinned(np.arange(101), 12, 4).tolist() == [0, 1, 2, 3, 48, 49, 50, 51, 96, 97, 98, 99, 100]
    assert thinned(np.arange(9), 12, 4).tolist() == [*range(9)]
