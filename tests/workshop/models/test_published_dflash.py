"""DFlash drafters in their published layout, against transformers' implementation of the same network."""

import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import distill
import evaluate
import export
from config import UserError
from dataio import checkpoint
from generate import Generator
from workshop.models.published_dflash import PublishedDFlash, default_layer_ids
from workshop.runtime.prefix_cache import PrefixCache

from helpers.common import ENGINES, complete
from helpers.hub_folders import saved
from helpers.rounds import forced_rounds, softmax

transformers = pytest.importorskip("transformers", minversion="5.27")
safetensors = pytest.importorskip("safetensors.torch")

SIZES = {
    "hidden_size": 36,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "rms_norm_eps": 1e-3,
}
OPTIONS = {"mask_token_id": 258, "target_layer_ids": [0, 3]}
CONFIG = SIZES | {
    "architectures": ["DFlashDraftModel"],
    "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
    "model_type": "qwen3",
    "block_size": 4,
    "dflash_config": OPTIONS,
    "num_target_layers": 5,
    "layer_types": ["full_attention"] * 2,
    "rope_scaling": None,
    "rope_theta": 300,
    "sliding_window": None,
    "use_sliding_window": False,
    "vocab_size": 260,
}
THEIR_NAMES = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
TRAINING = "--ckpt model --drafter dflash-published --data text.txt --max-seq-len 24 --evals 1 --device cpu".split()


