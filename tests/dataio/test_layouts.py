"""The reader does not guess: what it refuses, and how templates and flags say what is meant."""

import json
from pathlib import Path

import pytest

from config import UserError
from workshop.evaluation.prompt_sets import load_questions

from helpers.data_files import WRITERS, chat, lines, read, save, spelt, token_streams

QA = {"question": "Q", "answer": "A"}
QUIZ = {"question": "Sky?", "choices": ["red", "blue"], "answer": 1}
TEMPLATES = {
    "question_template": "{{ question }} {{ choices | join(' / ') }}",
    "answer_template": "{{ choices[answer] }}",
}
FORMATS = ["a.jsonl", "a.csv", "a.parquet"]


def saved(*rows, name="a.jsonl"):
    if name.endswith(".csv"):
        rows = [{k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows]
    return save(name, WRITERS[name](rows))


def asked(file, **templates):
    return [question.request("", [], chat=True) for question in load_questions(file, Path(), **templates)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    "extra",
    [{"choices": ["a", "b"]}, {"endings": ["a"]}, {"cands": {"x": "a"}}, {"A": "a"}, {"query": "R"},
     {"context": "C", "input": "I"}],
)  # fmt: skip
def test_a_field_that_could_carry_the_task_is_refused(extra, name):
    file = saved(QA | extra, name=name)
    for use in (read, asked):
        with pytest.raises(UserError, match=f'field "{next(iter(extra))}".*--question-template.*--answer-template'):
            use(file)
    assert read(file, question_template="{{ question }}", answer_template="{{ answer }}") == [chat("Q", "A")]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(
    ("extra", "field"), [({"label": 0}, "label"), ({"label": 2}, "label"), ({"output": "B"}, "answer")]
)
def test_a_numeric_label_and_a_second_answer_are_refused(extra, field, name):
    file = saved(QA | extra, name=name)
    with pytest.raises(UserError, match=f'field "{field}".*--answer-template'):
        read(file)
    assert read(file, answer_template="{{ answer }}") == [chat("Q", "A")]
    assert asked(file) == [chat("Q")]  # where no answer is used


def test_a_refused_file_among_others_does_not_become_plain_text():
    save("set/notes.md", b"notes")
    save("set/quiz.json", json.dumps([QUIZ]).encode())
    with pytest.raises(UserError, match='field "choices"'):
        read("set")
    with pytest.raises(UserError, match="'typo' is undefined"):
        read("set", question_template="{{ typo }}")


@pytest.mark.parametrize("name", FORMATS)
def test_templates_make_the_question_and_the_answer(name):
    file = saved(QUIZ, name=name)
    assert read(file, **TEMPLATES) == [chat("Sky? red / blue", "blue")]
    assert read(file, answer_template=TEMPLATES["answer_template"]) == [chat("Sky?", "blue")]
    (question,) = load_questions(file, Path(), **TEMPLATES)
    assert (question.turns, question.reference) == (("Sky? red / blue",), "blue")


def test_documents_may_go_beside_records_that_need_templates():
    assert read(saved(QUIZ, {"text": "A story."}), **TEMPLATES) == [chat("Sky? red / blue", "blue"), "A story."]


def test_a_records_text_stays_text_in_a_template():
    text = "{{ 7 * 7 }} {% raw %} <b>"
    templates = {"question_template": "{{ record['My q'] }}{{ none_given }}", "answer_template": "{{ a }}"}
    assert read(saved({"My q": text, "none_given": None, "a": text}), **templates) == [chat(text, text)]
    assert read(save("a.csv", b'My q,none_given,a\n007,,"[1,2]"\n  \n'), **templates) == [chat("007", "[1,2]")]


def test_votes_and_system_messages_still_count_unless_a_template_takes_them():
    rows = [QUIZ | {"label": False}, QUIZ | {"label": True, "system": "S"}]
    assert read(saved(*rows), **TEMPLATES) == [[{"role": "system", "content": "S"}, *chat("Sky? red / blue", "blue")]]
    assert read(
        saved({"text": "T", "label": False}), question_template="{{ text }}", answer_template="{{ label }}"
    ) == [chat("T", "False")]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ typo }}", "line 1: 'typo' is undefined .its fields: question, choices"), ("{{ choices[5] }}", "no element 5"),
     ("{{ question.__class__ }}", "unsafe"), ("{{ question", "not valid Jinja"), ("", "must not be empty")],
)  # fmt: skip
def test_a_template_that_fails_is_named(template, message):
    for use in (read, asked):
        with pytest.raises(UserError, match=message):
            use(saved(QUIZ), question_template=template)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_a_text_is_not_taken_for_a_list_of_letters(template, name):
    with pytest.raises(UserError, match="is a text and not a list"):
        read(saved(QUIZ | {"choices": "['red', 'blue']"}, name=name), **{template: TEMPLATES[template]})


