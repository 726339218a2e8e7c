"""Every key of a config.json, dropped and overridden, against transformers."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import fields, replace

import pytest
import torch

from config import DrafterConfig, UserError
from dataio.checkpoint import build_model
from workshop.models import deepseek_hf, hub
from workshop.models.hf_options import DEFAULTS, FAMILIES
from workshop.models.llama import Llama, LlamaConfig
from workshop.models.published_dflash import new_layout, read_layout

from helpers.common import ODD, random_llama
from helpers.hub_folders import GRANITE4, LLAMA3_ROPE, transformers

SIZES = {"vocab_size": 20, "hidden_size": 24, "intermediate_size": 10, "num_hidden_layers": 4, "num_attention_heads": 4}
FAMILY = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 0.1, "rope_theta": 50.0, "pad_token_id": 0}
FAMILY |= {"max_position_embeddings": 32, "tie_word_embeddings": False, "no_rope_layer_interval": 2}
FAMILY |= GRANITE4 | {"layer_types": None, "sliding_window": None}  # which most types must ignore
ORIGINAL = "original_max_position_embeddings"
SCALING = {name: value for name, value in LLAMA3_ROPE.items() if name not in ("rope_theta", ORIGINAL)}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
ANY_TYPE = [
    {"tie_word_embeddings": True},
    {"rope_parameters": {"rope_theta": 7.0}},
    {"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": {"type": "default", "factor": 4.0, "mscale_all_dim": 1.0}},
    {"partial_rotary_factor": None, "quantization_config": None, "pretraining_tp": 2, "attention_dropout": 0.5},
]
HONOURED = [
    *ANY_TYPE,
    {"attention_bias": True},
    {"rope_scaling": SCALING},
    {"rope_scaling": SCALING | {ORIGINAL: 16}},
    {"rope_scaling": SCALING | {ORIGINAL: 16}, ORIGINAL: 100},
    {"no_rope_layers": [0, 1, 1, 1]},
    {"position_embedding_type": "nope"},
    WINDOW | {"max_window_layers": 0, "sliding_window": None},
    WINDOW | {"max_window_layers": 0, "sliding_window": 32},
]
HONOURED_BUT_BY_MISTRAL = [  # which uses any window that it names
    {"num_key_value_heads": None},
    {"sliding_window": 3, "max_window_layers": 0},
    WINDOW | {"max_window_layers": 4, "no_rope_layer_interval": 5},
    WINDOW | {"max_window_layers": 0, "layer_types": ["full_attention"] * 4},
]
HONOURED_OF_DEEPSEEK = [
    *ANY_TYPE,
    {"q_lora_rank": None},
    {"first_k_dense_replace": 3},
    {"num_local_experts": 32},
    {"n_shared_experts": 2},
    {"num_key_value_heads": None},
]
REFUSED_OR_HONOURED = [  # each where a type reads it
    {"hidden_act": "gelu"},
    {"mlp_bias": True},
    {"is_causal": False},
    {"partial_rotary_factor": 0.5, "rope_scaling": SCALING},
    {"rope_scaling": {"type": "linear", "factor": 2.0}},
    {"norm_topk_prob": None},
    {"rope_interleave": False},
    {"attention_bias": True},
    WINDOW | {"max_window_layers": 3},
]
NO_ARITHMETIC = {"initializer_range", "use_cache", "bos_token_id", "eos_token_id", "output_router_logits"}
OF_REFUSED_LAYERS = ("mamba_", "time_step_limit", "num_experts_per_tok", "router_aux_loss_coef")


def tiny_config(kind):
    if kind == "deepseek_v3":
        shape = replace(ODD, n_mtp=0, n_experts=16, n_groups=4, n_active_groups=3, norm_eps=0.1, tie_embeddings=False)
        return deepseek_hf.hf_config(shape) | {"pad_token_id": 0}
    return FAMILY | {"model_type": kind} | ({"layer_types": ["attention"] * 4} if kind == "granitemoehybrid" else {})


def read(hf):
    return deepseek_hf.config_from_hf(hf) if hf["model_type"] == "deepseek_v3" else LlamaConfig.from_hf(hf)


def read_or_refusal(hf):
    try:
        return read(hf)
    except UserError as error:
        return str(error)


def their_config(hf):
    return transformers.AutoConfig.for_model(**deepcopy(hf))


@torch.no_grad()
def assert_same_logits(hf):
    """Of a random model that transformers builds from this config.json."""
    cfg = replace(read(hf), n_mtp=0)
    theirs = transformers.AutoModelForCausalLM.from_config(their_config(hf), experts_implementation="eager").eval()
    for name, weight in theirs.named_parameters():
        weight.normal_("norm" in name, 0.3)
    weights = theirs.state_dict()
    if isinstance(cfg, LlamaConfig):
        hub.unstack(FAMILIES[hf["model_type"]], weights, dict.fromkeys(weights))
        ours = Llama(cfg, {name: weights[name].view(shape) for name, shape in cfg.shapes().items()})
    else:
        stored = transformers.core_model_loading.revert_weight_conversion(theirs, weights)
        ours = build_model(cfg, deepseek_hf.from_hf(stored, cfg), "theirs")
    tokens = torch.randint(20, (1, 9))
    assert (ours.forward_trunk(tokens)[1] - theirs(tokens, use_cache=False).logits).abs().max() < 1e-4, hf


@pytest.mark.parametrize("kind", DEFAULTS)
def test_a_missing_key_has_transformers_default(kind):
    """Alone and with all the others. The tests below show that a config which is spelt out is read rightly."""
    tiny = tiny_config(kind) | {"num_attention_heads": 64, "hidden_size": 128, "num_experts_per_tok": 2}
    tiny |= {"n_routed_experts": 16, "topk_group": 2}
    for dropped in [tiny.keys(), *({key} for key in tiny)]:
        hf = {key: value for key, value in tiny.items() if key not in dropped} | {"model_type": kind}
        if hf.get("layer_types"):
            hf["layer_types"] = ["attention"] * hf.get("num_hidden_layers", 32)
        assert read_or_refusal(hf) == read_or_refusal(their_config(hf).to_dict()), dropped


@pytest.mark.slow
@pytest.mark.parametrize("kind", DEFAULTS)
def test_every_key_is_honoured_or_refused(kind):
    tiny = tiny_config(kind)
    honoured = {"deepseek_v3": HONOURED_OF_DEEPSEEK, "mistral": HONOURED}.get(kind, HONOURED + HONOURED_BUT_BY_MISTRAL)
    for changes in [{}, *honoured]:
        assert_same_logits(tiny | changes)
    for changes in REFUSED_OR_HONOURED:
        with suppress(UserError):
            assert_same_logits(tiny | changes)
    theirs, common = type(their_config(tiny)), transformers.PreTrainedConfig
    keys = {each.name for each in fields(theirs)} - {each.name for each in fields(common)}
    keys = {key for key in keys if not key.startswith(OF_REFUSED_LAYERS)}
    assert keys <= NO_ARITHMETIC.union(tiny, DEFAULTS[kind], *honoured, *REFUSED_OR_HONOURED)


def test_smollm3_with_no_rope_theta_and_llama3_with_an_outer_length():
    assert_same_logits({key: value for key, value in tiny_config("smollm3").items() if key != "rope_theta"})
    assert_same_logits(tiny_config("llama") | {"rope_parameters": LLAMA3_ROPE, ORIGINAL: 8})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (WINDOW | {"max_window_layers": 3}, "sliding window"),
        ({"use_sliding_window": True, "sliding_window": 31, "num_hidden_layers": 29}, "sliding window"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 7.0}}}, "each type of layer"),
        ({"per_layer_config": {"0": {"rms_norm_eps": 1.0}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"num_key_value_heads": 3}, "cannot share"),
        ({"model_type": "mistral", "sliding_window": 31, "use_sliding_window": False}, "sliding window"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention", "mamba"] * 2}, "Mamba layers"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 4, "num_local_experts": 4}, "experts"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(changes, cause):
    with pytest.raises(UserError, match=cause):
        read(tiny_config("qwen2") | changes)


def test_a_published_drafter_is_read_as_a_qwen3_is():
    target = random_llama(20, n_layers=8, n_heads=64)
    layout = new_layout(DrafterConfig("dflash-published"), target.cfg) | {"use_sliding_window": True}
    for dropped in layout.keys() - {"hidden_size", "block_size", "num_target_layers", "dflash_config"}:
        rest = {key: value for key, value in layout.items() if key != dropped}
        assert read_layout(rest, target)[0] == read(their_config(rest | {"model_type": "qwen3"}).to_dict()), dropped
    outer_taps = layout | {"dflash_config": {"mask_token_id": 1, "output_multiplier": 1.0}, "target_layer_ids": [0, 6]}
    assert read_layout(outer_taps, target)[1] == (1, 7)
