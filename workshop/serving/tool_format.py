"""The format of tool calls that SmolLM3, Qwen and Granite share: in the prompt, as a grammar, and in the answer.

    <tool_call>
    {"name": "weather", "arguments": {"city": "Oslo"}}
    </tool_call>

A grammar's JSON has no line break, so a tag that an argument spells is never taken for one of these.
"""

import json
import re
from typing import Any, NamedTuple

from config import require
from dataio.bpe import Tokenizer
from dataio.chat_template import Messages, options_read, render
from workshop.grammars.compiling import Grammar, lark_grammar

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
CALL = re.compile(rf'\s*{OPEN}\n\{{"name": "([^"]+)", "arguments": (.*)\}}\n{CLOSE}')
TAUGHT = re.compile(rf'{OPEN}\s*\{{+"name"')  # as a template explains the format to its model
NO_ARGUMENTS: dict[str, Any] = {"type": "object", "properties": {}}
TRIAL_TOOL = {"type": "function", "function": {"name": "trial_tool", "description": "", "parameters": NO_ARGUMENTS}}
TRIAL_QUESTION = {"role": "user", "content": "Hi"}
TRIAL_TURNS: Messages = [
    {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "trial_call", "arguments": {}}}]},
    {"role": "tool", "content": "trial_result"},
]


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


def fit_to_template(messages: Messages, tokenizer: Tokenizer) -> Messages:
    """A trial conversation shows what the template does with tools. SmolLM3's drops calls, so they go in as text."""
    template = tokenizer.chat_template or ""
    remedy = "use a model such as SmolLM3, Qwen3 or Granite 4"
    require("tools" in options_read(template), f"this model's chat template takes no tools; {remedy}")
    system = [message for message in messages[:1] if message["role"] == "system"]  # which may turn tools off
    text = render(template, [*system, TRIAL_QUESTION], tokenizer.named, tools=[TRIAL_TOOL])
    require("trial_tool" in text, f"this model's chat template leaves the tools out of the prompt; {remedy}")
    require(TAUGHT.search(text), f"this model's chat template does not ask for JSON between {OPEN} tags; {remedy}")
    text = render(template, [TRIAL_QUESTION, *TRIAL_TURNS], tokenizer.named, tools=[TRIAL_TOOL])
    require("trial_result" in text, f"this model's chat template drops the results of tools; {remedy}")
    return messages if "trial_call" in text else [*map(with_calls_as_text, messages)]


def with_calls_as_text(message: dict[str, Any]) -> dict[str, Any]:
    message = dict(message)
    parts = [message["content"]] if message["content"] else []
    for call in message.pop("tool_calls", ()):
        parts.append(f"{OPEN}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CLOSE}")
    return message | {"content": "\n".join(parts)}


def calls_grammar(
    tokenizer: Tokenizer, arguments: dict[str, str], required: bool, several: bool, answer: str | None
) -> Grammar:
    """`arguments` has a `json_rule` for each tool that may be called, and `answer` one for an answer with no call.

    With no `answer`, the model may write what it likes until it opens a call.
    """
    text_then_tag = f"/(?s:.*){OPEN}/"
    starts = [] if required else ["answer" if answer else "TEXT"]
    rules = [f"answer: {answer}" if answer else f"TEXT: /(?s:.*)/ & ~/(?s:.*){OPEN}(?s:.*)/"]
    if arguments:
        starts.append(f'opening call ("\\n{OPEN}" call)*' if several else "opening call")
        rules.append(f'opening: "{OPEN}"' if required or answer else f"opening[lazy]: {text_then_tag}")
        rules.append("call: " + " | ".join(f"call_{number}" for number in range(len(arguments))))
    for number, (name, rule) in enumerate(arguments.items()):
        before = json.dumps(f'\n{{"name": "{name}", "arguments": ')
        after = json.dumps(f"}}\n{CLOSE}")
        rules.append(f"call_{number}: {before} arguments_{number} {after}")
        rules.append(f"arguments_{number}: {rule}")
    return lark_grammar(tokenizer, "\n".join(["start: " + " | ".join(starts), *rules]), shown=(OPEN, CLOSE))


class CallSplitter:
    """Parts an answer, as it comes, into its text and its calls. A call is given once it is whole, or not at all."""

    def __init__(self) -> None:
        self.held = ""  # a call so far, or what may yet turn out to be the space before one and the start of its tag

    def split(self, text: str, is_complete: bool) -> tuple[str, list[Call]]:
        """The new content and the new calls. `is_complete` says that the model has ended the answer by itself."""
        text = self.held + text
        opening = OPEN + "\n"
        if opening in text:
            content = text.partition(opening)[0].rstrip()
        elif is_complete:
            content = text
        else:
            begun = max(size for size in range(len(opening)) if text.endswith(opening[:size]))
            content = text[: len(text) - begun].rstrip()
        self.held = text[len(content) :]
        calls = []
        while found := CALL.match(self.held):
            calls.append(Call(*found.groups()))
            self.held = self.held[found.end() :]
        return content, calls
