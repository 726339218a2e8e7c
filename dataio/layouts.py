"""One rule for what a record means: `RecordReader.read` turns it into a text or a conversation.

Training, distilling and evaluating all use it. Whatever could change what is learned is used, counted in a note, or
refused by name.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from config import UserError
from dataio.chat_template import Messages
from dataio.messages import ROLES, NotText, is_learned, is_list_of, plain
from dataio.records import parse_json
from support.settings import printable

# Where several of a group are present, the first counts.
CONVERSATIONS = ("messages", "conversations")
SYSTEMS = ("system", "system_prompt")
QUESTIONS = ("instruction", "prompt", "question", "query")
CONTEXTS = ("input", "context")
ANSWERS = ("chosen", "output", "completion", "response", "answer")
VERDICTS = ("label", "kto_tag")
FIELDS = (*CONVERSATIONS, *SYSTEMS, "history", *QUESTIONS, *CONTEXTS, *ANSWERS, "rejected", *VERDICTS, "images")
LEADING = (*CONVERSATIONS, *QUESTIONS, "chosen")  # every layout has one of these
# In a message:
WEIGHTS = ("weight", "train", "loss", "loss_mask")
REASONINGS = ("reasoning_content", "reasoning", "thinking")
CALLS = ("tool_calls", "function_call")

UNUSABLE = "conversation(s) with no answer, an empty message, an unknown role, a tool call or an image"
MARKED_BAD = "answer(s) marked as bad or unweighted"
REJECTED = "rejected answer(s), each beside a chosen one"
REPLACED = "prompt(s) whose answer is a conversation with a prompt of its own"


def is_empty(value: object) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or value in ("", [], {}) or (isinstance(value, float) and math.isnan(value))


def is_false(value: object) -> bool:
    return str(value).strip().lower() in ("false", "0", "0.0")


def as_text(value: object) -> str:
    """A spreadsheet's 42 and JSON's 42 are the same text. A list or an object is its JSON."""
    if is_empty(value):
        return ""
    text = json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, list | dict) else str(value)
    # JSON can spell half of a surrogate pair, which is no character.
    return re.sub("[\ud800-\udfff]", "\ufffd", text).replace("\r\n", "\n").replace("\r", "\n")


class Fields:
    """A record or a message, which remembers the fields that were taken from it."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.taken: set[str] = set()

    def has(self, *names: str) -> bool:
        return not self.values.keys().isdisjoint(names)

    def take(self, *names: str) -> Any:
        """The first of these that is not empty."""
        name = next((name for name in names if not is_empty(self.values.get(name))), None)
        if name is None:
            return None
        self.taken.add(name)
        return self.values[name]

    def left(self) -> list[str]:
        return [name for name, value in self.values.items() if name not in self.taken and not is_empty(value)]


