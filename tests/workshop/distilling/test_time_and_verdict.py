"""distill.py beside a real model: keeping to --minutes, the cheaper loss, and saying whether the drafter pays."""

import json
import re
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import distill
from dataio import checkpoint
from decoding.engine import TorchEngine
from workshop.distilling import block_loss, verdict
from workshop.distilling.block_loss import BlockLoss
from workshop.distilling.time_limit import time_to_write
from workshop.engines import launcher

from helpers.common import ODD, block_network, byte_tokenizer, random_llama, random_model

USUAL = "--ckpt small.pt --drafter dflash --block-size 4 --prompts prompts.txt --device cpu --out run"


@pytest.fixture
def clock(monkeypatch):
    """A token takes the model a tenth of a second, and a look at the clock a little, whatever the machine is doing."""
    clock = SimpleNamespace(now=0.0)
    looks = count()
    model = random_model(ODD, vocab_size=257, max_seq_len=24)
    checkpoint.write(checkpoint.pack(model, byte_tokenizer(), "Hi", "nothing"), Path("small.pt"))
    Path("prompts.txt").write_text("a\nb\n")
    forward = type(model).forward_trunk

    def slowly(self, tokens, *more, **named):
        clock.now += 0.1 * tokens.numel()
        return forward(self, tokens, *more, **named)

    monkeypatch.setattr(type(model), "forward_trunk", slowly)
    monkeypatch.setattr(launcher, "has_numba", lambda: False)  # the kernels would not move this clock
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now + 1e-6 * next(looks))
    return clock


def written():
    (file,) = Path("run/tokens").glob("own-*")
    return sum(json.loads(line)["tokens"] for line in file.read_text().splitlines())


@pytest.mark.slow
def test_minutes_bound_the_whole_command(clock, capsys):
    distill.main(f"{USUAL} --minutes 5".split())
    assert 0.8 * 300 < clock.now < 300
    assert 500 < written() < 1000
    said = capsys.readouterr().err
    assert said.index("step ") < said.index("--draft ngram reaches")


@pytest.mark.parametrize(("width", "minutes"), [(0, 3), (576, 3), (2048, 5)])
def test_a_wide_head_gets_more_of_the_time_for_its_text(clock, width, minutes):
    start = SimpleNamespace(last=None, began=0, flags=SimpleNamespace(values={}))
    with time_to_write(start, 10, width) as deadline:
        assert deadline == pytest.approx(60 * minutes, abs=1)


@pytest.mark.slow
def test_a_long_run_keeps_only_a_few_minutes_for_its_ending(clock):
    distill.main(f"{USUAL} --minutes 600 --own-tokens 200 --stop-at 1".split())
    assert checkpoint.read_any("run/last.pt")["training"]["task"]["reserved_seconds"] == pytest.approx(300, abs=30)


@pytest.mark.slow
def test_a_run_that_was_bound_by_the_clock_resumes_on_the_text_that_it_had(clock):
    distill.main(f"{USUAL} --minutes 5 --stop-at 3".split())
    before = written()
    next(Path("run/tokens").glob("own-*")).unlink()
    distill.main("--resume --out run --device cpu --stop-at 5".split())
    assert written() == before
    assert checkpoint.read_any("run/last.pt")["training"]["position"]["step"] == 5


@pytest.mark.slow
def test_own_tokens_win_over_minutes(clock, capsys):
    distill.main(f"{USUAL} --minutes 1 --own-tokens 900".split())
    assert written() >= 900
    assert "--own-tokens wins over --minutes" in capsys.readouterr().err
    assert checkpoint.read_any("run/last.pt")["training"]["position"]["seconds"] > 45


@pytest.mark.slow
def test_a_drafter_that_does_not_pay_is_not_recommended(clock, capsys):
    """By this clock no drafter can pay, as verifying a draft takes as long as a step."""
    distill.main(f"{USUAL} --steps 2 --own-tokens 200 --own-temperature 0".split())
    said = capsys.readouterr().err
    *_, judged, advice = said.strip().splitlines()
    assert "at temperature 0," in judged and "it does not pay" in judged
    assert "run/best.pt" in advice and "--draft" not in advice and "try:" not in advice


def judged(monkeypatch, rounds, seconds):
    """The winner, if each way to decode takes these rounds and seconds for 12 tokens. Plain decoding takes 4."""

    def turn(generator, prompt, index, options):
        draft = options.get("draft")
        starts = range(0, 12, 12 // rounds[draft]) if draft else ()
        return {"ids": [1] * 12, "seconds": seconds.get(draft, 4), "rounds": [(start, 0, 0) for start in starts]}

    monkeypatch.setattr(verdict, "timed_turn", turn)
    data = SimpleNamespace(starts=(), valid=np.arange(200))
    return verdict.judge(SimpleNamespace(context=100), "mine", 3, data, 0.8, seconds=9)


@pytest.mark.parametrize(("ours", "lookup", "winner"), [(2, 3, "mine"), (3, 2, "ngram"), (4, 5, None)])
def test_the_fastest_decoder_wins(ours, lookup, winner, monkeypatch, capsys):
    assert judged(monkeypatch, {"mine": 4, "ngram": 6}, {"mine": ours, "ngram": lookup}) == winner
    figures = re.findall(r"\d\.\d\d", capsys.readouterr().err)
    assert figures == ["3.00", f"{4 / ours:.2f}", "2.00", f"{4 / lookup:.2f}"]


def test_a_lucky_timing_does_not_make_a_useless_drafter_pay(monkeypatch):
    assert judged(monkeypatch, {"mine": 12, "ngram": 12}, {"mine": 3, "ngram": 3}) is None


def test_the_sampled_softmax_estimates_the_whole_one(monkeypatch):
    monkeypatch.setattr(block_loss, "LIKELY", 100)
    monkeypatch.setattr(block_loss, "SAMPLED", 450)
    loss = BlockLoss(block_network("dflash-published", random_llama(1000, n_layers=4)))
    tokens, anchors = torch.randint(1000, (1, 20)), torch.tensor([3, 9])
    p, logits = loss.pairs(tokens, anchors)
    narrow_p, narrow_logits = loss.pairs(tokens, anchors, narrow=True)
    kept = loss.target_pass(tokens)[1].softmax(-1).sum((0, 1)).argsort(descending=True)[:100]
    torch.testing.assert_close(narrow_p[..., :100], p[..., kept])
    torch.testing.assert_close(narrow_p.sum(-1), p.sum(-1))
    torch.testing.assert_close(narrow_logits.softmax(-1)[..., :100], logits.softmax(-1)[..., kept], rtol=0.25, atol=0)


def test_no_block_is_spent_on_a_prompt_while_an_answer_has_room():
    loss = BlockLoss(block_network("dflash", random_model(ODD), anchors=6))
    windows = torch.randint(53, (1, 41))
    windows[:, :30] = ~windows[:, :30]
    scored = loss.drafted(windows)[2]
    assert scored.shape == (1, 6, 3)
    assert scored.all()


def test_an_engine_teaches_what_the_model_would():
    model = random_llama(53, n_layers=4)
    network = block_network("dflash-published", model)
    batch = torch.randint(53, (2, 20)), torch.tensor([3, 9])
    torch.testing.assert_close(BlockLoss(network, TorchEngine(model)).pairs(*batch), BlockLoss(network).pairs(*batch))
