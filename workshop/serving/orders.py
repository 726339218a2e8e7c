"""From a request's body to the prompts and options of its choices, within the server's limits."""

import secrets
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from config import CHAT_TOKENS, SampleConfig, UserError, require
from dataio.chat_template import Messages, options_read, render
from dataio.prompts import RESERVED, pieces, tokenise_prompt
from workshop.grammars.lead_in import lead_in_after
from workshop.runtime.generator import BaseGenerator
from workshop.serving.constraints import chosen_tools
from workshop.serving.echo import Echo, echo_of
from workshop.serving.protocol import Body, ChatBody, CompletionBody, Refusal, blaming
from workshop.serving.tool_format import fit_to_template

MOST_CHOICES = 64  # prompts times n
COMPLETION_TOKENS = 16  # OpenAI's limit for a completion that gives none


class Orders(NamedTuple):
    body: Body
    prompts: list[list[int]]
    options: dict[str, Any]
    echoes: list[Echo] | None = None  # for each prompt, the text that goes before its completion


def for_template(options: dict[str, Any], read: set[str]) -> dict[str, Any]:
    """Unless `reasoning_effort` is among the names that the template reads, "none" turns its thinking off."""
    for name in sorted(options.keys() & set(RESERVED)):
        raise Refusal(400, f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    if "reasoning_effort" not in options.keys() - read:
        return options
    if options["reasoning_effort"] != "none":
        message = 'this model has no levels of reasoning_effort; give "none", or limit it with think_budget'
        raise Refusal(400, message, "reasoning_effort", "unsupported_parameter")
    return {name: value for name, value in options.items() if name != "reasoning_effort"} | {"enable_thinking": False}


def results_in_order(messages: Messages) -> Messages:
    """A template shows no ids, so only its place tells the model which call a result answers."""
    turns: list[tuple[dict[str, Any], Messages]] = []  # each other message, with the results that follow it
    for message in messages:
        if message["role"] == "tool":
            require(turns, "a message with the role tool must follow the assistant's tool_calls")
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    ordered = []
    for message, results in turns:
        asked = [call["id"] for call in message.get("tool_calls", ())]
        answered = [result["tool_call_id"] for result in results]
        for name in Counter(answered) - Counter(asked):
            raise UserError(f"the tool_call_id {name!r} answers none of the tool_calls just before it")
        for name in Counter(asked) - Counter(answered):
            raise UserError(f"the tool call {name!r} has no result; follow it with a message of the role tool")
        places = {name: place for place, name in enumerate(asked)}
        ordered += [message, *sorted(results, key=lambda result: places[result["tool_call_id"]])]
    return ordered


def tools_for_template(body: ChatBody, other_options: dict[str, Any]) -> dict[str, Any]:
    """A model that may call none is shown none, as a small one would try all the same."""
    tools = body.tools or []
    with blaming("tools"):
        require(not tools or "tools" not in other_options, "they are among the template's options too; give them once")
        for name, count in Counter(tool.function.name for tool in tools).items():
            require(count == 1, f"{count} are named {name}; give each a name of its own")
    with blaming("tool_choice"):
        names, _ = chosen_tools(body)
    return {"tools": [tool.for_template() for tool in tools]} if names else {}


@dataclass
class OrderDesk:
    """Takes the orders. `flags` and `template_options` are the server's own, which a request may override."""

    generator: BaseGenerator
    flags: dict[str, Any]
    template_options: dict[str, Any]
    most_rows: int

    def completion_orders(self, body: CompletionBody) -> Orders:
        options = self.sampling(body, body.max_tokens, COMPLETION_TOKENS)
        if body.logprobs is not None:
            options |= {"logprobs": True, "top_logprobs": body.logprobs, "echo": bool(body.echo)}
        if body.prompt == []:
            raise Refusal(400, "prompt is an empty list; give a text or some tokens", "prompt")
        is_one = isinstance(body.prompt, str) or all(isinstance(each, int) for each in body.prompt)
        given: list[Any] = [body.prompt] if is_one else list(body.prompt)
        if len(given) * (body.n or 1) > MOST_CHOICES:
            raise Refusal(400, f"the number of prompts times n must be at most {MOST_CHOICES}", "prompt")
        prompts = [self.tokens(prompt, "prompt", options["max_new_tokens"] == 0, {}) for prompt in given]
        if not body.echo:
            return Orders(body, prompts, options)
        echoes = [echo_of(prompt, ids, self.generator.tokenizer) for prompt, ids in zip(given, prompts, strict=True)]
        return Orders(body, prompts, options, echoes)

    def chat_orders(self, body: ChatBody) -> Orders:
        tokenizer = self.generator.tokenizer
        if not tokenizer.chat_template:
            message = "this model has no chat template, and only continues text; use /v1/completions"
            raise Refusal(400, message, "messages")
        if body.top_logprobs and not body.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens

        read = options_read(tokenizer.chat_template)
        template_options = for_template(self.template_options, read) | for_template(body.template_options(), read)
        must_not_think = "enable_thinking" not in read and not template_options.pop("enable_thinking", True)

        if body.is_constrained() and template_options.get("continue_final_message"):
            message = "continue_final_message cannot go with tools or response_format, which shape a whole answer"
            raise Refusal(400, message, "continue_final_message")
        template_options |= tools_for_template(body, template_options)
        with blaming("messages"):
            messages = results_in_order([message.for_template() for message in body.messages])
        if body.tools or any(message.tool_calls for message in body.messages):
            with blaming("tools" if body.tools else "messages"):
                messages = fit_to_template(messages, tokenizer)
        ids = self.tokens(messages, "messages", limit == 0, template_options)
        options = self.sampling(body, limit, max(1, min(CHAT_TOKENS, self.most_rows - len(ids))))
        options |= {"logprobs": bool(body.logprobs), "top_logprobs": body.top_logprobs or 0}
        start = self.flags.get("think_start", SampleConfig.think_start).strip()
        if must_not_think and (start in tokenizer.chat_template or tokenizer.inner.token_to_id(start) is not None):
            options["think_budget"] = 0  # it thinks, and its template has no switch
        return Orders(body, [ids], options)

    def sampling(self, body: Body, limit: int | None, default_limit: int) -> dict[str, Any]:
        """The request's own settings over the server's flags. With a seed from neither, each request has a new one."""
        given = {"max_new_tokens": default_limit, "seed": secrets.randbits(63), **self.flags, **body.sampling()}
        if limit is not None:
            given["max_new_tokens"] = limit
        if body.seed is not None:
            given["seed"] = body.seed % 2**64
        if body.min_tokens is None:
            given["min_tokens"] = min(given.get("min_tokens", 0), given["max_new_tokens"])
        elif body.min_tokens > given["max_new_tokens"]:
            raise Refusal(400, "min_tokens must be at most max_tokens", "min_tokens")
        cfg = self.generator.sampling(given)
        if body.is_constrained():
            with blaming("response_format" if body.response_format else "tools", "this server's flags"):
                lead_in_after([], cfg, self.generator.tokenizer)  # refuses the thinking controls that a grammar defies
        return asdict(cfg) | self.drafting(body)

    def drafting(self, body: Body) -> dict[str, Any]:
        prediction = body.prediction.text() if body.prediction else ""
        if self.is_far_too_long(prediction, {}):
            raise Refusal(400, "prediction is over twice as long as this model's context; shorten it", "prediction")
        return {"prediction": prediction, "draft": "ngram"} if prediction else {}

    def tokens(self, prompt: Any, field: str, only_scored: bool, template_options: dict[str, Any]) -> list[int]:
        context = self.generator.context
        with blaming(field):
            is_hopeless = self.is_far_too_long(prompt, template_options)
            ids = [] if is_hopeless else tokenise_prompt(prompt, self.generator.tokenizer, template_options)
        if is_hopeless or len(ids) + (not only_scored) > context:
            count = f"over {context:,}" if is_hopeless else f"{len(ids):,}"
            message = f"the prompt has {count} tokens and this model's context holds {context:,}; shorten it"
            raise Refusal(400, message, field, "context_length_exceeded")
        return ids

    def is_far_too_long(self, prompt: Any, template_options: dict[str, Any]) -> bool:
        """The tokenizer stops every other thread while it works. So it gets small pieces, until they are too many."""
        tokenizer = self.generator.tokenizer
        if isinstance(prompt, str):
            counts = (len(tokenizer.encode(piece)) for piece in pieces(prompt))
        elif prompt and isinstance(prompt[0], dict):
            text = render(tokenizer.chat_template or "", prompt, tokenizer.named, **template_options)
            counts = (len(tokenizer.encode_rendered(piece)) for piece in pieces(text))
        else:
            return False
        return any(total > 2 * self.generator.context for total in accumulate(counts))
