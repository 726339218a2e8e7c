"""`--draft my_drafter.py`."""

import json
import re
from pathlib import Path

import pytest

import evaluate
import generate
from config import UserError

from helpers.common import ROOT

SNIPPET = re.findall(
    r"```python\n(.*?)\ngenerate.DRAFTERS", (ROOT / "docs/6-drafters.md").read_text("utf-8"), re.DOTALL
)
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
