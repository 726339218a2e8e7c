"""A user's drafter: `--draft my_drafter.py`, and what it can ask of its target."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import evaluate
import generate
from config import UserError
from workshop.checking.toys import toy_tokenizer

from helpers.common import ENGINES, ODD, ROOT, generator_for, random_llama, random_model
from helpers.rounds import forced_rounds, softmax

CHAPTER = (ROOT / "docs/6-drafters.md").read_text("utf-8")
SNIPPET = re.findall(r"(?s)```python\n(.*?)\ngenerate.DRAFTERS", CHAPTER)
DRAFTER = SNIPPET[0] + "open('runs.txt', 'a').write('x')\n"
FLAGS = "--ckpt small.pt --engine torch --max-new-tokens 12 --temperature 0 --draft-length 3 --draft"


@pytest.mark.parametrize("body", ["", "    __slots__ = ()\n"])
def test_the_docs_drafter_runs_in_both_scripts(body, small_checkpoint, capsys):
    Path("mine.py").write_text(DRAFTER.replace("    cost =", body + "    cost ="))
    generate.main([*FLAGS.split(), "mine.py", "--json", "--prompt", "abcabc"])
    assert json.loads(capsys.readouterr().out)["drafted"] > 0
    evaluate.main([*FLAGS.split(), "mine.py", "--num-samples", "2"])
    result = json.loads(next(Path("results").glob("*.json")).read_text())
    assert (result["drafter"], result["stories"]["identical_to_plain"]) == ("mine.py", 1)
    assert Path("runs.txt").read_text() == "xx"  # once for each script


@pytest.mark.parametrize("flags", ["--draft mine", "--draft folder", "--ckpt mine.py", "--tokenizer mine.py"])
def test_no_other_flag_or_name_runs_a_file(flags, small_checkpoint):
    Path("folder").mkdir()
    for name in ("mine.py", "folder/__main__.py"):
        Path(name).write_text(DRAFTER)
    with pytest.raises(UserError):
        generate.main(f"{FLAGS} ngram {flags}".split())
    assert not Path("runs.txt").exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [(None, "is not a file"), ("from generate import MTPDrafter", "defines no drafter"),
     (DRAFTER + "class Other(BigramDrafter): pass", "defines 2 drafters"),
     (DRAFTER.replace("target, capacity", "target"), "needs the method __init__")],
    ids=["missing", "none", "two", "arguments"],
)  # fmt: skip
def test_a_file_that_cannot_draft_is_refused(source, message, small_checkpoint):
    if source:
        Path("mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        evaluate.main([*FLAGS.split(), "mine.py"])


# ---- A drafter that uses the model -------------------------------------------------------------


@pytest.fixture
def skipping():
    (code,) = re.findall(r"(?s)```python\n([^`]*class SkippingDrafter.*?)\nfrom generate", CHAPTER)
    exec(code, names := {})
    return names["SkippingDrafter"]


@pytest.mark.parametrize("engine", ENGINES)
def test_the_chapters_layer_skipping_drafter_rolls_back_rightly_on_every_engine(engine, skipping, monkeypatch):
    model = random_model(ODD, vocab_size=8, n_layers=5)
    shallower = copy.deepcopy(model)
    shallower.blocks = torch.nn.ModuleList(shallower.blocks[i] for i in (0, 1, 3))
    generator = generator_for(model, toy_tokenizer(*"abcdefg"), engine=engine)
    rounds = forced_rounds(monkeypatch, generator, [3, 0, 2, 3, 1], [1, 2], draft=skipping, draft_length=3)
    for before, drafts, q, _ in rounds:
        np.testing.assert_allclose(q, softmax(shallower(torch.tensor([before + drafts]))[0, -4:-1]), atol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("family", ["ours", "llama"])
def test_a_target_has_the_same_names_on_every_engine(family, engine):
    model = random_model(ODD, vocab_size=8) if family == "ours" else random_llama(8)
    generator = generator_for(model, toy_tokenizer(*"abcdefg"), engine=engine)
    targets = []
    generator.drafter(lambda target, capacity: targets.append(target), capacity=2)
    (target,) = targets
    assert target.model is generator.target_model
    tokens = torch.tensor([[1, 2, 3]])
    with torch.inference_mode():
        found = target.forward_trunk(tokens, target.new_cache(3))[1]
    torch.testing.assert_close(found, model.forward_trunk(tokens)[1], atol=1e-4, rtol=0)
    for name in ("embed", "blocks", "head", "layers", "weights"):
        with pytest.raises(AttributeError, match=f"try target.model.{name}"):
            getattr(target, name)
