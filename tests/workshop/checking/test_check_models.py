"""check.py on models that a student might write. Each fault must fail the check that names it, and no earlier one."""

import json
from pathlib import Path

import pytest
import torch

import check
import export
import generate
import train
from config import UserError
from dataio import behaviour, checkpoint
from workshop.checking import command
from workshop.checking.invariants import Invariants
from workshop.checking.sampling import untied
from workshop.checking.verdict import Budget
from workshop.models import llama

from helpers.common import ENGINES, ODD, ROOT, SHAPES, byte_tokenizer, generator_for, random_llama, random_model
from helpers.edits import QUIET_EDITS, edit_in_place

WINDOW, RIGHT_WINDOW = QUIET_EDITS["window"]
LAYER = "        x = x + self.attn(self.attn_norm(x), rope, mask, rows)\n"
EMBEDDED = "        rope, mask, rows = self.place(states[0], cache, len(self.blocks))\n"
REMEMBERED_SHIFT = """\
        before = cache.newest if cache and cache.length else 0 * states[0][:, :1]
        shifted = torch.cat([before, states[0][:, :-1]], dim=1)
        if cache:
            cache.newest = states[0][:, -1:]
        states[0] = states[0] + shifted
"""
SEES_THE_FUTURE = (
    "        biased = scores + self.bias\n",
    "        biased = (scores := scores / scores.sum(1, True)) + self.bias\n",
)
FAULTS = {
    "dropout that stays on": ("repeating", (LAYER, LAYER + "        x = F.dropout(x, 0.01)\n")),
    "noisy routing": ("repeating", ("scores + self.bias", "scores + self.bias + 0.05 * torch.randn_like(scores)")),
    "scores divided by their sum over the sequence": ("causality", SEES_THE_FUTURE),
    "no causal mask": ("causality", ("is_causal = queries.shape[2] > 1 and mask is None", "is_causal = False")),
    "a faint mean along the sequence": ("causality", (LAYER, LAYER + "        x = x - 0.01 * x.mean(1, True)\n")),
    "a shift that wraps around": ("causality", (LAYER, LAYER + "        x = x + 0.1 * x.roll(1, dims=1)\n")),
    "a softmax along the wrong axis": ("causality", (".float()).sigmoid()", ".float()).softmax(1)")),
    "a window that forgets the cache": ("cache", (WINDOW, RIGHT_WINDOW.replace("tril(start - 32)", "tril(-32)"))),
    "a window that single steps skip": ("cache", (WINDOW, "    if count == 1:\n        return None\n" + RIGHT_WINDOW)),
    "a mask that is off by one": ("cache", ("blocked.triu(start + 1)", "blocked.triu(start + 2)")),
    "rotations that start from 0": ("cache", ("return rope[start : self.length]", "return rope[:count]")),
    "rotations that go wrong far out": ("cache", ("rope[start : self.length]", "rope[start % 256 :][:count]")),
    "a shift that forgets the cache": ("cache", (LAYER, LAYER + "        x = x + F.pad(x, (0, 0, 1, -1))\n")),
    "a scale that depends on the length": ("cache", ("mask, self.scale)", "mask, self.scale * keys.shape[2] ** 0.1)")),
    "an edit to one way of mixing experts": (
        "cache",
        ("outputs = self.experts(x)", "outputs = self.experts(x).tanh()"),
    ),
    "a memory that is not rolled back": ("rollback", (EMBEDDED, REMEMBERED_SHIFT + EMBEDDED)),
    "an edit to the naive path alone": ("absorption", QUIET_EDITS["naive path alone"]),
    "an MTP module that sees the future": ("MTP", ("self.merge(pair)", "self.merge(pair + pair.flip(1))")),
}
HONEST = {name: edit for name, edit in QUIET_EDITS.items() if name != "naive path alone"}


def model_rows(model, **options):
    budget = Budget(1e6)
    checks = Invariants(generator_for(model, byte_tokenizer(), **options), budget).checks()
    return command.verdicts(checks, budget)


def failures(rows):
    return (name for name, verdict in rows if verdict.status != "PASS")


def long_model(shape=ODD):
    return random_model(shape, vocab_size=257, max_seq_len=300)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_the_check_that_names_it(fault, monkeypatch):
    name, edit = FAULTS[fault]
    edit_in_place(monkeypatch, *edit)
    assert next(failures(model_rows(long_model()))) == name


