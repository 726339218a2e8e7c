"""Models in the Hugging Face layout, from a folder or by id. Only JSON, templates and safetensors are read."""

import json
import math
import sys
from pathlib import Path
from typing import Any

from torch import Tensor

from config import ModelConfig, UserError, require
from console import need, progress_bar
from dataio import checkpoint
from dataio.hub_tokenizer import HubTokenizer
from devices import empty_weights, memory_bytes
from zoo import deepseek_hf
from zoo.llama import MODEL_TYPES, LanguageModel, Llama, LlamaConfig


class Repository:
    """A model's files. Those of a Hub id come from the local cache if they are there, with no request."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser()
        self.revision: str | None = None  # the commit of the first file, so that all come from one

    def find(self, file: str, required: bool = True) -> Path | None:
        path = self.folder / file if self.folder.is_dir() else self.download(file, required)
        found = path is not None and path.is_file()
        require(found or not required, f"{self.name} lacks {file}; check the name, and that the copy is complete")
        return path if found else None

    def download(self, file: str, required: bool) -> Path | None:
        hub = need("huggingface_hub", "hub", f"loading {self.name} from Hugging Face")
        errors = need("huggingface_hub.errors", "hub", "loading from Hugging Face")
        hub.logging.set_verbosity_error()  # its retries end in the error below
        try:
            path = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            path = path or hub.hf_hub_download(self.name, file, revision=self.revision)
        except errors.GatedRepoError:
            raise UserError(
                f"{self.name} is gated; accept its terms on huggingface.co, then run: hf auth login"
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise UserError(
                f"{self.name} is neither a path here nor a public model on Hugging Face; check the name"
            ) from None
        except Exception as error:  # the HTTP client has exceptions of its own
            replies = [getattr(failure, "response", None) for failure in (error, error.__cause__)]
            absent = any(getattr(reply, "status_code", None) == 404 for reply in replies)
            if absent or (not required and hub.constants.HF_HUB_OFFLINE):
                return None
            cause = str(error.__cause__ or error).strip().partition("\n")[0][:100]
            raise UserError(
                f"cannot fetch {file} of {self.name} ({cause}); check the name and the connection, "
                "or set HF_HUB_OFFLINE=1 to make do with what is cached"
            ) from None
        if not isinstance(path, str):  # the cache knows that there is no such file
            return None
        self.revision = self.revision or Path(path).parent.name
        return Path(path)

    def json(self, file: str, required: bool = True) -> dict[str, Any]:
        path = self.find(file, required)
        try:
            contents = json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        require(isinstance(contents, dict), f"{path} does not hold a JSON object")
        return contents


def load_tokenizer(repository: Repository) -> HubTokenizer:
    configs = [repository.json("config.json"), repository.json("generation_config.json", required=False)]
    options = repository.json("tokenizer_config.json", required=False)
    if template := repository.find("chat_template.jinja", required=False):
        options["chat_template"] = template.read_text("utf-8-sig")
    return HubTokenizer(json.dumps(repository.json("tokenizer.json")), options, configs, repository.name)


def read_tensor(path: Path, name: str) -> Tensor:
    """From a mapping of its own, which goes with it. A shared one would keep all that was ever read in memory."""
    with need("safetensors", "hub", "reading safetensors").safe_open(path, "pt") as file:
        return file.get_tensor(name)


def load_weights(repository: Repository, resident: bool = True) -> tuple[dict[str, Tensor], dict[str, Path]]:
    """The weights, in the type they were stored in, and the file of each.

    With memory to spare they are copied into faster pages, and otherwise mapped. Unless they are to
    be `resident`, they are mapped and left unread, and so take no memory.
    """
    safetensors = need("safetensors", "hub", "reading safetensors")
    index = repository.json("model.safetensors.index.json", required=False)
    shards = sorted(set(index.get("weight_map", {}).values())) or ["model.safetensors"]
    require(all(Path(shard).name == shard for shard in shards), f"{repository.name} lists shards outside its folder")
    paths = [Path(str(repository.find(shard))) for shard in shards]
    weights, files = {}, {}
    total = sum(path.stat().st_size for path in paths)
    roomy = sys.platform == "linux" and 4 * total < memory_bytes()  # an engine may make copies of its own
    quick = total < 1e8 or not resident
    with progress_bar(desc=f"loading {repository.name}", total=total, unit="B", unit_scale=True, disable=quick) as bar:
        for path in paths:
            try:
                with safetensors.safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        weights[name], files[name] = (weight := file.get_tensor(name)), path
                        if resident and roomy:
                            weights[name] = empty_weights(weight.shape, weight.dtype).copy_(read_tensor(path, name))
                        elif resident:
                            weight.flatten()[::1024].clone()  # touch each page now, so that the first token need not
                        bar.update(weight.nbytes)
            except safetensors.SafetensorError:
                raise UserError(f"{path} is cut short or damaged; download it again") from None
    return weights, files


def load(name: str, resident: bool = True) -> tuple[LanguageModel, HubTokenizer, checkpoint.Checkpoint]:
    repository = Repository(name)
    hf = repository.json("config.json")
    kind, kinds = hf.get("model_type"), (*MODEL_TYPES, "deepseek_v3")
    require(kind in kinds, f"{name} has the architecture {kind!r}, which is not supported; use {', '.join(kinds)}")
    cfg: ModelConfig | LlamaConfig
    try:
        if kind == "deepseek_v3":
            cfg = deepseek_hf.config_from_hf(hf)
            shapes = {key: tuple(w.shape) for key, w in deepseek_hf.to_hf(deepseek_hf.blank_weights(cfg), cfg).items()}
        else:
            cfg = LlamaConfig.from_hf(hf)
            shapes = cfg.shapes()
        wide = kind == "deepseek_v3" or hf.get("dtype", hf.get("torch_dtype")) == "float32"
        size = sum(map(math.prod, shapes.values())) * (4 if wide else 2)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise UserError(f"the config.json of {name} has a missing or malformed entry: {error}") from None
    memory = memory_bytes()
    require(
        size < memory,
        f"{name} needs {size / 1e9:.1f} GB of memory and there is {memory / 1e9:.1f} GB; use a smaller model",
    )

    tokenizer, (weights, files) = load_tokenizer(repository), load_weights(repository, resident)
    if kind != "deepseek_v3" and "lm_head.weight" in weights:  # some tied models store it all the same
        shapes["lm_head.weight"] = shapes["model.embed_tokens.weight"]
    for key in sorted(shapes.keys() | {key for key in weights if not key.endswith("rotary_emb.inv_freq")}):
        require(key in weights, f"{name} lacks the weight {key}; a shard may be missing")
        fits = weights[key].shape == shapes.get(key) and weights[key].is_floating_point() and weights[key].itemsize > 1
        require(fits, f"{name} has a weight {key} that its config.json does not describe")

    model = (
        checkpoint.build_model(cfg, deepseek_hf.from_hf(weights, cfg), name)
        if isinstance(cfg, ModelConfig)
        else Llama(cfg, weights, None if resident else lambda key: read_tensor(files[key], key))
    )
    about = {"prompt": "Once upon a time", "trained_on": "the data in its model card"} | hf.get("flashmini", {})
    return model, tokenizer, {"config": hf, "model": weights, "tokenizer": tokenizer.to_json(), **about}
