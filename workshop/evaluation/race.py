"""Plain decoding and each drafter answer the same questions."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from dataio.bpe import Tokenizer
from dataio.chat_template import Messages
from dataio.prompts import MAX_TOKENISED, tokenise_prompt
from support.console import progress_bar
from support.settings import printable
from workshop.evaluation import scoring
from workshop.evaluation.prompt_sets import Question
from workshop.evaluation.results import PLAIN, Journal, Subject, block_size
from workshop.evaluation.stopwatch import Stopwatch
from workshop.runtime.batch import Order
from workshop.runtime.completion import Completion
from workshop.runtime.generator import BaseGenerator
from workshop.runtime.thoughts import starts_in_thought

Runs = dict[str, scoring.Sample]  # of one question, by their names


def fitting_tokens(
    request: str | Messages, tokenizer: Tokenizer, options: dict[str, object] | None, context: int
) -> list[int] | None:
    """None if they leave no room for an answer. A last message of the assistant's is to be continued."""
    texts = [request] if isinstance(request, str) else [message["content"] for message in request]
    if any(len(text.encode()) > MAX_TOKENISED for text in texts):
        return None
    if not isinstance(request, str) and request[-1]["role"] == "assistant":
        options = {**(options or {}), "continue_final_message": True}
    ids = tokenise_prompt(request, tokenizer, options)
    return ids if len(ids) < context else None


def timed_turn(generator: BaseGenerator, ids: list[int], index: int, options: dict[str, Any]) -> dict[str, Any]:
    completion = generator.stream(ids, index, **options)
    stopwatch = Stopwatch()
    completion.readers.append(stopwatch)
    turn = turn_of(completion, options)
    return turn | asdict(stopwatch)


def turn_of(completion: Completion, options: dict[str, Any]) -> dict[str, Any]:
    meta = completion.finish()
    return {
        "drafter": options.get("draft"),
        "block_size": block_size(options.get("draft_length")),
        **{key: meta[key] for key in ("text", "ids", "finish_reason", "seconds", "warning") if key in meta},
        "starts_in_thought": starts_in_thought(completion.prompt_ids, completion.cfg, completion.tokenizer),
        "drafted": [drafted for _, drafted, _ in completion.rounds],
        "accepted": [accepted for _, _, accepted in completion.rounds],
        "rounds": completion.rounds,
    }


def answer(
    generator: BaseGenerator, subject: Subject, benchmark: str, questions: dict[int, Question], sampling: dict[str, Any]
) -> Iterator[tuple[int, Runs | None]]:
    """Each question's index and its runs, as it is finished. The runs are None if it does not fit the context.

    One at a time, plain decoding and each drafter take turns, so that a drifting clock treats all alike.
    """
    ways = {PLAIN: sampling} | {name: sampling | trial._asdict() for name, trial in subject.trials.items()}
    unfinished: dict[int, Runs] = {index: {name: [] for name in ways} for index in questions}
    while unfinished:
        requests = {}
        orders = []
        for index, runs in list(unfinished.items()):
            question = questions[index]
            answers = [turn["text"] for turn in runs[PLAIN]]  # everyone goes on from the same conversation
            request = question.request(benchmark, answers, subject.chat)
            ids = fitting_tokens(request, generator.tokenizer, subject.about["template_options"], generator.context)
            if ids is None:
                del unfinished[index]
                yield index, None
            else:
                requests[index] = request
                orders += [Order(ids, index, options) for options in ways.values()]
        turns = turns_of(generator, orders, subject.about["parallel"])
        for index, request in requests.items():
            for name in ways:
                unfinished[index][name].append({"prompt": request} | next(turns))
            if len(unfinished[index][PLAIN]) == len(questions[index].turns):
                yield index, unfinished.pop(index)


def turns_of(generator: BaseGenerator, orders: list[Order], parallel: int) -> Iterator[dict[str, Any]]:
    """Requests that share their passes have no times of their own."""
    if parallel == 1:
        return (timed_turn(generator, *order) for order in orders)
    pairs = zip(generator.stream_many(orders, parallel), orders, strict=True)
    return (turn_of(completion, order.options) | {"seconds": 0.0} for completion, order in pairs)


def run_benchmark(
    generator: BaseGenerator,
    subject: Subject,
    name: str,
    questions: list[Question],
    sampling: dict[str, Any],
    journal: Journal,
) -> None:
    parallel = subject.about["parallel"]
    left = [index for index in range(len(questions)) if subject.key(name, index) not in journal.done]
    # Enough that the last few, in passes that are not full, count little.
    at_once = 1 if parallel == 1 else 8 * parallel
    with progress_bar(
        desc=printable(name), unit="prompt", total=len(questions), initial=len(questions) - len(left)
    ) as bar:
        for first in range(0, len(left), at_once):
            group = {index: questions[index] for index in left[first : first + at_once]}
            for index, runs in answer(generator, subject, name, group, sampling):
                about = {
                    "model": subject.name,
                    "benchmark": name,
                    "index": index,
                    "temperature": sampling["temperature"],
                }
                engine = generator.target_engine.name
                about |= {key: getattr(questions[index], key) for key in ("turns", "reference", "system", "category")}
                journal.add(subject.key(name, index), runs, engine, **about)
                bar.update()