class RecordReader:
    """Reads records, and keeps count of what it leaves out."""

    MOST_NAMES = 12

    def __init__(self, text_field: str = "text", prompts_only: bool = False) -> None:
        """With `prompts_only`, a conversation needs no answer, and a bare prompt is kept just as it is."""
        self.text_field = text_field
        self.prompts_only = prompts_only
        self.may_chat = text_field in ("text", *CONVERSATIONS)
        self.skipped: Counter[str] = Counter()
        self.unused: set[str] = set()

    @property
    def columns(self) -> tuple[str, ...]:
        """All the fields that it may read."""
        return (self.text_field, *FIELDS) if self.may_chat else (self.text_field,)

    def would_read(self, fields: Collection[str]) -> bool:
        """Whether these are a data set's. A `label` or an `input` alone is found in all kinds of files."""
        return self.text_field in fields or (self.may_chat and not set(fields).isdisjoint(LEADING))

    def notes(self) -> str:
        """To end a sentence about what was read."""
        parts = [f"; skipped {count:,} {what}" for what, count in self.skipped.items() if count]
        if self.unused:
            parts.append(f"; did not use the field(s) {printable(', '.join(sorted(self.unused)))[:300]}")
        return "".join(parts)

    def note_unused(self, fields: Fields, prefix: str = "") -> None:
        if len(self.unused) < self.MOST_NAMES:
            self.unused.update(prefix + (name or "(unnamed)") for name in fields.left())

    def read(self, record: dict[str, Any], where: str, raw: bool = False) -> str | Messages | None:
        """None if its layout is unknown. A conversation that cannot be used has no messages, and is counted."""
        fields = Fields(record)
        text = record.get(self.text_field)
        is_text = fields.has(self.text_field) and not isinstance(text, list | dict)
        wants_conversation = self.text_field in CONVERSATIONS and not raw
        has_prompt = self.prompts_only and any(not is_empty(record.get(name)) for name in ("turns", *QUESTIONS[1:]))
        content: str | Messages | None = None
        if self.may_chat and (wants_conversation or has_prompt or not (is_text and as_text(text))):
            content = self.conversation(fields, where)
        if content is None and is_text:
            content = as_text(fields.take(self.text_field))
        if content:
            self.note_unused(fields)
        return content

    def conversation(self, fields: Fields, where: str) -> str | Messages | None:
        turns = self.turns(fields, where)
        if turns is None or isinstance(turns, str):
            return turns
        try:
            messages = [self.message(turn) for turn in turns]
        except NotText:
            messages = []
        messages = [message for message in messages if message["content"] or message["role"] != "system"]
        is_known = all(
            message["role"] in ("system", "user", "assistant") and message["content"] for message in messages
        )
        roles = {message["role"] for message in messages}
        if (
            not is_known
            or "user" not in roles
            or not (self.prompts_only or "assistant" in roles)
            or fields.take("images") not in (None, "[]")  # in a table, a list is its JSON
        ):
            self.skipped[UNUSABLE] += 1
            return []
        if self.prompts_only:
            fields.taken.update(ANSWERS, VERDICTS, ["rejected"])
            return messages

        answers = [message for message in messages if message["role"] == "assistant"]
        verdict = fields.take(*VERDICTS)
        if not is_false(verdict) and str(verdict).strip().lower() not in (
            "true",
            "1",
            "1.0",
        ):  # a label of other things
            fields.taken -= set(VERDICTS)
        if is_false(verdict):  # it judges the last answer
            answers[-1]["weight"] = 0
        self.skipped[MARKED_BAD] += sum(not is_learned(answer) for answer in answers)
        return messages if any(map(is_learned, answers)) else []

    def turns(self, fields: Fields, where: str) -> list[dict[str, Any]] | str | None:
        """The record's messages in their order, as they were written."""
        values = fields.values
        bare = not fields.has("instruction") and isinstance(values.get("prompt") or values.get("question"), str)
        is_listed = isinstance(values.get("prompt"), list) and all(isinstance(turn, str) for turn in values["prompt"])
        lists_of_turns = ("turns", "prompt") if is_listed else ("turns",)
        if self.prompts_only and (asked := fields.take(*lists_of_turns)):
            asked = asked if isinstance(asked, list) else [asked]
            if not all(isinstance(turn, str) for turn in asked):
                return None
            turns: list[dict[str, Any]] = [{"role": "user", "content": Verbatim(turn)} for turn in asked]
        elif any(not is_empty(values.get(name)) for name in CONVERSATIONS) and not (self.prompts_only and bare):
            turns = listed_turns(fields.take(*CONVERSATIONS), where)
            if turns[-1:] and plain_role(turns[-1]) != "assistant" or not is_empty(values.get("chosen")):
                turns = self.answered(turns, fields)
        elif fields.has(*QUESTIONS) and (self.prompts_only or fields.has(*ANSWERS)):
            turns = self.answered(history_of(fields) + self.question(fields), fields)
        elif fields.has("chosen"):  # the prompt is inside it
            turns = self.answered([], fields)
            if len(turns) == 1:
                return as_text(turns[0].get("content"))
        else:
            return [] if fields.has(*CONVERSATIONS) else None
        system = fields.take(*SYSTEMS)
        is_repeated = turns[:1] and plain_role(turns[0]) == "system" and turns[0].get("content") == system
        return turns if is_repeated else [{"role": "system", "content": system}, *turns]

    def question(self, fields: Fields) -> list[dict[str, Any]]:
        question = fields.take(*QUESTIONS)
        if messages := messages_in(unpacked(question) if "prompt" in fields.taken else question):
            return messages
        if is_list_of(question, "type") and any(part["type"] == "text" for part in question):
            return [{"role": "user", "content": question}]
        context = fields.take(*CONTEXTS)
        if self.prompts_only and isinstance(question, str) and "instruction" not in fields.taken and context is None:
            return [{"role": "user", "content": Verbatim(question)}]
        return [{"role": "user", "content": "\n\n".join(as_text(part).strip() for part in (question, context))}]

    def answered(self, turns: list[dict[str, Any]], fields: Fields) -> list[dict[str, Any]]:
        answer = fields.take(*ANSWERS)
        if "chosen" in fields.taken and fields.take("rejected") is not None and not self.prompts_only:
            self.skipped[REJECTED] += 1
        if answer is None or (self.prompts_only and turns):
            return turns
        # An answer in JSON is often just what was asked for. It is unpacked only where messages are usual.
        is_chat = "chosen" in fields.taken or bool(messages_in(unpacked(fields.values.get("prompt"))))
        more = messages_in(unpacked(answer) if is_chat else answer) or [{"role": "assistant", "content": answer}]
        if plain_role(more[0]) in ("system", "user"):  # it repeats the conversation, or the end of it
            said = [said_in(turn) for turn in more]
            repeated = next((number for number, turn in enumerate(turns) if said_in(turn) in said), None)
            self.skipped[REPLACED] += bool(turns) and repeated is None
            return turns[: repeated or 0] + more
        if turns and plain_role(turns[-1]) == "assistant" and "chosen" in fields.taken:  # in the place of that answer
            return turns[:-1] + more
        return turns + more

    def message(self, turn: dict[str, Any]) -> dict[str, Any]:
        fields = Fields(plain(turn))
        fields.taken.update(("role", "content"))
        content = fields.values.get("content")
        text = str(content) if isinstance(content, Verbatim) else as_text(content).lstrip("\n").rstrip()
        message: dict[str, Any] = {"role": "" if fields.take(*CALLS) else plain_role(turn), "content": text}
        if message["role"] == "assistant":
            if reasoning := as_text(fields.take(*REASONINGS)).strip():
                message["reasoning_content"] = reasoning
            weight = fields.take(*WEIGHTS)
            if is_false(weight):
                message["weight"] = 0
            elif weight not in (None, 1):  # a fraction counts as 1
                fields.taken -= set(WEIGHTS)
        else:
            fields.taken.update(WEIGHTS)
        self.note_unused(fields, "messages.")
        return message


