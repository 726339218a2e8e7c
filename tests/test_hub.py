"""The Llama family, against tiny random transformers models, and loading from folders and the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tokenizers
import torch
from helpers import byte_tokenizer, complete, generator_for, reciting, script

import distill
import engines
from config import UserError
from dataio import hub
from dataio.hub_tokenizer import HubTokenizer
from dataio.tokenizer import load_tokenizer
from generate import Generator

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 260,
    "hidden_size": 36,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 131072,
    "eos_token_id": 0,
    "bos_token_id": 0,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama2": ("Llama", torch.float16, {}),
    "llama3": ("Llama", torch.bfloat16, {"num_key_value_heads": 2, "head_dim": 16, "rope_parameters": LLAMA3_ROPE}),
    "smollm2": ("Llama", torch.bfloat16, {"num_key_value_heads": 3, "tie_word_embeddings": True}),
    "biased": ("Llama", torch.float32, {"attention_bias": True, "rms_norm_eps": 1e-2}),
    "qwen2": ("Qwen2", torch.bfloat16, {"num_key_value_heads": 1, "tie_word_embeddings": True}),
    "qwen3": ("Qwen3", torch.bfloat16, {"num_key_value_heads": 2, "head_dim": 40}),
}
TEMPLATE = "{% for m in messages %}\n{{ bos_token }}{{ m.role }}: {{ m.content }}\n{% endfor %}\n"
TEMPLATE += "{% if add_generation_prompt %}bot:{% endif %}"


def saved(variant="smollm2"):
    family, dtype, options = VARIANTS[variant]
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**SIZES, **options))
    for name, weight in model.named_parameters():
        weight.data.normal_(1 if "norm" in name else 0, 0.2)
    model.to(dtype).save_pretrained("model", max_shard_size="20KB")
    named = {"bos_token": "<|endoftext|>", "eos_token": "<|endoftext|>", "chat_template": TEMPLATE}
    inner = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named).save_pretrained("model")
    return transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)


def edit(file, **changes):
    path = Path("model", file)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("engine", ["torch", pytest.param("fused", marks=pytest.mark.slow)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_transformers(variant, engine):
    theirs, tokens = saved(variant), torch.randint(260, (1, 270))
    generator = Generator.load("model", engine=engine, device="cpu")
    assert {weight.dtype for weight in generator.checkpoint["model"].values()} == {VARIANTS[variant][1]}
    cache = generator.model.new_cache(270)
    logits = [generator.model.forward_trunk(part, cache)[1] for part in tokens.split([5, 1, 3, 4, 257], dim=1)]
    torch.testing.assert_close(torch.cat(logits, dim=1), theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["dflash", "lora-inject"])
def test_a_block_drafter_learns_from_the_models_answers(kind, monkeypatch):
    monkeypatch.setattr(engines, "has_numba", lambda: False)  # no compiling here
    saved("qwen3")
    Path("prompts.txt").write_text("Why?\nHow?\n")
    flags = "--ckpt model --prompts prompts.txt --own-tokens 300 --max-seq-len 32 --steps 12 --evals 2 --device cpu"
    distill.main([*flags.split(), "--drafter", kind])
    assert "user: How?\\nbot:" in next(Path("checkpoints", kind, "tokens").glob("own-*.jsonl")).read_text()
    losses = [json.loads(line)["loss"] for line in Path("checkpoints", kind, "log.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0]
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
        for how in ({}, {"draft": "model", "verify": "match"})
    )
    assert plain["prompt_ids"] == expected["input_ids"] and drafted["accepted"]
    assert plain["ids"] == drafted["ids"] or device.type != "cpu"  # 16-bit arithmetic has near-ties


def test_a_template_cannot_reach_python():
    saved()
    Path("model/chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(UserError, match="chat template failed.*unsafe"):
        load_tokenizer("model").encode_chat([])


def test_sentencepiece_streams_as_it_decodes():
    pieces = ["</s>", "<s>", "▁", "▁Hello", "▁world", "!", *(f"<0x{byte:02X}>" for byte in "雨\n".encode())]
    inner = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True)
    )
    d = tokenizers.decoders
    inner.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1, 0)])
    inner.add_special_tokens(pieces[:2])
    tokenizer = HubTokenizer(inner.to_str(), {"eos_token": "</s>"}, [], "test")
    said = [4, 2, 6, 7, 8, 9, 3, 5, 0]
    for prompt in ([1], [1, 3]):
        meta = complete(
            generator_for(reciting(said, len(pieces), len(prompt)), tokenizer), prompt, temperature=0, draft="other"
        )
        assert tokenizer.decode(prompt) + meta["text"] == tokenizer.decode(prompt + said)
    assert meta["text"] == " world 雨\n Hello!"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2'"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"use_sliding_window": True}, "use_sliding_window"),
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


def test_missing_and_damaged_shards():
    saved()
    shard = next(Path("model").glob("model-00002*"))
    data = shard.read_bytes()
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        hub.load("model")
    shard.write_bytes(data[:-9])
    with pytest.raises(UserError, match="cut short"):
        hub.load("model")


class FakeHub(BaseHTTPRequestHandler):
    """Serves the folder `model` as someone/open, and refuses the rest as the Hub does."""

    def do_HEAD(self):
        path = Path("model", self.path.split("/")[-1])
        refusal = {"gated": (403, "GatedRepo"), "missing": (404, "RepoNotFound")}.get(self.path.split("/")[2])
        status, code = refusal or ((200, "") if path.is_file() else (404, "EntryNotFound"))
        data = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        for header in {
            "X-Error-Code": code,
            "X-Repo-Commit": "a" * 40,
            "ETag": hashlib.sha256(data).hexdigest(),
            "Content-Length": len(data),
        }.items():
            self.send_header(*header)
        self.end_headers()
        return data

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_loading_by_id(tmp_path):
    saved()
    with HTTPServer(("127.0.0.1", 0), FakeHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_OFFLINE": "0",
        }

        def run(name):
            return script("generate.py", "--ckpt", name, "--engine", "torch", "--max-new-tokens", 5, env=env)

        results = {name: run(f"someone/{name}") for name in ("open", "gated", "missing")}
        server.shutdown()
    results["unreachable"] = run("someone/unreachable")
    assert results.pop("open").stdout == run("someone/open").stdout == run("model").stdout != ""
    for result, cause in zip(results.values(), ["is gated", "check the name", "connection"], strict=True):
        assert result.returncode == 1 and cause in result.stderr and result.stderr.count("\n") == 1, result.stderr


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
