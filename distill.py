"""Train a drafter against a frozen model: its own MTP head, or a drafter of whole blocks.

    python distill.py --ckpt checkpoints/best.pt --data my_notes/
    python generate.py --ckpt checkpoints/distilled --spec

    python distill.py --ckpt checkpoints/best.pt --drafter dflash --minutes 10
    python generate.py --ckpt checkpoints/best.pt --draft checkpoints/dflash

train.py teaches the head the text's next token from the trunk's true state. A drafter needs two
other things: to agree with the trunk, right or wrong, and to work from its own states after the
first draft. This trains for both. The trunk does not change, so neither does the output.

The defaults below are for mtp. A block drafter's are --steps 1000 --batch-size 1 --lr 0.01
--adam-lr 0.01 --evals 4.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import cli
from config import (
    BLOCK_DISTILLING,
    DISTILLING,
    DataConfig,
    DistillConfig,
    DrafterConfig,
    TrainConfig,
    flag,
    require,
)
from dataio import checkpoint
from dataio.drafter_file import fingerprint, new_network, split_name, unpack
from dataio.loading import default_model, open_model
from dataio.tokenizer import Tokenizer
from dataio.tokens import thinned, valid_batches
from evaluation.prompt_sets import load_questions
from generate import Generator
from model import DeepSeekFlashMini
from train import fit
from training.block_run import BlockLoss, BlockRun
from training.draft_loss import TEMPERATURE, draft_loss
from training.own_text import TOPICS, write_own_text
from training.run import Run
from training.start import anchored, anchored_name, begin, load_text, resumed_run, schedule
from training.team import Team
from zoo.blocks import BlockNetwork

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
        rope = model.rope[max(0, k - last) :][:count]
        embedded = F.embedding(tokens[:, k + 1 : k + 1 + count], model.embed.weight)
        hidden = model.mtp[min(k, last)](hidden, embedded, rope, mask, rows)
        yield model.head(hidden)


class DraftLoss(nn.Module):
    """How far each draft's distribution is from the trunk's whole one."""

    def __init__(self, model: DeepSeekFlashMini, steps: int, cfg: TrainConfig) -> None:
        super().__init__()
        self.model, self.steps, self.cfg = model, steps, cfg

    def pairs(self, tokens: Tensor, temperature: float = 1.0) -> Iterator[tuple[Tensor, Tensor]]:
        """For each step, the trunk's probabilities and the head's logits."""
        with torch.no_grad():
            hidden, logits = self.model.forward_trunk(tokens)
            p = (logits.float() / temperature).softmax(-1)
        for k, draft_logits in enumerate(unrolled(self.model, hidden, tokens, self.steps)):
            yield p[:, k + 1 : k + 1 + draft_logits.shape[1]], draft_logits.float() / temperature

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        pairs = self.pairs(windows[:, :-1], TEMPERATURE)
        losses = torch.stack([torch.stack(draft_loss(p, logits)).mean((1, 2)) for p, logits in pairs], dim=1)
        weights = FALLOFF ** torch.arange(self.steps, device=windows.device)
        loss, shown = (losses * weights).sum(1) / weights.sum()
        imbalance = sum(router.imbalance for router in self.model.routers() if router.weight.requires_grad)
        return loss + self.cfg.balance_weight * imbalance, shown

    @torch.no_grad()
    def validate(self, run: Run) -> dict[str, Any]:
        """Σ min(p, q) for each draft in a row, and the share of drafts that would be rejected."""
        overlaps, rows, window = torch.zeros(self.steps), 0, self.model.cfg.max_seq_len
        for windows in valid_batches(thinned(run.data.valid, 20_000, window), window, batch_size=2):
            if (count := windows.shape[1] - 1 - self.steps) > 0:
                pairs = self.pairs(windows[:, :-1].to(run.team.device))
                overlaps += torch.stack([torch.minimum(p, logits.softmax(-1)).sum() for p, logits in pairs]).cpu()
                rows += len(windows) * count
        accept = (overlaps / rows).tolist()
        later = {f"mtp_accept_{k + 1}": value for k, value in enumerate(accept) if k}
        return {"val_reject": 1 - sum(accept) / self.steps, "mtp_accept": accept[0], **later}


def own_text(model: Any, tokenizer: Tokenizer, options: DistillConfig, seed: int, window: int, team: Team) -> str:
    """A file of the model's writing, named after all that it depends on, so that it is written once."""
    prompts = [""] if tokenizer.encode("", bos=True) and not tokenizer.chat_template else list(TOPICS)
    if options.prompts:
        require(Path(options.prompts).expanduser().is_file(), f"--prompts {options.prompts} is not a file")
        prompts = [question.turns[0] for question in load_questions(options.prompts, Path())]
    key = hashlib.sha256(repr((fingerprint(model), prompts, options.own_tokens, seed, window)).encode()).hexdigest()
    path = Path(options.out).expanduser() / "tokens" / f"own-{key[:8]}.jsonl"
    with team.leader_first():
        if team.leads and not path.exists():
            generator = Generator(model, tokenizer, team.device, engine=None if any(prompts) else "torch")
            write_own_text(generator, options.own_tokens, seed, path, prompts, window)
    return str(path)


