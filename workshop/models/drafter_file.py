"""A block drafter's file: its own weights, its shape, and which model it was trained for.

The format is set out in docs/reference.md.
"""

import hashlib
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch

from config import DrafterConfig, UserError, require
from dataio import checkpoint
from support.settings import is_out_of_memory
from workshop.models.blocks import BlockNetwork, Target
from workshop.models.dflash import DFlash
from workshop.models.llama import LanguageModel
from workshop.models.lora_inject import LoRAInject
from workshop.models.published_dflash import KIND as PUBLISHED
from workshop.models.published_dflash import PublishedDFlash

BUNDLED = checkpoint.BUNDLED.with_name("dflash.pt")
NETWORKS: dict[str, Callable[..., BlockNetwork]] = {
    "dflash": DFlash,
    "lora-inject": LoRAInject,
    PUBLISHED: PublishedDFlash,
}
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
    weights = model.state_dict()
    digest = hashlib.sha256()
    for name in sorted(weights):
        if not name.startswith("mtp.") and not name.endswith("rotary_emb.inv_freq"):
            numbers = weights[name].flatten()
            digest.update(numbers[:: len(numbers) // 1024 | 1].float().numpy(force=True).astype("<f4").tobytes())
    return digest.hexdigest()


def new_network(
    cfg: DrafterConfig, target: LanguageModel, taps: tuple[int, ...] = (), seed: int = 0, **stored: object
) -> BlockNetwork:
    """On the target's device, and untrained unless `stored` has weights. The caller's random numbers stay."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return NETWORKS[cfg.drafter](cfg, target, taps, **stored).to(Target.of(target).embedding.device)


def pack(network: BlockNetwork, target_name: str, trained_on: str) -> checkpoint.Checkpoint:
    return {
        "format_version": checkpoint.FORMAT_VERSION,
        "drafter": asdict(network.cfg),
        "taps": list(network.taps),
        "target": target_name,
        "fingerprint": fingerprint(network.target.model),
        "weights": {name: tensor.cpu() for name, tensor in network.stored().items()},
        "merged": network.merged,
        "trained_on": trained_on,
        **({"layout": network.layout} if network.layout else {}),
    }


def unpack(contents: checkpoint.Checkpoint, source: object, target: LanguageModel, baseline: str = "") -> BlockNetwork:
    if "fingerprint" in contents:  # a published folder has none
        trained_for = contents["target"]
        require(
            contents["fingerprint"] == fingerprint(target),
            f"the drafter {source} was trained for other weights ({Path(trained_for).name or trained_for} as it was "
            f"then); use --ckpt {trained_for}, or train one for this model with distill.py",
        )
    try:
        cfg, taps = DrafterConfig(**contents["drafter"]), tuple(contents["taps"])
        weights = None if baseline == "untrained" else contents["weights"]
        require(all(0 <= tap <= target.cfg.n_layers for tap in taps), "a tap names no layer")
        if cfg.drafter == PUBLISHED:  # which may be too large to make first and fill afterwards
            network = new_network(cfg, target, layout=contents["layout"], weights=weights)
        else:
            network = new_network(cfg, target, taps)
            if contents["merged"]:
                network.for_decoding()
            if weights is not None:
                network.load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError, UserError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"the weights in {source} do not fit its configuration; copy or train it again") from None
    checkpoint.require_finite(network, source)
    network.injected = baseline != "no-injection"
    return network
