"""The model's own forward step, in shapes that never change, under torch.compile.

A CUDA graph replays a whole step with one launch, but only if every tensor keeps its shape. So a
step here takes 1 token or is padded to BLOCK, reads the whole cache whatever its length, and is
told its position by a tensor. A mask hides the rows that are not in use. Longer steps, which
are prompts and rounds of more drafts than a block holds, run uncompiled.

It is meant for a GPU. Compiling takes a minute or more, so it is never the default.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from config import require
from dataio.behaviour import disagreement, tolerance
from decoding.costs import Prices, step_size, torch_prices
from decoding.engine import Rows, States, Step, TopK, TorchEngine, as_batch, chosen_attn, fetch, stacked
from model import Cache, DeepSeekFlashMini, MoE
from support.console import note
from support.devices import require_compiler
from workshop.models.llama import LanguageModel

BLOCK = 9  # the newest token and eight drafts
SMALLEST_CACHE = 1024  # rows; a larger cache doubles this, and each size is compiled once
assert BLOCK <= MoE.FEW_TOKENS  # sorting tokens by expert would need their numbers on the host

Outputs = tuple[Tensor, Tensor, Tensor]  # states, logits and the new cache rows


class FixedCache(Cache):
    """Puts the new tokens after all of a cache's rows. The cache itself is only read, as a CUDA graph prefers."""

    def __init__(self, rows: Tensor, start: Tensor) -> None:
        self.rows, self.start = rows, start

    def place(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
        count, capacity = x.shape[1], self.rows.shape[-2]
        new, old = torch.arange(count, device=x.device), torch.arange(capacity, device=x.device)
        mask = torch.cat([(old < self.start).expand(count, -1), new <= new[:, None]], dim=1)
        self.extended = [F.pad(rows, (0, 0, 0, count)) for rows in self.rows]
        return rope[(self.start + new).clamp(max=len(rope) - 1)], mask, [*self.extended]  # padding may overshoot

    def new_rows(self) -> Tensor:
        return torch.stack([rows[..., self.rows.shape[-2] :, :] for rows in self.extended])


def fixed_step(model: Any, depth: int, hidden: Tensor | None, tokens: Tensor, rows: Tensor, start: Tensor) -> Outputs:
    """The trunk if `depth` is -1, or else that MTP module. The trunk gives the states after every layer."""
    cache = FixedCache(rows, start)
    if hidden is not None:
        states, logits = model.mtp_forward(hidden, tokens, cache, depth)
        return states, logits, cache.new_rows()
    states, logits = model.forward_trunk(tokens, cache, taps=tuple(range(model.cfg.n_layers + 1)))
    final = model.norm(states[:, :, -1])
    return torch.cat([states, final[:, :, None]], dim=2), logits, cache.new_rows()


def attends_alike(model: DeepSeekFlashMini) -> bool:
    """Whether attention gives the same from a `FixedCache` as from model.py's own, which an edit may have changed."""
    size, rng = min(model.cfg.max_seq_len, 4096), torch.Generator().manual_seed(0)
    cache, attention = model.new_cache(size), model.get_submodule("blocks.0.attn")
    cache.rows.copy_(torch.randn(cache.rows.shape[1:], generator=rng))
    cache.length, x = size * 3 // 4 - 1, torch.randn(1, 2, model.cfg.dim, generator=rng).to(cache.rows)
    outputs = []
    for each in (FixedCache(cache.rows, torch.tensor(cache.length, device=x.device)), cache):
        rope, mask, rows = each.place(x, model.rope)
        outputs.append(attention(x, rope, mask, rows[0]))
    return disagreement(*outputs) <= tolerance(x.dtype)


@contextmanager
def cublas_lt() -> Iterator[None]:
    """For 7 to 16 tokens and a small float32 matrix, plain cuBLAS chooses a kernel that takes eight times as long."""
    previous = torch.backends.cuda.preferred_blas_library()
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        yield
    finally:
        torch.backends.cuda.preferred_blas_library(previous)


def recorded(step: Callable[[], Outputs]) -> Callable[[], Outputs]:
    """`step` as a CUDA graph. Each call reads the same input tensors, and writes over the same outputs.

    torch.compile's "reduce-overhead" would record one too, but then check every weight at every call.
    """
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()  # compiling and tuning cannot be recorded
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        outputs = step()

    def replay() -> Outputs:
        graph.replay()
        return outputs

    return replay


class FixedStep(NamedTuple):
    """A compiled step on one cache, and the inputs to fill before each call."""

    run: Callable[[], Outputs]
    hidden: Tensor | None
    tokens: Tensor
    start: Tensor
    keep_alive: list[Tensor]  # what a CUDA graph reads by its address


class Compiled(TorchEngine):
    name = "compiled"
    most_drafts = BLOCK - 1
    backend: str | Callable[..., object] = "inductor"

    def __init__(self, model: LanguageModel, device: torch.device, attn: str | None = None) -> None:
        if self.backend == "inductor":
            require_compiler("--engine compiled", device)
        super().__init__(model, attn or chosen_attn(model) or "absorb")  # a compiled step cannot change its path
        self.device = device
        if isinstance(model, DeepSeekFlashMini):
            with self.decoding():
                same = attends_alike(model)
            require(same, "--engine compiled has its own causal mask, and model.py now attends otherwise; leave it out")
        self.graphs = torch.compile(fixed_step, fullgraph=True, dynamic=False, backend=self.backend)
        self.made: dict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self.spare: dict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self.steps: dict[tuple[int, int, int], FixedStep] = {}

    def cache_size(self, capacity: int) -> int:
        return min(self.cfg.max_seq_len, max(SMALLEST_CACHE, 1 << (capacity - 1).bit_length()))

    @torch.inference_mode()  # a tensor made outside it would count as another kind, and compile again
    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        """A CUDA graph is recorded for fixed addresses, so a finished request's rows serve the next."""
        size = self.cache_size(capacity)
        with self.lock:
            if not (spare := self.spare[size, mtp]):
                spare.append(rows := super().new_cache(size, mtp=mtp).rows)
                self.made[size, mtp].append(rows)
            cache = Cache(spare.pop().zero_())  # a masked row still must not be NaN
        weakref.finalize(cache, spare.append, cache.rows)
        return cache

    def prepare(self, capacity: int, speculative: bool) -> None:
        """Compile and record now what a request will need."""
        if not self.steps:
            note("compiling the model's steps, which takes a minute or more the first time")
        if not self.made[self.cache_size(capacity), False]:
            self.new_cache(capacity)
        with self.decoding():
            for depth, size in product(range(-1, self.cfg.n_mtp), (1, BLOCK) if speculative else (1,)):
                for rows in self.made[self.cache_size(capacity), depth >= 0]:  # a drafter holds its own already
                    self.step_for(depth, size, rows)

    def step(
        self, tokens: list[int], cache: Cache, n_logits: int, taps: tuple[int, ...] = (), top: TopK | None = None
    ) -> Step:
        if len(tokens) > (BLOCK if cache.length else 1):  # plain decoding need not compile a block for its prompt
            return super().step(tokens, cache, n_logits, taps, top)
        states, logits = self.run(-1, None, tokens, cache, n_logits, top)
        return Step(torch.stack([states[:, :, tap] for tap in taps], dim=2) if taps else states[:, :, -1], logits)

    def mtp_step(
        self, hidden: Sequence[States], tokens: list[int], cache: Cache, depth: int, top: TopK | None = None
    ) -> Step:
        if len(tokens) > BLOCK:
            return super().mtp_step(hidden, tokens, cache, depth, top)
        return Step(*self.run(depth, stacked(hidden), tokens, cache, 1, top))

    def cost(self, tokens: int, mtp: bool = False) -> float:
        eager = torch_prices(self.device)  # the weights take as long as uncompiled; the overhead is fitted to an H100
        prices = Prices(step=300, layer=90, layer_if_several=10, reading=eager.reading, multiplying=eager.multiplying)
        return prices.cost(*step_size(self.cfg, mtp), 1 if tokens == 1 else BLOCK)

    def step_for(self, depth: int, size: int, rows: Tensor) -> FixedStep:
        if (key := (depth, size, rows.data_ptr())) not in self.steps:
            self.steps[key] = self.new_step(depth, size, rows)
        return self.steps[key]

    def new_step(self, depth: int, size: int, rows: Tensor) -> FixedStep:
        hidden = rows.new_zeros(1, size, self.cfg.dim) if depth >= 0 else None
        tokens, start = rows.new_zeros(1, size, dtype=torch.long), rows.new_zeros((), dtype=torch.long)
        graphs, model = self.graphs, self.model

        def step() -> Outputs:
            with torch._dynamo.config.patch(recompile_limit=256):  # each model, module and pair of sizes is one
                return graphs(model, depth, hidden, tokens, rows, start)

        read = [rows, model.rope, *model.state_dict().values()]
        if not rows.is_cuda:
            step()  # which compiles it
            return FixedStep(step, hidden, tokens, start, read)
        with torch.cuda.device(rows.device), cublas_lt():
            return FixedStep(recorded(step), hidden, tokens, start, read)

    def run(
        self, depth: int, hidden: Tensor | None, tokens: list[int], cache: Cache, n_logits: int, top: TopK | None
    ) -> tuple[Tensor, Rows]:
        count = len(tokens)
        start, size = cache.claim(count), 1 if count == 1 else BLOCK
        with self.decoding():
            step = self.step_for(depth, size, cache.rows)
            # The padding is whatever was there before, as no real token sees it.
            step.tokens[:, :count] = as_batch(tokens, cache)
            step.start.fill_(start)
            if step.hidden is not None and hidden is not None:
                step.hidden[:, :count] = hidden
            states, logits, new_rows = step.run()
            cache.rows[..., start : cache.length, :] = new_rows[..., :count, :]
            return states[:, :count].clone(), fetch(logits[:, max(0, count - n_logits) : count].clone(), top)
