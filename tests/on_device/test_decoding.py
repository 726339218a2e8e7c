"""Generating, chatting and evaluating on the device, against the same on the CPU."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import evaluate
import generate
from config import UserError
from generate import Generator

from helpers.common import complete
from standin import counting
from tiny import FLOAT32, SIXTEEN_BITS, pairings, run, write_drafter, write_model

PROMPT = "abcabcabcabcabcabcab"  # more than MoE.FEW_TOKENS, so that both ways of mixing experts run
REQUEST = f"--ckpt model --engine torch --prompt {PROMPT} --max-new-tokens 10 --ignore-eos"
# For a log-probability. bfloat16 keeps 8 bits of a logit, and float16 keeps 11.
TOLERANCE = {"llama-bfloat16": 0.1, "llama-float16": 0.02}


@pytest.fixture
def generated(capsys):
    def generated(flags, device):
        run(generate, f"{REQUEST} --json {flags}", device)
        return json.loads(capsys.readouterr().out)

    return generated


def greedy(drafter):
    """For a lookup, it favours the prompt's own tokens, so that there is something to find."""
    return "--temperature 0" + " --repetition-penalty 0.2" * (drafter == "ngram")


def assert_same(ours, cpus):
    """Counts of drafts would differ if a drafter went wrong on the device, which the text alone would not show."""
    for key in ("ids", "text", "drafted", "accepted"):
        assert ours.get(key) == cpus.get(key)
    np.testing.assert_allclose(ours.get("logprobs", []), cpus.get("logprobs", []), atol=1e-4)


@torch.no_grad()
def logprobs_on_the_cpu(meta):
    """Of the very tokens that the device chose, since a near-tie in 16 bits may lead it to another text."""
    tokens = torch.tensor([meta["prompt_ids"] + meta["ids"]])
    logits = generate.load_model("model", "cpu")[0].forward_trunk(tokens[:, :-1], n_logits=len(meta["ids"]))[1]
    return logits[0].log_softmax(-1)[range(len(meta["ids"])), meta["ids"]]


@pytest.mark.parametrize(
    ("family", "flags"), [("ours", "--attn naive"), ("ours", "--attn absorb"), ("llama-float32", "")]
)
@pytest.mark.parametrize("sampling", ["--temperature 0", "--top-k 20", "--top-k 0 --logprobs"])
def test_plain_decoding_equals_the_cpus(family, flags, sampling, kind, generated):
    write_model(family)
    flags += f" {sampling}"
    assert_same(generated(flags, kind), generated(flags, "cpu"))


@pytest.mark.parametrize(("family", "drafter"), pairings(FLOAT32))
def test_greedy_speculation_equals_the_cpus(family, drafter, kind, generated):
    write_model(family)
    flags = f"{greedy(drafter)} --draft {write_drafter(drafter, family)} --draft-length 3"
    meta = generated(flags, kind)
    assert_same(meta, generated(flags, "cpu"))
    assert meta["drafted"] and meta["ids"] == generated(greedy(drafter), "cpu")["ids"]


@pytest.mark.parametrize(("family", "drafter"), [*pairings(SIXTEEN_BITS), *((name, None) for name in SIXTEEN_BITS)])
def test_16_bit_logits_are_near_the_cpus(family, drafter, kind, generated):
    write_model(family)
    flags = f"--draft {write_drafter(drafter, family)} --draft-length 3" if drafter else ""
    meta = generated(f"{greedy(drafter)} --logprobs {flags}", kind)
    assert meta.get("drafted") or not drafter
    errors = abs(logprobs_on_the_cpu(meta).numpy() - meta["logprobs"])
    assert 1e-5 < errors.max() < TOLERANCE[family]  # with no error at all, the arithmetic was not in 16 bits


