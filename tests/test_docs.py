"""The docs' snippets run, and the names, files and flags that they cite exist."""

import pkgutil
import re
from dataclasses import fields

import pytest
from helpers import ROOT

import config
import engines
import generate

PAGES = sorted([*ROOT.glob("README*.md"), *ROOT.glob("docs/*.md"), ROOT / "pretrained/README.md"])
WITH_SNIPPETS = [page for page in PAGES if "```python" in page.read_text("utf-8")]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
MODULES = "config|devices|model|generate|train|distill|dataio|decoding|engines|training|zoo"


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda page: page.name)
def test_snippets_run(page, monkeypatch, capsys):
    monkeypatch.setattr(engines, "has_numba", lambda: False)  # no compiling here
    monkeypatch.setattr(generate, "DRAFTERS", dict(generate.DRAFTERS))
    for snippet in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(snippet, {})
        assert capsys.readouterr().out


@every_page
def test_names_links_and_flags_exist(page):
    text = page.read_text("utf-8")
    for name in re.findall(rf"`((?:{MODULES})\.(?!py`|json`|gguf`)[\w.]+)`", text):
        if name.startswith("engines."):
            pytest.importorskip("numba")
        assert pkgutil.resolve_name(name) is not None
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for file in re.findall(r"`([\w/]+\.py)`", text):
        assert (ROOT / file).exists(), file
    known = {config.flag(spec.name) for group in config.Settings.__subclasses__() for spec in fields(group)}
    known |= {config.flag(spec.name) for spec in fields(config.DistillConfig)}
    for command in re.findall(r"python \w+\.py((?:.*\\\n)*.*)", text):
        assert set(re.findall(r"--[a-z-]+", command)) <= known | {"--help"}, command
