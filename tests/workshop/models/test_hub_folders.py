"""The ways in which a Hugging Face folder may be laid out: each is read rightly, or refused with a remedy."""

import shutil
from pathlib import Path

import pytest

from config import UserError
from generate import Generator
from workshop.models import hub

from helpers.hub_folders import assert_logits_equal, saved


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


def test_two_saves_are_refused_until_one_is_moved_away():
    sharded, whole = saved(), saved()
    sharded.save_pretrained("model", max_shard_size="20KB")
    whole.save_pretrained("whole")
    shutil.copy("whole/model.safetensors", "model")
    with pytest.raises(UserError, match="two saves; move model.safetensors away.*index.json"):
        hub.load("model")
    for moved, left in [("model.safetensors", sharded), ("model.safetensors.index.json", whole)]:
        Path("model", moved).rename(moved)
        assert_logits_equal(left)
        Path(moved).rename(Path("model", moved))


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


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        (["adapter_config.json", "adapter_model.safetensors"], "other", "PEFT adapter.*merge_and_unload"),
        (["config.json", "tokenizer.json", "model.safetensors", "adapter_config.json"], "other", "beside.*merge_and"),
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
