import csv
import gzip
import hashlib
import json
import os
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest
import torch

import evaluate
import generate
from config import EvalConfig, UserError
from dataio import checkpoint, synthetic
from dataio.bpe import train_tokenizer
from decoding.engine import TorchEngine
from workshop.evaluation import conditions, prompt_sets, race, report, scoring
from workshop.evaluation.command import note_unlike_stories
from workshop.evaluation.line_up import subject_for

from helpers.common import ROOT, byte_tokenizer, generator_for, random_llama, reciting


@pytest.fixture
def run(small_checkpoint):
    def run(flags, out="results"):
        evaluate.main(f"--ckpt small.pt --engine torch --max-new-tokens 8 --out {out} {flags}".split())
        return [json.loads(path.read_text()) for path in sorted(Path(out).glob("eval-*.json"))]

    return run


def write(name, *records):
    path, text = Path(name), "".join(json.dumps(record) + "\n" for record in records).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


def test_several_drafters_beside_plain_decoding(run, capsys):
    mtp, itself = run("--draft mtp small.pt --temperature 0 --block-size 4 --num-samples 3 --ignore-eos")
    assert (itself["model"], itself["block_size"], mtp["drafter"], mtp["complete"]) == ("small.pt", 4, "mtp", True)
    figures = itself["stories"]
    assert [figures[key] for key in ("avg_accept_length", "total_tokens", "num_samples", "num_verify_rounds")] == [
        4,
        24,
        3,
        6,
    ]
    assert figures["acceptance_by_position"] == [1, 1, 1] and figures["accept_length_histogram"] == {"4": 6}
    assert figures["identical_to_plain"] == mtp["stories"]["identical_to_plain"] == 1
    assert figures["speedup"] == pytest.approx(figures["plain"]["latency"] / figures["latency"])
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == ["drafter", "plain", "mtp", "small.pt"]
    assert len(list(Path("results").glob("*.png"))) == bool(find_spec("matplotlib"))


def test_figures_are_pooled_over_rounds():
    first = [{"ids": [0] * 6, "seconds": 1.0, "rounds": [(0, 3, 3), (4, 3, 3)]}]  # the end token cut the second short
    second = [{"ids": [0] * 3, "seconds": 2.0, "rounds": [(0, 3, 0), (1, 3, 1)]}]
    figures = scoring.figures([first, second], [first, first], greedy=True)
    assert figures["avg_accept_length"] == 9 / 4 and figures["accept_length_ci95"] == [1.5, 3]
    assert figures["acceptance_by_position"] == [3 / 4, 2 / 3, 1]
    assert figures["accept_length_histogram"] == {"1": 1, "2": 2, "4": 1}
    assert (figures["speedup"], figures["identical_to_plain"]) == (0.5, 0.5)


def test_the_three_benchmarks_from_local_files(run, capsys):
    write(
        "data/gsm8k/test.jsonl",
        {"question": "1+1?", "answer": "#### 123456789"},
        {"question": "x" * 99, "answer": "#### 1"},
    )
    write("data/mtbench/question.jsonl", {"turns": ["Hi", "Again"]})
    write("data/humaneval/HumanEval.jsonl.gz", {"task_id": "HumanEval/0", "prompt": "def f():\n"})
    (result,) = run("--benchmarks gsm8k mtbench humaneval --ignore-eos")
    assert [result["gsm8k"][key] for key in ("num_samples", "num_too_long", "accuracy")] == [1, 1, None]
    assert "1 prompt(s) did not fit" in capsys.readouterr().err
    assert (result["mtbench"]["num_samples"], result["mtbench"]["total_tokens"]) == (1, 16)
    sample = json.loads(next(Path("results").glob("*-humaneval.jsonl")).read_text())
    assert list(sample) == ["task_id", "completion"] and sample["task_id"] == "HumanEval/0"