def check_flags(flags: cli.Flags, kind: str) -> None:
    """A setting that this kind of drafter has no use for is refused, and not dropped."""
    blocks = {"init", "block_size", "max_seq_len", "anchors"}
    uses = {
        "mtp": {"unroll", "balance_weight", "bias_rate"},
        "dflash": blocks | {"draft_layers", "token_bias"},
        "lora-inject": blocks | {"lora_rank"},
    }
    for name in sorted(flags.values.keys() & set().union(*uses.values()) - uses[kind]):
        require(False, f"{flag(name)} does nothing for --drafter {kind}; leave it out")
    for name in sorted(flags.values.keys() & {"own_tokens", "prompts"}):
        require("data" not in flags.values, f"give --data or {flag(name)}, not both")
    for name in sorted(flags.values.keys() & {"text_field", "encoding"}):
        require("data" in flags.values or "resume" in flags.values, f"{flag(name)} describes --data; give that too")


def earlier_network(flags: cli.Flags, name: str, target: Any) -> BlockNetwork:
    contents = checkpoint.read_any(split_name(name)[0])
    require("drafter" in contents and not contents["merged"], f"--init {name} must be a block drafter, and not merged")
    wanted = flags.given(DrafterConfig)
    for setting in sorted(key for key, value in wanted.items() if value != contents["drafter"].get(key)):
        require(False, f"{flag(setting)} cannot change with --init; it is {contents['drafter'].get(setting)}")
    return unpack(contents, name, target, split_name(name)[1])


def new_run(flags: cli.Flags, options: DistillConfig, team: Team) -> Run:
    name, source, shape = options.ckpt or default_model(), flags.build(DataConfig), flags.build(DrafterConfig)
    check_flags(flags, shape.drafter)
    model, tokenizer, contents = open_model(name)
    network = earlier_network(flags, options.init, model.to(team.device)) if options.init else None
    shape = network.cfg if network else shape
    task: dict[str, Any] = {"script": "distill.py", "drafter": shape.drafter}
    task |= {"own_tokens": options.own_tokens, "prompts": options.prompts, "init": options.init}
    if shape.drafter == "mtp":
        cfg, window, reach = schedule(DISTILLING, flags), model.cfg.max_seq_len, options.unroll + 1
        require(model.cfg.n_mtp, f"{name} has no MTP head to fit; train it with --n-mtp 1, or use --drafter dflash")
        require(model.cfg.n_mtp <= options.unroll < window, "--unroll must reach every MTP module and fit the context")
        task |= {"trains": "mtp.", "unroll": options.unroll, "ckpt": name}
    else:
        cfg, reach = schedule(BLOCK_DISTILLING, flags), shape.block_size
        window = min(shape.max_seq_len, model.cfg.max_seq_len)
        require(reach <= window, f"--block-size must fit the training window of {window} tokens")
        task |= {"target": anchored_name(name), "max_seq_len": shape.max_seq_len}
        out, place = Path(options.out).expanduser().resolve(), Path(task["target"]).resolve()
        require(out not in (place, place.parent), f"--out {options.out} holds the model itself; choose another folder")

    if not source.data:
        source = replace(source, data=(own_text(model, tokenizer, options, cfg.seed, window, team),))
    if isinstance(model, DeepSeekFlashMini):
        model.set_attn_impl("naive")  # decoding may have left it on the other path
    data = load_text(source, options, team, window, tokenizer)
    require(len(data.valid) > reach, "the validation text is too short; give --valid more text")
    if shape.drafter == "mtp":
        data.prompt, data.description = contents["prompt"], contents["trained_on"]
        return begin(Run(model, data, cfg, anchored(source), options, team, task))
    network = network or new_network(replace(shape, max_seq_len=window), model.to(team.device), seed=cfg.seed)
    return begin(BlockRun(network, data, cfg, anchored(source), options, team, task))


def main(argv: list[str] | None = None) -> None:
    groups = DrafterConfig, DistillConfig, DataConfig, TrainConfig
    flags = cli.Flags(__doc__, *groups, argv=argv, defaults=DISTILLING)
    require("mtp_weight" not in flags.values, "--mtp-weight is for train.py; here the drafter's loss is the only one")
    options, kind = flags.build(DistillConfig), flags.build(DrafterConfig).drafter
    if kind != "mtp" and "out" not in flags.values:
        options = replace(options, out=f"checkpoints/{kind}")
    team = Team(options.device)
    run = resumed_run(flags, options, team, "distill.py") if options.resume else new_run(flags, options, team)
    check_flags(flags, run.task.get("drafter", "mtp"))
    is_block = isinstance(run, BlockRun)
    objective = BlockLoss(run.model) if is_block else DraftLoss(run.model, run.task["unroll"], run.cfg)
    fit(run, objective, objective.validate, score="val_reject")


if __name__ == "__main__":
    cli.run(main)
