"""check.py on rules and drafters that a student might write, and the ways of giving a rule."""

import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import check
import evaluate
import generate
from config import SampleConfig, SpecConfig, UserError
from decoding.interfaces import one_hot
from decoding.randomness import SharedNoise
from workshop.checking import picture, sampling, statistics
from workshop.checking.command import verdicts
from workshop.checking.proofs import check_drafter, check_rule
from workshop.checking.toys import random_table, toy_tokenizer
from workshop.checking.verdict import Budget

from helpers.common import (
    ODD,
    ROOT,
    block_network,
    byte_tokenizer,
    complete,
    constant_table,
    generator_for,
    random_llama,
    random_model,
)
from helpers.students import drafter_with, rule_with

pytestmark = pytest.mark.slow

CHAPTER_RULE = re.search(
    r"(?s)```python\n([^`]*def rule\(.*?)\n\n\n", (ROOT / "docs/5-exactness.md").read_text("utf-8")
)[1]


@pytest.fixture
def generator():
    return generator_for(random_model(ODD, vocab_size=257), byte_tokenizer())


# ---- Rules -------------------------------------------------------------------------------------


def one_number_for_all(drafts, q, p, rng, position):
    u = rng.uniform()
    return rule_with(keeps=lambda p, q, _: u < p / q)(drafts, q, p, rng, position)


def going_on_after_a_rejection(drafts, q, p, rng, position):
    kept = sum(rng.flip(p[i][draft] / q[i][draft]) for i, draft in enumerate(drafts))
    return kept, rng.choose(p[-1] if kept == len(drafts) else np.maximum(p[kept] - q[kept], 0) + 1e-300, 0)


def wrong_from_the_fourth_draft(drafts, q, p, rng, position):
    return generate.rejection_rule(drafts, [*q[:3], *(row / 2 for row in q[3:])], p, rng, position)


WRONG_RULES = {
    "correcting from p": rule_with(corrects=lambda p, q, draft, rng: rng.choose(p, 0)),
    "correcting from p without the draft": rule_with(
        corrects=lambda p, q, x, rng: rng.choose(p * (1 - one_hot(x, 3)), 0)
    ),
    "the residual the wrong way round": rule_with(corrects=lambda p, q, draft, rng: rng.choose(q - p, 0)),
    "the absolute difference": rule_with(corrects=lambda p, q, draft, rng: rng.choose(abs(p - q), 0)),
    "the residual's best token": rule_with(corrects=lambda p, q, draft, rng: int((p - q).argmax())),
    "keeping every draft": rule_with(keeps=lambda p, q, rng: True),
    "the ratio upside down": rule_with(keeps=lambda p, q, rng: rng.flip(q / p)),
    "no coin": rule_with(keeps=lambda p, q, rng: p >= q),
    "keeping with chance p": rule_with(keeps=lambda p, q, rng: rng.flip(p)),
    "an epsilon in the ratio": rule_with(keeps=lambda p, q, rng: rng.flip(p / (q + 1e-8))),
    "the extra token from the first row": rule_with(extra_row=0),
    "one random number for all drafts": one_number_for_all,
    "going on after a rejection": going_on_after_a_rejection,
    "wrong from the fourth draft": wrong_from_the_fourth_draft,
    "the lossy rule": "topp",
}


@pytest.mark.parametrize("name", WRONG_RULES)
def test_a_wrong_rule_fails(name, generator):
    verdict = check_rule(generator, SpecConfig(verify=WRONG_RULES[name]))
    assert verdict.status == "FAIL" and verdict.chapter == "docs/5-exactness.md"
    should, does = (line.partition("  0")[2] for line in verdict.example[-2:])
    assert should != does


def test_the_counter_example_is_the_smallest_and_true(generator):
    example = check_rule(generator, SpecConfig(verify=WRONG_RULES["keeping every draft"])).example
    assert "draft length 1" in example[0] and example[1] == "after the prompt [1]"
    for line, table in zip(example[2:], (random_table(3, seed=1), random_table(3, seed=2, spread=2.0)), strict=True):
        expected = torch.tensor(table.table((1,))).softmax(0).tolist()
        assert [float(word) for word in line.split()[-3:]] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "rule",
    [
        "block",
        rule_with(keeps=lambda p, q, rng: p >= q * rng.uniform()),
        lambda d, q, p, rng, at: (0, rng.choose(p[0], at)),
    ],
    ids=["block", "by a uniform number", "keeping nothing"],
)
def test_an_exact_rule_passes(rule, generator):
    assert check_rule(generator, SpecConfig(verify=rule)).status == "PASS"


