"""What a record means: a document, a list of messages, or a question with its answer.

Training, distilling and evaluating all use `RecordReader.read`. It does not guess: beside a question, a field that
could carry the task stops the run, and the user's templates then say what is meant.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from config import DataConfig, require
from dataio.chat_template import Messages
from dataio.messages import BARE_PROMPT, NotText, are_messages, is_learned, is_list_of, plain, said
from dataio.records import as_text, is_empty, parse_json, unpacked
from dataio.tables import Damaged
from dataio.templates import RecordTemplate
from support.settings import printable

CONVERSATIONS = ("messages", "conversations")
SYSTEMS = ("system", "system_prompt")
QUESTIONS = ("instruction", "prompt", "question", "query")
CONTEXTS = ("input", "context")
ANSWERS = ("chosen", "output", "completion", "response", "answer")
VOTES = ("label", "kto_tag")
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
LEADING = (*CONVERSATIONS, *QUESTIONS, "chosen")  # every layout but a document has one of these
FIELDS = (*LEADING, *SYSTEMS, "history", *CONTEXTS, *ANSWERS, "rejected", *VOTES, *MEDIA)
TASKS = (*QUESTIONS, *CONTEXTS, "choices", "options", "passage", "a")  # "A" is the first of a quiz's columns
NOT_TASKS = (*CONVERSATIONS, *ANSWERS, "rejected", *MEDIA, "id", "category", "meta", "metadata")
PACKED = re.compile(r"""\[\s*["'\d[{].*\]|\{\s*["'].*\}""", re.DOTALL)  # a list or an object in a table's cell
ANSWER_START = "answer_starts_at"  # in the text that distill.py writes: the characters that are its prompt
# In a message:
WEIGHTS = ("weight", "train", "loss", "loss_mask")
REASONINGS = ("reasoning_content", "reasoning", "thinking")

UNUSABLE = "conversation(s) with no answer, an empty message, an unknown role, a tool call or media"
MARKED_BAD = "answer(s) marked as bad or unweighted"
REJECTED = "rejected answer(s), each beside a chosen one"
REPLACED = "prompt(s) whose answer is a conversation with a prompt of its own"
REMEDY = (
    'remove it, or say what is meant, as in --question-template "{{ question }} {{ choices }}" --answer-template '
    '"{{ choices[answer] }}"; a vote in "label" must be true or false'
)
YES, NO = ("true", "1", "1.0"), ("false", "0", "0.0")
MOST_NAMES = 12

Fields = dict[str, Any]  # `left` holds those of a record that are neither empty nor used yet


class Verbatim(str):
    """A text whose white space matters, as that of HumanEval's code does."""


class RecordReader:
    """Reads records, and keeps count of what it leaves out."""

    def __init__(self, cfg: DataConfig, prompts_only: bool = False, strict: bool = True) -> None:
        """With `prompts_only`, the last answer is left off, and a last message of the assistant's is to be continued.

        Only a run that an earlier version began is not `strict`.
        """
        require("" not in (cfg.question_template, cfg.answer_template), "a template must not be empty; leave it out")
        self.cfg = cfg
        self.prompts_only = prompts_only
        self.strict = strict
        self.question = RecordTemplate(cfg.question_template, "--question-template") if cfg.question_template else None
        self.answer = RecordTemplate(cfg.answer_template, "--answer-template") if cfg.answer_template else None
        self.named = {name for template in (self.question, self.answer) if template for name in template.names}
        self.may_chat = cfg.text_field in ("text", *CONVERSATIONS)
        self.columns = (cfg.text_field, *self.named, *(FIELDS if self.may_chat else ()))  # all that it may read
        self.skipped: Counter[str] = Counter()
        self.unused: set[str] = set()
        self.ignored = {*ANSWERS, *VOTES, "rejected"} if prompts_only else set()  # as is to be expected
        self.wants_answers = bool(self.question or self.answer or cfg.no_chat)
        require(self.may_chat or not self.wants_answers, "--text-field reads documents, with no question; leave it out")

    def would_read(self, fields: Collection[str]) -> bool:
        """Whether these are a data set's. A `label` or an `input` alone is found in all kinds of files."""
        return not {self.cfg.text_field, *self.named, *(LEADING if self.may_chat else ())}.isdisjoint(fields)

    def notes(self) -> str:
        """To end a sentence about what was read."""
        parts = [f"; skipped {count:,} {what}" for what, count in self.skipped.items() if count]
        if unused := sorted(self.unused - self.named - self.ignored):
            parts.append(f"; did not use the field(s) {printable(', '.join(unused))[:300]}")
        return "".join(parts)

    def note_unused(self, left: Fields, prefix: str = "") -> None:
        if len(self.unused) < MOST_NAMES:
            self.unused.update(prefix + (name or "(unnamed)") for name in left)

    def read(self, record: Fields, where: str) -> str | Messages | None:
        """None if its layout is unknown. A conversation that cannot be used has no messages, and is counted."""
        templated = self.named - {*LEADING, *CONTEXTS, *ANSWERS}  # these mean only what the templates make of them
        left = {name: value for name, value in record.items() if not is_empty(value) and name not in templated}
        field = self.cfg.text_field
        is_text = field in record and not isinstance(record[field], list | dict)
        if is_text and not self.prompts_only and isinstance(start := left.get(ANSWER_START), int):
            text = str(record[field])
            return [said(BARE_PROMPT, as_text(text[:start])), said("assistant", as_text(text[start:]))]
        wants_turns = self.wants_answers or self.prompts_only or (field in CONVERSATIONS and not self.cfg.raw)
        is_templated = self.question and (self.prompts_only or not self.named.isdisjoint(record))
        has_turns = is_templated or not left.keys().isdisjoint((*LEADING, "turns"))
        content = None
        if self.may_chat and (not (is_text and field in left) or (wants_turns and has_turns)):
            try:
                content = self.conversation(record, left, where)
            except NotText:
                content = self.unusable()
        if content is None and is_text:
            content = as_text(left.pop(field, None))
        if content:
            self.note_unused(left)
        return content

    def unusable(self) -> Messages:
        self.skipped[UNUSABLE] += 1
        return []

    def refuse(self, doubtful: list[str], record: Fields, where: str) -> None:
        if doubtful and self.strict:
            raise Damaged(f'{where} has the field "{doubtful[0]}", which could be part of the task; {REMEDY}', record)

    def conversation(self, record: Fields, left: Fields, where: str) -> str | Messages | None:
        turns = self.turns(record, left, where)
        if turns is None or isinstance(turns, str):
            return turns
        messages = [self.message(turn) for turn in turns if turn["role"] != "system" or as_text(turn.get("content"))]
        if messages and messages[0]["role"] != "system":
            messages.insert(0, self.message(said("system", take(left, SYSTEMS))))
        messages = [message for message in messages if message["content"] or message["role"] != "system"]
        roles = [message["role"] if message["content"] else "" for message in messages]
        needed = {"user"} if self.prompts_only else {"user", "assistant"}
        if has_media(left) or not needed <= set(roles) <= {"system", "user", "assistant"}:
            return self.unusable()
        if self.prompts_only:
            return messages

        answers = [message for message in messages if message["role"] == "assistant"]
        is_number = re.fullmatch(r"[-+]?[\d.,]+", spelt(left.get("label")))
        self.refuse(["label"] if is_number and not self.answer else [], record, where)
        for name in ("kto_tag",) if is_number and self.answer else VOTES:
            if spelt(left.get(name)) in YES + NO and spelt(left.pop(name)) in NO:  # it judges the last answer
                answers[-1]["weight"] = 0
        self.skipped[MARKED_BAD] += sum(not is_learned(answer) for answer in answers)
        if self.cfg.no_chat:
            if roles != ["user", "assistant"]:
                raise Damaged(f"{where} has more than one question and its answer; leave out --no-chat", record)
            messages[0]["role"] = BARE_PROMPT
        return messages if any(map(is_learned, answers)) else []

    def turns(self, record: Fields, left: Fields, where: str) -> str | Messages | None:
        """The record's messages, by its layout."""
        is_bare = "instruction" not in record and isinstance(left.get("prompt") or left.get("question"), str)
        if self.question:
            turns = history_of(left) + [said("user", self.worded(self.question.render(record, where)))]
        elif self.prompts_only and ("turns" in left or is_texts(left.get("prompt"))):
            asked = take(left, ("turns", "prompt"))
            asked = [asked] if isinstance(asked, str) else asked
            return [said("user", Verbatim(text)) for text in asked] if is_texts(asked) else None
        elif not left.keys().isdisjoint(CONVERSATIONS) and not (self.prompts_only and is_bare):
            listed = take(left, CONVERSATIONS)
            turns = messages_in(parse_json(listed, where) if isinstance(listed, str) else listed)
            is_unfinished = self.prompts_only and spelt(left.pop("continue_final_message", None)) in YES
            if turns and turns[-1]["role"] == "assistant" and not is_unfinished:
                if not (self.prompts_only or self.answer or "chosen" in left):
                    return turns
                turns.pop()  # the model, the template or `chosen` answers in its place
        elif not record.keys().isdisjoint(QUESTIONS):
            if record.keys().isdisjoint(ANSWERS):
                if not (self.prompts_only or self.answer):
                    return None
                self.refuse(["text"] if {"instruction", "text"} <= left.keys() - self.named else [], record, where)
            turns = history_of(left) + self.asked(left)
            doubtful = [name for name in left if name not in self.named and could_be_the_task(name, left[name])]
            self.refuse(doubtful, record, where)
        elif "chosen" in record:  # the prompt is inside it
            turns = self.answered([], record, left, where)
            if len(turns) == 1:  # as one text
                return None if self.prompts_only else as_text(turns[0].get("content"))
            return turns[:-1] if self.prompts_only else turns
        else:
            return None if record.keys().isdisjoint(CONVERSATIONS) else []
        return turns if self.prompts_only else self.answered(turns, record, left, where)

    def worded(self, question: str) -> str:
        return Verbatim(question) if self.prompts_only or self.cfg.no_chat else question.strip()

    def asked(self, left: Fields) -> Messages:
        name = next((name for name in QUESTIONS if name in left), None)
        question = take(left, QUESTIONS)
        if messages := messages_in(unpacked(question) if name == "prompt" else question):
            return messages
        if is_list_of(question, "type") and any(part["type"] == "text" for part in question):
            return [plain(said("user", question))]
        context = take(left, CONTEXTS)
        if context is None and isinstance(question, str) and (name != "instruction" or self.cfg.no_chat):
            return [said("user", self.worded(question))]
        return [said("user", "\n\n".join(as_text(part).strip() for part in (question, context)))]

    def answered(self, turns: Messages, record: Fields, left: Fields, where: str) -> Messages:
        if self.answer:
            more = [said("assistant", self.answer.render(record, where))]
        else:
            # An answer in JSON is often just what was asked for. It is unpacked only where messages are usual.
            is_chat = "chosen" in left or are_messages(unpacked(record.get("prompt")))
            if "chosen" in left and take(left, ("rejected",)) is not None:
                self.skipped[REJECTED] += 1
            answer = take(left, ANSWERS)
            self.refuse([name for name in ANSWERS if name in left], record, where)
            if answer is None:
                return turns
            more = messages_in(unpacked(answer) if is_chat else answer) or [said("assistant", answer)]
        if more[0]["role"] in ("system", "user"):  # it repeats the conversation, or the end of it
            texts = [as_text(turn.get("content")).strip() for turn in more]
            repeated = [number for number, turn in enumerate(turns) if as_text(turn.get("content")).strip() in texts]
            self.skipped[REPLACED] += bool(turns) and not repeated
            return turns[: min(repeated, default=0)] + more
        if turns and turns[-1]["role"] == "assistant":  # the prompt begins the answer
            begun = turns.pop()
            more[0] = begun | more[0] | {"content": as_text(begun.get("content")) + as_text(more[0].get("content"))}
        return turns + more

    def message(self, turn: Fields) -> Fields:
        left = {name: value for name, value in turn.items() if not is_empty(value)}
        role, content = left.pop("role", ""), left.pop("content", "")
        if isinstance(content, Verbatim) and self.prompts_only:
            text = content.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
        elif self.cfg.no_chat or (self.prompts_only and role == "assistant"):
            text = as_text(content)
        else:
            text = as_text(content).lstrip("\n").rstrip()
        message = said("" if take(left, ("tool_calls", "function_call")) or has_media(left) else role, text)
        if role == "assistant" and (reasoning := as_text(take(left, REASONINGS)).strip()):
            message["reasoning_content"] = reasoning
        for name in WEIGHTS:  # a fraction counts as 1, and is noted as unused
            if spelt(left.get(name)) in YES + NO and spelt(left.pop(name)) in NO and role == "assistant":
                message["weight"] = 0
        self.note_unused(left, "messages.")
        return message


def take(left: Fields, names: Collection[str]) -> Any:
    """The first of these fields. It is used up, and so is any of the others that says the same."""
    first = next((left[name] for name in names if name in left), None)
    for name in [name for name in names if name in left and left[name] == first]:
        del left[name]
    return first


def could_be_the_task(name: str, value: object) -> bool:
    is_nested = isinstance(value, list | dict) or PACKED.fullmatch(str(value).strip())
    return name not in NOT_TASKS and bool(is_nested or name.lower() in TASKS)


def spelt(value: object) -> str:
    return str(value).strip().lower()


def is_texts(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def has_media(left: Fields) -> bool:
    return any(left.pop(name, "[]") != "[]" for name in MEDIA)  # in a table, a list is its JSON


def messages_in(value: Any) -> Messages:
    """A message or a list of them. Anything else holds none."""
    listed = [value] if isinstance(value, dict) else value
    if not are_messages(listed):
        return []
    return [plain(each | {"role": spelt(each.get("role") or each.pop("from", ""))}) for each in map(dict, listed)]


def history_of(left: Fields) -> Messages:
    """Alpaca's earlier turns: pairs of a question and its answer. Any other history is left."""
    history = unpacked(left.get("history"))
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [turn for pair in filter(any, history) for turn in map(said, ("user", "assistant"), pair)]
    if are_messages(history):
        del left["history"]
    return messages_in(history)
