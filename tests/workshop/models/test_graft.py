"""An MTP head on a frozen model of the Llama family: how it trains, and that drafting with it is exact."""

from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import check
import distill
import evaluate
import export
import generate
from config import GRAFTING, SpecConfig, UserError
from dataio import checkpoint
from dataio.saving import recover_lines
from decoding.engine import TorchEngine
from training.head_run import unrolled
from workshop.checking.invariants import rounds_of
from workshop.distilling import graft_loss, kinds
from workshop.distilling import states as states_module
from workshop.distilling.graft_loss import GraftLoss, Passages
from workshop.distilling.states import StateFiles
from workshop.distilling.warm_start import warm_start
from workshop.engines import launcher
from workshop.models import drafter_file
from workshop.models.llama import Llama

from helpers.common import SOME_BYTES, UNFILTERED, byte_tokenizer, complete, generator_for, graft_on, random_llama
from helpers.hub_folders import VARIANTS, saved
from helpers.rounds import PENALTIES, TOKENS, largest_error
from helpers.runs import fit_drafter
from helpers.server import chat_tokenizer, serving


def with_head(target, tokenizer=None, vocabulary=SOME_BYTES, **options):
    """A generator, for which draft="head.pt" is a head that went through its file."""
    checkpoint.write(drafter_file.pack(graft_on(target, vocabulary), "model", ""), Path("head.pt"))
    return generator_for(target, tokenizer or byte_tokenizer(), **options)


def fit_head(flags=""):
    Path("prompts.txt").write_text("".join(f"What is {number} times two?\n" for number in range(40)))
    fit_drafter(f"--ckpt model --prompts prompts.txt --max-seq-len 48 --own-tokens 300 --draft-vocab 200 {flags}")


def forced(generator, **options):
    number = count()

    def keep_in_turn(drafts, q, p, rng, position):
        return next(number) % (len(drafts) + 1), rng.choose(p[0], position)

    speculation = {"draft": "head.pt", "draft_length": 3, "verify": keep_in_turn, "ignore_eos": True}
    return rounds_of(generator.stream([5, 6, 7], max_new_tokens=20, **UNFILTERED | speculation | options))


# ---- Decoding


@pytest.mark.parametrize("settings", [{}, {"top_k": 2, "temperature": 0.7}, PENALTIES])
def test_the_output_is_exact_although_some_tokens_are_never_drafted(settings):
    generator = with_head(random_llama(5, n_layers=1), TOKENS, vocabulary=[1, 3])
    assert largest_error(generator, settings | {"max_new_tokens": 2}, draft="head.pt", draft_length=1) < 1e-6


def test_generate_pys_own_drafter_drafts_as_the_head_was_trained_after_any_rollback():
    target = random_llama(257)
    generator = with_head(target)
    assert type(generator.drafter("head.pt", 8)) is generate.MTPDrafter
    rounds = [(before, round) for before, round in forced(generator) if len(round.drafts) == 3]
    assert {round.accepted for _, round in rounds} == {0, 1, 2, 3}
    for before, round in rounds:
        tokens = torch.tensor([before + round.drafts[:2]])
        with torch.no_grad():
            steps = list(unrolled(graft_on(target), target.forward_trunk(tokens)[0], tokens, 3, len(before) - 2))
        for q, logits in zip(round.q, steps, strict=True):
            np.testing.assert_allclose(q[SOME_BYTES], logits[0, 0].softmax(-1), atol=1e-5)
            assert not q[::2].any()


def test_a_head_catches_up_on_several_states_in_16_bits_as_a_gpu_gives_them():
    engine = TorchEngine(graft_on(random_llama(257)))
    states = list(torch.randn(3, 24).half())
    cache = engine.new_cache(3, mtp=True)
    engine.mtp_step(states[:1], [5], cache, 0)
    found = engine.mtp_step(states[1:], [6, 7], cache, 0).logits
    expected = engine.mtp_step(states, [5, 6, 7], engine.new_cache(3, mtp=True), 0).logits
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("as_stored", "tolerance"), [pytest.param(True, 1e-4, marks=pytest.mark.slowest), (False, 0.1)]
)
def test_the_fused_kernels_give_the_q_that_torch_gives(as_stored, tolerance):
    pytest.importorskip("numba")
    target = random_llama(257)
    fused = with_head(target, engine="fused")
    fused.launcher.draft_as_stored = as_stored
    for top_k in (0, 200):  # whole rows, and more candidates than the head has tokens
        found, expected = (forced(each, top_k=top_k)[0][1] for each in (fused, with_head(target)))
        np.testing.assert_allclose(found.q[0], expected.q[0], rtol=tolerance)
    head = fused.draft_models["head.pt"]
    assert (head.name, head.precision == torch.int8) == ("fused", not as_stored)

    prompts = ["abc", "abd", "hello there"]
    options = {"max_new_tokens": 12, "top_k": 5}
    together = fused.generate_many(prompts, parallel=3, draft="head.pt", verify="match", draft_length=3, **options)
    assert [meta["ids"] for meta in together] == [fused.stream(each, **options).finish()["ids"] for each in prompts]