@pytest.mark.parametrize(
    ("rule", "why"),
    [
        (rule_with(keeps=lambda p, q, rng: random.random() < p / q), "randomness or a memory of its own"),
        (rule_with(corrects=lambda p, q, draft, rng: random.choices(range(3), (p - q).clip(0))[0]), "of its own"),
        (rule_with(keeps=lambda p, q, rng: rng.uniform() - p / q < 0), "computes with rng.uniform"),
        (rule_with(keeps=lambda p, q, rng: np.log(rng.uniform()) < np.log(p / q)), "computes with rng.uniform"),
    ],
)
def test_a_rule_that_cannot_be_walked_is_inconclusive(rule, why, generator):
    random.seed(0)
    verdict = check_rule(generator, SpecConfig(verify=rule))
    assert verdict.status == "INCONCLUSIVE" and why in verdict.cause


def test_a_rule_may_be_an_entry_a_function_or_a_file(small_checkpoint, monkeypatch, capsys):
    Path("mine.py").write_text(CHAPTER_RULE)
    generator = generate.Generator.load("small.pt", engine="torch")
    monkeypatch.setitem(generate.RULES, "entry", generator.rule("mine.py"))
    request = {"prompt": "abc", "draft_length": 2, "max_new_tokens": 20, "ignore_eos": True}
    expected = generator.stream(**request, verify="mine.py").finish()["ids"]
    assert expected != generator.stream(**request).finish()["ids"]
    assert generator.stream(**request, verify=generate.RULES["entry"], trace=True).finish()["ids"] == expected
    flags = "--ckpt small.pt --engine torch --draft-length 2 --max-new-tokens 20 --ignore-eos --verify".split()
    for name in ("entry", "mine.py"):
        generate.main([*flags, name, "--prompt", "abc", "--json"])
        assert json.loads(capsys.readouterr().out)["ids"] == expected
    evaluate.main([*flags, "entry", "mine.py", "--num-samples", "1"])
    runs = json.loads(next(Path("results").glob("*-samples.jsonl")).read_text())["runs"]
    assert runs["mtp/entry"][0]["ids"] == runs["mtp/mine.py"][0]["ids"]