def test_an_interruption_keeps_finished_samples(run, monkeypatch):
    honest, asked = race.answer, []

    def answer(*arguments):
        asked.extend(arguments[3])
        if asked == [0, 1, 2]:
            raise KeyboardInterrupt
        return honest(*arguments)

    monkeypatch.setattr(race, "answer", answer)
    with pytest.raises(KeyboardInterrupt):
        run("--num-samples 4")
    with open(next(Path("results").glob("unfinished-*")), "a") as file:
        file.write('{"key": ["sm')
    results = sorted(run("--num-samples 4"), key=lambda result: result["complete"])
    assert asked == [0, 1, 2, 2, 3]
    assert [(result["complete"], result["stories"]["num_samples"]) for result in results] == [(False, 2), (True, 4)]


def test_a_users_prompts():
    Path("mine.txt").write_bytes("雨\r\n\r\nrain \r\n".encode("utf-16"))
    write("mine.jsonl", {"prompt": "雨"}, "rain")
    for name in ("mine.txt", "mine.jsonl"):
        assert [question.turns for question in prompt_sets.load_questions(name, Path())] == [("雨",), ("rain",)]
    write("bad.jsonl", {"prompt": "a"}, {"body": "b"})
    with pytest.raises(UserError, match="bad.jsonl, line 2"):
        prompt_sets.load_questions("bad.jsonl", Path())


def test_prompts_can_be_spread_over_their_categories():
    write("mine.jsonl", *({"prompt": text, "category": text[0]} for text in ("a1", "a2", "a3", "b1", "c1", "c2")))
    questions = prompt_sets.spread(prompt_sets.load_questions("mine.jsonl", Path()))
    assert [question.turns[0] for question in questions] == ["a1", "b1", "c1", "a2", "c2", "a3"]


def test_downloads_are_checked_and_the_offline_error_says_what_to_do(monkeypatch, tmp_path):
    write("served/test.jsonl", {"question": "1+1?", "answer": "#### 2"})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        source = replace(prompt_sets.SOURCES["gsm8k"], url=f"http://127.0.0.1:{server.server_port}/test.jsonl")
        monkeypatch.setitem(prompt_sets.SOURCES, "gsm8k", source)
        with pytest.raises(UserError, match="checksum"):
            prompt_sets.load_questions("gsm8k", Path("data"))
        assert not Path("data").exists()
        checksum = hashlib.sha256(Path("served/test.jsonl").read_bytes()).hexdigest()
        monkeypatch.setitem(prompt_sets.SOURCES, "gsm8k", replace(source, sha256=checksum))
        prompt_sets.load_questions("gsm8k", Path("data"))
        server.shutdown()
    assert prompt_sets.load_questions("gsm8k", Path("data"))[0].reference == "#### 2"
    with pytest.raises(UserError, match=r"save http://\S+ as elsewhere.gsm8k.test.jsonl"):
        prompt_sets.load_questions("gsm8k", Path("elsewhere"))


@pytest.mark.parametrize(
    ("text", "reference", "right"),
    [("So $1,200.00.", "#### 1200", True), ("It is -3", "#### 3", False), ("Take 5-3", "#### 3", True),
     ("no idea", "#### 0", False), ("18\nQuestion: 7 cats", "9*2\n#### 18", True),
     (r"\boxed{12{,}400}", "#### 12400", True), (r"\boxed{\$12,\!400}", "#### 12400", True),
     (r"It is 12\,400.", "#### 12,400", True), (r"\boxed{42} eggs in 7 days", "#### 42", True),
     (r"\boxed{42} eggs in 7 days", "#### 7", False), (r"\boxed{1}, no: \boxed{\text{42 m}^{2}} in 7", "#### 42", True),
     (r"\boxed{\frac{1}{2}}", "#### 2", False), (r"\boxed{x}, from 7", "#### 7", False), ("It is .5", "#### 5", False),
     ("#### 42\nThat took 7 steps.", "#### 42", True), ("#### 1. Add\nWe get 42.", "#### 42", True),
     ("The answer is **42** eggs in 7 days.", "#### 42", True), ("The answer is 60 * 7 = 420.", "#### 420", True),
     ("She has \N{MINUS SIGN}$3.", "#### -3", True), (r"<think>\boxed{7}</think>It is 42.", "#### 42", True),
     ("<think>It may be 42", "#### 42", False), ("maybe 42</think>I cannot say.", "#### 42", False)],
)  # fmt: skip
def test_gsm8k_marking(text, reference, right):
    assert scoring.is_correct(text, reference) == right