@pytest.fixture
def target():
    Path("text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 30)
    return saved("qwen3", num_hidden_layers=5)


def their_network(config):
    return transformers.MuseGlimmerAssistantModel(
        transformers.MuseGlimmerAssistantConfig(
            **{name: config[name] for name in SIZES},
            **config["dflash_config"],
            layer_types=["full_attention"] * config["num_hidden_layers"],
            rope_parameters={"rope_type": "default", "rope_theta": config["rope_theta"]},
        )
    ).eval()


def publish(extra=(), **changes):
    """A random network of transformers', in a folder as DFlash's authors lay it out."""
    network, ours = their_network(CONFIG), {theirs: name for name, theirs in THEIR_NAMES.items()}
    for name, weight in network.named_parameters():
        weight.data = weight.data.normal_(1 if "norm" in name else 0, 0.3).bfloat16().float()
    weights = {ours.get(name, name): weight.bfloat16() for name, weight in network.state_dict().items()}
    Path("drafter").mkdir()
    safetensors.save_file(weights | dict.fromkeys(extra, torch.ones(3)), "drafter/model.safetensors")
    Path("drafter/config.json").write_text(json.dumps(CONFIG | changes))
    Path("drafter/dflash.py").write_text("raise SystemExit('this must never run')")
    return network


@torch.no_grad()
def assert_drafts_as(theirs, target, generator, draft, monkeypatch):
    """Both keep a cache over rounds that accept all, none and some of their drafts."""
    cache, read = transformers.cache_utils.DFlashCache(config=theirs.config), 0
    for before, _, q, _ in forced_rounds(monkeypatch, generator, [3, 0, 2, 1], [5, 6, 7], draft=draft, draft_length=3):
        states = target(torch.tensor([before[:-1]]), output_hidden_states=True).hidden_states
        context = torch.cat([states[i + 1][:, read:] for i in theirs.config.target_layer_ids], dim=-1)
        block = target.model.embed_tokens(torch.tensor([before[-1:] + [theirs.config.mask_token_id] * 3]))
        cache.set_previous_accepted_tokens(context.shape[1])
        slots = theirs(block, context, cache=cache).last_hidden_state
        cache.crop(-4)
        read = len(before) - 1
        np.testing.assert_allclose(q, softmax(target.lm_head(slots)[0, 1:, :257]), atol=2e-5)


@pytest.mark.parametrize("engine", ENGINES)
def test_theirs_drafts_here_as_in_transformers(target, engine, monkeypatch):
    theirs, generator = publish(), Generator.load("model", engine=engine, device="cpu", draft_as_stored=True)
    assert_drafts_as(theirs, target, generator, "drafter", monkeypatch)
    assert {weight.dtype for weight in generator.draft_models["drafter"].parameters()} == {torch.bfloat16}
    assert bool(generator.draft_models["drafter"].kernels) == (engine == "fused")


@pytest.mark.slow
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_fused_engine_rounds_it_and_stays_exact_through_a_conversation(target, quantize, monkeypatch):
    pytest.importorskip("numba")
    publish()
    generator = Generator.load("model", engine="fused", quantize=quantize, device="cpu")
    in_torch = Generator.load("model", engine="torch", device="cpu")
    first_rounds = []
    for each in (generator, in_torch):
        with monkeypatch.context() as patch:
            first_rounds += islice(forced_rounds(patch, each, [3], [5, 6], draft="drafter", draft_length=3), 1)
    rounded, exact = (np.array(q) for _, _, q, _ in first_rounds)
    assert 1e-5 < np.abs(rounded - exact).sum(1).max() < 0.2
    kernels = generator.draft_models["drafter"].kernels
    assert kernels.precision == torch.int8
    assert (kernels.layers.head_weights is generator.target_engine.head_weights) == bool(quantize)

    prefix = PrefixCache(generator.target_engine)
    for prompt in ("Hi", "Hi there", "Ho"):
        meta = complete(generator, prompt, draft="drafter", draft_length=3, verify="match", prefix=prefix)
        assert meta["drafted"] and meta["ids"] == complete(generator, prompt)["ids"]


@pytest.mark.slow
def test_an_edited_drafter_runs_as_it_is_written(target, monkeypatch, capsys):
    pytest.importorskip("numba")
    publish()
    monkeypatch.setattr(PublishedDFlash, "given", lambda self, slots, previous: 2 * slots)
    generator = Generator.load("model", engine="fused", device="cpu")
    assert not generator.drafter("drafter", 8).network.kernels
    assert "workshop/models/published_dflash.py gives other logits" in capsys.readouterr().err


def test_ours_drafts_in_transformers_as_here(target, monkeypatch):
    distill.main([*TRAINING, *"--steps 4 --block-size 4 --out run --stop-at 2".split()])
    distill.main("--resume --out run --device cpu".split())
    export.main("--draft run".split())
    config = json.loads(Path("exported/drafter/config.json").read_text())
    assert config["dflash_config"] == {"mask_token_id": 259, "target_layer_ids": [1, 2]}
    theirs, weights = their_network(config), safetensors.load_file("exported/drafter/model.safetensors")
    theirs.load_state_dict({THEIR_NAMES.get(name, name): weight for name, weight in weights.items()})
    assert (weights["hidden_norm.weight"] != 1).all()
    for draft in ("run", "exported/drafter"):
        assert_drafts_as(theirs, target, Generator.load("model", engine="torch", device="cpu"), draft, monkeypatch)


def test_a_published_drafter_can_be_trained_further(target):
    publish()
    distill.main([*TRAINING, *"--init drafter --steps 2 --lr 1e-4 --adam-lr 1e-4 --anchors 5 --out run".split()])
    export.main("--draft run --out again".split())
    before, after = (safetensors.load_file(f"{folder}/model.safetensors") for folder in ("drafter", "again"))
    assert all(0 < (after[name] - weight).abs().max() < 1e-3 for name, weight in before.items())
    assert "auto_map" not in Path("again/config.json").read_text()
    assert checkpoint.read_any("run")["drafter"]["anchors"] == 5


def test_it_is_exact_on_every_device_and_is_evaluated_with_its_baselines(target, device):
    publish(block_size=None, dflash_config=OPTIONS | {"block_size": 6, "causal": False})
    generator, request = Generator.load("model", engine="torch", device=str(device)), {"max_new_tokens": 9}
    meta = complete(generator, "Hi", draft="drafter", draft_length=5, verify="match", **request)
    assert meta["drafted"] and (meta["ids"] == complete(generator, "Hi", **request)["ids"] or device.type != "cpu")
    flags = "--ckpt model --draft drafter --baselines --engine torch --num-samples 1 --max-new-tokens 5"
    evaluate.main([*flags.split(), "--device", str(device)])
    results = [json.loads(path.read_text()) for path in Path("results").glob("*.json")]
    assert {(result["drafter"], result["block_size"]) for result in results} == {
        ("drafter" + baseline, 6) for baseline in ("", ":untrained", ":no-injection")
    }


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 48}, "width 48.*give --ckpt"),
        ({"num_target_layers": 36}, "36 layers.*give --ckpt"),
        ({"dflash_config": OPTIONS | {"mask_token_id": 260}}, "give --ckpt"),
        ({"dflash_config": OPTIONS | {"target_layer_ids": [0, 4]}}, "before the last"),
        ({"dflash_config": OPTIONS | {"causal": True}}, "causal=True"),
        ({"dflash_config": None}, "malformed"),
        ({"is_causal": True}, "is_causal"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding"),
        ({"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"block_size": 32}, "block_size of 32"),
        ({"extra": ["markov_head.weight"]}, "markov_head.weight"),
    ],
)
def test_other_targets_and_variants_are_refused(target, changes, cause):
    publish(**changes)
    with pytest.raises(UserError, match=cause):
        Generator.load("model", engine="torch").stream("Hi", draft="drafter")


def test_mistakes(target, small_checkpoint):
    publish()
    with pytest.raises(UserError, match="give it to --draft"):
        Generator.load("drafter")
    with pytest.raises(UserError, match="Llama family"):
        distill.main(["--ckpt", small_checkpoint, "--drafter", "dflash-published"])
    with pytest.raises(UserError, match="--token-bias does nothing"):
        distill.main([*TRAINING, "--token-bias"])
    with pytest.raises(UserError, match="--drafter dflash-published"):
        export.main(["--draft", "dflash"])
    with pytest.raises(UserError, match="gguf is for models"):
        export.main(["--draft", "dflash", "--format", "gguf"])


@pytest.mark.parametrize("where", ["config", "options", "file"])
def test_another_rotation_or_a_mask_of_its_own_is_refused(where, target):
    changes = {"config": {"is_neox_style": False}, "options": {"dflash_config": OPTIONS | {"is_neox_style": False}}}
    publish(**changes.get(where, {}))
    if where == "file":
        Path("drafter/mask_embedding.pt").touch()
    with pytest.raises(UserError, match="mask_embedding.pt" if where == "file" else "is_neox_style"):
        Generator.load("model", engine="torch").drafter("drafter", 2)


def test_missing_layer_ids_get_the_authors_default(target):
    publish()
    Path("drafter/config.json").write_text(
        json.dumps(CONFIG | {"dflash_config": {"mask_token_id": 258}, "is_neox_style": True})
    )
    assert Generator.load("model", engine="torch").drafter("drafter", 2).taps == (2, 3)
    assert default_layer_ids(36, 5) == [1, 9, 17, 25, 33] and default_layer_ids(36, 1) == [18]