@pytest.mark.parametrize("rule", generate.RULES)
def test_each_rule_samples_as_on_the_cpu(rule, kind, generated):
    write_model("ours")
    # topp keeps only the five best tokens, which a random MTP head would never hit.
    drafting = "--draft model --top-k 10" if rule == "topp" else "--draft mtp --top-k 200"
    flags = f"--verify {rule} {drafting} --draft-length 3 --temperature 2"
    meta = generated(flags, kind)
    assert_same(meta, generated(flags, "cpu"))
    assert 0 < meta["accepted"] < meta["drafted"]


@pytest.mark.parametrize(("family", "drafter"), pairings(["ours", "llama-bfloat16"]))
def test_the_draft_length_can_be_left_to_the_program(family, drafter, kind, generated):
    write_model(family)
    meta = generated(f"--logprobs --draft {write_drafter(drafter, family)}", kind)
    np.testing.assert_allclose(meta["logprobs"], logprobs_on_the_cpu(meta), atol=TOLERANCE.get(family, 1e-4))


@pytest.mark.parametrize("flags", ["--compare", "--trace", "--draft dflash"])
def test_the_bundled_model(flags, kind, capsys):
    texts = []
    for device in (kind, "cpu"):
        run(generate, f"--ckpt bundled --engine torch --max-new-tokens 6 --draft-length 2 --json {flags}", device)
        texts.append(json.loads(capsys.readouterr().out.splitlines()[-1])["text"])
    assert texts[0] == texts[1] != ""


def three_turns(device, **options):
    generator = Generator.load("model", device=device, engine="torch")
    chat = generator.chat(temperature=0, max_new_tokens=4, ignore_eos=True, logprobs=True, **options)
    return [chat.send(text).finish() for text in ("a", "bc", "d")]


@pytest.mark.parametrize(("family", "drafter"), [*pairings(["ours", "llama-bfloat16"]), ("llama-float32", None)])
def test_a_chat_carries_its_caches_over_turns(family, drafter, kind):
    write_model(family)
    options = {"draft": write_drafter(drafter, family), "draft_length": 2} if drafter else {}
    with counting() as counts:
        turns = three_turns(kind, **options)
    assert counts.operators and turns[1]["cached_tokens"]
    if family in FLOAT32:
        for ours, cpus in zip(turns, three_turns("cpu", **options), strict=True):
            assert_same(ours, cpus)
    else:
        for meta in turns:
            np.testing.assert_allclose(meta["logprobs"], logprobs_on_the_cpu(meta), atol=TOLERANCE[family])


def test_a_model_that_is_on_the_device_already(kind, device):
    model, _, _ = generate.load_model(write_model("ours"), kind)
    cpus = Generator.load("model", device="cpu", engine="torch")
    generator, request = Generator(model, cpus.tokenizer, device), {"max_new_tokens": 5, "temperature": 0}
    assert (generator.target_engine.name, model.head.weight.device) == ("torch", device)
    assert complete(generator, "Hi", spec=True, **request)["ids"] == complete(cpus, "Hi", **request)["ids"]


@pytest.mark.parametrize("flags", ["--engine fused", "--quantize int8"])
def test_what_needs_a_cpu_says_so(flags, kind):
    with pytest.raises(UserError, match="--device cpu"):
        run(generate, f"--ckpt {write_model('ours')} {flags}", kind)


@pytest.mark.parametrize("family", ["ours", "llama-bfloat16"])
def test_evaluation(family, kind, device):
    write_model(family)
    drafters = " ".join(write_drafter(drafter, family) for drafter in ("smaller", "script", "dflash"))
    Path("prompts.txt").write_text("Why?\n")
    flags = f"--ckpt model --engine torch --draft {drafters} --baselines --benchmarks prompts.txt --block-size 3"
    run(evaluate, f"{flags} --temperature 0 --max-new-tokens 5 --ignore-eos", kind)
    results = [path.read_text() for path in Path("results").glob("eval-*.json")]
    assert len(results) == 5  # with the block drafter's two baselines
    for text in results:
        figures = json.loads(text)["prompts.txt"]
        assert figures["total_tokens"] == 5 and str(device) in text and ("Stand-in" in text) == (kind == "cuda")
        assert figures["identical_to_plain"] == 1 or family in SIXTEEN_BITS
