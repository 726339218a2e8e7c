"""Chapter 11: its code is held to generate.py, and its exercise goes from red to green."""

import importlib
import re

import pytest
import torch

import generate
from decoding.rules import block_rule
from workshop.checking.toys import toy_tokenizer
from workshop.checking.walker import every_branch

from helpers.common import ODD, ROOT, complete, generator_for, random_model

CHAPTER = (ROOT / "docs/11-the-obvious-version.md").read_text("utf-8")
CODE = re.search(r"(?s)```python\n(.*?)# Try it", CHAPTER)[1]


@pytest.fixture
def obvious():
    exec(CODE, names := {})
    return names


def obvious_rounds(obvious, model, prompt, n_new, temperature):
    """The new tokens, and each round's drafts with the number that were accepted."""
    rounds, verify = [], obvious["verify"]

    def noting(drafts, q, p):
        tokens = verify(drafts, q, p)
        rounds.append((tuple(drafts), len(tokens) - 1))
        return tokens

    obvious["verify"] = noting
    tokens = obvious["speculate"](model, prompt, n_new, 2, temperature)
    obvious["verify"] = verify
    return tuple(tokens[len(prompt) :]), tuple(rounds)


def real_rounds(generator, prompt, n_new, temperature, rng=None):
    options = {"max_new_tokens": n_new, "temperature": temperature, "top_k": 0, "top_p": 1, "ignore_eos": True}
    completion, records = generator.stream(prompt, draft_length=2, rng=rng, **options), []
    completion.readers.append(records.append)
    ids = completion.finish()["ids"]
    return tuple(ids), tuple((tuple(each.round.drafts), each.round.accepted) for each in records if each.round)


def test_it_is_about_fifty_lines_of_torch_alone():
    assert re.findall(r"(?m)^(?:import|from) .*", CODE) == ["import torch"] and len(CODE.strip().splitlines()) <= 55


def test_greedily_it_makes_the_same_drafts_and_the_same_text(obvious):
    generator = generate.Generator.load("bundled", engine="torch", device="cpu")
    prompt = generator.tokenizer.encode("Once upon a time", bos=True)
    ids, rounds = obvious_rounds(obvious, generator.target_model, prompt, 40, temperature=0)
    assert (ids, rounds) == real_rounds(generator, prompt, 40, temperature=0)
    assert {accepted for _, accepted in rounds} >= {0, 2}
    assert list(ids) == complete(generator, prompt, temperature=0, max_new_tokens=40, ignore_eos=True)["ids"]


def test_with_sampling_every_text_and_every_way_to_it_has_the_same_probability(obvious):
    model = random_model(ODD, vocab_size=3, n_layers=1, tie_embeddings=False)
    generator = generator_for(model, toy_tokenizer("a", "b"))

    def walk_obvious(walker):
        obvious["sample"] = lambda weights: walker.choose(weights.numpy())
        obvious["flip"] = lambda chance: walker.flip(float(chance))
        return obvious_rounds(obvious, model, [1, 2], 3, temperature=0.9)

    def walk_real(walker):
        return real_rounds(generator, [1, 2], 3, temperature=0.9, rng=walker)

    theirs, ours = every_branch(walk_obvious), every_branch(walk_real)
    assert len({ids for ids, _ in ours}) == 27
    assert max(abs(theirs.get(key, 0) - ours.get(key, 0)) for key in theirs | ours) < 1e-5  # logits are float32


def test_its_own_random_draws_follow_their_chances(obvious):
    assert sum(bool(obvious["flip"](0.3)) for _ in range(4000)) == pytest.approx(1200, abs=120)
    assert sum(obvious["sample"](torch.tensor([1.0, 3.0])) for _ in range(4000)) == pytest.approx(3000, abs=120)


def resampling_from_p(drafts, q, p, rng, position):
    for i, draft in enumerate(drafts):
        if not rng.flip(p[i][draft] / q[i][draft]):
            return i, rng.choose(p[i], position)
    return len(drafts), rng.choose(p[-1], position)


def with_the_wrong_last_row(drafts, q, p, rng, position):
    return generate.rejection_rule(drafts, q, [*p[:-1], p[0]], rng, position)


@pytest.mark.parametrize(
    ("rule", "red"),
    [
        (None, {1, 2, 3}),
        (resampling_from_p, {1, 3}),
        (lambda drafts, q, p, rng, position: (0, rng.choose(p[0], position)), {2}),
        (with_the_wrong_last_row, {3}),
        (generate.rejection_rule, set()),
        (block_rule, set()),
    ],
)
def test_the_exercise_is_red_until_the_rule_is_right(rule, red, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/exercise")
    exercise = importlib.import_module("test_rule")
    if rule:
        monkeypatch.setattr(exercise, "rule", rule)
    elif "This first attempt" not in (ROOT / "docs/exercise/rule.py").read_text("utf-8"):
        pytest.skip("the reader has begun the exercise")
    failed = set()
    for name, test in vars(exercise).items():
        if name.startswith("test_"):
            try:
                test()
            except AssertionError:
                failed.add(int(name.split("_")[1]))
    assert failed == red
