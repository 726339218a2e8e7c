"""Many requests in one pass: each gets what it would get alone, whatever else is running."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import evaluate
import generate
from config import UserError
from decoding.engine import Pass, TopK
from workshop.checking.toys import random_table, toy_tokenizer
from workshop.distilling.own_text import write_own_text
from workshop.evaluation import scoring
from workshop.runtime.batch import Order
from workshop.runtime.scheduler import MOST_TOKENS, Scheduler

from helpers.common import (
    ENGINES,
    ODD,
    block_network,
    byte_tokenizer,
    constant_table,
    generator_for,
    random_llama,
    random_model,
)

TOKENS = toy_tokenizer(*"abcdefg")
KEYS = ("ids", "text", "finish_reason", "rounds", "drafted", "accepted", "mode")
FUSED = [pytest.param({"engine": "fused", "quantize": kind}, marks=pytest.mark.slow) for kind in (None, "int8")]


def wide_llama(**changes):
    """Its heads fill whole vectors, as every real model's do."""
    return random_llama(8, max_seq_len=400, head_dim=32, **changes)


def essentials(meta):
    return {key: meta[key] for key in KEYS}


@pytest.mark.parametrize("engine", [{"engine": "torch"}, *FUSED])
@pytest.mark.parametrize("family", ["ours", "llama"])
def test_every_drafter_rule_and_control_gives_its_solo_run(family, engine):
    model = random_model(ODD, vocab_size=8, max_seq_len=400, n_mtp=2) if family == "ours" else wide_llama()
    generator = generator_for(model, TOKENS, **engine)
    generator.draft_models["block"] = block_network("dflash", model).for_decoding()
    ways = [
        {},
        {"draft": "other", "draft_length": 3, "verify": "block", "repetition_penalty": 1.3},
        {"draft": "ngram", "draft_length": 1, "stop": "ab"},
        {"draft": "block", "draft_length": 2, "temperature": 0, "logprobs": 2},
        {"spec": True, "verify": "match", "top_k": 3, "think_budget": 2, "think_start": "a", "think_end": "b"},
        {"max_new_tokens": 0},
        {"spec": True, "draft_length": 4, "top_k": 2},
    ]
    rng = np.random.default_rng(0)
    shared = rng.integers(1, 8, 20).tolist()
    prompts = [[1], shared, shared + [2, 3], rng.integers(1, 8, 300).tolist(), shared[:9] + [5]] * 3
    common = {"max_new_tokens": 12, "ignore_eos": True, "seed": 7}
    orders = [Order(prompt, i % 2, common | ways[i % len(ways)]) for i, prompt in enumerate(prompts)]
    alone = [generator.stream(order.prompt, order.sample, **order.options).finish() for order in orders]
    for parallel, step in [(4, 1), (15, -1)]:
        together = [completion.finish() for completion in generator.stream_many(orders[::step], parallel)][::step]
        assert list(map(essentials, together)) == list(map(essentials, alone))
        assert any(meta["cached_tokens"] for meta in together) == (parallel == 4)
        np.testing.assert_allclose(
            together[3]["logprobs"], alone[3]["logprobs"], atol=1e-4 * (not engine.get("quantize"))
        )


@pytest.mark.parametrize("engine", FUSED)
@pytest.mark.parametrize("family", ["ours", "llama"])
def test_on_the_fused_engine_logits_are_the_same_to_the_bit_however_passes_are_cut_or_shared(family, engine):
    sizes = {"max_seq_len": 400, "vocab_size": 8, "kv_rank": 32, "rope_dim": 16}
    model = random_model(ODD, **sizes) if family == "ours" else wide_llama(unrotated=(1,))
    fused = generator_for(model, TOKENS, **engine).target_engine
    texts = [np.random.default_rng(seed).integers(8, size=length).tolist() for seed, length in enumerate([300, 41, 9])]
    whole = [fused.step(text, fused.new_cache(len(text)), len(text), (0, 2)) for text in texts]
    caches = [fused.new_cache(len(text) + extra) for extra, text in enumerate(texts)]
    rng = np.random.default_rng(0)
    while unread := [i for i in rng.permutation(3) if caches[i].length < len(texts[i])]:
        parts = [texts[i][caches[i].length :][: rng.choice([1, 2, 5, 33])] for i in unread]
        passes = [Pass(part, caches[i], len(part), (0, 2)) for i, part in zip(unread, parts, strict=True)]
        for i, done, step in zip(unread, passes, fused.step_many(passes), strict=True):
            rows = slice(caches[i].length - len(done.tokens), caches[i].length)
            assert np.array_equal(step.logits, whole[i].logits[rows])
            assert np.array_equal(step.hidden, whole[i].hidden[:, rows])