@pytest.mark.parametrize("option", [TEMPLATES, {"no_chat": True}])
def test_an_option_for_questions_is_refused_where_there_are_none(option):
    with pytest.raises(UserError, match="--(question-template|no-chat) is for records"):
        token_streams(save("a.txt", b"text"), **option)
    with pytest.raises(UserError, match="--text-field"):
        read(saved(QUIZ), text_field="question", **option)


def test_no_chat_trains_one_plain_text_with_the_loss_on_the_answer():
    file = saved({"prompt": "The sky is", "completion": " blue.\n"})
    assert read(file) == [chat("The sky is", " blue.")]
    tokens, _ = token_streams(file, valid=(save("v.txt", b"v"),), no_chat=True)
    assert spelt(max(token, ~token) for token in tokens) == "|The sky is blue.\n|"
    assert spelt(token for token in tokens if token >= 0) == "| blue.\n|"
    with pytest.raises(UserError, match="--no-chat"):
        read(saved({"messages": chat("a", "b", "c", "d")}), no_chat=True)


@pytest.mark.parametrize("whole", [{"instruction": "Q", "output": "A"}, {"messages": chat("Q", "A")}])
def test_a_text_that_holds_the_answer_is_not_the_prompt(whole):
    assert asked(saved(whole | {"text": "Q: A"})) == [chat("Q")]
    with pytest.raises(UserError, match='field "text"'):
        asked(saved({"instruction": "Sum up", "text": "An article"}))


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"messages": chat("a", "b", "c")}, chat("a", "b", "c")),
        ({"instruction": "c", "history": [["a", "b"]]}, chat("a", "b", "c")),
        ({"prompt": chat("a", "It is ")}, chat("a", "It is ")),
        ({"messages": chat("a", "It is "), "continue_final_message": True}, chat("a", "It is ")),
    ],
)
def test_the_prompt_holds_the_given_turns(record, prompt):
    (question,) = load_questions(saved(record), Path())
    assert len(question.turns) == 1
    assert question.request("", [], chat=True) == prompt
    assert question.request("", [], chat=False) == "\n\n".join(message["content"] for message in prompt)
    assert prompt[1]["content"] in repr(question)  # so another answer there is another evaluation


@pytest.mark.parametrize("chosen", [" blue.", [{"role": "assistant", "content": " blue."}]])
def test_chosen_continues_a_prefill(chosen):
    assert read(saved({"prompt": chat("Sky?", "It is"), "chosen": chosen})) == [chat("Sky?", "It is blue.")]


@pytest.mark.parametrize(
    "table", [{"text": {"0": "a", "1": "b"}}, {"prompt": ["a", "b"]}, {"prompt": ["a"], "output": ["b"]}]
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_table_stored_by_columns_is_refused(table, name):
    for use in (read, asked):
        with pytest.raises(UserError, match="a table stored by columns"):
            use(save(name, json.dumps(table).encode()))


def test_settings_among_source_code_are_no_table_but_a_table_there_is():
    save("code/main.py", b"pass")
    save("code/theme.json", theme := b'{"editor": {"text": "red"}}')
    assert read("code") == ["pass", theme.decode()]
    save("code/set.json", json.dumps({"text": {"0": "a"}}, indent=2).encode())
    with pytest.raises(UserError, match="a table stored by columns"):
        read("code")


@pytest.mark.parametrize("name", ["a.jsonl", "lines.json", "array.json", "indented.JSON", "array.jsonl"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_record_may_be_a_list_of_messages(name, count):
    conversations = [chat("Q" * 5000, "A"), chat("R", "B")][:count]
    assert read(saved(*conversations, name=name)) == conversations
    assert asked(name) == [messages[:1] for messages in conversations]


@pytest.mark.parametrize("field", ["image", "images", "video", "videos", "audio", "audios"])
def test_media_are_skipped_and_counted(field, capsys):
    inside = {"messages": [chat("<tag>")[0] | {field: ["a.bin"]}, chat("", "bad")[1]]}
    rows = [{"messages": chat("<tag>", "bad"), field: "a.bin"}, QA | {field: ["a.bin"]}, inside, QA | {field: []}]
    tokens, _ = token_streams(save("a.jsonl", lines(rows)), valid=(save("v.txt", b"v"),))
    assert spelt(token for token in tokens if token >= 0) == "|A|"
    assert "skipped 3 conversation(s)" in capsys.readouterr().err
