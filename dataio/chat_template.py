"""Chat templates: the Jinja programs that lay a conversation out as text."""

import json
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

from jinja2 import Template, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from config import UserError, require

Messages = list[dict[str, Any]]  # each with a "role" and a "content"

# Our models end each turn with their end-of-text token, so a fine-tune needs no new token and stops by itself.
# A message that spells that token gets a zero-width space inside it, which the tokenizer takes out again
# once it has found the real ones. So a message cannot forge a turn, here or in another runtime.
ESCAPED_END = "<|\u200bendoftext|>"
# llama.cpp tries a template out with an empty `eos_token`, and never ends replacing an empty string.
ESCAPING = "replace(eos_token or '<|endoftext|>', '" + ESCAPED_END + "')"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ['system', 'user', 'assistant'] or message.content is not string %}"
    "{{ raise_exception('a message needs text as its content, and the role system, user or assistant') }}{% endif %}"
    "{{ message.role + '\\n' + message.content | " + ESCAPING + " + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ 'assistant\\n' }}{% endif %}"
)
END_OF_MESSAGE = "\U0010fffd"  # a private-use character, to find where a template puts the end of a message
OUR_OPTIONS = {"add_generation_prompt", "continue_final_message"}  # which every template has


def portable(source: str) -> str:
    """For an export. Older checkpoints store our template in a form that gives the same text, but hangs llama.cpp."""
    return source.replace(f"replace(eos_token, '{ESCAPED_END}')", ESCAPING)


def refuse(message: str) -> NoReturn:
    raise UserError(message)


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for transformers' loss mask, and changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@cache
def compiled(source: str) -> tuple[Template, set[str]]:
    """The template, and the names that it reads. It is a stranger's program, which a sandbox keeps from Python."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    helpers = {"raise_exception": refuse, "strftime_now": lambda layout: datetime.now().strftime(layout)}
    return sandbox.from_string(source, helpers), meta.find_undeclared_variables(sandbox.parse(source))


def options_read(source: str) -> set[str]:
    try:
        return compiled(source)[1] | OUR_OPTIONS
    except Exception:  # `render` will name the fault
        return set()


def render(source: str, messages: Messages, special_tokens: dict[str, str], **options: object) -> str:
    """By default the text ends with the opening of the assistant's turn."""
    if options.pop("continue_final_message", False):
        return render_unfinished(source, messages, special_tokens, options)
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        template, names = compiled(source)
        text = template.render(special_tokens | defaults | options, messages=messages)
    except Exception as error:
        raise UserError(f"the model's chat template failed: {error}") from None
    unused = sorted(options.keys() - names - OUR_OPTIONS)
    require(not unused, f"the model's chat template has no option {', '.join(unused)}; leave it out")
    return text


def render_unfinished(
    source: str, messages: Messages, special_tokens: dict[str, str], options: dict[str, object]
) -> str:
    """The text ends inside the last message, for the model to go on with it.

    As in transformers, a space after the mark shows whether the template trims messages. If so, this one is trimmed.
    """
    *earlier, last = messages
    is_answer = last.get("role") == "assistant" and isinstance(last.get("content"), str)
    require(is_answer, "continue_final_message needs the last message to be the assistant's")
    require(not options.get("add_generation_prompt"), "give continue_final_message or add_generation_prompt, not both")
    marked = [*earlier, last | {"content": last["content"] + END_OF_MESSAGE + " "}]
    text = render(source, marked, special_tokens, **options | {"add_generation_prompt": False})
    require(END_OF_MESSAGE in text, "the model's chat template drops the last message, so it cannot be continued")
    before, _, after = text.rpartition(END_OF_MESSAGE)
    return before if after.startswith(" ") else before.rstrip()
