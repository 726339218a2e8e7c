"""An engine runs a model's forward steps for decoding. Here are the protocol and the plain one, which calls model.py.

The faster ones in workshop/engines/ compute the same steps, so nothing else in decoding knows which one it has.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from threading import RLock
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from decoding.costs import Shape, step_size, torch_prices
from model import MLA, Cache

States = Tensor | np.ndarray  # hidden states, in whichever kind of array the engine computes with


class TopK(NamedTuple):
    """Tells an engine that only the `k` highest of a row's first `vocab_size` logits will be used."""

    k: int
    vocab_size: int


class Candidates(NamedTuple):
    """Those highest logits, as float64, and their tokens. The best comes first, and a tie goes to the lower token."""

    tokens: np.ndarray
    logits: np.ndarray


Logits = np.ndarray | Candidates  # for one position
Rows = Sequence[Logits] | np.ndarray  # for several


class Pass(NamedTuple):
    """The arguments of one sequence's step."""

    tokens: list[int]
    cache: Cache
    n_logits: int
    taps: tuple[int, ...] = ()
    top: TopK | None = None


class Step(NamedTuple):
    hidden: States  # [1, s, d]: one state for each new token
    logits: Rows  # a row for each of the last tokens


class Engine(Protocol):
    """Steps sequences. The caller owns the cache, and takes tokens back by lowering its length."""

    name: str
    model: Any  # the one that it runs
    cfg: Shape
    shares_passes: bool = False  # whether `step_many` is any faster than stepping in turn
    most_drafts: int | None = None  # that `auto` may ask for, if a longer step would leave the engine's fast path
    precision: torch.dtype  # the type that its matrices are kept in

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        """An empty cache for the trunk, or for one MTP module."""

    def prepare(self, capacity: int, speculative: bool) -> None:
        """Called before each request, for work that should not be timed as decoding."""

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        """The model's `forward_trunk`. Given `top`, the engine may return `Candidates` in place of whole rows."""

    def step_many(self, passes: Sequence[Pass]) -> list[Step]:
        """`step` for several sequences, each with its own cache. Each gets what it would get alone."""
        return [self.step(*each) for each in passes]

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: Cache, depth: int, top: TopK | None = None
    ) -> Step:
        """Its `mtp_forward`, given a state [d] for each token, with the logits of the last token.

        No module reads the last module's states, so of those an engine may return the last alone.
        """

    def head(self, states: Tensor, top: TopK | None = None) -> Rows:
        """The logits [s, vocabulary] of final states [s, d]."""

    def cost(self, tokens: int, mtp: bool = False) -> float:
        """About how many microseconds a step of this many tokens takes, sampling included. Only ratios matter."""


class TorchEngine(Engine):
    """The model itself: model.py's, or another with its methods."""

    name = "torch"
    lock = RLock()  # threads step in turn, as a step sets flags on a model that several engines may share

    def __init__(self, model: Any, attn: str | None = None) -> None:
        """Without `attn`, MLA takes the path that the model's `set_attn_impl` chose, or else the absorbed one."""
        self.model = model
        self.cfg = model.cfg
        self.attn = attn
        self.list_layers()

    @property
    def precision(self) -> torch.dtype:  # type: ignore[override]
        weights: dict[str, Tensor] = getattr(self.model, "state_dict", dict)()  # a bare model need not have one
        return max(weights.values(), key=torch.numel, default=torch.empty(0)).dtype

    def list_layers(self) -> None:
        self.all_layers = list(self.model.modules()) if isinstance(self.model, nn.Module) else []
        self.mla_layers = [layer for layer in self.all_layers if isinstance(layer, MLA)]

    @contextmanager
    def decoding(self) -> Iterator[Any]:
        """The model in evaluation mode and on this engine's attention path. Afterwards it is as its owner left it."""
        with self.lock, torch.inference_mode():
            paths = [(layer, layer.absorb) for layer in self.mla_layers]
            in_training = [module for module in self.all_layers if module.training]
            attn = self.attn or chosen_attn(self.model)
            try:
                for layer in self.mla_layers:
                    layer.absorb = attn != "naive"
                for module in in_training:
                    module.training = False
                yield self.model
            finally:
                for layer, absorb in paths:
                    layer.absorb = absorb
                for module in in_training:
                    module.training = True

    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        with self.decoding() as model:
            return model.new_cache(capacity, mtp=True) if mtp else model.new_cache(capacity)

    def prepare(self, capacity: int, speculative: bool) -> None:
        self.list_layers()  # some may have been replaced since the last request

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        wanted = {"taps": taps} if taps else {}  # a model without taps still serves the other drafters
        with self.decoding() as model:
            hidden, logits = model.forward_trunk(as_batch(tokens, cache), cache, n_logits, **wanted)
        return Step(hidden, fetch(logits, top))

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: Cache, depth: int, top: TopK | None = None
    ) -> Step:
        with self.decoding() as model:
            states, logits = model.mtp_forward(stacked(hidden), as_batch(tokens, cache), cache, depth, n_logits=1)
        return Step(states, fetch(logits, top))

    def head(self, states: Tensor, top: TopK | None = None) -> Rows:
        with self.decoding() as model:
            return fetch(model.with_logits(states[None], None)[1], top)

    @cached_property
    def device(self) -> torch.device:
        return self.new_cache(1).rows.device

    def cost(self, tokens: int, mtp: bool = False) -> float:
        return torch_prices(self.device).cost(*step_size(self.cfg, mtp), tokens)


def chosen_attn(model: Any) -> str | None:
    """What the model's `set_attn_impl` was last given, if it has that method and anyone called it."""
    return getattr(model, "attn_impl", None)


def as_batch(tokens: list[int], cache: Cache) -> Tensor:
    return torch.from_numpy(np.array([tokens], np.int64)).to(cache.rows.device)


def stacked(states: Sequence[States]) -> Tensor:
    return torch.stack([torch.as_tensor(state) for state in states])[None]


def on_host(logits: Tensor) -> np.ndarray:
    return logits.float().numpy(force=True)[0]


def fetch(logits: Tensor, top: TopK | None) -> Rows:
    """The rows of logits [1, n, vocabulary], on the host. A GPU sends only their top k, if that is all that is used."""
    return on_host(logits) if top is None or logits.device.type == "cpu" else narrowed(logits, top)


def narrowed(logits: Tensor, top: TopK) -> list[Candidates]:
    """A stable sort gives a tie to the lower token, as the host does. `topk` would break ties as it pleased."""
    best, tokens = logits[..., : top.vocab_size].float().sort(descending=True, stable=True)
    # One copy means one wait for the device. A float32 holds any token's number exactly.
    rows = on_host(torch.stack([tokens[..., : top.k].float(), best[..., : top.k]], dim=2))
    return [Candidates(tokens.astype(np.int64), best.astype(np.float64)) for tokens, best in rows]