@pytest.mark.parametrize(
    ("opening", "text", "accuracy"), [("<think>", " 7.", 0), ("", " 7.", 1), ("<think>", "</think>7", 1)]
)
def test_reasoning_that_the_template_opened_is_no_answer_until_it_is_closed(opening, text, accuracy):
    tokenizer = train_tokenizer([], 257)
    tokenizer.chat_template = "{{ messages[-1].content }}" + opening
    ids = tokenizer.encode_chat([{"role": "user", "content": "3 + 4?"}])
    generator = generator_for(reciting([*tokenizer.encode(text), 0], 257, len(ids)), tokenizer)
    turn = race.timed_turn(generator, ids, 0, {"temperature": 0})
    assert turn["text"] == text
    assert scoring.accuracy([[turn]], ["#### 7"], ("<think>", " Time is up.</think>")) == accuracy


def test_code_completions():
    assert scoring.code_completion("    return 1\n\ndef other():", chat=False) == "    return 1\n"
    assert (
        scoring.code_completion("Sure:\n```python\ndef f():\n    return 1\n```\nDone", chat=True)
        == "\ndef f():\n    return 1\n"
    )


def test_the_second_turn_follows_the_first_answer():
    request = prompt_sets.request_for("mtbench", ("a", "b"), ["A"], chat=True)
    assert [(message["role"], message["content"]) for message in request] == [
        ("user", "a"),
        ("assistant", "A"),
        ("user", "b"),
    ]


def block(code, language="python"):
    return f"```{language}\n{code}```\n"


FUNCTION, DRAFT = "def f(x):\n    return 1\n", "def f(x):\n    pass\n"


@pytest.mark.parametrize(
    "text",
    [f"<think>{block(DRAFT)}</think>{block(FUNCTION)}", f"{block(DRAFT)}</think>{FUNCTION}",
     block(DRAFT) + "Mended:\n" + block(FUNCTION), block("pip install f\n", "sh") + block(FUNCTION),
     block(FUNCTION) + block("def test():\n    assert f(2)\n"), block("  def f(x):\n      return 1\n  ", "python "),
     block(FUNCTION) + block("def helper():\n    pass\n")],
)  # fmt: skip
def test_the_function_is_found_among_other_code(text):
    assert scoring.code_completion(text, True, "def helper():\n    pass\n\ndef f(x):\n") == "\n" + FUNCTION


def test_what_a_model_says_is_marked(monkeypatch):
    def say(text, flags):
        tokenizer = byte_tokenizer()
        script = tokenizer.encode(text) + [tokenizer.eos_id]
        generator = generator_for(reciting(script, 257, n_prompt=1), tokenizer)
        monkeypatch.setattr(evaluate.Generator, "load", lambda *_, **__: generator)
        monkeypatch.setattr(race, "tokenise_prompt", lambda *_: [1])
        monkeypatch.setattr(report, "chart", lambda *_: None)
        evaluate.main(flags.split())

    write("data/gsm8k/test.jsonl", *({"question": "?", "answer": f"#### {n}"} for n in (42, 7, 42, 42)))
    say(r"\boxed{42} in 7", "--benchmarks gsm8k --out maths")
    figures = json.loads(next(Path("maths").glob("*.json")).read_text())["gsm8k"]
    assert figures["accuracy"] == figures["plain"]["accuracy"] == 0.75
    wrong = [*byte_tokenizer().encode("7"), byte_tokenizer().eos_id]  # from a lossy rule, so that the two differ
    monkeypatch.setitem(generate.RULES, "topp", lambda drafts, q, p, rng, position: (0, wrong[position - 1]))
    say("42", "--benchmarks gsm8k --verify topp --out lossy")
    figures = json.loads(next(Path("lossy").glob("*.json")).read_text())["gsm8k"]
    assert (figures["accuracy"], figures["plain"]["accuracy"]) == (0.25, 0.75)
    write("data/humaneval/test.jsonl", {"task_id": "0", "prompt": "def f(x):\n"})
    say(block("f(1)\n") + block(FUNCTION), "--benchmarks humaneval --chat --out code")
    assert json.loads(next(Path("code").glob("*-humaneval.jsonl")).read_text())["completion"] == "\n" + FUNCTION


