"""Make the MTP head a better drafter, by fitting it to the frozen trunk.

    python distill.py --ckpt checkpoints/best.pt --data my_notes/
    python generate.py --ckpt checkpoints/distilled --spec

train.py teaches the head the text's next token from the trunk's true state. A drafter needs two
other things: to agree with the trunk, right or wrong, and to work from its own states after the
first draft. This trains for both. The trunk does not change, so neither does the output.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cli
from config import DISTILLING, DataConfig, DistillConfig, TrainConfig, require
from console import progress_bar
from dataio import checkpoint
from dataio.loading import default_model
from dataio.tokens import valid_batches
from generate import Generator
from model import DeepSeekFlashMini
from train import fit
from training.run import Run
from training.start import anchored, begin, load_text, resumed_run, schedule
from training.team import Team

FALLOFF = 0.6  # a later draft counts for less, as it matters only if all before it stand


def unrolled(model: DeepSeekFlashMini, hidden: Tensor, tokens: Tensor, steps: int) -> Iterator[Tensor]:
    """Draft from every position at once, just as `MTPDrafter` would if each draft were the true token.

    At step k, row i holds the logits for token i + k + 2, which the trunk predicts at i + k + 1.
    """
    count, last = tokens.shape[1] - steps, model.cfg.n_mtp - 1
    hidden = hidden[:, :count]
    everything = hidden.new_full((count, count), -torch.inf)
    causal, own_row = everything.triu(1), everything.clone().fill_diagonal_(0)
    blank = hidden.new_zeros(len(hidden), count, model.cfg.kv_rank + model.cfg.rope_dim)
    for k in range(steps):
        if k <= last:  # a module's first step sees the rows up to its own, as in train.py
            rows, mask = blank.clone(), causal
        else:  # later steps add only the row's own earlier drafts; the other rows' never existed for it
            rows, mask = torch.cat([rows, blank], dim=1), torch.cat([mask, own_row], dim=1)
        turns = model.turns[max(0, k - last) :][:count]
        embedded = F.embedding(tokens[:, k + 1 : k + 1 + count], model.embed.weight)
        hidden = model.mtp[min(k, last)](hidden, embedded, turns, mask, rows)
        yield model.head(hidden)


class DraftLoss(nn.Module):
    """Cross-entropy from the trunk's whole distribution to each draft's."""

    def __init__(self, model: DeepSeekFlashMini, steps: int, cfg: TrainConfig) -> None:
        super().__init__()
        self.model, self.steps, self.cfg = model, steps, cfg

    def pairs(self, tokens: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each step, the trunk's probabilities and the head's logits."""
        with torch.no_grad():
            hidden, logits = self.model.forward_trunk(tokens)
            p = logits.float().softmax(-1)
        for k, draft_logits in enumerate(unrolled(self.model, hidden, tokens, self.steps)):
            yield p[:, k + 1 : k + 1 + draft_logits.shape[1]], draft_logits.float()

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        losses = [F.cross_entropy(logits.flatten(0, 1), p.flatten(0, 1)) for p, logits in self.pairs(windows[:, :-1])]
        weights = FALLOFF ** torch.arange(self.steps, device=windows.device)
        loss = torch.stack(losses) @ weights / weights.sum()
        imbalance = sum(router.imbalance for router in self.model.routers() if router.weight.requires_grad)
        return loss + self.cfg.balance_weight * imbalance, loss

    @torch.no_grad()
    def validate(self, run: Run) -> dict[str, Any]:
        """Σ min(p, q) for each draft in a row, and the share of drafts that would be rejected."""
        overlaps, rows = torch.zeros(self.steps), 0
        for windows in valid_batches(run.data.valid[:20_000], self.model.cfg.max_seq_len, batch_size=2):
            if (count := windows.shape[1] - 1 - self.steps) > 0:
                pairs = self.pairs(windows[:, :-1].to(run.team.device))
                overlaps += torch.stack([torch.minimum(p, logits.softmax(-1)).sum() for p, logits in pairs]).cpu()
                rows += len(windows) * count
        accept = (overlaps / rows).tolist()
        later = {f"mtp_accept_{k + 1}": value for k, value in enumerate(accept) if k}
        return {"val_reject": 1 - sum(accept) / self.steps, "mtp_accept": accept[0], **later}


def write_own_text(generator: Generator, n_tokens: int, seed: int, path: Path) -> None:
    """The text that a drafter meets in use is the model's own."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", encoding="utf-8") as file, progress_bar(desc="writing text", total=n_tokens) as bar:
        written = sample = 0
        while written < n_tokens:
            meta = generator.stream("", sample, seed=seed, max_new_tokens=generator.context).finish()
            print(json.dumps({"text": meta["text"]}, ensure_ascii=False), file=file)
            bar.update(min(meta["tokens"], n_tokens - written))
            written, sample = written + meta["tokens"], sample + 1


def new_run(flags: cli.Flags, options: DistillConfig, team: Team) -> Run:
    name, source, cfg = options.ckpt or default_model(), flags.build(DataConfig), schedule(DISTILLING, flags)
    contents = checkpoint.read(name)
    model, tokenizer = checkpoint.unpack(contents, name)
    require(model.cfg.n_mtp, f"{name} has no MTP head to fit; train it with --n-mtp 1")
    require(
        model.cfg.n_mtp <= options.unroll < model.cfg.max_seq_len,
        "--unroll must reach every MTP module and fit the context",
    )
    require(not (source.data and "own_tokens" in flags.values), "give --data or --own-tokens, not both")
    if not source.data:
        own = Path(options.out).expanduser() / "tokens" / "own.jsonl"
        source = replace(source, data=(str(own),))
        with team.leader_first():
            if team.leads:
                write_own_text(Generator(model, tokenizer, team.device), options.own_tokens, cfg.seed, own)
        model.set_attn_impl("naive")  # decoding may have left it on the other path
    data = load_text(source, options, team, model.cfg.max_seq_len, tokenizer)
    require(len(data.valid) > options.unroll + 1, "the validation text is too short; give --valid more text")
    data.prompt, data.description = contents["prompt"], contents["trained_on"]
    task = {
        "script": "distill.py",
        "trains": "mtp.",
        "unroll": options.unroll,
        "ckpt": name,
        "own_tokens": options.own_tokens,
    }
    return begin(Run(model, data, cfg, anchored(source), options, team, task))


def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(__doc__, DistillConfig, DataConfig, TrainConfig, argv=argv, defaults=DISTILLING)
    require("mtp_weight" not in flags.values, "--mtp-weight is for train.py; here the MTP loss is the only one")
    options = flags.build(DistillConfig)
    team = Team(options.device)
    run = resumed_run(flags, options, team, "distill.py") if options.resume else new_run(flags, options, team)
    objective = DraftLoss(run.model, run.task["unroll"], run.cfg)
    fit(run, objective, objective.validate, score="val_reject")


if __name__ == "__main__":
    cli.run(main)