@pytest.mark.slow
def test_the_fused_llama_narrows_a_shared_pass_only_if_all_agree_and_refuses_a_foreign_cache():
    fused = generator_for(wide_llama(), TOKENS, engine="fused").target_engine
    for tops, narrowed in [([TopK(2, 8)] * 2, True), ([TopK(2, 8), None], False)]:
        steps = fused.step_many([Pass([1, 2], fused.new_cache(2), 1, (), top) for top in tops])
        assert [isinstance(step.logits[0], tuple) for step in steps] == [narrowed] * 2
    with pytest.raises(UserError, match="its own new_cache"):
        fused.step([1], random_llama(8).new_cache(4), 1)


def test_requests_that_join_and_leave_at_any_time_under_any_bound():
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies

    @hypothesis.settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @hypothesis.given(
        st.lists(
            st.tuples(st.integers(1, 30), st.integers(0, 9), st.integers(0, 3), st.integers(0, 6)),
            min_size=1,
            max_size=6,
        ),
        st.integers(4, 12),
    )
    def check(requests, most_tokens):
        generator = generator_for(random_table(8, seed=0), TOKENS, random_table(8, seed=0, spread=1.5))
        scheduler, started = Scheduler(generator.target_engine, most_tokens), []
        honest = generator.target_engine.step_many

        def bounded(passes):
            assert sum(len(each.tokens) for each in passes) <= most_tokens
            return honest(passes)

        generator.target_engine.step_many = bounded
        for seed, (length, limit, drafts, wait) in enumerate(requests):
            options = {"max_new_tokens": limit, "seed": seed} | (
                {"draft": "other", "draft_length": drafts} if drafts else {}
            )
            scheduler.add(request := generator.request([1 + seed] * length, **options))
            started.append((request.completion, generator.stream([1 + seed] * length, **options)))
            for _ in range(wait):
                scheduler.step()
        for shared, alone in started:
            assert essentials(shared.finish()) == essentials(alone.finish())

    check()


def test_others_go_on_between_the_chunks_of_a_long_prompt_and_a_short_one_does_not_wait_for_it():
    generator = generator_for(random_table(8, seed=0, context=5000), TOKENS)
    scheduler = Scheduler(generator.target_engine)
    decoding, long, short = (
        generator.request(p, max_new_tokens=99, ignore_eos=True) for p in ([1], [2] * 4000, [3] * 9)
    )
    scheduler.add(decoding)
    scheduler.step()
    scheduler.add(long)
    scheduler.add(short)
    for passes in range(1, 21):
        scheduler.step()
        assert len(decoding.completion.ids) == 1 + passes
    assert len(short.completion.ids) >= 17 and not long.completion.ids and long.unread < 4000 - 19 * (MOST_TOKENS - 10)


@pytest.mark.parametrize("where", ["drafter", "pass", "prompt"])
def test_a_failing_request_harms_no_other(where):
    class Failing:
        def __init__(self, target, capacity):
            self.observe = self.propose = lambda *_: 1 / 0

    table = random_table(8, seed=0)
    honest = table.table
    table.table = lambda tokens: 1 / 0 if tokens[:2] == (7, 7) else honest(tokens)
    generator = generator_for(table, TOKENS)
    bad = {"drafter": Order([1, 2], 0, {"draft": Failing}), "pass": Order([7, 7], 0, {}), "prompt": Order([99], 0, {})}
    good = Order([1, 2, 3], 0, {"max_new_tokens": 9, "ignore_eos": True})
    completions = generator.stream_many([good, bad[where], good], parallel=3)
    assert next(completions).finish()["ids"] == generator.stream(good.prompt, **good.options).finish()["ids"]
    with pytest.raises((ZeroDivisionError, UserError)):
        next(completions).finish()


def test_one_call_takes_many_prompts():
    generator = generator_for(random_table(257, seed=0), byte_tokenizer())
    options = {"max_new_tokens": 5, "seed": 3, "draft": "ngram"}
    metas = generator.generate_many(["a", "bb", [1, 2]], **options)
    assert [meta["ids"] for meta in metas] == [
        generator.stream(p, **options).finish()["ids"] for p in ("a", "bb", [1, 2])
    ]
    assert generator.generate_many([]) == []
    for prompts, parallel in [("one prompt", 2), (["a"], 0)]:
        with pytest.raises(UserError):
            generator.generate_many(prompts, parallel)


def test_the_command_prints_the_same_in_the_same_order(small_checkpoint, capsys):
    flags = "--ckpt small.pt --engine torch --prompt a --prompt bcd --num-samples 3 --max-new-tokens 9 --draft-length 2"
    generate.main(flags.split())
    alone = capsys.readouterr().out
    generate.main([*flags.split(), "--parallel", "4"])
    assert capsys.readouterr().out == alone
    for flag in ("--compare", "--trace"):
        with pytest.raises(UserError, match="leave out --parallel"):
            generate.main([*flags.split(), "--parallel", "4", flag])


