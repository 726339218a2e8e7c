"""Generate text, one token at a time or speculatively.

    python generate.py --prompt "Once upon a time"
    python generate.py --prompt "Once upon a time" --spec
    python generate.py --prompt "Once upon a time" --trace --draft-length 3 --max-new-tokens 20

A model can score five tokens in little more time than one. So a cheap drafter guesses ahead, the
model checks all the guesses in one pass, and a rule keeps just so many of them that the text has
exactly the distribution it would have had anyway. Below, p is the model's distribution for a
token and q is the drafter's.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

import cli
from config import LoadConfig, PromptConfig, SampleConfig, SpecConfig, require
from console import note
from dataio.loading import default_model, open_draft_model, open_model
from dataio.prompts import encode_prompt, read_prompt
from dataio.tokenizer import Tokenizer
from decoding.completion import Completion
from decoding.display import Trace, summary
from decoding.drafters import NgramDrafter, drafter_for
from decoding.history import History
from decoding.interfaces import Distribution, Drafter, Model, Round, Rule, as_batch, on_host, step
from decoding.pace import AutoPace, FixedPace, choose_pace, step_cost
from decoding.probabilities import probabilities
from decoding.randomness import Randomness, SharedNoise
from decoding.rules import block_rule, match_rule, residual, topp_rule
from devices import pick_device
from engines import choose_engine, compile_ahead, for_request, quickest, start_drafting, start_engine

# ---- Plain decoding ----------------------------------------------------------------------------


@torch.inference_mode()
def plain_tokens(model: Model, history: History, rng: Randomness) -> Iterator[int]:
    """One pass for each token. The caller decides when to stop.

    A draw names its position so that speculation can repeat it exactly, as `--verify match` does.
    """
    cache = model.new_cache(history.capacity)
    while True:
        _, logits = step(model, history.tokens[cache.length :], cache, n_logits=1)
        token = rng.choose(probabilities(logits[0], history), len(history))
        history.append(token)
        yield token


# ---- Speculative decoding ----------------------------------------------------------------------


def rejection_rule(
    drafts: list[int], q: list[Distribution], p: list[Distribution], rng: Randomness, position: int
) -> tuple[int, int]:
    """How many drafts to keep, and the token that follows them.

    A token x is drafted with chance q(x) and then kept with chance min(1, p(x) / q(x)), which makes
    min(p(x), q(x)). That falls short of p(x) by (p(x) - q(x))+, and drawing from this residual after
    a rejection supplies exactly the shortfall. So x comes out with chance p(x), whatever q is.
    """
    for i, draft in enumerate(drafts):
        if not rng.flip(p[i][draft] / q[i][draft]):
            rest = residual(p[i], q[i])  # empty only if p and q differ by rounding alone
            return i, rng.choose(rest if rest.any() else p[i], position + i)
    return len(drafts), rng.choose(p[-1], position + len(drafts))


class MTPDrafter:
    """The model drafts for itself. Draft k comes from MTP module k, or from the last one there is.

    With one module and the tokens A B C, the trunk has given states for A and B. The module reads
    (A's state, B) and (B's state, C), and drafts D. Then it reads (its own last state, D), and so on.
    A further module would read the states of the one before it, with the tokens one further on.
    """

    def __init__(self, model: Model, capacity: int) -> None:
        require(model.cfg.n_mtp, "--draft mtp needs a model with an MTP head, and this has none; use --draft ngram")
        self.model, self.cost = model, step_cost(model, 1, mtp=True)  # a draft's cost, for choosing how many
        self.caches = [model.new_cache(capacity, mtp=True) for _ in range(model.cfg.n_mtp)]
        self.inputs = self.caches[0].rows.new_empty(model.cfg.n_mtp, 1, capacity, model.cfg.dim)  # each one's states
        self.settled = 0  # states that the trunk has given: one for each token but the newest

    def observe(self, hidden: Tensor) -> None:
        # Rows made from a draft go even if it was accepted, to be made again from the trunk's true states.
        for depth, cache in enumerate(self.caches):
            cache.length = min(cache.length, max(0, self.settled - depth))
        self.inputs[0, :, self.settled : self.settled + hidden.shape[1]] = hidden
        self.settled += hidden.shape[1]

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        """The loop appends each draft to `history` before it asks for the next."""
        if not self.settled:  # a prompt of one token has left no state to draft from
            return
        for depth, cache in enumerate(self.caches):
            lacking = slice(cache.length, self.settled)
            hidden, q = self.predict(self.inputs[depth, :, lacking], history, depth)
            if depth + 1 < len(self.caches):
                self.inputs[depth + 1, :, lacking] = hidden
            yield rng.choose(q, len(history)), q
        while True:  # out of modules: the last one's own output stands in for the state it should get
            hidden, q = self.predict(hidden[:, -1:], history, len(self.caches) - 1)
            yield rng.choose(q, len(history)), q

    def predict(self, hidden: Tensor, history: History, depth: int) -> tuple[Tensor, Distribution]:
        """Pair these states with as many of the newest tokens."""
        cache = self.caches[depth]
        tokens = as_batch(history.tokens[-hidden.shape[1] :], cache)
        hidden, logits = self.model.mtp_forward(hidden, tokens, cache, depth, n_logits=1)
        return hidden, probabilities(on_host(logits)[0], history)


@torch.inference_mode()
def speculative_tokens(
    model: Model, history: History, rng: Randomness, drafter: Drafter, rule: Rule,
    pace: AutoPace | FixedPace, watchers: list[Callable[[Round], None]],
) -> Iterator[int]:  # fmt: skip
    """One pass for each round of drafts. Between rounds the cache holds all but the newest token.

    `pace` says how many drafts to ask for. `watchers` are shown each round, to count or print it.
    """
    cache, taps = model.new_cache(history.capacity), getattr(drafter, "taps", ())  # layers that it would rather read
    if len(history) > 1:
        drafter.observe(step(model, history.tokens[:-1], cache, n_logits=0, taps=taps)[0])
    while True:
        # Draft, leaving room for the one token that every round adds by itself.
        start, q = len(history), []
        for draft, distribution in islice(drafter.propose(history, rng), min(pace.next_length(), history.room - 1)):
            history.append(draft)
            q.append(distribution)
        drafts = history.tokens[start:]

        # Score the newest token and all the drafts at once. Row j sees the history and j drafts.
        hidden, logits = step(model, history.tokens[start - 1 :], cache, n_logits=len(drafts) + 1, taps=taps)
        history.truncate(start)
        p = [probabilities(logits[0], history)]
        for draft, row in zip(drafts, logits[1:], strict=True):
            history.append(draft)
            p.append(probabilities(row, history))

        # Verify, and take back what was rejected.
        accepted, token = rule(drafts, q, p, rng, start)
        history.truncate(start + accepted)
        cache.length = start + accepted
        drafter.observe(hidden[:, : accepted + 1])
        history.append(token)

        outcome = Round(drafts, q, p, accepted, token)
        for watch in (pace.update, *watchers):
            watch(outcome)
        yield from history.tokens[start:]

        # If drafting has not been paying, take plain steps for a while.
        for _ in range(pace.rest()):
            hidden, logits = step(model, history.tokens[-1:], cache, n_logits=1, taps=taps)
            drafter.observe(hidden)
            history.append(rng.choose(probabilities(logits[0], history), len(history)))
            yield history.tokens[-1]


RULES: dict[str, Rule] = {"rejection": rejection_rule, "block": block_rule, "match": match_rule, "topp": topp_rule}
DRAFTERS: dict[str, Callable[[Model, int], Drafter]] = {"mtp": MTPDrafter, "ngram": NgramDrafter}


# ---- From prompt to text -----------------------------------------------------------------------


def load_model(path: object, device: str | torch.device = "auto") -> tuple[Any, Any, dict[str, Any]]:
    """The model, its configuration and the checkpoint's contents."""
    target = pick_device(device)
    model, _, checkpoint = open_model(path)
    return model.to(target), model.cfg, checkpoint


