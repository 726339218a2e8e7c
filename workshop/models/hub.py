"""Models and published DFlash drafters in the Hugging Face layout, from a folder or by id."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from config import ModelConfig, UserError, require
from dataio import checkpoint
from dataio.hub_files import INDEX, WHOLE, Repository, reading_json
from dataio.hub_tokenizer import HubTokenizer, hub_tokenizer
from support.console import need, note, progress_bar
from support.devices import empty_weights, memory_bytes
from workshop.models import deepseek_hf, published_dflash
from workshop.models.llama import MODEL_TYPES, LanguageModel, Llama, LlamaConfig

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def read_tensor(path: Path, name: str) -> Tensor:
    """From a mapping of its own, which goes with it. A shared one would keep all that was ever read in memory."""
    with need("safetensors", "hub", "reading safetensors").safe_open(path, "pt") as file:
        return file.get_tensor(name)


def weight_files(repository: Repository) -> list[Path]:
    """A save leaves the files of an earlier one behind if only one of the two is sharded. The later one counts."""
    names = sorted(set(repository.json(INDEX, required=False).get("weight_map", {}).values()))
    require(all(Path(name).name == name for name in names), f"{repository.name} lists shards outside its folder")
    whole, shards = repository.find(WHOLE, required=not names), [repository.folder / name for name in names]
    if whole and repository.local and shards and whole not in shards and all(shard.is_file() for shard in shards):
        if min(shard.stat().st_mtime for shard in shards) > whole.stat().st_mtime:
            whole = None
        note(f"warning: {repository.name} holds two saves; using the newer, {WHOLE if whole else 'its shards'}")
    if (repository.folder / "adapter_config.json").exists():
        note(f"warning: {repository.name} also holds a PEFT adapter, which is not applied")
    return [whole] if whole else [Path(str(repository.find(name))) for name in names]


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


def require_shapes(weights: dict[str, Tensor], shapes: dict[str, tuple[int, ...]], name: str) -> None:
    for key in sorted(shapes.keys() | {key for key in weights if not key.endswith("rotary_emb.inv_freq")}):
        require(key in weights, f"{name} lacks the weight {key}; a shard may be missing")
        fits = weights[key].shape == shapes.get(key) and weights[key].is_floating_point() and weights[key].itemsize > 1
        require(fits, f"{name} has a weight {key} that its config.json does not describe")


def is_drafter(name: str) -> bool:
    """Of any variant, so that those which are not supported are refused as drafters."""
    hf = Repository(name).json("config.json")
    return "dflash_config" in hf or any(kind in str(hf.get("architectures")) for kind in ("DFlash", "DSpark"))


def load_drafter(name: str, target: LanguageModel) -> checkpoint.Checkpoint:
    """As the contents of a drafter's file. The folder does not say which weights it was trained for."""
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
    kind, kinds = hf.get("model_type"), (*MODEL_TYPES, "deepseek_v3")
    require(kind in kinds, f"{name} has the architecture {kind!r}, which is not supported; use {', '.join(kinds)}")
    cfg: ModelConfig | LlamaConfig
    with reading_json("config.json", name):
        if kind == "deepseek_v3":
            cfg = deepseek_hf.config_from_hf(hf)
            shapes = deepseek_hf.shapes(cfg)
        else:
            cfg = LlamaConfig.from_hf(hf)
            shapes = cfg.shapes()
        wide = kind == "deepseek_v3" or hf.get("dtype", hf.get("torch_dtype")) == "float32"
        size = sum(map(math.prod, shapes.values())) * (4 if wide else 2)
    memory = memory_bytes()
    require(
        size < memory,
        f"{name} needs {size / 1e9:.1f} GB of memory and there is {memory / 1e9:.1f} GB; use a smaller model",
    )

    tokenizer, (weights, readers) = hub_tokenizer(repository), load_weights(repository, resident)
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
