"""The Llama family, against tiny random transformers models, and loading from folders and the Hub."""

import hashlib
import json
import os
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import tokenizers
import torch
from helpers import ENGINES, byte_tokenizer, complete, generator_for, reciting

import distill
import engines
from config import UserError
from dataio import hub
from dataio.hub_files import snapshot
from dataio.hub_tokenizer import HubTokenizer
from dataio.loading import is_hugging_face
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


def saved(variant="smollm2", **changes):
    family, dtype, options = VARIANTS[variant]
    options = SIZES | options | changes
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**options))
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


def assert_logits_equal(theirs, name="model"):
    tokens = torch.randint(257, (1, 9))
    torch.testing.assert_close(hub.load(name)[0].forward_trunk(tokens)[1], theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("first", "second"), [("20KB", "1GB"), ("1GB", "20KB")])
def test_a_save_over_one_that_was_sharded_otherwise(first, second, capsys):
    model = saved()
    model.save_pretrained("old", max_shard_size=first)
    model.model.norm.weight.data.neg_()
    for file in Path("model").glob("model*"):
        file.unlink()
    model.save_pretrained("model", max_shard_size=second)
    for stale in Path("old").glob("model*"):  # which of these a save leaves behind depends on its version
        os.utime(shutil.copy(stale, "model"), (1e9, 1e9))
    assert_logits_equal(model)
    assert "holds two saves" in capsys.readouterr().err


def test_a_whole_save_over_a_sharded_one():
    model = saved()
    model.model.norm.weight.data.neg_()
    model.save_pretrained("model")
    assert_logits_equal(model)


def test_a_tied_table_under_the_heads_name():
    model = saved()
    Path("model/model.safetensors.index.json").unlink()
    pytest.importorskip("safetensors.torch").save_model(model, "model/model.safetensors")
    assert_logits_equal(model)
    assert hub.load("model", resident=False)[0].read("model.embed_tokens.weight").equal(model.lm_head.weight)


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


TURN = {"content": "<turn>", "special": True, "normalized": False}


@pytest.mark.parametrize(
    ("file", "listed"),
    [
        ("tokenizer_config.json", {"added_tokens_decoder": {"257": TURN}}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"258": TURN | {"rstrip": True}, "257": {"content": "b"}}}),
        ("tokenizer_config.json", {"additional_special_tokens": ["<turn>"]}),
        ("tokenizer_config.json", {"extra_special_tokens": ["<turn>"], "pad_token": "<pad>"}),
        ("tokenizer_config.json", {"eos_token": "<turn>"}),
        ("special_tokens_map.json", {"eos_token": TURN}),
    ],
)
def test_tokens_that_tokenizer_json_lacks(file, listed):
    saved()
    Path("model/special_tokens_map.json").write_text("{}")
    edit(file, **listed)
    ours, theirs = load_tokenizer("model"), transformers.AutoTokenizer.from_pretrained("model")
    assert len(ours.encode("a<turn>b")) == 3 and ours.eos_id == theirs.eos_token_id
    ids = ours.encode("a<turn> b<pad>")
    assert ids == theirs.encode("a<turn> b<pad>") and ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_a_listed_token_with_no_row_in_the_model_stays_text():
    saved(vocab_size=257)
    edit("tokenizer_config.json", pad_token="<pad>")
    assert len(hub.load("model")[1].encode("<pad>")) == 5


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}\n  {% generation %}\n{{ m.content }}\n  {%- endgeneration %}\n!{% endfor %}",
        "{{ messages | tojson(ensure_ascii=False) }}{{ messages | tojson(indent=1, ensure_ascii=True) }}",
        "{{ messages | tojson }}{{ sep_token }}{% for m in messages %}{% break %}{% endfor %}{{ strftime_now('%%') }}",
    ],
)
def test_template_features(template):
    saved()
    edit("tokenizer_config.json", sep_token="<sep>")
    Path("model/chat_template.jinja").write_text(template)
    messages = [{"role": "user", "content": "<雨>"}]
    expected = transformers.AutoTokenizer.from_pretrained("model").apply_chat_template(messages)["input_ids"]
    assert load_tokenizer("model").encode_chat(messages) == expected


