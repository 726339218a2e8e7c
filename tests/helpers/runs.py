"""The smallest runs of train.py, distill.py and evaluate.py, in the current folder."""

from pathlib import Path

import torch

import distill
import evaluate
import train
from dataio import checkpoint

SMALL = (
    "--dim 32 --n-layers 2 --q-rank 8 --kv-rank 8 --nope-dim 8 --rope-dim 4 --v-dim 12 --dense-dim 32 --expert-dim 16 "
    "--max-seq-len 32 --vocab-size 300 --batch-size 2 --evals 1 --steps 4 --device cpu --data stories.txt"
)


def fit(flags="", *more):
    train.main([*f"{SMALL} {flags}".split(), *more])


def fit_drafter(flags="", *more):
    usual = "--ckpt small.pt --own-tokens 600 --steps 4 --evals 1 --device cpu --out checkpoints"
    distill.main([*f"{usual} {flags}".split(), *more])


def measure(flags="", *more):
    evaluate.main([*f"--ckpt small.pt --engine torch --max-new-tokens 4 --num-samples 2 {flags}".split(), *more])


def snapshot(folder="."):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_same(a, b):
    torch.testing.assert_close(checkpoint.read(a)["model"], checkpoint.read(b)["model"], atol=0, rtol=0)


def once_during(monkeypatch, owner, name, action):
    honest, done = getattr(owner, name), []

    def call(*arguments):
        if not done:
            done.append(True)
            action()
        return honest(*arguments)

    monkeypatch.setattr(owner, name, call)
    return done
