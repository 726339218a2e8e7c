"""The block drafters, DFlash and LoRA-Inject: what a block sees, their files, and training them.

A block is the newest token, called the anchor, and a masked slot for each draft after it. Here a block has four slots,
so it gives three drafts. workshop/models/blocks.py has the picture.

A faulty drafter never changes the text, as the target verifies every draft. It only gets fewer of them accepted.
So most of these tests look at the drafter's own output.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import distill
import evaluate
import export
import train
from config import UserError
from dataio import checkpoint
from dataio.tokens import thinned
from generate import Generator
from workshop.checking.toys import toy_tokenizer
from workshop.distilling.block_loss import BlockLoss
from workshop.distilling.own_text import write_own_text
from workshop.models import drafter_file

from helpers.common import (
    ENGINES,
    ODD,
    block_network,
    byte_tokenizer,
    complete,
    generator_for,
    random_llama,
    random_model,
)
from helpers.rounds import forced_rounds, softmax

TOKENS = toy_tokenizer(*"abcdefg")
KINDS = ["dflash", "lora-inject"]
TARGETS = {"ours": lambda: random_model(ODD, vocab_size=8), "llama": lambda: random_llama(8)}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_target = pytest.mark.parametrize("target", TARGETS)


@torch.no_grad()
def training_logits(network, tokens, anchors):
    """[anchors, drafts, vocabulary]: the drafter's logits as training computes them, for a block at each anchor."""
    _, logits = BlockLoss(network).pairs(torch.tensor([tokens]), torch.tensor(anchors))
    return logits[0]


# ---- What a block sees