@pytest.mark.parametrize("how", [{}, {"draft": "other", "draft_length": 4}])
@pytest.mark.parametrize(("stop", "text"), [("<|im_start|>", "a"), ("<|im_start|>c", "a<|im_start|>b"), ("c", "ab")])
def test_a_stop_string_that_spells_a_special_token(stop, text, how):
    listed = {"additional_special_tokens": ["<|im_start|>"]}
    tokenizer = HubTokenizer(byte_tokenizer().to_json(), listed, [], "test")
    generator = generator_for(reciting(tokenizer.encode("a<|im_start|>b<|im_start|>cd"), 258), tokenizer)
    meta = complete(generator, stop=stop, temperature=0, **how)
    assert (meta["text"], meta["finish_reason"]) == (text, "stop")


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "other", "PEFT adapter.*merge_and_unload"),
        (["config.json", "tokenizer.json", "pytorch_model.bin"], "other", "pytorch_model.bin.*save_pretrained"),
        (["config.json", "tokenizer.model", "model.safetensors"], "other", "lacks tokenizer.json.*AutoTokenizer"),
        (["q4.gguf"], "other", "GGUF.*safetensors"),
        (["q4.gguf"], "other/q4.gguf", "GGUF.*safetensors"),
        (["config.json", "model.safetensors"], "other/model.safetensors", "give the folder"),
    ],
)
def test_another_layout_is_named_with_its_remedy(files, name, cause, small_checkpoint):
    saved()
    Path("other").mkdir()
    for file in files:
        shutil.copy(Path("model", file) if Path("model", file).exists() else "model/config.json", Path("other", file))
    with pytest.raises(UserError, match=cause):
        Generator.load(name)
    with pytest.raises(UserError, match=cause):
        Generator.load(small_checkpoint, engine="torch").stream("a", draft=name)


def test_a_training_folder_may_hold_an_export(small_checkpoint):
    Path(small_checkpoint).rename("best.pt")
    Path("model.gguf").touch()
    assert Generator.load(".", engine="torch").checkpoint["prompt"] == "Hello"


class FakeHub(BaseHTTPRequestHandler):
    """Serves each local folder as someone/FOLDER, and refuses as the Hub does."""

    def do_HEAD(self):
        folder, rest = self.path.partition("?")[0].partition("someone/")[2].partition("/")[::2]
        files = {path.name: path.read_bytes() for path in Path(folder).glob("*")}
        status, code, data = 200, "", files.get(rest.split("/")[-1], b"")
        if self.server.down:
            status, data = 503, b""
        elif not files:
            status, code = {"gated": (403, "GatedRepo")}.get(folder, (404, "RepoNotFound"))
        elif rest.startswith("tree"):
            listing = [{"type": "file", "path": name, "size": len(files[name]), "oid": name} for name in files]
            data = json.dumps(listing).encode()
        elif self.path.startswith("/api"):
            data = json.dumps({"id": f"someone/{folder}", "sha": "a" * 40}).encode()
        self.server.asked.append(self.path)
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


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    library = pytest.importorskip("huggingface_hub")
    with HTTPServer(("127.0.0.1", 0), FakeHub) as server:
        server.down, server.asked, address = False, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(library.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(library, "snapshot_download", partial(library.snapshot_download, endpoint=address))
        monkeypatch.setattr(library, "list_repo_files", library.HfApi(address).list_repo_files)
        yield server
        server.shutdown()
    snapshot.cache_clear()


def test_loading_by_id_fetches_only_what_is_read(fake_hub, capsys):
    theirs = saved()
    for name in ("model/modeling.py", "model/pytorch_model.bin", "pickled/pytorch_model.bin", "someone/notes.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("unread")
    assert is_hugging_face("someone/model") and not is_hugging_face("checkpoints/dflash")
    assert_logits_equal(theirs, "someone/model")
    assert not any(path.endswith((".py", ".bin")) for path in fake_hub.asked)
    capsys.readouterr()
    for name, cause in {"gated": "is gated", "missing": "nor a public model", "pickled": "pickled weights"}.items():
        with pytest.raises(UserError, match=cause):
            hub.load(f"someone/{name}")
    assert not capsys.readouterr().err


@pytest.mark.parametrize("listed", [True, False])  # older versions of the library keep no listing of the files
def test_a_cached_snapshot_loads_while_the_hub_is_down(fake_hub, listed):
    theirs = saved()
    folder = Path(pytest.importorskip("huggingface_hub").snapshot_download("someone/model"))
    if not listed:
        shutil.rmtree(folder.parent.parent / "trees", ignore_errors=True)
    fake_hub.down, fake_hub.asked = True, []
    assert_logits_equal(theirs, "someone/model")
    assert len(fake_hub.asked) <= 3  # with no retries
    with pytest.raises(UserError, match="cannot fetch.*503.*connection"):
        hub.load("someone/other")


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