class Verbatim(str):
    """A prompt whose white space matters, as that of HumanEval's code does."""

    def __str__(self) -> str:
        return self.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair


def plain_role(turn: dict[str, Any]) -> str:
    role = str(turn.get("role") or turn.get("from")).lower()
    return ROLES.get(role, role)


def said_in(turn: dict[str, Any]) -> str:
    return as_text(turn.get("content") or turn.get("value")).strip()


def unpacked(value: object) -> object:
    """In a table's cell, a list is its JSON. Any other text stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(UserError):
            return parse_json(value, "")
    return value


def listed_turns(value: Any, where: str) -> list[dict[str, Any]]:
    """The field is meant to hold messages, so here a text that is not JSON is an error."""
    listed: Any = parse_json(value, where) if isinstance(value, str) else value
    listed = [listed] if isinstance(listed, dict) else listed
    return listed if is_list_of(listed, "role", "from") else []


def messages_in(value: Any) -> list[dict[str, Any]]:
    """A message or a list of them. Anything else holds none."""
    listed = [value] if isinstance(value, dict) else value
    are_messages = is_list_of(listed, "role", "from") and is_list_of(listed, "content", "value", *CALLS)
    return listed if are_messages else []


def history_of(fields: Fields) -> list[dict[str, Any]]:
    """Alpaca's earlier turns: pairs of a question and its answer. Any other history is left, and so gets a note."""
    history = unpacked(fields.take("history"))
    if messages := messages_in(history):
        return messages
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        fields.taken.discard("history")
        return []
    pairs = filter(any, history)
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]