@pytest.mark.parametrize("regex", [None, "ab[a-h]{3}bd[0-9]+"])
def test_a_chats_second_turn_drafts_as_if_it_had_read_the_whole_conversation(regex):
    if regex:
        pytest.importorskip("llguidance")
    generator = with_head(random_llama(257, max_seq_len=120), chat_tokenizer())
    options = {"max_new_tokens": 10, "regex": regex, **UNFILTERED}
    drafting = {"draft": "head.pt", "draft_length": 3, "verify": "match"}
    chat = generator.chat(**options, **drafting)
    chat.send("Hi").finish()
    second = chat.send("And?")
    rounds = rounds_of(second)
    assert second.meta["cached_tokens"]
    assert second.ids == generator.stream(second.prompt_ids, sample=1, **options).finish()["ids"]
    afresh = rounds_of(generator.stream(second.prompt_ids, sample=1, **options, **drafting))
    for (_, found), (_, expected) in zip(rounds, afresh, strict=True):
        np.testing.assert_allclose(found.q, expected.q, atol=1e-5)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
def test_the_server_drafts_with_a_head():
    generator = with_head(random_llama(257), chat_tokenizer())
    with serving(generator, spec=SpecConfig(draft="head.pt", draft_length=2, verify="match")) as server:
        answer = server.complete(n=2, seed=3, temperature=1)
    plain = [server.solo(sample=sample, seed=3, temperature=1)["text"] for sample in range(2)]
    assert [choice.text for choice in answer.choices] == plain
    assert answer.usage.completion_tokens_details.rejected_prediction_tokens


def test_a_head_cannot_be_exported():
    with_head(random_llama(257))
    with pytest.raises(UserError, match="is an MTP head, which only"):
        export.main(["--draft", "head.pt"])


def test_a_head_is_refused_by_another_model_and_when_its_file_is_damaged():
    with_head(random_llama(257))
    with pytest.raises(UserError, match="trained for other weights"):
        complete(generator_for(random_llama(257, n_layers=1), byte_tokenizer()), draft="head.pt")
    for wrong in (3, 257):  # a token twice, and one that the model lacks
        contents = checkpoint.read_any("head.pt")
        contents["weights"]["vocabulary"][0] = wrong
        with pytest.raises(UserError, match="do not fit its configuration"):
            drafter_file.unpack_graft(contents, "head.pt", random_llama(257))


# ---- Training


def test_only_the_answer_is_learned_and_each_draft_meets_the_targets_row_for_its_token():
    target = random_llama(257)
    tokens = torch.arange(10, 22)
    passage = torch.cat([~tokens[:5], tokens[5:]])
    objective = GraftLoss(graft_on(target), StateFiles(Path("states"), TorchEngine(target)), 2, GRAFTING).eval()
    p = target.forward_trunk(tokens[None])[1].softmax(-1)[0, :, SOME_BYTES]
    (first, _, scored), (second, _, _) = objective.drafted(passage[None])
    assert scored.all()
    torch.testing.assert_close(first[0], p[4:10], atol=2e-3, rtol=0)  # the last token of the prompt predicts the answer
    torch.testing.assert_close(second[0], p[5:11], atol=2e-3, rtol=0)


