"""Generate text, one token at a time or speculatively.

    python generate.py --prompt "Once upon a time"
    python generate.py --prompt "Once upon a time" --spec
    python generate.py --prompt "Once upon a time" --compare
    python generate.py --prompt "Once upon a time" --trace --draft-length 3 --max-new-tokens 20
    python generate.py --ckpt HuggingFaceTB/SmolLM2-135M-Instruct --chat

A model can score five tokens in little more time than one. So a cheap drafter guesses ahead, the
model checks all the guesses in one pass, and a rule keeps just so many of them that the text has
exactly the distribution it would have had anyway. Below, p is the distribution of the model, which
is called the target, and q is the drafter's.

Both loops are made of four things, each in a short file in decoding/:

    engine.step     a forward pass: model.py's `forward_trunk`, or a faster equivalent   engine.py
    history         the prompt and the tokens so far, with the sampling settings         history.py
    probabilities   penalties, temperature, top-k and top-p: logits to a distribution    probabilities.py
    rng             `choose` draws a token from weights, and `flip` tosses a coin        randomness.py

A step returns hidden states [1, s, d] and `n_logits` rows of logits. `top` lets it return only each row's top-k.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any

import cli
import torch

from config import LoadConfig, PromptConfig, SampleConfig, SpecConfig, require
from console import note
from dataio.checkpoint import Checkpoint
from dataio.loading import default_model, open_model
from dataio.prompts import encode_prompt, given_prompts, note_hints, opening, opens_chat, parse_template_options
from dataio.tokenizer import Tokenizer
from decoding.chat import Chat, converse
from decoding.compare import compare
from decoding.completion import Completion
from decoding.display import Trace, note_draft_hint, output, show, summary
from decoding.drafter_script import drafter_class
from decoding.drafters import BlockDrafter, ModelDrafter, NgramDrafter, drafter_for
from decoding.engine import Engine, LanguageModel, Shape, States, as_engine
from decoding.history import History
from decoding.interfaces import Carry, Distribution, Drafter, Model, Round, Rule, UserDrafter
from decoding.pace import Pace, choose_pace
from decoding.probabilities import TargetDistributions, probabilities
from decoding.randomness import Randomness, SharedNoise
from decoding.rules import block_rule, match_rule, residual, topp_rule
from decoding.stand_ins import PrefixCache, Scorer
from decoding.text_drafter import TextDrafter
from devices import pick_device
from engines import Job, Launcher, command_job, decoding_device
from zoo.blocks import BlockNetwork

# ---- Plain decoding ----------------------------------------------------------------------------


def plain_tokens(model: Model, history: History, rng: Randomness) -> Iterator[int]:
    """One pass for each token; the first also reads the prompt. The caller decides when to stop.

    The sampling noise is seeded by the token's position, so that `--verify match` can repeat each draw.
    """
    engine = as_engine(model)
    cache = engine.new_cache(history.capacity)
    while True:
        _, logits = engine.step(history.tokens[cache.length :], cache, n_logits=1, top=history.top)
        token = rng.choose(probabilities(logits[0], history), len(history))
        history.append(token)
        yield token


# ---- Speculative decoding ----------------------------------------------------------------------


def rejection_rule(
    drafts: list[int], q: list[Distribution], p: Sequence[Distribution], rng: Randomness, position: int
) -> tuple[int, int]:
    """How many drafts to keep, and the token that follows them.

    A token x is drafted with chance q(x) and then kept with chance min(1, p(x) / q(x)), which makes
    min(p(x), q(x)). That falls short of p(x) by max(p(x) - q(x), 0), and drawing from this residual after
    a rejection supplies exactly the shortfall. So x comes out with chance p(x), whatever q is.
    """
    for i, draft in enumerate(drafts):
        if not rng.flip(p[i][draft] / q[i][draft]):
            rest = residual(p[i], q[i])  # empty only if p and q differ by rounding alone
            return i, rng.choose(rest if rest.max() > 0 else p[i], position + i)
    return len(drafts), rng.choose(p[-1], position + len(drafts))  # all were kept, and p has one row more


class MTPDrafter(Drafter):
    """The model drafts for itself. Each draft comes from the next MTP module, or from the last one there is.

    With one module and the tokens A B C, the trunk has given states for A and B. The module reads
    (A's state, B) and (B's state, C), and drafts D. Then it reads (its own last state, D), and so on.
    If D is accepted and X follows it, the next round starts by reading (C's state, D) and (D's state, X).
    A further module would read the states of the one before it, with the tokens one further on.
    """

    def __init__(self, model: Model, capacity: int) -> None:
        require(model.cfg.n_mtp, "--draft mtp needs a model with an MTP head, and this has none; use --draft ngram")
        self.model = as_engine(model)
        self.cost = self.model.cost(1, mtp=True)
        self.caches = [self.model.new_cache(capacity, mtp=True) for _ in range(model.cfg.n_mtp)]
        # For each module, the state that it reads at each position. The first module's are the trunk's.
        self.inputs: list[list[States]] = [[] for _ in self.caches]

    def observe(self, hidden: States) -> None:
        # Drop the cache rows that came from drafts, even accepted ones: they are made again from the trunk's states.
        # The rows before them number len(inputs[0]), less one for each token that a deeper module reads ahead.
        for depth, cache in enumerate(self.caches):
            cache.length = min(cache.length, max(0, len(self.inputs[0]) - depth))
        self.inputs[0].extend(hidden[0])

    def propose(self, history: History, rng: Randomness) -> Iterator[tuple[int, Distribution]]:
        """The loop appends each draft to `history` before it asks for the next."""
        if not self.inputs[0]:  # a prompt of one token has left no state to draft from
            return
        for depth, cache in enumerate(self.caches):
            cached = cache.length
            hidden, q = self.predict(self.inputs[depth][cached:], history, depth)
            if depth + 1 < len(self.caches):
                self.inputs[depth + 1][cached:] = hidden[0]
            yield rng.choose(q, len(history)), q
        while True:  # out of modules: the last one's own output stands in for the state it should get
            hidden, q = self.predict([hidden[0, -1]], history, depth)
            yield rng.choose(q, len(history)), q

    def predict(self, states: list[States], history: History, depth: int) -> tuple[States, Distribution]:
        """Run one module on these states, paired with as many of the newest tokens."""
        tokens = history.tokens[-len(states) :]
        hidden, logits = self.model.mtp_step(states, tokens, self.caches[depth], depth, history.top)
        return hidden, probabilities(logits[0], history)

    def resume(self, earlier: "MTPDrafter", carry: Carry) -> None:
        """For a chat's next turn, keep the cache rows whose tokens, up to depth + 1 further on, are unchanged."""
        self.caches = [carry(old, self.caches[depth], depth + 1) for depth, old in enumerate(earlier.caches)]
        self.inputs[1:] = earlier.inputs[1:]