def test_a_sweep_gives_what_its_points_give_alone(run, capsys, monkeypatch):
    monkeypatch.setattr(report, "chart", lambda *_: None)
    flags = "--draft mtp small.pt --num-samples 2 --ignore-eos --temperature {} --block-size {}"
    results = run(flags.format("0 1.5", "2 4"))
    found = {(r["drafter"], r["settings"]["temperature"], r["block_size"]): r["stories"] for r in results}
    lengths = {point[1:]: figures["avg_accept_length"] for point, figures in found.items() if point[0] == "small.pt"}
    assert lengths == {(0, 2): 2, (0, 4): 4, (1.5, 2): 2, (1.5, 4): 4}
    assert [line.split()[2:5] for line in capsys.readouterr().out.splitlines()[5:8]] == [
        ["small.pt", "0", "4"],
        ["plain", "1.5", "-"],
        ["mtp", "1.5", "2"],
    ]
    alone = run(flags.format(1.5, 4), out="alone")[0]["stories"]["acceptance_by_position"]
    assert alone == found["mtp", 1.5, 4]["acceptance_by_position"] != found["mtp", 0, 4]["acceptance_by_position"]
    assert EvalConfig(block_size=4).block_size == 4


def test_a_sweep_of_lengths_and_rules_gives_one_csv_and_what_its_points_give_alone(run, capsys):
    shutil.copy("small.pt", "=1+1.pt")
    flags = "--draft mtp =1+1.pt --num-samples 2 --ignore-eos --temperature 1.5 --draft-length {} --verify {}"
    assert len(run(flags.format("1 3 auto 3", "rejection block"))) == 12
    assert capsys.readouterr().out.splitlines()[-1].split()[2:5] == ["=1+1.pt", "auto", "block"]
    (file,) = Path("results").glob("*.csv")
    lines = list(csv.DictReader(file.read_text("utf-8").splitlines()))
    points = {(line["drafter"], line["draft_length"], line["verify"]): line for line in lines}
    assert list(points) == list(product(["mtp", "'=1+1.pt"], ["1", "3", "auto"], ["rejection", "block"]))
    assert [points["'=1+1.pt", length, "block"]["avg_accept_length"] for length in "13"] == ["2.0", "4.0"]
    for length, rule in [("3", "block"), ("1", "rejection")]:
        alone = run(flags.format(length, rule), out=rule)[0]["stories"]
        assert float(points["mtp", length, rule]["avg_accept_length"]) == alone["avg_accept_length"]
    runs = json.loads(next(Path("results").glob("*-samples.jsonl")).read_text().splitlines()[0])["runs"]
    assert runs["mtp@4/block"][0]["ids"] != runs["mtp@4/rejection"][0]["ids"]
    page = (ROOT / "docs/evaluation.md").read_text("utf-8")
    assert not [column for column in lines[0] if f"`{column}`" not in page]