def test_evaluating_in_parallel_gives_the_same_answers_and_no_speed(small_checkpoint, capsys):
    turns = [["a", "b"], ["c" * 99], ["dd"], ["e", "f", "g"]]
    Path("mine.jsonl").write_text("".join(json.dumps({"turns": each}) + "\n" for each in turns))
    flags = "--ckpt small.pt --engine torch --benchmarks mine.jsonl --draft mtp ngram --max-new-tokens 5 --out".split()
    found = []
    for parallel in "13":
        evaluate.main([*flags, parallel, "--parallel", parallel])
        lines = map(json.loads, next(Path(parallel).glob("*-samples.jsonl")).read_text().splitlines())
        answers = {
            (line["index"], run): [turn["ids"] for turn in each]
            for line in lines
            for run, each in (line["runs"] or {}).items()
        }
        found.append((answers, json.loads(next(Path(parallel).glob("*-1.json")).read_text())["mine.jsonl"]))
    (answers, timed), (same, untimed) = found
    assert (
        answers == same and timed["avg_accept_length"] == untimed["avg_accept_length"] and untimed["num_too_long"] == 1
    )
    assert timed["speedup"] and not any(untimed[key] for key in ("speedup", "speedup_ci95", "throughput", "latency"))
    assert "speed-up" not in capsys.readouterr().out.splitlines()[-4]


def test_accuracy_has_wilsons_interval():
    assert scoring.share_interval(0.8, 50) == pytest.approx([0.670, 0.888], abs=1e-3)
    assert scoring.share_interval(1.0, 10) == pytest.approx([0.722, 1], abs=1e-3)


def test_distilling_writes_the_same_text_in_shared_passes(monkeypatch):
    generator, sizes = generator_for(wide_llama(), TOKENS), []
    write_own_text(generator, 150, 0, Path("alone.jsonl"), ["a", "bc"], limit=20)
    honest = generator.target_engine.step_many
    monkeypatch.setattr(generator.target_engine, "shares_passes", True)
    monkeypatch.setattr(
        generator.target_engine, "step_many", lambda passes: sizes.append(len(passes)) or honest(passes)
    )
    write_own_text(generator, 150, 0, Path("shared.jsonl"), ["a", "bc"], limit=20)
    assert Path("alone.jsonl").read_text() == Path("shared.jsonl").read_text() and max(sizes) == 8


# ---- Scoring given text ------------------------------------------------------------------------


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("new_tokens", [0, 4])
def test_a_prompts_log_probabilities_and_the_likeliest_tokens_are_the_models(new_tokens, engine):
    model = random_model(ODD, vocab_size=8, max_seq_len=300)
    prompt = np.random.default_rng(0).integers(8, size=300 - new_tokens).tolist()
    options = {"max_new_tokens": new_tokens, "ignore_eos": True, "draft_length": 2}
    generator = generator_for(model, TOKENS, engine=engine)
    meta = generator.stream(prompt, echo=True, logprobs=3, **options).finish()
    assert meta["prompt_ids"] == prompt and meta["prompt_logprobs"][0] is meta["prompt_top_logprobs"][0] is None
    tokens = torch.tensor(prompt + meta["ids"])
    expected = model(tokens[None, :-1])[0].log_softmax(-1)
    np.testing.assert_allclose(
        meta["prompt_logprobs"][1:] + meta["logprobs"], expected[range(299), tokens[1:]], atol=1e-4
    )
    top = np.array(meta["prompt_top_logprobs"][1:] + meta["top_logprobs"])
    np.testing.assert_allclose(top[..., 1], expected.topk(3).values, atol=1e-4)
    np.testing.assert_allclose(top[..., 1], expected.gather(1, torch.tensor(top[..., 0]).long()), atol=1e-4)
    assert meta["ids"] == generator.stream(prompt, **options).finish()["ids"]


def test_logprobs_takes_a_count_or_true_and_refuses_the_rest():
    generator = generator_for(constant_table([0.5, 0.3, 0.2, 0]), toy_tokenizer(*"abcd"))

    def meta(**options):
        return generator.stream([1], max_new_tokens=1, **options).finish()

    assert "top_logprobs" not in meta(logprobs=True) and "logprobs" not in meta()
    assert (
        meta(logprobs=1)["top_logprobs"] == meta(top_logprobs=1)["top_logprobs"] == [[(1, pytest.approx(np.log(0.5)))]]
    )
    for bad in (21, -1, 2.5, "5"):
        with pytest.raises(UserError, match="top_logprobs"):
            meta(logprobs=bad)


def test_scoring_a_long_prompt_holds_few_of_its_logits():
    tokenizer = toy_tokenizer(*(f"t{i}" for i in range(3999)))
    generator = generator_for(constant_table([1 / 3999] * 3999), tokenizer)
    generator.target_model.table = lambda _: np.zeros(4000, "f")
    generator.context = 2000
    tracemalloc.start()
    meta = generator.stream([1] * 2000, echo=True, max_new_tokens=0).finish()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(meta["prompt_logprobs"]) == 2000 and peak < 2000 * 4000 * 4 / 4