def adapted(drafter: Drafter) -> Drafter:
    """A user's own drafter is wrapped, so that it gets tensors on every engine and needs only two methods."""
    built_in = type(drafter) in (MTPDrafter, NgramDrafter, ModelDrafter, TextDrafter, BlockDrafter, UserDrafter)
    return drafter if built_in else UserDrafter(drafter)


def speculative_tokens(
    model: Model, history: History, rng: Randomness, drafter: Drafter, rule: Rule, pace: Pace,
    watchers: Sequence[Callable[[Round], None]] = (),
) -> Iterator[int]:  # fmt: skip
    """One pass for each round, which gives the accepted drafts and one more token.

    Between rounds the cache holds all but the newest token. `pace` says how many drafts to ask for, and a
    round with none is a plain step. `watchers` are callbacks that count or print each round.
    """
    engine, drafter = as_engine(model), adapted(drafter)
    cache = engine.new_cache(history.capacity)
    if prefill := history.tokens[cache.length : -1]:
        drafter.observe(engine.step(prefill, cache, n_logits=0, taps=drafter.taps).hidden)

    while True:
        # 1. Draft, leaving room for the one token that every round adds by itself.
        start, q = len(history), []
        for draft, distribution in islice(drafter.propose(history, rng), min(pace.next_length(), history.room - 1)):
            history.append(draft)
            q.append(distribution)
        drafts = history.tokens[start:]

        # 2. Score the newest token and all the drafts in one pass. p[j] is `probabilities` after j drafts,
        # for j from 0 to len(drafts), and is computed when it is first read.
        hidden, logits = engine.step(history.tokens[start - 1 :], cache, len(drafts) + 1, drafter.taps, history.top)
        p = TargetDistributions(logits, history, start, drafts)

        # 3. Verify.
        accepted, token = rule(drafts, q, p, rng, start)
        outcome = Round(drafts, q, p, accepted, token)
        for watch in (pace.update, *watchers):
            watch(outcome)

        # 4. Take the rejected drafts back from the history, the cache and the drafter, and add the new token.
        history.truncate(start + accepted)
        cache.length = start + accepted
        drafter.observe(hidden[:, : accepted + 1])
        history.append(token)
        yield from history.tokens[start:]


