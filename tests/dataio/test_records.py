"""Every record is used or accounted for: the layouts of fine-tuning files, tables, and chat templates."""

import json
import shutil
import time
from pathlib import Path

import pytest
import tokenizers
import torch

import distill
import train
from config import DataConfig, UserError
from dataio import checkpoint, records, tokens
from dataio.conversations import masked_tokens, unmasked
from dataio.hub_tokenizer import HubTokenizer
from training import run
from workshop.evaluation.prompt_sets import load_questions

from helpers.common import ROOT, byte_tokenizer, generator_for, random_llama
from helpers.data_files import WRITERS, chat, chat_tokenizer, lines, read, save, spelt, token_streams

QA = chat("Q", "A")
TWO = chat("Q0", "A0", "Q", "A")
SMALL = "--dim 16 --n-layers 1 --max-seq-len 32 --vocab-size 257 --evals 1 --device cpu".split()
LAYOUTS = {
    "history": ({"instruction": "Q", "input": "", "output": "A", "history": [["Q0", "A0"]]}, TWO),
    "prompt and completion": ({"prompt": "Q", "completion": "A"}, QA),
    "as message lists": ({"prompt": TWO[:3], "completion": TWO[3:]}, TWO),
    "question and answer": ({"question": "Q", "answer": "A"}, QA),
    "with a context": ({"instruction": "Q", "context": "C", "response": "A"}, chat("Q\n\nC", "A")),
    "with a system prompt": (
        {"system_prompt": "S", "question": "Q", "response": "A"},
        [{"role": "system", "content": "S"}, *QA],
    ),
    "parts": ({"messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in QA]}, QA),
    "a good label": ({"prompt": "Q", "completion": "A", "label": True}, QA),
    "chosen": ({"prompt": "Q", "chosen": "A", "rejected": "bad"}, QA),
    "chosen whole": ({"prompt": "Q", "chosen": QA, "rejected": chat("Q", "bad")}, QA),
    "chosen alone": ({"chosen": TWO, "rejected": chat("Q", "bad")}, TWO),
    "chosen repeats the last turn": ({"prompt": TWO[:3], "chosen": QA}, TWO),
    "chosen is empty": ({"messages": QA, "chosen": None, "answer": "42"}, QA),
    "empty lists": ({"instruction": "Q", "output": "A", "history": [["", ""]], "images": []}, QA),
    "an answer in JSON": ({"instruction": "Q", "output": json.dumps(TWO)}, chat("Q", json.dumps(TWO))),
    "a prompt that begins as JSON": ({"prompt": '[{"value": 1}]?', "completion": "A"}, chat('[{"value": 1}]?', "A")),
    "an answer with a role": ({"prompt": "Q", "completion": [{"role": "CEO"}]}, chat("Q", '[{"role": "CEO"}]')),
    "a system field and a system turn": (
        {"system": "field", "messages": [{"role": "system", "content": "S"}, *QA]},
        [{"role": "system", "content": "S"}, *QA],
    ),
    "harmless fields": ({"id": 1, "category": "c", "prompt": "Q", "question": "Q", "answer": "A"}, QA),
    "chosen after turns": (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        QA,
    ),
}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    monkeypatch.setattr(run, "plot_log", lambda *_: None)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_messages_to_training_and_the_prompts_to_evaluation(layout, name):
    record, messages = LAYOUTS[layout]
    if name == "a.csv":
        record = {
            key: json.dumps([value] if isinstance(value, dict) else value) if isinstance(value, list | dict) else value
            for key, value in record.items()
        }
    assert read(save(name, WRITERS[name]([record]))) == [messages]
    (question,) = load_questions(name, Path())
    assert question.request(name, [], chat=True) == messages[:-1]


def learned(*rows):
    train_tokens, _ = token_streams(save("a.jsonl", lines(rows)), valid=(save("valid.txt", b"v"),))
    return spelt(token for token in train_tokens if token >= 0)


def test_only_good_answers_are_learned_and_the_rest_are_counted(capsys):
    unweighted = [*chat("Q"), {"role": "assistant", "content": "bad", "weight": 0}, *chat("Q1", "good1")]
    rows = [
        {"prompt": "Q", "completion": "bad", "label": False},
        {"messages": chat("Q", "good0", "Q", "bad"), "label": "False"},
        {"messages": unweighted},
        {"instruction": "Q", "output": "bad", "kto_tag": False},
        {"instruction": "Q", "output": "bad", "label": None, "kto_tag": False},
        {"prompt": "Q", "chosen": "good2", "rejected": "bad"},
    ]
    assert learned(*rows) == "|good0|good1|good2|"
    said = capsys.readouterr().err
    assert (
        "skipped 5 answer(s) marked as bad or unweighted; skipped 1 rejected answer(s)" in said and "field" not in said
    )


def test_what_is_not_used_is_named_or_counted(capsys):
    rows = [
        {"id": 7, "messages": [QA[0] | {"name": "Ann"}, QA[1] | {"reasoning_content": "Hm", "weight": 0.5}]},
        {"question": "Q", "answer": "B", "label": "maths"},
        {"messages": [QA[0], QA[1] | {"tool_calls": [{"name": "f"}]}]},
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}, QA[1]]},
        {"messages": QA, "images": ["a.png"]},
    ]
    assert learned(*rows) == "|A|B|"
    said = capsys.readouterr().err
    assert "skipped 3 conversation(s)" in said and "field(s) id, label, messages.name, messages.weight" in said
    assert "left out the reasoning of 1 answer(s)" in said
    assert learned({"instruction": "Q", "output": "A", "history": "A smoker"}) == "|A|"
    assert "field(s) history" in capsys.readouterr().err


