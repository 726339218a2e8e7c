"""The command `python export.py`."""

from pathlib import Path

from support.cli import Flags

import torch

from config import ExportConfig, UserError, require
from dataio.saving import creating
from model import DeepSeekFlashMini
from support.console import note
from support.settings import printable
from workshop.exporting.drafters import merge, publish
from workshop.exporting.hugging_face import write_hf
from workshop.exporting.llama_cpp import quantize_command, write_gguf
from workshop.models.loading import default_model, open_model
from workshop.models.stock import changed_arithmetic, changed_weights


def export(ckpt: str, format: str, out: Path) -> None:
    model, tokenizer, contents = open_model(ckpt)
    if not isinstance(model, DeepSeekFlashMini):
        raise UserError(f"{ckpt} is not a DeepSeek-Flash-Mini model; only those can be exported")
    edit = changed_weights(model) or changed_arithmetic(model.cfg, with_mtp=format == "hf" and model.cfg.n_mtp > 0)
    require(not edit, f"{edit}, and --format {format} can describe only the unedited architecture")
    if any(weight.dtype == torch.bfloat16 for weight in contents["model"].values()):
        model.bfloat16()  # back to how it was stored
    about = {"prompt": contents["prompt"], "trained_on": printable(contents["trained_on"])}
    with creating(out) as partial:
        {"hf": write_hf, "gguf": write_gguf}[format](model.state_dict(), model.cfg, tokenizer, about, partial)


def run_command(doc: str | None, argv: list[str] | None) -> None:
    cfg = Flags(doc, ExportConfig, argv=argv).build(ExportConfig)
    require(cfg.draft or cfg.format != "merged", "--format merged and --draft go together; give both")
    require(not cfg.draft or cfg.format != "gguf", "--format gguf is for models; with --draft, use hf or merged")
    name = {"hf": "drafter" if cfg.draft else "hf", "gguf": "model.gguf", "merged": "merged.pt"}[cfg.format]
    out = Path(cfg.out or f"exported/{name}").expanduser().absolute()
    if cfg.format != "hf" and out.is_dir():
        out /= name
    if cfg.draft:
        (merge if cfg.format == "merged" else publish)(cfg.ckpt, cfg.draft, out)
    else:
        export(cfg.ckpt or default_model(), cfg.format, out)
    note(f"wrote {cfg.draft or cfg.ckpt or default_model()} to {out}")
    if cfg.format == "gguf":
        note(f"to make a smaller copy, run: {quantize_command(out)}")
