"""The command `python generate.py`: from its flags to the requests that they ask for."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from support.cli import Flags

from config import GrammarConfig, LoadConfig, PromptConfig, SampleConfig, SpecConfig, require
from dataio.hub_files import is_hugging_face
from dataio.prompts import opening, parse_template_options, tokenise_prompt
from support.console import note
from workshop.engines.launcher import Job
from workshop.grammars.schemas import with_schema_read
from workshop.models.llama import Llama
from workshop.models.loading import default_model
from workshop.runtime.batch import Order
from workshop.runtime.completion import Completion
from workshop.runtime.defaults import sampling_for
from workshop.runtime.fitting import require_room
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.user_code import require_rule
from workshop.terminal.compare import compare
from workshop.terminal.display import output, summary
from workshop.terminal.near_tie import is_near_tie
from workshop.terminal.prompts import given_prompts, note_hints, opens_chat


def command_job(ask: PromptConfig, n_prompts: int, given: dict[str, Any], spec: SpecConfig) -> Job:
    if opens_chat(ask):  # ten answers are worth compiling for with a large model, and not with a small one
        return Job(requests=10, tokens=SampleConfig.max_new_tokens)
    large_drafter = spec.draft is not None and is_hugging_face(spec.draft)
    tokens = given.get("max_new_tokens", SampleConfig.max_new_tokens)  # a chat answer may have more, but seldom does
    return Job(max(1, n_prompts) * ask.num_samples, tokens, prefers_model_py=not large_drafter)


def note_model(name: str, generator: BaseGenerator) -> None:
    source = generator.checkpoint["trained_on"]
    note(f"model: {name} (trained on {source}); {generator.target_engine.name} engine on {generator.device}")


def note_draft_hint(spec: SpecConfig, generator: BaseGenerator) -> None:
    if spec.spec and not spec.draft and isinstance(generator.target_model, Llama):
        note(
            "hint: without --draft, only text that repeats is drafted; for new text too, give --draft a model a tenth "
            "of this size, with any tokenizer, or an MTP head that distill.py has trained"
        )


def again(generator: BaseGenerator, first: Completion, sample: int, **options: Any) -> Completion:
    """From the prompt as it was fitted to the context, so that no warning is repeated."""
    completion = generator.stream(first.prompt_ids, sample, **options)
    completion.labels = first.labels | completion.labels
    return completion


def run_command(generator_class: type[BaseGenerator], doc: str | None, argv: list[str] | None) -> None:
    flags = Flags(doc, PromptConfig, LoadConfig, SampleConfig, GrammarConfig, SpecConfig, argv=argv)
    ask = flags.build(PromptConfig)
    load = flags.build(LoadConfig)
    given = flags.given(SampleConfig)
    sampling = sampling_for(given, {}, ask.chat)  # to refuse a bad flag before the model is loaded
    grammar = with_schema_read(flags.build(GrammarConfig))
    spec = flags.build(SpecConfig)
    if ask.compare:
        require(spec.verify in (None, "match"), "--compare verifies by the match rule; leave out --verify")
        require(sampling.max_new_tokens, "--compare needs --max-new-tokens of at least 1")
        spec = replace(spec, verify="match")
    require_rule(spec.verify, generator_class.lesson().rules)
    require(ask.parallel == 1 or not opens_chat(ask), "a conversation has one request at a time; leave out --parallel")
    prompts = given_prompts(ask)
    template_options = parse_template_options(ask)

    name = load.ckpt or default_model()
    job = command_job(ask, len(prompts), given, spec)
    generator = generator_class.load(job=job, **asdict(replace(load, ckpt=name)))
    options: dict[str, Any] = given | asdict(grammar) | {"trace": ask.trace, "logprobs": ask.logprobs}

    if opens_chat(ask):
        from workshop.terminal.chat_prompt import converse  # whose library is slow to import

        chat = generator.chat(ask.system, template_options, **options, **asdict(spec))
        note_model(name, generator)
        note_draft_hint(spec, generator)
        converse(chat, partial(output, ask, ""))
        return

    if ask.prompt and ask.prompt_file and not ask.chat:  # keeping only the end would lose the instruction
        for text in prompts:
            require_room(tokenise_prompt(text, generator.tokenizer), generator.context, "--prompt with --prompt-file")
    prompts = prompts or [generator.checkpoint["prompt"]]
    options["template_options"] = template_options
    requests = [[*opening(ask.system), {"role": "user", "content": text}] if ask.chat else text for text in prompts]
    samples = range(ask.num_samples)
    orders = (Order(request, sample, options | asdict(spec)) for request in requests for sample in samples)
    for number, completion in enumerate(generator.stream_many(orders, ask.parallel)):
        which, sample = divmod(number, ask.num_samples)
        shown = "" if ask.chat else prompts[which]
        if number == 0:  # only now, so that a refused request gets its one line and no more
            note_model(name, generator)
            note_hints(ask, generator.tokenizer)
            note_draft_hint(spec, generator)
        if ask.compare:
            plain = partial(again, generator, completion, sample, **options | {"template_options": None})
            speculative = partial(plain, **asdict(spec))
            one_draft = partial(speculative, draft_length=1)
            near_tie = partial(is_near_tie, generator, plain, speculative, sample)
            compare(plain, speculative, shown, ask.json, one_draft, near_tie)
        else:
            output(ask, shown, completion)
            note(summary(completion.meta))
