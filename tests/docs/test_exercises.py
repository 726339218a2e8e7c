"""The exercises of chapters 1 to 4 are red as they are handed out and with a usual mistake, and green when solved."""

import importlib

import pytest

from helpers.common import ROOT

FUNCTIONS = {"absorb": "scores", "rollback": "roll_back", "balance": "new_bias", "targets": "line_up"}
MISTAKES = [
    ("absorb", lambda q_n, u_k, c: (q_n @ u_k[0]) @ c.T, "not the naive path's scores"),
    ("rollback", lambda cache, drafts, kept: setattr(cache, "length", cache.length - drafts), "belongs at position 4"),
    ("balance", lambda bias, load, rate: bias + rate * (load.mean() - load), "by the rate alone"),
    ("balance", lambda bias, load, rate: bias - rate * (load.mean() - load).sign(), "still uneven"),
    ("targets", lambda hidden, tokens: (hidden[:, :-1], tokens[:, 1:], tokens[:, 1:]), "the token after the one"),
    ("targets", lambda hidden, tokens: (hidden[:, 1:-2], tokens[:, 2:-1], tokens[:, 3:]), "have a target"),
]


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/exercise")

    def run(name, function=None):
        module = importlib.import_module(f"test_{name}")
        if function:
            monkeypatch.setattr(module, FUNCTIONS[name], function)
        (test,) = (thing for key, thing in vars(module).items() if key.startswith("test_"))
        test()

    return run


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_exercise_goes_from_red_to_green(name, run):
    if "This first attempt" in (ROOT / f"docs/exercise/{name}.py").read_text("utf-8"):  # or the reader has begun it
        with pytest.raises(AssertionError):
            run(name)
    run(name, getattr(importlib.import_module("solutions"), FUNCTIONS[name]))


@pytest.mark.parametrize(("name", "function", "message"), MISTAKES)
def test_a_mistake_is_named(name, function, message, run):
    with pytest.raises(AssertionError, match=message):
        run(name, function)
