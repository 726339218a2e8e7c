"""What you read is what trains: the loss lines its tokens up rightly, and an edit of model.py reaches every stage."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import distill
import train
from config import DataConfig, TrainConfig
from dataio import checkpoint, synthetic
from dataio.tokens import prepare
from generate import Generator
from model import Block
from training import run
from training.head_run import unrolled
from workshop.engines.launcher import Job

from helpers.common import ODD, random_model
from helpers.edits import QUIET_EDITS, edit_in_place
from helpers.runs import fit


@pytest.fixture(autouse=True)
def stories(monkeypatch):
    synthetic.write_stories(Path("stories.txt"), count=20)
    monkeypatch.setattr(run, "plot_log", lambda *_: None)


def last_entry(folder):
    return json.loads(Path(folder, "log.jsonl").read_text().splitlines()[-1])


def test_the_loss_pairs_each_state_with_the_right_token_and_target(monkeypatch):
    """Each token is its own position, and so is each state, so that what meets what can be read off."""
    model, windows, read, targets = random_model(ODD, n_mtp=2), torch.arange(8)[None], [], []

    def mtp_forward(states, tokens, depth):
        read.append((states.flatten().tolist(), tokens.flatten().tolist()))
        return states, states

    monkeypatch.setattr(model, "forward_trunk", lambda tokens: (tokens[..., None], tokens[..., None]))
    monkeypatch.setattr(model, "mtp_forward", mtp_forward)
    monkeypatch.setattr(
        train, "cross_entropy", lambda states, wanted: targets.append(wanted - states[..., 0]) or torch.zeros(())
    )
    train.JointLoss(model, TrainConfig())(windows)
    for depth, (states, tokens) in enumerate(read):
        ahead = {token - state for state, token in zip(states, tokens, strict=True)}
        assert ahead == {depth + 1}, f"MTP module {depth} must read state i with token i + {depth + 1}, not i + {ahead}"
    assert len(targets) == 3
    for head, distances in enumerate(targets):
        ahead = set(distances.flatten().tolist())
        assert ahead == {head + 1}, f"from state i, head {head} must predict token i + {head + 1}, not i + {ahead}"


def test_each_heads_loss_is_logged():
    fit("--n-mtp 2")
    entry = last_entry("checkpoints")
    assert len({entry[key] for key in ("loss", "mtp_loss", "mtp_loss_2")}) == 3


def test_a_cap_on_the_logits_is_trained_with(monkeypatch):
    fit("--out plain")
    edit_in_place(monkeypatch, *QUIET_EDITS["logit cap"])
    fit("--out capped")
    plain, capped = (checkpoint.read(name)["model"]["head.weight"] for name in ("plain", "capped"))
    assert (plain - capped).abs().max() > 1e-4


STUDENTS_EDITS = {
    "a scaled embedding": ("[F.embedding(tokens, self.embed.weight)]", "[F.embedding(tokens, self.embed.weight) * 4]"),
    "a new parameter": (
        *("self.eps = eps\n", "self.eps = eps\n        self.shift = nn.Parameter(torch.zeros(dim))\n"),
        *("self.weight, self.eps)", "self.weight, self.eps) + self.shift"),
    ),
    "QK-norm": ("        q_n, q_r = q.split(", "        q_n, q_r = F.rms_norm(q, q.shape[-1:]).split("),
    "another activation": QUIET_EDITS["activation"],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STUDENTS_EDITS)
def test_a_students_edit_is_trained_validated_saved_and_decoded_as_written(name, monkeypatch):
    fit("--out plain")
    edit_in_place(monkeypatch, *STUDENTS_EDITS[name])
    fit("--out edited")
    plain, edited = (checkpoint.read(folder)["model"] for folder in ("plain", "edited"))
    assert (plain["head.weight"] - edited["head.weight"]).abs().max() > 1e-4
    assert all(edited[added].any() for added in edited.keys() - plain.keys())

    generator = Generator.load("edited", device="cpu", job=Job(1, 8, prefers_model_py=True))
    model = generator.target_model
    data = prepare(DataConfig(data=("stories.txt",)), Path("edited"), generator.tokenizer)
    data.set_window(model.cfg.max_seq_len)
    assert train.validate(model, data)["val_loss"] == pytest.approx(last_entry("edited")["val_loss"], abs=1e-5)

    meta = generator.stream([1, 2], temperature=0, max_new_tokens=8, ignore_eos=True, draft_length=2).finish()
    assert model(torch.tensor([[1, 2, *meta["ids"]]]))[0, 1:-1].argmax(-1).tolist() == meta["ids"]


def test_a_z_loss_is_trained_with_and_left_out_of_validation(monkeypatch):
    fit("--out plain")
    cross_entropy = train.cross_entropy
    monkeypatch.setattr(
        train,
        "cross_entropy",
        lambda logits, targets: cross_entropy(logits, targets) + logits.logsumexp(-1).square().mean(),
    )
    fit("--out edited")
    plain, edited = last_entry("plain"), last_entry("edited")
    assert edited["loss"] > plain["loss"] + 10
    assert 0 < abs(edited["val_loss"] - plain["val_loss"]) < 2


def test_the_unrolled_drafts_follow_an_edit_of_the_embedding_and_the_logits(monkeypatch):
    model, tokens = random_model(ODD), torch.randint(50, (1, 9))
    edit_in_place(
        monkeypatch, "F.embedding(next_tokens, self.embed.weight)", "F.embedding(next_tokens, self.embed.weight) + 1"
    )
    monkeypatch.setattr(model, "with_logits", lambda hidden, _: (hidden, model.head(hidden).tanh()))
    hidden, _ = model.forward_trunk(tokens)
    (drafts,) = unrolled(model, hidden, tokens, steps=1)
    torch.testing.assert_close(drafts, model.mtp_forward(hidden[:, :-1], tokens[:, 1:])[1])


def test_dropout_is_on_only_in_what_is_being_trained(monkeypatch):
    forward, seen = Block.forward, set()

    def with_dropout(block, x, *more):
        is_trained = torch.is_grad_enabled() and block.attn.out.weight.requires_grad
        seen.add((is_trained, block.training))
        return F.dropout(forward(block, x, *more), 0.1, block.training)

    monkeypatch.setattr(Block, "forward", with_dropout)
    fit("--evals 2")
    distill.main("--data stories.txt --steps 4 --evals 2 --device cpu".split())
    assert seen == {(True, True), (False, False)}
