"""A drafter's file: its own weights, its shape, and which model it was trained for.

The format is set out in docs/reference.md.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from config import DrafterConfig, ModelConfig, UserError, require
from dataio import checkpoint
from dataio.checkpoint import fingerprint
from support.console import note
from support.settings import is_out_of_memory
from workshop.models.blocks import BlockNetwork, Target
from workshop.models.dflash import DFlash
from workshop.models.graft import Graft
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


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The caller's random numbers stay as they were."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def new_network(
    cfg: DrafterConfig, target: LanguageModel, taps: tuple[int, ...] = (), seed: int = 0, **stored: object
) -> BlockNetwork:
    """On the target's device, and untrained unless `stored` has weights."""
    with seeded(seed):
        return NETWORKS[cfg.drafter](cfg, target, taps, **stored).to(Target.of(target).embedding.device)


def new_graft(cfg: ModelConfig, target: LanguageModel, vocabulary: torch.Tensor, seed: int = 0) -> Graft:
    """On the target's device, and untrained."""
    with seeded(seed):
        return Graft(cfg, target, vocabulary).to(Target.of(target).embedding.device)


def pack(network: BlockNetwork | Graft, target_name: str, trained_on: str) -> checkpoint.Checkpoint:
    weights: Mapping[str, torch.Tensor]
    if isinstance(network, Graft):
        weights = network.state_dict()
        kind = {"drafter": {"drafter": "mtp"}, "taps": [], "merged": False, "layout": asdict(network.cfg)}
    else:
        weights = network.stored()
        kind = {"drafter": asdict(network.cfg), "taps": list(network.taps), "merged": network.merged}
        kind |= {"layout": network.layout} if network.layout else {}
    return kind | {
        "format_version": checkpoint.FORMAT_VERSION,
        "target": target_name,
        "fingerprint": fingerprint(network.target.model),
        "weights": {name: tensor.cpu() for name, tensor in weights.items()},
        "trained_on": trained_on,
    }


def is_graft(contents: checkpoint.Checkpoint) -> bool:
    return contents.get("drafter", {}).get("drafter") == "mtp"


@contextmanager
def unpacking(
    contents: checkpoint.Checkpoint, source: object, target: LanguageModel, ancestors: Sequence[str]
) -> Iterator[None]:
    """Refuses a damaged drafter, and one that is for neither the target nor its `ancestors`."""
    if contents.get("fingerprint") in ancestors and contents["fingerprint"] != fingerprint(target):
        note(
            f"the drafter {source} was trained for an earlier state of this model, so its drafts may be accepted less "
            "often; distill.py --init refreshes it"
        )
    elif "fingerprint" in contents:  # a published folder has none
        trained_for = contents["target"]
        require(
            contents["fingerprint"] == fingerprint(target),
            f"the drafter {source} was trained for other weights ({Path(trained_for).name or trained_for} as it was "
            f"then); use --ckpt {trained_for}, or train one for this model with distill.py",
        )
    try:
        yield
    except (KeyError, IndexError, TypeError, RuntimeError, UserError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(f"the weights in {source} do not fit its configuration; copy or train it again") from None


def unpack_graft(contents: checkpoint.Checkpoint, source: object, target: LanguageModel) -> Graft:
    with unpacking(contents, source, target, ancestors=()):
        graft = new_graft(ModelConfig.from_dict(contents["layout"]), target, contents["weights"]["vocabulary"])
        require(len(graft.vocabulary.unique()) == len(graft.vocabulary) == graft.cfg.vocab_size, "a wrong vocabulary")
        graft.load_state_dict(contents["weights"])
    checkpoint.require_finite(graft, source)
    return graft.eval()


def unpack(
    contents: checkpoint.Checkpoint,
    source: object,
    target: LanguageModel,
    baseline: str = "",
    ancestors: Sequence[str] = (),
) -> BlockNetwork:
    require(not is_graft(contents), f"{source} is an MTP head, and a block drafter is needed here")
    with unpacking(contents, source, target, ancestors):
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
    checkpoint.require_finite(network, source)
    network.injected = baseline != "no-injection"
    return network