@pytest.mark.parametrize("script", [generate, evaluate, check])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "is not a file"),
        ("def my_rule(a, b, c, d, e): pass", "must define"),
        ("def rule(a): pass", "must define"),
    ],
)
def test_a_file_that_holds_no_rule_is_refused(script, source, message, small_checkpoint):
    if source:
        Path("mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        script.main("--ckpt small.pt --engine torch --verify mine.py".split())
    with pytest.raises(UserError, match="must be one of rejection, block, match, topp, or your own"):
        script.main("--ckpt missing.pt --verify mine".split())


@pytest.mark.parametrize("answer", [None, [1, 2, 3], (3, 1), (-1, 1), (0, 257), (0, 1.0)])
def test_a_rule_with_a_wrong_answer_gets_one_line(answer, generator):
    with pytest.raises(UserError, match="the rule returned .* but must return two integers"):
        complete(generator, [1, 2], draft_length=2, verify=lambda *_: answer)


# ---- Drafters ----------------------------------------------------------------------------------


def held_back_if_unlikely(q, rng):
    token = rng.choose(q, 0)
    return (token, q) if q[token] > 0.1 else None


ARGMAX = drafter_with(lambda q, rng: (q.argmax(), q))
LYING = {
    "it takes the argmax and reports a spread-out q": ARGMAX,
    "it draws at another temperature": drafter_with(lambda q, rng: (rng.choose(q**1.01, 0), q)),
    "it filters after reporting": drafter_with(lambda q, rng: (rng.choose(q * (q > q.min()), 0), q)),
    "it takes the better of two draws": drafter_with(lambda q, rng: (max(rng.choose(q, 0), rng.choose(q, 0)), q)),
    "it holds an unlikely draft back": drafter_with(held_back_if_unlikely),
    "it seeds its own draw": drafter_with(lambda q, rng: (np.random.default_rng(0).choice(len(q), p=q), q)),
}
TRUTHFUL = {
    "sampling": drafter_with(lambda q, rng: (rng.choose(q, 0), q)),
    "in float32 tensors": drafter_with(
        lambda q, rng: (torch.tensor(rng.choose(q.astype("f"), 0)), torch.tensor(q).float())
    ),
    "one-hot": drafter_with(lambda q, rng: (q.argmax(), one_hot(q.argmax(), len(q)))),
}


@pytest.mark.parametrize("name", LYING)
def test_a_drafter_that_lies_fails(name, generator):
    verdict = check_drafter(generator, SpecConfig(draft=LYING[name]))
    assert verdict.status == "FAIL" and verdict.example and verdict.chapter == "docs/6-drafters.md"


@pytest.mark.parametrize("name", [*TRUTHFUL, "ngram", "other"])
def test_a_truthful_drafter_passes_on_a_table(name, generator):
    verdict = check_drafter(generator, SpecConfig(draft=TRUTHFUL.get(name, name)))
    assert verdict.status == "PASS" and float(re.search(r"probability to (\S+)", verdict.figure)[1]) < 1e-12


@pytest.mark.parametrize("kind", ["dflash", "lora-inject", "dflash-published", "another tokenizer"])
def test_the_other_built_in_drafters_can_be_walked(kind, generator):
    if kind == "dflash-published":
        generator = generator_for(random_llama(257), byte_tokenizer())
    if kind == "another tokenizer":
        generator.launcher.other_tokenizers["other"] = toy_tokenizer("x")
    else:
        generator.draft_models["other"] = block_network(kind, generator.target_model)
    verdict = check_drafter(generator, SpecConfig(draft="other"))
    assert verdict.status == "PASS" and "keep their probability" in verdict.figure, verdict


@pytest.mark.parametrize(
    ("draft", "why"),
    [
        (lambda q, rng: (torch.multinomial(torch.tensor(q), 1).item(), q), "randomness or a memory of its own"),
        (lambda q, rng: None, "drafted nothing"),
        (lambda q, rng: (q.cumsum().searchsorted(rng.uniform()), q), "by one call of rng.choose"),
    ],
)
def test_a_drafter_that_cannot_be_walked_or_never_drafts_is_inconclusive(draft, why, generator):
    verdict = check_drafter(generator, SpecConfig(draft=drafter_with(draft)))
    assert verdict.status == "INCONCLUSIVE" and why in verdict.cause


@pytest.mark.parametrize("verify", ["rejection", "match"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q: q / 100, "sums to 0.01"),
        (lambda q: q * 5, "sums to 5"),
        (lambda q: q[:-1], r"has the shape \(256,\)"),
        (lambda q: q[None], "has the shape"),
        (lambda q: q * np.nan, "holds NaN"),
        (lambda q: np.log(q), "negative number"),
        (lambda q: one_hot(4, len(q)), "gives its own draft, token 3, no chance"),
        (lambda q: "likely", "yield an integer token and a vector"),
    ],
)
def test_a_q_that_is_no_distribution_gets_one_line_in_any_run(spoil, message, verify, generator):
    with pytest.raises(UserError, match=message) as error:
        complete(generator, [1, 2], draft=drafter_with(lambda q, rng: (3, spoil(q))), draft_length=1, verify=verify)
    assert "\n" not in str(error.value)


# ---- The whole ---------------------------------------------------------------------------------


def sampled(count=600, probabilities=(0.5, 0.3, 0.2, 0), prompt=(1,), **speculation):
    generator = generator_for(constant_table(probabilities), toy_tokenizer(*"abcd"), constant_table([0.2, 0.2, 0.6, 0]))
    cfg = SampleConfig(max_new_tokens=2, temperature=1, top_p=1)
    return sampling.draw_samples(
        generator, list(prompt), cfg, {"draft": "other", "draft_length": 1} | speculation, count
    )


def test_the_whole_passes_with_its_drafts_and_its_power():
    samples = sampled()
    assert samples.tally.judged == 600 and samples.tally.rejected == pytest.approx(0.4 * 600, abs=45)
    assert samples.verdict().status == "PASS" and re.search(r"would see 1\d% of", samples.verdict().figure)


@pytest.mark.parametrize("speculation", [{"verify": "topp"}, {"draft": ARGMAX}])
def test_the_whole_fails_the_lossy_rule_and_the_liar(speculation):
    assert sampled(**speculation).verdict().status == "FAIL"


def test_a_test_with_no_power_is_inconclusive_and_says_why(generator):
    spread_out = sampling.draw_samples(
        generator, [1, 2], SampleConfig(3, 9, 0, 1), {"draft_length": 1, "draft": ARGMAX}, 200
    )
    for samples, why in [
        (sampled(draft="ngram", verify="topp"), "nothing was drafted"),
        (sampled(probabilities=(0.2, 0.2, 0.6, 0)), "so few drafts were rejected"),
        (sampled(probabilities=(1, 0, 0, 0)), "one outcome is certain"),
        (sampled(count=100), "too few samples"),
        (spread_out, "no outcome is frequent"),
    ]:
        assert samples.verdict().status == "INCONCLUSIVE" and why in samples.verdict().cause


