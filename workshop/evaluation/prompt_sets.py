"""The benchmarks' prompts: built in, from local files, or downloaded from their publishers."""

import hashlib
import http.client
import urllib.request
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from config import DataConfig, UserError, require
from dataio.chat_template import Messages
from dataio.files import format_of, open_bytes, open_text
from dataio.layouts import RecordReader
from dataio.messages import are_messages, said
from dataio.records import FORMATS, Records, read_records
from dataio.saving import replacing
from support.console import note

MAX_FILE = 50_000_000  # bytes, once unpacked
MAX_QUESTIONS = 1_000_000
AS_UTF8 = "save it as UTF-8"
OWN_FIELDS = ("turns", "category", "task_id", "continue_final_message")  # beside those of any record


@dataclass(frozen=True)
class Question:
    turns: tuple[str, ...]
    reference: str | None = None  # GSM8K's answer, or HumanEval's task id
    system: str = ""
    category: str = ""
    given: tuple[dict[str, Any], ...] = ()  # the record's own messages before those, with their answers
    prefill: str = ""  # how the last answer begins

    def __repr__(self) -> str:
        """It names the journal of an unfinished run, so for the same question it must never change."""
        more = f", {self.given!r}, {self.prefill!r}" if self.given or self.prefill else ""
        return f"Question(turns={self.turns!r}, reference={self.reference!r}{more})"

    def request(self, benchmark: str, answers: list[str], chat: bool) -> str | Messages:
        asked = request_for(benchmark, self.turns, answers, chat, self.system)
        begun = [said("assistant", self.prefill)] if self.prefill and len(answers) + 1 == len(self.turns) else []
        messages = [*self.given, *([said("user", asked)] if isinstance(asked, str) else asked), *begun]
        return messages if chat else "\n\n".join(message["content"] for message in messages)


@dataclass(frozen=True)
class Source:
    files: tuple[str, ...]  # names to look for; a download is saved under the last
    url: str
    sha256: str