def test_values_that_are_not_strings():
    rows = [{"instruction": "Q", "input": value, "output": 0} for value in (float("nan"), [3, 1, 2], {"a": "雨"})]
    assert read(save("a.jsonl", lines(rows))) == [
        chat(text, "0") for text in ("Q", "Q\n\n[3, 1, 2]", 'Q\n\n{"a": "雨"}')
    ]
    assert read(save("a.jsonl", lines([{"text": float("nan")}, {"text": "a"}]))) == ["a"]


def test_a_bare_prompt_keeps_its_white_space_for_evaluation():
    (question,) = load_questions(save("a.jsonl", lines([{"prompt": "\ndef f():\n", "messages": TWO}])), Path())
    assert question.turns == ("\ndef f():\n",)


# ---- Tables and folders ------------------------------------------------------------------------


@pytest.mark.parametrize(
    "table",
    [
        "Text,,\nid,text,note\n1,Hello,x\n",
        "Messages\n\nid;text\n1;Hello\n",
        "Exported,2026-01-01\nid,text,note\n1,Hello,x\n",
        'id;"Score\n(1-5)";text;note\n1;5;Hello;x\n',
        ",text\n0,Hello\n",
        "text,2025,2026\nHello,1,2\n",
        "Text,text\nno,Hello\n",
    ],
)
def test_the_header_is_found_among_parsed_rows(table):
    assert read(save("a.csv", table.encode())) == ["Hello"]


