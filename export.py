"""Write a model or a drafter for other runtimes, or a LoRA-Inject drafter with its adapters merged.

python export.py --format hf      # a folder for transformers, which --ckpt also reads
python export.py --format gguf    # a file for llama.cpp
python export.py --format hf --draft checkpoints/dflash-published   # a folder like those of DFlash's authors
python export.py --format merged --draft checkpoints/lora-inject    # a drafter that needs no merging on load

An existing --out is never replaced. A model is refused if model.py is edited, as other runtimes would not follow it.
"""

from support.cli import run_script

from workshop.exporting.command import run_command


def main(argv: list[str] | None = None) -> None:
    run_command(__doc__, argv)


if __name__ == "__main__":
    run_script(main)
