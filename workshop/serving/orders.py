"""From a request's body to the prompts and options of its choices, within the server's limits."""

import secrets
from dataclasses import asdict
from typing import Any, NamedTuple

from config import SampleConfig, UserError
from dataio.prompts import RESERVED, tokenise_prompt
from workshop.runtime.generator import BaseGenerator
from workshop.serving.protocol import Body, ChatBody, CompletionBody, Refusal

MOST_CHOICES = 64  # prompts times n
CHAT_TOKENS = 1024  # the limits of a request that gives none
COMPLETION_TOKENS = 16


class Orders(NamedTuple):
    prompts: list[list[int]]
    options: dict[str, Any]
    echoed: list[str] | None = None  # for each prompt, the text that goes before its completion


def sampling_of(body: Body, limit: int | None, default_limit: int, flags: dict[str, Any]) -> dict[str, Any]:
    """The request's own settings over the server's flags. With a seed from neither, each request has a new one."""
    options = {"max_new_tokens": default_limit, "seed": secrets.randbits(63), **flags, **body.sampling()}
    if limit is not None:
        options["max_new_tokens"] = limit
    if body.seed is not None:
        options["seed"] = body.seed % 2**64
    if body.min_tokens is None:
        options["min_tokens"] = min(options.get("min_tokens", 0), options["max_new_tokens"])
    elif body.min_tokens > options["max_new_tokens"]:
        raise Refusal(400, "min_tokens must be at most max_tokens", "min_tokens")
    return asdict(SampleConfig(**options))


def tokens_of(
    prompt: Any, field: str, generator: BaseGenerator, limit: int, template_options: dict[str, Any] | None = None
) -> list[int]:
    try:
        ids = tokenise_prompt(prompt, generator.tokenizer, template_options)
    except UserError as error:
        raise Refusal(400, f"{field}: {error}", field) from None
    if len(ids) + min(1, limit) > generator.context:
        message = f"the prompt has {len(ids):,} tokens and this model's context holds {generator.context:,}; shorten it"
        raise Refusal(400, message, field, "context_length_exceeded")
    return ids


def completion_orders(body: CompletionBody, generator: BaseGenerator, flags: dict[str, Any]) -> Orders:
    options = sampling_of(body, body.max_tokens, COMPLETION_TOKENS, flags)
    if body.logprobs is not None:
        options |= {"logprobs": True, "top_logprobs": body.logprobs, "echo": bool(body.echo)}
    if body.prompt == []:
        raise Refusal(400, "prompt is an empty list; give a text or some tokens", "prompt")
    is_one = isinstance(body.prompt, str) or all(isinstance(each, int) for each in body.prompt)
    given: list[Any] = [body.prompt] if is_one else list(body.prompt)
    if len(given) * (body.n or 1) > MOST_CHOICES:
        raise Refusal(400, f"the number of prompts times n must be at most {MOST_CHOICES}", "prompt")
    prompts = [tokens_of(prompt, "prompt", generator, options["max_new_tokens"]) for prompt in given]
    if not body.echo:
        return Orders(prompts, options)
    return Orders(
        prompts, options, [each if isinstance(each, str) else generator.tokenizer.decode(each) for each in given]
    )


def chat_orders(body: ChatBody, generator: BaseGenerator, flags: dict[str, Any]) -> Orders:
    if not generator.tokenizer.chat_template:
        raise Refusal(400, "this model has no chat template, and only continues text; use /v1/completions", "messages")
    if body.top_logprobs and not body.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    options = sampling_of(body, limit, CHAT_TOKENS, flags)
    options |= {"logprobs": bool(body.logprobs), "top_logprobs": body.top_logprobs or 0}

    template_options = dict(body.chat_template_kwargs or {})
    for name in sorted(template_options.keys() & set(RESERVED)):
        raise Refusal(400, f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    template_options |= body.model_dump(include={"continue_final_message", "add_generation_prompt"}, exclude_none=True)
    messages = []
    for message in body.messages:
        plain = message.model_dump(include={"role", "content", "reasoning_content"}, exclude_none=True)
        messages.append({"content": ""} | plain)
    return Orders([tokens_of(messages, "messages", generator, options["max_new_tokens"], template_options)], options)