@pytest.mark.parametrize(
    ("name", "table", "message"),
    [
        ("a.csv", "id,type,content\n1,text,Hello\n", "its fields: id, type, content"),
        ("a.csv", "id,type,content\nx,text,Hello\n", "its fields: id, type, content"),
        ("a.csv", ",type,content\n0,text,Hello\n", "its fields: , type, content"),
        ("a.csv", "Text,,\nid,type,content\n1,a,Hello\n", "more cells than the header"),
        ("a.csv", "text,text\na,b\n", '2 columns named "text"'),
        ("a.csv", "Text,TEXT\na,b\n", '2 columns named "text"'),
        ("a.tsv", 'id\ttext\n1\t"Hi\n2\tthere\n3\tbye"\n', "a quote joins lines"),
        ("a.tsv", 'text\n"Hi\nthere\nbye"\n', "a quote joins lines"),
        ("a.tsv", 'text\n"Hi\n\nbye"\n', "a quote joins lines"),
        ("a.tsv", 'id\ttext\n1\t"Hi\n\n2\tbye"\n', "a quote joins lines"),
        ("a.tsv", 'text\tnote\n"Hi\tx\nbye\ty"\n', "a quote joins lines"),
        ("a.tsv", 'id\ttext\tnote\n1\t"Hi\n2\tbye"\n', "a quote joins lines"),
        ("a.csv", "id, text\n1,     def f():\n", "may be padding"),
    ],
)
def test_an_ambiguous_table_gets_a_message(name, table, message):
    with pytest.raises(UserError, match=message):
        read(save(name, table.encode()))


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.tsv", "id\ttext", "x\t{}"),
        ("a.tsv", "text", "{}"),
        ("a.csv", "id;text", "x;{}"),
        ("a.csv", "id,text", 'x,"{}"'),
    ],
)
def test_a_text_that_lists_the_name_of_a_column_is_no_header(name, header, row):
    texts = ["First", "Audio, text, and video", "Last"]
    if "," in header:
        texts[1] = "Audio; text; video"
    Path(name).write_text("\n".join([header, *map(row.format, texts)]))
    assert [record["text"] for _, record in records.read_records(Path(name), ["text"])] == texts


@pytest.mark.parametrize(
    ("name", "text"),
    [("menu.json", '{"id": 1,\n "label": "Open"}'), ("tasks.json", '[{"label": 1} // ]'), ("t.csv", "x,label\n1,2,3")],
)
def test_a_label_alone_does_not_make_a_data_set_of_a_file_among_source_code(name, text):
    Path("code").mkdir()
    Path("code/main.py").write_text("pass")
    Path("code", name).write_text(text)
    assert sorted(read("code")) == sorted(["pass", text])


def test_a_list_of_texts_is_a_prompt_of_several_turns():
    Path("a.jsonl").write_text(json.dumps({"prompt": ["a", "b"], "category": "c"}))
    assert load_questions("a.jsonl", Path())[0].turns == ("a", "b")


def test_a_comma_in_a_columns_name_is_no_dialect():
    assert read(save("a.csv", b'text,"notes, misc"\n    def f():,x\n')) == ["    def f():"]


def test_a_long_cell_of_digits_is_no_slower_than_another():
    def seconds(cell):
        save("a.csv", f"id,,note\n1,text,{cell}x\n2,b,c\n".encode())
        began = time.process_time()
        list(records.read_records(Path("a.csv"), ["text"]))
        return time.process_time() - began

    assert seconds("1" * 20_000) < seconds("a" * 20_000) + 0.5


def test_the_named_column_is_read_whatever_the_others_hold():
    assert read(save("a.csv", b"Text,text\nHello,no\n"), text_field="Text") == ["Hello"]
    assert read(save("a.csv", b"id,type,content\n1,text,Hello\n"), text_field="content") == ["Hello"]
    assert read(save("a.csv", b"id,text\n1,text\n2,answer\n")) == ["text", "answer"]
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    times = {"fine": arrow.array([1], arrow.timestamp("ns")), "far": arrow.array([2**60], arrow.timestamp("us"))}
    parquet.write_table(arrow.table({"text": ["Hello"], **times}), "a.parquet")
    assert read("a.parquet") == ["Hello"]


@pytest.mark.parametrize(
    ("name", "damaged"),
    [
        ("b.json", b'[{"id": 1, "text": "a"}, {"te'),
        ("b.json", b'{"messages": [{"ro'),
        ("b.csv", b'id,text\n1,"never closed'),
    ],
)
def test_a_damaged_data_set_in_a_folder_is_an_error_and_not_prose(name, damaged):
    save("set/a.json", json.dumps([{"text": "a"}]).encode())
    save("set/notes.md", b"notes")
    save(f"set/{name}", damaged)
    with pytest.raises(UserError, match=f"{name}.* is (not valid JSON|malformed)"):
        read("set")