RULES: dict[str, Rule] = {"rejection": rejection_rule, "block": block_rule, "match": match_rule, "topp": topp_rule}
DRAFTERS: dict[str, Callable[[Model, int], Drafter]] = {"mtp": MTPDrafter, "ngram": NgramDrafter}


# ---- From prompt to text -----------------------------------------------------------------------


def load_model(path: object, device: str | torch.device = "auto") -> tuple[LanguageModel, Shape, Checkpoint]:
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
        self, model: LanguageModel, tokenizer: Tokenizer, device: str | torch.device = "auto",
        max_seq_len: int | None = None, attn_impl: str | None = None, engine: str | None = None,
        quantize: str | None = None, job: Job | None = None,
    ) -> None:  # fmt: skip
        """`job` says how much will be decoded, if that is known. A small job then waits for no compiling."""
        self.context = model.cfg.max_seq_len if max_seq_len is None else max_seq_len
        require(2 <= self.context <= model.cfg.max_seq_len, f"max_seq_len must be from 2 to {model.cfg.max_seq_len}")
        require(tokenizer.vocab_size <= model.cfg.vocab_size, "the tokenizer has more tokens than the model")
        self.tokenizer, self.device, self.attn_impl = tokenizer, pick_device(device), attn_impl
        self.launcher = Launcher(engine, self.device, attn_impl, quantize)
        self.target = model.to(self.device)
        self.runner = self.launcher.start_target(self.target, job)  # the engine object; `self.engine` is its name
        self.engine = self.runner.name
        self.model: Model = self.target if self.engine == "torch" else self.runner  # whichever computes the steps
        self.default_drafter = "mtp" if model.cfg.n_mtp else "ngram"
        self.draft_models: dict[str, Model | BlockNetwork] = {}  # those that --draft has named, loaded once
        self.draft_scripts: dict[str, Callable[[Model, int], Drafter]] = {}
        self.checkpoint: Checkpoint = {}

    @classmethod
    def load(cls, ckpt: object = "bundled", **options: Any) -> "Generator":
        """`options` are the other fields of `LoadConfig`, and `job`."""
        job, cfg = options.pop("job", None), LoadConfig(**options)
        pick_device(cfg.device)  # a wrong one fails before any weights are read
        model, tokenizer, checkpoint = open_model(ckpt, cfg.tokenizer, resident=not cfg.quantize)
        generator = cls(model, tokenizer, decoding_device(cfg, model), None, cfg.attn, cfg.engine, cfg.quantize, job)
        generator.checkpoint, generator.launcher.draft_as_stored = checkpoint, cfg.draft_as_stored
        return generator

    def drafter(self, name: str | None, capacity: int, model: Model | None = None) -> Drafter:
        name, target = str(name or self.default_drafter), model or self.runner
        if name.endswith(".py") and name not in self.draft_scripts:
            self.draft_scripts[name] = drafter_class(name)
        if name in (classes := self.draft_scripts | DRAFTERS):
            return classes[name](target, capacity)
        if name not in self.draft_models:
            self.draft_models[name] = self.launcher.open_drafter(name, self.tokenizer, self.target)
        if other := self.launcher.other_tokenizers.get(name):
            return TextDrafter(self.draft_models[name], other, self.tokenizer)
        return drafter_for(self.draft_models[name], target, capacity)

    def stream(
        self, prompt: str | list[dict[str, str]] | list[int], sample: int = 0, trace: bool = False,
        logprobs: bool = False, template_options: Mapping[str, object] | None = None,
        prefix: PrefixCache | None = None, **options: Any,
    ) -> Completion:  # fmt: skip
        """Complete a text, chat messages or token ids. `options`: see `SampleConfig` and `SpecConfig`."""
        spec = SpecConfig(**{name: options.pop(name) for name in asdict(SpecConfig()) if name in options})
        cfg, speculative, verify = SampleConfig(**options), spec.spec or trace, spec.verify or "rejection"
        ids = encode_prompt(prompt, self.tokenizer, self.context, cfg.max_new_tokens, template_options)
        history = History(ids, min(self.context, len(ids) + cfg.max_new_tokens), cfg, self.tokenizer)
        mode = "speculative" if speculative else "plain"
        completion = Completion(ids, history.room, cfg, self.tokenizer, mode=mode, engine=self.engine)
        # A chat's caches grow by doubling, so that they are seldom copied.
        capacity = min(self.context, 1 << (history.capacity - 1).bit_length()) if prefix else history.capacity
        drafter = adapted(self.drafter(spec.draft, capacity)) if speculative else None
        self.runner.prepare(capacity, speculative or bool(prefix))  # a short turn is a step of a few tokens too
        engine: Engine = prefix.resumed(history, drafter, capacity) if prefix else self.runner
        if logprobs:
            engine = completion.scorer = Scorer(engine)
        if drafter is None:
            completion.tokens = plain_tokens(engine, history, SharedNoise(cfg.seed, sample))
            return completion

        if verify == "topp" and sample == 0:
            note("warning: --verify topp is lossy; its output does not follow the model's distribution")
        # The match rule repeats plain decoding's own draws. The others need fresh ones, and so give another text.
        rng = (SharedNoise if verify == "match" else Randomness)(cfg.seed, sample)
        rule, pace = RULES[verify], choose_pace(spec.draft_length, self.runner, drafter, not cfg.temperature)
        watchers: list[Callable[[Round], None]] = [completion.count]
        if trace:
            watchers.append(printer := Trace(self.tokenizer, verify, completion.rounds))
            rule = printer.recording(rule)
        completion.tokens = speculative_tokens(engine, history, rng, drafter, rule, pace, watchers)
        return completion

    def chat(
        self, system: str | None = None, template_options: Mapping[str, object] | None = None, **options: Any
    ) -> Chat:
        """A conversation, whose `send` is like `stream`. `options` are those of `stream`."""
        stream = partial(self.stream, **options)
        return Chat(stream, self.tokenizer, self.context, PrefixCache(self.runner), system, template_options)

    def generate(
        self, prompt: str | list[Any], max_new_tokens: int = 200, temperature: float = 0.8, top_k: int = 50,
        top_p: float = 0.95, speculative: bool = False, stream: bool = True, stop_on_eos: bool = True,
        seed: int | None = None, **options: Any,
    ) -> tuple[str, dict[str, Any]]:  # fmt: skip
        """Returns the prompt with its completion, and what --json prints. `stream` prints it as it comes."""
        seed = int(torch.randint(2**62, ())) if seed is None else seed
        options = {"spec": speculative, "ignore_eos": not stop_on_eos, **options}
        completion = self.stream(
            prompt, max_new_tokens=max_new_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed,
            **options,
        )  # fmt: skip
        shown = prompt if isinstance(prompt, str) else ""  # messages and ids are not repeated
        if stream:
            show(shown, completion)
        return shown + completion.finish()["text"], completion.meta