def test_false_alarms_are_as_rare_and_biases_as_visible_as_it_says():
    rng, total = np.random.default_rng(0), 800
    chances = np.array([0.3, 0.2, 0.1, 0.1, 0.05, 0.05, 0.05, 0.05, 0.04, 0.03, 0.02, 0.01])
    exact = {(token,): chance for token, chance in enumerate(chances)}

    def p_values(truth, runs):
        draws = rng.multinomial(total, truth, runs).tolist()
        return np.array(
            [statistics.chi_squared_p_value(Counter(dict(zip(exact, row, strict=True))), exact) for row in draws]
        )

    honest = p_values(chances, 10_000)
    assert (honest < statistics.ALPHA).sum() <= 5 and (honest < 0.01).mean() == pytest.approx(0.01, abs=0.004)
    moved = statistics.visible_bias(total, len(chances))
    hardest = chances * np.where(np.arange(12) < 2, 1 + 2 * moved, 1 - 2 * moved)  # spread over every bin
    assert 0.85 < (p_values(hardest, 500) < statistics.ALPHA).mean() < 0.97


def test_the_budget_ends_the_sampling_and_skips_what_it_cannot_pay_for(generator):
    assert sampling.draw_samples(generator, [1], SampleConfig(2), {}, 10**6, Budget(1e-9)).seen.total() == 1
    ((_, verdict),) = verdicts({"late": lambda: 1 / 0}, Budget(0))
    assert verdict.status == "INCONCLUSIVE" and "--seconds" in verdict.cause


def test_a_prompt_is_found_on_which_a_lookup_drafts():
    generator = generate.Generator.load("bundled", engine="torch", device="cpu")
    speculation, cfg = {"draft": "ngram", "draft_length": 2}, SampleConfig(max_new_tokens=3)
    prompt = sampling.telling_prompt(generator, generator.tokenizer.encode("Once", bos=True), cfg, speculation)
    assert sampling.draw_samples(generator, prompt, cfg, speculation, 20).tally.rejected


@pytest.mark.parametrize(("rule", "status"), [("rejection", "PASS"), (WRONG_RULES["keeping every draft"], "FAIL")])
def test_greedy_decoding_is_checked_by_its_text(rule, status, generator):
    speculation = {"draft_length": 2, "verify": rule}
    assert sampling.check_greedy(generator, [1, 2], SampleConfig(temperature=0), speculation).status == status


def test_noise_that_is_used_twice_is_seen_only_in_the_samples(monkeypatch):
    monkeypatch.setattr("workshop.runtime.generator.Randomness", SharedNoise)
    generator = generator_for(
        constant_table([1 / 3, 2 / 3, 0, 0]), toy_tokenizer(*"abcd"), constant_table([2 / 3, 1 / 3, 0, 0])
    )
    speculation = {"draft": "other", "draft_length": 3, "verify": "block"}
    assert sampling.draw_samples(generator, [1], SampleConfig(4, 1, 0, 1), speculation, 1500).verdict().status == "FAIL"


def test_the_command_passes_an_honest_model_and_the_chapters_rule(small_checkpoint, capsys):
    pytest.importorskip("matplotlib")
    Path("mine.py").write_text(CHAPTER_RULE)
    flags = "--ckpt small.pt --engine torch --verify mine.py --top-k 2 --samples 350 --seconds 999 --picture out/p.png"
    check.main([*flags.split(), "--max-new-tokens", "2"])
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    names = "repeating causality cache rollback absorption MTP engine rule drafter whole plain".split()
    assert rows == [["PASS", name] for name in names] and Path("out/p.png").stat().st_size
    page = (ROOT / "docs/checking.md").read_text("utf-8")
    assert all(f"`{name}`" in page for name in names)


def test_only_runs_the_rows_that_it_names(small_checkpoint, capsys):
    flags = "--ckpt small.pt --engine torch --draft ngram --only".split()
    check.main([*flags, "drafter", "repeating"])
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [
        ["PASS", "repeating"],
        ["PASS", "drafter"],
    ]
    with pytest.raises(UserError, match="--only draft names no row; .* rule, drafter, whole"):
        check.main([*flags, "draft"])


def test_the_picture_is_drawn_with_no_frequent_outcome(generator):
    pytest.importorskip("matplotlib")
    samples = sampling.draw_samples(generator, [1], SampleConfig(2, 1, 0, 1), {}, 100)
    picture.draw({"plain": samples}, Path("p.png"))
    assert Path("p.png").stat().st_size