@pytest.mark.parametrize("flags", ["--draft-length 2 65", "--verify block lossy", "--draft-length 2 --block-size 3"])
def test_a_bad_value_in_a_sweep_is_refused(flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        evaluate.main(flags.split())


def test_it_says_when_the_stories_are_unlike_what_the_model_learnt(run, capsys):
    run("--num-samples 1 --max-new-tokens 0")
    assert "built-in story openings, but small.pt was trained on nothing" in capsys.readouterr().err
    Path("mine.txt").write_text("a\n")
    run("--num-samples 1 --max-new-tokens 0 --benchmarks mine.txt", out="mine")
    for trained_on in (checkpoint.read("bundled")["trained_on"], synthetic.DESCRIPTION):
        note_unlike_stories("model", trained_on)
    assert "story openings" not in capsys.readouterr().err


def test_categories_samples_and_conditions(run, capsys):
    write("mine.jsonl", *({"prompt": text, "category": text[0]} for text in ("a1", "a2", "b1", "b" * 99)))
    run("--benchmarks mine.jsonl --num-samples 2 --max-new-tokens 0", out="first")
    assert "cover 1 of its 2 categories; use --spread" in capsys.readouterr().err
    (result,) = run("--benchmarks mine.jsonl --spread --ignore-eos")
    counts = {
        name: (part["total_tokens"], part["num_too_long"]) for name, part in result["mine.jsonl"]["categories"].items()
    }
    assert counts == {"a": (16, 0), "b": (8, 1)} and "mine.jsonl: b" in capsys.readouterr().out
    settings = result["settings"]
    assert (settings["versions"]["torch"], settings["threads"]) == (torch.__version__, torch.get_num_threads())
    assert settings["precision"] == settings["draft_precision"] == "float32"

    line = json.loads(next(Path("results").glob("*-samples.jsonl")).read_text().splitlines()[1])
    (turn,) = line["runs"]["mtp"]
    assert (line["category"], line["index"], turn["prompt"], turn["drafter"]) == ("b", 1, "b1", "mtp")
    unwatched = generate.Generator.load("small.pt", engine="torch")
    meta = unwatched.stream("b1", 1, draft_length=4, max_new_tokens=8, ignore_eos=True).finish()
    assert (turn["ids"], sum(turn["drafted"]), sum(turn["accepted"])) == (
        meta["ids"],
        meta["drafted"],
        meta["accepted"],
    )
    page = (ROOT / "docs/evaluation.md").read_text("utf-8")
    assert not [key for key in (*line, *turn, *result["mine.jsonl"]) if f"`{key}`" not in page]


def test_time_goes_to_the_part_that_spent_it(small_checkpoint, monkeypatch):
    """On a clock that only the steps move: the target takes 10 s for each token, and the draft model 1 s."""
    generator, now, step = generate.Generator.load("small.pt", engine="torch"), [0], TorchEngine.step

    def slow_step(self, tokens, *args, **kwargs):
        now[0] += len(tokens) * (10 if self is generator.target_engine else 1)
        return step(self, tokens, *args, **kwargs)

    monkeypatch.setattr(TorchEngine, "step", slow_step)
    monkeypatch.setattr("workshop.runtime.record.perf_counter", lambda: now[0])
    monkeypatch.setattr("workshop.runtime.completion.time.perf_counter", lambda: now[0])
    options = {"max_new_tokens": 9, "ignore_eos": True}
    ours, plain = (
        [[race.timed_turn(generator, [5] * 20, 0, options | extra)]]
        for extra in ({"draft": "small.pt", "draft_length": 2}, {})
    )
    figures = scoring.figures(ours, plain, greedy=False)
    assert (figures["first_token_ms"], figures["plain"]["first_token_ms"]) == (220_000 + 21_000, 200_000)
    assert figures["round_ms"] == {"draft": 3000, "verify": 30_000, "rest": 0}
    assert (figures["decode_throughput"], figures["plain"]["decode_throughput"]) == (3 / 33, 1 / 10)


def test_the_chart(monkeypatch):
    drawn = []
    monkeypatch.setattr(pytest.importorskip("matplotlib.figure").Figure, "savefig", lambda f, *_, **__: drawn.append(f))
    samples = [[{"ids": [0] * 60, "seconds": s, "rounds": [(0, 3, 3)] + [(4, 3, 1)] * 20}] for s in (1.0, 2.0)]
    figures = scoring.figures(samples, samples[::-1], greedy=False)
    assert figures["rounds_by_position"] == [42, 42, 2] and figures["speedup_ci95"] == [0.5, 2]
    rows = [("model", name, "stories", figures) for name in ("_$^$", "\x1b\udce9雨")]
    report.chart(rows, Path("chart.png"))
    drawn[0].draw_without_rendering()
    assert [text.get_text() for text in drawn[0].legends[0].texts] == [r"1. _\$^\$", r"2. \x1b\udce9\u96e8"]
    _, speedup, position, _ = drawn[0].axes
    assert list(speedup.lines[0].get_ydata()) == [0.5, 2] and len(position.lines[-1].get_ydata()) == 2
    assert r"\x1b\udce9雨" in report.table(rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--block-size 4 16", "--block-size 16 .* lower it to 4"), ("--draft-length 15", "lower --draft-length"),
     ("--block-size 3 1", "--block-size is 1"), ("--temperature 1 -1", "--temperature is -1")],
)  # fmt: skip
def test_errors_name_the_flag_that_was_given(flags, message):
    files = ROOT / "tests/released/457bbc8"
    with pytest.raises(UserError, match=message):
        evaluate.main(
            ["--ckpt", str(files / "model.pt"), "--draft", str(files / "dflash.pt"), "--engine=torch", *flags.split()]
        )
    assert not list(Path().glob("results/*"))