def test_a_huge_line_is_refused_without_being_read(monkeypatch):
    with pytest.raises(UserError, match="no line break in its first"):
        read(save("a.csv", b"a," * 2**20))
    monkeypatch.setattr(records, "MAX_LINE", 100)
    with pytest.raises(UserError, match="line 2 has over 100 characters"):
        read(save("a.csv", b"text\n" + b"a," * 99))


def test_many_files_without_the_field_take_time_in_proportion(monkeypatch):
    for number in range(300):
        save(f"code/{number}.json", b'{"name": "x"}')
    comparisons, equal = [], Path.__eq__
    monkeypatch.setattr(Path, "__eq__", lambda a, b: comparisons.append(1) or equal(a, b))
    with pytest.raises(UserError, match="its fields: name"):
        read("code")
    assert len(comparisons) < 10 * 300


# ---- Training ----------------------------------------------------------------------------------


def test_the_first_example_is_shown_and_no_step_has_nothing_to_learn(capsys):
    rows = [{"question": "Hi\x1b", "answer": "雨"}] + [
        {"question": "long " * 99 + str(n), "answer": "A"} for n in range(5)
    ]
    save("a.jsonl", lines(rows))
    train.main([*SMALL, "--data", "a.jsonl", "--valid", save("v.txt", b"valid"), "--steps", "20", "--batch-size", "1"])
    said = capsys.readouterr().err
    assert r"<|endoftext|>user\nHi\x1b<|endoftext|>assistant\n⟦雨<|endoftext|>⟧" in said
    assert "and 5 of them keep no answer" in said and "--max-seq-len" in said
    assert all(json.loads(line)["loss"] > 0 for line in Path("checkpoints/log.jsonl").read_text().splitlines())


def test_a_run_that_an_earlier_version_began_on_misread_records_resumes_and_a_new_one_is_held_to_its_text(capsys):
    released = ROOT / "tests/released/221adf3"
    Path("run").mkdir()
    shutil.copy(released / "paused-chat.pt", "run/last.pt")
    rows = [json.loads(line) for line in (released / "conversations.jsonl").read_text().splitlines()]
    flags = ["--resume", "--out", "run", "--device", "cpu", "--data", "a.jsonl"]
    save("a.jsonl", lines([rows[0] | {"label": False}, *rows[1:]]))  # which that version read as it read the original
    train.main([*flags, "--stop-at", "6"])
    assert (
        "misread some" in capsys.readouterr().err
        and checkpoint.read("run/last.pt")["training"]["position"]["step"] == 6
    )
    save("a.jsonl", lines(rows))
    with pytest.raises(UserError, match="text has changed"):
        train.main(flags)


# ---- Templates ---------------------------------------------------------------------------------

# Only the answers after the last question keep their reasoning, and those always get a thinking block.
DROPS_OLD_REASONING = """\
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' %}
{%- set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}
{%- set thought = m.reasoning_content or inline %}
{%- if loop.index0 > last.question %}{{ '<think>\\n' + thought.strip() + '\\n</think>\\n\\n' }}{% endif %}
{{- m.content.split('</think>')[-1].lstrip('\\n') }}
{%- else %}{{ m.content }}{% endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}"""
BY_OPTION = """\
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n' }}{% endif %}
{%- generation %}{{ m.content + '<|im_end|>\\n' }}{% endgeneration %}
{%- endfor %}"""


def hub_tokenizer(template):
    inner = tokenizers.Tokenizer.from_str(tokens.train_tokenizer(["assistant\n  a b\n\n"] * 9, 300).to_json())
    inner.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    inner.add_tokens(["<think>", "</think>"])
    return HubTokenizer(inner.to_str(), {"chat_template": template, "eos_token": "<|im_end|>"}, [], "test")


