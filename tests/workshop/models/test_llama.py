"""The Llama family, against transformers."""

import json
from pathlib import Path

import pytest
import torch

import distill
import generate
from config import DrafterConfig, UserError
from generate import Generator
from workshop.drafters.user_drafter import Target
from workshop.engines import launcher
from workshop.models import hub
from workshop.models.lora_inject import LoRAInject

from helpers.common import ENGINES, complete
from helpers.hub_folders import LLAMA3_ROPE, VARIANTS, assert_logits_equal, edit, saved, transformers


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("variant", VARIANTS)
@torch.inference_mode()
def test_logits_equal_transformers(variant, engine):
    theirs, tokens = saved(variant), torch.randint(260, (1, 270))
    generator = Generator.load("model", engine=engine, device="cpu")
    assert {weight.dtype for weight in generator.checkpoint["model"].values()} == {VARIANTS[variant][1]}
    cache = generator.target_engine.new_cache(270)
    logits = [
        Target(generator.target_engine).forward_trunk(part, cache)[1] for part in tokens.split([5, 1, 3, 4, 257], dim=1)
    ]
    torch.testing.assert_close(torch.cat(logits, dim=1), theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("engine", ENGINES)
@torch.inference_mode()
def test_granites_final_states_give_its_logits_by_the_head_alone(engine):
    saved("granite4")
    generator = Generator.load("model", engine=engine, device="cpu")
    hidden, logits = Target(generator.target_engine).forward_trunk(torch.randint(260, (1, 5)))
    torch.testing.assert_close(hidden @ generator.target_model.head.float().T, logits, atol=1e-4, rtol=0)


@torch.inference_mode()
def test_an_untrained_lora_inject_runs_granites_own_layers():
    """With a mask that is the anchor's embedding and no context, every slot is as the anchor alone would be."""
    theirs, anchor = saved("granite4"), torch.tensor([[7]])
    model = hub.load("model")[0]
    network = LoRAInject(DrafterConfig("lora-inject"), model)
    network.mask_embedding.copy_(model.embed[7])
    slots = network(anchor, torch.tensor([0]), network.new_cache(0).rows)
    torch.testing.assert_close(model.with_logits(slots[0], 1)[1], theirs(anchor).logits, atol=1e-4, rtol=0)


def test_granites_stacked_matrices_are_read_again_as_they_were_loaded():
    saved("granite4")
    model = hub.load("model", resident=False)[0]
    assert all(model.read(name).equal(weight) for name, weight in model.weights.items())


@pytest.mark.parametrize("kind", ["dflash", "lora-inject"])
@pytest.mark.slow
def test_a_block_drafter_learns_from_the_models_answers(kind, monkeypatch):
    monkeypatch.setattr(launcher, "has_numba", lambda: False)  # no compiling here
    saved("qwen3")
    Path("prompts.txt").write_text("Why?\nHow?\n")
    flags = "--ckpt model --prompts prompts.txt --own-tokens 300 --max-seq-len 32 --steps 12 --evals 2 --device cpu"
    distill.main([*flags.split(), "--drafter", kind])
    assert "user: How?\\nbot:" in next(Path("checkpoints", kind, "tokens").glob("own-*.jsonl")).read_text()
    log = map(json.loads, Path("checkpoints", kind, "log.jsonl").read_text().splitlines())
    halfway, at_the_end = (entry["val_reject"] for entry in log if "val_reject" in entry)
    assert at_the_end < halfway  # on the same text, unlike the losses of two steps
    generator, request = Generator.load("model", device="cpu"), {"prompt": "Hi", "temperature": 0, "max_new_tokens": 9}
    meta = complete(generator, draft=f"checkpoints/{kind}", draft_length=3, **request)
    assert meta["drafted"] and meta["ids"] == complete(generator, **request)["ids"]


def test_the_older_spelling_of_rope_scaling():
    saved("llama3")
    expected = hub.load("model")[0].cfg
    edit(
        "config.json",
        rope_parameters=None,
        rope_theta=500,
        rope_scaling={k: v for k, v in LLAMA3_ROPE.items() if k != "rope_theta"},
    )
    assert hub.load("model")[0].cfg == expected


def test_smollm3_may_give_only_the_interval_of_its_unrotated_layers():
    theirs = saved("smollm3", num_hidden_layers=5, no_rope_layers=None, no_rope_layer_interval=2)
    edit("config.json", no_rope_layers=None)
    assert hub.load("model")[0].cfg.unrotated == (1, 3)
    assert_logits_equal(theirs)
    edit("config.json", no_rope_layers=[1])
    with pytest.raises(UserError, match="an entry for each layer"):
        hub.load("model")


def test_spec_with_no_drafter_says_how_to_name_one(capsys):
    saved()
    for flags, hints in [("--spec", 1), ("--draft ngram", 0), ("", 0)]:
        generate.main(f"--ckpt model --engine torch --prompt a --prompt b --max-new-tokens 2 {flags}".split())
        assert capsys.readouterr().err.count("only text that repeats") == hints


def test_chat_end_tokens_and_drafting(device):
    saved()
    edit("generation_config.json", eos_token_id=[0, 7])
    generator, messages = (
        Generator.load("model", engine="torch", device=str(device)),
        [{"role": "user", "content": "{{ 雨 }}"}],
    )
    assert generator.tokenizer.eos_ids == {0, 7}
    expected = transformers.AutoTokenizer.from_pretrained("model").apply_chat_template(
        messages, add_generation_prompt=True
    )
    plain, drafted = (
        generator.stream(messages, max_new_tokens=20, **how).finish()
        for how in ({}, {"draft": "model", "draft_length": 2, "verify": "match"})
    )
    assert plain["prompt_ids"] == expected["input_ids"] and drafted["accepted"]
    assert plain["ids"] == drafted["ids"] or device.type != "cpu"  # 16-bit arithmetic has near-ties


@pytest.mark.parametrize("engine", ENGINES)
def test_a_fine_tune_with_an_added_token_and_its_base_as_the_drafter(engine):
    model, tokenizer = saved("llama2", vocab_size=257), transformers.AutoTokenizer.from_pretrained("model")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    model.resize_token_embeddings(258, mean_resizing=False)
    model.lm_head.weight.data[257] = 2 * model.lm_head.weight.data.std() * torch.randn(36)
    for part in (model, tokenizer):
        part.save_pretrained("tuned")
    generator, said = Generator.load("tuned", engine=engine, device="cpu"), []
    for controls in ({"top_k": 9}, {"frequency_penalty": -0.5}):
        request = {"prompt": "a[PAD]", "max_new_tokens": 60, "ignore_eos": True, **controls}
        meta = complete(generator, draft="model", draft_length=3, verify="match", **request)
        assert meta["ids"] == complete(generator, **request)["ids"] and meta["accepted"]
        said += meta["ids"]
    assert meta["prompt_ids"][-1] == 257 and 257 in said


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"rope_parameters": {"rope_theta": "high"}}, "malformed"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "never run"),
        ({"num_attention_heads": None}, "malformed"),
        ({"num_hidden_layers": 3}, "lacks the weight"),
        ({"num_hidden_layers": 1}, "does not describe"),
        ({"vocab_size": 10**12}, "GB of memory"),
    ],
)
def test_what_is_not_supported_is_refused(changes, cause):
    saved()
    edit("config.json", **changes)
    with pytest.raises(UserError, match=cause):
        hub.load("model")


def test_a_model_that_fits_only_in_int8_is_loaded_for_that(monkeypatch):
    weights = saved().num_parameters()
    monkeypatch.setattr(hub, "memory_bytes", lambda: 1.5 * weights)
    with pytest.raises(UserError, match="GB of memory.*--quantize int8"):
        Generator.load("model")
    assert hub.load("model", resident=False)[0].read
    monkeypatch.setattr(hub, "memory_bytes", lambda: weights)
    with pytest.raises(UserError, match="use a smaller model$"):
        Generator.load("model", quantize="int8")


@pytest.mark.slow
def test_smollm2_says_what_it_says_in_transformers():
    name, messages = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "Name three rivers, 请。"}]
    try:
        generator = Generator.load(name, device="cpu")
    except UserError as error:
        if "cannot fetch" not in str(error):
            raise
        pytest.skip(f"offline: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = theirs.generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    for how in ({}, {"draft": "ngram"}):
        meta = generator.stream(messages, temperature=0, max_new_tokens=24, **how).finish()
        assert meta["prompt_ids"] + meta["ids"] == expected
        assert meta["text"] == tokenizer.decode(meta["ids"], skip_special_tokens=True)
