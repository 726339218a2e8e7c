"""A block drafter's file: its own weights, its shape, and which model it was trained for.

The format is set out in docs/reference.md.
"""

import hashlib
from dataclasses import asdict
from pathlib import Path

import torch

from config import DrafterConfig, UserError, require
from dataio import checkpoint
from model import DeepSeekFlashMini
from zoo.blocks import BlockNetwork, Target
from zoo.dflash import DFlash
from zoo.llama import LanguageModel
from zoo.lora_inject import LoRAInject

BUNDLED = checkpoint.BUNDLED.with_name("dflash.pt")
NETWORKS = {"dflash": DFlash, "lora-inject": LoRAInject}
BASELINES = ("untrained", "no-injection")


def split_name(name: str) -> tuple[str, str]:
    """What --draft names, as a path and the baseline after its colon, if any."""
    path, _, baseline = name.rpartition(":")
    path, baseline = (path, baseline) if baseline in BASELINES else (name, "")
    return str(BUNDLED) if path == "dflash" and not Path(path).exists() else path, baseline


def fingerprint(model: LanguageModel) -> str:
    """Of about a thousand numbers from each of the trunk's weights, which is quick at any size.

    It outlasts moving or exporting the model and fitting its MTP head, but not training its trunk.
    """
    weights = model.state_dict() if isinstance(model, DeepSeekFlashMini) else model.weights
    digest = hashlib.sha256()
    for name in sorted(weights):
        if not name.startswith("mtp.") and not name.endswith("rotary_emb.inv_freq"):
            numbers = weights[name].flatten()
            digest.update(numbers[:: len(numbers) // 1024 | 1].float().numpy(force=True).astype("<f4").tobytes())
    return digest.hexdigest()


def new_network(cfg: DrafterConfig, target: LanguageModel, taps: tuple[int, ...] = (), seed: int = 0) -> BlockNetwork:
    """Untrained, on the target's device. The caller's random numbers are left as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[cfg.drafter](cfg, target, taps).to(Target.of(target).embedding.device)


def pack(network: BlockNetwork, target_name: str, trained_on: str) -> checkpoint.Checkpoint:
    return {
        "format_version": checkpoint.FORMAT_VERSION,
        "drafter": asdict(network.cfg),
        "taps": list(network.taps),
        "target": target_name,
        "fingerprint": fingerprint(network.target.model),
        "weights": {name: tensor.cpu() for name, tensor in network.state_dict().items()},
        "merged": network.merged,
        "trained_on": trained_on,
    }


def unpack(contents: checkpoint.Checkpoint, source: object, target: LanguageModel, baseline: str = "") -> BlockNetwork:
    trained_for = contents["target"]
    require(
        target is not None and contents["fingerprint"] == fingerprint(target),
        f"the drafter {source} was trained for other weights ({Path(trained_for).name or trained_for} as it was then); "
        f"use --ckpt {trained_for}, or train one for this model with distill.py",
    )
    try:
        taps = tuple(contents["taps"])
        require(all(0 <= tap <= target.cfg.n_layers for tap in taps), "a tap names no layer")
        network = new_network(DrafterConfig(**contents["drafter"]), target, taps)
        if contents["merged"]:
            network.for_decoding()
        if baseline != "untrained":
            network.load_state_dict(contents["weights"])
    except (KeyError, TypeError, RuntimeError, UserError):
        raise UserError(f"the weights in {source} do not fit its configuration; copy or train it again") from None
    checkpoint.require_finite(network, source)
    network.injected = baseline != "no-injection"
    return network