def main(argv: list[str] | None = None) -> None:
    flags = cli.Flags(__doc__, PromptConfig, LoadConfig, SampleConfig, SpecConfig, argv=argv)
    ask, load = flags.build(PromptConfig), flags.build(LoadConfig)
    sampling, spec = flags.build(SampleConfig), flags.build(SpecConfig)
    if ask.compare:
        require(spec.verify in (None, "match"), "--compare verifies by the match rule; leave out --verify")
        require(sampling.max_new_tokens, "--compare needs --max-new-tokens of at least 1")
        spec = replace(spec, verify="match")
    prompts, template_options = given_prompts(ask), parse_template_options(ask)
    load = replace(load, ckpt=load.ckpt or default_model())
    generator = Generator.load(job=command_job(ask, len(prompts), sampling, spec), **asdict(load))
    source = f"trained on {generator.checkpoint['trained_on']}"
    about = f"model: {load.ckpt} ({source}); {generator.engine} engine on {generator.device}"
    options: dict[str, Any] = asdict(sampling) | {"trace": ask.trace, "logprobs": ask.logprobs}
    if opens_chat(ask):
        chat = generator.chat(ask.system, template_options, **options, **asdict(spec))
        note(about)
        note_draft_hint(spec, generator.target)
        return converse(chat, partial(output, ask, ""))

    jobs = ((text, sample) for text in prompts or [generator.checkpoint["prompt"]] for sample in range(ask.num_samples))
    for i, (prompt, sample) in enumerate(jobs):
        messages = [*opening(ask.system), {"role": "user", "content": prompt}]
        request, shown = (messages, "") if ask.chat else (prompt, prompt)
        completion = generator.stream(request, sample, template_options=template_options, **options, **asdict(spec))
        if i == 0:
            note(about)
            note_hints(ask, generator.tokenizer)
            note_draft_hint(spec, generator.target)
        if ask.compare:
            plain = partial(generator.stream, completion.prompt_ids, sample, **options)
            speculative = partial(plain, **asdict(spec))
            compare(plain, speculative, shown, ask.json, one_draft=partial(speculative, draft_length=1))
        else:
            output(ask, shown, completion)
            note(summary(completion.meta))


if __name__ == "__main__":
    cli.run(main)
