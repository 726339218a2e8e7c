"""The model's own forward step, in shapes that never change, under torch.compile.

A CUDA graph replays a whole step with one launch, but only if every tensor keeps its shape. So a
step here takes 1 token or is padded to BLOCK, reads the whole cache whatever its length, and is
told its position by a tensor. A mask hides the rows that are not in use. Longer steps, which
are prompts, run uncompiled.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from console import note
from devices import require_compiler
from model import Cache, DeepSeekFlashMini, MoE

BLOCK = 9  # the newest token and eight drafts
SMALLEST_CACHE = 1024  # rows; a larger cache doubles this, and each size is compiled once
assert BLOCK <= MoE.FEW_TOKENS  # sorting tokens by expert would need their numbers on the host


class FixedCache(Cache):
    """Puts the new tokens after all of a cache's rows. The cache itself is only read, as a CUDA graph prefers."""

    def __init__(self, rows: Tensor, start: Tensor) -> None:
        self.rows, self.start = rows, start

    def place(self, x: Tensor, rope: Tensor) -> tuple[Tensor, Tensor | None, list[Any]]:
        count, capacity = x.shape[1], self.rows.shape[-2]
        new, old = torch.arange(count, device=x.device), torch.arange(capacity, device=x.device)
        mask = torch.cat([(old < self.start).expand(count, -1), new <= new[:, None]], dim=1)
        self.extended = [F.pad(rows, (0, 0, 0, count)) for rows in self.rows]
        return rope[(self.start + new).clamp(max=len(rope) - 1)], mask, self.extended  # padding may overshoot

    def new_rows(self) -> Tensor:
        return torch.stack([rows[..., self.rows.shape[-2] :, :] for rows in self.extended])


def fixed_step(model: Any, depth: int, hidden: Tensor | None, tokens: Tensor, rows: Tensor, start: Tensor) -> Any:
    """The trunk if `depth` is -1, or else that MTP module. The trunk gives the states after every layer."""
    cache = FixedCache(rows, start)
    if depth >= 0:
        return *model.mtp_forward(hidden, tokens, cache, depth), cache.new_rows()
    states, logits = model.forward_trunk(tokens, cache, taps=tuple(range(model.cfg.n_layers + 1)))
    last = states[:, :, -1]
    final = model.norm(last) if isinstance(model, DeepSeekFlashMini) else model.norm(last, model.final_norm)
    return torch.cat([states, final[:, :, None]], dim=2), logits, cache.new_rows()


def recorded(step: Callable[[], Any]) -> Callable[[], Any]:
    """`step` as a CUDA graph. Each call reads the same input tensors, and writes over the same outputs.

    torch.compile's "reduce-overhead" would record one too, but then check every weight at every call.
    """
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        step()  # compiling and tuning cannot be recorded
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        outputs = step()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


