"""What decoding asks of a device: waits, bytes and operators. These are counts, and say nothing of speed."""

import pytest
import torch

from decoding.engine import TopK, TorchEngine
from workshop.checking.toys import toy_tokenizer
from workshop.engines.compiled import Compiled

import standin
from helpers.common import ODD, block_network, complete, generator_for, random_llama, random_model

VOCABULARY = 20_000  # so that one whole row is four times what a round may read
ROUND_BYTES = 20_000
PREFILL = 1  # the wait for the prompt's pass
SAMPLINGS = {"greedy": {"temperature": 0}, "top-k": {"temperature": 0.8, "top_k": 50, "top_p": 0.95}}


@pytest.fixture(scope="module")
def tokenizer():
    return toy_tokenizer(*(f"w{i}" for i in range(VOCABULARY - 1)))


def rounds_of(generator, **options):
    """The counts of one request, without its start-up, and its result."""
    completion = generator.stream([1, 2, 3, 1, 2], max_new_tokens=10, ignore_eos=True, **options)
    with standin.counting() as counts:
        return counts, completion.finish()


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("draft", ["mtp", "other", "fewer tokens", "dflash", "lora-inject"])
def test_a_round_reads_only_candidates_and_waits_once_to_verify(draft, sampling, tokenizer, device):
    model = random_model(ODD, vocab_size=VOCABULARY)
    generator = generator_for(model, tokenizer, device=device)
    generator.draft_models["fewer tokens"] = TorchEngine(random_model(ODD, vocab_size=VOCABULARY - 3).to(device))
    generator.draft_models |= {kind: block_network(kind, model).for_decoding() for kind in ("dflash", "lora-inject")}
    counts, meta = rounds_of(generator, draft=draft, draft_length=3, **SAMPLINGS[sampling])
    assert meta["drafted"] > meta["rounds"] and counts.read_bytes < ROUND_BYTES * meta["rounds"]
    # LoRA-Inject's drafts do not depend on each other, so they come at once.
    drafting = meta["rounds"] if draft == "lora-inject" else meta["drafted"]
    assert counts.waits <= PREFILL + meta["rounds"] + drafting


def test_a_draft_model_that_stops_when_unsure_reads_only_candidates(tokenizer, device):
    target, small = (random_model(ODD, vocab_size=VOCABULARY, n_layers=layers) for layers in (12, 1))
    counts, meta = rounds_of(generator_for(target, tokenizer, small.to(device), device), draft="other", temperature=0)
    assert meta["drafted"] and counts.read_bytes < ROUND_BYTES * meta["rounds"] / 2


def test_the_compiled_engine_reads_only_candidates(tokenizer, device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(Compiled, "backend", "eager")
    generator = generator_for(random_model(ODD, vocab_size=VOCABULARY), tokenizer, device=device, engine="compiled")
    counts, meta = rounds_of(generator, draft_length=3)
    assert counts.read_bytes < ROUND_BYTES * meta["rounds"]
    assert counts.waits == PREFILL + meta["rounds"] + meta["drafted"]


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}, {"top_k": 0, "top_p": 0.5}], ids=str)
def test_a_seed_gives_the_cpus_text_whether_rows_are_narrowed_or_not(options, tokenizer, device):
    request = SAMPLINGS["top-k"] | options | {"max_new_tokens": 12, "draft_length": 2}
    texts = [
        complete(generator_for(random_model(ODD, vocab_size=VOCABULARY), tokenizer, device=where), [1, 2], **request)
        for where in ("cpu", device)
    ]
    assert texts[0]["ids"] == texts[1]["ids"]


def test_a_16_bit_head_is_not_widened_in_slices(device):
    engine = TorchEngine(random_llama(200_000).to(device))
    states = torch.randn(7, engine.cfg.dim).to(device)  # a block drafter's are float32
    with standin.counting() as counts:
        engine.head(states, TopK(50, 200_000))
    assert counts.by_operator["mm"] == counts.waits == 1 and counts.operators <= 8


@pytest.mark.parametrize("build", [lambda: random_model(ODD), lambda: random_llama(8)], ids=["ours", "llama"])
def test_only_a_verify_pass_has_a_mask(build, device):
    engine = TorchEngine(build().to(device))
    cache, seen = engine.new_cache(16), []
    for tokens in ([1, 2, 3], [4], [5, 6]):
        with standin.counting() as counts:
            engine.step(tokens, cache, 1)
        seen.append({(call.has_mask, call.is_causal) for call in counts.attention})
    assert seen == [{(False, True)}, {(False, False)}, {(True, False)}]


@pytest.mark.parametrize("build", [lambda: random_model(ODD), lambda: random_llama(8)], ids=["ours", "llama"])
def test_a_pass_that_leaves_one_query_over_has_the_cpus_logits(build, device):
    def logits(place):
        engine = TorchEngine(build().to(place))
        engine.step([1, 2], cache := engine.new_cache(35), 1)
        return torch.tensor(engine.step([token % 7 for token in range(33)], cache, 1).logits)

    torch.testing.assert_close(logits(device), logits("cpu"), atol=0.1, rtol=0)  # the Llama computes in 16 bits
