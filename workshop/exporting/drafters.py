"""A block drafter as its authors publish one, or with its adapters merged."""

import json
from pathlib import Path

from config import require
from dataio import checkpoint
from dataio.saving import creating
from support.console import need
from workshop.models import drafter_file
from workshop.models.loading import open_model


def publish(ckpt: str | None, draft: str, out: Path) -> None:
    """Nothing of the target's is written, and no code: servers know the architecture by its name."""
    safetensors = need("safetensors.torch", "hub", "--format hf")
    path, baseline = drafter_file.split_name(draft)
    require(not baseline, f"a baseline cannot be exported; give --draft {path}")
    contents = checkpoint.read_any(path)
    require(not drafter_file.is_graft(contents), f"{draft} is an MTP head, which only this project's --draft can use")
    remedy = "for a LoRA-Inject drafter give --format merged, or train one with distill.py --drafter dflash-published"
    require("layout" in contents, f"{draft} does not have the published architecture; {remedy}")
    network = drafter_file.unpack(contents, draft, open_model(ckpt or contents["target"], resident=False)[0])
    layout = {key: value for key, value in contents["layout"].items() if key not in ("auto_map", "torch_dtype")}
    with creating(out) as partial:
        partial.mkdir()
        (partial / "model.safetensors").write_bytes(safetensors.save(network.stored(), metadata={"format": "pt"}))
        (partial / "config.json").write_text(json.dumps(layout | {"dtype": "float32"}, indent=2), "utf-8")


def merge(ckpt: str | None, draft: str, out: Path) -> None:
    path, baseline = drafter_file.split_name(draft)
    require(not baseline, f"a baseline cannot be merged; give --draft {path}")
    contents = checkpoint.read_any(path)
    has_adapters = contents.get("drafter", {}).get("drafter") == "lora-inject"
    require(has_adapters, f"{draft} is not a LoRA-Inject drafter, so it has no adapters to merge")
    name = ckpt or contents["target"]
    target, _, about = open_model(name)
    network = drafter_file.unpack(contents, draft, target, ancestors=about.get("ancestors", ())).for_decoding()
    with creating(out) as partial:
        checkpoint.write(drafter_file.pack(network, name, contents.get("trained_on", "")), partial)
