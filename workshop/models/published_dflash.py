"""DFlash as its authors publish it, such as z-lab/Qwen3-8B-DFlash-b16: Qwen3's layers, under their own names.

Beside dflash.py, it has no token bias and no start from the newest row of context, and its mask is
a row of the target's embedding. Its `layout` is the contents of its config.json.

Only plain DFlash is read. Its variants are refused by name: sliding windows, causal blocks, scaled embeddings or
logits, another RoPE layout, a mask of its own, and the heads of DFlash 2 and DSpark. Code in its folder is never run.

Above temperature 0 our drafts are sampled, where the authors take the likeliest token. So accepted lengths are
comparable with theirs only at temperature 0. The network is held to transformers' on tiny random models.
"""

from typing import Any

import torch
from torch import Tensor, nn

from config import DrafterConfig, UserError, require
from model import draw_weights
from workshop.models.blocks import BlockNetwork
from workshop.models.hf_options import require_supported
from workshop.models.llama import LanguageModel, Llama, LlamaConfig, linear

KIND, ARCHITECTURE = "dflash-published", "DFlashDraftModel"
N_TAPS = 5
UNSCALED = {"input_embedding_scale": 1, "output_multiplier": 1, "final_logit_softcapping": None}
KNOWN_OPTIONS = {"block_size", "is_neox_style", "mask_token", "mask_token_id", "target_layer_ids"}
Layout = dict[str, Any]


def new_layout(cfg: DrafterConfig, target: LlamaConfig) -> Layout:
    """Layers of the target's own size, which read it from its second layer to its third from last."""
    spread = torch.linspace(1, target.n_layers - 3, N_TAPS).round().clamp(0, target.n_layers - 2)
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3",
        "block_size": cfg.block_size,
        "num_target_layers": target.n_layers,
        # Any row can stand for the mask. The last is padding, or else a rare token.
        "dflash_config": {"mask_token_id": target.vocab_size - 1, "target_layer_ids": spread.int().unique().tolist()},
        "num_hidden_layers": cfg.draft_layers,
        "vocab_size": target.vocab_size,
        "max_position_embeddings": target.max_seq_len,
        "hidden_size": target.dim,
        "intermediate_size": target.mlp_dim,
        "num_attention_heads": target.n_heads,
        "num_key_value_heads": target.n_kv_heads,
        "head_dim": target.head_dim,
        "rms_norm_eps": target.norm_eps,
        "rope_theta": target.rope["rope_theta"],
    }


def default_layer_ids(depth: int, count: int) -> list[int]:
    """The authors' choice: one for each of the drafter's layers, evenly from the second to the third from last."""
    if count == 1:
        return [depth // 2]
    return [round(1 + i * (depth - 4) / (count - 1)) for i in range(count)]


def read_layout(layout: Layout, target: LanguageModel) -> tuple[LlamaConfig, tuple[int, ...], int]:
    """The shape of its layers, its taps and its block size, if it is plain DFlash and fits the target."""
    layout = layout | {"auto_map": None}  # it names the authors' code, which is not needed
    require_supported(layout, architectures=[ARCHITECTURE], model_type="qwen3", is_causal=False, **UNSCALED)
    options = layout["dflash_config"]
    require_supported(options, **UNSCALED)
    for each in (layout, options):  # false would mean that RoPE turns adjacent pairs
        require(each.get("is_neox_style", True), "the option is_neox_style=False is not supported")
    for name in sorted(options.keys() - KNOWN_OPTIONS - UNSCALED.keys()):
        require(not options[name], f"the option {name}={options[name]!r:.60} is not supported")
    shape = LlamaConfig.from_hf(layout | {"model_type": "qwen3", "is_causal": True})
    depth, ours = layout["num_target_layers"], target.cfg
    require(
        (shape.dim, depth) == (ours.dim, ours.n_layers) and options["mask_token_id"] in range(ours.vocab_size),
        f"it drafts for a model of {depth} layers, width {shape.dim} and {shape.vocab_size} tokens, and this one has "
        f"{ours.n_layers}, {ours.dim} and {ours.vocab_size}; give --ckpt the model that it was trained for",
    )
    # Runtimes differ on whether the last layer's output has been through the final norm.
    ids = options.get("target_layer_ids", layout.get("target_layer_ids"))
    if ids is None:
        ids = default_layer_ids(depth, shape.n_layers)
    require(ids and set(ids) <= set(range(depth - 1)), "its target_layer_ids must name layers before the last")
    size = options.get("block_size") or layout["block_size"]
    require(size in range(2, 17), f"a block_size of {size} is not supported, only 2 to 16")
    return shape, tuple(i + 1 for i in ids), size


def weight_shapes(shape: LlamaConfig, n_taps: int) -> dict[str, tuple[int, ...]]:
    layers = {name.removeprefix("model."): size for name, size in shape.shapes().items() if ".layers." in name}
    norms = dict.fromkeys(("hidden_norm.weight", "norm.weight"), (shape.dim,))
    return {"fc.weight": (shape.dim, n_taps * shape.dim), **norms, **layers}


class PublishedDFlash(BlockNetwork):
    def __init__(
        self,
        cfg: DrafterConfig,
        target: LanguageModel,
        taps: tuple[int, ...] = (),
        layout: Layout | None = None,
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        """The layout says what the taps are. `weights` are used as they are, with no copy, in their own type."""
        if layout is None:
            if not isinstance(target, Llama):
                raise UserError(f"--drafter {KIND} needs a model of the Llama family; use --drafter dflash")
            layout = new_layout(cfg, target.cfg)
        shape, taps, _ = read_layout(layout, target)
        super().__init__(cfg, target, taps, layout["dflash_config"]["mask_token_id"])
        self.mask_token: int = layout["dflash_config"]["mask_token_id"]
        self.layout, self.n_layers, self.weights_per_layer = layout, shape.n_layers, shape.active_weights_per_layer
        shapes = weight_shapes(shape, len(taps))
        if weights is None:
            weights = {
                name: torch.ones(s) if len(s) == 1 else draw_weights(torch.empty(s)) for name, s in shapes.items()
            }
            weights["norm.weight"].copy_(self.target.final_norm)  # the scale that the head expects
        self.named = {name: nn.Parameter(weights[name].view(size)) for name, size in shapes.items()}
        self.trained = nn.ParameterList(self.named.values())  # a module's own names cannot hold dots
        as_llama = {f"model.{name}": weight for name, weight in self.named.items()}
        self.stack = Llama(shape, {"model.embed_tokens.weight": self.target.embedding, **as_llama})
        self.register_buffer("frequencies", shape.frequencies(), persistent=False)

    def stored(self) -> dict[str, Tensor]:
        return {name: weight.detach() for name, weight in self.named.items()}

    def in_arithmetic_type(self, x: Tensor) -> Tensor:
        return x if x.device.type == "cpu" else x.to(self.stack.final_norm.dtype)

    def remember(self, states: Tensor, rope: Tensor) -> list[Tensor]:
        fused = linear(self.in_arithmetic_type(states).flatten(2), self.named["fc.weight"])
        context = self.stack.norm(fused, self.named["hidden_norm.weight"])
        return [self.stack.cache_rows(context, w, rope) for w in self.stack.layers]

    def read(self, x: Tensor, rope: Tensor, mask: Tensor, rows: list[Tensor]) -> Tensor:
        x = self.in_arithmetic_type(x)
        for w, layer_rows in zip(self.stack.layers, rows, strict=True):
            x = self.stack.layer(x, w, rope, mask, layer_rows)
        return self.stack.norm(x, self.stack.final_norm).float()