@pytest.mark.parametrize("edit", HONEST)
def test_an_honest_edit_passes(edit, monkeypatch):
    edit_in_place(monkeypatch, *HONEST[edit])
    assert not list(failures(model_rows(long_model(SHAPES["groups"]))))


@pytest.mark.parametrize("n_mtp", [1, 2])
def test_a_drafter_that_keeps_stale_rows_fails(n_mtp, monkeypatch):
    honest = generate.MTPDrafter.observe

    def observe(self, hidden):
        last = self.modules[-1]
        last.verified_rows = min(last.verified_rows + n_mtp * (hidden.shape[1] > 2), last.cache.length)
        honest(self, hidden)

    monkeypatch.setattr(generate.MTPDrafter, "observe", observe)
    assert list(failures(model_rows(random_model(ODD, vocab_size=257, n_mtp=n_mtp)))) == ["MTP"]


def tied_model():
    """Every expert gets the same score, but for rounding."""
    model = long_model()
    for router in model.routers():
        router.weight.copy_(router.weight[0] + 1e-7 * router.weight)
        router.bias.zero_()
    return model


@pytest.mark.parametrize("engine", [*ENGINES, pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make", [tied_model, lambda: random_llama(257), lambda: random_model(ODD, vocab_size=257, max_seq_len=4)]
)
def test_no_false_alarm_from_tied_routers_a_llama_a_tiny_context_or_int8(make, engine):
    options = {"engine": "fused", "quantize": "int8"} if engine == "int8" else {"engine": engine}
    assert not list(failures(model_rows(make(), **options)))


def test_routers_are_nudged_for_the_samples_only_if_they_tie():
    for model, tied in [(tied_model(), True), (long_model(), False)]:
        generator = generator_for(model, byte_tokenizer())
        assert (untied(generator, [1, 2, 3]) is not generator) == tied


@pytest.mark.slow
@pytest.mark.parametrize(("make", "factor"), [(long_model, 1.0005), (lambda: random_llama(257), 1.005)])
def test_an_engine_that_goes_wrong_after_it_has_started_fails(make, factor, monkeypatch):
    """Each fault is five times the tolerance of its architecture."""
    from workshop.engines.fused.base import Fused

    rows = model_rows(make(), engine="fused")
    honest = Fused.logits
    monkeypatch.setattr(Fused, "logits", lambda self, states, top: factor * honest(self, states, top))
    assert list(failures(rows)) == ["engine"]


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_fused_llama_notices_an_edit(quantize, monkeypatch, capsys):
    model, honest = random_llama(257), llama.attention
    assert generator_for(model, byte_tokenizer(), engine=None, quantize=quantize).target_engine.name == "fused"
    monkeypatch.setattr(llama, "attention", lambda queries, *rest: honest(1.05 * queries, *rest))
    assert generator_for(model, byte_tokenizer(), engine=None).target_engine.name == "torch"
    assert "workshop/models/llama.py gives other logits" in capsys.readouterr().err
    with pytest.raises(UserError, match="would run another model"):
        generator_for(model, byte_tokenizer(), engine="fused", quantize=quantize)


def test_the_command_names_the_cause_and_the_chapter_and_exits_non_zero(small_checkpoint, monkeypatch, capsys):
    edit_in_place(monkeypatch, *SEES_THE_FUTURE)
    monkeypatch.setattr(command, "check_rule", lambda *_: 1 / 0)
    monkeypatch.setattr(command, "check_drafter", lambda *_: 1 / 0)
    with pytest.raises(SystemExit, match="1"):
        check.main("--ckpt small.pt --engine torch --samples 5 --json".split())
    rows = {row["check"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}
    assert (rows["repeating"]["status"], rows["causality"]["status"]) == ("PASS", "FAIL")
    assert "sees later ones" in rows["causality"]["cause"] and rows["causality"]["chapter"].startswith("docs/9")
    assert rows["cache"]["cause"].startswith("the failure of causality above")
    assert "ZeroDivisionError at test_check_models.py" in rows["rule"]["cause"]


# ---- Ordinary runs -----------------------------------------------------------------------------

COMPARE = "--ckpt small.pt --engine torch --compare --draft-length 3 --max-new-tokens 40 --ignore-eos --prompt abc"


@pytest.fixture
def one_lap(monkeypatch):
    monkeypatch.setattr("workshop.terminal.compare.MOST_RUNS", 1)


def test_compare_does_not_blame_rounding_for_a_model_that_sees_the_future(
    small_checkpoint, monkeypatch, one_lap, capsys
):
    edit_in_place(monkeypatch, *SEES_THE_FUTURE)
    with pytest.raises(UserError, match="that was no near-tie; run python check.py"):
        generate.main(COMPARE.split())
    assert "rounding" not in capsys.readouterr().err.lower()


@pytest.mark.parametrize("between", ["tokens", "experts"])
def test_compare_blames_rounding_at_a_near_tie(between, small_checkpoint, monkeypatch, one_lap, capsys):
    """Two of them tie exactly, and a verify pass rounds the other way from a plain step."""
    generator = generate.Generator.load("small.pt", engine="torch", device="cpu")
    model = generator.target_model.requires_grad_(False)
    monkeypatch.setattr(generate.Generator, "load", lambda **_: generator)
    if between == "tokens":
        model.head.register_forward_hook(
            lambda _, __, logits: (
                logits.clamp(max=0).index_fill(-1, torch.tensor([7, 8]), 9)
                + 1e-6 * (logits.shape[1] > 1) * (torch.arange(257) == 8)
            )
        )
    else:
        router = model.routers()[0]
        router.weight[1] = router.weight[0]
        router.bias[:] = torch.tensor([1, 1, 2, -1, -1, -1])
        tipped = "biased = scores + self.bias + 3e-7 * (torch.arange(6) == (x.shape[1] == 4))"
        edit_in_place(monkeypatch, "biased = scores + self.bias", tipped)
    generate.main([*COMPARE.split(), "--temperature", "0"])
    assert "where rounding decided a near-tie" in capsys.readouterr().err


WARNING = "warning: model.py computes something else from the weights of"


@pytest.mark.parametrize("edit", QUIET_EDITS)
def test_a_checkpoint_of_an_edited_model_is_refused_once_the_edit_is_gone(edit, capsys):
    with pytest.MonkeyPatch.context() as patch:
        edit_in_place(patch, *QUIET_EDITS[edit])
        checkpoint.write(checkpoint.pack(long_model(SHAPES["groups"]), byte_tokenizer(), "a", "b"), Path("edited.pt"))
        generate.load_model("edited.pt", "cpu")
        assert not capsys.readouterr().err
    with pytest.raises(UserError, match="restore the edited model.py"):
        generate.load_model("edited.pt", "cpu")


def test_it_is_not_exported_either_but_may_be_trained_on(capsys):
    with pytest.MonkeyPatch.context() as patch:
        edit_in_place(patch, *QUIET_EDITS["activation"])
        checkpoint.write(checkpoint.pack(long_model(), byte_tokenizer(), "a", "b"), Path("edited.pt"))
    with pytest.raises(UserError, match="restore the edited model.py"):
        export.main(["--ckpt", "edited.pt"])
    Path("text.txt").write_text("Some words. " * 99)
    train.main("--init edited.pt --data text.txt --steps 1 --max-seq-len 16 --n-mtp 2 --device cpu".split())
    assert WARNING in capsys.readouterr().err


def test_harmless_edits_near_ties_sixteen_bits_and_old_checkpoints_stay_quiet(monkeypatch, capsys):
    absorbing = long_model().bfloat16()
    absorbing.set_attn_impl("absorb")
    for number, model in enumerate([tied_model(), absorbing, long_model().train()]):
        checkpoint.write(checkpoint.pack(model, byte_tokenizer(), "a", "b"), Path(f"{number}.pt"))
    edit_in_place(monkeypatch, "F.silu(x @ gate.mT)", "(x @ gate.mT) * (x @ gate.mT).sigmoid()")
    for number in range(3):
        generate.load_model(f"{number}.pt", "cpu")
    edit_in_place(monkeypatch, *QUIET_EDITS["activation"])
    monkeypatch.setattr(behaviour, "some_logits", None)
    generate.load_model(str(ROOT / "tests/released/457bbc8/model.pt"), "cpu")
    assert not capsys.readouterr().err