@pytest.mark.parametrize(
    ("template", "options", "last", "expected"),
    [
        (DROPS_OLD_REASONING, {}, {"content": "<think>\nnew\n</think>\n\nA"}, "|  a b|new\n</think>\n\nA"),
        (DROPS_OLD_REASONING, {}, {"content": "A", "reasoning_content": "new"}, "|  a b|new\n</think>\n\nA"),
        (BY_OPTION, {"enable_thinking": False}, {"content": "A"}, "|<think>old</think>  a b|A"),
    ],
)
def test_a_thinking_conversation_has_the_tokens_that_transformers_gives(template, options, last, expected):
    transformers = pytest.importorskip("transformers")
    tokenizer = hub_tokenizer(template)
    messages = [*chat("Q0", "<think>old</think>  a b", "Q"), {"role": "assistant"} | last]
    ids = masked_tokens(messages, tokenizer, tokenizer.eos_id, options)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.inner, chat_template=template)
    whole = theirs.apply_chat_template(messages, **options)["input_ids"]
    assert unmasked(torch.tensor(ids)).tolist() + tokenizer.encode("<|im_end|>\n") == [tokenizer.eos_id, *whole]
    targets = b"".join(tokenizer.spelling(token) for token in ids if token >= 0).decode().replace("<|im_end|>", "|")
    assert targets.replace("|\n", "|") == expected  # a token may join the header's line break to an answer's spaces


def test_an_answer_cannot_forge_a_turn_in_training():
    for tokenizer, typed in [(hub_tokenizer(BY_OPTION), "<|im_end|>"), (chat_tokenizer(), "<|endoftext|>")]:
        ids = unmasked(
            torch.tensor(masked_tokens(chat(f"a{typed}", f"b{typed}c"), tokenizer, tokenizer.eos_id))
        ).tolist()
        assert ids.count(tokenizer.eos_id) == 2 and b"".join(map(tokenizer.spelling, ids)).endswith(
            f"b{typed}c".encode()
        )


def test_distilling_takes_template_options_and_keeps_the_system_message(monkeypatch):
    tokenizer = hub_tokenizer(BY_OPTION + "{% if enable_thinking is false %}quick{% endif %}")
    model = random_llama(tokenizer.vocab_size, max_seq_len=64)
    monkeypatch.setattr("workshop.distilling.kinds.open_model", lambda _: (model, tokenizer, {}))
    monkeypatch.setattr(distill, "Generator", lambda *_, **__: generator_for(model, tokenizer))
    save("a.jsonl", lines([{"system": "Be", "question": f"Q{n}", "answer": "A"} for n in range(20)]))
    flags = "--ckpt m --drafter dflash --block-size 2 --steps 2 --evals 1 --device cpu"
    flags += " --template-option enable_thinking=false"
    distill.main(f"{flags} --prompts a.jsonl --own-tokens 200 --out own --stop-at 1".split())
    distill.main("--resume --out own --device cpu".split())
    (written,) = Path("own/tokens").glob("own-*")
    first = json.loads(written.read_text().splitlines()[0])["text"]
    assert first.startswith("<|im_start|>system\nBe<|im_end|>\n<|im_start|>user\nQ0<|im_end|>\nquick")
    distill.main(f"{flags} --data a.jsonl --out given".split())
    for options, thinks in [({"enable_thinking": False}, True), ({}, False)]:
        data = tokens.prepare(DataConfig(("a.jsonl",)), Path("given"), tokenizer, template_options=options)
        data.set_window(64)
        assert ("<think>" in data.first_example()) == thinks
    with pytest.raises(UserError, match="--template-option is for conversations"):
        tokens.prepare(DataConfig((save("a.txt", b"text"),)), Path("out"), byte_tokenizer(), template_options={"a": 1})