class Generator:
    """A model, its tokenizer and an engine to run it.

    for text in Generator.load("bundled").stream("Once upon a time", spec=True):
        print(text, end="")
    """

    def __init__(
        self, model: Any, tokenizer: Tokenizer, device: str | torch.device = "auto", max_seq_len: int | None = None,
        attn_impl: str | None = None, engine: str | None = None, quantize: str | None = None,
    ) -> None:  # fmt: skip
        self.context = model.cfg.max_seq_len if max_seq_len is None else max_seq_len
        require(2 <= self.context <= model.cfg.max_seq_len, f"max_seq_len must be from 2 to {model.cfg.max_seq_len}")
        require(tokenizer.vocab_size <= model.cfg.vocab_size, "the tokenizer has more tokens than the model")
        self.tokenizer, self.device, self.attn_impl = tokenizer, pick_device(device), attn_impl
        self.engine = choose_engine(engine, self.device, attn_impl, quantize)
        self.target = model.to(self.device)  # the model itself; `self.model` is it as the engine runs it
        self.model = start_engine(self.target, self.engine, self.device, attn_impl, quantize)
        self.default_drafter = "mtp" if model.cfg.n_mtp else "ngram"
        self.draft_models: dict[str, Any] = {}  # those that --draft has named, loaded once
        self.checkpoint: dict[str, Any] = {}

    @classmethod
    def load(cls, ckpt: object = "bundled", **options: Any) -> "Generator":
        """`options` are the other fields of `LoadConfig`."""
        cfg = LoadConfig(**options)
        device = pick_device(cfg.device)
        model, tokenizer, checkpoint = open_model(ckpt, cfg.tokenizer)
        generator = cls(model, tokenizer, device, attn_impl=cfg.attn, engine=cfg.engine, quantize=cfg.quantize)
        generator.checkpoint = checkpoint
        return generator

    def drafter(self, name: str | None, capacity: int, model: Model | None = None) -> Drafter:
        name, model = str(name or self.default_drafter), model or self.model
        if kind := DRAFTERS.get(name):
            return quickest(kind, model)(model, capacity)
        if name not in self.draft_models:
            loaded = open_draft_model(name, self.tokenizer, self.target)
            self.draft_models[name] = start_drafting(loaded, self.engine, self.device, self.attn_impl)
        return drafter_for(for_request(self.draft_models[name], self.attn_impl), model, capacity)

    def stream(
        self, prompt: str | list[dict[str, str]] | list[int], sample: int = 0, trace: bool = False, **options: Any
    ) -> Completion:
        """Complete a text, chat messages or token ids. `options`: see `SampleConfig` and `SpecConfig`."""
        spec = SpecConfig(**{name: options.pop(name) for name in asdict(SpecConfig()) if name in options})
        cfg, speculative, verify = SampleConfig(**options), spec.spec or trace, spec.verify or "rejection"
        ids = encode_prompt(prompt, self.tokenizer, self.context, cfg.max_new_tokens)
        history = History(ids, min(self.context, len(ids) + cfg.max_new_tokens), cfg, self.tokenizer, self.model)
        mode = "speculative" if speculative else "plain"
        completion = Completion(ids, history.room, cfg, self.tokenizer, mode=mode, engine=self.engine)
        # `for_request`, `compile_ahead` and `quickest` let an engine do the same things sooner. Read past them.
        model = for_request(self.model, self.attn_impl)
        drafter = self.drafter(spec.draft, history.capacity, model) if speculative else None
        compile_ahead(model, history.capacity, drafter)
        if drafter is None:
            completion.tokens = plain_tokens(model, history, quickest(SharedNoise, model)(cfg.seed, sample))
            return completion

        if verify == "topp" and sample == 0:
            note("warning: --verify topp is lossy; its output does not follow the model's distribution")
        rng = quickest(SharedNoise if verify == "match" else Randomness, model)(cfg.seed, sample)
        pace = choose_pace(spec.draft_length, model, drafter)
        watchers: list[Callable[[Round], None]] = [completion.count]
        if trace:
            watchers.append(Trace(self.tokenizer, verify, completion.rounds))
        completion.tokens = speculative_tokens(model, history, rng, drafter, RULES[verify], pace, watchers)
        return completion

    def generate(
        self, prompt: str, max_new_tokens: int = 200, temperature: float = 0.8, top_k: int = 50, top_p: float = 0.95,
        speculative: bool = False, stream: bool = True, stop_on_eos: bool = True, seed: int | None = None,
        **options: Any,
    ) -> tuple[str, dict[str, Any]]:  # fmt: skip
        """Returns the prompt with its completion, and what --json prints. `stream` prints it as it comes."""
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        completion = self.stream(
            prompt, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed,
            **{"spec": speculative, "ignore_eos": not stop_on_eos} | options,
        )  # fmt: skip
        if stream:
            show(prompt, completion)
        meta = completion.finish()
        return prompt + meta["text"], meta


