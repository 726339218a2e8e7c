import json
from pathlib import Path

import pytest
import torch

import export
from config import UserError
from dataio import checkpoint
from dataio.bpe import train_tokenizer
from generate import Generator, load_model

from helpers.common import ROOT, SHAPES, random_model

TOKENIZER = train_tokenizer(["it's raining, it's raining. 在深夜，在深夜， 123 123"], 290)
TEXT = "it's  raining\n\n在深夜， 1234 <|endoftext|>é"


def exported(shape="odd", format="hf", dtype=torch.float32, **changes):
    model = random_model(SHAPES[shape], vocab_size=TOKENIZER.vocab_size, **changes).to(dtype)
    checkpoint.write(checkpoint.pack(model, TOKENIZER, "Hi", "nothing"), Path("model.pt"))
    export.main(["--ckpt", "model.pt", "--format", format, "--out", "out"])
    return load_model("model.pt", "cpu")[0]


@pytest.mark.parametrize("shape", SHAPES)
def test_transformers_gives_the_same_logits_tokens_and_continuation(shape):
    transformers = pytest.importorskip("transformers")
    ours, tokens = exported(shape), torch.randint(50, (2, 30))
    options = {"output_loading_info": True, "experts_implementation": "eager"}  # the default needs round sizes
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained("out", **options)
    assert type(theirs).__name__ == "DeepseekV3ForCausalLM" and not info["missing_keys"]
    for attn in ("naive", "absorb"):
        ours.set_attn_impl(attn)
        torch.testing.assert_close(ours.forward_trunk(tokens)[1], theirs(tokens).logits, atol=1e-4, rtol=0)

    prompt = transformers.AutoTokenizer.from_pretrained("out")(TEXT, return_tensors="pt").input_ids
    meta = Generator(ours, TOKENIZER, "cpu", engine="torch").stream(TEXT, temperature=0, max_new_tokens=8).finish()
    assert theirs.generate(prompt, max_new_tokens=8, do_sample=False)[0].tolist() == meta["prompt_ids"] + meta["ids"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_folder_reads_back_whole(shape, dtype):
    pytest.importorskip("safetensors")
    ours = exported(shape, dtype=dtype)
    again, cfg, contents = load_model("out", "cpu")
    assert cfg == ours.cfg and contents["prompt"] == "Hi" and contents["model"]["model.norm.weight"].dtype == dtype
    torch.testing.assert_close(again.state_dict(), ours.state_dict(), atol=0, rtol=0)
    runs = [Generator.load(name, engine="torch").stream(TEXT, spec=True).finish() for name in ("out", "model.pt")]
    assert all(runs[0][key] == runs[1][key] for key in ("prompt_ids", "ids", "text", "accepted"))


def test_an_existing_export_is_not_replaced():
    pytest.importorskip("safetensors")
    exported()
    with pytest.raises(UserError, match="exists already"):
        exported("groups")
    assert json.loads(Path("out/config.json").read_text())["n_group"] == 1


def test_gguf_holds_the_absorbed_attention():
    """benchmarks/peers.py runs such a file in llama.cpp, which takes too long to build here."""
    gguf = pytest.importorskip("gguf")
    with pytest.raises(UserError, match="--q-rank 0"):
        exported("plain query", "gguf")
    assert not Path("out").exists()
    with pytest.raises(UserError, match="--norm-eps"):
        exported(format="gguf")
    ours = exported(format="gguf", norm_eps=1e-6)
    reader = gguf.GGUFReader("out")
    tensors = {tensor.name: torch.tensor(tensor.data) for tensor in reader.tensors}
    rebuilt = torch.cat([tensors["blk.1.attn_k_b.weight"].mT, tensors["blk.1.attn_v_b.weight"]], dim=1).flatten(0, 1)
    assert torch.equal(rebuilt, ours.blocks[1].attn.kv_up.weight)
    assert reader.fields["deepseek2.attention.key_length"].contents() == 24
    assert len(reader.fields["tokenizer.ggml.tokens"].contents()) == TOKENIZER.vocab_size


@pytest.mark.parametrize(
    ("changes", "groups"),
    [
        ({"n_groups": 2, "n_active_groups": 2}, [0, 0]),
        ({"n_experts": 1, "n_active": 1}, [0, 0]),
        ({"n_groups": 3, "n_active_groups": 2}, [3, 2]),
    ],
)
def test_gguf_names_groups_only_where_they_limit_the_choice(changes, groups):
    """llama.cpp asserts that there are more experts than groups, and more groups than active ones."""
    gguf = pytest.importorskip("gguf")
    exported(format="gguf", norm_eps=1e-6, **changes)
    fields = gguf.GGUFReader("out").fields
    assert [fields[f"deepseek2.expert_group{part}_count"].contents() for part in ("", "_used")] == groups


@pytest.mark.parametrize("changes", [{"n_layers": 26}, {"n_layers": 27}, {"n_experts": 1025}])
def test_a_gguf_that_llama_cpp_would_reject_is_not_written(changes):
    pytest.importorskip("gguf")
    with pytest.raises(UserError, match="llama.cpp.*use --format hf"):
        exported(format="gguf", norm_eps=1e-6, **changes)
    assert not Path("out").exists()


def test_a_tied_table_under_the_heads_name_or_both():
    safetensors = pytest.importorskip("safetensors.torch")
    ours, weights = exported(), safetensors.load_file("out/model.safetensors")
    weights = {name: weight.clone() for name, weight in weights.items()}
    table = weights.pop("model.embed_tokens.weight")
    for tables, head in [({}, table), ({"model.embed_tokens.weight": table}, -table)]:
        safetensors.save_file(weights | tables | {"lm_head.weight": head}, "out/model.safetensors")
        again = load_model("out", "cpu")[0]
        assert again.embed.weight.equal(ours.embed.weight) and again.head.weight.equal(head)


def test_an_export_pads_and_loads_again_once_transformers_has_saved_it(small_checkpoint, capsys):
    transformers = pytest.importorskip("transformers")
    export.main(["--ckpt", small_checkpoint, "--out", "hf"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")
    assert tokenizer(["a", "abc"], padding=True)["attention_mask"][0].count(0) == 2
    transformers.AutoModelForCausalLM.from_pretrained("hf", experts_implementation="eager").save_pretrained("again")
    tokenizer.save_pretrained("again")
    model, cfg, _ = load_model("again", "cpu")
    assert cfg.n_mtp == 0 and "loaded without that head" in capsys.readouterr().err
    tokens = torch.randint(257, (1, 9))
    torch.testing.assert_close(model(tokens), load_model(small_checkpoint, "cpu")[0](tokens))


def test_a_gguf_of_a_tokenizer_with_no_merges_has_the_key_that_llama_cpp_needs():
    gguf = pytest.importorskip("gguf")
    export.main(["--ckpt", str(ROOT / "tests/released/221adf3/chat.pt"), "--format", "gguf", "--out", "a.gguf"])
    assert len(gguf.GGUFReader("a.gguf").fields["tokenizer.ggml.merges"].contents()) == 1