@pytest.mark.parametrize("engine", ENGINES)
@every_target
@every_kind
def test_after_any_rollback_decoding_equals_training(monkeypatch, kind, target, engine):
    """Decoding has a cache, merged adapters, absorbed attention and one block. Training has none of these."""
    model = TARGETS[target]()
    for_training, for_decoding = block_network(kind, model), block_network(kind, model).for_decoding()
    generator = generator_for(model, TOKENS, for_decoding, engine=engine)
    accepted = [3, 0, 2, 3, 1, 0]  # in each round, out of three drafts
    for before, drafts, q, _ in forced_rounds(monkeypatch, generator, accepted, [1], draft="other", draft_length=3):
        # The round's own block goes between two others, which must not disturb it.
        _, own_block, _ = training_logits(for_training, before + drafts, [0, len(before) - 1, len(before) // 2])
        np.testing.assert_allclose(q, softmax(own_block), atol=2e-5)


@every_target
@pytest.mark.parametrize(("kind", "token_bias"), [("dflash", False), ("dflash", True), ("lora-inject", False)])
def test_a_block_depends_on_earlier_tokens_and_not_on_later_ones(kind, token_bias, target):
    """Training has the whole text at hand. A block that could read ahead would learn to copy, and draft badly."""
    network = block_network(kind, TARGETS[target](), token_bias=token_bias)

    def block_at_4(tokens):
        return training_logits(network, tokens, anchors=[4, 6, 2])[0]

    original = block_at_4([1, 2, 3, 4, 5, 6, 7, 1, 2, 3])
    other_end = block_at_4([1, 2, 3, 4, 5, 4, 4, 4, 4, 4])
    other_start = block_at_4([5, 5, 3, 4, 5, 6, 7, 1, 2, 3])

    if token_bias:  # which shows each draft the token before it; for the first draft that is the anchor
        torch.testing.assert_close(other_end[0], original[0])
        assert (other_end[1] - original[1]).abs().max() > 1e-2
    else:
        torch.testing.assert_close(other_end, original)
    change_in_each_draft = (other_start - original).abs().amax(-1)
    assert change_in_each_draft.min() > 1e-3


@every_target
@every_kind
def test_without_injection_only_the_anchor_counts(monkeypatch, kind, target):
    """The target's states are a block's only view of the text, so the no-injection baseline must be blind to it."""
    model = TARGETS[target]()
    network = block_network(kind, model).for_decoding()
    generator = generator_for(model, TOKENS, network)

    def first_q(prompt):
        ((_, _, q, _),) = forced_rounds(monkeypatch, generator, [0], prompt, draft="other", draft_length=1)
        return q[0]

    def effect_of_the_text_before_the_anchor():
        return np.abs(first_q([1, 2, 3]) - first_q([4, 5, 3])).max()

    assert effect_of_the_text_before_the_anchor() > 1e-3
    network.injected = False
    assert effect_of_the_text_before_the_anchor() == 0


@every_target
@every_kind
def test_a_block_may_reach_past_the_context(kind, target):
    """A block always has all its slots, so near the end of the context some lie beyond the target's RoPE table."""
    model = TARGETS[target]()
    generator = generator_for(model, TOKENS, block_network(kind, model).for_decoding())
    request = {"prompt": [1, 2] * 20, "temperature": 0, "ignore_eos": True}  # 40 tokens, in a context of 48
    meta = complete(generator, draft="other", draft_length=3, **request)
    assert meta["finish_reason"] == "context"
    assert meta["ids"] == complete(generator, **request)["ids"]


@every_target
@every_kind
def test_more_drafts_than_a_block_holds_are_refused(kind, target):
    model = TARGETS[target]()
    generator = generator_for(model, TOKENS, block_network(kind, model).for_decoding())
    with pytest.raises(UserError, match="block holds 3"):
        complete(generator, draft="other", draft_length=4)


# ---- Their files


def load(ckpt):
    return Generator.load(ckpt, engine="torch", device="cpu")


def saved_drafter(kind, ckpt):
    """Writes a drafter for the model `ckpt` to drafter.pt, and returns its network."""
    network = block_network(kind, load(ckpt).target_model)
    checkpoint.write(drafter_file.pack(network, ckpt, "nothing"), Path("drafter.pt"))
    return network


def test_a_lora_inject_file_holds_none_of_the_targets_weights(small_checkpoint):
    saved_drafter("lora-inject", small_checkpoint)
    names = checkpoint.read_any("drafter.pt")["weights"]
    assert {name.rpartition(".")[2] for name in names} == {"up", "down", "mask_embedding"}


def test_adapters_merged_on_loading_or_by_an_export_give_the_same_drafts(small_checkpoint):
    def logits(network):
        return training_logits(network, [*range(9)], anchors=[2, 5])

    unmerged = logits(saved_drafter("lora-inject", small_checkpoint))
    export.main(["--format", "merged", "--draft", "drafter.pt"])
    generator = load(small_checkpoint)
    for file in ("drafter.pt", "exported/merged.pt"):
        merged = generator.drafter(file, capacity=2).network
        assert not any(name.endswith(".up") for name in merged.state_dict())
        torch.testing.assert_close(logits(merged), unmerged, atol=1e-4, rtol=0)

    # The baseline must leave out what was learnt, even though it is now part of the matrices.
    untrained = generator.drafter("exported/merged.pt:untrained", capacity=2).network
    assert (logits(untrained) - unmerged).abs().max() > 0.1
    with pytest.raises(UserError, match="exists already"):
        export.main(["--format", "merged", "--draft", "drafter.pt"])


@every_kind
def test_a_drafter_is_refused_once_its_targets_trunk_has_changed(kind, small_checkpoint):
    """It reads the trunk's states, so with other weights it would run, and quietly draft badly."""
    saved_drafter(kind, small_checkpoint)
    model = load(small_checkpoint).target_model.requires_grad_(False)

    def drafted():
        generator = Generator(model, byte_tokenizer(), engine="torch")
        return generator.stream("a", draft="drafter.pt", draft_length=2).finish()["drafted"]

    model.mtp[0].merge.weight.mul_(2)  # which is no part of the trunk
    assert drafted() > 0
    model.blocks[1].attn.out.weight.mul_(1.001)
    with pytest.raises(UserError, match="was trained for other weights"):
        drafted()


def test_a_damaged_drafter_is_refused(small_checkpoint):
    saved_drafter("dflash", small_checkpoint)
    contents, generator = checkpoint.read_any("drafter.pt"), load(small_checkpoint)
    for damage, message in [
        ({"weights": {}}, "do not fit"),
        ({"taps": [9, 1]}, "do not fit"),  # the target has two layers
        ({"drafter": {"drafter": "mtp"}}, "do not fit"),  # which is no block drafter
        ({"drafter": {"new": 1}}, "do not fit"),  # an unknown setting
        ({"weights": {name: weight * torch.nan for name, weight in contents["weights"].items()}}, "NaN"),
        ({"format_version": 99}, "newer"),
    ]:
        checkpoint.write(contents | damage, Path("damaged.pt"))
        with pytest.raises(UserError, match=message):
            generator.stream("a", draft="damaged.pt")


def test_a_file_of_the_wrong_kind_is_refused(small_checkpoint):
    saved_drafter("dflash", small_checkpoint)
    with pytest.raises(UserError, match="give it to --draft"):
        load("drafter.pt")
    with pytest.raises(UserError, match="no adapters to merge"):
        export.main(["--format", "merged", "--draft", "drafter.pt"])
    with pytest.raises(UserError, match="only a block drafter"):
        load(small_checkpoint).stream("a", draft=small_checkpoint + ":untrained")


def test_the_bundled_drafter_is_small_and_drafts_well_for_the_bundled_model():
    assert drafter_file.BUNDLED.stat().st_size <= 4_000_000
    meta = load("bundled").stream("Once upon a time", draft="dflash", max_new_tokens=60).finish()
    assert meta["accept_length"] > 1.8  # a drafter that is never right has 1


# ---- Training them


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """The folder of a model that knows one sentence by heart, which a drafter can then learn in seconds."""
    out = tmp_path_factory.mktemp("target")
    sentence = "The quick brown fox jumps over the lazy dog, and then it runs back home again. "
    (out / "text.txt").write_text(sentence * 60)
    flags = "--steps 50 --evals 1 --vocab-size 257 --dim 48 --n-layers 2 --max-seq-len 48 --n-mtp 0 --device cpu"
    train.main([*flags.split(), "--data", str(out / "text.txt"), "--out", str(out)])
    return out


@pytest.fixture(scope="module", params=KINDS)
def short_run(request, reciter, tmp_path_factory):
    """A drafter of each kind, trained for `reciter` in one go: distill.py's flags, and the folder that it wrote."""
    model_and_text = ["--ckpt", str(reciter / "best.pt"), "--data", str(reciter / "text.txt")]
    flags = f"--drafter {request.param} --steps 60 --evals 2 --block-size 4 --anchors 16 --lr 0.02 --device cpu"
    flags, home = [*model_and_text, *flags.split()], tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        distill.main(flags)
    return flags, home / "checkpoints" / request.param


def last_weights(folder):
    return checkpoint.read_any(Path(folder, "last.pt"))["weights"]


@pytest.mark.slow
def test_a_short_run_beats_its_baselines(short_run, reciter):
    """Beating the untrained network shows that it learnt, and beating the blind one that it uses the context."""
    _, folder = short_run
    steps = sorted(map(str, folder.glob("step-*.pt")))
    assert len(steps) == 2  # one for each evaluation

    Path("prompts.txt").write_text("The quick\nand then it\n")
    flags = "--baselines --benchmarks prompts.txt --temperature 0 --max-new-tokens 30 --engine torch --device cpu"
    evaluate.main(["--ckpt", str(reciter / "best.pt"), "--draft", *steps, *flags.split()])
    results = [json.loads(path.read_text()) for path in Path("results").glob("*.json")]
    accepted_length = {result["drafter"]: result["prompts.txt"]["avg_accept_length"] for result in results}
    assert len(accepted_length) == 6  # each file and its two baselines
    assert {result["block_size"] for result in results} == {4}  # the drafter's own, and not evaluate.py's default

    trained = steps[-1]
    assert accepted_length[trained] > accepted_length[f"{trained}:untrained"] + 0.5
    assert accepted_length[trained] > accepted_length[f"{trained}:no-injection"] + 0.3


@pytest.mark.slow
def test_a_paused_run_ends_with_the_very_same_weights(short_run):
    flags, folder = short_run
    distill.main([*flags, "--out", "halves", "--stop-at", "7"])
    distill.main(["--resume", "--out", "halves", "--device", "cpu"])
    torch.testing.assert_close(last_weights("halves"), last_weights(folder), atol=0, rtol=0)
    assert len([*Path("halves").glob("step-*.pt")]) == 2


def test_init_goes_on_from_a_drafters_weights_and_keeps_its_shape_and_its_files(short_run):
    flags, folder = short_run
    shutil.copytree(folder, "run")
    one_tiny_step = "--steps 1 --lr 1e-6 --adam-lr 1e-6".split()
    distill.main([*flags, "--out", "run", "--init", "run/last.pt", *one_tiny_step])
    torch.testing.assert_close(last_weights("run"), last_weights(folder), atol=1e-4, rtol=0)
    assert len([*Path("run/earlier-1").glob("step-*.pt")]) == 2
    with pytest.raises(UserError, match="--block-size cannot change with --init"):
        distill.main([*flags, "--init", "run", "--block-size", "5"])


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
def test_a_flag_that_distilling_cannot_honour_is_refused(flags, message, small_checkpoint):
    with pytest.raises(UserError, match=message):
        distill.main(["--ckpt", small_checkpoint, *flags.split()])


@pytest.mark.parametrize("kind", ["mtp", *KINDS])
def test_every_drafter_trains_and_drafts_on_every_device(kind, device, small_checkpoint):
    flags = f"--drafter {kind} --own-tokens 1500 --steps 3 --evals 1 --out drafter --device {device}"
    distill.main(["--ckpt", small_checkpoint, *flags.split()])
    # An MTP head is saved as part of its model, and a block drafter in a file of its own.
    ckpt, draft = ("drafter", "mtp") if kind == "mtp" else (small_checkpoint, "drafter")
    generator = Generator.load(ckpt, device=str(device), engine="torch")
    request = {"prompt": "Hello", "temperature": 0, "max_new_tokens": 20, "ignore_eos": True}
    meta = complete(generator, draft=draft, draft_length=2, **request)
    assert meta["drafted"] > 0
    assert meta["ids"] == complete(generator, **request)["ids"]


# ---- The text that they learn from


def test_writing_its_own_text_carries_on_after_an_interruption():
    generator = generator_for(random_model(replace(ODD, vocab_size=257)), byte_tokenizer())

    def written(name):
        write_own_text(generator, n_tokens=200, seed=0, path=Path(name), prompts=["a", "b"])
        return Path(name).read_bytes()

    # A changed letter in the first half shows whether that half is kept, or is written again.
    whole = written("whole.jsonl")
    marked = whole.replace(b'"a', b'"A', 1)
    assert marked != whole
    Path("cut.jsonl.partial").write_bytes(marked[: len(marked) // 2])
    assert written("cut.jsonl") == marked


def test_its_own_text_covers_the_rarer_ways_to_begin():
    """A model's second language may open only 4% of its texts, and top-p would then cut it off altogether."""
    # Row i is the distribution after token i. The tokens are the end of text, "a" and "b", each a "language".
    next_logits = torch.tensor([[0, 0.96, 0.04], [0.5, 0.49, 0.01], [0.5, 0.01, 0.49]]).log()
    model = random_model(ODD, vocab_size=3)
    real_forward = model.forward_trunk

    def forward_by_the_table(tokens, cache, n_logits):
        return real_forward(tokens, cache)[0], next_logits[tokens[:, -n_logits:]]

    model.forward_trunk = forward_by_the_table
    write_own_text(generator_for(model, toy_tokenizer("a", "b")), n_tokens=900, seed=0, path=Path("own.jsonl"))
    records = [json.loads(line) for line in Path("own.jsonl").read_text().splitlines()]
    languages = {"".join(set(record["text"])) for record in records}
    assert languages == {"a", "b"}  # both occur, and no text mixes them
    assert 900 <= sum(record["tokens"] for record in records) < 950


def test_validation_windows_come_from_all_over_the_text():
    """Validation text lies file after file, so its first windows alone would leave the later files out."""
    start, middle, end = [0, 1, 2, 3], [48, 49, 50, 51], [96, 97, 98, 99]
    assert thinned(np.arange(101), most=12, window=4).tolist() == [*start, *middle, *end, 100]  # 100 is only predicted
    assert thinned(np.arange(9), most=12, window=4).tolist() == [*range(9)]  # a short text is kept whole
