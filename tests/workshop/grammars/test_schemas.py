"""Every finished answer satisfies its schema, and a schema for which that cannot be promised is refused by name."""

import json
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("llguidance")
jsonschema = pytest.importorskip("jsonschema")
pytest.importorskip("hypothesis")

from hypothesis import given, settings
from hypothesis import strategies as st

import check
import evaluate
import generate
from config import SampleConfig, UserError
from workshop.checking.sampling import draw_samples
from workshop.checking.toys import TableModel, random_table, toy_tokenizer
from workshop.grammars.compiling import json_grammar, regex_grammar
from workshop.grammars.schemas import EXACT, MOST_LEVELS, MOST_REFERRING, read_schema

from helpers.common import EOS, UNFILTERED, byte_tokenizer, complete, generator_for

BYTES = byte_tokenizer()
# Writes random bytes, with a liking for those that close a string, a list or an object.
BABBLER = generator_for(TableModel(lambda _: 3.0 * np.isin(range(257), BYTES.encode('",]}')), 257, 1024), BYTES)
PET = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "dog", "小猫"]}, "age": {"type": "integer", "minimum": 0, "maximum": 20}},
    "required": ["animal", "age"],
    "additionalProperties": False,
}

NAMES = st.sampled_from(["a", "a/b", "$ref", "minProperties", "é\n", '"'])
SCHEMAS = st.recursive(
    st.sampled_from([{"type": "null"}, {"type": "string", "maxLength": 3}, {"enum": [1.5, "\\", {"$ref": "x"}]}, PET])
    | st.builds(
        lambda low, span: {"type": "integer", "minimum": low, "maximum": low + span},
        st.integers(-999, 999),
        st.integers(0, 99),
    ),
    lambda inner: (
        st.builds(lambda items: {"type": "array", "items": items, "minItems": 1, "maxItems": 2}, inner)
        | st.builds(lambda options: {"anyOf": options}, st.lists(inner, min_size=1, max_size=2))
        | st.builds(
            lambda named: {
                "type": "object",
                "properties": named,
                "required": list(named)[:1],
                "additionalProperties": False,
            },
            st.dictionaries(NAMES, inner, max_size=2),
        )
    ),
    max_leaves=4,
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(SCHEMAS, st.booleans())
def test_a_random_writers_answer_satisfies_any_schema(schema, spec):
    meta = complete(BABBLER, json_schema=schema, spec=spec, max_new_tokens=1000)
    assert meta["finish_reason"] == "eos"
    jsonschema.validate(json.loads(meta["text"]), schema)


def nested(levels):
    return {"type": "null"} if levels == 1 else {"items": nested(levels - 1)}


def chain(links):
    steps = {str(i): {"properties": {"a": {"$ref": f"#/$defs/{i + 1}"}}} for i in range(links)}
    return {"$defs": steps | {str(links): {}}, "$ref": "#/$defs/0"}


REFUSED = {
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "oneOf": {"oneOf": [{"type": "integer"}, {"type": "number"}], "x-guidance": {"coerce_one_of": True}},
    '"not"': {"not": {"type": "null"}, "x-guidance": {"lenient": True}},
    "format: colour": {"type": "string", "format": "colour"},
    "/nothing": {"$ref": "#/nothing"},
    "no text": {"$ref": "#"},
    "Unsatisfiable": {"type": "integer", "minimum": 2, "maximum": 1},
    "no value": False,
    "JSON object": [1],
    "not JSON": {"const": float("nan")},
    "characters": {"description": "x" * 100_000},
    "nested": nested(MOST_LEVELS + 1),
    "hold a $ref": chain(MOST_REFERRING // 2 + 1),
    # llguidance would take these, and allow a value that jsonschema refuses.
    "minProperties": {"properties": {"a": {"minProperties": 2, "required": ["b", "b"]}}},
    "multipleOf": {"items": [{"multipleOf": 0.1}]},
    "enum is beyond": {"enum": [[2**63 + 1]]},
    "minimum is beyond": {"type": "integer", "minimum": 2**60 + 1},
    "negates": {"type": "string", "pattern": r"^[^-\w]$"},
    "draft-03": {"$schema": "http://json-schema.org/draft-03/schema#", "divisibleBy": 7},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_schema_that_cannot_be_enforced_is_refused_in_one_line(cause):
    with pytest.raises(UserError, match=re.escape(cause)) as refusal:
        BABBLER.stream([EOS], json_schema=REFUSED[cause])
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) < 200


def test_schemas_at_the_limits_compile_in_other_threads():
    with ThreadPoolExecutor(2) as pool:
        grammars = pool.map(json_grammar, [BYTES] * 2, [nested(MOST_LEVELS), chain(MOST_REFERRING // 2 - 1)])
    for grammar in grammars:
        assert complete(BABBLER, grammar=grammar, max_new_tokens=1)["tokens"] == 1


def test_nothing_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema"
        for schema in [{"properties": {"a": {"$ref": url}}}, {"$schema": url}]:
            with pytest.raises(UserError, match=re.escape(url)):
                json_grammar(BYTES, schema)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_range_of_a_64_bit_integer_is_narrowed_and_the_users_schema_left_alone():
    schema = {"type": "integer", "minimum": EXACT, "maximum": 2**63 - 1}
    assert complete(BABBLER, json_schema=schema, ignore_eos=True)["text"] == str(EXACT)
    assert schema["maximum"] == 2**63 - 1


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "unclosed"),
        (r"(?=a)", "look-around"),
        ("", "some text"),
        ("a" * 10_001, "10,000"),
        ("a\\", "lone backslash"),
        ("\udcff", "not UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_pattern_is_refused(pattern, cause):
    with pytest.raises(UserError, match=cause):
        regex_grammar(BYTES, pattern)


@pytest.mark.parametrize("pattern", [r"^a/b\/\\$", r"\d{2}\n[é-ü]", "a\nb|/ x", r"(?i)yes|no"])
def test_an_answer_matches_the_whole_pattern(pattern):
    assert re.fullmatch(pattern, complete(BABBLER, regex=pattern)["text"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schemas_file_reads_as_people_save_it(tmp_path, encoding):
    path = tmp_path / "pet.json"
    path.write_text(json.dumps(PET, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert read_schema(path) == PET


def test_a_schemas_file_may_be_named_from_the_home_folder(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "pet.json").write_text(json.dumps(PET))
    assert read_schema("~/pet.json") == PET


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ("null", "JSON object"),
        ("[" * 99_999, "nested"),
        (" " * 1_000_001, "too large"),
        ('{"name": "pet", "strict": true, "schema": {}}', 'under "schema"'),
        ('{"name": "feed", "parameters": {}}', 'under "parameters"'),
    ],
    ids=range(6),
)
def test_a_bad_file_is_refused_before_the_model_is_loaded(tmp_path, text, cause):
    (tmp_path / "schema.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        generate.main(["--ckpt", "absent.pt", "--json-schema", str(tmp_path / "schema.json")])


def test_options_that_do_not_go_together_are_refused():
    for options, cause in [
        ({"json_schema": {}, "regex": "a"}, "not both"),
        ({"grammar": regex_grammar(BYTES, "a"), "regex": "a"}, "one of"),
        ({"json_schema": json.dumps(PET)}, "name of a file"),
        ({"json_schema": {"name": "pet", "schema": PET}}, 'under "schema"'),
        ({"regex": "a", "think_budget": 1, "think_end": "</think>So"}, "--think-end"),
    ]:
        with pytest.raises(UserError, match=cause):
            BABBLER.stream([EOS], **options)
    for flag in ("--regex", "--json-schema", "--prediction"):
        with pytest.raises(UserError, match=flag):
            evaluate.main([flag, "a"])


def test_the_trace_shows_no_token_after_the_end(capsys):
    prompt = [EOS, *BYTES.encode("ab"), EOS]  # so that the lookup drafts the end
    BABBLER.stream(prompt, regex="ab", trace=True, draft="ngram", draft_length=4).finish()
    assert capsys.readouterr().err.endswith("  that token ends the text\n")


def test_without_llguidance_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    for options in [{"regex": "unseen"}, {"json_schema": {"const": "unseen"}}]:
        with pytest.raises(UserError, match=r"\.\[grammar\]"):
            BABBLER.stream([EOS], **options)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--spec --parallel 2 --num-samples 2", "--trace", "--compare"])
def test_the_command_holds_the_bundled_model_to_a_schema(tmp_path, capsys, monkeypatch, flags):
    monkeypatch.setattr("workshop.terminal.compare.MOST_RUNS", 1)
    (tmp_path / "pet.json").write_text(json.dumps(PET))
    generate.main([*f"--ckpt bundled --engine torch --json {flags} --json-schema".split(), str(tmp_path / "pet.json")])
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert answers[-1]["accepted"]
    for answer in answers:
        jsonschema.validate(json.loads(answer["text"]), PET)


@pytest.mark.slow
def test_check_py_decodes_under_the_grammar(capsys):
    check.main("--ckpt bundled --engine torch --only whole --temperature 0 --json --regex [a-z]{20}".split())
    verdict = json.loads(capsys.readouterr().out)
    assert verdict["status"] == "PASS" and int(verdict["figure"].split()[0]) <= 21


@pytest.mark.slow
def test_check_pys_samples_are_held_to_the_masked_probabilities():
    tokenizer = toy_tokenizer("a", "b", "ab")
    generator = generator_for(random_table(4, seed=1), tokenizer, random_table(4, seed=2))
    sampling = SampleConfig(max_new_tokens=4, ignore_eos=True, **UNFILTERED)
    grammar = regex_grammar(tokenizer, "ab[ab]")
    samples = draw_samples(generator, [1], sampling, {"draft": "other", "draft_length": 2}, 400, grammar=grammar)
    assert samples.verdict().status == "PASS"
    assert {tokenizer.decode(tokens) for tokens in [*samples.seen, *samples.finished]} == {"aba", "abb"}
