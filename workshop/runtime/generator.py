"""From a prompt to a `Completion`. The loops that do the decoding are in generate.py, which hands them over."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar, cast

import torch

from config import GrammarConfig, LoadConfig, PromptConfig, SampleConfig, SpecConfig, require
from dataio.bpe import Tokenizer
from dataio.checkpoint import Checkpoint
from dataio.prompts import ChatPrompt, bounded, tokenise_prompt
from decoding.costs import Shape
from decoding.engine import Engine
from decoding.history import History
from decoding.interfaces import Drafter, Rule
from decoding.pace import AutoPace
from decoding.randomness import Randomness, SharedNoise
from support.console import note
from support.devices import pick_device
from workshop.drafters.across_tokenizers import TextDrafter
from workshop.drafters.blocks import BlockDrafter
from workshop.drafters.draft_model import ModelDrafter
from workshop.drafters.forced import ForcedFirst, ForcedPace
from workshop.drafters.ngram import NgramDrafter
from workshop.drafters.user_drafter import Target, UserDrafter
from workshop.engines.launcher import Job, Launcher, decoding_device
from workshop.grammars.compiling import Grammar, grammar_for
from workshop.grammars.matching import Matcher
from workshop.models.blocks import BlockNetwork
from workshop.models.graft import Graft
from workshop.models.growing_cache import rows_for
from workshop.models.llama import LanguageModel
from workshop.models.loading import open_model
from workshop.runtime.batch import Order, in_order
from workshop.runtime.chat import Chat
from workshop.runtime.completion import Completion, show
from workshop.runtime.defaults import sampling_for
from workshop.runtime.fitting import fitted
from workshop.runtime.growing import Growing
from workshop.runtime.pacing import choose_pace
from workshop.runtime.prefix_cache import PrefixCache
from workshop.runtime.prefix_pool import PrefixPool
from workshop.runtime.record import Recorder
from workshop.runtime.request import DrafterClass, Drafting, Lesson, Request
from workshop.runtime.scheduler import Scheduler
from workshop.runtime.scores import Scores
from workshop.runtime.trace import Trace
from workshop.runtime.trimmed import Trimmed
from workshop.runtime.user_code import drafter_class, guarded, require_rule, rule_function

Self = TypeVar("Self", bound="BaseGenerator")
Prompt = str | list[dict[str, Any]] | list[int]  # text, chat messages or token ids


def load_model(path: object, device: str | torch.device = "auto") -> tuple[LanguageModel, Shape, Checkpoint]:
    """The model, its configuration and the checkpoint's contents."""
    chosen = pick_device(device)
    model, _, checkpoint = open_model(path)
    return model.to(chosen), model.cfg, checkpoint