class Compiled:
    engine = "compiled"
    backend: Any = "inductor"

    def __init__(self, model: Any, device: torch.device) -> None:
        if self.backend == "inductor" and device.type != "mps":
            require_compiler("--engine compiled")
        self.model, self.cfg, self.with_logits = model, model.cfg, model.with_logits
        self.graphs = torch.compile(fixed_step, fullgraph=True, dynamic=False, backend=self.backend)
        self.made: dict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self.spare: dict[tuple[int, bool], list[Tensor]] = defaultdict(list)
        self.steps: dict[tuple[int, int, int], Any] = {}

    def cache_size(self, capacity: int) -> int:
        return min(self.cfg.max_seq_len, max(SMALLEST_CACHE, 1 << (capacity - 1).bit_length()))

    @torch.inference_mode()  # a tensor made outside it would count as another kind, and compile again
    def new_cache(self, capacity: int, *, mtp: bool = False) -> Cache:
        """A CUDA graph is recorded for fixed addresses, so a finished request's rows serve the next."""
        size = self.cache_size(capacity)
        if not (spare := self.spare[size, mtp]):
            spare.append((self.model.new_cache(size, mtp=True) if mtp else self.model.new_cache(size)).rows)
            self.made[size, mtp].append(spare[-1])
        cache = Cache(spare.pop().zero_())  # a masked row still must not be NaN
        weakref.finalize(cache, spare.append, cache.rows)
        return cache

    @torch.inference_mode()
    def prepare(self, capacity: int, blocks: bool, mtp: bool) -> None:
        """Compile and record now what a request will need, so that it is not counted as decoding."""
        if not self.steps:
            note("compiling the model's steps, which takes minutes the first time")
        if not self.made[self.cache_size(capacity), False]:
            self.new_cache(capacity)
        for depth, size in product(range(-1, self.cfg.n_mtp * mtp), (1, BLOCK) if blocks else (1,)):
            for rows in self.made[self.cache_size(capacity), depth >= 0]:  # a drafter holds its own already
                self.step_for(depth, size, rows)

    def forward_trunk(
        self, tokens: Tensor, cache: Cache, n_logits: int | None = None, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, Tensor]:
        if tokens.shape[1] > (BLOCK if cache.length else 1):  # plain decoding need not compile a block for its prompt
            return self.model.forward_trunk(tokens, cache, n_logits, taps)
        states, logits = self.run(-1, None, tokens, cache, n_logits)
        return torch.stack([states[:, :, tap] for tap in taps], dim=2) if taps else states[:, :, -1], logits

    def mtp_forward(
        self, hidden: Tensor, next_tokens: Tensor, cache: Cache, depth: int = 0, n_logits: int | None = None
    ) -> tuple[Tensor, Tensor]:
        if next_tokens.shape[1] > BLOCK:
            return self.model.mtp_forward(hidden, next_tokens, cache, depth, n_logits)
        return self.run(depth, hidden, next_tokens, cache, n_logits)

    def step_for(self, depth: int, size: int, rows: Tensor) -> Any:
        if (key := (depth, size, rows.data_ptr())) not in self.steps:
            self.steps[key] = self.new_step(depth, size, rows)
        return self.steps[key]

    def new_step(self, depth: int, size: int, rows: Tensor) -> tuple[Callable[[], Any], list[Any], list[Tensor]]:
        """A step on this cache, the inputs to fill before each call, and what must outlive its graph."""
        hidden = rows.new_zeros(1, size, self.cfg.dim) if depth >= 0 else None
        tokens, start = rows.new_zeros(1, size, dtype=torch.long), rows.new_zeros((), dtype=torch.long)
        graphs, model = self.graphs, self.model

        def step() -> Any:
            with torch._dynamo.config.patch(recompile_limit=256):  # each model, module and pair of sizes is one
                return graphs(model, depth, hidden, tokens, rows, start)

        ours = isinstance(self.model, DeepSeekFlashMini)
        read = [rows, self.model.rope, *(self.model.state_dict().values() if ours else ())]
        if not rows.is_cuda:
            step()  # which compiles it
            return step, [hidden, tokens, start], read
        with torch.cuda.device(rows.device):
            return recorded(step), [hidden, tokens, start], read

    @torch.inference_mode()
    def run(
        self, depth: int, hidden: Tensor | None, tokens: Tensor, cache: Cache, n_logits: int | None
    ) -> tuple[Tensor, Tensor]:
        count = tokens.shape[1]
        start, size = cache.claim(count), 1 if count == 1 else BLOCK
        step, (fixed_hidden, fixed_tokens, fixed_start), _ = self.step_for(depth, size, cache.rows)
        fixed_tokens[:, :count] = tokens  # the padding is whatever was there before, as no real token sees it
        fixed_start.fill_(start)
        if fixed_hidden is not None:
            fixed_hidden[:, :count] = hidden
        states, logits, new_rows = step()
        cache.rows[..., start : cache.length, :] = new_rows[..., :count, :]
        return states[:, :count].clone(), logits[:, 0 if n_logits is None else count - n_logits : count].clone()