def show(prompt: str, chunks: Completion | list[str]) -> None:
    print(prompt, end="", flush=True)
    for chunk in chunks:
        print(chunk, end="", flush=True)
    print(flush=True)


def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(__doc__, PromptConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    ask, load = flags.build(PromptConfig), flags.build(LoadConfig)
    options = asdict(flags.build(SampleConfig)) | asdict(flags.build(SpecConfig))
    prompt = read_prompt(ask.prompt_file) if ask.prompt_file else ask.prompt
    load = replace(load, ckpt=load.ckpt or default_model())
    generator = Generator.load(**asdict(load))
    prompt = generator.checkpoint["prompt"] if prompt is None else prompt

    for sample in range(ask.num_samples):
        request = [{"role": "user", "content": prompt}] if ask.chat else prompt
        completion = generator.stream(request, sample, ask.trace, **options)
        if sample == 0:
            source = f"trained on {generator.checkpoint['trained_on']}"
            note(f"model: {load.ckpt} ({source}); {generator.engine} engine on {generator.device}")
        if ask.json:
            print(json.dumps(completion.finish(), ensure_ascii=False), flush=True)
        else:  # a trace would break up the text, so it goes first
            show("" if ask.chat else prompt, list(completion) if ask.trace else completion)
        note(summary(completion.meta))


if __name__ == "__main__":
    cli.run(main)