class BaseGenerator(ABC):
    """A tokenizer, the `target_model`, and the `target_engine` that runs it."""

    def __init__(
        self,
        model: LanguageModel,
        tokenizer: Tokenizer,
        device: str | torch.device = "auto",
        max_seq_len: int | None = None,
        attn_impl: str | None = None,
        engine: str | None = None,
        quantize: str | None = None,
        job: Job | None = None,
    ) -> None:
        """`job` says how much will be decoded, if that is known. A small job then waits for no compiling."""
        self.context = model.cfg.max_seq_len if max_seq_len is None else max_seq_len
        require(2 <= self.context <= model.cfg.max_seq_len, f"max_seq_len must be from 2 to {model.cfg.max_seq_len}")
        require(tokenizer.vocab_size <= model.cfg.vocab_size, "the tokenizer has more tokens than the model")
        self.tokenizer = tokenizer
        self.device = pick_device(device)
        self.attn_impl = attn_impl
        self.launcher = Launcher(engine, self.device, attn_impl, quantize)
        self.target_model = model.to(self.device)
        self.target_engine = self.launcher.start_target(self.target_model, job)
        self.default_drafter = "mtp" if model.cfg.n_mtp else "ngram"
        self.draft_models: dict[str, Engine | BlockNetwork] = {}  # those that --draft has named, loaded once
        self.draft_scripts: dict[str, DrafterClass] = {}
        self.rule_scripts: dict[str, Rule] = {}
        self.checkpoint: Checkpoint = {}
        self.draft_rows_per_token: int | None = None  # a server's bound on a draft model with another tokenizer

    @staticmethod
    @abstractmethod
    def lesson() -> Lesson:
        """Asked for at each request, so that a program's changes to `generate.RULES` and `DRAFTERS` count."""

    @classmethod
    def load(cls: type[Self], ckpt: object = "bundled", **options: Any) -> Self:
        """`options` are the other fields of `LoadConfig`, and `job`."""
        job = options.pop("job", None)
        cfg = LoadConfig(**options)
        pick_device(cfg.device)  # a wrong one fails before any weights are read
        model, tokenizer, checkpoint = open_model(ckpt, cfg.tokenizer, resident=not cfg.quantize)
        generator = cls(model, tokenizer, decoding_device(cfg, model), None, cfg.attn, cfg.engine, cfg.quantize, job)
        generator.checkpoint = checkpoint
        generator.launcher.draft_as_stored = cfg.draft_as_stored
        return generator

    def sampling(self, given: Mapping[str, Any], is_chat: bool = False) -> SampleConfig:
        """The settings of a request to this model that gives these."""
        return sampling_for(given, self.checkpoint.get("generation_config", {}), is_chat)

    def rule(self, name: str | Rule | None) -> Rule:
        """The function that --verify calls `name`."""
        rules = self.lesson().rules
        require_rule(name, rules)
        if callable(name):
            return name
        name = name or "rejection"
        if name not in rules and name not in self.rule_scripts:
            self.rule_scripts[name] = rule_function(name)
        return rules[name] if name in rules else self.rule_scripts[name]

    def drafter_class(self, name: str | DrafterClass | None) -> DrafterClass | None:
        """The class that --draft calls `name`, unless that names a model or a block drafter to load."""
        if callable(name):
            return name
        name = str(name or self.default_drafter)
        if name.endswith(".py") and name not in self.draft_scripts:
            self.draft_scripts[name] = drafter_class(name)
        return self.lesson().drafters.get(name) or self.draft_scripts.get(name)

    def drafter(self, name: str | DrafterClass | None, capacity: int) -> Drafter:
        """A new drafter of the kind that --draft calls `name`."""
        target = self.target_engine
        if kind := self.drafter_class(name):
            if kind in (self.lesson().mtp_drafter, NgramDrafter):  # a subclass is a user's, and may want tensors
                return kind(cast(Engine, Growing(target)), capacity)
            return UserDrafter(kind(cast(Engine, Target(target)), capacity))
        require(not hasattr(name, "propose"), "draft takes a drafter's class, as each request needs a new drafter")
        name = str(name)
        if name not in self.draft_models:
            ancestors = self.checkpoint.get("ancestors", ())
            self.draft_models[name] = self.launcher.open_drafter(name, self.tokenizer, self.target_model, ancestors)
        loaded = self.draft_models[name]
        if isinstance(loaded, BlockNetwork):
            return BlockDrafter(loaded, target, capacity)
        if isinstance(loaded.model, Graft):
            trimmed = cast(Engine, Trimmed(loaded))
            return self.lesson().mtp_drafter(cast(Engine, Growing(trimmed)), capacity)
        if name in self.launcher.other_tokenizers:
            tokenizer = self.launcher.other_tokenizers[name]
            return TextDrafter(loaded, tokenizer, self.tokenizer, capacity, self.draft_rows_per_token)
        return ModelDrafter(loaded, capacity)

    def stream(self, prompt: Prompt, sample: int = 0, *more: Any, **options: Any) -> Completion:
        """Complete a text, chat messages or token ids. The other arguments are those of `request`."""
        request = self.request(prompt, sample, *more, **options)
        if not request.completion.prompt_scores:
            return request.alone()
        Scheduler(self.target_engine).add(request)  # which reads a prompt in chunks, and so holds few of its logits
        return request.completion

    def stream_many(self, orders: Iterable[Order], parallel: int) -> Iterator[Completion]:
        """What `stream` gives for each order, in their order, with up to `parallel` of them decoding at once."""
        PromptConfig(parallel=parallel)
        if parallel == 1:
            return (self.stream(order.prompt, order.sample, **order.options) for order in orders)
        return in_order(self.target_engine, self.request, orders, parallel)

    def generate_many(self, prompts: Iterable[Prompt], parallel: int = 16, **options: Any) -> list[dict[str, Any]]:
        """For each prompt, the `meta` that `stream(prompt, **options)` would give."""
        require(not isinstance(prompts, str), "generate_many takes a list of prompts; for one, use generate or stream")
        sample = options.pop("sample", 0)
        orders = (Order(prompt, sample, options) for prompt in prompts)
        return [completion.finish() for completion in self.stream_many(orders, parallel)]

    def request(
        self,
        prompt: Prompt,
        sample: int = 0,
        trace: bool = False,
        logprobs: bool | int = False,
        template_options: Mapping[str, object] | None = None,
        prefix: PrefixCache | PrefixPool | None = None,
        rng: Randomness | None = None,
        top_logprobs: int = 0,
        echo: bool = False,
        continue_final_message: bool = False,
        json_schema: Any = None,
        regex: str | None = None,
        grammar: Grammar | None = None,
        **options: Any,
    ) -> Request:
        """`options` are the fields of `SampleConfig` and `SpecConfig`. docs/chat.md explains the scoring arguments.

        `rng` takes the place of the randomness that `seed` and `sample` would give. `grammar` is a compiled one, in
        the place of `json_schema` or `regex`.
        """
        require(not grammar or (json_schema is None and regex is None), "give one of grammar, json_schema and regex")
        grammar = grammar or grammar_for(GrammarConfig(json_schema, regex), self.tokenizer)
        spec_options = {field.name: options.pop(field.name) for field in fields(SpecConfig) if field.name in options}
        spec = SpecConfig(**spec_options)
        speculative = spec.spec or trace
        if continue_final_message:
            template_options = {**(template_options or {}), "continue_final_message": True}

        ids = tokenise_prompt(prompt, self.tokenizer, template_options)
        cfg = self.sampling(options, is_chat=isinstance(ids, ChatPrompt))
        ids, dropped = fitted(prompt, ids, self.tokenizer, self.context, cfg.max_new_tokens)
        capacity = min(self.context, len(ids) + cfg.max_new_tokens)
        matcher = Matcher(grammar, ids, cfg) if grammar else None
        history = History(ids, capacity, cfg, self.tokenizer, matcher)
        mode = "speculative" if speculative else "plain"
        completion = Completion(
            ids, history.room, cfg, self.tokenizer, grammar, mode=mode, engine=self.target_engine.name
        )
        if dropped:
            completion.labels["dropped_tokens"] = dropped
        n_top = top_logprobs or (0 if isinstance(logprobs, bool | None) else logprobs)
        if logprobs or n_top or echo:
            completion.scores = Scores(n_top, history.vocab_size)
        if echo:
            completion.prompt_scores = Scores(n_top, history.vocab_size)
            completion.prompt_scores.skip()

        drafting = self.drafting(spec, capacity, greedy=not cfg.temperature) if speculative else None
        short_steps = speculative or bool(prefix)  # a short turn is a step of a few tokens too
        self.target_engine.prepare(rows_for(len(ids), capacity), short_steps)
        cache = self.resumed(prefix, completion, history, drafting, spec) if prefix else None
        if drafting and spec.prediction:
            self.predict(drafting.drafter, spec.prediction, ids)
        if drafting and matcher:
            drafting = self.forced_first(drafting, matcher)
        engine = cast(Engine, cache or Growing(self.target_engine, len(ids)))
        recorder = Recorder(engine, completion.read, whole_rows=bool(completion.scores))

        # The match rule repeats plain decoding's own draws. The others need fresh ones, and so give another text.
        shares_noise = not speculative or spec.verify == "match"
        rng = rng or (SharedNoise if shares_noise else Randomness)(cfg.seed, sample)
        if spec.verify == "topp" and sample == 0:
            note("warning: --verify topp is lossy; its output does not follow the model's distribution")
        if trace:
            rng = recorder.noting_flips(rng)
            completion.readers.append(Trace(self.tokenizer, spec.verify or "rejection", completion.end_ids))
        may_rest = spec.verify in (None, "rejection", "match") and not trace  # with no drafts, these draw just once
        return Request(self.lesson(), completion, history, rng, drafting, recorder, cache, may_rest)

    def drafting(self, spec: SpecConfig, capacity: int, greedy: bool) -> Drafting:
        drafter = self.drafter(spec.draft, capacity)
        rule = guarded(self.rule(spec.verify), self.tokenizer.vocab_size)
        return Drafting(drafter, rule, choose_pace(spec.draft_length, self.target_engine, drafter, greedy))

    def predict(self, drafter: Drafter, prediction: str, prompt: list[int]) -> None:
        """The prediction follows the prompt's last tokens, so that the lookup finds even its first token."""
        assert isinstance(drafter, NgramDrafter)
        drafter.lookup.predicted = prompt[-4:] + self.tokenizer.encode(bounded(prediction))

    def forced_first(self, drafting: Drafting, matcher: Matcher) -> Drafting:
        pace = ForcedPace(self.target_engine, drafting.pace) if isinstance(drafting.pace, AutoPace) else None
        return Drafting(ForcedFirst(drafting.drafter, matcher, pace), drafting.rule, pace or drafting.pace)

    def resumed(
        self,
        prefix: PrefixCache | PrefixPool,
        completion: Completion,
        history: History,
        drafting: Drafting | None,
        spec: SpecConfig,
    ) -> PrefixCache:
        """The caches to start from. A prompt that is to be scored must be read whole."""
        kind = (spec.draft or self.default_drafter) if drafting else None
        reusable = [] if completion.prompt_scores else history.tokens
        cache = prefix.take(reusable, kind) if isinstance(prefix, PrefixPool) else prefix
        cache.resumed(history, drafting.drafter if drafting else None, afresh=not reusable)
        if isinstance(prefix, PrefixPool):
            prefix.keep(cache, completion, kind)
        completion.labels["cached_tokens"] = cache.reused
        return cache

    def chat(
        self, system: str | None = None, template_options: Mapping[str, object] | None = None, **options: Any
    ) -> Chat:
        """A conversation, whose `send` is like `stream`. `options` are those of `stream`."""
        stream = partial(self.stream, **options)
        prefix = PrefixCache(self.target_engine)
        limit = options.get("max_new_tokens")
        return Chat(stream, self.tokenizer, self.context, prefix, system, template_options, limit)

    def generate(
        self,
        prompt: str | list[Any],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        speculative: bool = False,
        stream: bool = True,
        stop_on_eos: bool = True,
        seed: int | None = None,
        **options: Any,
    ) -> tuple[str, dict[str, Any]]:
        """Returns the prompt with its completion, and what --json prints. `stream` prints it as it comes."""
        if seed is None:
            seed = int(torch.randint(2**62, ()))
        sampling = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
        given = {name: value for name, value in sampling.items() if value is not None}
        options = {**given, "seed": seed, "spec": speculative, "ignore_eos": not stop_on_eos, **options}
        completion = self.stream(prompt, **options)
        shown = prompt if isinstance(prompt, str) else ""  # messages and ids are not repeated
        if stream:
            show(shown, completion)
        meta = completion.finish()
        return shown + meta["text"], meta