def test_the_first_example_works_beside_a_trained_model(small_checkpoint, capsys):
    Path("checkpoints").mkdir()
    shutil.copy(small_checkpoint, "checkpoints/best.pt")
    example = (ROOT / "docs/evaluation.md").read_text("utf-8").split("python evaluate.py ")[1]
    evaluate.main(f"{example} --engine torch --num-samples 1 --max-new-tokens 0".split())
    assert "dflash" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("drafter", "flags", "journal"),
    [("mtp", "--temperature 0 --block-size 3", "ee5b350cb08f"), ("dflash.pt", "", "ef0c0e8bc3e1")],
)
def test_a_run_that_the_released_version_began_carries_on(drafter, flags, journal):
    """Commit 457bbc8 gave its journals these names, for the same commands and files."""
    for name in ("model.pt", "dflash.pt"):
        os.utime(shutil.copy(ROOT / "tests/released/457bbc8" / name, name), (1e9, 1e9))
    turn = {"text": "oaa", "ids": [79, 65, 65], "seconds": 1000.0, "finish_reason": "length", "rounds": []}
    runs = {"": [turn], drafter: [turn | {"rounds": [[0, 2, 2]]}]}
    write(f"results/unfinished-{journal}.jsonl", {"key": ["model.pt", "stories", 0], "runs": runs})
    evaluate.main(
        f"--ckpt model.pt --engine torch --max-new-tokens 3 --num-samples 2 --draft {drafter} {flags}".split()
    )
    figures = json.loads(next(Path("results").glob("*.json")).read_text())["stories"]
    assert figures["num_samples"] == 2 and figures["latency"] > 1000 and not list(Path("results").glob("unfinished-*"))


@pytest.mark.slow
@pytest.mark.parametrize(("as_stored", "expected"), [(False, "int8"), (True, "bfloat16")])
def test_the_draft_models_rounding_is_recorded_and_can_be_turned_off(as_stored, expected, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(
        "workshop.runtime.generator.open_model", lambda *_, **__: (random_llama(257), byte_tokenizer(), {})
    )
    monkeypatch.setattr("workshop.engines.launcher.read_draft_model", lambda *_: (random_llama(257), None))
    generator = generate.Generator.load(engine="fused", device="cpu", draft_as_stored=as_stored)
    subject = subject_for("target", generator, EvalConfig(draft=("itself",)))
    assert subject.precisions == {"itself": expected}
    assert conditions.precision(generator.target_engine) == "bfloat16"
    p, q = (
        e.step([1, 2], e.new_cache(4), 1).logits[0] for e in (generator.target_engine, generator.draft_models["itself"])
    )
    assert (p == q).all() == as_stored


def test_a_record_needs_a_question_but_no_answer(capsys):
    write("pairs.jsonl", {"instruction": "", "output": "a"}, {"instruction": "b", "output": ""})
    assert [question.turns for question in prompt_sets.load_questions("pairs.jsonl", Path())] == [("b",)]
    assert "skipped 1 conversation" in capsys.readouterr().err


def test_template_options_reach_the_prompts_and_the_results(run):
    with pytest.raises(UserError, match="--template-option needs"):
        run("--template-option wordy=true")
    template = "{{ messages[0].content }}{% if wordy %}{{ 'x' * 99 }}{% endif %}"
    torch.save(torch.load("small.pt") | {"chat_template": template}, "small.pt")
    for wordy in (False, True):  # the long prompt does not fit the context
        (result,) = run(f"--num-samples 1 --template-option wordy={wordy}", out=str(wordy))
        assert (result["settings"]["template_options"], result["stories"]["num_too_long"]) == ({"wordy": wordy}, wordy)
