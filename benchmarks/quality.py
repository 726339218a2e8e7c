"""A checkpoint's loss, expert balance and accepted length on each held-out file.

python -m benchmarks.quality bundled en.valid.jsonl zh.valid.jsonl
"""

import sys
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from support.cli import run_script

from config import DataConfig
from dataio import checkpoint, corpus, tokens
from generate import Generator
from train import validate

PROMPTS, PROMPT_TOKENS = 30, 8  # the openings of the file's first documents


def main() -> None:
    ckpt, *files = sys.argv[1:]
    model, tokenizer = checkpoint.unpack(checkpoint.read(ckpt), ckpt)
    generator = Generator.load(ckpt)
    print("| text | bits per byte | expert load | accepted length, 4 drafts |\n" + "| --- " * 4 + "|")
    for file in files:
        source = DataConfig(data=(file,), valid=(file,))
        with TemporaryDirectory() as folder:
            data = tokens.prepare(source, Path(folder), tokenizer)
            data.window = model.cfg.max_seq_len
            report = validate(model.train().to(generator.device), data)
        openings = [next(document) for document in islice(corpus.read_documents(Path(file)), PROMPTS)]
        runs = [
            generator.stream(tokenizer.encode(text, bos=True)[:PROMPT_TOKENS], sample, draft_length=4).finish()
            for sample, text in enumerate(openings)
        ]
        length = sum(run["tokens"] for run in runs) / sum(run["rounds"] for run in runs)
        loads = f"{report['min_load']:.2f} to {report['max_load']:.2f}"
        print(f"| {Path(file).name} | {report['val_bpb']:.3f} | {loads} | {length:.2f} |")


if __name__ == "__main__":
    run_script(main)
