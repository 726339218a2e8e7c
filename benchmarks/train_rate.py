"""Training's arithmetic as a share of torch's float32 matrix-product rate. Takes train.py's flags.

python -m benchmarks.train_rate --preset mini --data my_text.txt
"""

import math
import resource
from tempfile import TemporaryDirectory

from support.cli import Flags, run_script

import torch

from benchmarks.timing import arithmetic_rate, median_seconds
from config import DataConfig, ModelConfig, RunConfig, StartConfig, TrainConfig
from model import DeepSeekFlashMini
from train import JointLoss, train_step
from training.prepare import prepare
from training.run import Run


def operations(model: DeepSeekFlashMini, run: Run) -> tuple[float, float]:
    """In one step's matrix products: the model's, forward and backward, and Muon's."""
    cfg = model.cfg
    matrices = [weight for group in run.optimisers[0].param_groups for weight in group["params"]]
    used = sum(w.numel() * (cfg.n_active / cfg.n_experts if w.ndim == 3 else 1) for w in matrices)
    attention = (
        (cfg.n_layers + cfg.n_mtp) * cfg.n_heads * (cfg.nope_dim + cfg.rope_dim + cfg.v_dim) * cfg.max_seq_len / 2
    )
    per_token = 6 * (used + attention + (1 + cfg.n_mtp) * model.head.weight.numel())
    muon = sum(5 * w.numel() * min(w.shape[-2:]) * (4 + 2 * min(w.shape[-2:]) / max(w.shape[-2:])) for w in matrices)
    return per_token * cfg.max_seq_len * run.cfg.batch_size * run.cfg.grad_accum, muon


def main() -> None:
    flags = Flags(__doc__, DataConfig, StartConfig, TrainConfig, ModelConfig, RunConfig)
    with TemporaryDirectory() as folder:
        flags.values["out"] = folder
        trained, run = prepare(flags)
        objective = JointLoss(trained, run.cfg)
        if run.options.compile:
            objective.compile()
        median_seconds(lambda: train_step(run, objective), 3)
        device, per_step = run.dist.device, run.tokens / 4
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1e3
        peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else peak
        # By turns, as the machine's speed may drift.
        laps = [(median_seconds(lambda: train_step(run, objective), 3), arithmetic_rate(device)) for _ in range(5)]
    (time, limit), (model, muon) = sorted(laps, key=math.prod)[2], operations(trained, run)
    print(
        f"{per_step / time:,.0f} tokens/s, peak memory {peak / 1e6:,.0f} MB; "
        f"of torch's {limit / 1e9:.0f} GFLOP/s, "
        f"the model's products reach {model / time / limit:.0%}, and with Muon's {(model + muon) / time / limit:.0%}"
    )


if __name__ == "__main__":
    run_script(main)
