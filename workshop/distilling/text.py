"""What a drafter learns from: --data, or else the target's own writing."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from config import DistillConfig, TrainConfig, require
from dataio.bpe import Tokenizer
from dataio.checkpoint import fingerprint
from dataio.tokens import Corpus
from support.console import note
from training.start import Start
from workshop.distilling.own_text import TOPICS, Prompt, token_counts, write_own_text
from workshop.distilling.states import StateFiles
from workshop.distilling.time_limit import time_to_write
from workshop.engines.launcher import Job
from workshop.evaluation.prompt_sets import Question, load_questions
from workshop.models.llama import LanguageModel
from workshop.runtime.generator import BaseGenerator


def own_text_file(
    generator_class: type[BaseGenerator],
    start: Start,
    model: LanguageModel,
    tokenizer: Tokenizer,
    cfg: TrainConfig,
    window: int,
    teacher: BaseGenerator | None,
    states: StateFiles | None,
) -> Path:
    """It is named after all that it depends on, so that it is written once."""
    prompts = start.task["own_prompts"]
    options = start.task.get("template_options", {})
    temperature = start.task["own_temperature"]
    unusual = options if temperature == DistillConfig.own_temperature else options | {"own_temperature": temperature}
    # A paused drafter keeps the text that it began with, though its target may have been trained on since.
    start.settle(writer=start.saved.get("fingerprint") or fingerprint(model))
    identity = (start.task["writer"], prompts, start.task["own_tokens"], cfg.seed, window, *unusual.items())
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    path = start.out / "tokens" / f"own-{key[:8]}.jsonl"
    n_tokens = start.task.get("written_tokens", start.task["own_tokens"])  # fewer, if --minutes cut the writing short
    with start.dist.main_first():
        if start.dist.is_main and not (path.exists() and sum(token_counts(path)) >= n_tokens):
            engine = None if any(prompts) else "torch"
            job = Job(requests=n_tokens, tokens=1)
            generator = teacher or generator_class(model, tokenizer, start.dist.device, engine=engine, job=job)
            with time_to_write(start, cfg.minutes, model.cfg.dim if states else 0) as deadline:
                write_own_text(
                    generator, n_tokens, cfg.seed, path, prompts, window, options, temperature, deadline, states
                )
    start.settle(written_tokens=min(n_tokens, sum(token_counts(path))))
    return path


def first_prompt(question: Question, chat: bool) -> Prompt:
    if question.given or question.prefill:
        return question.request("", [], chat)
    return [question.system, question.turns[0]] if question.system else question.turns[0]


def load_text(
    generator_class: type[BaseGenerator],
    start: Start,
    model: LanguageModel,
    tokenizer: Tokenizer,
    cfg: TrainConfig,
    window: int,
    reach: int,
    teacher: BaseGenerator | None = None,
    states: StateFiles | None = None,
) -> Corpus:
    """--data, or else the model's own writing."""
    start.require_memory(4 * cfg.batch_size * window * model.cfg.vocab_size)  # the target's probabilities alone
    options = start.task.get("template_options", {})
    require(
        tokenizer.chat_template or not options, "--template-option needs a model with a chat template; leave it out"
    )
    prompts: Sequence[Prompt]
    if not start.source.data:
        prompts = [""] if tokenizer.encode("", bos=True) and not tokenizer.chat_template else list(TOPICS)
        if file := start.task["prompts"]:
            require(Path(file).expanduser().is_file(), f"--prompts {file} is not a file")
            questions = load_questions(file, Path(), start.source.question_template, start.source.answer_template)
            prompts = [first_prompt(each, bool(tokenizer.chat_template)) for each in questions]
            if count := sum(len(each.turns) > 1 for each in questions):
                note(f"{count:,} prompt(s) have several turns, and the model answers only the first")
        start.settle(own_prompts=prompts)  # so that a resumed run can write a lost or damaged file again
    if "own_prompts" in start.task and "data" not in start.flags.values:
        path = own_text_file(generator_class, start, model, tokenizer, cfg, window, teacher, states)
        start.source = replace(start.source, data=(str(path),))
        options = {}  # that text is laid out already
    data = start.load_text(window, tokenizer, template_options=options)
    require(len(data.valid) > reach, "the validation text is too short; give --valid more text")
    return data