def test_the_warm_start_finds_a_next_state_that_is_linear_in_the_token():
    target = random_llama(257)

    class Embeddings(StateFiles):
        def of(self, tokens):
            return target.norm(target.embed[tokens].float())

    tokens = np.random.default_rng(0).integers(257, size=4000)
    states = Embeddings(Path("states"), None)
    graft = graft_on(target)
    warm_start(graft, Passages(byte_tokenizer(), tokens, tokens, 1, "", "", "", window=40), states, GRAFTING)
    hidden = states.of(tokens[:9].tolist())[None]
    guessed, _ = graft.mtp_forward(hidden[:, :-1], torch.tensor(tokens[None, 1:9]))
    torch.testing.assert_close(guessed, hidden[:, 1:], atol=0.01, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("is_wide", [False, True])
def test_only_a_wide_head_keeps_the_merge_that_least_squares_found(is_wide, monkeypatch):
    saved()
    monkeypatch.setattr(launcher, "has_numba", lambda: False)
    monkeypatch.setattr(kinds, "WIDE", 1 if is_wide else kinds.WIDE)
    fit_head("--stop-at 1")
    before = checkpoint.read_any("checkpoints/last.pt")["weights"]
    fit_head("--resume --stop-at 2")
    after = checkpoint.read_any("checkpoints/last.pt")["weights"]
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert ("mtp.0.merge.weight" in unchanged) == is_wide
    assert "mtp.0.block.attn.out.weight" not in unchanged


def test_training_in_bfloat16_gives_nearly_the_same_loss(monkeypatch):
    target = random_llama(257)
    objective = GraftLoss(graft_on(target), StateFiles(Path("states"), TorchEngine(target)), 2, GRAFTING)
    passage = torch.arange(10, 22)[None]
    exact, _ = objective(passage)
    monkeypatch.setattr(graft_loss, "gains_by_bfloat16", lambda weight: True)
    rounded, _ = objective(passage)
    rounded.backward()
    assert 0 < abs(rounded - exact) < 0.02 * exact


def test_states_past_the_bound_on_disk_are_computed_again(monkeypatch):
    monkeypatch.setattr(states_module, "MOST_BYTES", 2 * 24 * 5)
    states = StateFiles(Path("states"), TorchEngine(random_llama(257)))
    first, second = states.of([1, 2, 3]), states.of([4, 5, 6])
    assert len(list(Path("states").iterdir())) == 1
    assert torch.equal(states.of([1, 2, 3]), first) and torch.equal(states.of([4, 5, 6]), second)


@pytest.mark.parametrize("kept", [0, 40, 140])
def test_states_whose_file_was_cut_short_are_computed_again(kept):
    states = StateFiles(Path("states"), TorchEngine(random_llama(257)))
    expected = states.of([1, 2, 3])
    file = states.path([1, 2, 3])
    whole = file.read_bytes()
    file.write_bytes(whole[:kept])
    assert torch.equal(states.of([1, 2, 3]), expected)
    assert file.read_bytes() == whole


@pytest.mark.slow
def test_the_states_that_were_seen_while_writing_are_the_ones_that_training_reads(monkeypatch):
    """The model writes ASCII alone here, so that its text gives back the very tokens that it wrote."""
    saved()
    monkeypatch.setattr(launcher, "has_numba", lambda: False)
    with_logits = Llama.with_logits
    letters = byte_tokenizer().encode("abcdef")

    def only_letters(self, hidden, n_logits):
        hidden, logits = with_logits(self, hidden, n_logits)
        return hidden, logits + 50 * torch.isin(torch.arange(260), torch.tensor(letters))

    of = StateFiles.of
    asked = []

    def already_there(self, tokens):
        asked.append(self.path(tokens).exists())
        expected = self.teacher.step(tokens, self.teacher.new_cache(len(tokens)), 0).hidden[0]
        torch.testing.assert_close(of(self, tokens), expected, atol=1e-2, rtol=0)
        return of(self, tokens)

    monkeypatch.setattr(Llama, "with_logits", only_letters)
    monkeypatch.setattr(StateFiles, "of", already_there)
    fit_head("--steps 2")
    assert asked and all(asked)


@pytest.mark.slow
def test_a_run_learns_resumes_exactly_and_serves_the_other_scripts(capsys, monkeypatch):
    saved()
    monkeypatch.setattr(launcher, "has_numba", lambda: False)
    fit_head("--steps 12 --evals 3 --out whole")
    fit_head("--steps 12 --evals 3 --stop-at 5")
    fit_head("--steps 12 --evals 3 --resume")
    whole, resumed = (checkpoint.read_any(f"{folder}/last.pt") for folder in ("whole", "checkpoints"))
    torch.testing.assert_close(whole["weights"], resumed["weights"], atol=0, rtol=0)
    assert all(name.startswith("mtp.") or name == "vocabulary" for name in whole["weights"])
    assert len(whole["weights"]["vocabulary"]) == 200

    first, *_, last = (entry["val_reject"] for entry in recover_lines(Path("whole/log.jsonl")) if "val_reject" in entry)
    assert last < first

    fit_drafter("--ckpt model --max-seq-len 96 --init whole --steps 1 --lr 1e-9 --adam-lr 1e-9 --out further")
    torch.testing.assert_close(checkpoint.read_any("further")["weights"], checkpoint.read_any("whole")["weights"])

    capsys.readouterr()
    load = ["--ckpt", "model", "--draft", "whole", "--engine", "torch"]
    generate.main([*load, "--chat", "--prompt", "Hi", "--compare", "--max-new-tokens", "8"])
    assert "the same text" in "".join(capsys.readouterr())
    evaluate.main([*load, "--num-samples", "1", "--max-new-tokens", "4"])
    assert "whole" in capsys.readouterr().out
    check.main([*load, "--only", "drafter"])
    assert "PASS" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    "variant",
    [each if each in ("qwen3", "granite4") else pytest.param(each, marks=pytest.mark.slowest) for each in VARIANTS],
)
def test_every_family_takes_a_head(variant):
    saved(variant)
    Path("text.txt").write_text("One and two make three. " * 30)
    arguments = "--ckpt model --data text.txt --max-seq-len 24 --steps 1 --evals 1 --device cpu --stop-at 1"
    distill.main(arguments.split())
    generator = generate.Generator.load("model", engine="torch")
    options = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    drafted = complete(generator, "One", draft="checkpoints/distilled", draft_length=2, **options)
    assert drafted["ids"] == complete(generator, "One", **options)["ids"]


def test_flags_for_the_other_kind_of_head_are_refused():
    saved()
    with pytest.raises(UserError, match="--bias-rate does nothing"):
        fit_head("--bias-rate 0.1")
    with pytest.raises(UserError, match="--draft-vocab does nothing"):
        fit_drafter("--ckpt bundled --draft-vocab 100")