GITHUB = "https://raw.githubusercontent.com"
SOURCES = {
    "gsm8k": Source(
        ("test.jsonl",),
        f"{GITHUB}/openai/grade-school-math/3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data/test.jsonl",
        "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    ),
    "humaneval": Source(
        ("test.jsonl", "test.jsonl.gz", "HumanEval.jsonl", "HumanEval.jsonl.gz"),
        f"{GITHUB}/openai/human-eval/6d43fb980f9fee3c892a914eda09951f772ad10d/data/HumanEval.jsonl.gz",
        "b796127e635a67f93fb35c04f4cb03cf06f38c8072ee7cee8833d7bee06979ef",
    ),
    "mtbench": Source(
        ("question.jsonl",),
        f"{GITHUB}/lm-sys/FastChat/0e6d3e4beaab66f4d3f93db72541a4abab8af28d/fastchat/llm_judge/data/mt_bench/question.jsonl",
        "119565adbab82227089cefdb44c8d7e2cf04dc0a0ec233634c82e7d4e2a944f7",
    ),
}
# Written for this project. English and Chinese alternate, so that any first few hold both.
STORIES = (
    "Once upon a time", "在深夜，",
    "One day, a little dog", "那年冬天，",
    "Tom and his sister went to", "母亲站在门口，",
    "The old tree in the garden", "我回到故乡的时候，",
    "It was raining, so", "他想了一想，说：",
    "A small bird could not", "街上的人渐渐少了，",
    "Mia opened the box and", "第二天早晨，",
    "There was a king who", "窗外下着雨，",
    '"Can I play too?" asked', "这是一个很小的村子，",
    "Late at night, the cat", "她没有回答，",
)  # fmt: skip


def load_questions(
    name: str, data_dir: Path, question_template: str | None = None, answer_template: str | None = None
) -> list[Question]:
    reader = RecordReader(DataConfig(question_template=question_template, answer_template=answer_template), True)
    if name == "stories":
        return [question for text in STORIES if (question := as_question(text, name, name, reader))]
    path = locate(name, data_dir) if name in SOURCES else Path(name).expanduser()
    require(path.is_file(), f"--benchmarks {name} is neither a file nor one of stories, {', '.join(SOURCES)}")
    too_large = f"{path} holds over {MAX_FILE // 10**6} MB or {MAX_QUESTIONS:,} prompts; give fewer"
    with open_bytes(path) as unpacked:
        require(len(unpacked.read(MAX_FILE + 1)) <= MAX_FILE, too_large)
    is_data_set = format_of(path) in FORMATS
    records = read_records(path, reader.columns + OWN_FIELDS, remedy=AS_UTF8) if is_data_set else lines(path)
    found = []
    size = 0
    for where, record in records:
        found.append(question := as_question(record, name, where, reader))
        size += len(question.system + repr(question)) if question else 0  # Parquet is packed inside
        require(size <= MAX_FILE and len(found) <= MAX_QUESTIONS, too_large)
    questions = [question for question in found if question]
    reader.ignored.update(OWN_FIELDS)
    if name not in SOURCES and reader.notes():
        note(f"read {len(questions):,} prompt(s) from {path}{reader.notes()}")
    require(questions, f"{path} holds no prompts")
    return questions


def lines(path: Path) -> Records:
    require(format_of(path) == ".txt", f"{path} must be a data set such as .jsonl, or .txt with a prompt on each line")
    with open_text(path, remedy=AS_UTF8) as stream:
        for line in filter(None, map(str.strip, stream)):
            require("\0" not in line, f"{path} is not text; {AS_UTF8}")
            yield str(path), line


def spread(questions: list[Question]) -> list[Question]:
    """The first of each category, then the second of each, and so on, so that any first few cover them evenly."""
    groups: dict[str, list[Question]] = {}
    for question in questions:
        groups.setdefault(question.category, []).append(question)
    return [question for rank in zip_longest(*groups.values()) for question in rank if question]


def as_question(record: Any, benchmark: str, where: str, reader: RecordReader) -> Question | None:
    name = "messages" if are_messages(record) else "turns" if isinstance(record, list) else "prompt"
    fields = record if isinstance(record, dict) else {name: record}
    content = reader.read(fields, where)
    unknown = f'{where} has no "prompt", "question", "text", "turns" or "messages"; give a --question-template'
    require(content is not None, unknown)
    if not content:
        reader.skipped["empty record(s)"] += content == ""
        return None
    if reader.answer:
        reference: str | None = reader.answer.render(fields, where)
    else:
        key = {"gsm8k": "answer", "humaneval": "task_id"}.get(benchmark)
        require(key is None or key in fields, f'{where} has no "{key}"')
        reference = str(fields[key]) if key else None
    messages = [said("user", content)] if isinstance(content, str) else content
    prefill = messages.pop()["content"] if messages[-1]["role"] == "assistant" else ""
    n_given = max((i + 1 for i, message in enumerate(messages) if message["role"] == "assistant"), default=0)
    asked = tuple(message["content"] for message in messages[n_given:] if message["role"] == "user")
    require(asked, f"{where} has no question after its last answer; end it with a message of the user's")
    system = "\n\n".join(message["content"] for message in messages[n_given:] if message["role"] == "system")
    category = "" if fields.get("category") is None else str(fields["category"])
    return Question(asked, reference, system, category, tuple(messages[:n_given]), prefill)


def locate(name: str, data_dir: Path) -> Path:
    source = SOURCES[name]
    paths = [data_dir / name / file for file in source.files]
    return next((path for path in paths if path.is_file()), None) or download(source, paths[-1])


def download(source: Source, path: Path) -> Path:
    by_hand = f"save {source.url} as {path}, or point --data-dir at a copy"
    try:
        with urllib.request.urlopen(source.url, timeout=20) as response:
            data = response.read(MAX_FILE)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"{path} is missing and cannot be downloaded ({error}); {by_hand}") from None
    require(hashlib.sha256(data).hexdigest() == source.sha256, f"the download for {path} fails its checksum; {by_hand}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        partial.write_bytes(data)
    note(f"downloaded {path}")
    return path


def request_for(
    benchmark: str, turns: tuple[str, ...], answers: list[str], chat: bool, system: str = ""
) -> str | list[dict[str, str]]:
    """The prompt for the next turn, given the answers to those before it."""
    templates = {
        ("gsm8k", True): "{}\nReason step by step, and end with the final answer as a number.",
        ("gsm8k", False): "Question: {}\nAnswer:",
        (
            "humaneval",
            True,
        ): "Complete this Python function. Give the whole function in one code block.\n```python\n{}```",
    }
    asked = [templates.get((benchmark, chat), "{}").format(turn) for turn in turns]
    texts = [text for pair in zip(asked, answers, strict=False) for text in pair] + [asked[len(answers)]]
    if not chat:
        return "\n\n".join([system] * bool(system) + texts)
    opening = [{"role": "system", "content": system}] * bool(system)
    return opening + [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
