"""benchmarks/device.py, the command for whoever has the real hardware. Its timings mean nothing here."""

import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import generate
from benchmarks import device as report
from config import UserError
from workshop.checking.toys import toy_tokenizer

from helpers.common import ODD, generator_for, random_model


@pytest.fixture
def run(kind, small_checkpoint, monkeypatch, capsys):
    """The verdict of each check, and the whole report."""
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr("workshop.engines.launcher.has_numba", lambda: False)
    flags = f"--device {kind} --ckpt {small_checkpoint} --engines torch --prompts 1 --max-new-tokens 4 --samples 50"

    def run():
        try:
            report.main([*flags.split(), "--steps", "2"])
        finally:
            run.printed = capsys.readouterr().out

    return run


def test_a_sound_device_passes_every_check_and_is_timed(run):
    run()
    assert run.printed.count("| ok |") == 7 and "FAILED" not in run.printed
    assert "| torch |" in run.printed and "| torch, on the CPU |" in run.printed


def test_attention_that_sees_the_future_fails_and_is_not_timed(run, monkeypatch):
    attend = F.scaled_dot_product_attention

    def leaky(queries, *arguments, is_causal=False, **options):
        return attend(queries, *arguments, is_causal=is_causal and queries.device.type == "cpu", **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", leaky)
    monkeypatch.setattr(report, "check_training", lambda *_: 1 / 0)
    with pytest.raises(UserError, match="checks failed"):
        run()
    for check in ("attention in torch.bfloat16", "attention in torch.float16", "torch: logits", "torch: greedy text"):
        assert f"| {check} | FAILED |" in run.printed
    assert "| training | FAILED | ZeroDivisionError" in run.printed and "tokens/s" not in run.printed


def test_a_sort_that_is_not_stable_fails(device, monkeypatch):
    sort = torch.Tensor.sort

    def last_first(rows, **options):
        values, places = sort(rows.flip(-1), **options)
        return values, rows.shape[-1] - 1 - places

    monkeypatch.setattr(torch.Tensor, "sort", last_first)
    assert not report.check_ties(device)[0]


def test_a_biased_rule_fails_the_distribution_test(device, monkeypatch):
    def generator(where):
        return generator_for(random_model(ODD, vocab_size=3, n_layers=1), toy_tokenizer("a", "b"), device=where)

    check = partial(report.check_distribution, generator(device), generator("cpu"), report.DeviceConfig(samples=60))
    assert check()[0]
    monkeypatch.setitem(generate.RULES, "rejection", lambda drafts, q, p, rng, position: (0, int(p[0].argmin())))
    assert not check()[0]
