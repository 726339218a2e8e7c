"""Models and published DFlash drafters in the Hugging Face layout, from a folder or by id.

A model is config.json, safetensors and tokenizer.json. hf_options.py has the types of model that load.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from config import ModelConfig, UserError, require
from dataio import checkpoint
from dataio.hub_files import ADAPTER, INDEX, MERGE_ADAPTER, WHOLE, Repository, reading_json
from dataio.hub_tokenizer import HubTokenizer, hub_tokenizer
from support.console import need, note, progress_bar
from support.devices import empty_weights, memory_bytes
from workshop.models import deepseek_hf, published_dflash
from workshop.models.hf_options import DEFAULTS, FAMILIES, Family
from workshop.models.llama import LanguageModel, Llama, LlamaConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
INT8_BYTES = 1.04  # for each weight, with its share of a scale


def read_tensor(path: Path, name: str) -> Tensor:
    """From a mapping of its own, which goes with it. A shared one would keep all that was ever read in memory."""
    with need("safetensors", "hub", "reading safetensors").safe_open(path, "pt") as file:
        return file.get_tensor(name)


def weight_files(repository: Repository) -> list[Path]:
    """A save leaves an earlier one's files behind if only one of the two is sharded, and dates do not survive a copy.

    So a folder that holds both is refused. From the Hub, the whole file is taken, as transformers does.
    """
    require(
        not repository.find(ADAPTER, required=False),
        f"{repository.name} holds a PEFT adapter beside its weights; {MERGE_ADAPTER}, "
        f"or use a folder without {ADAPTER} to run the weights alone",
    )
    names = sorted(set(repository.json(INDEX, required=False).get("weight_map", {}).values()))
    require(all(Path(name).name == name for name in names), f"{repository.name} lists shards outside its folder")
    whole = repository.find(WHOLE, required=not names)
    if not whole or WHOLE in names:
        return [Path(str(repository.find(name))) for name in names]
    has_shards = names and all((repository.folder / name).is_file() for name in names)
    require(
        not (repository.local and has_shards),
        f"{repository.name} holds two saves; move {WHOLE} away to use the shards, or {INDEX} to use the whole file",
    )
    return [whole]


def load_weights(
    repository: Repository, resident: bool = True
) -> tuple[dict[str, Tensor], dict[str, Callable[[], Tensor]]]:
    """The weights, in the type they were stored in, and for each a way to read it from its file again.

    With memory to spare they are copied into faster pages, and otherwise mapped. Unless they are to
    be `resident`, they are mapped and left unread, and so take no memory.
    """
    safetensors, paths = need("safetensors", "hub", "reading safetensors"), weight_files(repository)
    weights: dict[str, Tensor] = {}
    readers: dict[str, Callable[[], Tensor]] = {}
    total = sum(path.stat().st_size for path in paths)
    roomy = sys.platform == "linux" and 4 * total < memory_bytes()  # an engine may make copies of its own
    quick = total < 1e8 or not resident
    with progress_bar(desc=f"loading {repository.name}", total=total, unit="B", unit_scale=True, disable=quick) as bar:
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        weights[name], readers[name] = (
                            (weight := file.get_tensor(name)),
                            partial(read_tensor, path, name),
                        )
                        if resident and roomy:
                            weights[name] = empty_weights(weight.shape, weight.dtype).copy_(read_tensor(path, name))
                        elif resident:
                            weight.flatten()[::1024].clone()  # touch each page now, so that the first token need not
                        bar.update(weight.nbytes)
            except safetensors.SafetensorError:
                raise UserError(f"{path} is cut short or damaged; download it again") from None
    return weights, readers


def read_part(read: Callable[[], Tensor], part: int, parts: int) -> Tensor:
    return read().tensor_split(parts)[part]


def unstack(family: Family, weights: dict[str, Tensor], readers: dict[str, Callable[[], Tensor]]) -> None:
    """Give a family's own matrices Llama's names, in place. Those that it stacks become views."""
    for stacked, names in family.stacked.items():
        for key in [key for key, weight in weights.items() if stacked in key and weight.ndim]:
            whole, read = weights.pop(key), readers.pop(key)
            for part, name in enumerate(names):
                weights[key.replace(stacked, name)] = whole.tensor_split(len(names))[part]
                readers[key.replace(stacked, name)] = partial(read_part, read, part, len(names))


def require_shapes(weights: dict[str, Tensor], shapes: dict[str, tuple[int, ...]], name: str) -> None:
    for key in sorted(shapes.keys() | {key for key in weights if not key.endswith("rotary_emb.inv_freq")}):
        require(key in weights, f"{name} lacks the weight {key}; a shard may be missing")
        fits = weights[key].shape == shapes.get(key) and weights[key].is_floating_point() and weights[key].itemsize > 1
        require(fits, f"{name} has a weight {key} that its config.json does not describe")


def require_memory(name: str, count: int, bytes_each: int, can_round: bool, resident: bool) -> None:
    """For `count` weights. Of those that are not `resident`, only a copy in int8 is kept."""
    memory = memory_bytes()
    size = count * (INT8_BYTES if can_round and not resident else bytes_each)
    remedy = "use a smaller model"
    if can_round and count * INT8_BYTES < memory:
        remedy += ", or decode with --quantize int8"
    require(size < memory, f"{name} needs {size / 1e9:.1f} GB of memory and there is {memory / 1e9:.1f} GB; {remedy}")


def is_drafter(name: str) -> bool:
    """Of any variant, so that those which are not supported are refused as drafters."""
    hf = Repository(name).json("config.json")
    return "dflash_config" in hf or any(kind in str(hf.get("architectures")) for kind in ("DFlash", "DSpark"))


def load_drafter(name: str, target: LanguageModel) -> checkpoint.Checkpoint:
    """As the contents of a drafter's file.

    The folder does not say which weights it was trained for, so any target of the right shape is taken. With the
    wrong one the output is still exact, but few drafts are accepted.
    """
    require(is_drafter(name), f"{name} is a model and not a block drafter; give it to --ckpt")
    repository = Repository(name)
    layout = repository.json("config.json")
    own_mask = repository.find("mask_embedding.pt", required=False)
    require(not own_mask, f"{name} has a mask_embedding.pt; only a mask from the target's embedding is supported")
    with reading_json("config.json", name):
        shape, taps, block_size = published_dflash.read_layout(layout, target)
        shapes = published_dflash.weight_shapes(shape, len(taps))
    weights = load_weights(repository)[0]
    require_shapes(weights, shapes, name)
    drafter = {"drafter": published_dflash.KIND, "block_size": block_size, "draft_layers": shape.n_layers}
    return {"drafter": drafter, "taps": list(taps), "layout": layout, "weights": weights, "merged": False}


def load(name: str, resident: bool = True) -> tuple[LanguageModel, HubTokenizer, checkpoint.Checkpoint]:
    require(not is_drafter(name), f"{name} is a drafter and not a model; give it to --draft")
    repository = Repository(name)
    hf = repository.json("config.json")
    kind, kinds = hf.get("model_type"), list(DEFAULTS)
    require(kind in kinds, f"{name} has the architecture {kind!r}, which is not supported; use {', '.join(kinds)}")
    cfg: ModelConfig | LlamaConfig
    with reading_json("config.json", name):
        if kind == "deepseek_v3":
            cfg = deepseek_hf.config_from_hf(hf)
            shapes = deepseek_hf.shapes(cfg)
        else:
            cfg = LlamaConfig.from_hf(hf)
            shapes = cfg.shapes()
        count = sum(map(math.prod, shapes.values()))
    is_llama = isinstance(cfg, LlamaConfig)
    wide = not is_llama or (hf.get("dtype") or hf.get("torch_dtype")) == "float32"
    require_memory(name, count, 4 if wide else 2, is_llama, resident)

    tokenizer, (weights, readers) = hub_tokenizer(repository), load_weights(repository, resident)
    if kind in FAMILIES:
        unstack(FAMILIES[kind], weights, readers)
    if isinstance(cfg, ModelConfig) and cfg.n_mtp and not any(f".layers.{cfg.n_layers}." in key for key in weights):
        note(f"{name} has no MTP weights, as transformers does not save them, so it is loaded without that head")
        cfg = replace(cfg, n_mtp=0)
        shapes = deepseek_hf.shapes(cfg)
    if HEAD in weights and HEAD not in shapes:  # a tied table may be stored under either name, or under both
        if EMBEDDING not in weights:
            weights[EMBEDDING], readers[EMBEDDING] = weights.pop(HEAD), readers[HEAD]
        else:
            shapes[HEAD] = shapes[EMBEDDING]
            if isinstance(cfg, ModelConfig):
                cfg = replace(cfg, tie_embeddings=weights[HEAD].equal(weights[EMBEDDING]))
    require_shapes(weights, shapes, name)

    model = (
        checkpoint.build_model(cfg, deepseek_hf.from_hf(weights, cfg), name)
        if isinstance(cfg, ModelConfig)
        else Llama(cfg, weights, None if resident else lambda key: readers[key]())
    )
    about = {"prompt": "Once upon a time", "trained_on": "the data in its model card"} | hf.get("flashmini", {})
    about["generation_config"] = repository.json("generation_config.json", required=False)
    return model, tokenizer, {"config": hf, "model": weights, "tokenizer": tokenizer.to_json(), **about}
